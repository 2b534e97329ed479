//! Other tools' configs and command lines, in and out.

use dryfit::Simulator;
use dryfit::api::{Monitor, Request};
use serde_json::{Value, json};

use crate::support::{Folder, Ran, assert_close, json, number, refuses, run, run_args};

const AXOLOTL: &str = "base_model: meta-llama/Llama-3.2-1B\nsequence_len: 1024\nmicro_batch_size: 2\n\
    gradient_accumulation_steps: 4\nsample_packing: true\n";
const FACTORY: &str = "model_name_or_path: Qwen/Qwen3-0.6B\ndo_train: true\nbf16: true\ncutoff_len: 512\n";
const ZERO_3: &str = r#"{"bf16": {"enabled": "auto"}, "train_micro_batch_size_per_gpu": "auto",
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}"#;
const MEGATRON: &str = "torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 4 --hidden-size 512 \
    --num-attention-heads 8 --seq-length 256 --max-position-embeddings 256 --micro-batch-size 2 --vocab-size 1024";

fn with_command(arguments: &str, line: &str) -> Ran {
    run_args(arguments.split_whitespace().chain(["--from-command", line]))
}

#[track_caller]
fn json_with(arguments: &str, line: &str) -> Value {
    let ran = with_command(&format!("{arguments} --json"), line);
    assert!(ran.code < 2, "{line}: {}", ran.stderr);
    serde_json::from_str(&ran.stdout).unwrap()
}

#[track_caller]
fn assert_settings(report: &Value, wanted: Value) {
    for (flag, value) in wanted.as_object().unwrap() {
        assert_eq!(&report["scenario"][flag], value, "{flag}");
    }
}

fn shell_line(words: &Value) -> String {
    shlex::try_join(words.as_array().unwrap().iter().map(|word| word.as_str().unwrap())).unwrap()
}

#[test]
fn an_axolotl_recipe_is_a_training_run() {
    let folder = Folder::new();
    let adapter = "adapter: qlora\nload_in_4bit: true\nlora_r: 16\nlora_target_modules: [q_proj, v_proj]\n\
        gradient_checkpointing: true\noptimizer: adamw_bnb_8bit\nmax_steps: 10\nlora_dropout: 0.05\n\
        plugins:\n  - axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin\n";
    let recipe = folder.write("tune.yaml", format!("{AXOLOTL}{adapter}"));
    let wanted = json!({ "train": true, "runtime": "hf-trainer", "seq": 1024, "batch": 2, "global-batch": 2 * 4 * 2,
        "lora": 16, "lora-targets": "q,v", "weight-precision": "nf4", "recompute": "full", "loss": "fused-linear",
        "optimizer": "adam8bit", "precision": "bf16", "samples": 160, "lora-dropout": "5%" });
    assert_settings(&json(&format!("run {recipe} --cluster 2xl4")), wanted);
    // `bf16: auto` on a device without it, and a flag over a key.
    let report = json(&format!("run --from {recipe} --cluster t4 --batch 1"));
    assert_settings(&report, json!({ "precision": "fp16", "global-batch": 4 }));
}

#[test]
fn each_tool_has_its_own_defaults() {
    let folder = Folder::new();
    let axolotl = folder.write("a.yaml", "base_model: gpt2\n");
    let wanted = json!({ "seq": 512, "batch": 1, "lora": null, "recompute": "none", "master-weights": "none" });
    assert_settings(&json(&format!("run {axolotl} --cluster l4")), wanted);
    let factory = folder.write("f.yaml", "model_name_or_path: Qwen/Qwen3-0.6B\n");
    let wanted = json!({ "seq": 2048, "batch": 8, "lora": 8, "recompute": "full", "master-weights": "fp32" });
    assert_settings(&json(&format!("run {factory} --cluster h200-sxm")), wanted);
}

