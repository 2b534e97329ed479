use super::*;
use crate::planning::search::space::Candidate;

/// Dense models with tied embeddings, and one with experts, on stacks that differ in their sharding and host time.
fn searches() -> impl Iterator<Item = Search> {
    let lines = [
        "gpt2 seq=512 global-batch=16 cluster=4xl4 runtime=megatron",
        "llama-3.2-1b seq=1024 global-batch=8 cluster=4xl4 cp=1",
        "gpt2 seq=512 accumulate=8 cluster=2xl4 method=dpo offload=activations",
        "mixtral-8x7b seq=512 batch=2 cluster=8xb200-sxm runtime=megatron-core recompute=full",
    ];
    lines.into_iter().map(|line| {
        let (model, flags) = line.split_once(' ').unwrap();
        let flags = flags.split(' ').filter_map(|flag| flag.split_once('='));
        let with = |scenario: Scenario, (flag, value)| scenario.with(flag, value).unwrap();
        Search::new(flags.chain([("train", "true")]).fold(Scenario::new(model), with))
    })
}

#[test]
fn no_plan_beats_its_rough_bounds() {
    for search in searches() {
        let simulator = Simulator::new();
        let searcher = simulator.searcher(&search).unwrap();
        let mut start = 0;
        let mut checked = 0;
        for members in searcher.candidates.chunk_by(Candidate::is_related) {
            let family = searcher.family(start..start + members.len());
            start += members.len();
            let Some(family) = family else { continue };
            for rough in searcher.rough_bounds(&family, f64::INFINITY) {
                let Ok(own) = searcher.prospect(rough.index, true) else {
                    continue;
                };
                let args = searcher.scenario(rough.index).args();
                assert!(family.least_score <= own.score && rough.score <= own.score, "{args:?}");
                let has_room = |bytes| searcher.leaves_margin(bytes, rough.capacity_bytes);
                assert!(
                    rough.required_bytes <= own.required_bytes || !has_room(own.required_bytes),
                    "{args:?}"
                );
                checked += 1;
            }
        }
        assert!(checked > 20, "{search:?}");
    }
}

#[test]
fn a_larger_micro_batch_needs_hardly_less_memory() {
    let mut compared = 0;
    for search in searches() {
        let simulator = Simulator::new();
        // With room for anything, every stage is counted.
        let mut search = search;
        search.base = search.base.with("capacity", "100TB").unwrap();
        let searcher = simulator.searcher(&search).unwrap();
        let mut needs = rustc_hash::FxHashMap::default();
        // Plans of one kind are listed from the smallest micro-batch up.
        for index in 0..searcher.candidates.len() {
            let Ok(own) = searcher.prospect(index, false) else {
                continue;
            };
            if let Some(smaller) = needs.insert(searcher.kind_of(index), own.required_bytes) {
                assert!(
                    smaller as f64 <= own.required_bytes as f64 * searcher::MEMORY_SLACK,
                    "{:?}",
                    searcher.scenario(index).args()
                );
                compared += 1;
            }
        }
    }
    assert!(compared > 100, "{compared}");
}

#[test]
fn a_shortlist_has_the_best_plans() {
    for search in searches() {
        let simulator = Simulator::new();
        let plans = |makes_shortlist| {
            let searcher = Searcher {
                makes_shortlist,
                ..simulator.searcher(&search).unwrap()
            };
            let found = searcher.run(&Watch::none()).unwrap();
            (found.plans, found.candidates)
        };
        let shortlisted = plans(true);
        assert!(!shortlisted.0.is_empty() && shortlisted == plans(false), "{search:?}");
    }
}
