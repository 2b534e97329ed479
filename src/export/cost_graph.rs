//! TensorFlow's `CostGraphDef` and `RunMetadata`, for a model of any format.

use std::collections::BTreeMap;
use std::path::Path;

use prost::Message;
use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::files::Sink;
use crate::graph::{Graph, Op, Role, Tensor, ValueId};
use crate::protobuf::tensorflow::cost_graph_def::Node as CostNode;
use crate::protobuf::tensorflow::cost_graph_def::node::{InputInfo, OutputInfo};
use crate::protobuf::tensorflow::tensor_shape_proto::Dim;
use crate::protobuf::tensorflow::{
    AllocationDescription, CostGraphDef, DeviceStepStats, MemoryStats, NodeExecStats, NodeOutput, RunMetadata,
    StepStats, TensorDescription, TensorShapeProto,
};
use crate::protobuf::{dtype_to_tensorflow, wire_to_text};
use crate::scenario::{Event, Simulation, Traffic};
use crate::schedule::{Lane, Run};
use crate::units::Picos;

pub fn write_cost_graph(simulation: &Simulation, path: &Path, sink: &mut dyn Sink) -> Result<()> {
    write(
        &CostGraphDef {
            node: collect(simulation, path, false)?.nodes,
        },
        "CostGraphDef",
        path,
        sink,
    )
}

pub fn write_run_metadata(simulation: &Simulation, path: &Path, sink: &mut dyn Sink) -> Result<()> {
    let Collector { nodes, stats, .. } = collect(simulation, path, true)?;
    let dev_stats = stats
        .into_iter()
        .flatten()
        .map(|(device, node_stats)| DeviceStepStats { device, node_stats })
        .collect();
    write(
        &RunMetadata {
            step_stats: Some(StepStats { dev_stats }),
            cost_graph: Some(CostGraphDef { node: nodes }),
        },
        "RunMetadata",
        path,
        sink,
    )
}

fn write(message: &impl Message, name: &str, path: &Path, sink: &mut dyn Sink) -> Result<()> {
    let (wire, is_text) = (
        message.encode_to_vec(),
        path.extension()
            .is_some_and(|ending| ending.eq_ignore_ascii_case("pbtxt")),
    );
    sink.write(path, &mut |out| {
        if is_text {
            wire_to_text(&wire, name, out)
        } else {
            out.write_all(&wire)
        }
    })
}

fn collect<'a>(simulation: &'a Simulation, path: &Path, with_stats: bool) -> Result<Collector<'a>> {
    let (nodes, producers, last_on, uses) = Default::default();
    let mut collector = Collector {
        simulation,
        nodes,
        stats: with_stats.then(BTreeMap::new),
        producers,
        last_on,
        uses,
    };
    let unrolled = simulation.unroll(&mut |event| match event {
        Event::Node { place, run, .. } => collector.add_run(place, &run),
        Event::Traffic(traffic) => collector.add_traffic(&traffic),
        Event::Host { .. } => {}
    });
    unrolled.map(|()| collector).map_err(|error| error.at(path.display()))
}

struct Collector<'a> {
    simulation: &'a Simulation,
    nodes: Vec<CostNode>,
    stats: Option<BTreeMap<String, Vec<NodeExecStats>>>,
    /// The node and port that last produced each value of each graph.
    producers: FxHashMap<(*const Graph, ValueId), InputInfo>,
    last_on: FxHashMap<usize, i32>,
    /// How often each name has been used, since a cost graph's names are unique.
    uses: FxHashMap<String, u64>,
}

fn shape_of(tensor: &Tensor) -> Option<TensorShapeProto> {
    Some(TensorShapeProto {
        dim: tensor.shape.iter().map(|&size| Dim { size: size as i64 }).collect(),
        unknown_rank: false,
    })
}