#[test]
fn a_named_file_is_found_in_a_parent_folder_or_named_with_both_paths() {
    let folder = Folder::new();
    std::fs::create_dir_all(folder.path("examples/llama")).unwrap();
    let recipe = folder.write("examples/llama/tune.yaml", format!("{AXOLOTL}deepspeed: zero.json\n"));
    let line = format!("run {recipe} --cluster 4xl4");
    refuses(
        &line,
        &format!("{recipe}, line 6, `deepspeed`: there is no file zero.json"),
    );
    folder.write("zero.json", ZERO_3);
    let wanted = json!({ "runtime": "hf-deepspeed", "zero": 3, "offload": "gradients,optimizer", "global-batch": 32 });
    assert_settings(&json(&line), wanted);
}

#[test]
fn accelerate_adds_fsdp_and_the_count_of_devices() {
    let folder = Folder::new();
    let recipe = folder.write("tune.yaml", FACTORY);
    let config = "distributed_type: FSDP\nnum_processes: 4\nfsdp_config:\n  fsdp_sharding_strategy: SHARD_GRAD_OP\n";
    let config = folder.write("fsdp.yaml", config);
    let line = format!("accelerate launch --config_file {config} src/train.py {recipe} cutoff_len=256");
    assert_settings(
        &json_with("run --cluster l4", &line),
        json!({ "zero": 2, "cluster": "4xl4", "seq": 256 }),
    );
}

#[test]
fn files_can_all_be_in_memory() {
    let request = Request::new("run", [""])
        .with("from_", "tune.yaml")
        .with("cluster", "2xl4")
        .with("launch", true)
        .with_file("tune.yaml", format!("{AXOLOTL}deepspeed: configs/zero.json\n"))
        .with_file("zero.json", ZERO_3);
    let text = Simulator::new().respond(&request, &Monitor::new()).unwrap().text();
    assert!(
        text.contains("zero=3") && text.contains("axolotl train tune.yaml"),
        "{text}"
    );
}

#[test]
fn a_recipe_as_people_save_it_means_the_same() {
    let folder = Folder::new();
    let step = |bytes: Vec<u8>| {
        let report = json(&format!("run {} --cluster l4", folder.write("tune.yml", bytes)));
        number(&report, "/step_seconds")
    };
    let wide = format!("\u{feff}{AXOLOTL}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let merged = format!(
        "_sizes: &sizes\n  sequence_len: \"1024\"\n<<: *sizes\n{}",
        AXOLOTL.replace("sequence_len: 1024\n", "")
    );
    let windows = format!("\u{feff}---\n{AXOLOTL}").replace('\n', "\r\n");
    let repeated = format!("sequence_len: 64\n{AXOLOTL}");
    for untidy in [wide, merged.into(), windows.into(), repeated.into()] {
        assert_eq!(step(untidy), step(AXOLOTL.into()));
    }
}

#[test]
fn a_costly_key_is_a_guess_and_a_token_is_never_printed() {
    let folder = Folder::new();
    let keys = "tiled_mlp: true\nwandb_project: demo\nlearning_rate: 1e-4\nhub_token: hf_SECRET\nnew_key: hf_SECRET\noptimizer: lion\n  hf_SECRET\n";
    let recipe = folder.write("tune.yaml", format!("{AXOLOTL}{keys}"));
    let line = "HF_TOKEN=hf_SECRET vllm serve Qwen/Qwen3-8B --api-key -hf_SECRET more_SECRET== --hf-token=hf_SECRET --port $PORT \
        --enforce-eager > $(touch never)";
    for style in ["", "--json"] {
        let of_file = run(&format!("run {recipe} --cluster l4 --capacity 8GiB --launch {style}"));
        let of_line = with_command(&format!("run --cluster t4 --launch {style}"), line);
        for (ran, listed) in [(of_file, "`tiled_mlp`, `new_key`"), (of_line, "`--enforce-eager`")] {
            let printed = (ran.stdout + &ran.stderr)
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ");
            assert!(printed.contains(&format!("may change the cost: {listed}")), "{printed}");
            assert!(!printed.contains("SECRET") && !printed.contains("wandb"), "{printed}");
        }
    }
}

