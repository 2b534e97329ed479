//! Gives an archive's symbols their values, from the user's flags or else the exported sizes.

use super::expression::{Expr, axis_symbol};
use super::schema::{Argument, Exported, Size, TensorMeta};
use super::symbols::Symbols;
use crate::error::{Located, Result, bail, ensure};
use crate::graph::{Func, Guesses, MOST_AXES};
use crate::import::axes::sequence_axis;
use crate::import::{DeclaredInput, Dim, Inputs, Sizes};
use crate::units::show;

pub const EXPORT_HELP: &str = "export it with dynamic sizes, from an example in which they are 2 or more: \
    torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))";
const MOST_OPEN_SIZES: usize = 1024;

/// A symbol, or an expression such as `2*s0`, that is the size of some axes of the inputs.
struct OpenSize<'a> {
    size: &'a Size,
    /// The archive's names are arbitrary, so a size is called after its purpose where its place tells that.
    name: String,
    purpose: Option<&'static str>,
    /// The first axis that has this size.
    axis: usize,
}

type Suits = fn(&[Size], usize) -> bool;

/// What an axis is usually for. Earlier rows win: positions of shape `[length]` are no batch.
const PURPOSES: [(Option<&str>, Suits); 5] = [
    (Some("seq"), |sizes, axis| {
        sequence_axis(sizes.len(), |axis| is_open(&sizes[axis])) == Some(axis)
    }),
    (Some("batch"), |_, axis| axis == 0),
    (Some("height"), |sizes, axis| {
        axis == 2 && sizes.len() == 4 && is_open(&sizes[3])
    }),
    (Some("width"), |sizes, axis| {
        axis == 3 && sizes.len() == 4 && is_open(&sizes[2])
    }),
    (None, |_, _| true),
];

fn is_open(size: &Size) -> bool {
    !matches!(size.expr, Expr::Number(_))
}

fn open_sizes<'a>(tensors: &[(&str, &'a TensorMeta)]) -> Result<Vec<OpenSize<'a>>> {
    let axes = || {
        tensors
            .iter()
            .flat_map(|(_, meta)| (0..meta.sizes.len()).map(|axis| (&meta.sizes[..], axis)))
    };
    let mut found = Vec::<OpenSize>::new();
    for (purpose, suits) in PURPOSES {
        let first = found.len();
        for (sizes, axis) in axes().filter(|&(sizes, axis)| is_open(&sizes[axis]) && suits(sizes, axis)) {
            let size = &sizes[axis];
            // Axes that serve one purpose had one size in the example, though they may have a symbol each.
            let is_odd = purpose.is_some() && found.get(first).is_some_and(|first| first.size.hint != size.hint);
            if is_odd || found.iter().any(|open| open.size.expr == size.expr) {
                continue;
            }
            let name = match (purpose, found.len() - first) {
                (Some(purpose), 0) => purpose.to_owned(),
                (Some(purpose), twins) => format!("{purpose}_{}", twins + 1),
                (None, others) => size
                    .expr
                    .as_symbol()
                    .map_or_else(|| format!("derived_{others}"), str::to_owned),
            };
            ensure!(
                found.len() < MOST_OPEN_SIZES,
                "the inputs have more than {MOST_OPEN_SIZES} different open sizes"
            );
            found.push(OpenSize {
                size,
                name,
                purpose,
                axis,
            });
        }
    }
    Ok(found)
}

