//! A parsed ONNX file: graphs and functions with their names resolved and their nodes in order.

use std::sync::Arc;

use arcstr::ArcStr;
use bytes::Bytes;
use compact_str::{CompactString, format_compact};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::decode::{self, Declared};
use super::ops::{self, Rule};
use super::stored::{self, Use};
use crate::error::{Located, Result, bail, ensure};
use crate::graph::{Arena, Attributes, Tensor, id};
use crate::protobuf::onnx::{
    AttributeProto, FunctionProto, GraphProto, Metadata, ModelProto, NodeProto, OperatorSet, ValueInfoProto,
};

const MOST_NESTED_GRAPHS: usize = 32;
const EXPORT_AGAIN: &str = "copy or export the model again";

id!(
    /// A tensor's name within one body.
    NameId
);

/// Inputs or outputs; an optional one that is left out is `None`.
pub type Ports = SmallVec<[Option<NameId>; 4]>;

pub struct Program {
    pub main: Body,
    pub functions: Vec<Function>,
    /// The version of the standard ops.
    pub opset: Option<i64>,
}

pub struct Function {
    pub body: Body,
    pub defaults: Attributes,
}

/// A graph, or the body of a function.
#[derive(Default)]
pub struct Body {
    pub names: Arena<NameId, CompactString>,
    pub inputs: Vec<NameId>,
    pub outputs: Vec<NameId>,
    /// The names that it reads from the graphs around it.
    pub captures: Vec<NameId>,
    pub initializers: Vec<(NameId, Tensor)>,
    /// Every node comes after those that it reads.
    pub nodes: Vec<OnnxNode>,
    pub declared: FxHashMap<NameId, Declared>,
    pub uses: Arena<NameId, Use>,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Known(Rule),
    /// An index into [`Program::functions`].
    Call(usize),
    Unknown,
}

pub struct OnnxNode {
    pub name: CompactString,
    pub op: ArcStr,
    /// The op as the tables of rules spell it, with a prefix for its domain.
    pub key: CompactString,
    pub kind: Kind,
    pub opset: i64,
    pub module: Option<ArcStr>,
    pub inputs: Ports,
    pub outputs: Ports,
    pub attributes: Arc<Attributes>,
    /// Attributes that come from the call of the enclosing function: the name here, and the name there.
    pub references: Vec<(CompactString, String)>,
    pub subgraphs: Vec<Subgraph>,
}

pub struct Subgraph {
    pub attribute: String,
    pub body: Body,
    /// The enclosing body's names for `body.captures`.
    pub captured: Vec<NameId>,
}

impl OnnxNode {
    pub fn place(&self) -> String {
        format!("node `{}` ({})", self.name, self.op)
    }

    pub fn subgraph(&self, attribute: &str) -> Result<&Subgraph> {
        match self.subgraphs.iter().find(|subgraph| subgraph.attribute == attribute) {
            Some(subgraph) => Ok(subgraph),
            None => bail!(
                "the graph `{attribute}` is missing",
                help("{EXPORT_AGAIN}, with its functions inlined")
            ),
        }
    }

    fn reads(&self) -> impl Iterator<Item = NameId> + '_ {
        self.inputs
            .iter()
            .flatten()
            .chain(self.subgraphs.iter().flat_map(|subgraph| &subgraph.captured))
            .copied()
    }
}

impl Body {
    /// This body, and those of its nodes at every depth.
    pub fn with_nested(&self) -> Vec<&Self> {
        let inner = self
            .nodes
            .iter()
            .flat_map(|node| &node.subgraphs)
            .flat_map(|inner| inner.body.with_nested());
        std::iter::once(self).chain(inner).collect()
    }
}

impl Program {
    pub fn decode(bytes: &Bytes) -> Result<Self> {
        let model: ModelProto = decode::message(bytes)?;
        let Some(graph) = model.graph else {
            bail!("this ONNX model has no graph", help("{EXPORT_AGAIN}"))
        };
        let signature = |function: &FunctionProto| {
            [&function.domain, &function.name, &function.overload].map(|part| CompactString::new(part))
        };
        let signatures = model.functions.iter().map(signature).zip(0..).collect();
        let opset = standard_opset(&model.opset_import);
        let setting = Setting {
            functions: &signatures,
            opset: opset.unwrap_or(ops::NEWEST_OPSET),
            depth: 0,
            parent: "",
        };
        let main = self_contained(setting.graph(graph)?)?;
        ensure!(
            !main.outputs.is_empty(),
            "the model has no outputs",
            help("{EXPORT_AGAIN}")
        );
        let function = |proto: FunctionProto| {
            let place = format!("function `{}`", proto.name);
            setting.function(proto).at(|| place)
        };
        Ok(Self {
            main,
            functions: model.functions.into_iter().map(function).collect::<Result<_>>()?,
            opset,
        })
    }

