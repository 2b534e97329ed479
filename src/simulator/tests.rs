use proptest::prelude::*;
use serde_json::json;

use crate::import::Model;
use crate::import::transformer::Architecture;
use crate::machine::{Trace, checker};
use crate::program::Step;
use crate::program::train::TrainingPlan;
use crate::testing::random::seeded;

use crate::{Scenario, Simulator};

fn config(layers: u64, is_tied: bool) -> serde_json::Value {
    json!({
        "model_type": "llama", "hidden_size": 512, "intermediate_size": 1536,
        "num_attention_heads": 8, "num_key_value_heads": 4,
        "num_hidden_layers": layers, "vocab_size": 4096, "tie_word_embeddings": is_tied,
    })
}

fn scenario(model: &str, flags: &[(&str, String)]) -> Scenario {
    let base = Scenario::new(model)
        .with("train", true)
        .unwrap()
        .with("precision", "bf16")
        .unwrap();
    flags
        .iter()
        .fold(base, |scenario, (flag, value)| scenario.with(flag, value).unwrap())
}

fn written(config: &serde_json::Value) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    file
}

/// Runs a scenario's program, and audits its times, its memory and its events.
fn audited(simulator: &Simulator, scenario: &Scenario) -> Trace {
    let step = Step::of(&simulator.compiler, &simulator.job(scenario).unwrap()).unwrap();
    let trace = Trace::of(step.program).unwrap();
    checker::check_times(&trace);
    checker::check_memory_and_events(&trace);
    trace
}

fn with_flags(model: &str, flags: &str) -> Scenario {
    let pairs = flags
        .split_whitespace()
        .map(|pair| pair.split_once('=').unwrap_or((pair, "true")));
    pairs.fold(Scenario::new(model), |scenario, (flag, value)| {
        scenario.with(flag, value).unwrap()
    })
}

fn simulator_with(files: &[(&str, &str)]) -> Simulator {
    files.iter().fold(Simulator::new(), |simulator, &(name, text)| {
        simulator.with_file(name, text)
    })
}

const RESNET: &str = "datasets/fixtures/resnet50.onnx";
const CARD: &str = "[[device]]\nname = 'card'\nbase = 't4'\n";

#[test]
fn no_runtime_sends_faster_than_the_wire() {
    let flags = "cluster=2xh100-sxm per-node=1 network=10Gbit/s tp=2 prompt=4096 output=1 runtime=fast";
    let simulator = simulator_with(&[("fast", "base = 'vllm'\ncollective_speed = 50")]);
    let report = simulator.evaluate(&with_flags("llama-3-8b", flags)).unwrap().report;
    // Each of 32 layers reduces 4,096 tokens of 4,096 bf16 features twice.
    assert!(report.step_seconds >= 64.0 * 4096.0 * 4096.0 * 2.0 / 1.25e9);
}

#[test]
fn every_workload_obeys_the_weight_area_and_the_supported_ops() {
    let flash = format!("{CARD}area = [{{ name = 'flash', holds = 'weights', size = '2 MiB' }}]");
    let simulator = simulator_with(&[
        ("flash.toml", &flash),
        ("few.toml", &format!("{CARD}supported_ops = ['Conv', 'Relu']")),
    ]);
    for workload in ["", "train"] {
        let on = |cluster| with_flags(RESNET, &format!("batch=8 runtime=eager {workload} cluster={cluster}"));
        let report = simulator.evaluate(&on("flash.toml")).unwrap().report;
        assert!(
            !report.fits && report.devices[0].areas[0].required_bytes >= 4 * report.parameters,
            "{workload}"
        );
        let report = simulator.evaluate(&on("few.toml")).unwrap().report;
        assert_eq!(report.devices.len(), 2, "{workload}");
        assert!(
            report.guesses.iter().any(|guess| guess.subject == "card supported_ops"),
            "{workload}"
        );
    }
}

#[test]
fn what_was_simulated_before_changes_nothing() {
    let shared = Simulator::new();
    for flags in [
        "capacity=0",
        "capacity=80GiB",
        "price=1",
        "capacity=0 zero=1",
        "estimator=roofline",
    ] {
        let scenario = with_flags("gpt2", &format!("train seq=512 cluster=2xh100-sxm {flags}"));
        assert_eq!(
            shared.evaluate(&scenario).unwrap().report,
            Simulator::new().evaluate(&scenario).unwrap().report
        );
    }
}

