//! Decoding a file into its main graph, its functions and its declared outputs.

use bytes::Bytes;
use prost::Message;
use rustc_hash::FxHashMap;

use super::attributes::KindReader;
use super::body::{Body, Edge};
use crate::error::{Located, Result, ensure, error};
use crate::protobuf::damaged;
use crate::protobuf::tensorflow::{LazyFunction, LazyGraph, LazyMetaGraph, LazySavedModel, SignatureEntry};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Container {
    GraphDef,
    MetaGraphDef,
    SavedModel,
}

impl Container {
    pub fn message(self) -> &'static str {
        match self {
            Self::GraphDef => "GraphDef",
            Self::MetaGraphDef => "MetaGraphDef",
            Self::SavedModel => "SavedModel",
        }
    }
}

/// A function. Its body starts with one node for each argument.
#[derive(Debug, Clone)]
pub struct Function {
    pub body: Body,
    pub arguments: usize,
    /// Its results, then a control edge for each node that runs for its effect.
    pub results: Vec<Edge>,
}

#[derive(Debug)]
pub struct Program {
    pub(super) main: Body,
    /// A function that is broken is an error only if it is called.
    pub(super) functions: FxHashMap<String, Result<Function>>,
    /// From the `train_op` collection or a signature.
    pub(super) outputs: Vec<String>,
    /// Set when the file offers several signatures.
    pub(super) choice_of_outputs: Option<String>,
    /// A signature's names for the placeholders.
    pub(super) input_aliases: FxHashMap<String, String>,
}

impl Program {
    pub fn decode(bytes: Bytes, container: Container) -> Result<Self> {
        let failed = |cause| damaged(container.message(), cause);
        let meta = match container {
            Container::GraphDef => LazyMetaGraph {
                graph_def: Some(LazyGraph::decode(bytes).map_err(failed)?),
                ..Default::default()
            },
            Container::MetaGraphDef => LazyMetaGraph::decode(bytes).map_err(failed)?,
            Container::SavedModel => {
                let is_for_serving =
                    |meta: &LazyMetaGraph| meta.meta_info_def.iter().any(|info| info.tags == ["serve"]);
                let graphs = LazySavedModel::decode(bytes).map_err(failed)?.meta_graphs;
                graphs
                    .into_iter()
                    .min_by_key(|meta| !is_for_serving(meta))
                    .unwrap_or_default()
            }
        };
        let graph = meta.graph_def.unwrap_or_default();
        ensure!(
            !graph.node.is_empty(),
            "this {} has no nodes",
            container.message(),
            help("check that it is the model's graph, and whole")
        );

        let mut reader = KindReader::default();
        let library = graph.library.unwrap_or_default().function;
        let mut result_names = FxHashMap::default();
        for signature in library.iter().filter_map(|function| function.signature.as_ref()) {
            result_names.insert(
                signature.name.as_str(),
                signature.output_arg.iter().map(|arg| arg.name.as_str()).collect(),
            );
        }
        let functions = library.iter().filter_map(|function| {
            let name = function.signature.as_ref()?.name.clone();
            let decoded = decode_function(function, &mut reader, &result_names).at(|| format!("function `{name}`"));
            Some((name, decoded))
        });
        let functions = functions.collect();
        let (main, _) = Body::decode(&[], &graph.node, &mut reader, &result_names)?;

        let mut program = Self {
            main,
            functions,
            outputs: Vec::new(),
            choice_of_outputs: None,
            input_aliases: FxHashMap::default(),
        };
        let training = meta.collection_def.into_iter().find(|entry| entry.key == "train_op");
        program.outputs = training
            .and_then(|entry| entry.value?.node_list)
            .unwrap_or_default()
            .value;
        if program.outputs.is_empty() {
            program.take_signature(meta.signature_def);
        }
        Ok(program)
    }

    fn take_signature(&mut self, mut signatures: Vec<SignatureEntry>) {
        signatures.retain(|entry| !entry.key.starts_with("__"));
        signatures.sort_by(|a, b| (a.key != "serving_default", &a.key).cmp(&(b.key != "serving_default", &b.key)));
        let Some(SignatureEntry {
            key,
            value: Some(signature),
        }) = signatures.first()
        else {
            return;
        };
        if signatures.len() > 1 && key != "serving_default" {
            self.choice_of_outputs = Some(format!(
                "of {} signatures, `{key}` is simulated; choose other outputs with --fetch",
                signatures.len()
            ));
        }
        self.outputs = signature
            .outputs
            .iter()
            .filter_map(|entry| Some(entry.value.as_ref()?.name.clone()))
            .filter(|name| !name.is_empty())
            .collect();
        self.outputs.sort();
        for entry in &signature.inputs {
            let placeholder = entry.value.as_ref().map_or("", |info| info.name.trim_end_matches(":0"));
            self.input_aliases.insert(entry.key.clone(), placeholder.to_owned());
        }
    }

    pub(super) fn function(&self, name: &str) -> Result<&Function> {
        let missing = || {
            error!(
                "the function `{name}` is not in the file",
                help("export the graph with its library")
            )
        };
        self.functions
            .get(name)
            .ok_or_else(missing)?
            .as_ref()
            .map_err(Clone::clone)
    }
}

fn decode_function(
    function: &LazyFunction,
    reader: &mut KindReader,
    result_names: &FxHashMap<&str, Vec<&str>>,
) -> Result<Function> {
    let signature = function.signature.clone().unwrap_or_default();
    let arguments: Vec<&str> = signature.input_arg.iter().map(|arg| arg.name.as_str()).collect();
    let (mut body, index) = Body::decode(&arguments, &function.node_def, reader, result_names)?;
    let mut results = Vec::new();
    for output in &signature.output_arg {
        let source = function.ret.iter().find(|entry| entry.key == output.name);
        let source = source.ok_or_else(|| error!("nothing is returned as `{}`", output.name))?;
        results.push(body.edge(&source.value, &index, result_names)?);
    }
    let mut effects: Vec<&str> = function.control_ret.iter().map(|entry| entry.value.as_str()).collect();
    effects.sort_unstable();
    for name in effects {
        results.push(body.edge(&format!("^{name}"), &index, result_names)?);
    }
    results.iter().for_each(|edge| body.note_use(*edge));
    Ok(Function {
        body,
        arguments: arguments.len(),
        results,
    })
}