fn declare(tensors: &[(&str, &TensorMeta)], open: &[OpenSize<'_>]) -> Result<Vec<DeclaredInput>> {
    let dim = |size: &Size| match open.iter().find(|open| open.size.expr == size.expr) {
        Some(open) => Ok(Dim::Named(open.name.clone())),
        None => Ok(Dim::Fixed(Symbols::default().size(&size.expr)?.0)),
    };
    let declare = |&(name, meta): &(&str, &TensorMeta)| {
        let dims = meta
            .sizes
            .iter()
            .map(dim)
            .collect::<Result<_>>()
            .at(|| format!("input `{name}`"))?;
        Ok(DeclaredInput {
            name: name.to_owned(),
            dims: Some(dims),
        })
    };
    tensors.iter().map(declare).collect()
}

pub fn bind(exported: &Exported, sizes: &Sizes) -> Result<(Inputs, Symbols)> {
    let (graph, specs) = (
        &exported.graph_module.graph,
        &exported.graph_module.signature.input_specs,
    );
    let (mut symbols, mut guesses, mut sizes) = (Symbols::default(), Guesses::default(), sizes.clone());
    let (mut tensors, mut numbers) = (Vec::new(), Vec::new());
    for (argument, _) in graph
        .inputs
        .iter()
        .zip(specs)
        .filter(|(_, spec)| spec.stored().is_none())
    {
        match argument {
            Argument::Tensor(name) => {
                let meta = graph.tensor(name)?;
                ensure!(
                    meta.sizes.len() <= MOST_AXES,
                    "input `{name}` has more than {MOST_AXES} axes"
                );
                tensors.push((name.as_str(), meta));
            }
            Argument::Scalar(name) => {
                numbers.extend(graph.scalar(name).filter(|size| is_open(size)).map(|size| OpenSize {
                    size,
                    name: name.clone(),
                    purpose: None,
                    axis: usize::MAX,
                }))
            }
            _ => {}
        }
    }
    let mut open = open_sizes(&tensors)?;
    let declared = declare(&tensors, &open)?;
    for (name, _) in &mut sizes.dims {
        if let Some(open) = open.iter().find(|open| open.size.expr.as_symbol() == Some(name)) {
            name.clone_from(&open.name);
        }
    }
    // An integer argument is no axis of any input, so the shared binding must not see it.
    let mut given: Vec<(String, u64)> = sizes
        .dims
        .extract_if(.., |(name, _)| numbers.iter().any(|number| number.name == *name))
        .collect();
    let flagged = sizes.bind(&declared, EXPORT_HELP)?;
    refuse_overrides(&declared, &flagged)?;
    given.extend(flagged.dims.into_iter().filter(|(name, _)| !flagged.guesses.has(name)));

    let axis_count = open.len();
    open.extend(numbers);
    settle(&open, &given, &mut symbols, &mut guesses)?;
    check_ranges(exported, &open, &symbols)?;
    let settled = |open: &OpenSize<'_>| Ok((open.name.clone(), symbols.size(&open.size.expr)?.0));
    sizes.dims = open[..axis_count].iter().map(settled).collect::<Result<_>>()?;
    let mut inputs = sizes.bind(&declared, EXPORT_HELP)?;
    inputs
        .dims
        .extend(open[axis_count..].iter().map(settled).collect::<Result<Vec<_>>>()?);
    check_guards(exported, &declared, &inputs, &mut guesses)?;
    Ok((
        Inputs {
            guesses,
            doubts: sizes.doubts(&declared, false),
            ..inputs
        },
        symbols,
    ))
}

/// Every shape in the archive was worked out from a fixed size, so that size cannot change.
fn refuse_overrides(declared: &[DeclaredInput], inputs: &Inputs) -> Result<()> {
    for (input, shape) in declared.iter().zip(&inputs.shapes) {
        for (axis, (dim, &size)) in input.dims.iter().flatten().zip(shape).enumerate() {
            if let &Dim::Fixed(fixed) = dim {
                ensure!(
                    fixed == size,
                    "axis {axis} of input `{}` is fixed at {fixed}, and cannot be {size}",
                    input.name,
                    help("{EXPORT_HELP}")
                );
            }
        }
    }
    Ok(())
}

/// Binds every open size: as given, else like its given twin, else as exported.
fn settle(open: &[OpenSize<'_>], given: &[(String, u64)], symbols: &mut Symbols, guesses: &mut Guesses) -> Result<()> {
    let given_to = |open: &OpenSize<'_>| {
        given
            .iter()
            .rev()
            .find(|(name, _)| *name == open.name)
            .map(|&(_, size)| size)
    };
    // An expression can be solved only once all but one of its symbols are known.
    let mut order: Vec<&OpenSize> = open.iter().collect();
    order.sort_by_key(|open| (given_to(open).is_none(), open.size.expr.as_symbol().is_none()));
    let mut chosen = Vec::new();
    for &this in &order {
        let is_twin = |other: &&OpenSize<'_>| {
            this.purpose.is_some()
                && (other.purpose, other.axis) == (this.purpose, this.axis)
                && other.name != this.name
        };
        let twin = open
            .iter()
            .filter(is_twin)
            .find_map(|twin| Some((&twin.name, given_to(twin)?)));
        let (name, expr) = (&this.name, &this.size.expr);
        let size = match (given_to(this), twin, this.size.hint) {
            (Some(size), Some((twin, other)), _) if other != size => {
                if !guesses.has(twin) {
                    guesses.add(name, format!(
                        "it is {size} and `{twin}` is {other}; they were equal at export, and the file does not say \
                         whether they must be"
                    ));
                }
                size
            }
            (Some(size), ..) => size,
            _ if symbols.unbound(expr).is_none() => continue,
            (None, Some((twin, size)), _) => {
                guesses.add(
                    name,
                    format!("taken as {size}, like `{twin}`, which it equalled at export; set it with --dim {name}=N"),
                );
                size
            }
            (None, None, Some(hint)) => {
                let (subject, flag) = match this.purpose {
                    Some(purpose @ ("batch" | "seq")) => (purpose, format!("--{purpose}")),
                    _ => (name.as_str(), format!("--dim {name}=N")),
                };
                guesses.add(
                    subject,
                    format!("taken as {hint}, the size at export; set it with {flag}"),
                );
                hint as u64
            }
            (None, None, None) => {
                bail!(
                    "the file has no example size for `{name}`",
                    help("give it with --dim {name}=N")
                )
            }
        };
        solve(expr, size, symbols);
        chosen.push((this, size));
    }
    for (OpenSize { name, size, .. }, wanted) in chosen {
        // A first try fails if the expression has a symbol that was bound later.
        solve(&size.expr, wanted, symbols);
        let (found, _) = symbols.size(&size.expr).at(|| format!("dimension `{name}`"))?;
        ensure!(
            found == wanted,
            "dimension `{name}` cannot be {wanted}: it was exported as a function of another size, which gives {found}",
            help("give sizes that agree with the dynamic_shapes of the export")
        );
    }
    Ok(())
}

