//! Mutations that know nothing of a format.

use super::Dice;

/// Marks that mean something to a parser, and characters whose width or case may trip one.
const MARKS: &[&str] = &[
    "(", ")", "{", "}", "[", "]", "<", ">", ",", ";", ":", "\"", "'", "\\", "#", ".", "-", "+", "*", "/", "%", "=",
    "_", "|", " ", "\t", "\n", "\r", "\0", "e", "0x", "1e308", "1e-320", "nan", "inf", "\\777", "\\U", "é", "İ",
    "\u{a0}", "\u{feff}", "٣",
];

pub fn mutated_bytes(dice: &mut Dice, sample: &[u8]) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for _ in 0..dice.changes() {
        let at = dice.below(bytes.len());
        match dice.below(12) {
            0 => bytes.truncate(at),
            1 => _ = bytes.drain(at..bytes.len().min(at + 1 + dice.below(8))),
            2..=5 => bytes
                .iter_mut()
                .skip(at)
                .take(1)
                .for_each(|byte| *byte = dice.below(256) as u8),
            _ => {
                let width = *dice.pick(&[2, 4, 4, 8]);
                change_number(dice, &mut bytes, at - at % width, width);
            }
        }
    }
    bytes
}

/// Changes the little-endian number at a place, if it lies inside.
pub fn change_number(dice: &mut Dice, bytes: &mut [u8], at: usize, width: usize) {
    let Some(place) = bytes.get_mut(at..at + width) else {
        return;
    };
    let old = place
        .iter()
        .rev()
        .fold(0, |number, &byte| number << 8 | i64::from(byte));
    place.copy_from_slice(&dice.instead_of(old).to_le_bytes()[..width]);
}

/// Runs of letters, runs of digits, and single other characters.
fn tokens(text: &str) -> Vec<&str> {
    let is_joined = |a: &u8, b: &u8| {
        (a.is_ascii_alphabetic() && b.is_ascii_alphabetic())
            || (a.is_ascii_digit() && b.is_ascii_digit())
            || b >> 6 == 2
    };
    text.as_bytes()
        .chunk_by(is_joined)
        .map(|token| str::from_utf8(token).unwrap())
        .collect()
}

/// One of the samples, with tokens changed, dropped, repeated or taken from another.
pub fn mutated_text(dice: &mut Dice, samples: &[impl AsRef<str>]) -> String {
    let (own, other) = (tokens(dice.pick(samples).as_ref()), tokens(dice.pick(samples).as_ref()));
    let mut parts: Vec<String> = own.into_iter().map(str::to_owned).collect();
    if parts.is_empty() || other.is_empty() {
        return (*dice.pick(MARKS)).to_owned();
    }
    for _ in 0..dice.changes() {
        let (at, from) = (dice.below(parts.len()), dice.below(other.len()));
        let borrowed = other[from..other.len().min(from + 1 + dice.below(8))].concat();
        match dice.below(32) {
            0 => parts[at] += &borrowed.repeat(300),
            1 => parts[at..].fill(String::new()),
            2..=5 => parts[at].clear(),
            6..=9 => parts[at] += &borrowed,
            10..=13 => parts[at] = other[from].to_owned(),
            14..=17 => parts[at] += *dice.pick(MARKS),
            18..=20 => parts[at] = (*dice.pick(MARKS)).to_owned(),
            _ => {
                if let Some((number, part)) = parts[at..].iter_mut().find_map(|part| Some((part.parse().ok()?, part))) {
                    *part = dice.instead_of(number).to_string();
                }
            }
        }
    }
    parts.concat()
}
