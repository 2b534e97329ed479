//! The lists of `--nodes`.

use crate::compile::Tracking;
use crate::error::Result;
use crate::graph::Graph;
use crate::machine::Trace;
use crate::machine::ledger::Ledger;
use crate::memory::Merge;
use crate::program::ListedSegment;
use crate::report::{ChainReport, MergeReport, NodeReport, Report, TensorReport};
use crate::runtime::Executor;
use crate::schedule::{Clocks, Timeline};

/// Lists each node of some segments once, at its first run.
pub fn list(listed: &[ListedSegment], trace: &Trace, ledger: &Ledger<'_>, report: &mut Report) -> Result<()> {
    let library = &trace.program.library;
    let site = ledger.site();
    let mut lister = Lister {
        devices: &site.placement.names,
        nodes: Vec::new(),
    };
    for (block, entry) in trace.first_runs()? {
        let Some(own) = listed.iter().find(|own| own.segment == block.segment) else {
            continue;
        };
        let segment = &library.segments[block.segment];
        let timeline = &library.block(block).timeline;
        lister.add(&segment.graph, timeline, entry, own.runs);
        if segment.tracking == Tracking::All {
            let merges = &ledger.footprint(block.segment).lifetimes.merges;
            report
                .merges
                .get_or_insert_default()
                .extend(merges.iter().map(merge_report));
        }
        if site.target.runtime.executor == Executor::Chains {
            report
                .chains
                .get_or_insert_default()
                .extend(chain_reports(&segment.graph, timeline));
        }
    }
    report.nodes = Some(lister.nodes);
    Ok(())
}

struct Lister<'a> {
    devices: &'a [String],
    nodes: Vec<NodeReport>,
}

impl Lister<'_> {
    /// Appends the nodes of a timeline that is entered at `entry` and run `runs` times.
    fn add(&mut self, graph: &Graph, timeline: &Timeline, entry: Clocks, runs: u64) {
        for (slot, body) in timeline.levels(graph) {
            let node = &graph[slot.node];
            if let Some((repeat, body)) = node.repeat().zip(body) {
                let entry = Clocks {
                    host: entry.host + slot.launch.0,
                    device: entry.at(slot.start),
                };
                self.add(&repeat.body, body, entry, runs.saturating_mul(repeat.count));
                continue;
            }
            let work = graph.work(node);
            self.nodes.push(NodeReport {
                name: node.name.to_string(),
                op: node.op_name.to_string(),
                device: self.devices[usize::from(node.device)].clone(),
                stream: slot.lane.to_string(),
                phase: node.phase,
                runs,
                start_seconds: entry.at(slot.start).seconds(),
                seconds: slot.cost.total.seconds(),
                compute_seconds: slot.cost.compute.seconds(),
                memory_seconds: slot.cost.memory.seconds(),
                flops: work.flops,
                bytes: work.bytes,
                outputs: node
                    .outputs
                    .iter()
                    .map(|&output| TensorReport::of(&graph[output]))
                    .collect(),
                fused: node
                    .details
                    .absorbed
                    .iter()
                    .flat_map(|absorbed| &absorbed.names)
                    .map(ToString::to_string)
                    .collect(),
            });
        }
    }
}

fn merge_report(merge: &Merge<'_>) -> MergeReport {
    let name = merge.input_producer.and_then(|id| {
        let node = &merge.graph[id];
        Some(
            merge
                .graph
                .output_name(node, node.outputs.iter().position(|&output| output == merge.input)?),
        )
    });
    MergeReport {
        node: merge.node.name.to_string(),
        input: name.unwrap_or_default().into_owned(),
        refused: merge.refused.map(str::to_owned),
    }
}

fn chain_reports<'a>(graph: &'a Graph, timeline: &'a Timeline) -> impl Iterator<Item = ChainReport> + 'a {
    timeline.chains.iter().map(|chain| ChainReport {
        nodes: chain.nodes.iter().map(|&id| graph[id].name.to_string()).collect(),
        submitted_seconds: chain.submitted.seconds(),
        pool_wait_seconds: (chain.taken - chain.submitted).seconds(),
        run_seconds: (chain.released - chain.taken).seconds(),
        to_scheduled_seconds: chain
            .is_asynchronous
            .then(|| (chain.released - chain.submitted).seconds()),
        to_succeeded_seconds: (chain.succeeded - chain.submitted).seconds(),
    })
}