#[test]
fn a_bad_file_is_refused_with_its_line() {
    let folder = Folder::new();
    let laughs = (1..30).map(|level| {
        format!(
            "a{level}: &a{level} [{}]\n",
            vec![format!("*a{}", level - 1); 9].join(",")
        )
    });
    let long_text = format!("a: &a {}\nb: [{}]\n", "x".repeat(500_000), vec!["*a"; 90].join(","));
    for (text, naming) in [
        ("base_model: gpt2\nhub_token: hf_SECRET: [\n".to_owned(), "line 2"),
        (
            "base_model: gpt2\n\nsequence_len: long\n".to_owned(),
            "line 3, `sequence_len`: it is `long`",
        ),
        ("base_model: gpt2\nmicro_batch_size: 0\n".to_owned(), "give 1 or more"),
        (
            "base_model: https://me:SECRET@example.org/model\n".to_owned(),
            "it is a URL",
        ),
        ("base_model: gpt2\nsequence_len: hf_SECRET\n".to_owned(), "it is `***`"),
        ("base_model: gpt2\n  hf_SECRET\n".to_owned(), "give a path"),
        ("base_model: nobody/nothing\n".to_owned(), "`base_model`"),
        ("model_name_or_path: gpt2\nuse_peft: true\n".to_owned(), "TRL"),
        ("name: ci\n".to_owned(), "not a config that dryfit knows"),
        (String::new(), "no keys"),
        (format!("a0: &a0 x\n{}", laughs.collect::<String>()), "expands too far"),
        (long_text, "expands too far"),
    ] {
        let ran = run(&format!("run {} --cluster l4", folder.write("bad.yaml", text)));
        assert!(ran.code == 2 && ran.stderr.contains(naming), "{naming}: {}", ran.stderr);
        assert!(!ran.stderr.contains("SECRET"), "{}", ran.stderr);
    }
    for (line, naming) in [
        ("vllm serve gpt2 -tp $TP", "`-tp`: variables are not expanded"),
        ("vllm serve 'gpt2", "a quote is not closed"),
        ("python serve.py", "no program that dryfit knows"),
        ("python pretrain_gpt.py --num-layers 2", "--hidden-size is missing"),
        ("vllm serve gpt2 --gpu-memory-utilization 90", "up to 1"),
    ] {
        let ran = with_command("run --cluster l4", line);
        assert!(ran.code == 2 && ran.stderr.contains(naming), "{line}: {}", ran.stderr);
    }
}

#[test]
fn each_engine_counts_its_ranks_in_its_own_way() {
    let moe = "Qwen/Qwen3-30B-A3B";
    let grouped = json!({ "tp": 2, "attention-dp": 2, "ep": 4, "step-sequences": 8, "cluster": "4xh100-sxm" });
    for (line, wanted) in [
        (format!("vllm serve {moe} -tp 2 -dp 2 -ep --max-num-seqs 8"), &grouped),
        (
            format!(
                "python3 -m sglang.launch_server --model {moe} --tp 4 --dp 2 --enable-dp-attention --ep 4 --max-running-requests 16"
            ),
            &grouped,
        ),
        (
            format!("trtllm-serve --trust_remote_code {moe} --tp_size 4 --enable_attention_dp --ep_size 4"),
            &json!({ "tp": 1, "attention-dp": 4, "ep": 4, "runtime": "tensorrt-llm" }),
        ),
        (
            "docker run --gpus all vllm/vllm-openai:latest --model Qwen/Qwen3-0.6B -dp 2 --max-model-len 8K".to_owned(),
            &json!({ "attention-dp": 1, "cluster": "2xh100-sxm", "max-model-len": 8192 }),
        ),
    ] {
        let report = json_with(
            "serving --cluster h100-sxm --concurrency 2 --prompt 32 --output 4",
            &line,
        );
        assert_settings(&report, wanted.clone());
    }
}