/// Binds the one unbound symbol of `a * symbol + b`, which is all that an input's size may be.
fn solve(expr: &Expr, size: u64, symbols: &mut Symbols) {
    let Some(unknown) = symbols.unbound(expr) else { return };
    let at = |trial: f64| {
        expr.evaluate(&|name| {
            if name == unknown {
                Some(trial)
            } else {
                symbols.get(name)
            }
        })
    };
    if let (Some(offset), Some(next)) = (at(0.0), at(1.0)) {
        symbols.set(unknown, ((size as f64 - offset) / (next - offset)).ceil(), false);
    }
}

fn check_ranges(exported: &Exported, open: &[OpenSize<'_>], symbols: &Symbols) -> Result<()> {
    for OpenSize { name, size, .. } in open {
        let Some((symbol, range)) = size
            .expr
            .find(&|leaf| exported.range_constraints.get_key_value(leaf.as_symbol()?))
        else {
            continue;
        };
        let Some(value) = symbols.get(symbol) else { continue };
        // Export reasons as if no size were 0 or 1, but PyTorch runs the result with those too.
        let limits = [
            ("least", range.min_val.filter(|&least| least > 2.0 && value < least)),
            ("most", range.max_val.filter(|&most| value > most)),
        ];
        if let Some((side, limit)) = limits.into_iter().find_map(|(side, limit)| Some((side, limit?))) {
            let at_limit = size
                .expr
                .evaluate(&|name| if name == symbol { Some(limit) } else { symbols.get(name) });
            bail!(
                "dimension `{name}` is {}, but the model was exported for at {side} {}",
                symbols.size(&size.expr)?.0,
                at_limit.unwrap_or(limit),
                help("give a size in that range, or export the model for a wider one")
            );
        }
    }
    Ok(())
}

/// Guards are the conditions that tracing relied on. Those that mention more than input sizes are passed over.
fn check_guards(exported: &Exported, declared: &[DeclaredInput], inputs: &Inputs, guesses: &mut Guesses) -> Result<()> {
    let mut axes = Symbols::default();
    for (input, shape) in declared.iter().zip(&inputs.shapes) {
        for (axis, &size) in shape.iter().enumerate() {
            axes.set(&axis_symbol(&input.name, axis), size as f64, false);
        }
    }
    for text in &exported.guards_code {
        let Some(guard) = Expr::parse(text).ok().filter(|guard| axes.certain(guard) == Some(0.0)) else {
            continue;
        };
        let shapes: Vec<String> = inputs.shapes.iter().take(4).map(|shape| show::shape(shape)).collect();
        let broken = format!(
            "the export relies on `{text:.200}`, which is false for inputs of {}",
            shapes.join(", ")
        );
        match &guard {
            // Sizes in the file were simplified with it.
            Expr::Apply(Func::Equal, _) => {
                bail!(
                    "{broken}",
                    help("give sizes that meet it, or export the model at these sizes")
                )
            }
            _ if only_excludes_one(&guard) => {}
            _ => guesses.add(
                "guards",
                format!("{broken}; the model itself may take another path there"),
            ),
        }
    }
    Ok(())
}

/// Tracing asks whether a size is 1 to decide on strides and broadcasting, which leaves the sizes as they are.
fn only_excludes_one(guard: &Expr) -> bool {
    use Expr::Number;
    let Expr::Apply(func, operands) = guard else {
        return false;
    };
    matches!(
        (func, &operands[..]),
        (Func::NotEqual, _)
            | (Func::Greater, [_, Number(1.0)])
            | (Func::Less, [Number(1.0), _])
            | (Func::GreaterEqual, [_, Number(2.0)])
            | (Func::LessEqual, [Number(2.0), _])
    )
}
