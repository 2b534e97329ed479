use std::cell::Cell;

use proptest::prelude::*;

use super::engine::{Engines, StepSeconds};
use super::fleet::{ClosedLoop, Fleet, History, PromptPool};
use super::options::Pattern;
use super::request::{Request, Stream};
use super::router::Routing;
use super::scheduler::Rules;
use super::steps::Batch;
use super::*;
use crate::simulator::CacheShape;

/// A token takes one byte.
const RULES: Rules = Rules {
    step_tokens: 1 << 20,
    step_sequences: 256,
    step_encodings: u64::MAX,
    page_tokens: 1,
    mixes_prefill: true,
    preempts: true,
    overlaps_scheduling: false,
    caches_prefixes: true,
    admit_seconds: 0.0,
    token_seconds: 0.0,
    balancing_steps: 0,
    queries: 1,
    accepted: 1.0,
    hands_over: false,
    cache: CacheShape {
        token_bytes: 1,
        window_bytes: 0,
        window: 0,
        state_bytes: 0,
        slack: 0,
    },
    room: 10_000,
};

fn prompt_tokens(batch: &Batch) -> f64 {
    (batch.starting.tokens() + batch.continuing.tokens()).round()
}

/// A step takes 1 s, and 0.01 s for each token of prompt.
const STEP: StepSeconds<'static> = &|batch| Ok(1.0 + prompt_tokens(batch) / 100.0);

