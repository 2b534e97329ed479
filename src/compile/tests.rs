//! The passes within a block, on models small enough to work out by hand.

use serde_json::{Value, json};

use crate::error::Result;
use crate::graph::{Attribute, Attributes, DType, Op, Role, Tensor};
use crate::report::{NodeReport, Phase};
use crate::testing::Rig;
use crate::{Report, Scenario, Simulator};

const HIDDEN: u64 = 512;
const INNER: u64 = 1536;
const WORDS: u64 = 32_768;
const TOKENS: u64 = 4096;
const LAYERS: u64 = 2;
/// Four heads of 64.
const KEYS: u64 = 256;
const LOGITS: u64 = TOKENS * WORDS;
const MIB: f64 = (1 << 20) as f64;

struct Case {
    config: Value,
    profile: String,
}

fn dense() -> Case {
    Case {
        config: json!({
            "model_type": "llama", "hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": WORDS,
            "num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": LAYERS,
            "max_position_embeddings": TOKENS, "tie_word_embeddings": false,
        }),
        profile: "format = 1\norder = 'program'\n".to_owned(),
    }
}

/// Two of eight experts.
fn mixture() -> Case {
    dense().with(json!({ "model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2 }))
}

impl Case {
    fn with(mut self, keys: Value) -> Self {
        let config = self.config.as_object_mut().unwrap();
        config.extend(keys.as_object().unwrap().clone());
        self
    }

    fn runtime(mut self, keys: &str) -> Self {
        self.profile += &format!("{keys}\n");
        self
    }

    fn try_run(&self, flags: &str) -> Result<Report> {
        let folder = tempfile::tempdir().unwrap();
        let (config, runtime) = (folder.path().join("config.json"), folder.path().join("own.toml"));
        std::fs::write(&config, self.config.to_string()).unwrap();
        std::fs::write(&runtime, &self.profile).unwrap();
        let mut scenario = Scenario::new(config).with("runtime", runtime.display())?;
        let usual = format!("train nodes cluster=h100-sxm seq={TOKENS} master-weights=none optimizer=sgd");
        for pair in usual.split_whitespace().chain(flags.split_whitespace()) {
            let (flag, value) = pair.split_once('=').unwrap_or((pair, "true"));
            scenario = scenario.with(flag, value)?;
        }
        Ok(Simulator::new().run(&scenario)?.report().clone())
    }

    fn run(&self, flags: &str) -> Report {
        self.try_run(flags).unwrap()
    }

    fn help(&self, flags: &str) -> String {
        self.try_run(flags).unwrap_err().help().unwrap().to_owned()
    }
}

fn nodes<'a>(report: &'a Report, op: &'a str) -> impl Iterator<Item = &'a NodeReport> {
    report.nodes.iter().flatten().filter(move |node| node.op == op)
}

/// The bytes that the nodes of one op move in a step.
fn traffic(report: &Report, op: &str) -> u64 {
    nodes(report, op).map(|node| node.bytes * node.runs).sum()
}

fn peak(report: &Report) -> u64 {
    report.devices[0].peak_bytes
}

fn recomputed_flops(report: &Report, op: &str) -> f64 {
    let again = nodes(report, op).filter(|node| node.phase == Phase::Recompute);
    again.map(|node| node.flops).sum()
}

/// The elements of the weights whose names have this in them.
fn weights(report: &Report, part: &str) -> u64 {
    let named = nodes(report, "Weight").filter(|node| node.name.contains(part));
    named
        .map(|node| node.outputs[0].shape.iter().product::<u64>() * node.runs)
        .sum()
}

#[test]
fn each_loss_holds_its_own_copies_of_the_logits() {
    let reports =
        ["plain", "fused", "chunked", "fused-linear"].map(|kind| dense().run(&format!("loss={kind} fused-kernels")));
    // Bytes for each logit. Plain: three wide tensors. Fused: a wide one and a narrow one. Chunked: a narrow one, and an
    // eighth of three wide ones. The fused layer's chunks are negligible, but its peak has the layer's gradient.
    let base = peak(&reports[0]) as f64 - 12.0 * LOGITS as f64;
    for (report, bytes) in reports.iter().zip([12.0, 6.0, 2.0 + 12.0 / 8.0, 0.0]) {
        let excess = peak(report) as f64 - base - bytes * LOGITS as f64;
        assert!(
            (-8.0 * MIB..72.0 * MIB).contains(&excess),
            "{} MiB beyond {bytes} bytes a logit",
            excess / MIB
        );
        assert_eq!(report.matmul_flops, reports[0].matmul_flops);
    }
}

#[test]
fn a_fused_output_layer_reads_its_weights_for_each_chunk() {
    let report = dense().run("loss=fused-linear");
    let head = nodes(&report, "Linear").last().unwrap();
    let chunks = WORDS / HIDDEN;
    assert_eq!(head.bytes, 2 * (TOKENS * HIDDEN + chunks * WORDS * HIDDEN + LOGITS));
}

#[test]
fn capping_saves_one_more_narrow_copy_unless_the_loss_is_fused() {
    let gemma = |cap: Value| dense().with(json!({ "model_type": "gemma2", "final_logit_softcapping": cap }));
    let extra = |flags| peak(&gemma(json!(30.0)).run(flags)) - peak(&gemma(Value::Null).run(flags));
    assert_eq!([extra("loss=plain"), extra("loss=fused")], [2 * LOGITS, 0]);
}

#[test]
fn a_profile_of_format_1_still_chooses_the_fused_loss() {
    assert_eq!(dense().runtime("fused_loss = true").run("").scenario["loss"], "fused");
    assert_eq!(dense().run("").scenario["loss"], "plain");
}

#[test]
fn a_fused_norm_is_one_kernel_of_seven() {
    let kernels = |flags| nodes(&dense().run(flags), "RMSNorm").count();
    assert_eq!(
        [kernels("fused-kernels=true"), kernels("fused-kernels=false")],
        [3, 3 * 7]
    );
}

#[test]
fn targets_get_the_parameters_that_peft_counts() {
    let (square, thin, wide) = (2 * HIDDEN, HIDDEN + KEYS, HIDDEN + INNER);
    for (case, targets, sides) in [
        (dense(), "q,v", LAYERS * (square + thin)),
        (dense(), "o,mlp", LAYERS * (square + 3 * wide)),
        (dense(), "all", LAYERS * (2 * square + 2 * thin + 3 * wide)),
        (dense(), "head", HIDDEN + WORDS),
        (mixture(), "experts", LAYERS * 8 * 3 * wide),
        (
            mixture().runtime("peft_adapters = true"),
            "experts",
            LAYERS * 8 * 3 * wide,
        ),
        (dense().runtime("fusion = 'pairs'"), "k", LAYERS * thin),
    ] {
        let report = case.run(&format!("lora=8 lora-targets={targets}"));
        assert_eq!(weights(&report, "lora_"), 8 * sides, "{targets}");
    }
}

#[test]
fn embeddings_are_trained_in_full() {
    let state = |targets: &str| {
        let report = dense().run(&format!("lora=8 lora-targets={targets} optimizer=momentum"));
        report.devices[0].memory.optimizer_bytes
    };
    assert_eq!(state("q,embeddings") - state("q"), 2 * 2 * WORDS * HIDDEN);
}

#[test]
fn bitsandbytes_leaves_experts_wide_and_widens_the_rest_for_each_product() {
    let flags = "lora=8 weight-precision=nf4";
    let held = |case: Case| case.run(flags).devices[0].memory.weights_bytes;
    let experts = LAYERS * 8 * 3 * HIDDEN * INNER;
    let extra = held(mixture().runtime("quantizes_experts = false")) - held(mixture());
    assert_eq!(extra, 2 * experts - DType::Nf4.bytes(experts));

    // Seven matrices, each way.
    let report = dense().runtime("separate_widening = true").run(flags);
    let buffers: Vec<u64> = nodes(&report, "Dequantize").map(|node| node.outputs[0].bytes).collect();
    assert_eq!((buffers.len(), buffers.iter().max()), (14, Some(&(2 * HIDDEN * INNER))));
}

#[test]
fn each_mode_recomputes_its_own_products() {
    let (square, thin, wide) = (HIDDEN * HIDDEN, HIDDEN * KEYS, HIDDEN * INNER);
    for (mode, elements, has_attention) in [
        ("full", 2 * square + 2 * thin + 3 * wide, true),
        // The second, fourth and sixth products: k, o and up.
        ("ops", thin + square + wide, false),
        ("mlp", 3 * wide, false),
        ("projection", square + 2 * thin, false),
        ("attention", 0, true),
        ("norm,activation", 0, false),
    ] {
        let report = dense().runtime("fusion = 'pairs'").run(&format!("recompute={mode}"));
        assert_eq!(
            recomputed_flops(&report, "Linear"),
            (2 * TOKENS * elements) as f64,
            "{mode}"
        );
        assert_eq!(recomputed_flops(&report, "Attention") > 0.0, has_attention, "{mode}");
    }
    let early = dense().runtime("stops_recompute_early = true").run("recompute=full");
    assert_eq!(
        recomputed_flops(&early, "Linear"),
        (2 * TOKENS * (2 * square + 2 * thin + 2 * wide)) as f64
    );
}

#[test]
fn a_dropped_result_is_not_saved() {
    let held = |mode: &str| peak(&dense().run(&format!("fused-kernels recompute={mode}")));
    assert_eq!(held("none") - held("activation"), LAYERS * 2 * TOKENS * INNER);
    assert_eq!(held("none") - held("mlp"), LAYERS * 3 * 2 * TOKENS * INNER);
    // Each layer has two, the head has one, and each has a statistic in fp32.
    assert_eq!(
        held("none") - held("norm"),
        (2 * LAYERS + 1) * TOKENS * (2 * HIDDEN + 4)
    );
}

#[test]
fn narrow_weights_are_cast_or_cached_with_their_transposes() {
    let matrices = LAYERS * (2 * HIDDEN * HIDDEN + 2 * HIDDEN * KEYS + 3 * HIDDEN * INNER);
    let run = |source: &str, flags: &str| {
        let case = dense().runtime(&format!("narrow_weights = '{source}'\ndelayed_scaling = true"));
        case.run(&format!("precision=fp8 {flags}"))
    };
    let held = |source, flags| run(source, flags).devices[0].memory.weights_bytes;
    assert_eq!(held("cached", "") - held("primary", ""), 2 * matrices);
    assert_eq!(held("cached", "cluster=b200-sxm") - held("primary", ""), matrices);
    // Two bytes in and one out, for each of the two passes.
    let casting = |source| traffic(&run(source, ""), "Quantize");
    assert_eq!(casting("cast") - casting("primary"), 2 * 3 * matrices);
    let ranges = |report: Report| {
        nodes(&report, "Quantize")
            .filter(|node| node.name.ends_with("/range"))
            .count()
    };
    assert_eq!(ranges(run("cast", "")), 0);
    assert!(ranges(dense().run("precision=fp8")) > 0);
}

#[test]
fn overlap_hides_traffic_and_keeps_the_work() {
    let wide = json!({ "hidden_size": 8192, "intermediate_size": 28_672, "num_attention_heads": 64 });
    for (case, plan, hidden) in [
        (dense().with(wide.clone()), "tp=4 sequence-parallel", "tp"),
        (dense().with(wide.clone()), "tp=4 sequence-parallel precision=fp8", "tp"),
        (mixture().with(wide), "ep=4", "ep"),
    ] {
        let case = case.runtime("fusion = 'pairs'");
        let run = |overlap| case.run(&format!("cluster=4xh100-sxm {plan} global-batch=256 overlap={overlap}"));
        let (exposed, overlapped) = (run("none"), run(hidden));
        assert!(
            overlapped.time.communication_seconds < 0.4 * exposed.time.communication_seconds,
            "{plan}"
        );
        assert!(overlapped.step_seconds < exposed.step_seconds, "{plan}");
        let flops = |report: &Report| {
            report
                .ops
                .iter()
                .filter(|op| op.op.starts_with("Linear"))
                .map(|op| op.flops)
                .sum::<f64>()
        };
        assert_eq!(flops(&overlapped), flops(&exposed), "{plan}");
    }
}

#[test]
fn a_ring_sends_each_block_of_keys_to_every_other_rank() {
    let flags = "cluster=4xh100-sxm cp=4";
    let (ring, gathered) = (dense().runtime("ring_context = true").run(flags), dense().run(flags));
    // Keys and values, in two bytes; on the way back they go again, with their gradients.
    let block = 2 * 2 * KEYS * TOKENS / 4;
    assert_eq!(traffic(&ring, "send_recv"), LAYERS * 3 * (block + 2 * block));
    assert_eq!(traffic(&ring, "all_gather"), 0);
    let flops = |report: &Report| nodes(report, "Attention").map(|node| node.flops).sum::<f64>();
    assert_eq!(flops(&ring), flops(&gathered));
}

#[test]
fn a_token_crosses_to_each_node_once() {
    let sent = |keys: &str, flags: &str| {
        let report = mixture()
            .runtime(keys)
            .run(&format!("cluster=8xh100-sxm per-node=4 ep=8 {flags}"));
        traffic(&report, "all_to_all") as f64 / (LAYERS * 4 * TOKENS * HIDDEN) as f64
    };
    // Bytes for each feature of a token, in one exchange.
    assert_eq!(sent("", ""), 2.0 * 2.0);
    assert!((sent("dispatches_by_node = true", "") - 2.0 * (1.0 + 4.0 / 7.0)).abs() < 1e-4);
    assert_eq!(
        sent("narrow_dispatch = true", "precision=fp8"),
        2.0 * (2.0 + 132.0 / 128.0) / 2.0
    );
    // The largest of eight normal draws is 1.42.
    assert!((sent("routing_spread = '10%'", "routing=learned") - 4.0 * 1.142).abs() < 0.01);
}

#[test]
fn ranks_that_share_an_expert_gather_its_tokens() {
    let run = |split: u64| {
        mixture().run(&format!(
            "cluster=8xh100-sxm tp=2 sequence-parallel ep=4 expert-tp={split}"
        ))
    };
    let (whole, shared) = (run(1), run(2));
    assert_eq!(weights(&whole, "experts_"), LAYERS * 2 * 3 * HIDDEN * INNER);
    assert_eq!(weights(&shared, "experts_"), LAYERS * 3 * HIDDEN * INNER);
    // Each rank sends its half of the sequence to two experts, in two bytes.
    for report in [&whole, &shared] {
        assert_eq!(
            traffic(report, "all_to_all"),
            LAYERS * 4 * (TOKENS / 2) * 2 * HIDDEN * 2
        );
    }
    assert!(nodes(&whole, "all_gather").all(|node| !node.name.contains("dispatch")));
    assert!(nodes(&shared, "all_gather").any(|node| node.name.contains("dispatch")));
}

#[test]
fn a_prediction_layer_adds_a_layer_a_projection_and_a_loss() {
    let case = dense().with(json!({ "num_nextn_predict_layers": 1 }));
    let deeper = dense().with(json!({ "num_hidden_layers": LAYERS + 1 })).run("");
    let (with, without) = (case.run("multi-token"), case.run(""));
    let more = 6 * TOKENS * (2 * HIDDEN * HIDDEN + WORDS * HIDDEN);
    assert!((with.matmul_flops / (deeper.matmul_flops + more as f64) - 1.0).abs() < 1e-9);
    assert!(without.guesses.iter().any(|guess| guess.subject == "multi-token"));
    assert_eq!(
        nodes(&with, "CrossEntropy").count(),
        2 * nodes(&without, "CrossEntropy").count()
    );
    assert!(case.run("multi-token cluster=2xh100-sxm pp=2 loss=fused-linear").fits);
}

#[test]
fn a_sparse_table_has_a_gradient_for_the_rows_that_were_read() {
    let gradient_bytes = |sparse: i64| {
        let rig = Rig::of(move |builder| {
            let table = builder.given("table", Role::Weight, Tensor::new(DType::Fp32, [100_000, 16]));
            let ids = builder.given("ids", Role::Input, Tensor::new(DType::Int64, [32]));
            let rows = builder.op("rows", Op::Gather, &[table, ids], Tensor::new(DType::Fp32, [32, 16]));
            builder.newest().details.attributes =
                Some(Attributes(vec![("sparse".into(), Attribute::Int(sparse))]).into());
            vec![rows]
        });
        let rig = rig.flag("cluster", "h100-sxm").flag("train", true);
        let report = rig.runtime("preallocates_gradients = true").report();
        report.devices[0].memory.gradients_bytes
    };
    // The buffer, and at most one new gradient beside it.
    assert!((32 * 16 * 4..=2 * 32 * 16 * 4).contains(&gradient_bytes(1)));
    assert!(gradient_bytes(0) >= 100_000 * 16 * 4);
}

#[test]
fn what_cannot_be_built_is_refused_with_what_can() {
    assert_eq!(dense().help("lora-targets=q"), "add --lora RANK");
    assert_eq!(
        dense().help("lora=8 lora-targets=experts"),
        "choose other --lora-targets, or drop --lora"
    );
    assert_eq!(dense().help("routing=learned"), "drop it");
    assert_eq!(dense().help("multi-token"), "drop it");
    assert_eq!(dense().help("recompute=norms"), "did you mean `norm`?");
    assert_eq!(
        mixture().help("cluster=8xh100-sxm tp=4 ep=4 expert-tp=4"),
        "--expert-tp can be 1, 2"
    );
}
