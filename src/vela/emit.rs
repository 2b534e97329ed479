//! From a plan back to a graph, in which every buffer is a value that the tracker counts like any other.

use super::compiled;
use super::job::BRICK;
use super::plan::Plan;
use crate::graph::{DType, Graph, MemoryKind, Node, Op, Role, Tensor, ValueId, ValueType, Values};

/// A look-up table for 16-bit inputs has 512 bases and slopes.
const WIDE_TABLE_BYTES: u64 = 2048;

/// Fills `graph`, which lowering has emptied, with the plan's nodes.
pub fn emit(plan: &Plan<'_>, graph: &mut Graph) {
    resize_feature_maps(plan, graph);
    let mut emitter = Emitter {
        plan,
        graph,
        held: Values::new(),
        last: None,
    };
    for group in plan.groups() {
        let mut held = Values::new();
        for step in group.clone() {
            held.extend(emitter.step(step));
        }
        emitter.held = held;
        if group.start() < group.end() {
            let end =
                plan.program.steps[*group.end()]
                    .node
                    .derive("/cascade", "CASCADE", Op::Control, &emitter.held, &[]);
            emitter.push_in_order(end);
        }
    }
    plan.program
        .rest
        .iter()
        .for_each(|node| _ = graph.nodes.push(node.clone()));
    encode_weights(plan, graph);
}

struct Emitter<'a> {
    plan: &'a Plan<'a>,
    graph: &'a mut Graph,
    /// What the last step or cascade uses until its end.
    held: Values,
    /// The token of the last node that has a place in the order.
    last: Option<ValueId>,
}

impl Emitter<'_> {
    /// The plan holds for one order only, and the CPU and the NPU take turns.
    fn push_in_order(&mut self, mut node: Node) {
        node.after.extend(self.last);
        let id = self.graph.nodes.push(node);
        self.last = Some(self.graph.token_of(id));
    }

    /// Returns the buffers that the step uses until its end.
    fn step(&mut self, step: usize) -> Values {
        let (plan, source) = (self.plan, &self.plan.program.steps[step]);
        let mut node = source.node.clone();
        compiled::mark(&mut node, plan.cost(step));
        if let Some(place) = plan.overwritten(step).and_then(|port| {
            let owners = &plan.program.owners;
            node.inputs
                .iter()
                .position(|&input| owners[input] == owners[port.value])
        }) {
            node.inputs.swap(0, place);
            node.in_place = true;
        }
        let mut held: Values = node.inputs.iter().chain(&node.outputs).copied().collect();
        if let Some(buffers) = plan.choice(step).and_then(|choice| choice.buffers.as_ref()) {
            for (index, &bytes) in buffers.sizes.iter().enumerate() {
                let weights = ValueType {
                    kind: MemoryKind::Weights,
                    // The weights themselves stand for the traffic.
                    touched: Some(0),
                    ..Tensor::new(DType::Int8, [bytes]).into()
                };
                let buffer = self
                    .graph
                    .add_value(weights.named(format!("{}/weights_{index}", node.name)));
                if index == 0 && buffers.is_prefetched {
                    self.push_in_order(node.derive("/prefetch", "DMA", Op::Control, &self.held, &[buffer]));
                    node.inputs.push(buffer);
                } else {
                    node.outputs.push(buffer);
                }
                held.extend((index == buffers.last()).then_some(buffer));
            }
        }
        for free in &source.before {
            // A buffer that several jobs fill is taken only now.
            if free.op == Op::Control && free.inputs.is_empty() {
                self.push_in_order(free.clone());
            } else {
                self.graph.nodes.push(free.clone());
            }
        }
        self.push_in_order(node);
        held
    }
}

/// Pads the maps that are in bricks, and cuts those within a cascade down to their rolling buffers.
fn resize_feature_maps(plan: &Plan<'_>, graph: &mut Graph) {
    let mut resize = |value: ValueId, shape: &[u64]| {
        let value = &mut graph[value];
        value.touched = Some(value.touched_elements());
        value.tensor = value.with_shape(shape);
    };
    for step in (0..plan.choices.len()).filter(|&step| plan.is_cascaded(step)) {
        if let Some(buffer) = plan.rolling_buffer(step) {
            resize(
                plan.program.owners[buffer.value],
                &[1, buffer.extent.height, buffer.extent.width, buffer.extent.depth],
            );
        }
    }
    for (&owner, _) in plan.program.maps.iter().filter(|(_, map)| !map.is_linear) {
        let value = &mut graph[owner];
        if !value.last_dim().is_multiple_of(BRICK) {
            value.touched = Some(value.touched_elements());
            let depth = value.last_dim().next_multiple_of(BRICK);
            value.shape.pop();
            value.shape.push(depth);
            value.literal = None;
        }
    }
}

/// Replaces each job's weights by their encoded stream, drops the constants that are no longer read, and adds Vela's own.
fn encode_weights(plan: &Plan<'_>, graph: &mut Graph) {
    let program = plan.program;
    let mut needed = graph.outputs.clone();
    let mut added_bytes = 0;
    for step in &program.steps {
        let Some(job) = &step.job else {
            needed.extend_from_slice(&step.node.inputs);
            continue;
        };
        needed.extend(job.inputs().map(|port| port.value));
        if job.has_table {
            added_bytes += if job.input.element_bytes == 1 {
                256 * job.output.element_bytes
            } else {
                WIDE_TABLE_BYTES
            };
        }
        match job.weights.map(|weights| (weights.value, weights.bytes())) {
            Some((Some(value), bytes)) => {
                graph[value].tensor = Tensor::new(DType::Int8, [bytes]);
                needed.push(value);
            }
            Some((None, bytes)) => added_bytes += bytes,
            None => {}
        }
    }
    let is_needed = graph.marking(needed.into_iter().map(|value| program.owners[value]));
    for node in graph.nodes.iter().filter(|node| node.is_stored()) {
        for &output in node.outputs.iter().filter(|&&output| !is_needed[output]) {
            let value = &mut graph.values[output];
            if value.kind == MemoryKind::Weights {
                value.tensor = value.with_shape([0]);
            }
        }
    }
    if added_bytes > 0 {
        let tables = graph.add_value(ValueType {
            kind: MemoryKind::Weights,
            ..Tensor::new(DType::Int8, [added_bytes]).into()
        });
        let outputs = [tables][..].into();
        graph.nodes.push(Node {
            op: Op::Source(Role::Constant),
            outputs,
            ..Node::named("vela_tables", "CONSTANT")
        });
    }
}
