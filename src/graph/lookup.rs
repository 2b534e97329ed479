//! Finding nodes and tensors by the names that users see.

use std::borrow::Cow;

use super::{Graph, Node, NodeId};
use crate::error::{Result, error};
use crate::names;

impl Graph {
    /// The file's name for an output, or else TensorFlow's spelling: `node` for port 0, then `node:1`.
    pub fn output_name<'a>(&'a self, node: &'a Node, port: usize) -> Cow<'a, str> {
        match &self[node.outputs[port]].name {
            name if !name.is_empty() => name.as_str().into(),
            _ if port == 0 => node.name.as_str().into(),
            _ => format!("{}:{port}", node.name).into(),
        }
    }

    fn locate(&self, name: &str) -> Option<(NodeId, Option<usize>)> {
        let by_tensor_name = self.nodes.entries().find_map(|(id, node)| {
            Some((
                id,
                Some(
                    node.outputs
                        .iter()
                        .position(|&output| self[output].name == name && !name.is_empty())?,
                ),
            ))
        });
        let node_named = |name: &str| self.nodes.entries().find(|(_, node)| node.name == name);
        let by_port = || {
            let (node_name, port) = name.rsplit_once(':')?;
            let ((id, node), port) = (node_named(node_name)?, port.parse::<usize>().ok()?);
            (port < node.outputs.len()).then_some((id, Some(port)))
        };
        by_tensor_name
            .or_else(|| Some((node_named(name)?.0, None)))
            .or_else(by_port)
    }

    /// The loop that holds this name, at any depth.
    fn loop_around(&self, name: &str) -> Option<&Node> {
        let holds = |body: &Self| body.locate(name).is_some() || body.loop_around(name).is_some();
        self.nodes
            .iter()
            .find(|node| node.repeat().is_some_and(|repeat| holds(&repeat.body)))
    }

    /// Finds a tensor, as its producer and port, or else a whole node.
    pub fn find(&self, name: &str) -> Result<(NodeId, Option<usize>)> {
        self.locate(name).ok_or_else(|| {
            if let Some(Node { name: outer, .. }) = self.loop_around(name) {
                return error!(
                    "`{name}` is inside the loop `{outer}`",
                    help("name one of the loop's results instead")
                );
            }
            let known = self.nodes.iter().flat_map(|node| {
                let tensors = node.outputs.iter().map(|&output| self[output].name.as_str());
                tensors.filter(|name| !name.is_empty()).chain([node.name.as_str()])
            });
            names::unknown("tensor or node", name, known).or_help("`dryfit inspect MODEL --tensors` lists the names")
        })
    }
}
