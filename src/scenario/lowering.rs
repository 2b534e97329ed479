//! The passes, in their one order.

use super::Settings;
use super::setup::Setup;
use crate::error::{Located, Result};
use crate::graph::{Graph, ValueId};
use crate::import::{Binding, Bound, Model};
use crate::names;
use crate::transform::{self, Placement};

/// The model with its sizes, cut down to what is asked for.
pub fn bind(model: &Model, settings: &Settings, binding: &Binding) -> Result<Bound> {
    let mut bound = model.bind(binding)?;
    transform::prune(&mut bound.graph, &settings.fetches, &settings.feeds, &settings.taps, &bound.facts.back_edges)
        .at(|| &model.name)?;
    bound.graph.guess_opaque_ops(&mut bound.guesses);
    Ok(bound)
}

impl Setup {
    /// The passes that decide what is computed. Returns the taps.
    pub fn rewrite_model(&self, bound: &mut Bound) -> Result<Vec<ValueId>> {
        transform::mark_taps(&mut bound.graph, &self.settings.taps).at(|| &self.model.name)
    }

    /// The passes that decide how this runtime runs it.
    pub fn rewrite_for_runtime(&self, bound: &mut Bound, taps: &[ValueId]) -> Result<Placement> {
        let (graph, runtime) = (&mut bound.graph, &self.runtime);
        if !runtime.parity {
            graph.at_every_level(&mut |graph| {
                if !bound.facts.is_literal {
                    transform::apply_views(graph, runtime.views);
                }
                transform::add_companions(graph);
            });
        }
        transform::copy_taps(graph, taps);
        let placement = transform::place(graph, &self.cluster, runtime.parity, &mut bound.guesses)?;
        if !runtime.parity {
            // Last, because tap copies and transfers are readers too.
            graph.at_every_level(&mut transform::order_overwrites);
        }
        debug_assert_eq!(graph.verify(), Ok(()));
        Ok(placement)
    }

    /// Refuses a flag that names a node which none of the run's graphs has.
    pub fn check_node_names<'a>(&self, graphs: impl Iterator<Item = &'a Graph>) -> Result<()> {
        let timed =
            self.known.names().into_iter().map(|name| (self.settings.costs.as_deref().unwrap_or_default(), name));
        let ranked = self.settings.priorities.iter().map(|(name, _)| ("--priority", name.as_str()));
        let mut wanted = timed.chain(ranked).peekable();
        if wanted.peek().is_none() {
            return Ok(());
        }
        let mut known = std::collections::BTreeSet::new();
        graphs.for_each(|graph| graph.visit(&mut |_, node, _| _ = known.insert(node.name.as_str())));
        match wanted.find(|(_, name)| !known.contains(name)) {
            Some((place, name)) => Err(names::unknown("node", name, known).or_help("--nodes lists them").at(place)),
            None => Ok(()),
        }
    }
}