#[test]
fn llama_cpp_takes_its_whole_context() {
    let line = "./llama-server -hf unsloth/Qwen3-0.6B-GGUF:Q8_0 -c 4096 -np 2 -ngl 99 -ctk q8_0 -ctv q8_0";
    let report = json_with("run --cluster l4", line);
    assert_settings(
        &report,
        json!({ "weight-precision": "q8_0", "batch": 2, "gpu-layers": null }),
    );
    // 28 layers of 8 heads of 128, for keys and for values, at 34 bytes for 32.
    let bytes = 4096.0 * 28.0 * 8.0 * 128.0 * 2.0 * 34.0 / 32.0;
    assert_close(number(&report, "/devices/0/memory/kv_cache_bytes"), bytes, 1e-9);
}

#[test]
fn a_pass_of_llama_cpp_is_the_smaller_of_its_two_batches() {
    let line = |options: &str| format!("llama-server -hf unsloth/Qwen3-0.6B-GGUF:Q8_0 {options}");
    for (options, tokens) in [
        ("-b 64", 64),
        ("-b 1024", 512),
        ("-b 256 -ub 1024", 256),
        ("-ub 4096", 2048),
    ] {
        let report = json_with("run --cluster l4 --output 2", &line(options));
        assert_settings(&report, json!({ "step-tokens": tokens }));
    }
    let raised = json_with("run --cluster l4 --output 2 --step-tokens 256 --launch", &line("-b 64"));
    let edits = raised["launch"]["edits"].as_array().unwrap();
    assert!(
        edits
            .iter()
            .any(|edit| edit["key"] == "--batch-size" && edit["value"] == 256),
        "{edits:?}"
    );
}

#[test]
fn deepspeed_trains_in_fp32_unless_a_16_bit_type_is_on() {
    let folder = Folder::new();
    let config = |bf16: Value, fp16: Value| {
        let keys =
            json!({ "bf16": { "enabled": bf16 }, "fp16": { "enabled": fp16 }, "zero_optimization": { "stage": 2 } });
        folder.write("zero.json", keys.to_string())
    };
    for (bf16, fp16, precision, is_guess) in [
        (json!(false), json!(false), "fp32", true),
        (json!(false), json!("auto"), "fp16", true),
        (json!("auto"), json!("auto"), "bf16", true),
        (json!("auto"), json!(true), "fp16", false),
    ] {
        let report = json(&format!(
            "run gpt2 --seq 64 --cluster 2xl4 --from {}",
            config(bf16, fp16)
        ));
        assert_settings(&report, json!({ "precision": precision }));
        let guesses = report["guesses"].as_array().unwrap();
        assert_eq!(guesses.iter().any(|guess| guess["subject"] == "precision"), is_guess);
    }
    let (recipe, off) = (folder.write("f.yaml", FACTORY), config(json!(false), json!(false)));
    let ran = run(&format!("run {recipe} --from {off} --cluster 2xl4"));
    assert!(ran.stderr.contains("switches off bf16"), "{}", ran.stderr);
}

#[test]
fn a_tag_and_a_context_of_llama_cpp_are_never_passed_over() {
    let report = json_with(
        "run --cluster h100-sxm",
        "llama-server -hf unsloth/Qwen3-0.6B-GGUF:UD-Q8_K_XL -c 0",
    );
    assert_settings(
        &report,
        json!({ "weight-precision": "q8_0", "max-model-len": 40960, "prompt": 40960 - 256 }),
    );
    assert!(report["guesses"].to_string().contains("taken to be q8_0"));
    let ran = with_command("run --cluster l4", "llama-server -hf unsloth/Qwen3-0.6B-GGUF:Q9_Z");
    assert!(
        ran.code == 2 && ran.stderr.contains("--weight-precision"),
        "{}",
        ran.stderr
    );
}

