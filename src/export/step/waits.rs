//! What the traffic between blocks waits for, and what waits for it. No edge of a graph says so; the schedule does.

use super::{Activity, Chart, Part, Span, Track};
use crate::graph::{CollectiveKind, Phase};

pub fn link_traffic(step: &mut Chart) {
    let mut kernels = vec![Vec::<usize>::new(); step.memory.len()];
    for (index, span) in step.spans.iter().enumerate() {
        if matches!(span.track, Track::Compute(_) | Track::Collectives) {
            kernels[span.place].push(index);
        }
    }
    let updates: Vec<Vec<usize>> = kernels
        .iter()
        .map(|own| {
            let is_update = |&index: &usize| step.label(&step.spans[index]).part == Part::Phase(Phase::Optimizer);
            own.iter().copied().filter(is_update).collect()
        })
        .collect();
    let mut edges = Vec::new();
    for (index, traffic) in step.spans.iter().enumerate() {
        if matches!(traffic.track, Track::Send { .. } | Track::Network(_)) {
            edges.extend(source(step, &kernels[traffic.place], traffic).map(|source| (source, index)));
            edges.extend(reader(step, &kernels, &updates, traffic).map(|reader| (index, reader)));
        }
    }
    for (parent, child) in edges {
        step.spans[child].parents.push(parent as u32);
    }
}

/// The last kernel to end before it; for a send, of its own pass.
fn source(step: &Chart, kernels: &[usize], traffic: &Span) -> Option<usize> {
    let started = &kernels[..kernels.partition_point(|&index| step.spans[index].start < traffic.start)];
    let ended = || {
        started
            .iter()
            .copied()
            .rev()
            .filter(|&index| step.spans[index].end <= traffic.start)
    };
    let own = traffic
        .route()
        .and_then(|_| ended().find(|&index| step.spans[index].pass == traffic.pass));
    own.or_else(|| ended().next())
}

/// The first kernel that cannot do without it.
fn reader(step: &Chart, kernels: &[Vec<usize>], updates: &[Vec<usize>], traffic: &Span) -> Option<usize> {
    let first_after = |list: &[usize]| list.partition_point(|&index| step.spans[index].start < traffic.end);
    if let Some((_, to)) = traffic.route() {
        let later = &kernels[to][first_after(&kernels[to])..];
        return later
            .iter()
            .copied()
            .find(|&index| step.spans[index].pass == traffic.pass);
    }
    let (own, updates) = (&kernels[traffic.place], &updates[traffic.place]);
    let next = first_after(own);
    let is_exposed = next == 0 || step.spans[own[next - 1]].end < traffic.end;
    let is_gather = matches!(
        step.label(traffic).activity,
        Activity::Collective(CollectiveKind::AllGather, ..)
    );
    // Gradients that are reduced behind the kernels are not needed until the update.
    if is_exposed || is_gather {
        own.get(next).copied()
    } else {
        updates.get(first_after(updates)).copied()
    }
}