    pub fn bodies(&self) -> impl Iterator<Item = &Body> {
        let functions = self.functions.iter().map(|function| &function.body);
        std::iter::once(&self.main).chain(functions).flat_map(Body::with_nested)
    }
}

fn standard_opset(imports: &[OperatorSet]) -> Option<i64> {
    imports
        .iter()
        .find(|import| ops::is_standard(&import.domain))
        .map(|import| import.version)
}

fn self_contained(body: Body) -> Result<Body> {
    match body.captures.first() {
        Some(&name) => bail!(
            "nothing produces the tensor `{}`",
            body.names[name],
            help("{EXPORT_AGAIN}")
        ),
        None => Ok(body),
    }
}

/// What surrounds a body.
#[derive(Clone, Copy)]
struct Setting<'a> {
    /// By domain, name and overload.
    functions: &'a FxHashMap<[CompactString; 3], usize>,
    opset: i64,
    depth: usize,
    /// The node that holds it.
    parent: &'a str,
}

impl Setting<'_> {
    fn graph(self, proto: GraphProto) -> Result<Body> {
        ensure!(
            self.depth <= MOST_NESTED_GRAPHS,
            "graphs nest more than {MOST_NESTED_GRAPHS} deep",
            help("{EXPORT_AGAIN}")
        );
        let mut reader = Reader::default();
        let sparse = proto.sparse_initializer.into_iter().map(decode::sparse_tensor);
        for stored in proto.initializer.iter().map(decode::tensor).chain(sparse) {
            let (name, tensor) = stored?;
            let name = reader.name(&name);
            reader.body.initializers.push((name, tensor));
        }
        // Older files list their initializers among the inputs too.
        let inputs: Vec<_> = proto
            .input
            .iter()
            .filter(|input| !reader.ids.contains_key(&input.name[..]))
            .collect();
        reader.body.inputs = inputs.iter().map(|input| reader.name(&input.name)).collect();
        reader.body.outputs = proto.output.iter().map(|output| reader.name(&output.name)).collect();
        reader.finish(
            self,
            &proto.node,
            proto.value_info.iter().chain(&proto.output).chain(&proto.input),
        )
    }

    fn function(self, proto: FunctionProto) -> Result<Function> {
        let mut reader = Reader::default();
        reader.body.inputs = proto.input.iter().map(|input| reader.name(input)).collect();
        reader.body.outputs = proto.output.iter().map(|output| reader.name(output)).collect();
        let setting = Self {
            opset: standard_opset(&proto.opset_import).unwrap_or(self.opset),
            ..self
        };
        let body = self_contained(reader.finish(setting, &proto.node, proto.value_info.iter())?)?;
        Ok(Function {
            body,
            defaults: attributes(proto.attribute_proto)?,
        })
    }
}

fn attributes(protos: impl IntoIterator<Item = AttributeProto>) -> Result<Attributes> {
    let entry = |proto: AttributeProto| {
        let name = CompactString::new(&proto.name);
        decode::attribute(proto).map(|value| Some((name, value?))).transpose()
    };
    Ok(Attributes(protos.into_iter().filter_map(entry).collect::<Result<_>>()?))
}

/// The dynamo exporter lists a node's modules from the outside in, and then the node: `['', 'fc', 'linear']`.
fn module(metadata: &[Metadata]) -> Option<ArcStr> {
    let scopes = metadata
        .iter()
        .find(|entry| entry.key == "pkg.torch.onnx.name_scopes")?;
    Some(str::from_utf8(&scopes.value).ok()?.rsplit('\'').nth(3)?.into())
}

#[derive(Default)]
struct Reader {
    body: Body,
    ids: FxHashMap<CompactString, NameId>,
}

impl Reader {
    fn name(&mut self, name: &str) -> NameId {
        *self
            .ids
            .entry(name.into())
            .or_insert_with(|| self.body.names.push(name.into()))
    }

    fn ports(&mut self, names: &[String]) -> Ports {
        names
            .iter()
            .map(|name| (!name.is_empty()).then(|| self.name(name)))
            .collect()
    }

