//! TensorFlow 1 loops: each frame of Enter, Merge, Switch, NextIteration and Exit nodes becomes one loop node.

use std::borrow::Cow;
use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::body::{ARGUMENT, Body, Edge, TfNode};
use super::program::Function;
use crate::error::{Located, Result, ensure, error};
use crate::graph::{Attribute, Attributes};

/// The op of a node that stands for a frame. Its attribute `loop` indexes the loops.
pub const LOOP: &str = "_Loop";
const MOST_FRAMES: usize = 1000;

#[derive(Debug, Clone)]
pub struct FrameLoop {
    /// Takes the variables and then the invariants, and returns the variables' next values.
    pub function: Function,
    pub condition: Edge,
    pub carried: usize,
    /// The last of the variables are stacks that the loop fills.
    stacks: usize,
}

fn is(node: &TfNode, op: &str) -> bool {
    node.op.strip_prefix("Ref").unwrap_or(&node.op) == op
}

/// An `Exit` whose own loop is already extracted is a plain node of the frame around it.
fn leaves_frame(body: &Body, node: usize) -> bool {
    is(&body.nodes[node], "Exit")
        && source(body, node)
            .and_then(|at| body.nodes.get(at))
            .is_some_and(|from| from.op != LOOP)
}

fn source(body: &Body, node: usize) -> Option<usize> {
    body.nodes[node].inputs.first().map(|edge| edge.node as usize)
}

/// The first node from `node` upwards, along input 0, that is not of this op.
fn skipping(body: &Body, op: &str, node: usize) -> Option<usize> {
    let upwards = std::iter::successors(Some(node), |&node| source(body, node));
    upwards.take(body.nodes.len()).find(|&node| !is(&body.nodes[node], op))
}

pub fn functionalize(original: &Body) -> Result<(Cow<'_, Body>, Vec<FrameLoop>)> {
    let mut frames = BTreeMap::<&str, Vec<usize>>::new();
    for (index, node) in original.nodes.iter().enumerate().filter(|(_, node)| is(node, "Enter")) {
        frames
            .entry(node.attributes.text("frame_name").unwrap_or_default())
            .or_default()
            .push(index);
    }
    ensure!(
        frames.len() <= MOST_FRAMES,
        "the graph has more than {MOST_FRAMES} TensorFlow 1 loops",
        help("export a part of it")
    );
    let (mut body, mut loops) = (Cow::Borrowed(original), Vec::new());
    while !frames.is_empty() {
        let mut readers = vec![Vec::new(); body.nodes.len()];
        for (index, node) in body.nodes.iter().enumerate() {
            node.inputs
                .iter()
                .for_each(|edge| readers[edge.node as usize].push(index));
        }
        let innermost = frames
            .iter()
            .find_map(|(&name, enters)| Some((name, members(&body, enters, &readers)?)));
        let (name, members) =
            innermost.ok_or_else(|| error!("its loops are tangled with each other", help("export the graph again")))?;
        let enters = frames.remove(name).unwrap_or_default();
        let name = name.trim_end_matches("/while_context").trim_end_matches('/');
        let frame = Frame {
            name,
            enters,
            members,
            readers: &readers,
        };
        loops.push(frame.extract(body.to_mut(), &loops).at(|| format!("loop `{name}`"))?);
    }
    Ok((body, loops))
}

/// The nodes between a frame's entries and its exits; `None` while another frame lies within.
fn members(body: &Body, enters: &[usize], readers: &[Vec<usize>]) -> Option<Vec<usize>> {
    let mut found = std::collections::BTreeSet::new();
    let mut pending: Vec<usize> = enters.iter().flat_map(|&enter| &readers[enter]).copied().collect();
    while let Some(index) = pending.pop() {
        if is(&body.nodes[index], "Enter") {
            return None;
        }
        if !leaves_frame(body, index) && found.insert(index) {
            pending.extend(&readers[index]);
        }
    }
    Some(found.into_iter().collect())
}

struct Frame<'a> {
    name: &'a str,
    enters: Vec<usize>,
    members: Vec<usize>,
    readers: &'a [Vec<usize>],
}

