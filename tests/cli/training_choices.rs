//! Offload, sharding, schedules, methods and budgets. Each is checked by worked arithmetic or an invariant.

use serde_json::Value;

use crate::support::{assert_close, json, number, refuses};

const PARAMETERS: f64 = 8_030_261_248.0;
const PER_LAYER: f64 = 218_112_000.0;

fn llama(flags: &str) -> Value {
    json(&format!("run llama-3-8b --train --seq 2048 --capacity 0 {flags}"))
}

fn held(report: &Value, place: &str, kind: &str) -> f64 {
    number(report, &format!("/{place}/0/memory/{kind}_bytes"))
}

fn step(report: &Value) -> f64 {
    number(report, "/step_seconds")
}

#[test]
fn what_is_offloaded_moves_to_the_host_and_crosses_its_link() {
    let plan = "--cluster h100-sxm --runtime hf-deepspeed --zero 3 --recompute full";
    let (kept, moved) = (
        llama(plan),
        llama(&format!("{plan} --offload weights,gradients,optimizer")),
    );
    assert_eq!(kept["hosts"].as_array().map(Vec::len), Some(0));
    assert_eq!(held(&moved, "devices", "optimizer"), 0.0);
    // Narrow weights and gradients, and four tensors in fp32.
    assert_eq!(number(&moved, "/hosts/0/required_bytes"), 20.0 * PARAMETERS);
    // The weights cross twice, at no more than 64 GB/s.
    assert!(step(&moved) > 4.0 * PARAMETERS / 64e9 && step(&moved) > step(&kept));

    let tight = llama(&format!("{plan} --offload optimizer --host-memory 32GiB"));
    assert_eq!(
        (&tight["fits"], &tight["devices"][0]["fits"]),
        (&false.into(), &true.into())
    );
    assert!(tight["fixes"][0]["change"].as_str().unwrap().contains("host"));
}

#[test]
fn the_stages_in_one_machine_share_its_memory() {
    let plan = "--runtime megatron --offload optimizer --pp 8 --global-batch 8 --cluster";
    let report = llama(&format!("{plan} 8xh100-sxm"));
    assert_eq!(report["hosts"].as_array().map(Vec::len), Some(1));
    assert_eq!(number(&report, "/hosts/0/required_bytes"), 16.0 * PARAMETERS);
    assert_eq!(
        llama(&format!("{plan} 32xh100-sxm"))["hosts"].as_array().map(Vec::len),
        Some(4)
    );
}

#[test]
fn a_graph_file_offloads_its_activations_bucket_by_bucket() {
    let line = "run datasets/fixtures/resnet50.pb --train --cluster a10g --batch 32 --offload";
    let [kept, moved] =
        ["none", "activations"].map(|what| number(&json(&format!("{line} {what}")), "/devices/0/peak_bytes"));
    assert!(moved < kept / 2.0, "{moved} {kept}");
}

#[test]
fn offloaded_checkpoints_are_one_hidden_state_for_each_layer() {
    let plan = "--cluster h100-sxm --lora 8 --recompute full";
    let (kept, moved) = (llama(plan), llama(&format!("{plan} --offload activations")));
    let hidden_state = 2048.0 * 4096.0 * 2.0;
    assert_close(held(&moved, "hosts", "activations"), 32.0 * hidden_state, 0.04);
    let saved = number(&kept, "/devices/0/peak_bytes") - number(&moved, "/devices/0/peak_bytes");
    assert_close(saved, 31.0 * hidden_state, 0.04);
}

#[test]
fn an_update_within_the_backward_pass_holds_few_gradients() {
    let plan = "--cluster h100-sxm --runtime compiled --master-weights none --optimizer sgd --recompute full";
    let peak = |flags: &str| number(&llama(&format!("{plan} {flags}")), "/devices/0/peak_bytes");
    assert!(peak("") > 4.0 * PARAMETERS && peak("--overlap optimizer") < 2.5 * PARAMETERS);
}

