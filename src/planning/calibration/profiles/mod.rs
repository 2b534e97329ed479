//! Kernels timed inside a real run, by PyTorch's profiler or by onnxruntime's.

mod aten;
mod onnxruntime;
mod ops;
mod pytorch;

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use serde::Deserialize;

use super::sample::{Call, Sample};
use super::tables::SECONDS;
use crate::cluster::{Cluster, DeviceKind};
use crate::error::{Result, ensure, error};
use crate::files;
use crate::scenario::Settings;
use crate::simulator::Simulator;
use crate::units::show;

const GZIP: &[u8] = &[0x1f, 0x8b];
const MOST_UNPACKED_BYTES: u64 = 2 << 30;

/// One event of a Chrome trace. Times are in microseconds.
#[derive(Debug, Deserialize)]
struct Event<Args> {
    #[serde(default)]
    cat: String,
    #[serde(default)]
    name: String,
    #[serde(default)]
    ts: f64,
    dur: Option<f64>,
    #[serde(default)]
    pid: serde_json::Value,
    #[serde(default)]
    tid: serde_json::Value,
    args: Option<Args>,
}

/// The runs of one kernel on one set of shapes.
#[derive(Debug)]
struct Timed {
    op: String,
    /// `None` for an op that the reader does not know.
    call: Option<Call>,
    /// In the order that they ran.
    micros: Vec<f64>,
}

impl Timed {
    /// Without the first run, which warms up: the lower median, or on a CPU the least, since other programs take
    /// turns on it.
    fn seconds(&self, is_cpu: bool) -> f64 {
        let mut later = self.micros[usize::from(self.micros.len() > 1)..].to_vec();
        later.sort_by(f64::total_cmp);
        later
            .get(if is_cpu { 0 } else { later.len().saturating_sub(1) / 2 })
            .map_or(0.0, |micros| micros * 1e-6)
    }
}

/// The first character of JSON or of gzip, with which no table starts.
pub fn is_profile(bytes: &[u8]) -> bool {
    let first = bytes.iter().find(|byte| byte.is_ascii_graphic());
    bytes.starts_with(GZIP) || (matches!(first, Some(b'{' | b'[')) && !bytes.starts_with(b"[["))
}

fn parse<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|cause| {
        error!(
            "this is not a profile that dryfit reads: {cause}",
            help("give the whole file from PyTorch's `export_chrome_trace` or onnxruntime's `end_profiling`")
        )
    })
}

/// Gathers the kernels of several profiles.
pub struct Profiles<'a> {
    base: &'a Cluster,
    settings: &'a Settings,
    models: &'a [String],
    onnx_profiles: usize,
    samples: Vec<Sample>,
    /// Seconds by op, of the kernels that are left out.
    unknown: BTreeMap<String, f64>,
    seconds: f64,
}

impl<'a> Profiles<'a> {
    pub fn new(base: &'a Cluster, settings: &'a Settings, models: &'a [String]) -> Self {
        Self {
            base,
            settings,
            models,
            onnx_profiles: 0,
            samples: Vec::new(),
            unknown: BTreeMap::new(),
            seconds: 0.0,
        }
    }

    pub fn read(&mut self, bytes: &[u8]) -> Result<()> {
        let mut unpacked = Vec::new();
        if bytes.starts_with(GZIP) {
            let mut reader = flate2::read::MultiGzDecoder::new(bytes).take(MOST_UNPACKED_BYTES);
            reader
                .read_to_end(&mut unpacked)
                .map_err(|cause| error!("the gzip data is damaged: {cause}", help("copy the file again")))?;
            ensure!(
                reader.limit() > 0,
                "it unpacks to 2 GiB or more",
                help("profile fewer steps")
            );
        }
        let text = files::decode(if bytes.starts_with(GZIP) { &unpacked } else { bytes })?;
        let device = &self.base.main().device;
        let is_cpu = device.kind == DeviceKind::Cpu;
        let (kernels, usual_runtime) = if text.trim_start().starts_with('[') {
            ensure!(
                is_cpu,
                "onnxruntime's profiles time only CPUs, and {} is not one",
                device.name,
                help("give a CPU with --cluster")
            );
            let model = self
                .models
                .get(if self.models.len() == 1 { 0 } else { self.onnx_profiles });
            self.onnx_profiles += 1;
            (
                onnxruntime::read(&text, model.map(String::as_str), self.settings)?,
                "graph",
            )
        } else {
            (pytorch::read(&text, is_cpu)?, "eager")
        };
        let runtime = Arc::new(Simulator::new().runtime(&mut self.settings.clone(), usual_runtime)?);
        let first = self.samples.len();
        for timed in kernels
            .into_iter()
            .filter(|timed| SECONDS.contains(&timed.seconds(is_cpu)))
        {
            let measured_seconds = timed.seconds(is_cpu);
            let total = measured_seconds * timed.micros.len() as f64;
            self.seconds += total;
            let Some(call) = timed.call else {
                *self.unknown.entry(timed.op).or_default() += total;
                continue;
            };
            // Kernels that fill the step matter more, though not so much that a few decide everything.
            let sample = Sample {
                call,
                runtime: runtime.clone(),
                dispatch_seconds: 0.0,
                measured_seconds,
                weight: total.sqrt(),
            };
            self.samples
                .extend((sample.ideal_seconds(self.base) > 0.0).then_some(sample));
        }
        let added = &mut self.samples[first..];
        ensure!(
            !added.is_empty(),
            "the profile has no kernel that dryfit knows",
            help("profile a whole forward pass")
        );
        let mean = added.iter().map(|sample| sample.weight).sum::<f64>() / added.len() as f64;
        added.iter_mut().for_each(|sample| sample.weight /= mean);
        Ok(())
    }

    /// The samples, and warnings about what was left out.
    pub fn finish(self) -> Result<(Vec<Sample>, Vec<String>)> {
        let (models, profiles) = (self.models.len(), self.onnx_profiles);
        ensure!(
            models == 0 || models == profiles || (models == 1 && profiles > 1),
            "--model is given {models} times for {profiles} onnxruntime profiles",
            help("give it once for each such profile, in the same order, or once for all")
        );
        let share = self.unknown.values().sum::<f64>() / self.seconds;
        let mut ops: Vec<(String, f64)> = self.unknown.into_iter().collect();
        ops.sort_by(|a, b| b.1.total_cmp(&a.1));
        let ops: Vec<String> = ops.into_iter().take(5).map(|(op, _)| op).collect();
        let warning = (share > 0.02).then(|| {
            format!(
                "{} of the profiled time is in ops that were left out, led by {}",
                show::percent(share),
                ops.join(", ")
            )
        });
        Ok((self.samples, warning.into_iter().collect()))
    }
}
