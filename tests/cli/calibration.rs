//! `dryfit kernels`, and `dryfit calibrate` for devices.

use std::fmt::Write;

use serde_json::Value;

use crate::support::{Folder, assert_close, json, number, refuses, run};

const HEADER: &str = "dtype,batch,m,n,k,seconds\n";
const CPU: &str = "[[device]]\nname = 'box'\nkind = 'cpu'\nbandwidth = '100 GB/s'\npeak = { fp32 = '1 TFLOP/s' }\n";

/// Square products from 32 to 11,552.
fn sides() -> impl Iterator<Item = u64> {
    (1..20).map(|step| 32 * step * step)
}

/// The time of a square product at this rate, after 5 us.
fn seconds(side: u64, flops_per_second: f64) -> f64 {
    5e-6 + 2.0 * (side as f64).powi(3) / flops_per_second
}

fn table(dtype: &str, time: impl Fn(u64) -> f64) -> String {
    sides().fold(HEADER.to_owned(), |mut text, side| {
        writeln!(text, "{dtype},1,{side},{side},{side},{}", time(side)).unwrap();
        text
    })
}

/// Fits a device, and returns the rate that it then gives a product larger than any of those.
fn fitted_rate(folder: &Folder, arguments: &str, dtype: &str) -> f64 {
    let device = folder.path("fitted.toml").display().to_string();
    json(&format!("calibrate {arguments} -o {device}"));
    let unseen = folder.write("unseen.csv", format!("{HEADER}{dtype},1,20000,20000,20000,\n"));
    16e12
        / number(
            &json(&format!("kernels {unseen} --cluster {device}")),
            "/rows/0/predicted_seconds",
        )
}

#[test]
fn kernels_keeps_the_table_and_adds_a_column() {
    let folder = Folder::new();
    let path = folder.write(
        "t.csv",
        "note,device,dtype,op,rows,cols,seconds\n\"a, b\",t4,fp32,add,8000,10000,6e-3\n",
    );
    let ran = run(&format!("kernels {path} --estimator roofline"));
    // Three tensors of 320 MB at 320 GB/s.
    assert_eq!(
        ran.stdout.lines().nth(1),
        Some("\"a, b\",t4,fp32,add,8000,10000,6e-3,3.00000e-3")
    );
    assert!(ran.stderr.contains("bias -50.0%"), "{}", ran.stderr);
    let predicted = |flags| number(&json(&format!("kernels {path} {flags}")), "/rows/0/predicted_seconds");
    assert!(predicted("--runtime eager") > predicted("--runtime compiled") + 5e-6);
}

#[test]
fn bad_rows_are_refused_by_line() {
    let folder = Folder::new();
    for (row, naming) in [
        ("fp16,1,0,8,8,1", "size of 0"),
        ("fp61,1,8,8,8,1", "fp61"),
        ("fp16,1,8,8,8,0", "seconds"),
    ] {
        refuses(
            &format!(
                "kernels {} --cluster t4",
                folder.write("t.csv", format!("{HEADER}{row}\n"))
            ),
            naming,
        );
    }
    refuses(
        &format!("kernels {}", folder.write("t.csv", format!("{HEADER}fp16,1,8,8,8,1\n"))),
        "--cluster",
    );
    refuses(
        &format!("kernels {}", folder.write("t.csv", "dtype,batch,m,n\nfp16,1,8,8\n")),
        "`k`",
    );
}

#[test]
fn a_table_teaches_a_slower_rate() {
    let folder = Folder::new();
    let path = folder.write("t.csv", table("fp16", |side| seconds(side, 100e12)));
    assert_close(
        fitted_rate(&folder, &format!("{path} --cluster a100-sxm-80gb"), "fp16"),
        100e12,
        0.05,
    );
}

