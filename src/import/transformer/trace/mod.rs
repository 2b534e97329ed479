//! Runs a family's formulas on a config. The operations that they call are written down, in order, as a [`Plan`].

mod evaluate;
mod layers;
mod mixing;
mod operations;
mod weights;

use std::rc::Rc;

use compact_str::{CompactString, format_compact};
use rustc_hash::{FxHashMap, FxHashSet};
pub use weights::Matrix;

use super::Media;
use super::config::Config;
use super::formula::{Arguments, Data, Term};
use super::plan::{Action, Body, Plan, PlannedOp, Slot, Width};
use crate::error::{Result, ensure};
use crate::graph::{Part, Tower};

/// The definitions that dryfit itself reads.
pub const ENTRY_POINTS: [&str; 6] = [
    "model",
    "generates",
    "position_limit",
    "image_tokens",
    "audio_tokens",
    "prediction_layers",
];
const MOST_STEPS: usize = 200_000;

/// What formulas are told about the run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Request {
    pub media: Media,
    pub predicts: bool,
}

/// A tensor, as a formula holds it.
#[derive(Debug, Clone, Copy)]
pub struct Traced {
    slot: Slot,
    /// The last axis.
    width: Width,
    /// The first axis of a weight.
    rows: Option<Width>,
}

/// What a block has said about the steps that follow, until it returns.
#[derive(Debug, Clone, Default)]
struct Module {
    path: CompactString,
    stored_as: CompactString,
    part: Part,
    tower: Tower,
    /// Weights are made once for all the modules that share this name.
    shared: Option<CompactString>,
}

/// A body in the making.
#[derive(Debug, Default)]
struct Draft {
    steps: Vec<PlannedOp>,
    slots: usize,
    names: FxHashSet<CompactString>,
    /// For each name of shared modules: its weights, and how many of them the current module has asked for.
    shared: FxHashMap<CompactString, (Vec<Traced>, usize)>,
    is_layer: bool,
}

struct Tracer<'a> {
    configs: &'a [Config],
    request: Request,
    values: evaluate::Values<'a>,
    module: Rc<Module>,
    draft: Draft,
    steps: usize,
    layers_by_tower: FxHashMap<Tower, u64>,
    plan: Plan,
}

impl<'a> Tracer<'a> {
    fn new(configs: &'a [Config], request: Request) -> Self {
        Self {
            configs,
            request,
            values: evaluate::Values::default(),
            module: Rc::default(),
            draft: Draft::default(),
            steps: 0,
            layers_by_tower: FxHashMap::default(),
            plan: Plan::default(),
        }
    }
}

/// A family's definition for the first layer of the config at `place`, if it is a number, a switch or a text.
pub fn definition(configs: &[Config], place: usize, name: &str, request: Request) -> serde_json::Value {
    let mut tracer = Tracer::new(configs, request);
    tracer.values.enter(Some(0));
    match tracer.name(place, name).unwrap_or_default().data {
        Data::Flag(is_on) => is_on.into(),
        Data::Number(number) if number.fract() == 0.0 => (number as i64).into(),
        Data::Number(number) => number.into(),
        Data::Text(text) => text.into(),
        _ => serde_json::Value::Null,
    }
}

pub fn trace(configs: &[Config], request: Request) -> Result<Plan> {
    let mut tracer = Tracer::new(configs, request);
    let model = tracer.name(0, "model")?;
    let results = slots_of(&tracer.call(&model, Arguments::default())?)?;
    let mut size = |name| {
        tracer
            .name(0, name)
            .and_then(|term| (!term.is_none()).then(|| term.count()).transpose())
    };
    let position_limit = size("position_limit")?.filter(|&limit| limit > 0);
    let image_tokens = size("image_tokens")?;
    let audio_tokens = size("audio_tokens")?;
    let prediction_layers = size("prediction_layers")?.unwrap_or(0);
    let generates = tracer.name(0, "generates")?.holds();
    let towers = &tracer.layers_by_tower;
    let mut plan = Plan {
        body: Body {
            steps: tracer.draft.steps,
            results,
        },
        layers: towers
            .get(&Tower::Text)
            .copied()
            .unwrap_or(towers.values().sum())
            .max(1),
        generates,
        position_limit,
        image_tokens,
        audio_tokens,
        prediction_layers,
        ..tracer.plan
    };
    ensure!(!plan.body.results.is_empty(), "`model` returns no tensor");
    plan.labels.heads = plan.labels.heads.max(1);
    if plan.labels.kv_heads == 0 {
        plan.labels.kv_heads = plan.labels.heads;
    }
    Ok(plan)
}

