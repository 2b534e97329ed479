//! Mutations of a decoded protocol buffer or JSON document. It stays well formed, so they reach what reads it.

use std::collections::BTreeMap;

use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};
use serde_json::Value;

use super::{Dice, change_number, mutated_text};

#[derive(Clone)]
pub enum Tree {
    Int(i64),
    Float(f64),
    Text(String),
    /// Raw or packed numbers.
    Bytes(Vec<u8>),
    /// `true`, `false` or `null`.
    Truth(Option<bool>),
    /// Fields by name or number. The members of a JSON array have empty keys.
    Fields(Vec<(String, Tree)>),
    Array(Vec<(String, Tree)>),
}

impl Tree {
    /// With no schema at hand, a field is a message if it is not text and parses as one.
    pub fn from_wire(mut bytes: &[u8]) -> Option<Self> {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let (number, wire_type) = decode_key(&mut bytes).ok().filter(|&(number, _)| number < 32)?;
            let value = match wire_type {
                WireType::Varint => Self::Int(decode_varint(&mut bytes).ok()? as i64),
                WireType::ThirtyTwoBit => {
                    Self::Float(f32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?).into())
                }
                WireType::LengthDelimited => {
                    let length = decode_varint(&mut bytes).ok()? as usize;
                    let inner = bytes.split_off(..length)?;
                    match str::from_utf8(inner) {
                        Ok(text) if !text.is_empty() && !text.contains(char::is_control) => Self::Text(text.to_owned()),
                        _ => Self::from_wire(inner).unwrap_or_else(|| Self::Bytes(inner.to_vec())),
                    }
                }
                _ => return None,
            };
            fields.push((number.to_string(), value));
        }
        Some(Self::Fields(fields))
    }

    pub fn to_wire(&self) -> Vec<u8> {
        let mut wire = Vec::new();
        for (key, value) in self.members() {
            let number = key.parse().unwrap_or(1);
            let payload = match value {
                Self::Int(int) => {
                    encode_key(number, WireType::Varint, &mut wire);
                    encode_varint(*int as u64, &mut wire);
                    continue;
                }
                Self::Float(float) => {
                    encode_key(number, WireType::ThirtyTwoBit, &mut wire);
                    wire.extend((*float as f32).to_le_bytes());
                    continue;
                }
                Self::Text(text) => text.as_bytes(),
                Self::Bytes(bytes) => bytes,
                message => &message.to_wire(),
            };
            encode_key(number, WireType::LengthDelimited, &mut wire);
            encode_varint(payload.len() as u64, &mut wire);
            wire.extend_from_slice(payload);
        }
        wire
    }

    pub fn from_json(value: &Value) -> Self {
        match value {
            Value::Null | Value::Bool(_) => Self::Truth(value.as_bool()),
            Value::Number(number) => number
                .as_i64()
                .map_or(Self::Float(number.as_f64().unwrap_or(0.0)), Self::Int),
            Value::String(text) => Self::Text(text.clone()),
            Value::Array(items) => Self::Array(
                items
                    .iter()
                    .map(|item| (String::new(), Self::from_json(item)))
                    .collect(),
            ),
            Value::Object(map) => Self::Fields(
                map.iter()
                    .map(|(key, item)| (key.clone(), Self::from_json(item)))
                    .collect(),
            ),
        }
    }

    pub fn into_json(self) -> Value {
        match self {
            Self::Int(int) => int.into(),
            Self::Float(float) => float.into(),
            Self::Text(text) => text.into(),
            Self::Bytes(bytes) => bytes.into(),
            Self::Truth(truth) => truth.into(),
            Self::Fields(fields) => fields
                .into_iter()
                .map(|(key, value)| (key, value.into_json()))
                .collect(),
            Self::Array(items) => items.into_iter().map(|(_, item)| item.into_json()).collect(),
        }
    }

    fn members(&self) -> &[(String, Self)] {
        if let Self::Fields(members) | Self::Array(members) = self {
            members
        } else {
            &[]
        }
    }

    /// The members of the tree at `path`, unless an earlier change has taken it away.
    fn members_at(&mut self, path: &[usize]) -> Option<&mut Vec<(String, Self)>> {
        let (Self::Fields(members) | Self::Array(members)) = self else {
            return None;
        };
        match path.split_first() {
            Some((&index, rest)) => members.get_mut(index)?.1.members_at(rest),
            None => Some(members),
        }
    }

    fn field(&self, path: &[usize]) -> &(String, Self) {
        let field = &self.members()[path[0]];
        if path.len() == 1 {
            field
        } else {
            field.1.field(&path[1..])
        }
    }

    fn list_places(&self, parent: &str, path: &mut Vec<usize>, places: &mut Places) {
        for (index, (key, value)) in self.members().iter().enumerate() {
            path.push(index);
            // A number or an empty key means something only with its parent's.
            let kind = if key.starts_with(char::is_alphabetic) {
                key.clone()
            } else {
                format!("{parent}.{key}")
            };
            places.entry(kind).or_default().push(path.clone());
            value.list_places(key, path, places);
            path.pop();
        }
    }
}

