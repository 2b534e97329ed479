//! One rank's share of a model, and how the traffic within its blocks travels.

use super::Backward;
use crate::graph::{Graph, Group, Guess, Labels};
use crate::import::Bound;
use crate::scenario::{AttentionKernel, Routing, Target, Variant};
use crate::transform::{self, Exchange, Sharding};
use crate::units::show;

/// Only a fused kernel can take its keys a part at a time.
fn has_ring(variant: &Variant, target: &Target) -> bool {
    target.runtime.ring_context && target.mesh.context > 1 && variant.attention != Some(AttentionKernel::Unfused)
}

pub fn shard(bound: &mut Bound, variant: &Variant, target: &Target) {
    let Some(labels) = bound.facts.labels else { return };
    let busiest = match variant.routing {
        Routing::Even => 1.0,
        Routing::Learned => transform::busiest_share(target.mesh.expert, target.runtime.routing_spread.0),
    };
    let generates = variant.binding.build.step.is_some();
    let affinity = if generates {
        target.runtime.routing_affinity.0
    } else {
        0.0
    };
    if labels.experts > 0 {
        let message = match variant.routing {
            _ if affinity > 0.0 => format!(
                "two tokens' choices of experts are taken to correlate by {}, as under benchmarks; varied text reads more \
                experts in a step",
                show::percent(affinity)
            ),
            Routing::Even => {
                "tokens are taken to choose experts evenly; uneven routing makes the busiest rank slower and fuller"
                    .into()
            }
            Routing::Learned => format!(
                "the busiest rank is taken to get {} more tokens than the mean in every layer; real routers vary widely",
                show::percent(busiest - 1.0)
            ),
        };
        bound.guesses.add(Guess::ABOUT_ROUTING, message);
    }
    let sharding = Sharding {
        labels,
        mesh: target.mesh,
        sequence_parallel: variant.sequence_parallel,
        has_ring: has_ring(variant, target),
        busiest,
    };
    bound.graph.at_every_level(&mut |graph| sharding.apply(graph));
    if labels.experts > 0 && affinity > 0.0 {
        bound
            .graph
            .at_every_level(&mut |graph| graph.correlate_routing(&labels, affinity));
    }
    if generates && target.mesh.tensor > 1 {
        bound.graph.at_every_level(&mut transform::join_sums);
    }
    if !variant.binding.build.training && target.mesh.tensor > 1 {
        sharding.gather_outputs(&mut bound.graph);
    }
}

/// For a piece of a training step, once its kernels are final.
pub fn arrange(graph: &mut Graph, labels: Labels, variant: &Variant, target: &Target, backward: &Backward) {
    let (mesh, runtime) = (&target.mesh, &target.runtime);
    if has_ring(variant, target) {
        transform::pass_keys_round(graph, mesh.context);
    }
    if backward.hides_tensor_traffic && variant.sequence_parallel && mesh.tensor > 1 {
        transform::overlap_tensor_traffic(graph, mesh.tensor);
    }
    if mesh.expert > 1 {
        let exchange = Exchange {
            labels,
            span: mesh.span(Group::Expert),
            by_node: runtime.dispatches_by_node,
            is_narrow: runtime.narrow_dispatch && variant.types.compute.is_some_and(|dtype| dtype.is_narrow()),
            is_hidden: backward.hides_expert_traffic,
        };
        exchange.apply(graph);
    }
    debug_assert_eq!(graph.verify(), Ok(()));
}
