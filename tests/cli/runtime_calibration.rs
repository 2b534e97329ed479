//! `dryfit calibrate RUNS.csv`

use serde_json::Value;

use crate::support::{Folder, assert_close, json, number, refuses};

/// Runs as they are predicted under `runtime`, with one of them ten times too long.
fn runs_under(runtime: &str) -> String {
    let mut table = "Model,Batch,Prompt,Output,Step seconds\n".to_owned();
    for (index, (batch, prompt)) in [1, 4, 16, 64]
        .into_iter()
        .flat_map(|batch| [16, 128, 2000].map(|prompt| (batch, prompt)))
        .enumerate()
    {
        let report = json(&format!(
            "run llama-3.2-1b --cluster l4 --batch {batch} --prompt {prompt} --output 2 --runtime {runtime}"
        ));
        let seconds = number(&report, "/step_seconds") * if index == 5 { 10.0 } else { 1.0 };
        table += &format!("llama-3.2-1b,{batch},{prompt},2,{seconds}\n");
    }
    table
}

#[test]
fn a_fit_recovers_the_profile_that_made_the_runs() {
    let folder = Folder::new();
    let base = folder.write(
        "base.toml",
        "base = \"vllm\"\nproduct_speed = 1.0\nlaunch_time = \"1us\"\n",
    );
    let truth = folder.write(
        "truth.toml",
        "base = \"vllm\"\nproduct_speed = 0.7\nlaunch_time = \"1us\"\n",
    );
    let (runs, fitted) = (folder.write("runs.csv", runs_under(&truth)), folder.path("fitted.toml"));
    let fitted = fitted.to_str().unwrap();
    let outcome = json(&format!(
        "calibrate {runs} --cluster l4 --runtime {base} --fit product_speed,collective_speed -o {fitted}"
    ));
    // One device says nothing about collectives.
    assert_eq!(
        (outcome["moved"].as_array().unwrap().len(), &outcome["moved"][0]["name"]),
        (1, &"product_speed".into())
    );
    assert_close(number(&outcome, "/moved/0/after"), 0.7, 0.03);
    assert!(number(&outcome, "/errors/0/after/median_error") < 0.02);
    let step = |runtime: &str| json(&format!("run llama-3.2-1b --cluster l4 --runtime {runtime}"));
    assert_close(
        number(&step(fitted), "/step_seconds"),
        number(&step(&truth), "/step_seconds"),
        0.03,
    );
    assert!(std::fs::read_to_string(fitted).unwrap().contains("spread"));
}

#[test]
fn two_runs_narrow_the_interval_of_their_setup_alone() {
    let folder = Folder::new();
    let flags = "llama-3.2-1b --train --lora 8 --cluster";
    let report = |cluster: &str, seq: u64, runtime: &str| {
        json(&format!("run {flags} {cluster} --seq {seq} --runtime {runtime}"))
    };
    let row = |seq| {
        let seconds = 1.2 * number(&report("l4", seq, "hf-trainer"), "/step_seconds");
        format!("llama-3.2-1b,true,8,l4,{seq},{seconds}\n")
    };
    let runs = folder.write(
        "mine.csv",
        format!("model,train,lora,cluster,seq,step_seconds\n{}{}", row(2048), row(4096)),
    );
    let fitted = folder.path("fitted.toml").display().to_string();
    json(&format!("calibrate {runs} --runtime hf-trainer -o {fitted}"));
    let width = |report: &Value| number(report, "/step_high_seconds") / number(report, "/step_low_seconds");
    let (before, after) = (report("l4", 3072, "hf-trainer"), report("l4", 3072, &fitted));
    assert_close(
        number(&after, "/step_seconds"),
        1.2 * number(&before, "/step_seconds"),
        0.05,
    );
    assert!(width(&after) < 0.9 * width(&before));
    assert_eq!(
        (&before["evidence"], &after["evidence"]),
        (&"extrapolated".into(), &"measured".into())
    );
    let elsewhere = report("a10g", 3072, &fitted);
    assert!(elsewhere["evidence"] == "extrapolated" && width(&elsewhere) > 1.1 * width(&after));
    assert!(
        std::fs::read_to_string(fitted)
            .unwrap()
            .contains("files = [\"mine.csv\"]")
    );
}

/// Two sources ran under a launch of 40 us, and a third took twice as long as any value would explain.
#[test]
fn a_refit_finds_a_shared_value_and_scores_each_source_on_the_others() {
    let folder = Folder::new();
    let truth = folder.write("truth.toml", "base = 'hf-trainer'\nlaunch_time = '40us'\n");
    let mut table = "source,model,train,cluster,runtime,seq,step_seconds\n".to_owned();
    for (source, lengths, factor) in [
        ("a", &[8, 16, 24][..], 1.0),
        ("b", &[12, 20, 28], 1.0),
        ("odd", &[32], 2.0),
    ] {
        for seq in lengths {
            let report = json(&format!(
                "run gpt2 --train --cluster h100-sxm --seq {seq} --runtime {truth}"
            ));
            let seconds = factor * number(&report, "/step_seconds");
            table += &format!("{source},gpt2,true,h100-sxm,hf-trainer,{seq},{seconds}\n");
        }
    }
    let runs = folder.write("runs.csv", table);
    let found = json(&format!("refit {runs} --rounds 1 --into {}", folder.path("").display()));
    let mut moved = found["moved"].as_array().unwrap().iter();
    let launch = moved.find(|value| value["name"] == "transformers-launch").unwrap();
    assert_close(number(launch, "/after"), 40.0, 0.05);
    assert!(number(&found, "/sources/0/errors/median_error") < 0.06);
    assert_close(number(&found, "/sources/2/errors/bias"), -0.5, 0.1);
    let values = std::fs::read_to_string(folder.path("values.toml")).unwrap();
    assert!(values.contains("sources = [\"a\", \"b\", \"odd\"]"));
}

#[test]
fn mistakes_are_named() {
    let folder = Folder::new();
    let out = folder.path("out.toml");
    let refused = |table: &str, flags: &str, naming: &str| {
        refuses(
            &format!(
                "calibrate {} {flags} -o {}",
                folder.write("runs.csv", table),
                out.display()
            ),
            naming,
        );
    };
    let table = |seconds: &str| {
        format!(
            "model,cluster,batch,step_seconds\n{}",
            format!("gpt2,t4,1,{seconds}\n").repeat(3)
        )
    };
    refused(&table("1"), "", "--runtime");
    refused(&table("1"), "--runtime vllm --fit lunch_time", "launch_time");
    refused(&table("1").replace("batch", "bacth"), "--runtime vllm", "`batch`");
    refused(&table("1").replace("t4", "t5"), "--runtime vllm", "line 2");
    refused(&table("0"), "--runtime vllm", "is 0");
    refused(&table("1000"), "--runtime vllm", "give seconds");
    assert!(!out.exists());
}
