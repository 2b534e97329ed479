//! The cost graph as TensorFlow's `CostGraphDef` and `RunMetadata`.

use std::collections::BTreeMap;
use std::path::Path;

use prost::Message;

use super::cost_graph::{CostEdge, CostNode, CostOutput, each_node};
use crate::Simulation;
use crate::error::{Located, Result};
use crate::files::Sink;
use crate::protobuf::tensorflow::cost_graph_def::Node;
use crate::protobuf::tensorflow::cost_graph_def::node::{InputInfo, OutputInfo};
use crate::protobuf::tensorflow::tensor_shape_proto::Dim;
use crate::protobuf::tensorflow::{
    AllocationDescription, CostGraphDef, DeviceStepStats, MemoryStats, NodeExecStats, NodeOutput, RunMetadata,
    StepStats, TensorDescription, TensorShapeProto,
};
use crate::protobuf::{dtype_to_tensorflow, wire_to_text};

pub fn write_cost_graph(simulation: &Simulation, path: &Path, sink: &mut dyn Sink) -> Result<()> {
    let mut graph = CostGraphDef::default();
    each_node(simulation, &mut |node| add(&mut graph, node)).at(|| path.display())?;
    write(&graph, "CostGraphDef", path, sink)
}

pub fn write_run_metadata(simulation: &Simulation, path: &Path, sink: &mut dyn Sink) -> Result<()> {
    let mut graph = CostGraphDef::default();
    let mut by_device = BTreeMap::<String, Vec<NodeExecStats>>::new();
    let mut visit = |node: CostNode| {
        by_device.entry(node.device.clone()).or_default().push(stats(&node));
        add(&mut graph, node);
    };
    each_node(simulation, &mut visit).at(|| path.display())?;
    let dev_stats = by_device
        .into_iter()
        .map(|(device, node_stats)| DeviceStepStats { device, node_stats })
        .collect();
    let metadata = RunMetadata {
        step_stats: Some(StepStats { dev_stats }),
        cost_graph: Some(graph),
    };
    write(&metadata, "RunMetadata", path, sink)
}

fn write(message: &impl Message, name: &str, path: &Path, sink: &mut dyn Sink) -> Result<()> {
    let wire = message.encode_to_vec();
    let is_text = path
        .extension()
        .is_some_and(|ending| ending.eq_ignore_ascii_case("pbtxt"));
    sink.write(path, &mut |out| {
        if is_text {
            wire_to_text(&wire, name, out)
        } else {
            out.write_all(&wire)
        }
    })
}

fn shape_of(output: &CostOutput) -> Option<TensorShapeProto> {
    Some(TensorShapeProto {
        dim: output
            .tensor
            .shape
            .iter()
            .map(|&size| Dim { size: size as i64 })
            .collect(),
        unknown_rank: false,
    })
}

fn add(graph: &mut CostGraphDef, node: CostNode) {
    let input = |edge: &CostEdge| InputInfo {
        preceding_node: edge.node as i32,
        preceding_port: edge.output as i32,
    };
    let output = |output: &CostOutput| OutputInfo {
        size: output.tensor.bytes as i64,
        alias_input_port: output.aliased_input.map_or(-1, |input| input as i64),
        shape: shape_of(output),
        dtype: dtype_to_tensorflow(output.tensor.dtype),
    };
    graph.node.push(Node {
        id: graph.node.len() as i32,
        name: node.name,
        device: node.device,
        input_info: node.inputs.iter().map(input).collect(),
        control_input: node.control_inputs.iter().map(|&index| index as i32).collect(),
        output_info: node.outputs.iter().map(output).collect(),
        compute_cost: node.cost.whole_micros() as i64,
        compute_time: node.compute_time.whole_micros() as i64,
        memory_time: node.memory_time.whole_micros() as i64,
        persistent_memory_size: node.persistent_bytes as i64,
        inaccurate: node.is_guessed,
    });
}

fn stats(node: &CostNode) -> NodeExecStats {
    let output = |(slot, output): (i32, &CostOutput)| NodeOutput {
        slot,
        tensor_description: Some(TensorDescription {
            dtype: dtype_to_tensorflow(output.tensor.dtype),
            shape: shape_of(output),
            allocation_description: Some(AllocationDescription {
                requested_bytes: output.tensor.bytes as i64,
                allocated_bytes: output.tensor.bytes as i64,
            }),
        }),
    };
    let length = node.end - node.start;
    NodeExecStats {
        node_name: node.name.clone(),
        all_start_micros: node.start.whole_micros() as i64,
        all_start_nanos: node.start.whole_nanos() as i64,
        op_end_rel_micros: length.whole_micros() as i64,
        all_end_rel_micros: length.whole_micros() as i64,
        op_end_rel_nanos: length.whole_nanos() as i64,
        all_end_rel_nanos: length.whole_nanos() as i64,
        output: (0..).zip(&node.outputs).map(output).collect(),
        timeline_label: node.op.clone(),
        memory_stats: Some(MemoryStats {
            persistent_memory_size: node.persistent_bytes as i64,
        }),
    }
}
