//! TensorFlow Lite.
//!
//! The file gives every shape, for one size of input. Shapes are inferred all the same, which lets that size change.

mod builtins;
mod control;
mod flatbuffer;
mod lower;
mod model;
mod ops;
mod stored;
#[cfg(test)]
mod tests;

use self::lower::{Context, Scope};
use self::model::{FileTensor, Model};
use self::stored::Stored;
use super::{Binding, DeclaredInput, Dim, Facts, Importer};
use crate::error::Result;
use crate::graph::{Builder, Node, Role};

const EXPORT_HELP: &str =
    "convert it with dynamic sizes, as in tf.TensorSpec([None, 224, 224, 3]), or at the sizes that you want";

pub(super) fn parse(bytes: bytes::Bytes) -> Result<Box<dyn Importer>> {
    Ok(Box::new(Model::decode(bytes)?))
}

impl Importer for Model {
    fn lower(&self, builder: &mut Builder, binding: &Binding) -> Result<Facts> {
        let main = &self.subgraphs[0];
        let mut sizes = binding.sizes.clone();
        let aliases = self
            .signatures
            .iter()
            .filter(|signature| signature.subgraph == 0)
            .flat_map(|entry| &entry.inputs);
        for (name, _) in &mut sizes.shapes {
            if let Some(&(_, index)) = aliases.clone().find(|(alias, _)| alias == name) {
                *name = main.tensors[index].name.to_string();
            }
        }
        let declared: Vec<DeclaredInput> = main.inputs.iter().map(|&index| declare(&main.tensors[index])).collect();
        let inputs = sizes.bind(&declared, EXPORT_HELP)?;
        if let Some(other) = self.signatures.iter().find(|signature| signature.subgraph != 0) {
            builder.guesses.add(
                "signature",
                format!(
                    "the file has {} signatures, and only its first graph is simulated; convert `{:.80}` by itself to \
                 simulate that",
                    self.signatures.len(),
                    other.key
                ),
            );
        }

        let (mut arguments, mut is_resized) = (Vec::new(), false);
        for (&index, shape) in main.inputs.iter().zip(&inputs.shapes) {
            let FileTensor { name, tensor, .. } = &main.tensors[index];
            is_resized |= tensor.shape != *shape;
            arguments.push(builder.source(
                Node::named(name.clone(), "INPUT"),
                Role::Input,
                tensor.with_shape(shape),
            )?);
        }
        let variables = stored::variables(self)?;
        let context = Context {
            model: self,
            variables: &variables,
            is_resized,
            callers: None,
        };
        let outputs = Scope::run(builder, context, &mut Stored::default(), main, "", &arguments).map_err(|error| {
            if is_resized {
                inputs.explain(error, EXPORT_HELP)
            } else {
                error.or_help("convert the model again")
            }
        })?;
        builder.graph.outputs = outputs.to_vec();
        for id in builder.graph.nodes.ids() {
            if builder.graph[id].in_place && builder.graph[id].outputs.is_empty() {
                let token = builder.graph.token_of(id);
                builder.graph.outputs.push(token);
            }
        }
        Ok(Facts {
            inputs,
            stored_bytes: Some(self.stored_bytes()),
            ..Facts::default()
        })
    }
}

fn declare(input: &FileTensor) -> DeclaredInput {
    let dim = |(axis, &size)| {
        if input.open_axes.get(axis) == Some(&true) {
            Dim::Open
        } else {
            Dim::Fixed(size)
        }
    };
    DeclaredInput {
        name: input.name.to_string(),
        dims: Some(input.tensor.shape.iter().enumerate().map(dim).collect()),
    }
}
