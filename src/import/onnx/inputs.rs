//! Binding the inputs, some of whose dimensions follow from others.

use std::collections::{BTreeMap, BTreeSet};

use super::program::Body;
use super::{EXPORT_HELP, formula};
use crate::error::Result;
use crate::graph::Guesses;
use crate::import::{DeclaredInput, Dim, Inputs, Sizes, is_sequence_name};

/// A dimension that must equal a formula of others.
struct Derived<'a> {
    name: &'a str,
    formula: String,
    variables: Vec<String>,
    /// The file does not give this formula; the names suggest it.
    is_implied: bool,
}

pub fn declare(main: &Body) -> Vec<DeclaredInput> {
    let declare = |name| DeclaredInput {
        name: main.names[name].to_string(),
        dims: main.declared.get(&name).and_then(|declared| declared.dims.clone()),
    };
    main.inputs.iter().copied().map(declare).collect()
}

pub fn bind(declared: &[DeclaredInput], sizes: &Sizes) -> Result<Inputs> {
    let all_dims = declared.iter().flat_map(|input| input.dims.iter().flatten());
    let names: BTreeSet<&str> = all_dims.filter_map(Dim::name).collect();
    let derived = derived_dims(&names);
    if derived.is_empty() {
        return sizes.bind(declared, EXPORT_HELP);
    }
    // A variable such as the `h` of `32*h` may be no axis's own name.
    let is_hidden =
        |name: &String| !names.contains(&name[..]) && derived.iter().any(|dim| dim.variables.contains(name));
    let (hidden, dims): (Vec<_>, Vec<_>) = sizes.dims.iter().cloned().partition(|(name, _)| is_hidden(name));
    let mut sizes = Sizes { dims, ..sizes.clone() };
    let first = sizes.bind(declared, EXPORT_HELP)?;
    let mut known: BTreeMap<String, u64> = first
        .dims
        .into_iter()
        .filter(|(name, _)| !first.guesses.has(name))
        .chain(hidden)
        .collect();

    let mut guesses = Guesses::default();
    derived.iter().for_each(|dim| dim.solve(&mut known, &mut guesses));
    derived.iter().for_each(|dim| dim.settle(&mut known, &mut guesses));
    sizes.dims = known
        .iter()
        .filter(|(name, _)| !is_hidden(name))
        .map(|(name, &size)| (name.clone(), size))
        .collect();
    let mut inputs = sizes.bind(declared, EXPORT_HELP)?;
    inputs.dims.extend(known);
    inputs.guesses.extend(&guesses);
    Ok(inputs)
}

fn derived_dims<'a>(names: &BTreeSet<&'a str>) -> Vec<Derived<'a>> {
    let has = |name: &str, part: &str| name.to_lowercase().contains(part);
    let only = |test: &dyn Fn(&str) -> bool| {
        let plain = names.iter().filter(|name| formula::names(name).is_none() && test(name));
        <[&&str; 1]>::try_from(plain.collect::<Vec<_>>())
            .ok()
            .map(|[name]| (*name).to_owned())
    };
    let parts = only(&|name| has(name, "past") && !has(name, "total")).zip(only(&is_sequence_name));
    let derive = |&name: &&'a str| {
        // `batch-size` is a name, and no difference.
        let variables = formula::names(name).filter(|variables| {
            name.contains(['+', '*', '/', '(', ' ']) || variables.iter().any(|variable| names.contains(&variable[..]))
        });
        // A decoder's mask covers the past and the new tokens, even where its exporter had one new token in mind.
        let is_whole_length = |past: &str| match variables {
            None => has(name, "total") && (has(name, "seq") || has(name, "len")),
            Some(_) => name.replace(' ', "") == format!("{past}+1"),
        };
        Some(match parts.clone().filter(|(past, _)| is_whole_length(past)) {
            Some((past, new)) => Derived {
                name,
                formula: format!("{past} + {new}"),
                variables: vec![past, new],
                is_implied: true,
            },
            None => Derived {
                name,
                formula: name.to_owned(),
                variables: variables?,
                is_implied: false,
            },
        })
    };
    names.iter().filter_map(derive).collect()
}

