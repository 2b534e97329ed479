//! Binding a model's inputs to `--batch`, `--seq`, `--dim` and `--shape`, the same way for every format.

use std::collections::BTreeMap;

use crate::error::{Error, Result, bail, ensure};
use crate::graph::{Guesses, Shape};
use crate::names;
use crate::units::show;

/// The sizes that the user gave.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Sizes {
    pub batch: Option<u64>,
    pub seq: Option<u64>,
    pub dims: Vec<(String, u64)>,
    pub shapes: Vec<(String, Shape)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Dim {
    Fixed(u64),
    /// Axes with one name have one size.
    Named(String),
    Open,
}

#[derive(Debug, Clone)]
pub struct DeclaredInput {
    pub name: String,
    /// `None` when even the rank is unknown.
    pub dims: Option<Vec<Dim>>,
}

/// The inputs of a model, bound.
#[derive(Debug, Clone, Default)]
pub struct Inputs {
    /// One for each declared input.
    pub shapes: Vec<Shape>,
    pub dims: BTreeMap<String, u64>,
    pub batch: Option<u64>,
    pub seq: Option<u64>,
    /// The file leaves some size open.
    pub is_open: bool,
    /// A size that the file fixes was changed.
    pub is_overridden: bool,
    pub guesses: Guesses,
}

/// What an axis of an input is for, going by its name or else its place.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Meaning {
    Batch,
    Sequence,
    Other,
}

fn meaning(dims: &[Dim], axis: usize, names_in_use: &[Meaning]) -> Meaning {
    let by_place = match (axis, dims.len()) {
        (0, _) => Meaning::Batch,
        (1, 2 | 3) => Meaning::Sequence,
        _ => Meaning::Other,
    };
    match &dims[axis] {
        Dim::Named(name) => {
            named_meaning(name).unwrap_or(if names_in_use.contains(&by_place) { Meaning::Other } else { by_place })
        }
        _ => by_place,
    }
}

