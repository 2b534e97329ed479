//! What the axes of a model's inputs are for, going by their names or else their places.

use super::sizes::{DeclaredInput, Dim};
use crate::names::distinct;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Meaning {
    Batch,
    Sequence,
    Other,
}

/// One axis of an input.
pub struct InputAxis<'a> {
    pub input: &'a DeclaredInput,
    pub rank: usize,
    pub index: usize,
    pub dim: &'a Dim,
    pub meaning: Meaning,
}

impl Dim {
    pub(super) fn is_open(&self) -> bool {
        !matches!(self, Self::Fixed(_))
    }

    pub(super) fn name(&self) -> Option<&str> {
        if let Self::Named(name) = self { Some(name) } else { None }
    }
}

/// Where a sequence usually lies. Audio and one-dimensional convolutions have their channels first.
pub fn sequence_axis(rank: usize, is_open: impl Fn(usize) -> bool) -> Option<usize> {
    match rank {
        3 if !is_open(1) && is_open(2) => Some(2),
        2 | 3 => Some(1),
        _ => None,
    }
}

/// What a place suggests, after how strongly it does: most where a batch and a sequence are open side by side.
fn by_place(dims: &[Dim], axis: usize) -> (u8, Meaning) {
    let sequence = sequence_axis(dims.len(), |axis| dims[axis].is_open());
    let is_pair = sequence.is_some_and(|other| dims[0].is_open() && dims[other].is_open() && dims[0] != dims[other]);
    match axis {
        0 if is_pair => (5, Meaning::Batch),
        0 if dims.len() > 1 => (3, Meaning::Batch),
        // Positions of shape `[length]` are no batch.
        0 => (1, Meaning::Batch),
        _ if sequence == Some(axis) => (if is_pair { 4 } else { 2 }, Meaning::Sequence),
        _ => (0, Meaning::Other),
    }
}

pub fn named_meaning(name: &str) -> Option<Meaning> {
    let name = name.to_lowercase();
    let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    let is_formula = has(&["+", "*", "/", "(", " - ", "-1"]);
    if is_formula || has(&["past", "total", "cache", "height", "width", "channel"]) {
        Some(Meaning::Other)
    } else if has(&["batch"]) {
        Some(Meaning::Batch)
    } else {
        has(&["seq", "token", "time", "length"]).then_some(Meaning::Sequence)
    }
}

pub fn is_batch_name(name: &str) -> bool {
    named_meaning(name) == Some(Meaning::Batch)
}

pub fn is_sequence_name(name: &str) -> bool {
    named_meaning(name) == Some(Meaning::Sequence)
}

/// Every axis of every input, in order. A name has one meaning wherever it stands.
pub fn of(declared: &[DeclaredInput]) -> Vec<InputAxis<'_>> {
    let places = || {
        declared.iter().flat_map(|input| {
            let dims = input.dims.as_deref().unwrap_or_default();
            (0..dims.len()).map(move |index| (input, dims, index))
        })
    };
    let claimed = distinct(places().filter_map(|(_, dims, index)| named_meaning(dims[index].name()?)));
    let mut strongest = rustc_hash::FxHashMap::<&str, (u8, Meaning)>::default();
    for (_, dims, index) in places() {
        let (Some(name), found) = (dims[index].name(), by_place(dims, index)) else {
            continue;
        };
        let best = strongest.entry(name).or_insert((0, Meaning::Other));
        if found.0 > best.0 && !claimed.contains(&found.1) {
            *best = found;
        }
    }
    let axes = places().map(|(input, dims, index)| {
        let meaning = match dims[index].name() {
            Some(name) => named_meaning(name).unwrap_or(strongest[name].1),
            None => by_place(dims, index).1,
        };
        InputAxis {
            input,
            rank: dims.len(),
            index,
            dim: &dims[index],
            meaning,
        }
    });
    axes.collect()
}