#[test]
fn gradients_and_moments_have_the_sizes_of_their_types() {
    let plan = "--cluster h100-sxm --runtime megatron";
    let narrow = llama(&format!("{plan} --gradient-precision bf16"));
    assert_eq!(held(&narrow, "devices", "gradients"), 2.0 * PARAMETERS);
    // The layers' matrices have one moment in place of two.
    let muon = llama(&format!("{plan} --optimizer muon"));
    let matrices = 32.0 * (PER_LAYER - 2.0 * 4096.0);
    assert_eq!(held(&muon, "devices", "optimizer"), 12.0 * PARAMETERS - 4.0 * matrices);
    assert!(step(&muon) > step(&llama(plan)));
}

#[test]
fn recomputing_half_of_the_layers_lies_halfway() {
    let figures = |flags: &str| {
        let report = llama(&format!("--cluster h100-sxm --runtime megatron {flags}"));
        [
            step(&report),
            held(&report, "devices", "activations"),
            held(&report, "devices", "weights"),
        ]
    };
    let [none, half, all] = ["", "--recompute-layers 16", "--recompute-layers 32"].map(figures);
    (0..3).for_each(|figure| assert_close(half[figure], (none[figure] + all[figure]) / 2.0, 0.01));
    assert_eq!(all, figures("--recompute full"));
    refuses("run llama-3-8b --train --recompute-layers 33", "32 layers");
}

#[test]
fn a_shard_group_bounds_the_sharding_and_keeps_gathers_in_a_node() {
    let plan = "--cluster 64xh100-sxm --network 25Gbit/s --runtime megatron --zero 3";
    let (whole, grouped) = (llama(plan), llama(&format!("{plan} --shard-group 8")));
    assert_eq!(held(&grouped, "devices", "optimizer"), 12.0 * PARAMETERS / 8.0);
    assert!(step(&grouped) < step(&whole));
    refuses(&format!("run llama-3-8b --train {plan} --shard-group 24"), "8, 16, 32");
}

#[test]
fn schedules_trade_memory_for_their_bubble() {
    let plan = "--cluster 8xh100-sxm --runtime torchtitan --pp 8 --global-batch 32 --schedule";
    let [plain, once, twice, dual] =
        ["1f1b", "zb-1p", "zb-2p", "dualpipe"].map(|name| llama(&format!("{plan} {name}")));
    let bubble = |report: &Value| number(report, "/time/bubble_seconds");
    assert!(bubble(&plain) > bubble(&once) && bubble(&once) > bubble(&twice) && bubble(&plain) > bubble(&dual));
    let activations = |report: &Value| held(report, "devices", "activations");
    assert_close(activations(&twice) / activations(&plain), 15.0 / 8.0, 0.1);
    assert!(held(&dual, "devices", "optimizer") > 1.9 * held(&plain, "devices", "optimizer"));
    for other in [&once, &twice, &dual] {
        assert_close(number(other, "/matmul_flops"), number(&plain, "/matmul_flops"), 1e-9);
    }
    refuses(
        "run llama-3-8b --train --cluster 8xh100-sxm --pp 8 --schedule dualpipe",
        "at least 16",
    );
}

#[test]
fn the_embedding_and_the_loss_count_as_layers() {
    let report = json(
        "run llama-3.1-405b --train --seq 512 --global-batch 16 --cluster 128xh100-sxm --capacity 0 --tp 8 --pp 16 --virtual-stages 8 --runtime megatron-core",
    );
    let weights = |stage: usize| number(&report, &format!("/devices/{stage}/memory/weights_bytes"));
    assert!((2..15).all(|stage| weights(stage) == weights(1)) && weights(0) < weights(1) && weights(15) < weights(1));
}

#[test]
fn a_pair_goes_through_the_policy_and_forward_through_its_reference() {
    let plan = "--cluster h100-sxm --runtime megatron --method";
    let [plain, pairs, rollouts] = ["sft", "dpo", "grpo --rollouts 4"].map(|name| llama(&format!("{plan} {name}")));
    assert_close(
        number(&pairs, "/matmul_flops") / number(&plain, "/matmul_flops"),
        8.0 / 3.0,
        1e-9,
    );
    assert_eq!(held(&pairs, "devices", "weights"), 4.0 * PARAMETERS);
    assert_close(number(&pairs, "/samples_per_second") * step(&pairs), 1.0, 1e-9);
    let generated = json("run llama-3-8b --cluster h100-sxm --batch 4 --prompt 1024 --output 1024");
    let trained = llama(&format!("{plan} sft --batch 4"));
    assert_close(step(&rollouts), step(&generated) + step(&trained), 1e-3);
}