#[test]
fn overlapped_sends_shorten_every_pipeline() {
    let simulator = simulator_with(&[("overlapping", "base = 'eager'\noverlaps_sends = true")]);
    for workload in ["", "train"] {
        let [blocking, overlapping] = ["eager", "overlapping"].map(|runtime| {
            let flags = format!("batch=8 global-batch=64 pp=2 cluster=2xt4 per-node=1 runtime={runtime} {workload}");
            simulator
                .evaluate(&with_flags(RESNET, &flags))
                .unwrap()
                .report
                .step_seconds
        });
        assert!(overlapping < blocking, "{workload}");
    }
}

#[test]
fn no_runtime_rescales_the_roofline() {
    let scenario = with_flags(
        "llama-3-8b",
        "train seq=8192 cluster=h100-sxm runtime=eager estimator=roofline",
    );
    let ops = Simulator::new().evaluate(&scenario).unwrap().report.ops;
    assert!(
        ops.iter()
            .all(|op| op.efficiency.is_some_and(|share| (share - 1.0).abs() < 1e-6)),
        "{ops:?}"
    );
}

#[test]
fn a_tied_weight_is_reduced_once() {
    let simulator = simulator_with(&[("tied", &config(2, true).to_string())]);
    let simulation = simulator
        .evaluate(&with_flags("tied", "train seq=64 cluster=4xa40 runtime=eager"))
        .unwrap();
    let mut sent = 0;
    let count = &mut |event: crate::machine::Event<'_>| {
        if let crate::machine::Event::Traffic(traffic) = event {
            sent += traffic.bytes;
        }
    };
    simulation.replay.unroll(count).unwrap();
    assert_eq!(sent, 4 * simulation.report.parameters);
}

#[test]
fn a_training_step_fails_where_its_memory_runs_out() {
    let run = |capacity: u64| {
        let flags = format!("train seq=1024 batch=4 cluster=t4 allocator=ideal capacity={capacity}");
        Simulator::new().evaluate(&with_flags("gpt2", &flags)).unwrap().report
    };
    let roomy = run(1 << 40);
    let needed = roomy.devices[0].required_bytes;
    assert_eq!((roomy.failure, run(needed).failure), (None, None));
    let [late, early] = [needed - 1, needed / 2].map(|capacity| run(capacity).failure.unwrap());
    assert_eq!(Some(&late.node), roomy.devices[0].peak_node.as_ref());
    assert_eq!(late.live_tensors, roomy.devices[0].peak_tensors);
    assert!(early.ended_seconds < late.ended_seconds && late.ended_seconds < roomy.step_seconds);
}

