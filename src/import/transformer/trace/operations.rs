//! The table of operations that formulas can call, and the simple ones among them.

use std::rc::Rc;

use super::{Module, Tracer, inputs_of, joined};
use crate::error::{Result, error};
use crate::graph::{FeedForward, Func, Part, Tower};
use crate::import::transformer::formula::{Arguments, Data, Term};
use crate::import::transformer::plan::{Action, Stream, Width};
use crate::names;

const PARTS: [(&str, Part); 25] = {
    use FeedForward::*;
    [
        ("other", Part::Other),
        ("embedding", Part::Embedding),
        ("positions", Part::Positions),
        ("norm", Part::Norm),
        ("query", Part::Query),
        ("key", Part::Key),
        ("value", Part::Value),
        ("output", Part::Output),
        ("mixing", Part::Mixing),
        ("attention", Part::Attention),
        ("gate", Part::Gate(Dense)),
        ("up", Part::Up(Dense)),
        ("down", Part::Down(Dense)),
        ("activation", Part::Activation(Dense)),
        ("shared_gate", Part::Gate(Shared)),
        ("shared_up", Part::Up(Shared)),
        ("shared_down", Part::Down(Shared)),
        ("shared_activation", Part::Activation(Shared)),
        ("experts_gate", Part::Gate(Routed)),
        ("experts_up", Part::Up(Routed)),
        ("experts_down", Part::Down(Routed)),
        ("experts_activation", Part::Activation(Routed)),
        ("router", Part::Router),
        ("projector", Part::Projector),
        ("head", Part::Head),
    ]
};
const TOWERS: [(&str, Tower); 5] = [
    ("text", Tower::Text),
    ("encoder", Tower::Encoder),
    ("vision", Tower::Vision),
    ("audio", Tower::Audio),
    ("prediction", Tower::Prediction),
];
const STREAMS: [(&str, Stream); 3] = [
    ("whole", Stream::Whole),
    ("source", Stream::Source),
    ("target", Stream::Target),
];

/// What `term` names in `table`; `None` for `none`.
pub(super) fn chosen<T: Copy>(what: &str, term: &Term<'_>, table: &[(&str, T)]) -> Result<Option<T>> {
    let choose = || {
        let name = term.text()?;
        let found = table
            .iter()
            .find(|(known, _)| *known == name)
            .map(|&(_, choice)| choice);
        found.ok_or_else(|| names::unknown(what, name, table.iter().map(|(known, _)| *known)))
    };
    (!term.is_none()).then(choose).transpose()
}

/// Activations differ little in cost, so any other is priced as GELU.
fn function_named(name: &str) -> Func {
    match name {
        "add" => Func::Add,
        "multiply" => Func::Mul,
        "rotary" => Func::Rotary,
        "convolve" => Func::Convolve,
        "mix" => Func::Mix,
        "silu" | "swish" => Func::Silu,
        "relu" => Func::Relu,
        "relu2" => Func::Piecewise,
        "tanh" => Func::Tanh,
        "sigmoid" => Func::Sigmoid,
        _ => Func::Gelu,
    }
}

