//! Follows writes to shared storage, which the file leaves implicit.
//!
//! After `y[0] = x`, later nodes read `y` under its old name. Nothing would then lead from `x` to the model's outputs,
//! and no gradient would reach it.

use rustc_hash::FxHashMap;

use crate::graph::{Node, ValueId};

#[derive(Debug, Default)]
pub struct Storage {
    /// The first value in the storage of each view.
    roots: FxHashMap<ValueId, ValueId>,
    /// The result of the last write to each root.
    writes: FxHashMap<ValueId, ValueId>,
}

impl Storage {
    fn root(&self, value: ValueId) -> ValueId {
        self.roots.get(&value).copied().unwrap_or(value)
    }

    pub fn record(&mut self, node: &Node) {
        for (port, &output) in node.outputs.iter().enumerate() {
            let Some(root) = node.shared_input(port).map(|input| self.root(input)) else {
                continue;
            };
            self.roots.insert(output, root);
            if node.in_place {
                self.writes.insert(root, output);
            }
        }
    }

    /// The last write to a value's storage, if it came after the value was made.
    pub fn write_since(&self, value: ValueId) -> Option<ValueId> {
        self.writes
            .get(&self.root(value))
            .copied()
            .filter(|&write| write > value)
    }
}
