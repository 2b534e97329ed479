//! onnxruntime's profiles. They omit attributes and packed weights, which the model supplies where it is given.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::{Event, Timed, ops, parse};
use crate::error::{Result, ensure};
use crate::graph::{Conv, ConvResult, Graph, Node, Op, Product, Tensor, ValueId, product};
use crate::import::Model;
use crate::planning::calibration::rows::conv_step;
use crate::planning::calibration::sample::{Call, SampledKernel};
use crate::scenario::Settings;

/// Each is like `{"float": [2, 16]}`.
type Typed = Vec<BTreeMap<String, Vec<u64>>>;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Args {
    op_name: String,
    provider: String,
    input_type_shape: Typed,
    output_type_shape: Typed,
}

fn tensors(typed: &Typed) -> Option<Vec<Tensor>> {
    typed
        .iter()
        .flatten()
        .map(|(dtype, shape)| Some(Tensor::new(dtype.parse().ok()?, shape)))
        .collect()
}

pub fn read(text: &str, model: Option<&str>, settings: &Settings) -> Result<Vec<Timed>> {
    let events: Vec<Event<Args>> = parse(text)?;
    let mut runs = BTreeMap::<(&str, &Typed), (&Args, Vec<f64>)>::new();
    for event in events.iter().filter(|event| event.cat == "Node") {
        if let (Some(name), Some(args), Some(micros)) =
            (event.name.strip_suffix("_kernel_time"), &event.args, event.dur)
        {
            ensure!(
                args.provider == "CPUExecutionProvider",
                "`{name}` ran on `{}`, whose times are not the CPU's",
                args.provider,
                help("profile with the CPU provider alone")
            );
            runs.entry((name, &args.output_type_shape))
                .or_insert((args, Vec::new()))
                .1
                .push(micros);
        }
    }
    let graph = model
        .map(|model| Model::open(model)?.bind(&settings.binding(&crate::runtime::Runtime::default())))
        .transpose()?
        .map(|bound| bound.graph)
        .unwrap_or_default();
    let nodes: FxHashMap<&str, &Node> = graph.nodes.iter().map(|node| (node.name.as_str(), node)).collect();
    let (mut kernels, mut matched, mut resized) = (Vec::new(), 0, 0);
    for ((name, _), (args, micros)) in runs {
        let output = tensors(&args.output_type_shape).and_then(|outputs| outputs.into_iter().next());
        let node = nodes.get(name).filter(|node| node.op_name == args.op_name);
        let has_shape = |node: &Node| {
            node.outputs.first().map(|&value| &graph[value].shape) == output.as_ref().map(|tensor| &tensor.shape)
        };
        let step = match node {
            Some(node) if node.is_free() || node.repeat().is_some() => continue,
            Some(node) if has_shape(node) => {
                matched += 1;
                from_model(&graph, node)
            }
            _ => {
                resized += usize::from(node.is_some());
                tensors(&args.input_type_shape)
                    .zip(output)
                    .and_then(|(inputs, output)| from_shapes(&args.op_name, inputs, output))
            }
        };
        kernels.push(Timed {
            op: args.op_name.clone(),
            call: step.map(|step| Call::of([step])).transpose()?,
            micros,
        });
    }
    if let Some(model) = model {
        ensure!(
            resized <= matched,
            "its shapes are not those of `{model}`",
            help("give the profiled sizes with --batch, --seq, --dim or --shape")
        );
        ensure!(
            matched > 0,
            "none of its nodes is in `{model}`",
            help(
                "give the models in the order of their profiles, and profile with ORT_DISABLE_ALL, which keeps \
                    the names"
            )
        );
    }
    Ok(kernels)
}

fn from_model(graph: &Graph, node: &Node) -> Option<SampledKernel> {
    let values = |ids: &[ValueId]| ids.iter().map(|&id| graph[id].clone()).collect();
    let step = SampledKernel {
        op: node.op.clone(),
        inputs: values(&node.inputs),
        outputs: values(&node.outputs),
        in_place: node.in_place,
    };
    (node.op != Op::Opaque).then_some(step)
}

fn from_shapes(op_name: &str, inputs: Vec<Tensor>, output: Tensor) -> Option<SampledKernel> {
    let x = inputs.first()?;
    match op_name {
        "MatMul" | "FusedMatMul" | "Gemm" | "FusedGemm" => {
            let (n, rows) = (output.last_dim(), output.elements().checked_div(output.last_dim())?);
            let k = x.elements().checked_div(rows)?;
            let is_batched = inputs.get(1).is_some_and(|other| other.rank() > 2);
            let m = if is_batched { output.dim(-2).ok()? } else { rows };
            let sizes = Product {
                batch: rows / m,
                m,
                n,
                k,
            };
            Some(SampledKernel::new(
                Op::contract(sizes),
                [x.clone(), x.with_shape([sizes.batch, k, n])],
                output,
            ))
        }
        "Conv" | "FusedConv" => {
            let ([batch, in_channels, from @ ..], [out_channels, per_group, window @ ..], [_, _, to @ ..]) =
                (&x.shape[..], &inputs.get(1)?.shape[..], &output.shape[..])
            else {
                return None;
            };
            let (in_pixels, out_pixels) = (product(from), product(to));
            let conv = Conv {
                batch: *batch,
                in_channels: *in_channels,
                out_channels: *out_channels,
                groups: in_channels.checked_div(*per_group)?.max(1),
                in_pixels,
                out_pixels,
                taps: product(window),
                stride: in_pixels.checked_div(out_pixels)?.max(1),
                channels_last: false,
                result: ConvResult::Output,
            };
            Some(conv_step(conv, x.dtype))
        }
        _ => ops::step(&ops::plain_name(op_name), &inputs),
    }
}
