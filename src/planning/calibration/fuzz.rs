//! Fuzzers for profiler traces and tables of kernels.

use std::path::Path;

use serde_json::{Value, json};

use super::profiles::Profiles;
use super::tables::{cluster_with, price_table};
use crate::cluster::Evidence;
use crate::fuzz::{self, Mutator, Tree};
use crate::scenario::Settings;

fn on(device: &str) -> Settings {
    Settings {
        cluster: Some(device.to_owned()),
        ..Settings::default()
    }
}

/// A trace of one op within another, with its tensor arguments and then its others.
fn pytorch_trace(op: &str, dims: &[&[u64]], others: &[&str], on_gpu: bool) -> Value {
    let padded = |tensors: Vec<Value>, other: &dyn Fn(&str) -> Value| {
        tensors
            .into_iter()
            .chain(others.iter().map(|text| other(text)))
            .collect::<Value>()
    };
    let args = json!({
        "Input Dims": padded(dims.iter().map(|shape| json!(shape)).collect(), &|_| json!([])),
        "Input Strides": padded(dims.iter().map(|shape| json!(shape)).collect(), &|_| json!([])),
        "Input type": padded(vec!["float".into(); dims.len()], &|_| "Scalar".into()),
        "Concrete Inputs": padded(vec!["".into(); dims.len()], &|text| text.into()),
    });
    let event = |cat: &str, name: &str, ts: u64, dur: f64, args: Value| {
        json!({
            "ph": "X", "cat": cat, "name": name, "pid": 1, "tid": 1, "ts": ts, "dur": dur, "args": args
        })
    };
    let mut events = vec![
        event("cpu_op", "outer", 0, 90.0, json!({})),
        event("cpu_op", &format!("aten::{op}"), 5, 80.0, args),
    ];
    if on_gpu {
        events.push(event(
            "cuda_runtime",
            "cudaLaunchKernel",
            10,
            4.0,
            json!({"correlation": 7}),
        ));
        events.push(event("kernel", "gemm_tf32", 20, 30.5, json!({"correlation": 7})));
    }
    json!({"traceEvents": events})
}

fn onnxruntime_trace(op: &str, inputs: &[&[u64]], output: &[u64]) -> Value {
    let typed = |shapes: &[&[u64]]| shapes.iter().map(|shape| json!({"float": shape})).collect::<Value>();
    json!([{"cat": "Node", "name": "a_kernel_time", "dur": 40,
        "args": {"op_name": op, "provider": "CPUExecutionProvider",
        "input_type_shape": typed(inputs), "output_type_shape": typed(&[output])}}])
}

#[test]
fn profiles() {
    let (image, filter, heads): (&[u64], &[u64], &[u64]) = (&[2, 8, 16, 16], &[8, 4, 3, 3], &[2, 4, 32, 16]);
    let conv = [
        "",
        "[1, 1]",
        "[1, 1]",
        "[1, 1]",
        "False",
        "[0, 0]",
        "2",
        "[True, True, False]",
    ];
    let traces = [false, true].into_iter().flat_map(|on_gpu| {
        [
            pytorch_trace("addmm", &[&[8], &[4, 16], &[16, 8]], &["1", "1"], on_gpu),
            pytorch_trace("convolution", &[image, filter], &conv[..7], on_gpu),
            pytorch_trace("convolution_backward", &[image, image, filter], &conv, on_gpu),
            pytorch_trace(
                "_scaled_dot_product_flash_attention",
                &[heads; 3],
                &["0.", "True"],
                on_gpu,
            ),
            pytorch_trace(
                "max_pool2d",
                &[image],
                &["[2, 2]", "[2, 2]", "[0, 0]", "[1, 1]"],
                on_gpu,
            ),
            pytorch_trace("native_layer_norm", &[image], &["[16]"], on_gpu),
            pytorch_trace("add_", &[image, &[16]], &["1"], on_gpu),
        ]
    });
    let traces = traces.chain([
        onnxruntime_trace("MatMul", &[heads, &[2, 4, 16, 32]], &[2, 4, 32, 32]),
        onnxruntime_trace("Conv", &[image, filter], image),
        onnxruntime_trace("Softmax", &[heads], heads),
    ]);
    let mutator = Mutator::new(
        traces.map(|trace| Tree::from_json(&trace)),
        fuzz::words_in("src/planning/calibration/profiles"),
        "name",
    );
    let make = |dice: &mut fuzz::Dice| {
        let text = mutator.mutated(dice).into_json().to_string();
        if dice.below(8) == 0 {
            fuzz::mutated_text(dice, &[text])
        } else {
            text
        }
        .into()
    };
    let gpu = cluster_with(&on("t4"), Evidence::All).unwrap();
    let mut cpu = gpu.clone();
    std::sync::Arc::make_mut(&mut cpu.members[gpu.main_index()].device).kind = crate::DeviceKind::Cpu;
    fuzz::run("profiles", 500, make, |bytes, _| {
        let (cluster, settings) = (
            if String::from_utf8_lossy(bytes).contains("correlation") {
                &gpu
            } else {
                &cpu
            },
            on("t4"),
        );
        let mut profiles = Profiles::new(cluster, &settings, &[]);
        profiles.read(bytes)?;
        for sample in profiles.finish()?.0 {
            assert!(
                (sample.weight * sample.ratio(cluster).ln()).is_finite(),
                "this would spoil a fit: {sample:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn kernel_tables() {
    let texts = [
        "dtype,batch,m,n,k,seconds\nbf16,1,128,4096,1024,1e-4\n",
        "dtype,phase,batch,query_len,context_len,heads,kv_heads,head_dim\nfp16,decode,8,1,512,32,8,128\n",
        "op;dtype;rows;cols;runtime\nsoftmax;fp32;64;1024;eager\nrms_norm;bf16;8;4096;graph\n",
        "dtype,pass,layout,batch,in_channels,out_channels,height,width,kernel_h,kernel_w,\
         stride_h,stride_w,pad_h,pad_w,groups\n\
         fp32,input_gradient,nhwc,4,64,128,56,56,3,3,2,2,1,1,2\n",
        "op,ranks,nodes,bytes\nall_reduce,16,2,1048576\nall_to_all,8,1,4096\n",
    ];
    let read = |_: &[u8], path: &Path| {
        let priced = price_table(path, &on("h100-sxm"), Evidence::All)?;
        assert!(
            priced
                .predicted_seconds
                .iter()
                .all(|seconds| seconds.is_finite() && *seconds >= 0.0)
        );
        Ok(())
    };
    fuzz::run(
        "kernel-tables",
        500,
        |dice| fuzz::mutated_text(dice, &texts).into(),
        read,
    );
}