    fn finish<'a>(
        mut self,
        setting: Setting<'_>,
        nodes: &[Bytes],
        types: impl Iterator<Item = &'a ValueInfoProto>,
    ) -> Result<Body> {
        let mut constants = 0;
        for (index, bytes) in nodes.iter().enumerate() {
            let mut proto: NodeProto = decode::message(bytes)?;
            // onnxruntime turns constants into initializers before it numbers the nodes.
            let is_constant = proto.op_type == "Constant";
            if proto.name.is_empty() {
                let (number, slash) = (
                    if is_constant { index } else { index - constants },
                    setting.depth.min(1),
                );
                proto.name = format!("{}{}{}_{number}", setting.parent, &"/"[..slash], proto.op_type);
            }
            constants += usize::from(is_constant);
            let name = CompactString::new(&proto.name);
            let node = self.node(setting, proto).at(|| format!("node `{name}`"))?;
            self.body.nodes.push(node);
        }
        for info in types {
            if let Some(&name) = self.ids.get(info.name.as_str()) {
                self.body
                    .declared
                    .insert(name, decode::declared(&info.name, info.r#type.as_ref()));
            }
        }
        let mut body = self.body;
        put_in_order(&mut body)?;
        body.uses = stored::uses(&body);
        Ok(body)
    }

    fn node(&mut self, setting: Setting<'_>, proto: NodeProto) -> Result<OnnxNode> {
        let (mut plain, mut references, mut subgraphs) = (Vec::new(), Vec::new(), Vec::new());
        for attribute in proto.attribute {
            if !attribute.ref_attr_name.is_empty() {
                references.push((attribute.name.into(), attribute.ref_attr_name));
            } else if let Some(graph) = &attribute.g {
                let inner = Setting {
                    depth: setting.depth + 1,
                    parent: &proto.name,
                    ..setting
                };
                let body = inner.graph(decode::message(graph)?)?;
                let captured = body.captures.iter().map(|&name| self.name(&body.names[name])).collect();
                subgraphs.push(Subgraph {
                    attribute: attribute.name,
                    body,
                    captured,
                });
            } else {
                plain.push(attribute);
            }
        }
        let key = format_compact!("{}{}", ops::prefix(&proto.domain), proto.op_type);
        let called = || {
            setting
                .functions
                .get(&[&proto.domain, &proto.op_type, &proto.overload].map(CompactString::new))
        };
        let kind = ops::rule(&key)
            .map(Kind::Known)
            .or_else(|| Some(Kind::Call(*called()?)))
            .unwrap_or(Kind::Unknown);
        Ok(OnnxNode {
            module: module(&proto.metadata_props),
            inputs: self.ports(&proto.input),
            outputs: self.ports(&proto.output),
            attributes: Arc::new(attributes(plain)?),
            name: proto.name.into(),
            op: proto.op_type.into(),
            opset: setting.opset,
            key,
            kind,
            references,
            subgraphs,
        })
    }
}

/// Finds the captures, and sorts the nodes. Files should be sorted already, but graph editors leave some that are not.
fn put_in_order(body: &mut Body) -> Result<()> {
    let mut producers = Arena::<NameId, Option<usize>>::filled(body.names.len(), None);
    let mut is_defined = Arena::<NameId, bool>::filled(body.names.len(), false);
    let given = body
        .inputs
        .iter()
        .chain(body.initializers.iter().map(|(name, _)| name))
        .map(|&name| (name, None));
    let nodes = body.nodes.iter().enumerate();
    let produced = nodes.flat_map(|(index, node)| node.outputs.iter().flatten().map(move |&name| (name, Some(index))));
    for (name, producer) in given.chain(produced) {
        ensure!(
            !is_defined[name],
            "two tensors are named `{}`",
            body.names[name],
            help("{EXPORT_AGAIN}")
        );
        (is_defined[name], producers[name]) = (true, producer);
    }
    body.captures = body.names.ids().filter(|&name| !is_defined[name]).collect();

    let mut places = vec![None; body.nodes.len()];
    let (mut is_entered, mut placed) = (vec![false; body.nodes.len()], 0usize);
    let mut stack: Vec<usize> = (0..body.nodes.len()).rev().collect();
    while let Some(&index) = stack.last() {
        if std::mem::replace(&mut is_entered[index], true) {
            stack.pop();
            places[index].get_or_insert(placed);
            placed += 1;
            continue;
        }
        for producer in body.nodes[index].reads().filter_map(|name| producers[name]) {
            if places[producer].is_none() {
                ensure!(
                    !is_entered[producer],
                    "{} depends on its own result",
                    body.nodes[producer].place(),
                    help("{EXPORT_AGAIN}")
                );
                stack.push(producer);
            }
        }
    }
    if !places.is_sorted() {
        let mut nodes: Vec<_> = places.into_iter().zip(body.nodes.drain(..)).collect();
        nodes.sort_by_key(|&(place, _)| place);
        body.nodes = nodes.into_iter().map(|(_, node)| node).collect();
    }
    Ok(())
}