#[test]
fn vllm_needs_room_for_its_whole_context_unless_that_is_auto() {
    let line = "vllm serve meta-llama/Llama-3.1-8B";
    for question in ["run --output 2", "serving --output 2 --concurrency 1"] {
        let question = format!("{question} --cluster rtx-4090 --launch");
        let refused = json_with(&question, line);
        let mended = shell_line(&refused["launch"]["command"]);
        assert_eq!(
            (&refused["launchable"], &mended),
            (&json!(false), &format!("{line} --max-model-len auto"))
        );
        let again = json_with(&question, &mended);
        assert_eq!(
            (&again["launchable"], &again["launch"]["edits"]),
            (&json!(true), &json!([]))
        );
        assert_eq!(shell_line(&again["launch"]["command"]), mended);
    }
}

#[test]
fn a_script_gives_the_report_of_its_one_command() {
    let (question, line) = ("run --cluster 2xl4 --output 2", "vllm serve Qwen/Qwen3-0.6B -tp 2");
    let alone = json_with(question, line);
    for script in [
        format!("{line}; echo done"),
        format!("pip install accelerate\n{line} > log 2>&1 &\nvllm bench serve --model gpt2 -tp 1"),
        format!(
            "CUDA_VISIBLE_DEVICES=0 python warm.py\n{}",
            line.replace(" -tp", "\n  -tp")
        ),
    ] {
        assert_eq!(json_with(question, &script), alone, "{script}");
    }
    let twice = json_with(question, &format!("{line}\nvllm serve gpt2 -tp 1"));
    assert_eq!(twice["scenario"], alone["scenario"]);
    assert!(twice["warnings"].to_string().contains("only one command"));
    for rest in [
        "--served-model-name\n small --max-num-seqs 8",
        "\n $EXTRA --max-num-seqs 8",
    ] {
        let cut = json_with(question, &format!("{line} {rest}"));
        assert!(cut["warnings"].to_string().contains("another command"), "{rest}");
    }
    let exported = json_with(question, &format!("export CUDA_VISIBLE_DEVICES=0\n{line}"));
    assert!(exported["warnings"].to_string().contains("CUDA_VISIBLE_DEVICES"));
}

#[test]
fn the_rest_of_a_line_changes_neither_model_nor_cluster_in_silence() {
    let line = "CUDA_VISIBLE_DEVICES=0 python -m vllm.entrypoints.openai.api_server --model Qwen/Qwen3-0.6B \
        --served-model-name a gpt2";
    let report = json_with("run --cluster 2xl4 --output 2", line);
    assert_settings(&report, json!({ "model": "Qwen/Qwen3-0.6B" }));
    assert!(report["warnings"].to_string().contains("CUDA_VISIBLE_DEVICES"));
    assert_eq!(
        with_command("run --cluster p5.4xlarge", "vllm serve Qwen/Qwen3-0.6B -tp 2").code,
        2
    );
}

#[test]
fn a_launch_keeps_overrides_and_starts_a_process_for_each_device_of_a_machine() {
    let folder = Folder::new();
    let line = format!(
        "axolotl train {} --micro-batch-size 1",
        folder.write("tune.yaml", AXOLOTL)
    );
    let edit = &json_with("run --cluster l40s --launch", &line)["launch"]["edits"][0];
    assert_eq!((&edit["key"], &edit["value"]), (&json!("micro_batch_size"), &json!(1)));
    let report = json("run gpt2 --train --seq 64 --runtime megatron-core --cluster 16xgb200 --launch");
    assert!(shell_line(&report["launch"]["command"]).contains("--nnodes 4 --nproc_per_node 4"));
}

#[test]
fn megatrons_options_describe_the_model() {
    let parameters = |more: &str| {
        number(
            &json_with("run --cluster 8xl4", &format!("{MEGATRON} {more}")),
            "/parameters",
        )
    };
    let (hidden, layers) = (512.0, 4.0);
    // The formula of Narayanan et al. (2021), and the last norm.
    let gpt = layers * (12.0 * hidden * hidden + 13.0 * hidden) + (1024.0 + 256.0) * hidden + 2.0 * hidden;
    assert_eq!(parameters("--fp16"), gpt);
    let plain = "--bf16 --swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope \
        --untie-embeddings-and-output-weights --group-query-attention --num-query-groups 2";
    let (attention, mlp) = (2.5 * hidden * hidden + 2.0 * hidden, 3.0 * hidden * 1344.0);
    let ends = 2.0 * 1024.0 * hidden + hidden;
    assert_eq!(parameters(plain), layers * (attention + mlp) + ends);
    let experts = 4.0 * (3.0 * hidden * 128.0 + hidden);
    let sparse = format!("{plain} --num-experts 4 --moe-ffn-hidden-size 128 --moe-layer-freq '([0]*1+[1]*3)'");
    assert_eq!(parameters(&sparse), layers * attention + mlp + 3.0 * experts + ends);
}