impl<'a> Tracer<'a> {
    /// `None` if there is no operation of that name.
    pub(super) fn operation(
        &mut self,
        config: usize,
        name: &str,
        given: &mut Arguments<'a>,
    ) -> Result<Option<Term<'a>>> {
        Ok(Some(match name {
            "required" | "assumed" => self.required(config, given.take("key"), name == "assumed")?,
            "given" => {
                let key = given.take("key").key;
                Data::Flag(key.is_some_and(|key| self.configs[config].given(key).is_some())).into()
            }
            "guess" => {
                self.plan
                    .guesses
                    .add(given.take("subject").text()?, given.take("message").text()?);
                Term::default()
            }
            "refuse" => {
                let (cause, help) = (given.take("cause"), given.take("help"));
                let help = help.text_or("describe the model in a file, and pass that with --family")?;
                return Err(error!("{}", cause.text()?, help("{help}")));
            }
            "module" => self.module(given)?,
            "tokens" => self.tokens(given)?,
            "signal" => self.signal(given)?,
            "apply" => {
                let func = given.take("function");
                self.apply(func.text()?, given)?
            }
            "add" | "multiply" => self.apply(name, given)?,
            "gate" => self.gate(given)?,
            "rotary" => {
                let [q, k] = [given.take("q").tensor()?, given.take("k").tensor()?];
                let inputs = [Some(q.slot), Some(k.slot)];
                self.step_of(Part::Attention, name, Action::Rotary, &inputs, &[q.width, k.width])?
            }
            "dropout" | "view" | "regroup" | "first" | "last" | "splice" => self.on_rows(name, given)?,
            "provided" => {
                let inputs = given.rest();
                let width = inputs.last().cloned().unwrap_or_default().tensor()?.width;
                self.step(name, Action::Provided, &inputs_of(&inputs)?, &[width])?
            }
            "weight" => self.weight(given)?,
            "lookup" => self.lookup(given)?,
            "matrix" => Data::Matrix(Rc::new(self.matrix(given)?)).into(),
            "linear" => {
                let (x, matrix) = (given.take("x").tensor()?, self.matrix(given)?);
                self.project(x, &[&matrix], false)?
            }
            "project" => self.project_all(given)?,
            "unembed" => self.unembed(given)?,
            "normalize" => self.normalize(given)?,
            "dispatch" => self.dispatch(given)?,
            "combine" => self.combine(given)?,
            "cache" => self.cache(given)?,
            "state" => self.state(given)?,
            "attend" => self.attend(given)?,
            "select" => self.select(given)?,
            "recur" => self.recur(given)?,
            "layers" => self.layers(given)?,
            "loop" => self.repeat_in_place(given)?,
            _ => return Ok(None),
        }))
    }

    pub(super) fn part(&self, given: &mut Arguments<'a>) -> Result<Part> {
        Ok(chosen("part", &given.named("part"), &PARTS)?.unwrap_or(self.module.part))
    }

    fn module(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let (name, stored_as, shared) = (given.take("name"), given.named("stored"), given.named("shared"));
        let (name, outer) = (name.text_or("")?, &self.module);
        let shared = match shared.data {
            Data::None => outer.shared.clone(),
            Data::Flag(false) => None,
            _ => {
                self.draft.shared.entry(shared.text()?.into()).or_default().1 = 0;
                Some(shared.text()?.into())
            }
        };
        self.module = Rc::new(Module {
            path: joined(&outer.path, '/', name),
            stored_as: joined(&outer.stored_as, '.', stored_as.text_or(name)?),
            part: self.part(given)?,
            tower: chosen("tower", &given.named("tower"), &TOWERS)?.unwrap_or(outer.tower),
            shared,
        });
        Ok(Term::default())
    }

    fn tokens(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let stream = chosen("stream", &given.take("stream"), &STREAMS)?.unwrap_or(Stream::Whole);
        self.plan.reads_tokens = true;
        self.step("input_ids", Action::Tokens(stream), &[], &[Width::whole(1)])
    }

    fn signal(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let copies = given.take("copies").count()?;
        let length = given.take("length").size()?;
        let width = given.take("width").size()?;
        self.step(
            "input",
            Action::Signal { copies, length, width },
            &[],
            &[Width::whole(width)],
        )
    }

    fn apply(&mut self, function: &str, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let (name, width, part) = (given.named("name"), given.named("width"), self.part(given)?);
        let inputs = given.rest();
        let first = inputs.first().cloned().unwrap_or_default().tensor()?;
        let width = if width.is_none() { first.width } else { width.width()? };
        let func = function_named(function);
        self.step_of(
            part,
            name.text_or(function)?,
            Action::Map { func, width },
            &inputs_of(&inputs)?,
            &[width],
        )
    }

    fn gate(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let func = function_named(given.take("function").text()?);
        let [gate, up] = [given.take("gate").tensor()?, given.take("up").tensor()?];
        let (prefix, part) = (given.named("prefix"), self.part(given)?);
        let prefix = prefix.text_or("")?;
        let product = self.unique(&format!("{prefix}gating"));
        let inputs = [Some(gate.slot), Some(up.slot)];
        self.step_of(
            part,
            &format!("{prefix}activation"),
            Action::Gate { func, product },
            &inputs,
            &[up.width],
        )
    }

    /// Operations that take a tensor, and have no weights.
    fn on_rows(&mut self, operation: &str, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let x = given.take("x").tensor()?;
        let (mut inputs, mut width) = (vec![Some(x.slot)], x.width);
        let (name, action) = match operation {
            "dropout" => (operation, Action::Dropout),
            "first" => ("first_token", Action::Pick { to_generate: false }),
            "last" => ("last_token", Action::Pick { to_generate: true }),
            "splice" => {
                inputs.extend(inputs_of(&[given.take("rows")])?);
                (operation, Action::Splice)
            }
            "view" => {
                width = given.take("width").width()?;
                (operation, Action::View(width))
            }
            _ => {
                let length = given.take("length").size()?;
                width = given.given("width").map_or(Ok(width), |width| width.width())?;
                (operation, Action::Regroup { length, width })
            }
        };
        self.step(name, action, &inputs, &[width])
    }
}