impl Frame<'_> {
    /// The stacks that the frame pushes onto, itself or in an inner loop: the `Enter` of each, and its longer list.
    fn filled_stacks(&self, body: &Body, loops: &[FrameLoop]) -> BTreeMap<usize, Edge> {
        let mut stacks = BTreeMap::new();
        for &member in &self.members {
            let node = &body.nodes[member];
            let inner = node
                .attributes
                .int("loop")
                .filter(|_| node.op == LOOP)
                .and_then(|at| loops.get(at as usize));
            let pushes = usize::from(node.op == "StackPushV2" && node.ports_used == 0);
            for port in inner.map_or(0..pushes, |inner| inner.carried - inner.stacks..inner.carried) {
                let enter = node
                    .inputs
                    .get(port)
                    .and_then(|handle| skipping(body, "Switch", handle.node as usize));
                let enter = enter.filter(|enter| self.enters.contains(enter));
                stacks.extend(enter.map(|enter| (enter, Edge::data(member, port))));
            }
        }
        stacks
    }

    fn extract(mut self, body: &mut Body, loops: &[FrameLoop]) -> Result<FrameLoop> {
        let broken = || {
            error!(
                "its Enter, Merge, Switch and NextIteration nodes do not form a loop",
                help("export the graph again")
            )
        };
        let readers = self.readers;
        let back_edge = |merge: usize| {
            body.nodes[merge]
                .inputs
                .iter()
                .copied()
                .find(|edge| is(&body.nodes[edge.node as usize], "NextIteration"))
        };
        let merge_of = |enter: usize| {
            readers[enter]
                .iter()
                .copied()
                .find(|&reader| back_edge(reader).is_some())
        };
        let mut stacks = self.filled_stacks(body, loops);
        stacks.retain(|&enter, _| merge_of(enter).is_none());
        self.enters
            .sort_by_key(|&enter| (merge_of(enter).is_none(), !stacks.contains_key(&enter), enter));
        let merges: Vec<usize> = self.enters.iter().map_while(|&enter| merge_of(enter)).collect();
        let condition = *self
            .members
            .iter()
            .find(|&&member| body.nodes[member].op == "LoopCond")
            .ok_or_else(broken)?;

        let inside: Vec<usize> = self.enters.iter().chain(&self.members).copied().collect();
        let position: BTreeMap<usize, usize> = inside.iter().enumerate().map(|(new, &old)| (old, new)).collect();
        let inward = |edge: Edge| {
            position
                .get(&(edge.node as usize))
                .map(|&new| edge.starting_at(new))
                .ok_or_else(broken)
        };
        let mut results = merges
            .iter()
            .filter_map(|&merge| back_edge(merge))
            .map(inward)
            .collect::<Result<Vec<_>>>()?;
        let mut nodes = Vec::new();
        for (new, &old) in inside.iter().enumerate() {
            let mut node = body.nodes[old].clone();
            if new < self.enters.len() {
                node.set_op(ARGUMENT);
                node.inputs.clear();
            } else {
                // A control edge from outside holds for the loop as a whole.
                let edges = body
                    .forward_inputs(old)
                    .filter(|edge| edge.port().is_some() || inward(*edge).is_ok());
                node.inputs = edges.map(inward).collect::<Result<_>>()?;
            }
            nodes.push(node);
        }
        for (&enter, &longer) in &stacks {
            let (enter, longer) = (inward(Edge::data(enter, 0))?, inward(longer)?);
            let pusher = &mut nodes[longer.node as usize];
            if pusher.op != LOOP {
                pusher.set_op("TensorListPushBack");
            }
            // A push on an arm that is not taken leaves the stack as it was.
            let name = format!("{}/{}", pusher.name, results.len());
            let merge = TfNode::new(name, "Merge", pusher.details.placement.clone(), Attributes::default());
            results.push(Edge::data(nodes.len(), 0));
            nodes.push(TfNode {
                inputs: [longer, enter].into(),
                ..merge
            });
        }

        let loop_node = body.nodes.len();
        for &exit in self.members.iter().flat_map(|&member| &readers[member]) {
            // In a gradient's loop, an `Identity` may lie between a variable's `Switch` and its `Exit`.
            let last = source(body, exit).filter(|_| leaves_frame(body, exit));
            let merge = last.and_then(|last| source(body, skipping(body, "Identity", last)?));
            if let Some(variable) = merge.and_then(|merge| merges.iter().position(|&known| known == merge)) {
                body.nodes[exit].inputs = [Edge::data(loop_node, variable)].into_iter().collect();
            }
        }
        let entering = self
            .enters
            .iter()
            .map(|&enter| body.nodes[enter].inputs.first().copied().ok_or_else(broken));
        let inputs: SmallVec<[Edge; 2]> = entering.collect::<Result<_>>()?;
        // Whatever else reads a stack does so once it is filled.
        for variable in merges.len()..results.len() {
            let empty = inputs[variable];
            for &reader in &readers[empty.node as usize] {
                let edges = body.nodes[reader].inputs.iter_mut().filter(|edge| **edge == empty);
                edges.for_each(|edge| *edge = Edge::data(loop_node, variable));
            }
        }
        let (device, attributes) = (
            body.nodes[condition].details.placement.clone(),
            Attributes(vec![("loop".into(), Attribute::Int(loops.len() as i64))]),
        );
        body.nodes.push(TfNode {
            inputs,
            ..TfNode::new(self.name, LOOP, device, attributes)
        });
        for &old in &inside {
            body.nodes[old] = TfNode::new(body.nodes[old].name.clone(), "", None, Attributes::default());
        }
        let carried = results.len();
        let function = Function {
            body: Body { nodes },
            arguments: self.enters.len(),
            results,
        };
        Ok(FrameLoop {
            function,
            condition: inward(Edge::data(condition, 0))?,
            carried,
            stacks: stacks.len(),
        })
    }
}