#[test]
fn a_search_gives_each_bare_device_the_lines_count() {
    let found = json_with(
        "plan --cluster l4 --cluster 2xt4 --tp 1 --cp 1 --pp 1 --top 1",
        &format!("{MEGATRON} --fp16 --global-batch-size 16"),
    );
    let clusters = ["plans", "other_clusters"].map(|list| &found[list][0]["report"]["scenario"]["cluster"]);
    assert!(
        clusters.contains(&&json!("8xl4")) && clusters.contains(&&json!("2xt4")),
        "{clusters:?}"
    );
}

#[test]
fn torchtitan_is_read_from_options_and_from_toml() {
    let line = "NGPU=2 MODULE=qwen3 CONFIG=qwen3_0_6b ./run_train.sh --training.seq_len 512 activation-checkpoint:full";
    let wanted =
        json!({ "model": "qwen3-0.6b", "seq": 512, "batch": 4, "zero": 3, "recompute": "full", "cluster": "2xl4" });
    assert_settings(&json_with("run --cluster l4", line), wanted);
    let folder = Folder::new();
    let config = "[model]\nname = 'qwen3'\nflavor = '0.6B'\n[training]\nlocal_batch_size = 1\n\
        [parallelism]\ntensor_parallel_degree = 2\n";
    let report = json(&format!(
        "run --from {} --cluster 4xl4",
        folder.write("job.toml", config)
    ));
    assert_settings(
        &report,
        json!({ "tp": 2, "sequence-parallel": true, "recompute-layers": 14, "global-batch": 2 }),
    );
}

/// Saves a launch's files in `folder`, and returns its command with their paths.
fn saved(launch: &Value, folder: &Folder) -> String {
    let mut line = shell_line(&launch["command"]);
    for (name, text) in launch["files"].as_object().unwrap() {
        line = line.replace(name, &folder.write(name, text.as_str().unwrap()));
    }
    line
}

#[test]
fn a_launch_line_reads_back_to_the_same_figures() {
    let (load, step) = ("--concurrency 4 --prompt 64 --output 8", "step_seconds");
    let training = "--train --seq 512 --batch 2 --global-batch 32";
    for (model, own) in [
        (
            "qwen3-0.6b",
            "vllm --tp 2 --precision fp8 --kv-precision fp8 --memory-fraction 0.8 --step-tokens 128",
        ),
        (
            "qwen3-30b-a3b",
            "sglang --tp 2 --attention-dp 2 --ep 4 --step-sequences 2 --step-tokens 64",
        ),
        (
            "qwen3-0.6b",
            "tensorrt-llm --pp 2 --max-model-len 512 --prefix-caching false",
        ),
        (
            "qwen3-0.6b",
            "llama-cpp --weight-precision q4_k_m --kv-precision q8_0 --step-sequences 2",
        ),
        (
            "qwen3-0.6b",
            "megatron-core --tp 2 --pp 2 --virtual-stages 2 --sequence-parallel --recompute mlp,norm",
        ),
        (
            "qwen3-0.6b",
            "megatron-core --pp 2 --zero 1 --recompute full --recompute-layers 4",
        ),
        (
            "qwen3-0.6b",
            "torchtitan --tp 2 --sequence-parallel --zero 3 --recompute ops",
        ),
        ("qwen3-0.6b", "hf-trainer --zero 3 --recompute full"),
        (
            "qwen3-0.6b",
            "hf-trainer --lora 8 --lora-targets q,v --weight-precision nf4 --loss fused-linear",
        ),
        ("qwen3-0.6b", "hf-deepspeed --zero 2 --offload optimizer,gradients"),
    ] {
        let serves = ["vllm", "sglang", "tensorrt", "llama"]
            .iter()
            .any(|name| own.starts_with(name));
        let (kept, own, figure) = match serves {
            true => (
                format!("serving {model} --cluster 4xh100-sxm {load}"),
                own.to_owned(),
                "requests_per_second",
            ),
            false => (
                format!("run {model} --cluster 4xh100-sxm"),
                format!("{own} {training}"),
                step,
            ),
        };
        let first = json(&format!("{kept} --runtime {own} --launch"));
        assert_eq!(first["launch"]["differences"], json!([]), "{own}");
        let folder = Folder::new();
        let again = json_with(&kept, &saved(&first["launch"], &folder));
        assert_eq!(again[figure], first[figure], "{own}");
    }
}

