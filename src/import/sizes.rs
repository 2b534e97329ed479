//! Binding a model's inputs to `--batch`, `--seq`, `--dim` and `--shape`, the same way for every format.

use std::collections::BTreeMap;

use super::axes::{self, InputAxis, Meaning};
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
    /// The sizes that nothing set.
    pub guesses: Guesses,
    /// Where a flag may have set another axis than the user meant.
    pub doubts: Guesses,
}

/// The first axis with this meaning in the input that has the most axes.
fn leading<'a, 'b>(axes: &'a [InputAxis<'b>], meaning: Meaning) -> Option<&'a InputAxis<'b>> {
    axes.iter()
        .filter(|axis| axis.meaning == meaning)
        .min_by_key(|axis| std::cmp::Reverse(axis.rank))
}

impl Sizes {
    /// Gives every input its shape. No flag is ever ignored: one that has nothing to bind is an error.
    /// `export_help` says how to export this format with open sizes.
    pub fn bind(&self, declared: &[DeclaredInput], export_help: &str) -> Result<Inputs> {
        let mut inputs = Inputs::default();
        self.bind_names(declared, &mut inputs)?;
        inputs.doubts = self.doubts(declared, true);
        let axes = axes::of(declared);
        // With no open axis for it, a flag replaces the fixed size of the input that has the most axes.
        let fixed_size = |meaning: Meaning| {
            let is_fixed = !axes.iter().any(|axis| axis.meaning == meaning && axis.dim.is_open());
            leading(&axes, meaning)
                .map(|axis| axis.dim.clone())
                .filter(|_| is_fixed)
        };
        let (fixed_batch, fixed_seq) = (fixed_size(Meaning::Batch), fixed_size(Meaning::Sequence));
        let taken: Vec<Meaning> = [Meaning::Batch, Meaning::Sequence]
            .into_iter()
            .filter(|&meaning| axes.iter().any(|axis| axis.meaning == meaning && self.sets(axis)))
            .collect();

        let mut remaining = axes.iter();
        for input in declared {
            let given = self
                .shapes
                .iter()
                .rev()
                .find(|(name, _)| *name == input.name)
                .map(|(_, shape)| shape);
            let Some(dims) = &input.dims else {
                inputs.is_open = true;
                if given.is_none() {
                    inputs.guesses.add(
                        &input.name,
                        format!(
                            "its rank is unknown, and it is taken as a scalar; set --shape {}=2x3",
                            input.name
                        ),
                    );
                }
                inputs.shapes.push(given.cloned().unwrap_or_default());
                continue;
            };
            let mut shape = Shape::new();
            for axis in remaining.by_ref().take(dims.len()) {
                let (dim, meaning) = (axis.dim, axis.meaning);
                let (flag, wanted, fixed) = match meaning {
                    Meaning::Batch => ("batch", self.batch, &fixed_batch),
                    Meaning::Sequence => ("seq", self.seq, &fixed_seq),
                    Meaning::Other => ("", None, &None),
                };
                // `--dim` and `--shape` win over a flag that has another axis to set.
                let is_open_to_flag = dim.is_open() && (self.sets(axis) || !taken.contains(&meaning));
                let is_flagged = is_open_to_flag || fixed.as_ref() == Some(dim);
                let wanted = wanted.filter(|_| is_flagged);
                let given = given.map(|shape| shape[axis.index]);
                let size = bind_axis(&input.name, dim, given, wanted, flag, &mut inputs)?;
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

    fn flag_for(&self, meaning: Meaning) -> Option<u64> {
        match meaning {
            Meaning::Batch => self.batch,
            Meaning::Sequence => self.seq,
            Meaning::Other => None,
        }
    }

    /// Whether `--batch` or `--seq` is for this open axis, and no other flag gives it another size.
    fn sets(&self, axis: &InputAxis<'_>) -> bool {
        let Some(wanted) = self.flag_for(axis.meaning).filter(|_| axis.dim.is_open()) else {
            return false;
        };
        let shape = self.shapes.iter().rev().find(|(name, _)| *name == axis.input.name);
        let named = self
            .dims
            .iter()
            .rev()
            .find(|(name, _)| Some(name.as_str()) == axis.dim.name());
        let given = shape
            .and_then(|(_, shape)| shape.get(axis.index))
            .or(named.map(|(_, size)| size));
        given.is_none_or(|&size| size == wanted)
    }

    /// Says where `--batch` and `--seq` go by places that often mean something else. `are_names_real` is false where
    /// the importer made the names up from the places.
    pub(super) fn doubts(&self, declared: &[DeclaredInput], are_names_real: bool) -> Guesses {
        let (axes, mut doubts) = (axes::of(declared), Guesses::default());
        let is_placed = |axis: &InputAxis<'_>| {
            axis.dim.is_open() && !(are_names_real && axis.dim.name().and_then(axes::named_meaning).is_some())
        };
        let may_be_time_major = |pair: &&[InputAxis<'_>]| {
            (pair[0].rank, pair[0].meaning, pair[1].index, pair[1].meaning) == (3, Meaning::Batch, 1, Meaning::Sequence)
                && pair.iter().all(is_placed)
                && pair.iter().any(|axis| self.sets(axis))
        };
        if let Some(pair) = axes.windows(2).find(may_be_time_major) {
            let name = &pair[0].input.name;
            let assumed = format!("axis 0 of `{name}` is taken as the batch, and axis 1 as the sequence");
            doubts.add(
                "axis order",
                format!("{assumed}; if time comes first, set it with --shape {name}=AxBxC"),
            );
        }
        for (flag, meaning) in [("--batch", Meaning::Batch), ("--seq", Meaning::Sequence)] {
            let set: Vec<_> = axes
                .iter()
                .filter(|axis| axis.meaning == meaning && self.sets(axis))
                .collect();
            let (Some(first), Some(main)) = (set.first(), leading(&axes, meaning)) else {
                continue;
            };
            if !set.iter().all(|axis| is_placed(axis)) {
                continue;
            }
            let (name, main_name) = (&first.input.name, &main.input.name);
            let names = names::distinct(set.iter().filter_map(|axis| axis.dim.name()));
            if let Dim::Fixed(size) = main.dim
                && set.iter().all(|axis| axis.input.name != *main_name)
            {
                let done = format!("it sets axis {} of `{name}`, by its place", first.index);
                doubts.add(
                    flag,
                    format!("{done}, and leaves `{main_name}` at the {size} that the file fixes"),
                );
            } else if let ([one, other, ..], true) = (&names[..], are_names_real) {
                doubts.add(
                    flag,
                    format!("it sets both `{one}` and `{other}`, by their places; --dim sets one apart"),
                );
            }
        }
        doubts
    }

    /// Checks the names in `--dim` and `--shape`, and records the named sizes that they give.
    fn bind_names(&self, declared: &[DeclaredInput], inputs: &mut Inputs) -> Result<()> {
        let all_dims = declared.iter().flat_map(|input| input.dims.iter().flatten());
        let mut known: Vec<&str> = all_dims.filter_map(Dim::name).collect();
        known.sort_unstable();
        known.dedup();
        for (name, size) in &self.dims {
            if !known.contains(&name.as_str()) {
                let error = names::unknown("dimension", name, known.iter().copied());
                return Err(error
                    .or_help("this model names none; use --batch, --seq or --shape")
                    .at("--dim"));
            }
            inputs.dims.insert(name.clone(), *size);
        }
        for (name, shape) in &self.shapes {
            let Some(input) = declared.iter().find(|input| input.name == *name) else {
                return Err(
                    names::unknown("input", name, declared.iter().map(|input| input.name.as_str())).at("--shape"),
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
    let named = if let Dim::Named(name) = dim {
        inputs.dims.get(name).copied()
    } else {
        None
    };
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
                "the file fixes a size of {fixed}, which is changed to {size}; any constant that was worked out from \
                 it stays as it was"
            ));
        }
        (Dim::Fixed(0), None) => {
            let message =
                "the file gives it a size of 0, so it is taken as empty; some exporters mean an open size by that";
            inputs
                .guesses
                .add(input, format!("{message}: set it with --shape {input}=AxBxC"));
            return Ok(0);
        }
        (&Dim::Fixed(fixed), _) => return Ok(fixed),
        (Dim::Named(name), None) => inputs
            .guesses
            .add(name, format!("taken as 1; set it with --dim {name}=N")),
        (Dim::Open, None) if !flag.is_empty() => inputs.guesses.add(flag, format!("taken as 1; set it with --{flag}")),
        (Dim::Open, None) => inputs.guesses.add(
            input,
            format!("an open size is taken as 1; set it with --shape {input}=AxBxC"),
        ),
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
            error.or_help(format!(
                "the file is built for fixed sizes, and cannot be rebound: {export_help}"
            ))
        } else if self.guesses != Guesses::default() {
            let unset: Vec<String> = self
                .guesses
                .clone()
                .into_vec()
                .into_iter()
                .map(|guess| guess.subject)
                .collect();
            let assumed = format!("some input sizes were taken as 1 ({:.200})", unset.join(", "));
            error.or_help(format!("{assumed}; give them with --batch, --seq, --dim or --shape"))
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
            text.parse().map_or_else(
                |_| {
                    if *text == "?" {
                        Dim::Open
                    } else {
                        Dim::Named((*text).into())
                    }
                },
                Dim::Fixed,
            )
        };
        DeclaredInput {
            name: name.into(),
            dims: Some(dims.iter().map(dim).collect()),
        }
    }

    #[test]
    fn names_decide_before_places() {
        let declared = [
            input("ids", &["sequence", "batch_size"]),
            input("past", &["batch_size", "past_length", "64"]),
        ];
        let inputs = Sizes {
            batch: Some(4),
            seq: Some(9),
            ..Sizes::default()
        }
        .bind(&declared, "")
        .unwrap();
        assert_eq!(
            (&inputs.shapes[0][..], &inputs.shapes[1][..]),
            (&[9, 4][..], &[4, 1, 64][..])
        );
        assert!(inputs.guesses.has("past_length"));
    }

    /// The shapes, and the subjects of the doubts.
    fn bound(sizes: &Sizes, declared: &[DeclaredInput]) -> (Vec<Vec<u64>>, Vec<String>) {
        let inputs = sizes.bind(declared, "").unwrap();
        let subjects = inputs
            .doubts
            .into_vec()
            .into_iter()
            .map(|doubt| doubt.subject)
            .collect();
        (inputs.shapes.iter().map(|shape| shape.to_vec()).collect(), subjects)
    }

    fn both() -> Sizes {
        Sizes {
            batch: Some(8),
            seq: Some(100),
            ..Sizes::default()
        }
    }

    #[test]
    fn a_name_has_one_meaning() {
        let others: [(&[&str], &[u64]); 3] = [
            (&["1", "N", "64"], &[1, 8, 64]),
            (&["T", "T"], &[100, 100]),
            (&["T"], &[100]),
        ];
        for (dims, expected) in others {
            let (shapes, _) = bound(&both(), &[input("other", dims), input("x", &["N", "T", "32"])]);
            assert_eq!(shapes, [expected, &[8, 100, 32]]);
        }
    }

    #[test]
    fn channels_may_come_before_the_sequence() {
        assert_eq!(
            bound(&both(), &[input("mel", &["batch", "80", "frames"])]),
            (vec![vec![8, 80, 100]], vec![])
        );
    }

    #[test]
    fn a_named_size_wins_only_where_the_flag_has_another() {
        let sizes = Sizes {
            dims: vec![("encoder_length".into(), 1500)],
            ..both()
        };
        let declared = [
            input("audio", &["batch", "encoder_length"]),
            input("ids", &["batch", "decoder_length"]),
        ];
        assert_eq!(bound(&sizes, &declared).0, [[8, 1500], [8, 100]]);
        assert_eq!(sizes.bind(&declared, "").unwrap().seq, Some(100));
        assert!(
            sizes
                .bind(&declared[..1], "")
                .unwrap_err()
                .cause()
                .contains("contradicts")
        );
    }

    #[test]
    fn a_place_that_may_mislead_is_a_doubt() {
        assert_eq!(bound(&both(), &[input("x", &["T", "N", "32"])]).1, ["axis order"]);
        assert!(bound(&both(), &[input("x", &["batch", "T", "32"])]).1.is_empty());
        let (batch, boxes) = (Sizes { seq: None, ..both() }, input("boxes", &["K", "4"]));
        for first in ["1", "N"] {
            assert_eq!(
                bound(&batch, &[input("image", &[first, "3", "9", "9"]), boxes.clone()]).1,
                ["--batch"]
            );
        }
        assert!(
            bound(&batch, &[input("image", &["batch", "3", "9", "9"]), boxes])
                .1
                .is_empty()
        );
    }

    #[test]
    fn a_flag_is_never_ignored() {
        let image = [input("image", &["8", "224", "224", "3"]), input("scale", &["3"])];
        assert!(
            Sizes {
                seq: Some(9),
                ..Sizes::default()
            }
            .bind(&image, "")
            .is_err()
        );
        let rebound = Sizes {
            batch: Some(2),
            ..Sizes::default()
        }
        .bind(&image, "")
        .unwrap();
        assert_eq!(
            (rebound.shapes[0][0], rebound.shapes[1][0], rebound.is_overridden),
            (2, 3, true)
        );
    }
}