impl Derived<'_> {
    /// Works back from a size that is given to the one variable that is not.
    fn solve(&self, known: &mut BTreeMap<String, u64>, guesses: &mut Guesses) {
        let open: BTreeSet<&String> = self
            .variables
            .iter()
            .filter(|name| !known.contains_key(*name))
            .collect();
        let (Some(&wanted), Some(&open), 1) = (known.get(self.name), open.first(), open.len()) else {
            return;
        };
        let size_at = |size| formula::evaluate(&self.formula, |name| known.get(name).copied().or(Some(size)));
        let (mut low, mut high) = (0u64, 1 << 32);
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if size_at(middle).is_none_or(|size| size < wanted) {
                (middle + 1, high)
            } else {
                (low, middle)
            };
        }
        if size_at(low) == Some(wanted) {
            if self.is_implied {
                let Self { name, formula, .. } = self;
                guesses.add(
                    open,
                    format!("taken as {low}, so that {formula} is {name}; set it with --dim {open}=N"),
                );
            }
            known.insert(open.clone(), low);
        }
    }

    /// Gives the dimension its size, or checks the one that it was given.
    fn settle(&self, known: &mut BTreeMap<String, u64>, guesses: &mut Guesses) {
        let Self { name, formula, .. } = self;
        for variable in &self.variables {
            known.entry(variable.clone()).or_insert_with(|| {
                guesses.add(variable, format!("taken as 1; set it with --dim {variable}=N"));
                1
            });
        }
        let size_of = |text| formula::evaluate(text, |variable| known.get(variable).copied());
        let Some(size) = size_of(formula) else { return };
        match known.get(*name) {
            Some(&given) if given != size => guesses.add(
                *name,
                format!("given as {given} and kept, although {formula} is {size}; the two should be equal"),
            ),
            Some(_) => {}
            None => {
                if self.is_implied && size_of(name) != Some(size) {
                    guesses.add(
                        *name,
                        format!("taken as {formula}, which is {size}; set it with --dim '{name}=N'"),
                    );
                }
                known.insert((*name).to_owned(), size);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mask's length, the past's length and the subjects of the guesses.
    fn decoder(mask: &str, dims: &[(&str, u64)]) -> (u64, u64, Vec<String>) {
        let input = |name: &str, length: &str| DeclaredInput {
            name: name.into(),
            dims: Some(vec![Dim::Named("batch".into()), Dim::Named(length.into())]),
        };
        let dims = dims.iter().map(|&(name, size)| (name.into(), size)).collect();
        let sizes = Sizes {
            batch: Some(2),
            seq: Some(5),
            dims,
            ..Sizes::default()
        };
        let inputs = bind(
            &[input("ids", "sequence"), input("mask", mask), input("keys", "past")],
            &sizes,
        )
        .unwrap();
        let subjects = inputs
            .guesses
            .into_vec()
            .into_iter()
            .map(|guess| guess.subject)
            .collect();
        (inputs.shapes[1][1], inputs.shapes[2][1], subjects)
    }

    #[test]
    fn a_formula_works_both_ways() {
        assert_eq!(decoder("past+sequence", &[("past", 7)]), (12, 7, vec![]));
        assert_eq!(decoder("past+sequence", &[("past+sequence", 5)]), (5, 0, vec![]));
        assert_eq!(decoder("past+sequence", &[]), (6, 1, vec!["past".into()]));
        assert_eq!(decoder("32*blocks", &[("past", 7), ("blocks", 3)]), (96, 7, vec![]));
    }

    #[test]
    fn an_implied_sum_is_a_guess_unless_it_is_given_and_holds() {
        assert_eq!(
            decoder("total_sequence", &[("past", 7), ("total_sequence", 12)]),
            (12, 7, vec![])
        );
        assert_eq!(
            decoder("total_sequence", &[("past", 7)]),
            (12, 7, vec!["total_sequence".into()])
        );
        assert_eq!(
            decoder("total_sequence", &[("total_sequence", 9)]),
            (9, 4, vec!["past".into()])
        );
        assert_eq!(
            decoder("total_sequence", &[("past", 7), ("total_sequence", 9)]).2,
            ["total_sequence"]
        );
        assert_eq!(decoder("past + 1", &[("past", 7)]), (12, 7, vec!["past + 1".into()]));
    }
}