#[test]
fn megatron_is_given_the_model_that_was_simulated() {
    for model in ["gpt2", "qwen2.5-0.5b", "qwen3-30b-a3b"] {
        let first = json(&format!(
            "run {model} --train --seq 128 --runtime megatron-core --cluster b300-sxm --capacity 1TiB --launch"
        ));
        let again = json_with(
            "run --cluster b300-sxm --capacity 1TiB",
            &shell_line(&first["launch"]["command"]),
        );
        assert_close(number(&again, "/parameters"), number(&first, "/parameters"), 1e-3);
    }
}

#[test]
fn what_a_tool_cannot_be_told_is_said() {
    let line = "run qwen3-0.6b --train --seq 256 --cluster l4 --launch";
    let report = json(&format!("{line} --runtime hf-trainer --recompute ops"));
    assert!(
        report["launch"]["differences"][0]
            .as_str()
            .unwrap()
            .contains("recompute=ops, and would run with full")
    );
    let gemma = json("run gemma-2-9b --train --seq 64 --cluster b300-sxm --runtime megatron-core --launch");
    assert!(gemma["launch"]["notes"][0].as_str().unwrap().contains("sliding window"));
    let report = json(line);
    assert!(report["launch"].is_null() && report["warnings"][0].as_str().unwrap().contains("hf-trainer"));
}

/// A recipe of top-level keys after a launch's edits. JSON is YAML too.
fn edited(recipe: &Value, edits: &Value) -> String {
    let mut recipe = recipe.clone();
    for edit in edits.as_array().unwrap() {
        let levels = edit["key"].as_str().unwrap().split('.');
        *levels.fold(&mut recipe, |level, key| &mut level[key]) = edit["value"].clone();
    }
    recipe.to_string()
}

#[test]
fn a_fix_and_a_plan_are_the_keys_to_change() {
    let folder = Folder::new();
    let recipe = json!({ "base_model": "meta-llama/Llama-3.2-1B", "sequence_len": 2048, "micro_batch_size": 4,
        "batch_size": 8, "fsdp_config": { "fsdp_reshard_after_forward": false } });
    let (file, cluster) = (folder.write("tune.yaml", recipe.to_string()), "--cluster 2xl4");
    let (rejected, found) = (
        json(&format!("run {file} {cluster}")),
        json(&format!("plan {file} {cluster} --launch --top 3")),
    );
    let fixes = rejected["fixes"].as_array().unwrap();
    let plans = found["plans"].as_array().unwrap().iter().map(|plan| &plan["report"]);
    assert!(fixes.len() > 1);
    for changed in fixes.iter().chain(plans) {
        let file = folder.write("edited.yaml", edited(&recipe, &changed["launch"]["edits"]));
        let again = json(&format!("run {file} {cluster}"));
        assert_eq!(
            (&again["fits"], &again["step_seconds"]),
            (&json!(true), &changed["step_seconds"]),
            "{changed}"
        );
        assert_eq!(again["scenario"]["global-batch"], 16);
    }
}

