//! One training answer, the plan search and serving, each from a cold start, as the commands run them.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use dryfit::{Scenario, Search, Service, Simulator};

/// `flags` is a list such as `train=true seq=2048`.
fn pairs(flags: &str) -> impl Iterator<Item = (&str, &str)> {
    flags.split_whitespace().map(|pair| pair.split_once('=').unwrap())
}

fn scenario(model: &str, flags: &str) -> Scenario {
    pairs(flags).fold(Scenario::new(model), |scenario, (flag, value)| {
        scenario.with(flag, value).unwrap()
    })
}

fn training(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("llama-3.1-405b");
    // Every replica has 16 micro-batches, so the time should not follow the cluster's size.
    for devices in [1024, 16384] {
        let plan = "train=true seq=8192 tp=8 pp=16 zero=1 recompute=full";
        let run = scenario(
            "llama-3.1-405b",
            &format!("{plan} cluster={devices}xh100-sxm global-batch={}", devices / 8),
        );
        group.bench_function(devices.to_string(), |bencher| {
            bencher.iter(|| black_box(dryfit::simulate(&run).unwrap()))
        });
    }
}

fn search(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("search");
    group.sample_size(10);
    let base = scenario(
        "gpt3-175b",
        "train=true seq=2048 global-batch=1536 cluster=512xa100-sxm-80gb",
    );
    for (name, is_exhaustive) in [("pruned", false), ("exhaustive", true)] {
        let search = Search::new(base.clone()).exhaustive(is_exhaustive);
        group.throughput(Throughput::Elements(
            Simulator::new().search(&search).unwrap().candidates,
        ));
        group.bench_function(name, |bencher| {
            bencher.iter(|| black_box(Simulator::new().search(&search).unwrap()))
        });
    }
}

fn serving(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("serving");
    group.sample_size(10);
    let server = Service::new(scenario(
        "llama-3.1-70b",
        "cluster=32xh100-sxm tp=4 prompt=2048 output=256",
    ));
    // 64 replicas with 1,563 requests each are 100,000.
    let fleet = "cluster=256xh100-sxm rate=300 count=1563 shared-prefix=1500 prefix-groups=1000 router=prefix";
    for (name, load) in [
        ("rate=20", "rate=20"),
        ("concurrency=512", "concurrency=512"),
        ("fleet", fleet),
    ] {
        let service = pairs(load).fold(server.clone(), |service, (flag, value)| {
            service.with(flag, value).unwrap()
        });
        group.bench_function(name, |bencher| {
            bencher.iter(|| black_box(Simulator::new().serve(&service).unwrap()))
        });
    }
}

criterion_group!(benches, training, search, serving);
criterion_main!(benches);