proptest! {
    #![proptest_config(seeded(24))]

    /// A config's layers are folded. The same graph, handed in as a file, is unrolled.
    #[test]
    fn folded_and_unrolled_steps_agree(layers in 1..6u64, batch in 1..5u64, seq in 16..2048u64, passes in 1..4u64) {
        let config = config(layers, false);
        let flags = [("cluster", "a100-sxm-80gb".into()), ("runtime", "eager".into()), ("batch", batch.to_string()),
            ("seq", seq.to_string()), ("global-batch", (batch * passes).to_string())];
        let file = written(&config);
        let folded = Simulator::new().evaluate(&scenario(file.path().to_str().unwrap(), &flags)).unwrap().report;
        let flat = Simulator::new().with_model(Model::built_by("flat", Architecture::read(&config).unwrap())).unwrap();
        let unrolled = flat.evaluate(&scenario("flat", &flags)).unwrap().report;
        prop_assert_eq!(folded.step_seconds, unrolled.step_seconds);
        prop_assert_eq!(folded.matmul_flops.round(), unrolled.matmul_flops.round());
        let [folded, unrolled] = [&folded.devices[0], &unrolled.devices[0]];
        // The caller's token ids outlive the embedding's segment only in the flat graph.
        let apart = folded.peak_bytes.abs_diff(unrolled.peak_bytes);
        prop_assert!(apart <= 16 * batch * seq, "{:?} {:?}", folded.memory, unrolled.memory);
        prop_assert!((folded.reserved_bytes as f64 / unrolled.reserved_bytes as f64 - 1.0).abs() < 0.15);
    }

    #[test]
    fn parallel_training_passes_the_audit(
        (tp, pp, dp) in (0..2u32, 0..3u32, 0..2u32),
        chunks in 1..3u64, rounds in 1..10u64, zero in 0..4u64, is_tied: bool, overlaps_sends: bool,
        base in prop::sample::select(vec!["eager", "megatron", "nanotron"]),
        recompute in prop::sample::select(vec!["none", "full"]),
    ) {
        let [tp, pp, dp] = [tp, pp, dp].map(|power| 1u64 << power);
        let runtime = format!("base = '{base}'\noverlaps_sends = {overlaps_sends}");
        let simulator = simulator_with(&[("model", &config(9, is_tied).to_string()), ("stack", &runtime)]);
        let chunks = if pp > 1 { chunks } else { 1 };
        let scenario = with_flags("model", &format!(
            "train seq=1024 cluster={}xa100-sxm-80gb runtime=stack recompute={recompute} tp={tp} pp={pp} zero={zero} \
            virtual-stages={chunks} global-batch={}", tp * pp * dp, rounds * pp * dp
        ));
        let trace = audited(&simulator, &scenario);
        let report = simulator.evaluate(&scenario).unwrap().report;
        prop_assert_eq!(trace.duration.seconds(), report.step_seconds);
        let job = simulator.job(&scenario).unwrap();
        let mut plan = TrainingPlan::new(&simulator.compiler, &job, job.training().unwrap()).unwrap();
        prop_assert!(plan.least_time() <= trace.duration);
        prop_assert!(plan.least_required_bytes(u64::MAX) <= report.fullest_device().unwrap().required_bytes);
    }

        #[test]
    fn schedules_and_offload_pass_the_audit(
        (pp, dp) in (0..3u32, 0..3u32), rounds in 1..9u64, zero in 0..4u64, is_tied: bool, recomputed in 1..10u64,
        schedule in prop::sample::select(vec!["1f1b", "zb-1p", "zb-2p", "dualpipe"]),
        offload in prop::sample::select(vec!["none", "activations", "optimizer", "weights,gradients,optimizer"]),
        method in prop::sample::select(vec!["sft", "dpo"]),
    ) {
        let [pp, dp] = [pp, dp].map(|power| 1u64 << power);
        let (schedule, passes) = if pp > 1 { (schedule, (rounds + 1) * pp) } else { ("1f1b", rounds.min(2)) };
        let simulator = simulator_with(&[("model", &config(9, is_tied).to_string())]);
        let scenario = with_flags("model", &format!(
            "train seq=512 cluster={}xa100-sxm-80gb pp={pp} zero={zero} shard-group=2 schedule={schedule} \
            offload={offload} method={method} recompute-layers={recomputed} global-batch={}", pp * dp, passes * dp
        ));
        let trace = audited(&simulator, &scenario);
        let job = simulator.job(&scenario).unwrap();
        let plan = TrainingPlan::new(&simulator.compiler, &job, job.training().unwrap()).unwrap();
        prop_assert!(plan.least_time() <= trace.duration);
    }

    #[test]
    fn generation_passes_the_audit(
        (tp, pp) in (1..3u64, 1..4u64), batch in 1..5u64, prompt in 1..700u64, output in 1..60u64,
    ) {
        let files = [("model", &*config(3, false).to_string()), ("stack", "base = 'vllm'\nstep_tokens = 256")];
        let flags = format!(
            "cluster={}xl4 runtime=stack tp={tp} pp={pp} batch={batch} prompt={prompt} output={output}", tp * pp
        );
        audited(&simulator_with(&files), &with_flags("model", &flags));
    }

    #[test]
    fn graph_files_pass_the_audit(pp in 1..3u64, dp in 1..3u64, passes in 1..9u64, zero in prop::option::of(0..4u64)) {
        let training = zero.map(|stage| format!("train zero={stage}")).unwrap_or_default();
        let flags = format!(
            "cluster={}xt4 runtime=stack pp={pp} batch=2 global-batch={} {training}", pp * dp, 2 * dp * passes
        );
        let simulator = simulator_with(&[("stack", "base = 'eager'\nbucket_size = '1 KiB'")]);
        audited(&simulator, &with_flags("datasets/fixtures/whisper_tiny_encoder.onnx", &flags));
    }
}