#[test]
fn a_budget_counts_epochs_checkpoints_and_failures() {
    let plan = "--cluster 64xh100-sxm --runtime megatron --tp 2 --zero 1 --samples 3200 --epochs 2.5";
    let (plain, failing) = (llama(plan), llama(&format!("{plan} --mtbf 1000h --storage 1GB/s")));
    assert_eq!(number(&plain, "/budget/steps"), 250.0);
    assert_eq!(number(&plain, "/budget/tokens"), 8000.0 * 2048.0);
    assert_close(number(&failing, "/budget/checkpoint_bytes"), 12.0 * PARAMETERS, 1e-3);
    let goodput = number(&failing, "/budget/goodput");
    // Young: the square root of twice 96 s over 56,250 s goes to checkpoints and lost work, and 696 s to each restart.
    assert_close(goodput, 1.0 - 0.0585 - 0.0124, 0.005);
    assert_close(
        number(&failing, "/budget/days") * goodput,
        number(&plain, "/budget/days"),
        1e-9,
    );
}

#[test]
fn the_default_stack_does_not_follow_the_plan() {
    for plan in ["", "--tp 2", "--pp 2"] {
        assert_eq!(
            llama(&format!("--cluster 8xh100-sxm {plan}"))["scenario"]["runtime"],
            "eager"
        );
    }
}

#[test]
fn dropout_makes_each_adapter_save_a_mask() {
    let saved = |dropout: &str| {
        let flags = "--train --lora 8 --lora-targets q --seq 1024 --runtime hf-trainer --cluster h100-sxm";
        number(
            &json(&format!("run llama-3.2-1b {flags} --lora-dropout {dropout}")),
            "/devices/0/peak_bytes",
        )
    };
    // PEFT saves a copy of the input in any case. A mask has one byte for each element, in 16 layers.
    assert_eq!(saved("0.05") - saved("0"), 16.0 * 1024.0 * 2048.0);
}

#[test]
fn a_shifted_copy_makes_fourteen_bytes_for_each_logit() {
    let peak = |runtime: &str| {
        let flags = "--train --lora 8 --recompute full --seq 8192 --loss plain --cluster h100-sxm";
        number(
            &json(&format!("run llama-3.2-1b {flags} --runtime {runtime}")),
            "/devices/0/peak_bytes",
        )
    };
    // The narrow logits and three wide copies in the forward pass, against three wide ones in the backward pass.
    let more = (peak("hf-trainer@4.48") - peak("hf-trainer@4.49")) / (8192.0 * 128_256.0);
    assert!((more - 2.0).abs() < 0.1, "{more}");
}

#[test]
fn learned_routing_is_never_faster_than_even_routing() {
    for seq in [1000, 2048, 3000] {
        let plan = format!(
            "run qwen3-30b-a3b --train --seq {seq} --cluster 8xh100-sxm --ep 8 --runtime megatron-core --capacity 0"
        );
        assert!(step(&json(&format!("{plan} --routing learned"))) > step(&json(&format!("{plan} --routing even"))));
    }
}

/// IBM's fms-acceleration measured 20.7 GB with PEFT's preparation, and 16.4 GB without it.
#[test]
fn preparing_for_four_bits_widens_the_checkpoints() {
    let peak = |master: &str| {
        let plan = "--seq 4096 --batch 4 --recompute full --lora 16 --lora-targets q,k,v,o --weight-precision nf4";
        let stack = "--runtime hf-trainer@2024-11 --cluster a100-sxm-80gb";
        number(
            &json(&format!(
                "run mistral-7b --train {plan} {stack} --master-weights {master}"
            )),
            "/devices/0/peak_bytes",
        )
    };
    assert!((peak("fp32") / 20.7e9 - 1.0).abs() < 0.05 && (peak("none") / 16.4e9 - 1.0).abs() < 0.05);
}