#[test]
fn a_recipe_is_held_to_its_own_tools_rules() {
    let folder = Folder::new();
    let liger = "liger_rms_norm: true\nliger_glu_activation: true\n";
    for (recipe, flags, is_launchable) in [
        (AXOLOTL.to_owned(), "--tp 2", true),
        (format!("{AXOLOTL}{liger}"), "--tp 2", false),
        (FACTORY.to_owned(), "--tp 2", false),
        (AXOLOTL.to_owned(), "--zero 1", false),
        (AXOLOTL.to_owned(), "--zero 3 --offload optimizer", false),
        (
            AXOLOTL.to_owned(),
            "--zero 3 --offload optimizer,gradients,weights",
            true,
        ),
    ] {
        let report = json(&format!(
            "run {} --cluster 2xh100-sxm --launch {flags}",
            folder.write("tune.yaml", &recipe)
        ));
        assert_eq!(report["launchable"], is_launchable, "{recipe}{flags}");
        assert_eq!(
            report["launch"]["differences"] == json!([]),
            is_launchable,
            "{recipe}{flags}"
        );
    }
}

#[test]
fn the_cheapest_service_may_leave_the_lines_layout() {
    let search = "serving --cluster l4 --cheapest --concurrency 2 --prompt 32 --output 4 --launch";
    let found = json_with(search, "vllm serve Qwen/Qwen3-0.6B -tp 4 --max-model-len 512");
    let launch = &found["plans"][0]["report"]["launch"];
    assert_eq!(
        shell_line(&launch["command"]),
        "vllm serve Qwen/Qwen3-0.6B --max-model-len 512"
    );
    assert_eq!(launch["edits"][0]["key"], "--tensor-parallel-size");
}

#[test]
fn a_sweep_varies_a_recipes_settings_or_the_recipe() {
    let folder = Folder::new();
    let [one, other] = [("a.yaml", AXOLOTL), ("f.yaml", FACTORY)].map(|(name, text)| folder.write(name, text));
    let setting =
        |swept: &Value, flag: &str| json!([0, 1].map(|index| &swept["results"][index]["report"]["scenario"][flag]));
    assert_eq!(
        setting(&json(&format!("sweep {one} --vary cluster=l4,2xl4")), "global-batch"),
        json!([8, 16])
    );
    assert_eq!(
        setting(&json(&format!("sweep {other} --cluster l4 --vary lora=none,4")), "lora"),
        json!([null, 4])
    );
    assert_eq!(
        setting(&json(&format!("sweep --cluster l4 --vary from={one},{other}")), "seq"),
        json!([1024, 512])
    );
}

#[test]
fn check_gates_a_recipe() {
    let folder = Folder::new();
    let recipe = folder.write("tune.yaml", AXOLOTL);
    let scenario = folder.write("gate.toml", "from = 'tune.yaml'\ncluster = 'l40s'\n");
    assert_eq!(run(&format!("check {recipe} --cluster t4 --capacity 4GiB")).code, 1);
    let lines = [format!("check {recipe} --cluster l40s"), format!("check {scenario}")];
    for line in &lines {
        assert_eq!(
            (run(&format!("{line} --update")).code, run(line).code),
            (0, 0),
            "{line}"
        );
    }
    folder.write("tune.yaml", AXOLOTL.replace("1024", "2048"));
    for line in &lines {
        let ran = run(line);
        assert!(ran.code == 1 && ran.stdout.contains("2048"), "{line}: {}", ran.stdout);
    }
}

#[test]
fn other_tools_flags_are_aliases_or_are_named() {
    let line = "serving qwen3-0.6b --cluster 2xl4 --tensor-parallel-size 2 --request-rate 1 --max_num_seqs 4 --output 2 --count 20";
    assert_settings(&json(line), json!({ "tp": 2, "rate": 1.0, "step-sequences": 4 }));
    refuses("run gpt2 -tp 2", "--tp");
    refuses("run gpt2 --train --gradient_checkpointing", "--recompute full");
}
