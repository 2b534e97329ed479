//! Changes the types that a graph computes in and stores.

use rustc_hash::FxHashMap;

use crate::error::{Result, ensure};
use crate::graph::{Arena, DType, Func, Graph, Guesses, MemoryKind, Node, Op, Part, Role, TypeTable, ValueId};
use crate::quantization::{Quantization, Stored, WeightTypes, weights_of};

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
                .filter(|value| value.dtype.is_float() && !value.dtype.is_narrow())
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

/// Sets the layout of every convolution.
pub fn use_channels_last(graph: &mut Graph) {
    for node in graph.nodes.iter_mut() {
        if let Op::Conv(conv) = &mut node.op {
            conv.channels_last = true;
        }
    }
}

/// `checkpoint` is what the model's own files say, if it was built from a config.
pub fn apply_precision(
    graph: &mut Graph,
    precision: Precision,
    checkpoint: Option<&Quantization>,
    guesses: &mut Guesses,
) -> Result<()> {
    let narrow = precision.compute.filter(|dtype| dtype.is_narrow());
    let weights = precision.weights.or(narrow.filter(|_| !precision.training));
    let types = WeightTypes::new(graph, checkpoint, weights, narrow, guesses)?;
    if types.changes_nothing() && precision.compute.is_none() && precision.cache.is_none() {
        return Ok(());
    }
    let native = graph.native_type();
    ensure!(
        native.is_some(),
        "the model has no floating-point tensors to convert",
        help("drop the precision flags: it is already quantized")
    );
    let stored_as = match precision.compute {
        Some(DType::Tf32) => Some(DType::Fp32),
        Some(dtype) if !dtype.is_narrow() => Some(dtype),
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
    let mut table = TypeTable::default();
    graph.at_every_level(&mut |graph| {
        for value in graph.values.iter_mut().filter(|value| Some(value.dtype) == native) {
            table.convert(value, stored_as.unwrap_or(value.dtype));
        }
        if let Some(dtype) = precision.cache {
            convert_cache(graph, dtype);
        }
        for node in graph.nodes.iter_mut() {
            let same_type = |(a, b): (&ValueId, &ValueId)| graph.values[*a].dtype == graph.values[*b].dtype;
            if node.op == Op::Map(Func::Cast) && node.inputs.first().zip(node.outputs.first()).is_some_and(same_type) {
                node.op = Op::View;
            }
            if precision.compute == Some(DType::Tf32) && (is_product(node) || matches!(node.op, Op::Attention(_))) {
                node.compute_type = precision.compute;
            }
        }
        if !types.changes_nothing() {
            quantized += quantize(graph, &types);
        }
    });
    ensure!(
        quantized > 0 || precision.weights.is_none() || checkpoint.is_some(),
        "the model has no floating-point weight matrices to quantize",
        help("drop --weight-precision")
    );
    Ok(())
}

/// Recurrent state keeps its type.
fn convert_cache(graph: &mut Graph, dtype: DType) {
    for node in graph.nodes.iter().filter(|node| node.part != Part::Mixing) {
        for &output in &node.outputs {
            let value = &mut graph.values[output];
            if value.kind == MemoryKind::KvCache {
                value.dtype = dtype;
            }
        }
    }
}

fn is_product(node: &Node) -> bool {
    matches!(node.op, Op::Contract(_) | Op::Conv(_) | Op::Recurrent(_))
}

/// Gives each weight of one level its type, and casts the inputs of narrow products. Returns how many weights it set.
fn quantize(graph: &mut Graph, types: &WeightTypes<'_>) -> usize {
    let mut stored = Arena::<ValueId, Option<Stored>>::filled(graph.values.len(), None);
    for weight in weights_of(graph) {
        stored[weight.id] = types.of(&weight);
    }
    let roots = graph.storage_roots();
    let mut casts = FxHashMap::<(ValueId, DType), ValueId>::default();
    graph.rewrite(|graph, _, mut node| {
        let products = node.inputs.iter().find_map(|&input| stored[roots[input]]?.products);
        if let Some(dtype) = products.filter(|_| is_product(&node) && graph[node.inputs[0]].kind != MemoryKind::Weights)
        {
            let x = node.inputs[0];
            node.inputs[0] = *casts.entry((x, dtype)).or_insert_with(|| {
                let cast = graph.add_value_like(x);
                graph[cast].dtype = dtype;
                graph
                    .nodes
                    .push(node.derive("/quantize", "Quantize", Op::Map(Func::Cast), &[x], &[cast]));
                cast
            });
            node.compute_type = Some(dtype.unscaled());
        }
        graph.nodes.push(node);
    });
    for (id, own) in roots.ids().filter_map(|id| Some((id, stored[roots[id]]?))) {
        graph[id].dtype = own.dtype;
        graph[id].packing = Some(own.width / own.dtype.width()).filter(|&packing| packing != 1.0);
    }
    stored.iter().flatten().count()
}