/// The paths to the fields of each kind.
type Places = BTreeMap<String, Vec<Vec<usize>>>;

pub struct Mutator {
    samples: Vec<(Tree, Places)>,
    /// The samples that have each kind of field.
    donors: BTreeMap<String, Vec<usize>>,
    /// The names of ops, attributes and options.
    words: Vec<String>,
    /// The kind of field that names an op, which is changed more often.
    op_kind: &'static str,
}

impl Mutator {
    pub fn new(trees: impl IntoIterator<Item = Tree>, words: Vec<String>, op_kind: &'static str) -> Self {
        let (mut samples, mut donors) = (Vec::new(), BTreeMap::<String, Vec<usize>>::new());
        for tree in trees {
            let mut places = Places::new();
            tree.list_places("", &mut Vec::new(), &mut places);
            places
                .keys()
                .for_each(|kind| donors.entry(kind.clone()).or_default().push(samples.len()));
            samples.push((tree, places));
        }
        Self {
            samples,
            donors,
            words,
            op_kind,
        }
    }

    pub fn mutated(&self, dice: &mut Dice) -> Tree {
        let (sample, places) = dice.pick(&self.samples);
        let mut tree = sample.clone();
        for _ in 0..dice.changes() {
            // Each kind is as likely as any other, however few fields it has.
            let ops = places.get_key_value(self.op_kind).filter(|_| dice.below(5) == 0);
            let (kind, paths) = ops.or_else(|| places.iter().nth(dice.below(places.len()))).unwrap();
            let (&index, parent) = dice.pick(paths).split_last().unwrap();
            // A field of the same sample keeps the names that it refers to valid.
            let (other, other_places) = &self.samples[*dice.pick(&self.donors[kind])];
            let donor = match dice.below(2) {
                0 => sample.field(dice.pick(paths).as_slice()),
                _ => other.field(dice.pick(&other_places[kind]).as_slice()),
            };
            let Some(members) = tree.members_at(parent).filter(|members| index < members.len()) else {
                continue;
            };
            match dice.below(8) {
                0 => _ = members.remove(index),
                1 => members.insert(index + 1, donor.clone()),
                2 => members[index] = donor.clone(),
                3 if !kind.contains('.') => members.push((dice.pick(&self.words).clone(), donor.1.clone())),
                _ => self.change(dice, &mut members[index].1, &donor.1),
            }
        }
        tree
    }

    fn change(&self, dice: &mut Dice, value: &mut Tree, donor: &Tree) {
        match value {
            Tree::Int(int) => *int = dice.instead_of(*int),
            Tree::Float(float) => *float = *dice.pick(&[0.0, -1.0, 0.3, 1e-30, 1e-320, 3e38, 1e308, f64::NAN]),
            Tree::Truth(truth) => *truth = Some(*truth != Some(true)),
            Tree::Text(text) if text.contains('(') || dice.below(4) == 0 => *text = mutated_text(dice, &[&text]),
            Tree::Text(text) => *text = self.word_like(dice, text),
            Tree::Bytes(bytes) => {
                let width = if bytes.len() % 4 == 0 { *dice.pick(&[4, 8]) } else { 1 };
                let at = dice.below(bytes.len() / width) * width;
                change_number(dice, bytes, at, width);
            }
            Tree::Fields(members) | Tree::Array(members) => match donor.members() {
                others @ [_, ..] if dice.below(3) > 0 => members.push(dice.pick(others).clone()),
                _ => members.truncate(dice.below(members.len())),
            },
        }
    }

    /// A word in the same case. In a dotted name, it takes the place before the last.
    fn word_like(&self, dice: &mut Dice, text: &str) -> String {
        let is_alike = |word: &&String| word.starts_with(char::is_uppercase) == text.starts_with(char::is_uppercase);
        let word = (0..20)
            .map(|_| dice.pick(&self.words))
            .find(is_alike)
            .map_or("", String::as_str);
        match text.rsplitn(3, '.').collect::<Vec<_>>()[..] {
            [last, _, front] => format!("{front}.{word}{}.{last}", dice.pick(&["", "", "_"])),
            _ => word.to_owned(),
        }
    }
}
