//! `dryfit calibrate RUNS.csv`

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
