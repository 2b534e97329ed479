//! Walks the nodes of one graph or function, and adds each to the builder.

use std::cell::Cell;

use compact_str::format_compact;
use rustc_hash::FxHashMap;

use super::body::{Body, Edge, TfNode, Visit};
use super::frames::FrameLoop;
use super::ops::{self, Call};
use super::program::{Function, Program};
use crate::error::{Located, Result, ensure, error};
use crate::graph::{Builder, DType, Lowered, Node, NodeId, Op, Role, Tensor, ValueId, Values, shape_from};

/// What every scope of one binding shares.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub program: &'a Program,
    pub loops: &'a [FrameLoop],
    pub parity: bool,
}

#[derive(Debug, Clone, Copy)]
enum State {
    /// Not lowered, or on an arm of a branch that is not taken.
    Dead,
    Argument(ValueId),
    /// A `Switch` whose predicate is known has only one live port.
    Lowered {
        id: NodeId,
        only_port: Option<u8>,
    },
}

pub struct Scope<'a> {
    context: Context<'a>,
    body: &'a Body,
    /// The call that this scope inlines, which lends its name, device and control edges.
    caller: Option<&'a Node>,
    fed: FxHashMap<usize, Tensor>,
    states: Vec<State>,
    visits: Vec<Visit>,
}

impl<'a> Scope<'a> {
    pub fn top(context: Context<'a>, body: &'a Body, fed: FxHashMap<usize, Tensor>) -> Self {
        Self {
            context,
            body,
            caller: None,
            fed,
            states: vec![State::Dead; body.nodes.len()],
            visits: Vec::new(),
        }
    }

    pub fn of_call(
        context: Context<'a>,
        function: &'a Function,
        caller: &'a Node,
        arguments: &[ValueId],
    ) -> Result<Self> {
        ensure!(
            arguments.len() == function.arguments,
            "a function of {} arguments is given {}",
            function.arguments,
            arguments.len()
        );
        let mut scope = Self {
            caller: Some(caller),
            ..Self::top(context, &function.body, FxHashMap::default())
        };
        scope.visits = vec![Visit::New; function.body.nodes.len()];
        for (index, &value) in arguments.iter().enumerate() {
            (scope.states[index], scope.visits[index]) = (State::Argument(value), Visit::Done);
        }
        Ok(scope)
    }

    /// Lowers whatever these edges need. Returns their values, and the tokens of the control edges among them.
    pub fn evaluate(&mut self, builder: &mut Builder, edges: &[Edge]) -> Result<(Values, Values)> {
        let roots: Vec<usize> = edges.iter().map(|edge| edge.node as usize).collect();
        let order = self.body.order(&roots, |_| false, &mut self.visits)?;
        self.lower_in_order(builder, &order)?;
        let (values, tokens, any_dead) = self.resolve(builder, edges.iter().copied())?;
        ensure!(!any_dead, "a result is on a branch that never runs");
        Ok((values, tokens))
    }

    pub fn lower_in_order(&mut self, builder: &mut Builder, order: &[usize]) -> Result<()> {
        for &index in order {
            let node = &self.body.nodes[index];
            self.states[index] = self
                .lower(builder, index)
                .at(|| format!("node `{}` ({})", node.name, node.op))?;
        }
        Ok(())
    }

    /// The outputs that a fetch stands for, or the token of a node that has none.
    pub fn fetch(&self, builder: &mut Builder, node: usize, port: Option<usize>) -> Result<Values> {
        Ok(match (self.states[node], port) {
            (State::Lowered { id, .. }, None) if builder.graph[id].outputs.is_empty() => {
                [builder.graph.token_of(id)].into_iter().collect()
            }
            (State::Lowered { id, .. }, None) => builder.graph[id].outputs.clone(),
            _ => {
                self.resolve(builder, [Edge::data(node, port.unwrap_or(0))].into_iter())?
                    .0
            }
        })
    }

    /// The live values and tokens of some edges, and whether any is dead.
    fn resolve(&self, builder: &mut Builder, edges: impl Iterator<Item = Edge>) -> Result<(Values, Values, bool)> {
        let (mut values, mut tokens, mut any_dead) = (Values::new(), Values::new(), false);
        for edge in edges {
            match (self.states[edge.node as usize], edge.port()) {
                (State::Dead, _) => any_dead = true,
                (State::Argument(_), None) => {}
                (State::Argument(value), Some(_)) => values.push(value),
                (State::Lowered { id, .. }, None) => tokens.push(builder.graph.token_of(id)),
                (
                    State::Lowered {
                        only_port: Some(live), ..
                    },
                    Some(port),
                ) if usize::from(live) != port => any_dead = true,
                (State::Lowered { id, .. }, Some(port)) => {
                    let producer = &builder.graph[id];
                    values.push(
                        *producer
                            .outputs
                            .get(port)
                            .ok_or_else(|| error!("`{}` has no output {port}", producer.name))?,
                    );
                }
            }
        }
        Ok((values, tokens, any_dead))
    }

