//! The kernels that a runtime has compiled so far, by node and input shapes.

use std::hash::{BuildHasher, Hash, Hasher};

use rustc_hash::{FxBuildHasher, FxHashSet};

use super::phases::HostWork;
use crate::graph::{Arena, Graph, Node, NodeId, Role};
use crate::runtime::Runtime;
use crate::units::Picos;

#[derive(Debug, Clone, Default)]
pub struct KernelCache {
    /// `None` in the steady state, where every kernel is there.
    compiled: Option<FxHashSet<u64>>,
    /// The model leaves some size of an input open, so that shapes are inferred as it runs.
    open_inputs: bool,
}

impl KernelCache {
    pub fn warm(open_inputs: bool) -> Self {
        Self {
            compiled: None,
            open_inputs,
        }
    }

    pub fn cold(open_inputs: bool) -> Self {
        Self {
            compiled: Some(FxHashSet::default()),
            open_inputs,
        }
    }

    /// Whether the node's kernel had to be compiled just now.
    fn compiles(&mut self, graph: &Graph, node: &Node) -> bool {
        let Some(compiled) = self.compiled.as_mut().filter(|_| !node.is_free()) else {
            return false;
        };
        let mut hasher = FxBuildHasher.build_hasher();
        node.name.hash(&mut hasher);
        node.inputs
            .iter()
            .for_each(|&input| graph[input].shape.hash(&mut hasher));
        compiled.insert(hasher.finish())
    }

    /// The time to compile whatever is missing, before the pass starts.
    pub fn compile_all(&mut self, graph: &Graph, runtime: &Runtime) -> Picos {
        let mut missing = 0;
        if self.compiled.is_some() {
            graph.visit(&mut |graph, node, _| missing += u64::from(self.compiles(graph, node)));
        }
        runtime.compile_time.0 * missing
    }

    /// A node is dynamic when it descends from an open input, or touches a tensor whose size depends on data.
    pub fn host_work(&mut self, graph: &Graph) -> Arena<NodeId, HostWork> {
        let mut is_open = graph.marking([]);
        let work_of = |node: &Node| {
            let reads_open = node.inputs.iter().any(|&input| is_open[input]);
            let is_data_sized = node.outputs.iter().any(|&output| graph[output].dynamic);
            let infers_shape = reads_open || is_data_sized || (self.open_inputs && node.role() == Some(Role::Input));
            node.outputs.iter().for_each(|&output| is_open[output] = infers_shape);
            let inherits = |&output: &crate::graph::ValueId| {
                node.inputs
                    .iter()
                    .any(|&input| graph[input].companion == graph[output].companion)
            };
            let publishes_shape = is_data_sized && !node.outputs.iter().all(inherits);
            HostWork {
                infers_shape,
                compiles: infers_shape && self.compiles(graph, node),
                publishes_shape,
            }
        };
        graph.nodes.iter().map(work_of).collect()
    }
}