/// One tensor or a list of them, without any `none`.
fn tensors_of(term: &Term<'_>) -> Result<Vec<Traced>> {
    match &term.data {
        Data::None => Ok(Vec::new()),
        Data::List(items) => items.iter().filter(|item| !item.is_none()).map(Term::tensor).collect(),
        _ => Ok(vec![term.tensor()?]),
    }
}

fn slots_of(term: &Term<'_>) -> Result<Vec<Slot>> {
    Ok(tensors_of(term)?.iter().map(|tensor| tensor.slot).collect())
}

/// Tensors as the inputs of a step, where `none` is one that is not there.
fn inputs_of(terms: &[Term<'_>]) -> Result<Vec<Option<Slot>>> {
    let slot = |term: &Term<'_>| {
        (!term.is_none())
            .then(|| term.tensor().map(|tensor| tensor.slot))
            .transpose()
    };
    terms.iter().map(slot).collect()
}

/// One tensor as it is, and several as a list.
fn term_of<'a>(tensors: &[Traced]) -> Term<'a> {
    match tensors {
        [one] => Data::Tensor(*one).into(),
        _ => Data::List(tensors.iter().map(|&tensor| Data::Tensor(tensor).into()).collect()).into(),
    }
}

fn joined(front: &str, sign: char, rest: &str) -> CompactString {
    match front.is_empty() || rest.is_empty() {
        true => format_compact!("{front}{rest}"),
        false => format_compact!("{front}{sign}{rest}"),
    }
}

impl<'a> Tracer<'a> {
    /// `name`, with a number after it if the module has used it before.
    fn unique(&mut self, name: &str) -> CompactString {
        let mut candidate = CompactString::from(name);
        let mut number = 1;
        while !self.draft.names.insert(joined(&self.module.path, '/', &candidate)) {
            // Past a few tries, the count of names is one that cannot have been used.
            number = if number < 16 {
                number + 1
            } else {
                number.max(self.draft.names.len()) + 1
            };
            candidate = format_compact!("{name}_{number}");
        }
        candidate
    }

    /// Appends a step whose name is unique already, with one result for each of `widths`.
    fn push(
        &mut self,
        name: CompactString,
        part: Part,
        action: Action,
        inputs: &[Option<Slot>],
        widths: &[Width],
    ) -> Result<Vec<Traced>> {
        ensure!(
            !self.values.is_within_value(),
            "a value cannot build anything",
            help("make it a block, with brackets after its name")
        );
        self.steps += 1;
        ensure!(self.steps <= MOST_STEPS, "the model has more than {MOST_STEPS} steps");
        self.draft.steps.push(PlannedOp {
            module: self.module.path.clone(),
            name,
            part,
            inputs: inputs.into(),
            results: widths.len(),
            action,
        });
        Ok(widths.iter().map(|&width| self.new_slot(width)).collect())
    }

    fn new_slot(&mut self, width: Width) -> Traced {
        self.draft.slots += 1;
        Traced {
            slot: self.draft.slots - 1,
            width,
            rows: None,
        }
    }

    /// Appends a step of the module's own part.
    fn step(&mut self, name: &str, action: Action, inputs: &[Option<Slot>], widths: &[Width]) -> Result<Term<'a>> {
        self.step_of(self.module.part, name, action, inputs, widths)
    }

    fn step_of(
        &mut self,
        part: Part,
        name: &str,
        action: Action,
        inputs: &[Option<Slot>],
        widths: &[Width],
    ) -> Result<Term<'a>> {
        let name = self.unique(name);
        Ok(term_of(&self.push(name, part, action, inputs, widths)?))
    }
}