fn named_meaning(name: &str) -> Option<Meaning> {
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

impl Sizes {
    /// Gives every input its shape. No flag is ever ignored: one that has nothing to bind is an error.
    /// `export_help` says how to export this format with open sizes.
    pub fn bind(&self, declared: &[DeclaredInput], export_help: &str) -> Result<Inputs> {
        let mut inputs = Inputs::default();
        self.bind_names(declared, &mut inputs)?;
        let all_dims = || declared.iter().flat_map(|input| input.dims.iter().flatten());
        let names_in_use: Vec<Meaning> =
            all_dims().filter_map(|dim| if let Dim::Named(name) = dim { named_meaning(name) } else { None }).collect();
        let axes = || {
            declared.iter().flat_map(|input| {
                let (dims, in_use) = (input.dims.as_deref().unwrap_or_default(), &names_in_use);
                (0..dims.len()).map(move |axis| (&dims[axis], meaning(dims, axis, in_use), dims.len()))
            })
        };
        // With no open axis for it, a flag replaces the fixed size of the input that has the most axes.
        let fixed_size = |wanted: Meaning| {
            let candidates = || axes().filter(|&(_, meaning, _)| meaning == wanted);
            let is_fixed = candidates().all(|(dim, ..)| matches!(dim, Dim::Fixed(_)));
            candidates()
                .min_by_key(|&(.., rank)| std::cmp::Reverse(rank))
                .map(|(dim, ..)| dim.clone())
                .filter(|_| is_fixed)
        };
        let (fixed_batch, fixed_seq) = (fixed_size(Meaning::Batch), fixed_size(Meaning::Sequence));

        for input in declared {
            let given = self.shapes.iter().rev().find(|(name, _)| *name == input.name).map(|(_, shape)| shape);
            let Some(dims) = &input.dims else {
                inputs.is_open = true;
                if given.is_none() {
                    inputs.guesses.add(
                        &input.name,
                        format!("its rank is unknown, and it is taken as a scalar; set --shape {}=2x3", input.name),
                    );
                }
                inputs.shapes.push(given.cloned().unwrap_or_default());
                continue;
            };
            let mut shape = Shape::new();
            for (axis, dim) in dims.iter().enumerate() {
                let meaning = meaning(dims, axis, &names_in_use);
                let (flag, wanted, fixed) = match meaning {
                    Meaning::Batch => ("batch", self.batch, &fixed_batch),
                    Meaning::Sequence => ("seq", self.seq, &fixed_seq),
                    Meaning::Other => ("", None, &None),
                };
                let is_flagged = !matches!(dim, Dim::Fixed(_)) || fixed.as_ref() == Some(dim);
                let wanted = wanted.filter(|_| is_flagged);
                let size = bind_axis(&input.name, dim, given.map(|shape| shape[axis]), wanted, flag, &mut inputs)?;
                match meaning {
                    Meaning::Batch if is_flagged => inputs.batch = inputs.batch.or(Some(size)),
                    Meaning::Sequence if is_flagged && (wanted.is_some() || fixed.is_none()) => {
                        inputs.seq = inputs.seq.or(Some(size))
                    }
                    _ => {}
                }
                shape.push(size);
            }
            inputs.shapes.push(shape);
        }
        for (flag, wanted, found) in [("batch", self.batch, inputs.batch), ("seq", self.seq, inputs.seq)] {
            ensure!(
                wanted.is_none() || found.is_some(),
                "no input has an axis that --{flag} could set",
                help("set whole inputs with --shape, or {export_help}")
            );
        }
        Ok(inputs)
    }

    /// Checks the names in `--dim` and `--shape`, and records the named sizes that they give.
    fn bind_names(&self, declared: &[DeclaredInput], inputs: &mut Inputs) -> Result<()> {
        let all_dims = declared.iter().flat_map(|input| input.dims.iter().flatten());
        let mut known: Vec<&str> =
            all_dims.filter_map(|dim| if let Dim::Named(name) = dim { Some(name.as_str()) } else { None }).collect();
        known.sort_unstable();
        known.dedup();
        for (name, size) in &self.dims {
            if !known.contains(&name.as_str()) {
                let error = names::unknown("dimension", name, known.iter().copied());
                return Err(error.or_help("this model names none; use --batch, --seq or --shape").at("--dim"));
            }
            inputs.dims.insert(name.clone(), *size);
        }
        for (name, shape) in &self.shapes {
            let Some(input) = declared.iter().find(|input| input.name == *name) else {
                return Err(
                    names::unknown("input", name, declared.iter().map(|input| input.name.as_str())).at("--shape")
                );
            };
            let Some(dims) = &input.dims else { continue };
            ensure!(
                dims.len() == shape.len(),
                "input `{name}` has {} axes, but --shape gives {}",
                dims.len(),
                show::shape(shape),
                help("give one size for each axis")
            );
            for (dim, &size) in dims.iter().zip(shape) {
                if let Dim::Named(dim) = dim {
                    let earlier = *inputs.dims.entry(dim.clone()).or_insert(size);
                    ensure!(
                        earlier == size,
                        "dimension `{dim}` is given as both {earlier} and {size}",
                        help("give it one size")
                    );
                }
            }
        }
        Ok(())
    }
}

/// The size of one axis, from `--shape`, a named size, or `wanted` by `--batch` or `--seq`.
fn bind_axis(
    input: &str,
    dim: &Dim,
    given: Option<u64>,
    wanted: Option<u64>,
    flag: &str,
    inputs: &mut Inputs,
) -> Result<u64> {
    let named = if let Dim::Named(name) = dim { inputs.dims.get(name).copied() } else { None };
    if let (Some(size), Some(wanted)) = (given.or(named), wanted)
        && size != wanted
    {
        bail!(
            "--{flag} {wanted} contradicts the size of {size} that input `{input}` is also given",
            help("drop one of the flags")
        );
    }
    let size = given.or(named).or(wanted);
    match (dim, size) {
        (&Dim::Fixed(fixed), Some(size)) if size != fixed => {
            inputs.is_overridden = true;
            inputs.guesses.add(input, format!(
                "the file fixes a size of {fixed}, which is changed to {size}; any constant that was worked out from it stays as it was"
            ));
        }
        (Dim::Fixed(0), None) => {
            let message =
                "the file gives it a size of 0, so it is taken as empty; some exporters mean an open size by that";
            inputs.guesses.add(input, format!("{message}: set it with --shape {input}=AxBxC"));
            return Ok(0);
        }
        (&Dim::Fixed(fixed), _) => return Ok(fixed),
        (Dim::Named(name), None) => inputs.guesses.add(name, format!("taken as 1; set it with --dim {name}=N")),
        (Dim::Open, None) if !flag.is_empty() => inputs.guesses.add(flag, format!("taken as 1; set it with --{flag}")),
        (Dim::Open, None) => {
            inputs.guesses.add(input, format!("an open size is taken as 1; set it with --shape {input}=AxBxC"))
        }
        _ => {}
    }
    inputs.is_open |= !matches!(dim, Dim::Fixed(_));
    if let Dim::Named(name) = dim {
        inputs.dims.insert(name.clone(), size.unwrap_or(1));
    }
    Ok(size.unwrap_or(1))
}

impl Inputs {
    /// Points a failure of shape inference at its likely cause: a fixed size that was changed, or one that was guessed.
    pub fn explain(&self, error: Error, export_help: &str) -> Error {
        if self.is_overridden {
            error.or_help(format!("the file is built for fixed sizes, and cannot be rebound: {export_help}"))
        } else if self.guesses != Guesses::default() {
            error.or_help("some input sizes were taken as 1; give them with --batch, --seq, --dim or --shape")
        } else {
            error.or_help("check the input sizes, or export the model again")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn input(name: &str, dims: &[&str]) -> DeclaredInput {
        let dim = |text: &&str| {
            text.parse().map_or_else(|_| if *text == "?" { Dim::Open } else { Dim::Named((*text).into()) }, Dim::Fixed)
        };
        DeclaredInput { name: name.into(), dims: Some(dims.iter().map(dim).collect()) }
    }

    #[test]
    fn names_decide_before_places() {
        let declared = [input("ids", &["sequence", "batch_size"]), input("past", &["batch_size", "past_length", "64"])];
        let inputs = Sizes { batch: Some(4), seq: Some(9), ..Sizes::default() }.bind(&declared, "").unwrap();
        assert_eq!((&inputs.shapes[0][..], &inputs.shapes[1][..]), (&[9, 4][..], &[4, 1, 64][..]));
        assert!(inputs.guesses.has("past_length"));
    }

    #[test]
    fn a_flag_is_never_ignored() {
        let image = [input("image", &["8", "224", "224", "3"]), input("scale", &["3"])];
        assert!(Sizes { seq: Some(9), ..Sizes::default() }.bind(&image, "").is_err());
        let rebound = Sizes { batch: Some(2), ..Sizes::default() }.bind(&image, "").unwrap();
        assert_eq!((rebound.shapes[0][0], rebound.shapes[1][0], rebound.is_overridden), (2, 3, true));
    }
}
