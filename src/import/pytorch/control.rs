//! Higher-order ops. Wrappers and branches are inlined, and a loop becomes a `Repeat`.

use compact_str::format_compact;

use super::lower::{Mode, Scope, State};
use super::schema::{Argument, FxGraph, FxNode};
use crate::error::{Result, bail, ensure};
use crate::graph::{Builder, Loop, Lowered, Node, Op, Trip, ValueId, Values};

/// Lowers a nested graph from its tensor arguments, and returns its tensor results.
fn inline<'a>(
    builder: &mut Builder,
    state: &mut State<'a>,
    graph: &'a FxGraph,
    mode: &Mode,
    arguments: &[ValueId],
) -> Result<Values> {
    let names = || graph.inputs.iter().flat_map(Argument::tensors);
    ensure!(
        names().count() == arguments.len(),
        "a graph of {} tensor inputs is given {}",
        names().count(),
        arguments.len()
    );
    builder.nested(|builder| {
        let mut scope = Scope::top(graph, state);
        scope.mode = mode.clone();
        for (name, &value) in names().zip(arguments) {
            scope.define(builder, name, value, None)?;
        }
        scope.lower_nodes(builder)?;
        scope.read_all(builder, graph.outputs.iter().flat_map(Argument::tensors))
    })
}

