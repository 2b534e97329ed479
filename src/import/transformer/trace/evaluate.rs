//! Names, expressions and calls.

use rustc_hash::FxHashMap;

use super::Tracer;
use crate::error::{Error, Result, bail, ensure, error};
use crate::import::transformer::formula::{
    Argument, Arguments, Data, Definition, Expression, Operator, Term, call_function, operate,
};
use crate::names;

const MOST_DEPTH: usize = 128;
const MOST_EVALUATIONS: usize = 5_000_000;

/// Something that a block has read, and that differs from layer to layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reading<'a> {
    Name(usize, &'a str),
    Key(usize, &'a str),
}

/// The values that are worked out so far.
#[derive(Debug, Default)]
pub struct Values<'a> {
    constant: FxHashMap<(usize, &'a str), Term<'a>>,
    of_layer: FxHashMap<(usize, &'a str), Term<'a>>,
    layer: Option<u64>,
    /// The value being worked out depends on the layer.
    reads_layer: bool,
    /// How many values are being worked out, one for the other.
    open: usize,
    depth: usize,
    evaluations: usize,
    /// Two layers for which these all come out the same are built the same.
    pub readings: Vec<(Reading<'a>, Term<'a>)>,
}

impl<'a> Values<'a> {
    pub fn is_within_value(&self) -> bool {
        self.open > 0
    }

    /// Returns the layer before.
    pub fn enter(&mut self, layer: Option<u64>) -> Option<u64> {
        self.of_layer.clear();
        std::mem::replace(&mut self.layer, layer)
    }

    fn note(&mut self, reading: Reading<'a>, term: Term<'a>) -> Term<'a> {
        self.reads_layer = true;
        if self.open == 0 && self.readings.iter().all(|(known, _)| *known != reading) {
            self.readings.push((reading, term.clone()));
        }
        term
    }
}

/// The variables of one call.
struct Frame<'a> {
    config: usize,
    variables: Vec<(&'a str, Term<'a>)>,
}

impl<'a> Frame<'a> {
    fn get(&self, name: &str) -> Option<&Term<'a>> {
        self.variables
            .iter()
            .rfind(|(known, _)| *known == name)
            .map(|(_, term)| term)
    }
}