#[test]
fn nonsense_is_refused_and_no_file_is_touched() {
    let folder = Folder::new();
    let (good, output) = (
        table("fp16", |side| seconds(side, 30e12)),
        folder.path("out.toml").display().to_string(),
    );
    for (text, naming) in [
        (good.lines().take(4).collect::<Vec<_>>().join("\n"), "too few"),
        (table("fp16", |side| 1e3 * seconds(side, 30e12)), "milliseconds"),
        (table("fp16", |_| 1e-3), "do not grow"),
        ("[1, 2".to_owned(), "profile"),
    ] {
        refuses(
            &format!("calibrate {} --cluster t4 -o {output}", folder.write("t.csv", text)),
            naming,
        );
        assert!(!folder.path("out.toml").exists());
    }
    let path = folder.write("t.csv", &good);
    folder.write("out.toml", "mine");
    refuses(&format!("calibrate {path} --cluster t4 -o {output}"), "--force");
    assert_eq!(run(&format!("calibrate {path} --cluster t4 --force -o {path}")).code, 2);
    assert_eq!(
        [&output, &path].map(|file| std::fs::read_to_string(file).unwrap()),
        ["mine", &good]
    );
}

#[test]
fn a_pytorch_trace_gives_kernel_times_to_the_ops_that_launched_them() {
    let event = |cat, name, ts: u64, dur: f64, args| {
        serde_json::json!({
            "ph": "X", "cat": cat, "name": name, "ts": ts, "dur": dur, "args": args
        })
    };
    let events = sides().flat_map(|side| {
        let shapes =
            serde_json::json!({ "Input Dims": [[side, side], [side, side]], "Input type": ["c10::Half", "c10::Half"] });
        [
            event("cpu_op", "aten::matmul", side, 30.0, shapes.clone()),
            event("cpu_op", "aten::mm", side + 1, 20.0, shapes),
            event(
                "cuda_runtime",
                "cudaLaunchKernel",
                side + 5,
                4.0,
                serde_json::json!({ "correlation": side }),
            ),
            event(
                "kernel",
                "gemm",
                99_000 + side,
                1e6 * seconds(side, 20e12),
                serde_json::json!({ "correlation": side }),
            ),
        ]
    });
    let folder = Folder::new();
    let trace = folder.write(
        "trace.json",
        serde_json::json!({ "traceEvents": events.collect::<Value>() }).to_string(),
    );
    assert_close(
        fitted_rate(&folder, &format!("{trace} --cluster t4"), "fp16"),
        20e12,
        0.05,
    );
    let cpu = folder.write("cpu.toml", CPU);
    refuses(&format!("calibrate {trace} --cluster {cpu} -o {cpu}.new"), "GPU");
}

#[test]
fn an_onnxruntime_profile_is_read_without_its_first_run() {
    let events = [9.0, 1.0, 1.0].into_iter().flat_map(|slowdown| {
        sides().map(move |side| {
            // The weights are packed, and so not listed.
            let shape = serde_json::json!([{ "float": [side, side] }]);
            let args = serde_json::json!({
                "op_name": "MatMul", "provider": "CPUExecutionProvider",
                "input_type_shape": shape, "output_type_shape": shape
            });
            let micros = 1e6 * slowdown * seconds(side, 0.3e12);
            serde_json::json!({ "cat": "Node", "name": format!("fc{side}_kernel_time"), "dur": micros, "args": args })
        })
    });
    let folder = Folder::new();
    let (profile, cpu) = (
        folder.write("p.json", events.collect::<Value>().to_string()),
        folder.write("cpu.toml", CPU),
    );
    assert_close(
        fitted_rate(&folder, &format!("{profile} --cluster {cpu}"), "fp32"),
        0.3e12,
        0.05,
    );
    let other = "datasets/fixtures/resnet50.onnx";
    refuses(
        &format!("calibrate {profile} --model {other} --cluster {cpu} -o {cpu}.new"),
        "none of its nodes",
    );
}

#[test]
fn a_kernel_table_is_echoed_in_plain_numbers_and_a_slip_in_a_column_is_named() {
    let folder = Folder::new();
    let table = folder.write(
        "local.csv",
        "dtype;batch;m;n;k;seconds\ntorch.float16;1;4.096;64;64;0,00021\n",
    );
    let priced = json(&format!("kernels {table} --cluster t4"));
    assert_eq!(
        [number(&priced, "/rows/0/m"), number(&priced, "/rows/0/seconds")],
        [4096.0, 0.00021]
    );
    let table = folder.write("slip.csv", "dtype,weights_dtype,batch,m,n,k\nfp16,int4,1,1,64,64\n");
    refuses(&format!("kernels {table} --cluster t4"), "`weight_dtype`");
}
