//! Traces of PyTorch's profiler. Ops nest, and the outermost one that is known gets the time of all within it.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::Value;

use super::aten::{self, Operands};
use super::{Event, Timed, parse};
use crate::error::{Result, ensure};
use crate::planning::calibration::sample::Call;

#[derive(Debug, Deserialize)]
struct Trace {
    #[serde(rename = "traceEvents")]
    events: Vec<Event<Args>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Args {
    #[serde(rename = "Input Dims")]
    dims: Vec<Value>,
    #[serde(rename = "Input type")]
    types: Vec<String>,
    #[serde(rename = "Input Strides")]
    strides: Vec<Value>,
    #[serde(rename = "Concrete Inputs")]
    scalars: Vec<String>,
    /// Joins a kernel to the call that launched it.
    correlation: Option<u64>,
}

/// One run of an op that no known op encloses.
struct KernelRun<'a> {
    event: &'a Event<Args>,
    is_known: bool,
    micros: f64,
    /// Its float operands were multiplied in TF32, which only the kernel's name tells.
    uses_tf32: bool,
}

impl KernelRun<'_> {
    fn call(&self) -> Option<Call> {
        let Args {
            dims,
            types,
            strides,
            scalars,
            ..
        } = self.event.args.as_ref()?;
        Call::of(aten::steps(
            &self.event.name,
            &Operands {
                dims,
                types,
                strides,
                scalars,
                uses_tf32: self.uses_tf32,
            },
        )?)
        .ok()
    }
}

pub fn read(text: &str, is_cpu: bool) -> Result<Vec<Timed>> {
    let Trace { events } = parse(text)?;
    let of = |categories: &'static [&str]| {
        events
            .iter()
            .filter(|event| event.dur.is_some() && categories.contains(&event.cat.as_str()))
    };
    let correlation = |event: &Event<Args>| event.args.as_ref()?.correlation;
    ensure!(
        of(&["cpu_op"]).any(|event| event.args.as_ref().is_some_and(|args| !args.dims.is_empty())),
        "the trace has no ops with shapes",
        help("profile with `record_shapes=True`")
    );
    match of(&["kernel"]).next() {
        Some(_) => {
            ensure!(
                !is_cpu,
                "the trace is of a GPU, but --cluster is a CPU",
                help("name the GPU with --cluster")
            )
        }
        None => {
            ensure!(
                is_cpu,
                "the trace has no GPU kernels",
                help("profile with `ProfilerActivity.CUDA`, or name a CPU with --cluster")
            )
        }
    }

    let mut threads = BTreeMap::<String, Vec<&Event<Args>>>::new();
    for event in of(&["cpu_op", "cuda_runtime", "cuda_driver"]) {
        threads
            .entry(format!("{} {}", event.pid, event.tid))
            .or_default()
            .push(event);
    }
    let (mut runs, mut launched_by) = (Vec::<KernelRun<'_>>::new(), FxHashMap::default());
    for mut thread in threads.into_values() {
        let length = |event: &Event<Args>| event.dur.unwrap_or(0.0);
        thread.sort_by(|a, b| a.ts.total_cmp(&b.ts).then(length(b).total_cmp(&length(a))));
        let mut open: Vec<usize> = Vec::new();
        for event in thread {
            while open
                .pop_if(|&mut run| event.ts - runs[run].event.ts >= length(runs[run].event))
                .is_some()
            {}
            let parent = open.last().copied();
            if event.cat != "cpu_op" {
                launched_by.extend(correlation(event).zip(parent));
            } else if parent.is_none_or(|parent| !runs[parent].is_known) {
                let micros = if is_cpu { length(event) } else { 0.0 };
                parent.into_iter().for_each(|parent| runs[parent].micros -= micros);
                let run = KernelRun {
                    event,
                    is_known: false,
                    micros,
                    uses_tf32: false,
                };
                open.push(runs.len());
                runs.push(KernelRun {
                    is_known: run.call().is_some(),
                    ..run
                });
            }
        }
    }
    for kernel in of(&["kernel", "gpu_memset"]) {
        if let Some(&run) = correlation(kernel).and_then(|id| launched_by.get(&id)) {
            runs[run].micros += kernel.dur.unwrap_or(0.0);
            runs[run].uses_tf32 |= ["tf32", "s1688gemm", "s1688fprop"]
                .iter()
                .any(|mark| kernel.name.contains(mark));
        }
    }

    let mut kernels = BTreeMap::<String, Timed>::new();
    for run in runs.iter().filter(|run| run.micros > 0.0) {
        let operands = run
            .event
            .args
            .as_ref()
            .map(|args| (&args.dims, &args.types, &args.strides, &args.scalars));
        let timed = kernels.entry(format!("{} {operands:?} {}", run.event.name, run.uses_tf32));
        timed
            .or_insert_with(|| Timed {
                op: run.event.name.clone(),
                call: run.call(),
                micros: Vec::new(),
            })
            .micros
            .push(run.micros);
    }
    Ok(kernels.into_values().collect())
}
