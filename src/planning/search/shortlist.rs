//! Which plans of a large search are worth compiling: those whose rough bounds beat the best plans so far.

use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::family::Family;
use super::searcher::{Looked, Searcher};
use super::space::Candidate;
use crate::error::Result;
use crate::planning::Watch;

/// So many families are looked into before the first ranking, and then twice as many each time.
const FIRST_FAMILIES: usize = 2;
/// While no plan is known to fit, so many of each family's leanest are looked at, to find the one that comes nearest.
const LEANEST: usize = 8;

impl Searcher<'_> {
    pub fn families(&self, watch: &Watch<'_>) -> Vec<Family> {
        let mut start = 0;
        let sizes = self.candidates.chunk_by(Candidate::is_related).map(<[_]>::len);
        let ranges = sizes.map(|size| {
            start += size;
            start - size..start
        });
        let ranges = ranges.collect::<Vec<_>>().into_par_iter();
        ranges
            .filter(|_| !watch.is_stopped())
            .filter_map(|members| self.family(members))
            .collect()
    }

    /// What is known of the plans that could be among the best of their cluster, in their order.
    pub fn look_at_shortlist(&self, mut families: Vec<Family>, watch: &Watch<'_>) -> Result<Vec<Looked>> {
        let cluster_of = |family: &Family| self.candidates[family.members[0]].cluster;
        families.sort_by(|a, b| (cluster_of(a).cmp(&cluster_of(b))).then(a.least_score.total_cmp(&b.least_score)));
        let mut looked = Vec::new();
        for on_cluster in families.chunk_by(|a, b| cluster_of(a) == cluster_of(b)) {
            looked.extend(self.look_into(on_cluster, watch)?);
        }
        looked.sort_by_key(|own| own.index);
        Ok(looked)
    }

    /// `families` are in the order of their bounds.
    fn look_into(&self, mut families: &[Family], watch: &Watch<'_>) -> Result<Vec<Looked>> {
        let mut looked = Vec::new();
        let mut to_beat = f64::INFINITY;
        let mut count = FIRST_FAMILIES;
        while !families.is_empty() && !watch.is_stopped() {
            let (round, rest) = families.split_at(count.min(families.len()));
            let round = round.par_iter().filter(|_| !watch.is_stopped());
            looked.par_extend(round.flat_map(|family| self.look_by_batch(&self.shortlist(family, to_beat), watch)));
            let best = self.best(self.with_room(&looked), self.search.top, watch)?;
            if best.len() == self.search.top {
                let scores = best.iter().map(|(index, report)| self.score_of(*index, report));
                to_beat = scores.fold(0.0, f64::max);
            }
            families = &rest[..rest.partition_point(|family| family.least_score <= to_beat)];
            count *= 2;
        }
        Ok(looked)
    }

    /// Goes from the smallest micro-batch up, and gives up on a plan once it is far too large.
    fn look_by_batch(&self, shortlist: &[usize], watch: &Watch<'_>) -> Vec<Looked> {
        let batch_of = |&index: &usize| self.candidates[index].batch;
        let mut shortlist = shortlist.to_vec();
        shortlist.sort_by_key(batch_of);
        let mut too_large = FxHashSet::default();
        let mut looked = Vec::new();
        for of_batch in shortlist.chunk_by(|a, b| batch_of(a) == batch_of(b)) {
            let hopeful = of_batch
                .par_iter()
                .filter(|&&index| !too_large.contains(&self.kind_of(index)));
            let own: Vec<Looked> = hopeful.filter_map(|&index| self.look(index, watch)).collect();
            too_large.extend(
                own.iter()
                    .filter(|own| own.is_far_too_large())
                    .map(|own| self.kind_of(own.index)),
            );
            looked.extend(own);
        }
        looked
    }

    fn shortlist(&self, family: &Family, to_beat: f64) -> Vec<usize> {
        let (mut kept, mut dropped): (Vec<_>, Vec<_>) =
            self.rough_bounds(family, to_beat).into_iter().partition(|bound| {
                bound.score <= to_beat && self.leaves_margin(bound.required_bytes, bound.capacity_bytes)
            });
        if kept.is_empty() && to_beat.is_infinite() {
            dropped.sort_by_key(|bound| bound.required_bytes);
            kept.extend(dropped.into_iter().take(LEANEST));
        }
        kept.into_iter().map(|bound| bound.index).collect()
    }
}
