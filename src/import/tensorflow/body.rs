//! The nodes of a graph or a function, with their edges resolved and ordered.

use std::ops::Deref;
use std::sync::Arc;

use arcstr::ArcStr;
use bytes::Bytes;
use compact_str::CompactString;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::attributes::KindReader;
use super::ops::output_position;
use crate::error::{Error, Located, Result, ensure, error};
use crate::graph::{Attributes, DType, MOST_NODES, SharedDetails, rules::MOST_OUTPUTS};
use crate::names;
use crate::protobuf::NodeView;

pub const ARGUMENT: &str = "_Arg";
const CONTROL: u32 = u32::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Edge {
    pub node: u32,
    port: u32,
}

impl Edge {
    pub fn data(node: usize, port: usize) -> Self {
        Self {
            node: node as u32,
            port: port as u32,
        }
    }

    /// `None` for a control edge.
    pub fn port(self) -> Option<usize> {
        (self.port != CONTROL).then_some(self.port as usize)
    }

    pub fn starting_at(self, node: usize) -> Self {
        Self {
            node: node as u32,
            ..self
        }
    }
}

#[derive(Debug, Clone)]
pub struct TfNode {
    pub name: CompactString,
    pub kind: Arc<NodeKind>,
    pub inputs: SmallVec<[Edge; 2]>,
    /// One more than the highest port that is read.
    pub ports_used: u32,
}

/// What most nodes have in common with many others.
#[derive(Debug, Clone, Default)]
pub struct NodeKind {
    pub op: ArcStr,
    pub attributes: Arc<Attributes>,
    /// Those attributes and the device, as the nodes of a graph share them.
    pub details: SharedDetails,
}

impl NodeKind {
    pub fn new(op: &str, device: Option<ArcStr>, attributes: Attributes) -> Self {
        let attributes = Arc::new(attributes);
        let mut details = SharedDetails::default();
        details.placement = device;
        details.attributes = Some(attributes.clone());
        Self {
            op: op.into(),
            attributes,
            details,
        }
    }
}

impl Deref for TfNode {
    type Target = NodeKind;
    fn deref(&self) -> &NodeKind {
        &self.kind
    }
}

impl TfNode {
    pub fn new(name: impl Into<CompactString>, op: &str, device: Option<ArcStr>, attributes: Attributes) -> Self {
        Self {
            name: name.into(),
            kind: Arc::new(NodeKind::new(op, device, attributes)),
            inputs: SmallVec::new(),
            ports_used: 0,
        }
    }

    pub fn set_op(&mut self, op: &str) {
        Arc::make_mut(&mut self.kind).op = op.into();
    }

    pub fn is_input(&self) -> bool {
        self.op == "Placeholder" || self.op == "PlaceholderV2"
    }

    /// It was moved into the body of a loop.
    pub fn is_removed(&self) -> bool {
        self.op.is_empty()
    }

