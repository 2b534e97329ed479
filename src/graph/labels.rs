//! The counts behind a transformer's labelled axes, which sharding must respect.

use statrs::function::beta::ln_beta;

use super::{Axis, Graph, NodeId, Op, Product, ValueId};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Labels {
    pub heads: u64,
    pub kv_heads: u64,
    /// 0 for a dense model.
    pub experts: u64,
    pub experts_per_token: u64,
    pub group_limit: Option<GroupLimit>,
}

/// The experts lie in equal groups, and a token chooses all of its own from a few of those.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GroupLimit {
    pub groups: u64,
    pub per_token: u64,
}

impl Labels {
    /// The chance that none of so many tokens chooses an expert. Some experts are more popular than others: their
    /// chances follow the beta distribution under which two tokens' choices have the correlation `affinity`.
    fn chance_of_rest(&self, tokens: f64, affinity: f64) -> f64 {
        let chance = self.experts_per_token as f64 / self.experts as f64;
        if affinity < 1e-6 || chance >= 1.0 {
            return (1.0 - chance).powf(tokens);
        }
        let [chosen, passed] = [chance, 1.0 - chance].map(|share| share * (1.0 / affinity - 1.0));
        (ln_beta(chosen, passed + tokens) - ln_beta(chosen, passed)).exp()
    }

    /// The product of `rows` routed tokens with the `local` experts of one rank, and the share of those experts that
    /// it reads.
    fn expert_product(&self, rows: u64, local: u64, n: u64, k: u64, affinity: f64) -> (Product, f64) {
        let chance = self.experts_per_token as f64 / self.experts as f64;
        let visited = 1.0 - self.chance_of_rest(rows as f64 / (local as f64 * chance), affinity);
        // A divisor keeps the count of FLOPs exact.
        let batch = (1..=(visited * local as f64).round() as u64)
            .rfind(|&groups| rows.is_multiple_of(groups))
            .unwrap_or(1);
        (
            Product {
                batch,
                m: rows / batch,
                n,
                k,
            },
            visited,
        )
    }
}

impl Graph {
    /// Works out the product of a linear layer anew from the shapes of its input, weights and results.
    pub fn fit_product(&mut self, id: NodeId, labels: &Labels) {
        self.fit_routed_product(id, labels, 0.0);
    }

    /// Lets tokens choose alike, so that the products of one level read fewer experts.
    pub fn correlate_routing(&mut self, labels: &Labels, affinity: f64) {
        for id in self.nodes.ids().collect::<Vec<_>>() {
            let is_routed = |&weight: &ValueId| self[weight].axes[0] == Axis::Experts;
            if matches!(self[id].op, Op::Contract(_)) && self[id].inputs.get(1).is_some_and(is_routed) {
                self.fit_routed_product(id, labels, affinity);
            }
        }
    }

    fn fit_routed_product(&mut self, id: NodeId, labels: &Labels, affinity: f64) {
        let (x, weight) = (&self[self[id].inputs[0]], &self[self[id].inputs[1]]);
        let (k, n) = (
            x.last_dim(),
            self[id].outputs.iter().map(|&output| self[output].last_dim()).sum(),
        );
        let rows = x.elements() / k;
        if weight.axes[0] != Axis::Experts {
            // In a grouped projection, each result reads only its group's share of a row.
            let k = k.min(weight.elements() / self[self[id].outputs[0]].last_dim());
            self[id].op = Op::contract(Product {
                batch: 1,
                m: rows,
                n,
                k,
            });
            return;
        }
        let (product, visited) = labels.expert_product(rows, weight.shape[0], n, k, affinity);
        self[id].op = Op::contract(product);
        for weight in self[id].inputs.clone().into_iter().skip(1) {
            self[weight].touched = Some((self[weight].elements() as f64 * visited) as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two tokens both pass an expert over with the chance q² + affinity p q.
    #[test]
    fn tokens_that_choose_alike_read_fewer_experts() {
        let labels = Labels {
            experts: 8,
            experts_per_token: 2,
            ..Labels::default()
        };
        for (tokens, resting) in [(1.0, 0.75), (2.0, 0.75 * 0.75 + 0.2 * 0.25 * 0.75)] {
            assert!((labels.chance_of_rest(tokens, 0.2) - resting).abs() < 1e-9);
        }
    }

    #[test]
    fn one_token_reads_its_own_experts_and_many_read_all() {
        let labels = Labels {
            experts: 8,
            experts_per_token: 2,
            ..Labels::default()
        };
        assert_eq!(
            labels.expert_product(2, 8, 16, 4, 0.0),
            (
                Product {
                    batch: 2,
                    m: 1,
                    n: 16,
                    k: 4
                },
                0.25
            )
        );
        assert_eq!(
            labels.expert_product(8192, 8, 16, 4, 0.0),
            (
                Product {
                    batch: 8,
                    m: 1024,
                    n: 16,
                    k: 4
                },
                1.0
            )
        );
    }
}