fn fleet(rules: Rules, step_seconds: StepSeconds<'_>) -> Fleet<'_> {
    let main = Engines {
        count: 1,
        schedulers: 1,
        rules,
        step_seconds,
    };
    Fleet {
        main,
        prompts: None,
        routing: Routing::RoundRobin,
        seed: 0,
        think_seconds: 0.0,
        logs: false,
    }
}

fn stream(requests: &[(f64, u64, u64)]) -> Stream {
    let requests = requests
        .iter()
        .map(|&(sent, prompt, output)| Request::new(sent, prompt, output));
    Stream {
        requests: requests.collect(),
        ..Stream::default()
    }
}

fn serve(rules: Rules, requests: &[(f64, u64, u64)]) -> History {
    fleet(rules, STEP).serve(stream(requests), None).unwrap()
}

/// When each request got its first token, and when it ended.
fn times(history: &History) -> Vec<[f64; 2]> {
    let rounded = |time: f64| (time * 100.0).round() / 100.0;
    history
        .served
        .iter()
        .map(|served| [served.first_token, served.ended].map(rounded))
        .collect()
}

/// `flags` is a list such as `rate=1 turns=2`.
fn load(flags: &str) -> Load {
    let with = |service: Service, (flag, value)| service.with(flag, value).unwrap();
    let pairs = flags.split(' ').filter_map(|pair| pair.split_once('='));
    Simulator::new()
        .load(&pairs.fold(Service::new(Scenario::new("gpt2")), with))
        .unwrap()
}

#[test]
fn a_prompt_delays_those_that_decode() {
    let with = |rules: Rules| times(&serve(rules, &[(0.0, 100, 10), (3.5, 200, 2)]));
    // The second arrives during the step that ends at 4, and its own step takes 3 s.
    assert_eq!(with(RULES), [[2.0, 13.0], [7.0, 8.0]]);
    assert_eq!(
        with(Rules {
            mixes_prefill: false,
            ..RULES
        }),
        [[2.0, 14.0], [7.0, 8.0]]
    );
    assert_eq!(
        with(Rules {
            overlaps_scheduling: true,
            ..RULES
        }),
        [[2.0, 13.0], [8.0, 9.0]]
    );
    // The first one's tokens leave 100 of the budget in each step.
    assert_eq!(
        with(Rules {
            step_tokens: 101,
            ..RULES
        }),
        [[2.0, 13.0], [8.0, 9.0]]
    );
    assert_eq!(
        with(Rules {
            step_sequences: 1,
            ..RULES
        }),
        [[2.0, 11.0], [14.0, 15.0]]
    );
}

#[test]
fn a_full_cache_evicts_the_youngest_or_makes_it_wait() {
    let requests = [(0.0, 100, 20), (0.0, 100, 20)];
    // Both have 10 tokens at 12 s, which fills the cache. The second computes its 110 tokens again from 22 s.
    let evicting = serve(Rules { room: 220, ..RULES }, &requests);
    assert_eq!(times(&evicting), [[3.0, 22.0], [3.0, 33.1]]);
    assert_eq!((evicting.preemptions, evicting.usage.most_bytes), (1, 220));
    let reserving = serve(
        Rules {
            room: 220,
            preempts: false,
            ..RULES
        },
        &requests,
    );
    assert_eq!(
        (times(&reserving), reserving.preemptions),
        (vec![[2.0, 21.0], [23.0, 42.0]], 0)
    );
}

#[test]
fn a_client_sends_when_its_last_request_ends() {
    let (fleet, closed) = (
        fleet(
            Rules {
                admit_seconds: 0.5,
                ..RULES
            },
            STEP,
        ),
        ClosedLoop { clients: 1, pace: 0.0 },
    );
    let history = fleet.serve(stream(&[(0.0, 100, 3); 2]), Some(closed)).unwrap();
    assert_eq!(
        (times(&history), history.served[1].request.sent),
        (vec![[2.5, 4.5], [7.0, 9.0]], 4.5)
    );
}

#[test]
fn many_steps_at_once_take_as_long_as_one_by_one() {
    let history = fleet(RULES, &|batch| Ok(batch.decoding.past)).serve(stream(&[(0.0, 10, 1001)]), None);
    assert_eq!(history.unwrap().served[0].ended, (10..1010).sum::<u64>() as f64);
}

#[test]
fn a_step_of_speculation_yields_its_accepted_tokens() {
    assert_eq!(
        times(&serve(
            Rules {
                queries: 4,
                accepted: 2.5,
                ..RULES
            },
            &[(0.0, 100, 11)]
        )),
        [[2.0, 6.0]]
    );
}

#[test]
fn a_turn_computes_only_what_is_new() {
    let load = load("rate=1 prompt=100 output=10 shared-prefix=40 turns=3");
    let cached = |rules| {
        let history = fleet(rules, STEP).serve(load.draw(1, 3), None).unwrap();
        history
            .served
            .iter()
            .map(|served| (served.request.prompt, served.cached))
            .collect::<Vec<_>>()
    };
    assert_eq!(cached(RULES), [(100, 40), (170, 110), (240, 180)]);
    assert_eq!(
        cached(Rules {
            page_tokens: 16,
            ..RULES
        }),
        [(100, 32), (170, 96), (240, 176)]
    );
    assert_eq!(
        cached(Rules {
            caches_prefixes: false,
            ..RULES
        }),
        [(100, 0), (170, 0), (240, 0)]
    );
}

#[test]
fn routing_by_prefix_makes_one_cache_of_many() {
    // Each of four caches holds little more than a quarter of the prefixes.
    let load = load("rate=1 prompt=101 output=1 shared-prefix=100 prefix-groups=40");
    let hit_rate = |routing| {
        let (mut fleet, mut stream) = (
            Fleet {
                routing,
                ..fleet(Rules { room: 1500, ..RULES }, STEP)
            },
            load.draw(400, 2000),
        );
        fleet.main.count = 4;
        load.spread(&mut stream.requests, Pattern::Poisson, 0.1, 1);
        fleet
            .serve(stream, None)
            .unwrap()
            .served
            .iter()
            .map(|served| served.cached)
            .sum::<u64>() as f64
            / 200_000.0
    };
    let (by_prefix, at_random) = (hit_rate(Routing::Prefix), hit_rate(Routing::Random));
    assert!(
        by_prefix > 0.95 && (0.3..0.4).contains(&at_random),
        "{by_prefix} {at_random}"
    );
}

#[test]
fn attention_replicas_wait_for_each_other() {
    let mut fleet = fleet(RULES, STEP);
    fleet.main.schedulers = 2;
    // Each has a scheduler of its own, and the longer prompt sets the step.
    let history = fleet.serve(stream(&[(0.0, 100, 2), (0.0, 300, 2)]), None).unwrap();
    assert_eq!(times(&history), [[4.0, 5.0], [4.0, 5.0]]);
}

#[test]
fn balanced_replicas_read_their_prompts_together() {
    let first_tokens = |balancing_steps, last_sent| {
        let mut fleet = fleet(
            Rules {
                balancing_steps,
                ..RULES
            },
            STEP,
        );
        fleet.main.schedulers = 2;
        let requests = [(0.0, 100, 50), (0.0, 100, 50), (3.5, 100, 9), (last_sent, 100, 9)];
        let times = times(&fleet.serve(stream(&requests), None).unwrap());
        [times[2][0], times[3][0]]
    };
    assert_eq!(first_tokens(0, 6.5), [6.0, 9.0]);
    assert_eq!(first_tokens(5, 6.5), [9.0, 9.0]);
    // The third is held from 4 to 9 s, and the fourth from 21 to 26 s.
    assert_eq!(first_tokens(5, 20.5), [11.0, 28.0]);
}

fn with_prompt_pool<'a>(mut fleet: Fleet<'a>, count: usize) -> Fleet<'a> {
    let engines = Engines {
        count,
        rules: Rules {
            hands_over: true,
            balancing_steps: 0,
            ..fleet.main.rules
        },
        ..fleet.main
    };
    fleet.prompts = Some(PromptPool {
        engines,
        transfer_seconds: &|tokens| tokens as f64 / 400.0,
        handover_seconds: 0.25,
    });
    fleet
}

#[test]
fn a_pool_for_prompts_spares_those_that_decode() {
    // The second prompt is read from 3.5 to 6.5 s, arrives at 7.25 s, and joins the step that ends at 8.5 s.
    let history = with_prompt_pool(fleet(RULES, STEP), 1).serve(stream(&[(0.0, 100, 10), (3.5, 200, 2)]), None);
    assert_eq!(times(&history.unwrap()), [[3.5, 12.5], [8.5, 9.5]]);
}

