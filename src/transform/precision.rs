//! Changes the types that a graph computes in and stores.

use rustc_hash::FxHashMap;

use crate::error::{Result, ensure};
use crate::graph::{
    Arena, Axis, DType, Func, GROUP_ELEMENTS, Graph, Guesses, MemoryKind, Node, Op, Role, Tensor, Value, ValueId,
};

/// The 16-bit scale and the zero point of a group of integer weights.
const GROUP_BYTES: u64 = 3;

#[derive(Debug, Clone, Copy, Default)]
pub struct Precision {
    pub compute: Option<DType>,
    /// Weight-only quantization.
    pub weights: Option<DType>,
    pub cache: Option<DType>,
    /// Weights stay wide for their updates, even where products are narrow.
    pub training: bool,
}

impl Graph {
    /// The wide floating-point type that most of the stored bytes have, or else most of the results.
    pub fn native_type(&self) -> Option<DType> {
        let mut bytes = std::collections::BTreeMap::<DType, (u64, u64)>::new();
        self.visit(&mut |graph, node, _| {
            for value in node
                .outputs
                .iter()
                .map(|&output| &graph[output])
                .filter(|value| value.dtype.is_float() && !is_narrow(value.dtype))
            {
                let (stored, computed) = bytes.entry(value.dtype).or_default();
                *if node.role() == Some(Role::Weight) {
                    stored
                } else {
                    computed
                } += value.bytes();
            }
        });
        bytes
            .into_iter()
            .max_by_key(|&(_, bytes)| bytes)
            .map(|(dtype, _)| dtype)
    }
}

fn is_narrow(dtype: DType) -> bool {
    dtype.width() < 2.0
}

/// Sets the layout of every convolution.
pub fn use_channels_last(graph: &mut Graph) {
    for node in graph.nodes.iter_mut() {
        if let Op::Conv(conv) = &mut node.op {
            conv.channels_last = true;
        }
    }
}

pub fn apply_precision(graph: &mut Graph, precision: Precision, guesses: &mut Guesses) -> Result<()> {
    if precision.compute.is_none() && precision.weights.is_none() && precision.cache.is_none() {
        return Ok(());
    }
    let native = graph.native_type();
    ensure!(
        native.is_some(),
        "the model has no floating-point tensors to convert",
        help("drop the precision flags: it is already quantized")
    );
    let narrow = precision.compute.filter(|&dtype| is_narrow(dtype));
    let stored_as = match precision.compute {
        Some(DType::Tf32) => Some(DType::Fp32),
        Some(dtype) if !is_narrow(dtype) => Some(dtype),
        Some(dtype) if native.is_some_and(|native| native.width() > 2.0) => {
            Some(if dtype.is_float() { DType::Bf16 } else { DType::Fp16 })
        }
        _ => native,
    };
    if let Some((narrow, stored_as)) = narrow.zip(stored_as) {
        guesses.add(
            "precision",
            format!(
                "products with weights run in {narrow}, each after a cast of its input; all else is in {stored_as}"
            ),
        );
    }
    let mut quantized = 0;
    graph.at_every_level(&mut |graph| {
        for value in graph.values.iter_mut() {
            let converted = stored_as.filter(|_| Some(value.dtype) == native);
            value.dtype = precision
                .cache
                .filter(|_| value.kind == MemoryKind::KvCache)
                .or(converted)
                .unwrap_or(value.dtype);
        }
        for node in graph.nodes.iter_mut() {
            let same_type = |(a, b): (&ValueId, &ValueId)| graph.values[*a].dtype == graph.values[*b].dtype;
            if node.op == Op::Map(Func::Cast) && node.inputs.first().zip(node.outputs.first()).is_some_and(same_type) {
                node.op = Op::View;
            }
            if precision.compute == Some(DType::Tf32)
                && matches!(
                    node.op,
                    Op::Contract(_) | Op::Conv(_) | Op::Attention(_) | Op::Recurrent(_)
                )
            {
                node.compute_type = precision.compute;
            }
        }
        quantized += quantize(
            graph,
            narrow,
            precision.weights.or(narrow.filter(|_| !precision.training)),
        );
    });
    ensure!(
        quantized > 0 || precision.weights.is_none(),
        "the model has no floating-point weight matrices to quantize",
        help("drop --weight-precision")
    );
    Ok(())
}

