//! The cost graph as TensorFlow's `CostGraphDef` and `RunMetadata`.

use std::collections::BTreeMap;
use std::path::Path;

use prost::encoding::{message, string};

use super::cost_graph::{CostEdge, CostNode, CostOutput, each_node};
use crate::Simulation;
use crate::error::{Located, Result};
use crate::files::Sink;
use crate::protobuf::tensorflow::cost_graph_def::Node;
use crate::protobuf::tensorflow::cost_graph_def::node::{InputInfo, OutputInfo};
use crate::protobuf::tensorflow::tensor_shape_proto::Dim;
use crate::protobuf::tensorflow::{
    AllocationDescription, MemoryStats, NodeExecStats, NodeOutput, TensorDescription, TensorShapeProto,
};
use crate::protobuf::{dtype_to_tensorflow, wire_to_text};

/// The numbers of the fields that hold the nodes. Each node is encoded as it comes, which takes far less memory.
const GRAPH_NODE: u32 = 1;
const DEVICE_NAME: u32 = 1;
const DEVICE_NODE_STATS: u32 = 2;
const STEP_DEVICE_STATS: u32 = 1;
const METADATA_STEP_STATS: u32 = 1;
const METADATA_COST_GRAPH: u32 = 2;

/// A `CostGraphDef` on the wire. `visit` sees each node too.
fn encoded_graph(simulation: &Simulation, path: &Path, mut visit: impl FnMut(&CostNode)) -> Result<Vec<u8>> {
    let (mut wire, mut id) = (Vec::new(), 0);
    let mut add = |node: CostNode| {
        visit(&node);
        message::encode(GRAPH_NODE, &graph_node(id, node), &mut wire);
        id += 1;
    };
    each_node(simulation, &mut add).at(|| path.display())?;
    Ok(wire)
}

pub fn write_cost_graph(simulation: &Simulation, path: &Path, sink: &mut dyn Sink) -> Result<()> {
    write(&encoded_graph(simulation, path, |_| {})?, "CostGraphDef", path, sink)
}

pub fn write_run_metadata(simulation: &Simulation, path: &Path, sink: &mut dyn Sink) -> Result<()> {
    let mut by_device = BTreeMap::<String, Vec<u8>>::new();
    let graph = encoded_graph(simulation, path, |node| {
        let wire = by_device.entry(node.device.clone()).or_default();
        if wire.is_empty() {
            string::encode(DEVICE_NAME, &node.device, wire);
        }
        message::encode(DEVICE_NODE_STATS, &stats(node), wire);
    })?;
    let step = nested(by_device.into_values().map(|device| (STEP_DEVICE_STATS, device)));
    let metadata = nested([(METADATA_STEP_STATS, step), (METADATA_COST_GRAPH, graph)]);
    write(&metadata, "RunMetadata", path, sink)
}

/// A message whose fields are messages that are already encoded.
fn nested(fields: impl IntoIterator<Item = (u32, Vec<u8>)>) -> Vec<u8> {
    let mut wire = Vec::new();
    for (number, field) in fields {
        prost::encoding::bytes::encode(number, &field, &mut wire);
    }
    wire
}

fn write(wire: &[u8], name: &str, path: &Path, sink: &mut dyn Sink) -> Result<()> {
    let is_text = path
        .extension()
        .is_some_and(|ending| ending.eq_ignore_ascii_case("pbtxt"));
    sink.write(path, &mut |out| {
        if is_text {
            wire_to_text(wire, name, out)
        } else {
            out.write_all(wire)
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

fn graph_node(id: i32, node: CostNode) -> Node {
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
    Node {
        id,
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
    }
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

#[cfg(test)]
mod tests {
    use prost::Message;

    use crate::protobuf::tensorflow::RunMetadata;
    use crate::{Export, Scenario, Simulator};

    #[test]
    fn the_pieces_make_the_message_that_prost_would_encode() {
        let scenario = Scenario::new("datasets/fixtures/resnet50.onnx")
            .with("cluster", "2xl4")
            .unwrap();
        let run = Simulator::new().run(&scenario.with("pp", 2).unwrap()).unwrap();
        let mut wire = Vec::new();
        run.export_to(Export::RunMetadata, "run.pb", &mut wire).unwrap();
        let metadata = RunMetadata::decode(&wire[..]).unwrap();
        assert_eq!(metadata.encode_to_vec(), wire);

        let (devices, nodes) = (
            metadata.step_stats.unwrap().dev_stats,
            metadata.cost_graph.unwrap().node,
        );
        assert!(devices.len() > 1 && nodes.len() == run.cost_graph().unwrap().nodes.len());
        assert!(nodes.iter().zip(0..).all(|(node, id)| node.id == id));
        for device in devices {
            let own = nodes.iter().filter(|node| node.device == device.device);
            assert!(
                own.map(|node| &node.name)
                    .eq(device.node_stats.iter().map(|stats| &stats.node_name))
            );
        }
    }
}