impl<'a> Tracer<'a> {
    pub(super) fn read(&mut self, reading: Reading<'a>) -> Result<Term<'a>> {
        match reading {
            Reading::Name(config, name) => self.name(config, name),
            Reading::Key(config, key) => self.key(config, key),
        }
    }

    fn key(&mut self, place: usize, key: &'a str) -> Result<Term<'a>> {
        let (config, layer) = (&self.configs[place], self.values.layer);
        let own = config.by_layer(key).find(|&(index, _)| Some(index) == layer);
        let term = Term::of_json(own.map(|(_, value)| value).or_else(|| config.get(key)), Some(key));
        if matches!(&term.data, Data::Text(text) if ["true", "false"].iter().any(|flag| text.eq_ignore_ascii_case(flag)))
        {
            return Err(term.unfit("true or false, without quotes"));
        }
        Ok(match config.by_layer(key).next() {
            Some(_) => self.values.note(Reading::Key(place, key), term),
            None => term,
        })
    }

    pub(super) fn name(&mut self, place: usize, name: &'a str) -> Result<Term<'a>> {
        let (values, reading) = (&mut self.values, Reading::Name(place, name));
        if let Some(term) = values.constant.get(&(place, name)) {
            return Ok(term.clone());
        }
        if let Some(term) = values.of_layer.get(&(place, name)).cloned() {
            return Ok(values.note(reading, term));
        }
        let Some(definition) = self.configs[place].family.definition(name) else {
            return self.built_in_name(place, name);
        };
        if definition.is_block() {
            return Ok(Data::Block(place, definition).into());
        }
        let outer_reads_layer = std::mem::take(&mut values.reads_layer);
        values.open += 1;
        let term = self.run(place, definition, Arguments::default())?;
        let values = &mut self.values;
        values.open -= 1;
        if std::mem::replace(&mut values.reads_layer, outer_reads_layer) {
            values.of_layer.insert((place, name), term.clone());
            return Ok(values.note(reading, term));
        }
        values.constant.insert((place, name), term.clone());
        Ok(term)
    }

    fn built_in_name(&mut self, place: usize, name: &'a str) -> Result<Term<'a>> {
        let (media, config) = (self.request.media, &self.configs[place]);
        Ok(match name {
            "layer" => {
                let layer = Term::of_count(Some(self.values.layer.unwrap_or(0)));
                self.values.note(Reading::Name(place, name), layer)
            }
            "images" => Term::of_count(Some(media.images)),
            "image_height" => Term::of_count(media.image_size.map(|[height, _]| height)),
            "image_width" => Term::of_count(media.image_size.map(|[_, width]| width)),
            "audio_seconds" => Data::Number(media.audio_milliseconds as f64 / 1e3).into(),
            "predicts" => Data::Flag(self.request.predicts).into(),
            _ => match config.relatives.iter().find(|(known, _)| known == name) {
                Some(&(_, relative)) => Data::Config(relative).into(),
                None => return Err(self.unknown("definition", place, name)),
            },
        })
    }

    fn unknown(&self, what: &str, place: usize, name: &str) -> Error {
        let mut known: Vec<&str> = self.configs[place].family.definitions().map(Definition::name).collect();
        known.sort_unstable();
        names::unknown(what, name, known).or_help("docs/families.md lists what a family can use")
    }

    pub(super) fn call(&mut self, callee: &Term<'a>, arguments: Arguments<'a>) -> Result<Term<'a>> {
        match callee.data {
            Data::Block(place, definition) => self.run(place, definition, arguments),
            _ => Err(callee.unfit("a block")),
        }
    }

    fn run(&mut self, config: usize, definition: &'a Definition, arguments: Arguments<'a>) -> Result<Term<'a>> {
        let module = self.module.clone();
        let result = self.run_statements(config, definition, arguments);
        self.module = module;
        // An error that blames a key of the config says how to mend it; any other is the formula's.
        result.map_err(|error| match error.place().is_empty() && error.help().is_none() {
            true => error.at(definition.place()),
            false => error,
        })
    }

    fn run_statements(
        &mut self,
        config: usize,
        definition: &'a Definition,
        mut arguments: Arguments<'a>,
    ) -> Result<Term<'a>> {
        let formula = definition.parsed()?;
        let variables = Vec::new();
        let mut frame = Frame { config, variables };
        for parameter in &formula.parameters {
            let term = match (arguments.given(&parameter.name), &parameter.default) {
                (Some(term), _) => term,
                (None, Some(default)) => self.evaluate(&frame, default)?,
                (None, None) => bail!("the argument `{}` is missing", parameter.name),
            };
            frame.variables.push((&parameter.name, term));
        }
        arguments.finish(definition.name())?;
        let mut last = Term::default();
        for statement in &formula.statements {
            if let Some(condition) = &statement.condition
                && !self.evaluate(&frame, condition)?.holds()
            {
                last = Term::default();
                continue;
            }
            last = self.evaluate(&frame, &statement.value)?;
            match &statement.targets[..] {
                [] if statement.returns => break,
                [] => {}
                [target] => frame.variables.push((target, std::mem::take(&mut last))),
                targets if last.length() == Some(targets.len()) => {
                    frame
                        .variables
                        .extend(targets.iter().map(String::as_str).zip(last.items()));
                }
                targets => return Err(last.unfit(&format!("a list of {}", targets.len()))),
            }
        }
        Ok(last)
    }

    fn evaluate(&mut self, frame: &Frame<'a>, expression: &'a Expression) -> Result<Term<'a>> {
        self.values.depth += 1;
        self.values.evaluations += 1;
        ensure!(
            self.values.depth <= MOST_DEPTH,
            "formulas nest more than {MOST_DEPTH} deep, as they do when one is defined by itself"
        );
        ensure!(
            self.values.evaluations <= MOST_EVALUATIONS,
            "the formulas take more than {MOST_EVALUATIONS} steps"
        );
        let term = self.evaluate_within_limits(frame, expression);
        self.values.depth -= 1;
        term
    }