    /// The type of its result, as far as its attributes say.
    pub fn dtype(&self) -> Option<DType> {
        ["dtype", "out_type", "DstT", "Tout", "T"]
            .iter()
            .find_map(|key| self.attributes.dtype(key))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Visit {
    New,
    Open,
    Done,
}

#[derive(Debug, Clone, Default)]
pub struct Body {
    pub nodes: Vec<TfNode>,
}

/// The position of each node, by its name.
pub type Index<'a> = FxHashMap<&'a str, u32>;

impl Body {
    /// `result_names` has the names of each library function's results.
    pub fn decode<'a>(
        arguments: &[&'a str],
        encoded: &'a [Bytes],
        reader: &mut KindReader,
        result_names: &FxHashMap<&str, Vec<&str>>,
    ) -> Result<(Self, Index<'a>)> {
        ensure!(
            encoded.len() <= MOST_NODES,
            "the graph has {} nodes; the limit is {MOST_NODES}",
            encoded.len(),
            help("export a part of it")
        );
        let count = arguments.len() + encoded.len();
        let (mut body, mut index) = (
            Self {
                nodes: Vec::with_capacity(count),
            },
            Index::with_capacity_and_hasher(count, Default::default()),
        );
        index.extend(arguments.iter().copied().zip(0..));
        let argument = |&name: &&str| TfNode::new(name, ARGUMENT, None, Attributes::default());
        body.nodes.extend(arguments.iter().map(argument));
        let (mut view, mut postponed) = (NodeView::default(), Vec::new());
        for (position, bytes) in encoded.iter().enumerate() {
            view.read(bytes).at(|| format!("node {position}"))?;
            let (NodeView { name, op, .. }, own) = (&view, body.nodes.len());
            ensure!(
                !name.is_empty() && !op.is_empty(),
                "node {position} has no name or no op",
                help("the file is damaged: export it again")
            );
            // A function's node may share the name of an argument; edges spell the two differently.
            let earlier = index
                .insert(name, own as u32)
                .filter(|&at| at as usize >= arguments.len());
            ensure!(
                earlier.is_none(),
                "two nodes are named `{name}`",
                help("give each node a name of its own")
            );
            body.nodes.push(TfNode {
                name: (*name).into(),
                kind: reader.read(&view).at(|| format!("node `{name}`"))?,
                inputs: SmallVec::new(),
                ports_used: 0,
            });
            for (slot, &input) in view.inputs.iter().enumerate() {
                // Most inputs are the bare name of a recent node, which is still in the processor's cache.
                let known = index
                    .get(input)
                    .filter(|_| arguments.is_empty())
                    .map(|&node| Edge { node, port: 0 });
                match known {
                    Some(edge) => body.note_use(edge),
                    None => postponed.push((own, slot, input)),
                }
                body.nodes[own].inputs.push(known.unwrap_or(Edge::data(own, 0)));
            }
        }
        for (reader, slot, input) in postponed {
            let edge = body
                .edge(input, &index, result_names)
                .at(|| format!("node `{}`", body.nodes[reader].name))?;
            body.nodes[reader].inputs[slot] = edge;
            body.note_use(edge);
        }
        Ok((body, index))
    }

    pub fn note_use(&mut self, edge: Edge) {
        let used = &mut self.nodes[edge.node as usize].ports_used;
        *used = edge.port().map_or(0, |port| port as u32 + 1).max(*used);
    }

    /// Resolves `node`, `node:1`, `^node`, or a function's `node:output_name:0`.
    pub fn edge(&self, text: &str, index: &Index<'_>, result_names: &FxHashMap<&str, Vec<&str>>) -> Result<Edge> {
        let (is_control, reference) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let (name, output) = reference.split_once(':').unwrap_or((reference, ""));
        let arguments = self
            .nodes
            .iter()
            .take_while(|node| node.op == ARGUMENT && output.is_empty() && !is_control);
        let argument = arguments
            .enumerate()
            .find(|(_, node)| node.name == name)
            .map(|(position, _)| position as u32);
        let node = argument.or_else(|| index.get(name).copied()).ok_or_else(|| {
            self.unknown("input", name)
                .or_help("the graph is incomplete: export it again with all its nodes")
        })?;
        if is_control || output.is_empty() {
            return Ok(Edge {
                node,
                port: if is_control { CONTROL } else { 0 },
            });
        }
        let (output_name, offset) = output.split_once(':').unwrap_or(("", output));
        let op = self.nodes[node as usize].op.as_str();
        let first = match result_names.get(op) {
            Some(names) => names.iter().position(|&known| known == output_name).unwrap_or(0),
            None => output_position(op, output_name),
        };
        let offset = offset
            .parse::<u32>()
            .ok()
            .filter(|&offset| u64::from(offset) < MOST_OUTPUTS);
        Ok(Edge {
            node,
            port: first as u32 + offset.ok_or_else(|| error!("`{text}` does not name an output"))?,
        })
    }

    fn unknown(&self, what: &str, name: &str) -> Error {
        names::unknown(
            what,
            name,
            self.nodes
                .iter()
                .filter(|node| !node.is_removed())
                .map(|node| node.name.as_str()),
        )
    }

    /// Finds `node` or `node:port`.
    pub fn find(&self, name: &str) -> Result<(usize, Option<usize>)> {
        let (node_name, port) = name
            .rsplit_once(':')
            .and_then(|(node, port)| Some((node, Some(port.parse().ok()?))))
            .unwrap_or((name, None));
        let position = self
            .nodes
            .iter()
            .position(|node| node.name == node_name)
            .ok_or_else(|| self.unknown("node", node_name))?;
        ensure!(
            !self.nodes[position].is_removed(),
            "`{name}` is inside a loop",
            help("fetch one of the loop's results")
        );
        Ok((position, port))
    }

    /// The edges that must be followed before a node. A loop's back edge is not among them.
    pub fn forward_inputs(&self, node: usize) -> impl Iterator<Item = Edge> + '_ {
        let is_merge = self.nodes[node].op.ends_with("Merge");
        self.nodes[node]
            .inputs
            .iter()
            .copied()
            .filter(move |edge| !is_merge || !self.nodes[edge.node as usize].op.ends_with("NextIteration"))
    }

    /// Marks what `roots` need and `visits` has not seen, in one sweep from the end: jumping about is slow.
    fn needed(&self, roots: &[usize], is_cut: impl Fn(&TfNode) -> bool, visits: &[Visit]) -> Vec<bool> {
        let (mut is_needed, mut pending) = (vec![false; self.nodes.len()], Vec::new());
        roots
            .iter()
            .for_each(|&root| is_needed[root] = visits[root] == Visit::New);
        for reached in (0..self.nodes.len()).rev() {
            pending.extend(is_needed[reached].then_some(reached));
            while let Some(node) = pending.pop().map(|node| &self.nodes[node]) {
                for input in node
                    .inputs
                    .iter()
                    .filter(|_| !is_cut(node))
                    .map(|edge| edge.node as usize)
                {
                    if visits[input] == Visit::New && !std::mem::replace(&mut is_needed[input], true) && input > reached
                    {
                        pending.push(input);
                    }
                }
            }
        }
        is_needed
    }

    /// What `roots` need and `visits` has not seen, inputs first, and otherwise in the file's order.
    pub fn order(&self, roots: &[usize], is_cut: impl Fn(&TfNode) -> bool, visits: &mut [Visit]) -> Result<Vec<usize>> {
        let is_needed = self.needed(roots, &is_cut, visits);
        let mut needed = Vec::with_capacity(is_needed.iter().filter(|&&is| is).count());
        let mut stack = Vec::new();
        for root in (0..self.nodes.len()).filter(|&node| is_needed[node]) {
            stack.push(root);
            while let Some(&node) = stack.last() {
                if visits[node] != Visit::New {
                    stack.pop();
                    if std::mem::replace(&mut visits[node], Visit::Done) == Visit::Open {
                        needed.push(node);
                    }
                    continue;
                }
                visits[node] = Visit::Open;
                for input in self
                    .forward_inputs(node)
                    .filter(|_| !is_cut(&self.nodes[node]))
                    .map(|edge| edge.node as usize)
                {
                    let (name, other) = (&self.nodes[node].name, &self.nodes[input].name);
                    ensure!(
                        visits[input] != Visit::Open,
                        "`{name}` and `{other}` are on a cycle that is not a loop",
                        help("remove one of its edges; a loop must close through NextIteration and Merge")
                    );
                    stack.extend((visits[input] == Visit::New).then_some(input));
                }
            }
        }
        Ok(needed)
    }
}
