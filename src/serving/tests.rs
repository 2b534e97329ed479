use proptest::prelude::*;

use super::cache::KvCache;
use super::engine::{ClosedLoop, Engine, History, Request};
use super::load::Load;
use super::steps::Batch;
use super::*;
use crate::runtime::Runtime;

fn cache_of(tokens: u64) -> KvCache {
    KvCache {
        room: tokens,
        token_bytes: 1,
        window_bytes: 0,
        window: 0,
        slack: 0,
    }
}

fn prompt_tokens(batch: &Batch) -> f64 {
    (batch.starting.count * batch.starting.queries + batch.continuing.queries).round()
}

/// A step takes 1 s, and 0.01 s for each token of prompt.
fn serve(runtime: &Runtime, tokens: u64, requests: &[(f64, u64, u64)], closed: Option<ClosedLoop>) -> History {
    let requests = requests
        .iter()
        .map(|&(sent, prompt, output)| Request { sent, prompt, output })
        .collect();
    let engine = Engine {
        runtime,
        cache: cache_of(tokens),
        step_seconds: &|batch| Ok(1.0 + prompt_tokens(batch) / 100.0),
    };
    engine.serve(requests, closed, false).unwrap()
}

/// When each request got its first token, and when it ended.
fn times(history: &History) -> Vec<[f64; 2]> {
    history
        .served
        .iter()
        .map(|served| [served.first_token, served.ended].map(|time| (time * 100.0).round() / 100.0))
        .collect()
}

#[test]
fn a_prompt_delays_those_that_decode() {
    let requests = [(0.0, 100, 10), (3.5, 200, 2)];
    let with = |runtime: Runtime| times(&serve(&runtime, 1000, &requests, None));
    // The second arrives during the step that ends at 4, and its own step takes 3 s.
    assert_eq!(with(Runtime::default()), [[2.0, 13.0], [7.0, 8.0]]);
    assert_eq!(
        with(Runtime {
            mixes_prefill: false,
            ..Runtime::default()
        }),
        [[2.0, 14.0], [7.0, 8.0]]
    );
    assert_eq!(
        with(Runtime {
            overlaps_scheduling: true,
            ..Runtime::default()
        }),
        [[2.0, 13.0], [8.0, 9.0]]
    );
    // The first one's tokens leave 100 of the budget in each step.
    assert_eq!(
        with(Runtime {
            step_tokens: 101,
            ..Runtime::default()
        }),
        [[2.0, 13.0], [8.0, 9.0]]
    );
    assert_eq!(
        with(Runtime {
            step_sequences: 1,
            ..Runtime::default()
        }),
        [[2.0, 11.0], [14.0, 15.0]]
    );
}

#[test]
fn a_full_cache_evicts_the_youngest_or_makes_it_wait() {
    let requests = [(0.0, 100, 20), (0.0, 100, 20)];
    // Both have 10 tokens at 12 s, which fills the cache. The second computes its 110 tokens again from 22 s.
    let evicting = serve(&Runtime::default(), 220, &requests, None);
    assert_eq!(
        (times(&evicting), evicting.preemptions, evicting.most_bytes),
        (vec![[3.0, 22.0], [3.0, 33.1]], 1, 220)
    );
    let reserving = serve(
        &Runtime {
            preempts: false,
            ..Runtime::default()
        },
        220,
        &requests,
        None,
    );
    assert_eq!(
        (times(&reserving), reserving.preemptions),
        (vec![[2.0, 21.0], [23.0, 42.0]], 0)
    );
}

#[test]
fn a_client_sends_when_its_last_request_ends() {
    let runtime = Runtime {
        admit_time: "500ms".parse().unwrap(),
        ..Runtime::default()
    };
    let history = serve(
        &runtime,
        1000,
        &[(0.0, 100, 3); 2],
        Some(ClosedLoop { clients: 1, pace: 0.0 }),
    );
    assert_eq!(
        (times(&history), history.served[1].request.sent),
        (vec![[2.5, 4.5], [7.0, 9.0]], 4.5)
    );
}

#[test]
fn many_steps_at_once_take_as_long_as_one_by_one() {
    let step_seconds = &|batch: &Batch| Ok(batch.decoding.past);
    let engine = Engine {
        runtime: &Runtime::default(),
        cache: cache_of(10_000),
        step_seconds,
    };
    let history = engine
        .serve(
            vec![Request {
                sent: 0.0,
                prompt: 10,
                output: 1001,
            }],
            None,
            false,
        )
        .unwrap();
    assert_eq!(history.served[0].ended, (10..1010).sum::<u64>() as f64);
}

