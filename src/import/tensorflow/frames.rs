//! TensorFlow 1 loops: each frame of Enter, Merge, Switch, NextIteration and Exit nodes becomes one loop node.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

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
}

fn is(node: &TfNode, op: &str) -> bool {
    node.op.strip_prefix("Ref").unwrap_or(&node.op) == op
}

pub fn functionalize(original: &Body) -> Result<(Cow<'_, Body>, Vec<FrameLoop>)> {
    let mut frames = BTreeMap::<&str, Vec<usize>>::new();
    for (index, node) in original.nodes.iter().enumerate().filter(|(_, node)| is(node, "Enter")) {
        frames.entry(node.attributes.text("frame_name").unwrap_or_default()).or_default().push(index);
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
            node.inputs.iter().for_each(|edge| readers[edge.node as usize].push(index));
        }
        let innermost = frames.iter().find_map(|(&name, enters)| Some((name, members(&body, enters, &readers)?)));
        let (name, members) =
            innermost.ok_or_else(|| error!("its loops are tangled with each other", help("export the graph again")))?;
        let enters = frames.remove(name).unwrap_or_default();
        let name = name.trim_end_matches("/while_context").trim_end_matches('/');
        let frame = Frame { name, enters, members, readers: &readers };
        loops.push(frame.extract(body.to_mut(), loops.len()).at(|| format!("loop `{name}`"))?);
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
        if !is(&body.nodes[index], "Exit") && found.insert(index) {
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
    fn extract(mut self, body: &mut Body, loop_index: usize) -> Result<FrameLoop> {
        let broken = || {
            error!(
                "its Enter, Merge, Switch and NextIteration nodes do not form a loop",
                help("export the graph again")
            )
        };
        let readers = self.readers;
        let back_edge = |merge: usize| {
            body.nodes[merge].inputs.iter().copied().find(|edge| is(&body.nodes[edge.node as usize], "NextIteration"))
        };
        let merge_of = |enter: usize| readers[enter].iter().copied().find(|&reader| back_edge(reader).is_some());
        self.enters.sort_by_key(|&enter| merge_of(enter).is_none());
        let merges: Vec<usize> = self.enters.iter().map_while(|&enter| merge_of(enter)).collect();
        let condition = *self.members.iter().find(|&&member| body.nodes[member].op == "LoopCond").ok_or_else(broken)?;

        let inside: Vec<usize> = self.enters.iter().chain(&self.members).copied().collect();
        let position: BTreeMap<usize, usize> = inside.iter().enumerate().map(|(new, &old)| (old, new)).collect();
        let inward =
            |edge: Edge| position.get(&(edge.node as usize)).map(|&new| edge.starting_at(new)).ok_or_else(broken);
        let results = merges.iter().filter_map(|&merge| back_edge(merge)).map(inward).collect::<Result<Vec<_>>>()?;
        let mut nodes = Vec::new();
        for (new, &old) in inside.iter().enumerate() {
            let mut node = body.nodes[old].clone();
            if new < self.enters.len() {
                node = TfNode { op: ARGUMENT.into(), inputs: Default::default(), ..node };
            } else {
                // A control edge from outside holds for the loop as a whole.
                let edges = body.forward_inputs(old).filter(|edge| edge.port().is_some() || inward(*edge).is_ok());
                node.inputs = edges.map(inward).collect::<Result<_>>()?;
            }
            nodes.push(node);
        }

        let loop_node = body.nodes.len();
        for (variable, &merge) in merges.iter().enumerate() {
            let switches = readers[merge].iter().filter(|&&reader| is(&body.nodes[reader], "Switch"));
            let exits: Vec<usize> = switches
                .flat_map(|&switch| &readers[switch])
                .copied()
                .filter(|&reader| is(&body.nodes[reader], "Exit"))
                .collect();
            exits
                .into_iter()
                .for_each(|exit| body.nodes[exit].inputs = [Edge::data(loop_node, variable)].into_iter().collect());
        }
        let entering = self.enters.iter().map(|&enter| body.nodes[enter].inputs.first().copied().ok_or_else(broken));
        let inputs = entering.collect::<Result<_>>()?;
        let (device, attributes) = (
            body.nodes[condition].device.clone(),
            Attributes(vec![("loop".into(), Attribute::Int(loop_index as i64))]),
        );
        body.nodes.push(TfNode {
            name: self.name.into(),
            op: LOOP.into(),
            inputs,
            device,
            attributes: Arc::new(attributes),
            ports_used: 0,
        });
        for &old in &inside {
            body.nodes[old] = TfNode { name: body.nodes[old].name.clone(), ..TfNode::default() };
        }
        let function = Function { body: Body { nodes }, arguments: self.enters.len(), results };
        Ok(FrameLoop { function, condition: inward(Edge::data(condition, 0))?, carried: merges.len() })
    }
}
