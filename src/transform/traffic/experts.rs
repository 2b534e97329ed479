//! The exchange of tokens with the ranks that hold their experts.

use super::is_collective;
use crate::cluster::Span;
use crate::graph::{CollectiveKind, Graph, Group, Labels, Node, Op};

/// DeepEP sends one fp32 scale with every 128 features in fp8.
const NARROW_BYTES: f64 = 1.0 + 4.0 / 128.0;

#[derive(Debug, Clone, Copy)]
pub struct Exchange {
    pub labels: Labels,
    pub span: Span,
    /// A token goes once to each node that has one of its experts, or within one node once to each such rank.
    pub by_node: bool,
    /// What goes out to the experts is in fp8. What comes back is summed, and stays wide.
    pub is_narrow: bool,
    /// Each exchange runs beside the kernels of another micro-batch.
    pub is_hidden: bool,
}

impl Exchange {
    pub fn apply(&self, graph: &mut Graph) {
        let copies = match (self.by_node, self.span.nodes) {
            (false, _) => self.labels.experts_per_token as f64,
            (true, 1) => places_visited(&self.labels, self.span.ranks),
            (true, nodes) => places_visited(&self.labels, nodes),
        };
        let routes = graph.nodes.iter().filter(|node| node.op == Op::Route);
        let is_dealt = graph.marking(routes.flat_map(|node| node.outputs.iter().copied()));
        graph.rewrite(|graph, _, mut node| {
            if !is_collective(&node, CollectiveKind::AllToAll, Group::Expert) {
                graph.nodes.push(node);
                return;
            }
            let mut share = copies / self.labels.experts_per_token as f64;
            if self.is_narrow && is_dealt[node.inputs[0]] {
                share *= NARROW_BYTES / graph[node.inputs[0]].dtype.width();
            }
            if self.is_hidden {
                // This pass's tokens have travelled beside another pass's kernels, and now that one's do.
                graph.nodes.push(Node {
                    folded: true,
                    ..node.derive("/arrived", "View", Op::View, &node.inputs, &node.outputs)
                });
                node.inputs.clear();
                node.outputs[0] = graph.add_value_like(node.outputs[0]);
            }
            graph.push_with_traffic(node, |_| share);
        });
    }
}

/// The chance that `draws` different items out of `all` miss `some` of them.
fn chance_to_miss(some: f64, all: f64, draws: u64) -> f64 {
    let misses = |drawn: u64| (1.0 - some / (all - drawn as f64).max(1.0)).max(0.0);
    (0..draws).map(misses).product()
}

/// To how many of `places` a token goes on average, where each has an equal run of the experts. The token picks its
/// groups evenly at random, and then its experts within those.
fn places_visited(labels: &Labels, places: u64) -> f64 {
    let (groups, chosen) = labels
        .group_limit
        .map_or((1, 1), |limit| (limit.groups, limit.per_token));
    let group_size = labels.experts as f64 / groups as f64;
    let misses = |experts: f64| chance_to_miss(experts, chosen as f64 * group_size, labels.experts_per_token);
    // A place has one or more groups, or a part of one.
    let own_groups = (groups / places).max(1);
    let own_experts = labels.experts as f64 / places as f64 / own_groups as f64;
    // The chance of each count of its groups among the chosen, draw by draw.
    let mut chances = vec![1.0];
    for drawn in 0..chosen {
        let mut next = vec![0.0; (chances.len() + 1).min(own_groups as usize + 1)];
        for (hits, chance) in chances.into_iter().enumerate() {
            let hit = (own_groups - hits as u64) as f64 / (groups - drawn) as f64;
            next[hits] += chance * (1.0 - hit);
            next.get_mut(hits + 1)
                .into_iter()
                .for_each(|more| *more += chance * hit);
        }
        chances = next;
    }
    let visited = |(hits, chance): (usize, &f64)| chance * (1.0 - misses(hits as f64 * own_experts));
    places as f64 * chances.iter().enumerate().map(visited).sum::<f64>()
}

/// The tokens of the busiest of `ranks`, over the mean. Their shares are independent, and have a standard deviation of
/// `spread` times their mean.
pub fn busiest_share(ranks: u64, spread: f64) -> f64 {
    // The expected largest of so many normal draws: Blom's quantile, through Tukey's approximation.
    let quantile = (ranks as f64 - 0.375) / (ranks as f64 + 0.25);
    let deviations = 4.91 * (quantile.powf(0.14) - (1.0 - quantile).powf(0.14));
    1.0 + deviations * spread
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::GroupLimit;

    #[test]
    fn a_token_visits_the_places_that_counting_gives() {
        let mut labels = Labels {
            experts: 8,
            experts_per_token: 2,
            ..Labels::default()
        };
        let near = |found: f64, expected: f64| assert!((found - expected).abs() < 1e-9, "{found} for {expected}");
        near(places_visited(&labels, 8), 2.0);
        near(places_visited(&labels, 1), 1.0);
        // The second expert is on the other of two nodes in 4 cases of 7.
        near(places_visited(&labels, 2), 1.0 + 4.0 / 7.0);
        // Two of four pairs: they are on different nodes in 2 cases of 3, and the experts in different pairs in 2 of 3.
        labels.group_limit = Some(GroupLimit {
            groups: 4,
            per_token: 2,
        });
        near(places_visited(&labels, 2), 1.0 + 4.0 / 9.0);
        near(places_visited(&labels, 4), 1.0 + 2.0 / 3.0);
        near(places_visited(&labels, 8), 2.0);
    }

    #[test]
    fn the_busiest_rank_follows_the_tables_of_normal_order_statistics() {
        assert_eq!(busiest_share(1, 0.5), 1.0);
        // The largest of 8 normal draws is 1.424 on average, and of 32 it is 2.070.
        assert!((busiest_share(8, 1.0) - 2.424).abs() < 0.02);
        assert!((busiest_share(32, 0.5) - 2.035).abs() < 0.01);
    }
}