fn load(rate: f64) -> Load {
    Load::of(
        &Simulator::new().sources,
        &Service::new(Scenario::new("gpt2")).with("rate", rate).unwrap(),
    )
    .unwrap()
}

/// Pollaczek and Khinchine: with a fixed service time of 1, the mean wait is `u / (2 (1 - u))` at utilization `u`.
#[test]
fn one_request_at_a_time_is_an_md1_queue() {
    let requests = load(0.6)
        .poisson(20_000, 0.6, 1)
        .into_iter()
        .map(|request| Request { output: 1, ..request });
    let runtime = Runtime {
        step_sequences: 1,
        ..Runtime::default()
    };
    let history = Engine {
        runtime: &runtime,
        cache: cache_of(10_000),
        step_seconds: &|_| Ok(1.0),
    }
    .serve(requests.collect(), None, false);
    let wait = history
        .unwrap()
        .served
        .iter()
        .map(|served| served.admitted - served.request.sent)
        .sum::<f64>()
        / 20_000.0;
    assert!((wait / 0.75 - 1.0).abs() < 0.06, "{wait}");
}

/// Every fourth arrival of a Poisson process has Erlang gaps, whose variance is a quarter of their squared mean.
#[test]
fn dealing_in_turn_evens_out_the_gaps() {
    let requests = load(4.0).poisson(10_000, 4.0, 4);
    let variance = requests
        .windows(2)
        .map(|pair| (pair[1].sent - pair[0].sent - 1.0).powi(2))
        .sum::<f64>()
        / 9999.0;
    assert!((variance / 0.25 - 1.0).abs() < 0.06, "{variance}");
}

#[test]
fn the_longest_request_is_the_last_that_fits() {
    for (room, token_bytes, window_bytes, window) in
        [(1000, 3, 0, 0), (1000, 1, 5, 50), (200, 1, 5, 50), (200, 0, 5, 50)]
    {
        let cache = KvCache {
            room,
            token_bytes,
            window_bytes,
            window,
            slack: 8,
        };
        let longest = cache.longest().unwrap();
        assert!(
            cache.bytes(longest, longest) <= room && cache.bytes(longest + 1, longest + 1) > room,
            "{cache:?}"
        );
    }
    assert_eq!(
        KvCache {
            room: 1000,
            token_bytes: 0,
            window_bytes: 5,
            window: 50,
            slack: 8
        }
        .longest(),
        None
    );
}

proptest! {
    #![proptest_config(crate::testing::random::seeded(200))]

    #[test]
    fn every_request_is_served_within_the_budgets(
        mut requests in prop::collection::vec((0.0..100.0, 1..60u64, 1..40u64), 1..30),
        (step_tokens, step_sequences, room) in (1..100u64, 1..10u64, 100..400u64),
        (mixes_prefill, preempts, overlaps_scheduling) in any::<(bool, bool, bool)>(),
    ) {
        requests.sort_by(|a, b| a.partial_cmp(b).unwrap());
        let runtime =
            Runtime { step_tokens, step_sequences, mixes_prefill, preempts, overlaps_scheduling, ..Runtime::default() };
        let prefilled = std::cell::Cell::new(0.0);
        let step_seconds = &|batch: &Batch| {
            assert!(prompt_tokens(batch) + batch.decoding.count <= step_tokens as f64);
            prefilled.set(prefilled.get() + prompt_tokens(batch));
            Ok(1.0)
        };
        let all = requests.iter().map(|&(sent, prompt, output)| Request { sent, prompt, output }).collect();
        let history = Engine { runtime: &runtime, cache: cache_of(room), step_seconds }.serve(all, None, false).unwrap();
        prop_assert!(history.most_bytes <= room && history.most_running as u64 <= step_sequences);
        let prompts = requests.iter().map(|request| request.1).sum::<u64>() as f64;
        prop_assert!(prefilled.get() >= prompts && (prefilled.get() > prompts) == (history.preemptions > 0));
        for served in history.served {
            prop_assert!(served.request.sent <= served.admitted && served.admitted < served.first_token);
            prop_assert!(served.ended - served.first_token > (served.request.output - 1) as f64 - 1e-6);
        }
    }
}
