//! Grappler's order: its walk over the graph, with its defects.
//!
//! Every node takes a turn on its device, free or not. A node is ready when the input that was dispatched last is
//! there, even if another ends later.

use super::executors::Direct;
use super::{Moment, Scheduler, order};
use crate::error::Result;
use crate::graph::Graph;

/// Dispatches every node of `graph`.
pub fn dispatch(scheduler: &Scheduler<'_>, graph: &Graph, executor: &mut Direct<'_>) -> Result<()> {
    let cost_of = |id| scheduler.pricer.estimate(graph, &graph[id]);
    let Some(mut walk) = scheduler.walk(graph, || Box::new(order::by_input_time())) else {
        return graph
            .nodes
            .ids()
            .try_for_each(|id| executor.occupy(id, executor.inputs_ready(id), cost_of(id)).map(drop));
    };
    while let Some((id, ready_at)) = walk.next(executor.free_at()) {
        let end = executor.occupy(id, Moment::fixed(ready_at), cost_of(id))?;
        walk.dispatched(id, |_| end);
    }
    Ok(())
}
