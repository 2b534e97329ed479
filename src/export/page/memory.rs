//! Memory over time, and what each device and stage needs.

use maud::{Markup, html};
use serde::Serialize;
use serde_json::json;

use super::blocks::section;
use super::folded::Folded;
use super::timeline::steps;
use super::widgets::{Table, tables, widget};
use crate::export::step::reader::sample;
use crate::graph::MemoryKind;
use crate::memory::ByKind;
use crate::report::{DeviceReport, LiveTensor, Report, fullest_index};
use crate::units::{Picos, show};

/// Over all places: the samples that are kept one by one.
const DETAILED_SAMPLES: usize = 120_000;
/// Later ones are thinned out within pieces of this share of the step.
const PIECES: f64 = 2000.0;

/// The live bytes of one place, from each time on.
#[derive(Clone)]
pub struct Curve {
    samples: Vec<(Picos, ByKind)>,
    detailed: usize,
    grain: Picos,
    /// The samples before this are final.
    thinned: usize,
}

#[derive(Serialize)]
struct CurveData {
    times: Vec<i64>,
    kinds: Vec<KindData>,
}

#[derive(Serialize)]
struct KindData {
    colour: MemoryKind,
    bytes: Vec<i64>,
}

#[derive(Serialize)]
struct DeviceData {
    name: String,
    fits: bool,
    capacity: Option<u64>,
    required: u64,
    curve: Option<CurveData>,
    tables: Vec<Table>,
}

#[derive(Serialize)]
struct MemoryData {
    devices: Vec<DeviceData>,
    first: Option<usize>,
    seconds: f64,
}

impl Curve {
    pub fn new(step_seconds: f64, places: usize) -> Self {
        let detailed = DETAILED_SAMPLES / places;
        Self {
            samples: Vec::new(),
            detailed,
            grain: Picos::from_seconds(step_seconds / PIECES).max(Picos::from_nanos(1)),
            thinned: detailed,
        }
    }

    pub fn add(&mut self, time: Picos, live: ByKind) {
        let first_open = self.samples.get(self.thinned);
        if first_open.is_some_and(|&(start, _)| time > start + self.grain) {
            self.thin();
        }
        sample(&mut self.samples, time, live);
    }

    /// A piece keeps its emptiest, its fullest and its last moment, so the peak stays.
    fn thin(&mut self) {
        let piece = self.samples.split_off(self.thinned);
        let total = |&index: &usize| piece[index].1.total();
        let kept = [
            (0..piece.len()).min_by_key(total),
            (0..piece.len()).max_by_key(total),
            Some(piece.len() - 1),
        ];
        let indices = (0..piece.len()).filter(|&index| kept.contains(&Some(index)));
        self.samples.extend(indices.map(|index| piece[index]));
        self.thinned = self.samples.len();
    }

    fn thinned_from(&self) -> Option<Picos> {
        (self.thinned > self.detailed).then(|| self.samples[self.detailed].0)
    }

    fn data(&self) -> CurveData {
        let used = ByKind::KINDS
            .into_iter()
            .filter(|&kind| self.samples.iter().any(|(_, live)| live[kind] > 0));
        let kinds = used.map(|kind| {
            let mut bytes = steps(self.samples.iter().map(|(_, live)| live[kind].max(0)));
            bytes.truncate(bytes.iter().rposition(|&change| change != 0).map_or(0, |last| last + 1));
            KindData { colour: kind, bytes }
        });
        let times = steps(self.samples.iter().map(|(time, _)| time.whole_nanos() as i64));
        CurveData {
            times,
            kinds: kinds.collect(),
        }
    }
}

pub fn over_time(report: &Report, step: Option<&Folded>) -> Markup {
    let curves = step.map_or(&[][..], |step| &step.memory);
    let device = |(place, device): (usize, &DeviceReport)| {
        let areas = device.areas.iter();
        let areas = areas.map(|area| tensor_table(&format!("Largest in {}", area.name), &area.tensors));
        let largest = tensor_table("Largest at the peak", &device.peak_tensors);
        DeviceData {
            name: device.short_name(),
            fits: device.fits,
            capacity: device.capacity_bytes,
            required: device.required_bytes,
            curve: curves.get(place).map(Curve::data),
            tables: std::iter::once(largest).chain(areas).collect(),
        }
    };
    let data = MemoryData {
        devices: report.devices.iter().enumerate().map(device).collect(),
        first: fullest_index(&report.devices),
        seconds: report.step_seconds,
    };
    let thinned = curves.iter().filter_map(Curve::thinned_from).min().map(|time| {
        let [time, grain] = [time, curves[0].grain].map(|time| show::seconds(time.seconds()));
        format!(" After {time}, only the lowest and the highest of every {grain} are drawn.")
    });
    let lead = format!(
        "Tensors alive on one device, by kind. The zoom follows the timeline's.{}",
        thinned.unwrap_or_default()
    );
    section("Memory over time", &lead, widget("memory", &data))
}

pub fn tensor_table(title: &str, tensors: &[LiveTensor]) -> Table {
    let columns = [
        (title, "name"),
        ("Total size", "bytes"),
        ("Copies", "count"),
        ("Kind", "text"),
        ("Last read by", "name"),
    ];
    let mut table = Table::new(title, &columns);
    for tensor in tensors {
        table.add(json!([
            tensor.name,
            tensor.bytes,
            tensor.copies,
            tensor.kind,
            tensor.last_reader
        ]));
    }
    table
}

/// Where there are several kinds of device, stages or hosts.
pub fn by_device(report: &Report) -> Markup {
    let columns = [
        ("Device", "text"),
        ("Count", "count"),
        ("Weights", "bytes"),
        ("Activations", "bytes"),
        ("Needs", "bytes"),
        ("Has", "bytes"),
        ("To spare", "bytes"),
        ("Too much", "excess"),
    ];
    let mut table = Table::new("Devices", &columns);
    let devices = report.devices.iter().map(|device| (device.short_name(), device));
    let hosts = report.hosts.iter().map(|host| {
        let stage = host.stage.map(|stage| format!(" of stage {stage}"));
        (format!("host{}", stage.unwrap_or_default()), host)
    });
    for (name, device) in devices.chain(hosts) {
        let (memory, (needs, has)) = (device.memory, device.need_and_room());
        let spare = has.and_then(|has| has.checked_sub(needs));
        let excess = has.filter(|&has| has < needs).map(|has| needs - has);
        table.add(json!([
            name,
            device.count,
            memory.weights_bytes,
            memory.activations_bytes,
            needs,
            has,
            spare,
            excess
        ]));
    }
    html! {
        @if report.devices.len() + report.hosts.len() > 1 { (section("Each device", "", tables(&[table]))) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_curve_is_thinned_and_keeps_its_peak() {
        let mut curve = Curve::new(1.0, 1);
        for index in 0..1_000_000 {
            let mut live = ByKind::default();
            live[MemoryKind::Activations] = if index == 765_432 { 1000 } else { index % 7 };
            curve.add(Picos::from_nanos(index as u64 * 1000), live);
        }
        assert!(curve.samples.len() < DETAILED_SAMPLES + 4 * PIECES as usize);
        assert_eq!(curve.samples.iter().map(|(_, live)| live.total()).max(), Some(1000));
    }
}
