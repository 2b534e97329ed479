//! PyTorch: the `.pt2` archives of `torch.export.save`.
//!
//! The file gives every tensor's shape as an expression in a few symbols, so binding is evaluation. A rule only has to
//! say what kind of kernel a node is.

mod archive;
mod control;
mod data_sizes;
mod expression;
mod inputs;
mod lower;
mod ops;
mod schema;
mod storage;
mod strides;
mod symbols;
#[cfg(test)]
mod tests;

use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};

use self::archive::Archive;
#[cfg(any(test, target_family = "wasm"))]
pub use self::archive::without_weights;
#[cfg(test)]
pub use self::archive::zipped;
use self::lower::{Scope, State};
use self::schema::{Argument, Exported, FxNode, Header, InputSpec, Payloads};
use super::{Binding, Facts, Importer};
use crate::error::{Located, Result, ensure};
use crate::graph::{Builder, Guesses, Node, Role, Tensor};
use crate::units::show;

/// The major version of the schema, which changes when the format breaks.
const SCHEMA: u64 = 8;
/// One number: enough for the counter or the limit of a loop.
const MOST_CONSTANT_BYTES: u64 = 8;

struct Program {
    exported: Exported,
    /// The bytes of constants that hold one number, by their paths.
    constants: FxHashMap<String, Vec<u8>>,
    guesses: Guesses,
}

pub(super) fn parse(bytes: Bytes) -> Result<Box<dyn Importer>> {
    let mut archive = Archive::open(bytes)?;
    let programs = archive.programs()?;
    let entry = &programs[0];
    let json = archive.read(entry)?;
    let exported = schema::from_json::<Exported>(&json);
    let major = match &exported {
        Ok(exported) => exported.schema_version.major,
        Err(_) => schema::from_json::<Header>(&json).map_or(SCHEMA, |header| header.schema_version.major),
    };
    ensure!(
        major == SCHEMA,
        "the archive has version {major} of PyTorch's export schema, and dryfit reads version {SCHEMA}",
        help(
            "{}",
            if major > SCHEMA {
                "upgrade dryfit"
            } else {
                "export it again with a current PyTorch"
            }
        )
    );
    let exported = exported.at(|| entry)?;
    let (graph, signature) = (&exported.graph_module.graph, &exported.graph_module.signature);
    ensure!(
        (graph.inputs.len(), graph.outputs.len()) == (signature.input_specs.len(), signature.output_specs.len()),
        "the signature does not match the graph's inputs and outputs",
        help("export the model again")
    );
    let mut guesses = Guesses::default();
    if programs.len() > 1 {
        guesses.add(
            "model",
            format!(
                "the archive has {} programs, and only `{entry}` is simulated",
                programs.len()
            ),
        );
    }
    let constants = read_constants(&mut archive, entry, &signature.input_specs).unwrap_or_default();
    Ok(Box::new(Program {
        exported,
        constants,
        guesses,
    }))
}

/// An archive from the meta device has no data, and is none the worse for it.
fn read_constants(archive: &mut Archive, entry: &str, specs: &[InputSpec]) -> Option<FxHashMap<String, Vec<u8>>> {
    let (root, model) = entry.strip_suffix(".json")?.rsplit_once("models/")?;
    let index = archive
        .read(&format!("{root}data/constants/{model}_constants_config.json"))
        .ok()?;
    let payloads = schema::from_json::<Payloads>(&index).ok()?.config;
    let read = |spec: &InputSpec| {
        let (path, payload) = payloads.get_key_value(&spec.tensor_constant.as_ref()?.path)?;
        let name = (!payload.use_pickle).then(|| format!("{root}data/constants/{}", payload.path_name))?;
        Some((path.clone(), archive.read_at_most(&name, MOST_CONSTANT_BYTES).ok()?))
    };
    Some(specs.iter().filter_map(read).collect())
}