    fn origin(&self, source: &TfNode, after: Values) -> Node {
        // The nodes of a TensorFlow 1 loop already have full names.
        let name = match self.caller.filter(|caller| caller.op_name != "WhileLoop") {
            Some(caller) => format_compact!("{}/{}", caller.name, source.name),
            None => source.name.clone(),
        };
        let mut node = Node {
            details: source.details.clone(),
            ..Node::named(name, source.op.clone())
        };
        if let Some(device) = self.caller.and_then(|caller| caller.details.placement.as_ref())
            && source.details.placement.is_none()
        {
            node.details.placement = Some(device.clone());
        }
        let inherited = self.caller.map_or(&[][..], |caller| &caller.after);
        node.after.extend(after.iter().chain(inherited).copied());
        node.no_gradient = matches!(source.op.as_str(), "StopGradient" | "PreventGradient");
        node
    }

    fn lower(&self, builder: &mut Builder, index: usize) -> Result<State> {
        let source = &self.body.nodes[index];
        let is_fed = self.fed.contains_key(&index) && !source.is_input();
        let (inputs, after, any_dead) = self.resolve(builder, self.body.forward_inputs(index).filter(|_| !is_fed))?;
        if any_dead && (inputs.is_empty() || !source.op.ends_with("Merge")) {
            return Ok(State::Dead);
        }
        let (node, mut only_port) = (self.origin(source, after), None);
        if let Some(tensor) = self.fed.get(&index) {
            builder.source(node, Role::Input, tensor.clone())?;
        } else if let Some(rule) = ops::rule(&source.op) {
            only_port = self.taken_port(builder, source, &inputs);
            lower_by_rule(builder, rule, source, node, &inputs)?;
        } else if self.context.is_call(source) {
            self.context.lower_call(builder, source, node, &inputs)?;
        } else {
            builder.add_opaque(node, &inputs, declared_outputs(source))?;
        }
        Ok(builder
            .last()
            .map_or(State::Dead, |id| State::Lowered { id, only_port }))
    }

    /// The port that a `Switch` passes its input to, where that is known.
    fn taken_port(&self, builder: &mut Builder, source: &TfNode, inputs: &[ValueId]) -> Option<u8> {
        if !source.op.ends_with("Switch") {
            return None;
        }
        if self.context.parity {
            return <[i64; 1]>::try_from(source.attributes.ints("_output_slot_vector")?)
                .ok()
                .map(|[port]| port as u8);
        }
        let predicate = &self.body.nodes[source.inputs.get(1)?.node as usize];
        if predicate.op == "LoopCond" {
            return None;
        }
        let known = builder.decided(&predicate.name, *inputs.get(1)?);
        if known.is_none() {
            builder.guesses.add(
                predicate.name.as_str(),
                "the branch that is taken depends on data; both are simulated",
            );
        }
        known.map(|holds| u8::from(holds != 0.0))
    }
}

fn lower_by_rule(
    builder: &mut Builder,
    rule: ops::Rule,
    source: &TfNode,
    node: Node,
    inputs: &[ValueId],
) -> Result<Values> {
    let mut call = Call {
        builder,
        source,
        name: &node.name,
        inputs,
        lacks_value: Cell::new(false),
    };
    match rule.apply(&mut call) {
        Ok(mut lowered) => {
            // Outputs that no rule describes, such as a kernel's private scratch space, are taken as scalars.
            let extra = (source.ports_used as usize).saturating_sub(lowered.outputs.len());
            ensure!(
                extra == 0
                    || !matches!(
                        lowered,
                        Lowered {
                            op: Op::Map(_) | Op::View | Op::Source(_),
                            ..
                        }
                    ),
                "another node reads its output {}, which it does not have",
                source.ports_used - 1
            );
            lowered.outputs.extend((0..extra).map(|_| Tensor::new(DType::Fp32, [])));
            builder.add(node, inputs, lowered)
        }
        Err(obstacle) if call.lacks_value.get() || call.builder.reads_guess(inputs) => {
            builder.add_unresolved(node, inputs, declared_outputs(source), &obstacle)
        }
        Err(error) => Err(error),
    }
}

/// The outputs as the file declares them, with an unknown size taken as 1.
fn declared_outputs(source: &TfNode) -> Vec<Option<Tensor>> {
    let attributes = &source.attributes;
    let shapes = attributes
        .shapes("_output_shapes")
        .or(attributes.shapes("output_shapes"))
        .unwrap_or_default();
    let dtypes = attributes
        .dtypes("output_types")
        .or(attributes.dtypes("Tout"))
        .unwrap_or_default();
    let declared = |port: usize| {
        let dims = shapes.get(port)?.as_ref()?;
        let shape = shape_from(
            &dims
                .iter()
                .map(|&dim| if dim < 0 { 1 } else { dim })
                .collect::<Vec<_>>(),
        )
        .ok()?;
        let dtype = dtypes.get(port).copied().or(source.dtype()).unwrap_or(DType::Fp32);
        Some(Tensor {
            guessed: dims.iter().any(|&dim| dim < 0),
            ..Tensor::new(dtype, shape)
        })
    };
    let has_data_input = source.inputs.iter().any(|edge| edge.port().is_some());
    (0..shapes.len().max(source.ports_used as usize).max(has_data_input.into()))
        .map(declared)
        .collect()
}