impl<'a> Scope<'a, '_> {
    /// Returns whether the node is a higher-order op that has a rule here.
    pub fn lower_higher_order(&mut self, builder: &mut Builder, source: &'a FxNode, op: &str) -> Result<bool> {
        let Some(op) = op.strip_prefix("higher_order.") else {
            return Ok(false);
        };
        let arguments: Vec<&Argument> = source.inputs.iter().map(|input| &input.arg).collect();
        let mut mode = Mode {
            prefix: format_compact!("{}/", self.name_of(source)),
            ..self.mode.clone()
        };
        let is_on = |flag: &Argument| self.number(flag) != Some(0.0);
        use Argument::Graph;
        let results = match (op, &arguments[..]) {
            ("wrap_with_set_grad_enabled", [enabled, Graph(body), ..]) => {
                mode.no_gradient = !is_on(enabled);
                self.wrapper(builder, source, body, &mode)?
            }
            ("wrap_with_autocast", [_, _, enabled, _, Graph(body), ..]) => {
                mode.autocast = is_on(enabled);
                self.wrapper(builder, source, body, &mode)?
            }
            (
                "wrap" | "invoke_subgraph" | "tag_activation_checkpoint" | "hints_wrapper" | "strict_mode",
                [Graph(body), ..],
            ) => self.wrapper(builder, source, body, &mode)?,
            ("cond", [predicate, Graph(yes), Graph(no), operands]) => {
                self.branch(builder, source, predicate, [yes, no], operands, &mode)?
            }
            ("while_loop", [Graph(condition), Graph(body), carried, captured]) => {
                self.while_loop(builder, source, [condition, body], [carried, captured], &mode)?
            }
            ("scan", [Graph(body), carried, rows, captured]) => {
                self.scan(builder, source, body, [carried, rows, captured], &mode)?
            }
            ("map_impl", [Graph(body), rows, captured]) => {
                self.scan(builder, source, body, [&Argument::Other, rows, captured], &mode)?
            }
            _ => return Ok(false),
        };
        ensure!(
            source.results().count() == results.len(),
            "it has {} results, but its graph gives {}",
            source.results().count(),
            results.len()
        );
        for (name, value) in source.results().zip(results) {
            self.define(builder, name, value, None)?;
        }
        Ok(true)
    }

    fn wrapper(&mut self, builder: &mut Builder, source: &'a FxNode, body: &'a FxGraph, mode: &Mode) -> Result<Values> {
        let arguments = self.read_all(builder, source.operands())?;
        inline(builder, self.state, body, mode, &arguments)
    }

    fn branch(
        &mut self,
        builder: &mut Builder,
        source: &FxNode,
        predicate: &'a Argument,
        arms: [&'a FxGraph; 2],
        operands: &'a Argument,
        mode: &Mode,
    ) -> Result<Values> {
        let selector = self.read_all(builder, predicate.tensors())?;
        let arguments = self.read_all(builder, operands.tensors())?;
        let name = self.name_of(source);
        let known = selector
            .first()
            .map_or(self.number(predicate), |&value| builder.decided(&name, value));
        let node = Node {
            after: selector[..].into(),
            ..self.origin(source)
        };
        let arm = match known {
            Some(holds) => usize::from(holds == 0.0),
            None => builder.costliest_arm(&node.name, arms.len(), &arguments, |trial, arm, arguments| {
                inline(trial, &mut self.state.fork(), arms[arm], mode, arguments).map(drop)
            })?,
        };
        let results = inline(builder, self.state, arms[arm], mode, &arguments)?;
        let outputs = Lowered::many(
            Op::Forward,
            results.iter().map(|&result| builder.tensor(result).clone()),
        );
        builder.add(node, &results, outputs)
    }

    fn while_loop(
        &mut self,
        builder: &mut Builder,
        source: &FxNode,
        [condition, body]: [&'a FxGraph; 2],
        [carried, captured]: [&'a Argument; 2],
        mode: &Mode,
    ) -> Result<Values> {
        let (carried, captured) = (
            self.read_all(builder, carried.tensors())?,
            self.read_all(builder, captured.tensors())?,
        );
        let test = Mode {
            prefix: format_compact!("{}cond/", mode.prefix),
            ..mode.clone()
        };
        let spec = Loop {
            carried: &carried,
            captured: &captured,
            count: None,
            bound: None,
        };
        builder.repeat(self.origin(source), &spec, |builder, arguments| {
            let mut state = self.state.fork();
            let verdict = inline(builder, &mut state, condition, &test, arguments)?;
            match verdict
                .first()
                .and_then(|&verdict| builder.tensor(verdict).number())
                .map(|holds| holds != 0.0)
            {
                Some(false) => Ok(Trip::stopped(&arguments[..carried.len()])),
                runs => Ok(Trip {
                    runs,
                    outputs: inline(builder, &mut state, body, mode, arguments)?.to_vec(),
                }),
            }
        })
    }

    /// One trip for each row of some tensors.
    fn scan(
        &mut self,
        builder: &mut Builder,
        source: &FxNode,
        body: &'a FxGraph,
        [carried, rows, captured]: [&'a Argument; 3],
        mode: &Mode,
    ) -> Result<Values> {
        let carried = self.read_all(builder, carried.tensors())?;
        let captured = self.read_all(builder, rows.tensors().chain(captured.tensors()))?;
        let scanned = carried.len()..carried.len() + rows.tensors().count();
        let Some(&first) = captured.first().filter(|_| !scanned.is_empty()) else {
            bail!("it has nothing to scan")
        };
        let spec = Loop {
            carried: &carried,
            captured: &captured,
            count: Some(builder.tensor(first).dim(0)?),
            bound: None,
        };
        let origin = self.origin(source);
        builder.repeat(origin.clone(), &spec, |builder, arguments| {
            let mut arguments = Values::from_slice(arguments);
            for index in scanned.clone() {
                let whole = builder.tensor(arguments[index]);
                let row = Lowered::new(Op::View, whole.with_shape(whole.shape.get(1..).unwrap_or_default()));
                let select = origin.derive(&format!("/row_{index}"), "aten.select.int", Op::View, &[], &[]);
                arguments[index] = builder.add(select, &[arguments[index]], row)?[0];
            }
            Ok(Trip {
                runs: Some(true),
                outputs: inline(builder, &mut self.state.fork(), body, mode, &arguments)?.to_vec(),
            })
        })
    }
}