impl Collector<'_> {
    fn add_run(&mut self, place: usize, run: &Run<'_>) {
        let (Run { graph, node, slot, .. }, parity) = (*run, self.simulation.parity);
        let (level, id) = (std::ptr::from_ref(graph), self.nodes.len() as i32);
        let producer = |value: &ValueId| self.producers.get(&(level, *value)).copied();
        let input_info: Vec<InputInfo> = node.inputs.iter().filter_map(producer).collect();
        let mut control_input: Vec<i32> = node
            .after
            .iter()
            .filter_map(producer)
            .map(|info| info.preceding_node)
            .collect();
        // What a body or a block is handed comes from whatever ran before it.
        let is_handed = node.role() == Some(Role::Argument) || input_info.len() < node.inputs.len();
        control_input.extend(self.last_on.get(&place).filter(|_| is_handed));

        // Grappler reports no size for a reference to a variable, and points the readers of a copy at its origin.
        let is_reference = parity
            && matches!(
                node.op_name.as_str(),
                "Variable" | "VariableV2" | "Assign" | "AssignAdd" | "AssignSub"
            );
        let origin = input_info
            .first()
            .copied()
            .filter(|_| parity && matches!(node.op, Op::Transfer(_)));
        for (port, value) in (0..).zip(node.produced()) {
            self.producers.insert(
                (level, value),
                origin.unwrap_or(InputInfo {
                    preceding_node: id,
                    preceding_port: port,
                }),
            );
        }
        let describe = |(port, &output): (usize, &ValueId)| {
            let shared = node
                .shared_input(port)
                .and_then(|shared| node.inputs.iter().position(|&input| input == shared));
            OutputInfo {
                size: if is_reference { 0 } else { graph[output].bytes() as i64 },
                alias_input_port: shared.filter(|_| !parity).map_or(-1, |input| input as i64),
                shape: shape_of(&graph[output]),
                dtype: dtype_to_tensorflow(graph[output].dtype),
            }
        };
        let is_persistent = if parity {
            node.is_persistent_to_grappler()
        } else {
            node.is_stored()
        };
        let name_of = |place: usize| &self.simulation.report.devices[place].name;
        let device = match slot.lane {
            Lane::Link { from } => {
                format!("Channel_from_{}_to_{}", name_of(from.into()), name_of(place)).replace(':', "_")
            }
            _ => self.device_name(place),
        };
        let cost_node = CostNode {
            name: node.name.to_string(),
            device,
            input_info,
            control_input,
            output_info: node.outputs.iter().enumerate().map(describe).collect(),
            compute_cost: slot.cost.total.whole_micros() as i64,
            compute_time: slot.cost.compute.whole_micros() as i64,
            memory_time: slot.cost.memory.whole_micros() as i64,
            persistent_memory_size: node
                .outputs
                .iter()
                .filter(|_| is_persistent)
                .map(|&output| graph[output].bytes() as i64)
                .sum(),
            inaccurate: node.op == Op::Opaque || node.outputs.iter().any(|&output| graph[output].guessed),
            id,
        };
        self.last_on.insert(place, id);
        self.push(cost_node, &node.op_name, run.start, run.end);
    }

    fn add_traffic(&mut self, traffic: &Traffic) {
        let node = CostNode {
            name: traffic.name.to_owned(),
            device: format!("{} network", self.device_name(traffic.place)),
            id: self.nodes.len() as i32,
            control_input: self.last_on.get(&traffic.place).copied().into_iter().collect(),
            compute_cost: (traffic.end - traffic.start).whole_micros() as i64,
            ..CostNode::default()
        };
        self.push(node, traffic.kind.name(), traffic.start, traffic.end);
    }

    fn device_name(&self, place: usize) -> String {
        let device = &self.simulation.report.devices[place];
        device
            .stage
            .map_or_else(|| device.name.clone(), |stage| format!("{} stage {stage}", device.name))
    }

    fn push(&mut self, mut node: CostNode, op: &str, start: Picos, end: Picos) {
        let uses = self.uses.entry(node.name.clone()).or_default();
        if *uses > 0 {
            node.name = format!("{}#{uses}", node.name);
        }
        *uses += 1;
        if let Some(stats) = &mut self.stats {
            let output = |(slot, info): (i32, &OutputInfo)| {
                let allocation_description = Some(AllocationDescription {
                    requested_bytes: info.size,
                    allocated_bytes: info.size,
                });
                NodeOutput {
                    slot,
                    tensor_description: Some(TensorDescription {
                        dtype: info.dtype,
                        shape: info.shape.clone(),
                        allocation_description,
                    }),
                }
            };
            let (micros, nanos) = ((end - start).whole_micros() as i64, (end - start).whole_nanos() as i64);
            stats.entry(node.device.clone()).or_default().push(NodeExecStats {
                node_name: node.name.clone(),
                all_start_micros: start.whole_micros() as i64,
                all_start_nanos: start.whole_nanos() as i64,
                op_end_rel_micros: micros,
                all_end_rel_micros: micros,
                op_end_rel_nanos: nanos,
                all_end_rel_nanos: nanos,
                output: (0..).zip(&node.output_info).map(output).collect(),
                timeline_label: op.to_owned(),
                memory_stats: Some(MemoryStats {
                    persistent_memory_size: node.persistent_memory_size,
                }),
            });
        }
        self.nodes.push(node);
    }
}
