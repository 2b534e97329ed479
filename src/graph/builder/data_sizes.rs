//! Sizes that depend on data: those that an op bounds, and those that only the user can tell.

use super::{Builder, DataSizes, entry_for};
use crate::error::{Result, ensure};
use crate::graph::{Func, Movement, Op, Role, ValueId};

/// The most ops through which a number is followed back to where it was computed.
const MOST_HOPS: usize = 16;

/// A size that depends on data and has no bound.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OpenSize {
    /// The first node that needed it, by which `--expect` knows it.
    pub node: String,
    pub size: u64,
    /// The number that it equals, which other nodes may need too.
    origin: Option<ValueId>,
}

impl Builder {
    /// The size to give a result of `node` that depends on data and is at most `bound`.
    /// Mark that result with [`Lowered::dynamic`](crate::graph::Lowered::dynamic).
    pub fn data_size(&mut self, node: &str, bound: u64) -> Result<u64> {
        self.data_sized.push((node.to_owned(), bound));
        Ok(match &self.assumptions.data_sizes {
            DataSizes::Bound => bound,
            DataSizes::One => bound.min(1),
            DataSizes::Expected(sizes) => match entry_for(sizes, node) {
                Some(size) => {
                    ensure!(
                        size <= bound,
                        "--expect gives it {size} results, but it can have at most {bound}",
                        help("give a size of {bound} or less")
                    );
                    size
                }
                None => entry_for(sizes, "").map_or(bound, |size| size.min(bound)),
            },
        })
    }

    /// Like [`Self::data_size`], where nothing bounds the size: it is the expected one, or else `fallback`.
    /// Nodes that take it from the same `number` get the same size.
    pub fn open_size(&mut self, node: &str, number: Option<ValueId>, fallback: u64) -> Result<u64> {
        let origin = number.map(|number| self.origin_of(number));
        let earlier = self
            .open_sizes
            .iter()
            .find(|open| origin.is_some() && open.origin == origin);
        let open = earlier.cloned().unwrap_or_else(|| {
            let expected = &self.assumptions.open_sizes;
            let size = entry_for(expected, node)
                .or(entry_for(expected, ""))
                .unwrap_or(fallback);
            let open = OpenSize {
                node: node.to_owned(),
                size,
                origin,
            };
            self.open_sizes.push(open.clone());
            open
        });
        self.data_size(&open.node, open.size)
    }

    /// The longest axis of the model's inputs: a length that is at least of the right order.
    pub fn longest_input_axis(&self) -> u64 {
        let is_given = |role| matches!(role, Some(Role::Input | Role::Argument));
        let inputs = self
            .graph
            .nodes
            .iter()
            .filter(|node| is_given(node.role()))
            .flat_map(|node| &node.outputs);
        inputs
            .flat_map(|&input| self.graph[input].shape.iter().copied())
            .max()
            .unwrap_or(1)
    }

    /// Follows the one unknown number of a small tensor back through casts, reshapes and concatenations.
    fn origin_of(&self, mut value: ValueId) -> ValueId {
        for _ in 0..MOST_HOPS {
            let Some(node) = self.graph.nodes.iter().rfind(|node| node.outputs.contains(&value)) else {
                break;
            };
            let passes_on = matches!(
                node.op,
                Op::View | Op::Forward | Op::Map(Func::Cast) | Op::Copy(Movement::Concat)
            );
            let mut unknown = node
                .inputs
                .iter()
                .filter(|&&input| self.graph[input].numbers().is_none());
            match (unknown.next(), unknown.next()) {
                (Some(&input), None) if passes_on => value = input,
                _ => break,
            }
        }
        value
    }

    pub(super) fn adopt_open_sizes(&mut self, sizes: Vec<OpenSize>) {
        // A child's values are not this graph's.
        self.open_sizes
            .extend(sizes.into_iter().map(|open| OpenSize { origin: None, ..open }));
    }
}
