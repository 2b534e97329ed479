//! Stacks of layers. A block is run only for those layers that differ from all before them.

use std::rc::Rc;

use super::evaluate::Reading;
use super::{Draft, Module, Traced, Tracer, tensors_of, term_of};
use crate::error::{Result, ensure};
use crate::import::transformer::formula::{Arguments, Data, Term};
use crate::import::transformer::plan::{Action, Body, Layers};

const MOST_LAYERS: u64 = 4096;
/// A layer is compared with this many earlier kinds before it is traced anew.
const MOST_COMPARED: usize = 16;

/// The arguments that `layers` and `loop` have in common.
struct Stack<'a> {
    block: Term<'a>,
    first: u64,
    count: u64,
    carried: Vec<Traced>,
    /// What every layer is given after the carried tensors.
    beside: Vec<Term<'a>>,
}

/// A layer that was traced: what its block read, and the place of its body.
struct Seen<'a> {
    readings: Vec<(Reading<'a>, Term<'a>)>,
    place: usize,
}

impl<'a> Stack<'a> {
    fn read(given: &mut Arguments<'a>) -> Result<Self> {
        let (block, count) = (given.take("block"), given.take("count"));
        if count.count()? > MOST_LAYERS {
            return Err(count.unfit(&format!("at most {MOST_LAYERS} layers")));
        }
        let carried = tensors_of(&Data::List(given.rest().into()).into())?;
        ensure!(!carried.is_empty(), "the layers are given no tensor");
        Ok(Self {
            block,
            first: given.named("first").optional_size()?.unwrap_or(0),
            count: count.count()?,
            carried,
            beside: given.named("beside").items().collect(),
        })
    }
}

impl<'a> Tracer<'a> {
    fn run_layer(&mut self, block: &Term<'a>, carried: &[Traced], beside: &[Term<'a>]) -> Result<Vec<Traced>> {
        let carried_terms = carried.iter().map(|&tensor| Data::Tensor(tensor).into());
        let arguments = Arguments {
            positional: carried_terms.chain(beside.iter().cloned()).collect(),
            named: Vec::new(),
        };
        let results = tensors_of(&self.call(block, arguments)?)?;
        let widths = |tensors: &[Traced]| tensors.iter().map(|tensor| tensor.width.size).collect::<Vec<_>>();
        ensure!(
            widths(&results) == widths(carried),
            "a layer must return tensors as wide as those that it is given"
        );
        Ok(results)
    }

    /// Runs a block several times, each in line with the steps around it, so that they can share weights.
    pub(super) fn repeat_in_place(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let mut stack = Stack::read(given)?;
        for index in stack.first..stack.first + stack.count {
            let outer = self.values.enter(Some(index));
            // Within a layer, its own readings must not mix with those of the loop.
            let readings = std::mem::take(&mut self.values.readings);
            stack.carried = self.run_layer(&stack.block, &stack.carried, &stack.beside)?;
            self.values.readings = readings;
            self.values.enter(outer);
        }
        Ok(term_of(&stack.carried))
    }

    pub(super) fn layers(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        ensure!(!self.draft.is_layer, "a layer cannot hold layers");
        let stack = Stack::read(given)?;
        if stack.count == 0 {
            return Ok(term_of(&stack.carried));
        }
        let mut layers = Layers {
            tower: self.module.tower,
            first: stack.first,
            bodies: Vec::new(),
            order: Vec::new(),
        };
        let (outer, mut seen) = (self.values.enter(None), Vec::new());
        for layer in stack.first..stack.first + stack.count {
            self.values.enter(Some(layer));
            let place = match self.like_earlier(&seen)? {
                Some(place) => place,
                None => {
                    let body = self.trace_layer(&stack)?;
                    let place = layers
                        .bodies
                        .iter()
                        .position(|known| *known == body)
                        .unwrap_or_else(|| {
                            layers.bodies.push(body);
                            layers.bodies.len() - 1
                        });
                    let readings = std::mem::take(&mut self.values.readings);
                    seen.push(Seen { readings, place });
                    place
                }
            };
            layers.order.push(place);
        }
        self.values.enter(outer);
        *self.layers_by_tower.entry(layers.tower).or_default() += stack.count;
        let beside = stack.beside.iter().filter_map(|term| term.tensor().ok());
        let inputs: Vec<_> = stack
            .carried
            .iter()
            .copied()
            .chain(beside)
            .map(|tensor| Some(tensor.slot))
            .collect();
        let widths: Vec<_> = stack.carried.iter().map(|tensor| tensor.width).collect();
        self.step("layers", Action::Layers(layers), &inputs, &widths)
    }

    /// The body of an earlier layer for which all that its block read comes out the same.
    fn like_earlier(&mut self, seen: &[Seen<'a>]) -> Result<Option<usize>> {
        'earlier: for Seen { readings, place } in seen.iter().rev().take(MOST_COMPARED) {
            for (reading, term) in readings {
                if !self.read(*reading)?.equals(term) {
                    continue 'earlier;
                }
            }
            return Ok(Some(*place));
        }
        Ok(None)
    }

    fn trace_layer(&mut self, stack: &Stack<'a>) -> Result<Body> {
        let inner = Draft {
            is_layer: true,
            ..Draft::default()
        };
        let within = Module {
            tower: self.module.tower,
            ..Module::default()
        };
        let draft = std::mem::replace(&mut self.draft, inner);
        let module = std::mem::replace(&mut self.module, Rc::new(within));
        self.values.readings.clear();
        let carried: Vec<Traced> = stack.carried.iter().map(|tensor| self.new_slot(tensor.width)).collect();
        let mut beside = stack.beside.clone();
        for term in &mut beside {
            match &mut term.data {
                Data::Tensor(tensor) => *tensor = self.new_slot(tensor.width),
                Data::List(_) => return Err(term.unfit("a tensor or a number")),
                _ => {}
            }
        }
        let results = self.run_layer(&stack.block, &carried, &beside)?;
        self.module = module;
        Ok(Body {
            steps: std::mem::replace(&mut self.draft, draft).steps,
            results: results.iter().map(|tensor| tensor.slot).collect(),
        })
    }
}
