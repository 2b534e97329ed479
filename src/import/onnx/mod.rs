//! ONNX, with our own shape inference: the shapes that a file declares serve only where that fails.

mod control;
mod decode;
mod formula;
mod inputs;
mod lower;
mod ops;
mod outline;
mod program;
mod sequences;
mod stored;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::path::Path;

use bytes::Bytes;

use self::lower::{Context, Scope, Slot};
pub use self::outline::without_weights;
use self::program::Program;
use self::stored::Totals;
use super::{Binding, Facts, Importer};
use crate::error::{Result, bail};
use crate::files;
use crate::graph::{Builder, Node, Role, Tensor};

const EXPORT_HELP: &str =
    "export it with dynamic sizes, as in torch.onnx.export(..., dynamic_shapes=({0: \"batch\"},))";

struct Onnx {
    program: Program,
    totals: Totals,
}

pub(super) fn parse(bytes: Bytes, path: &Path) -> Result<Box<dyn Importer>> {
    let length = bytes.len() as u64;
    let is_mapped = length >= files::LEAST_MAPPED_BYTES && path.is_file();
    let outline = is_mapped
        .then(|| without_weights(File::open(path).ok()?, length))
        .flatten();
    // Where there is no outline because the file is damaged, the decoder says how.
    let program = Program::decode(&outline.map_or(bytes, Bytes::from))?;
    Ok(Box::new(Onnx {
        totals: stored::totals(&program),
        program,
    }))
}

impl Importer for Onnx {
    fn lower(&self, builder: &mut Builder, binding: &Binding) -> Result<Facts> {
        let Self { program, totals } = self;
        let main = &program.main;
        let inputs = inputs::bind(&inputs::declare(main), &binding.sizes)?;
        let (oldest, newest) = (ops::OLDEST_OPSET, ops::NEWEST_OPSET);
        if let Some(opset) = program.opset.filter(|opset| !(oldest..=newest).contains(opset)) {
            let nearest = opset.clamp(oldest, newest);
            builder.guesses.add(
                "opset",
                format!("the file's opset of {opset} is not known, and is read as {nearest}"),
            );
        }
        builder.graph.nodes.reserve(main.names.len());
        builder.graph.values.reserve(main.names.len());

        let mut arguments = Vec::new();
        for (id, shape) in main.inputs.iter().zip(&inputs.shapes) {
            let (name, declared) = (&main.names[*id], &main.declared[id]);
            let Some(dtype) = declared.dtype else {
                bail!(
                    "input `{name}` is no tensor of a known type",
                    help("export the model with tensors as its inputs")
                )
            };
            if declared.is_optional {
                builder
                    .guesses
                    .add(name.as_str(), "this optional input is taken as given");
            }
            let value = builder.source(
                Node::named(name.clone(), "Input"),
                Role::Input,
                Tensor::new(dtype, shape),
            )?;
            builder.graph[value].name = name.as_str().into();
            arguments.push(Slot::Tensor(value));
        }
        let context = Context {
            program,
            inputs: &inputs,
            weights_in_constants: totals.in_constants,
        };
        let outputs = Scope::top(context)
            .run(builder, main, arguments)
            .map_err(|error| inputs.explain(error, EXPORT_HELP))?;
        builder.graph.outputs = outputs.iter().flat_map(Slot::values).copied().collect();

        Ok(Facts {
            inputs,
            stored_bytes: Some(totals.bytes),
            parameters: Some(totals.parameters),
            idle_parameters: totals.parameters.saturating_sub(totals.active_parameters),
            unusual_weights: totals.unusual.clone(),
            holds_training_step: program
                .bodies()
                .flat_map(|body| &body.nodes)
                .any(|node| ops::is_training(&node.key)),
            ..Facts::default()
        })
    }
}