/// In a file without labels, the weight of the last product, if it has the shape of the largest embedding.
fn untied_output_layer(
    graph: &Graph,
    roots: &Arena<ValueId, ValueId>,
    tables: &Arena<ValueId, bool>,
) -> Option<ValueId> {
    let is_matrix = |&id: &ValueId| graph[id].kind == MemoryKind::Weights && graph[id].rank() == 2;
    let table = roots
        .ids()
        .filter(|&id| tables[id])
        .filter(is_matrix)
        .max_by_key(|&id| graph[id].elements())?;
    let products = graph.nodes.iter().filter(|node| matches!(node.op, Op::Contract(_)));
    let last = products
        .flat_map(|node| &node.inputs)
        .map(|&input| roots[input])
        .rfind(is_matrix)?;
    let (embedding, weight) = (&graph[table].shape, &graph[last].shape);
    (weight == embedding || weight.iter().rev().eq(embedding)).then_some(last)
}

/// Narrows the weights of products, and with `products` their inputs too. Returns how many products there are.
fn quantize(graph: &mut Graph, products: Option<DType>, weights: Option<DType>) -> usize {
    if products.is_none() && weights.is_none() {
        return 0;
    }
    let roots = graph.storage_roots();
    let tables = graph.marking(
        graph
            .nodes
            .iter()
            .filter(|node| node.op == Op::Gather)
            .filter_map(|node| Some(roots[*node.inputs.first()?])),
    );
    let output_layer = untied_output_layer(graph, &roots, &tables);
    // Quantizers leave the embeddings and the output layer alone, except for llama.cpp's.
    let spares_vocabulary = weights != Some(DType::Q4KM);
    let matrices = |graph: &Graph, node: &Node| -> Vec<ValueId> {
        let is_matrix = |&&input: &&ValueId| {
            let value = &graph[roots[input]];
            let is_vocabulary =
                tables[roots[input]] || output_layer == Some(roots[input]) || value.axes.contains(&Axis::Vocabulary);
            value.kind == MemoryKind::Weights
                && value.rank() >= 2
                && value.dtype.is_float()
                && !(is_vocabulary && spares_vocabulary)
        };
        let reads_weights = matches!(node.op, Op::Contract(_) | Op::Conv(_) | Op::Recurrent(_) | Op::Gather);
        node.inputs
            .iter()
            .filter(|_| reads_weights)
            .filter(is_matrix)
            .map(|&input| roots[input])
            .collect()
    };
    let (mut narrowed, mut casts, mut count) = (graph.marking([]), FxHashMap::<ValueId, ValueId>::default(), 0);
    graph.rewrite(|graph, _, mut node| {
        let own = matrices(graph, &node);
        count += usize::from(!own.is_empty());
        let fresh: u64 = own
            .iter()
            .filter(|&&root| !std::mem::replace(&mut narrowed[root], true))
            .map(|&root| graph[root].elements())
            .sum();
        if fresh > 0 && matches!(weights, Some(DType::Int4 | DType::Int2 | DType::Uint4)) {
            let like = &graph[own[0]];
            let mut scales = Value {
                kind: MemoryKind::Weights,
                axes: like.axes,
                ..Tensor::new(DType::Uint8, &like.shape).into()
            };
            // Along an axis that sharding leaves whole, so that the scales are split as the weights are.
            let axis = (0..scales.rank())
                .rfind(|&axis| scales.axes.get(axis).is_none_or(|&label| label == Axis::Whole))
                .unwrap_or(0);
            let others = (like.elements() / like.shape[axis].max(1)).max(1);
            scales.shape[axis] = (fresh / GROUP_ELEMENTS * GROUP_BYTES).div_ceil(others);
            let scales = graph.add_value(scales);
            graph
                .nodes
                .push(node.derive("/scales", "Scales", Op::Source(Role::Constant), &[], &[scales]));
            node.inputs.push(scales);
        }
        if let Some(dtype) = products.filter(|_| !own.is_empty() && graph[node.inputs[0]].kind != MemoryKind::Weights) {
            let x = node.inputs[0];
            node.inputs[0] = *casts.entry(x).or_insert_with(|| {
                let cast = graph.add_value_like(x);
                graph[cast].dtype = dtype;
                graph
                    .nodes
                    .push(node.derive("/quantize", "Quantize", Op::Map(Func::Cast), &[x], &[cast]));
                cast
            });
            node.compute_type = products;
        }
        graph.nodes.push(node);
    });
    for value in roots.ids().filter(|&value| narrowed[roots[value]]) {
        graph[value].dtype = weights.unwrap_or(graph[value].dtype);
    }
    count
}