/// Pollaczek and Khinchine: with a fixed service time of 1, the mean wait is `u / (2 (1 - u))` at utilization `u`. A
/// random router splits a Poisson stream into Poisson streams, so each engine of a fleet is such a queue too.
#[test]
fn one_request_at_a_time_is_an_md1_queue() {
    let load = load("rate=1 output=1");
    for engines in [1, 3] {
        let mut fleet = Fleet {
            routing: Routing::Random,
            ..fleet(
                Rules {
                    step_sequences: 1,
                    ..RULES
                },
                &|_| Ok(1.0),
            )
        };
        fleet.main.count = engines;
        let mut stream = load.draw(0, 40_000);
        load.spread(&mut stream.requests, Pattern::Poisson, 0.6 * engines as f64, 1);
        let served = fleet.serve(stream, None).unwrap().served;
        let wait = served
            .iter()
            .map(|served| served.admitted - served.request.sent)
            .sum::<f64>()
            / 40_000.0;
        assert!((wait / 0.75 - 1.0).abs() < 0.06, "{engines}: {wait}");
    }
}

/// Every fourth arrival of a Poisson process has Erlang gaps, whose variance is a quarter of their squared mean.
#[test]
fn dealing_in_turn_evens_out_the_gaps() {
    let load = load("rate=4");
    let mut requests = load.draw(0, 10_000).requests;
    load.spread(&mut requests, Pattern::Poisson, 1.0, 4);
    let variance = requests
        .windows(2)
        .map(|pair| (pair[1].sent - pair[0].sent - 1.0).powi(2))
        .sum::<f64>()
        / 9999.0;
    assert!((variance / 0.25 - 1.0).abs() < 0.06, "{variance}");
}

proptest! {
    #![proptest_config(crate::testing::random::seeded(200))]

    #[test]
    fn every_request_is_served_once_and_within_the_budgets(
        (seed, count, prefix, turns, clients) in (0..1000u64, 1..40usize, 0..30u64, 1..4u64, 0..6usize),
        (step_tokens, step_sequences, spare, drafts) in (4..100u64, 1..10u64, 4..300u64, 0..3u64),
        (mixes_prefill, preempts, overlaps_scheduling, caches_prefixes) in any::<(bool, bool, bool, bool)>(),
        (engines, schedulers, prompt_engines, balancing_steps) in (1..4usize, 1..3usize, 0..3usize, 0..4u64),
        routing in prop::sample::select(vec![Routing::RoundRobin, Routing::Random, Routing::Load, Routing::Prefix]),
    ) {
        let load = load(&format!(
            "rate=1 prompt=30 output=20 length-spread=95% shared-prefix={prefix} prefix-groups=3 turns={turns} seed={seed}"
        ));
        let (room, accepted) = (load.longest().length() + spare, 1.0 + 0.7 * drafts as f64);
        let rules = Rules {
            step_tokens, step_sequences, mixes_prefill, preempts, overlaps_scheduling, caches_prefixes, room, accepted,
            balancing_steps,
            queries: drafts + 1,
            ..RULES
        };
        let computed = Cell::new(0.0);
        let step_seconds = &|batch: &Batch| {
            assert!(batch.tokens().round() <= step_tokens as f64);
            computed.set(computed.get() + prompt_tokens(batch));
            Ok(1.0)
        };
        let mut fleet = Fleet { routing, ..fleet(rules, step_seconds) };
        (fleet.main.count, fleet.main.schedulers) = (engines, schedulers);
        if prompt_engines > 0 {
            fleet = with_prompt_pool(fleet, prompt_engines);
        }
        let mut stream = load.draw(5, count);
        load.spread(&mut stream.requests, Pattern::Poisson, 0.5, 1);
        // Each scheduler also asserts that it holds nothing once it has no request.
        let history = fleet.serve(stream, (clients > 0).then_some(ClosedLoop { clients, pace: 0.01 })).unwrap();

        for usage in [&history.usage, &history.prompt_usage] {
            prop_assert!(usage.most_bytes <= room && usage.most_running as u64 <= step_sequences);
        }
        // A step is priced by one of its schedulers only.
        if schedulers == 1 {
            let new = history.served.iter().map(|served| served.request.prompt - served.cached).sum::<u64>() as f64;
            prop_assert!(computed.get() >= new && (computed.get() == new || history.preemptions > 0));
        }
        prop_assert_eq!(history.served.len(), count);
        for (index, served) in history.served.iter().enumerate() {
            prop_assert!(served.request.sent <= served.admitted && served.admitted < served.first_token);
            prop_assert!(served.ended - served.first_token > (served.request.output - 1) as f64 / accepted - 1e-6);
            prop_assert!(!served.request.is_follow_up || served.request.sent == history.served[index - 1].ended);
        }
    }
}
