use proptest::prelude::*;
use serde_json::json;

use crate::import::Model;
use crate::import::transformer::Architecture;
use crate::scenario::Event;
use crate::testing::random::seeded;
use crate::units::Picos;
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
    fn a_replay_ends_with_the_step_and_reaches_each_peak(
        (tp, pp, dp) in (0..2u32, 0..3u32, 0..2u32),
        chunks in 1..3u64, rounds in 1..6u64, zero in 0..4u64, is_tied: bool,
        runtime in prop::sample::select(vec!["eager", "megatron", "nanotron"]),
        recompute in prop::sample::select(vec!["none", "full"]),
    ) {
        let [tp, pp, dp] = [tp, pp, dp].map(|power| 1u64 << power);
        let file = written(&config(9, is_tied));
        let flags = [("cluster", format!("{}xa100-sxm-80gb", tp * pp * dp)),
            ("runtime", runtime.into()), ("recompute", recompute.into()),
            ("tp", tp.to_string()), ("pp", pp.to_string()), ("zero", zero.to_string()), ("seq", "1024".into()),
            ("virtual-stages", if pp > 1 { chunks } else { 1 }.to_string()),
            ("global-batch", (rounds * pp * dp).to_string())];
        let (simulator, scenario) = (Simulator::new(), scenario(file.path().to_str().unwrap(), &flags));
        let simulation = simulator.evaluate(&scenario).unwrap();
        let (mut end, mut peaks) = (Picos::ZERO, vec![0; pp as usize]);
        let mut busy_until = std::collections::HashMap::new();
        simulation.replay.unroll(&mut |event| match event {
            Event::Node { place, run, live, .. } => {
                (end, peaks[place]) = (end.max(run.end), live.total().max(peaks[place]));
                if run.end > run.start {
                    let free_at = busy_until.insert((place, run.slot.lane), run.end).unwrap_or_default();
                    assert!(free_at <= run.start, "{} overlaps", run.node.name);
                }
            }
            Event::Traffic(traffic) => end = end.max(traffic.end),
            Event::Host { .. } => {}
        }).unwrap();
        let (report, step) = (&simulation.report, simulator.training_step(&scenario).unwrap());
        prop_assert_eq!(end.seconds(), report.step_seconds);
        prop_assert_eq!(peaks, report.devices.iter().map(|device| device.peak_bytes as i64).collect::<Vec<_>>());
        let parts: f64 = report.time.parts().map(|(_, seconds)| seconds).sum();
        prop_assert!((parts / report.step_seconds - 1.0).abs() < 1e-9);
        prop_assert!(step.least_time() <= end);
        prop_assert!(step.least_required_bytes(u64::MAX) <= report.fullest_device().unwrap().required_bytes);
    }
}