    fn evaluate_within_limits(&mut self, frame: &Frame<'a>, expression: &'a Expression) -> Result<Term<'a>> {
        match expression {
            Expression::Literal(value) => Ok(Term::of_json(Some(value), None)),
            Expression::Name(name) => frame
                .get(name)
                .cloned()
                .map_or_else(|| self.name(frame.config, name), Ok),
            Expression::Key(key) => self.key(frame.config, key),
            Expression::List(items) => {
                let items = items.iter().map(|item| self.evaluate(frame, item));
                Ok(Data::List(items.collect::<Result<_>>()?).into())
            }
            Expression::Not(operand) => Ok(Data::Flag(!self.evaluate(frame, operand)?.holds()).into()),
            Expression::Binary(operator, sides) => {
                let left = self.evaluate(frame, &sides[0])?;
                match operator {
                    Operator::Or if left.holds() => Ok(left),
                    Operator::And if !left.holds() => Ok(left),
                    Operator::Otherwise if !left.is_none() => Ok(left),
                    _ => operate(*operator, left, self.evaluate(frame, &sides[1])?),
                }
            }
            Expression::Choice(parts) => {
                let holds = self.evaluate(frame, &parts[1])?.holds();
                self.evaluate(frame, &parts[if holds { 0 } else { 2 }])
            }
            Expression::Member(owner, name) => {
                let owner = self.evaluate(frame, owner)?;
                match owner.data {
                    Data::Config(place) => self.name(place, name),
                    Data::Tensor(tensor) if name == "width" => Ok(Data::Width(tensor.width).into()),
                    Data::Object(keys) => Ok(Term::of_json(keys.get(name), owner.key)),
                    Data::None => Ok(owner),
                    _ => Err(owner.unfit("a table")),
                }
            }
            Expression::Call(callee, arguments) => self.evaluate_call(frame, callee, arguments),
        }
    }

    fn evaluate_call(&mut self, frame: &Frame<'a>, callee: &'a Expression, given: &'a [Argument]) -> Result<Term<'a>> {
        let mut arguments = Arguments::default();
        for Argument { name, value } in given {
            let term = self.evaluate(frame, value)?;
            match name {
                Some(name) => arguments.named.push((name, term)),
                None => arguments.positional.push_back(term),
            }
        }
        let family = &self.configs[frame.config].family;
        let name = match callee {
            Expression::Name(name)
                if !frame.get(name).is_some_and(|term| matches!(term.data, Data::Block(..)))
                    && !family.definition(name).is_some_and(Definition::is_block) =>
            {
                name
            }
            _ => {
                return self
                    .evaluate(frame, callee)
                    .and_then(|callee| self.call(&callee, arguments));
            }
        };
        let term = match call_function(name, &mut arguments)? {
            Some(term) => term,
            None => self
                .operation(frame.config, name, &mut arguments)?
                .ok_or_else(|| self.unknown("block", frame.config, name))?,
        };
        arguments.finish(name).map(|()| term)
    }

    /// The value of a key that the file itself must have: only nested configs are saved without their defaults.
    pub(super) fn required(&mut self, place: usize, term: Term<'a>, only_guess: bool) -> Result<Term<'a>> {
        let config = &self.configs[place];
        let Some(key) = term.key.filter(|key| !config.is_nested && config.given(key).is_none()) else {
            return Ok(term);
        };
        if !only_guess {
            return Err(error!(
                "`{key}` is missing or 0",
                help("pass the model's own, whole config.json")
            ));
        }
        if !term.is_none() {
            let message = format!("the config does not give it, so it is taken as the family's default, {term}");
            self.plan.guesses.add(key, message);
        }
        Ok(term)
    }
}