impl Importer for Program {
    fn lower(&self, builder: &mut Builder, binding: &Binding) -> Result<Facts> {
        let (graph, signature) = (&self.exported.graph_module.graph, &self.exported.graph_module.signature);
        let (inputs, symbols) = inputs::bind(&self.exported, &binding.sizes)?;
        builder.guesses.extend(&self.guesses);
        let mut state = State::new(&self.exported, binding, symbols);
        let mut scope = Scope::top(graph, &mut state);
        builder.graph.nodes.reserve(graph.inputs.len() + graph.nodes.len());
        builder.graph.values.reserve(graph.inputs.len() + graph.nodes.len());
        self.add_sources(builder, &mut scope)?;
        scope
            .lower_nodes(builder)
            .map_err(|error| error.or_help("check the input sizes, or export the model again"))?;

        // Once a graph is decomposed, the new values of its buffers come before what the model returns.
        let mut outputs: Vec<_> = graph.outputs.iter().zip(&signature.output_specs).collect();
        outputs.sort_by_key(|(_, spec)| !spec.contains_key("user_output") && !spec.contains_key("loss_output"));
        for name in outputs.into_iter().flat_map(|(output, _)| output.tensors()) {
            let value = scope.read(builder, name).at(|| "the graph's outputs")?.value;
            builder.graph.outputs.push(value);
        }
        let holds_training_step = signature
            .output_specs
            .iter()
            .any(|spec| spec.contains_key("gradient_to_parameter"));
        Ok(Facts {
            inputs,
            holds_training_step,
            is_literal: true,
            ..Facts::default()
        })
    }
}

impl Program {
    /// A tied parameter is listed under each of its names and read under one, so what nothing reads is left out.
    fn add_sources<'a>(&'a self, builder: &mut Builder, scope: &mut Scope<'a, '_>) -> Result<()> {
        let (graph, signature) = (&self.exported.graph_module.graph, &self.exported.graph_module.signature);
        let read: FxHashSet<&str> = graph
            .nodes
            .iter()
            .flat_map(FxNode::operands)
            .chain(graph.outputs.iter().flat_map(Argument::tensors))
            .collect();
        let (mut kinds_in_use, mut unread) = (FxHashSet::default(), Vec::new());
        for (input, spec) in graph.inputs.iter().zip(&signature.input_specs) {
            let Argument::Tensor(name) = input else { continue };
            let meta = graph.tensor(name)?;
            let mut tensor = scope.state.symbols.tensor(meta).at(|| format!("input `{name}`"))?;
            let (op_name, role) = match spec {
                InputSpec { parameter: Some(_), .. } => ("parameter", Role::Weight),
                InputSpec { buffer: Some(_), .. } => ("buffer", Role::Constant),
                InputSpec {
                    tensor_constant: Some(_),
                    ..
                } => ("tensor_constant", Role::Constant),
                _ => ("user_input", Role::Input),
            };
            let path = spec.stored().map_or("", |stored| &stored.path);
            if role != Role::Input && !read.contains(name.as_str()) {
                unread.extend((role == Role::Weight).then_some((path, tensor)));
                continue;
            }
            kinds_in_use.extend((role == Role::Weight).then(|| (tensor.dtype, tensor.shape.clone())));
            if let Some(bytes) = self
                .constants
                .get(path)
                .filter(|bytes| bytes.len() as u64 == tensor.bytes())
            {
                tensor = if tensor.elements() == 1 {
                    tensor.holding_bytes(bytes)
                } else {
                    tensor
                };
            }
            let node = Node {
                module: Some(path.rsplit_once('.').map_or("", |(module, _)| module).into()),
                no_gradient: role == Role::Weight && !meta.requires_grad,
                ..Node::named(name, op_name)
            };
            let value = builder.source(node, role, tensor).at(|| format!("input `{name}`"))?;
            scope.define(builder, name, value, None)?;
        }
        unread.retain(|(_, tensor)| !kinds_in_use.contains(&(tensor.dtype, tensor.shape.clone())));
        if let Some((first, _)) = unread.first() {
            let bytes = unread
                .iter()
                .map(|(_, tensor)| Tensor::bytes(tensor))
                .fold(0, u64::saturating_add);
            builder.guesses.add("unused parameters", format!(
                "{} of parameters that no op reads, such as `{first}`, are left out; PyTorch holds them unless they \
                 are deleted",
                show::bytes(bytes)
            ));
        }
        Ok(())
    }
}
