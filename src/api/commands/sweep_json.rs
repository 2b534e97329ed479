//! A sweep's JSON, without its reports all being in memory. Tables and pages need a few figures of each, and the
//! frontier is known only at the end, so each report is compressed as it comes, and unpacked as it is written.

use std::io::{self, BufWriter, Read, Write};
use std::sync::{Mutex, PoisonError};

use flate2::Compression;
use flate2::bufread::DeflateDecoder;
use flate2::write::DeflateEncoder;
use rustc_hash::FxHashMap;
use serde::ser::{Error, SerializeSeq};
use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::report::{Report, SweepReport, SweepResult};

/// By the index of the combination.
#[derive(Default)]
pub struct PackedReports(Mutex<FxHashMap<u64, Box<[u8]>>>);

fn packed(report: &Report) -> io::Result<Box<[u8]>> {
    let mut out = BufWriter::new(DeflateEncoder::new(Vec::new(), Compression::fast()));
    serde_json::to_writer(&mut out, report)?;
    Ok(out.into_inner()?.finish()?.into())
}

impl PackedReports {
    /// Keeps the whole report, and leaves only its figures.
    pub fn add(&self, index: u64, report: &mut Report) {
        let bytes = packed(report).expect("memory takes any report");
        report.drop_details();
        let mut reports = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        reports.insert(index, bytes);
    }

    fn with_whole_report(&self, result: &SweepResult) -> io::Result<Value> {
        let mut whole = serde_json::to_value(result)?;
        if let Some(bytes) = self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&result.index) {
            let mut json = Vec::new();
            DeflateDecoder::new(&bytes[..]).read_to_end(&mut json)?;
            whole["report"] = serde_json::from_slice(&json)?;
        }
        Ok(whole)
    }

    pub fn write_json(&self, swept: &SweepReport, out: &mut dyn Write) -> io::Result<()> {
        let SweepReport {
            format,
            varied,
            combinations,
            interrupted,
            results,
        } = swept;
        let document = Document {
            format: format.get(),
            varied,
            combinations: *combinations,
            interrupted: *interrupted,
            results: Results { results, reports: self },
        };
        Ok(serde_json::to_writer_pretty(out, &document)?)
    }
}

/// The layout of a [`SweepReport`].
#[derive(Serialize)]
struct Document<'a> {
    format: u64,
    varied: &'a [String],
    combinations: u64,
    interrupted: bool,
    results: Results<'a>,
}

struct Results<'a> {
    results: &'a [SweepResult],
    reports: &'a PackedReports,
}

impl Serialize for Results<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(Some(self.results.len()))?;
        for result in self.results {
            list.serialize_element(&self.reports.with_whole_report(result).map_err(S::Error::custom)?)?;
        }
        list.end()
    }
}

#[cfg(test)]
mod tests {
    use crate::api::{Monitor, Request};
    use crate::{Scenario, Simulator, Sweep};

    #[test]
    fn the_command_prints_the_librarys_whole_sweep() {
        let base = Scenario::new("datasets/fixtures/diamond.pbtxt").with("nodes", true);
        let sweep = Sweep::new(base.unwrap().with("cluster", "t4").unwrap());
        let whole = Simulator::new().sweep(&sweep.vary("tp", [1, 2]).unwrap()).unwrap();
        let request = Request::new("sweep", ["datasets/fixtures/diamond.pbtxt"])
            .with("nodes", true)
            .with("cluster", "t4")
            .with("vary", "tp=1,2");
        let response = Simulator::new().respond(&request, &Monitor::new()).unwrap();
        assert!(whole.results[0].report.is_some() && whole.results[1].error.is_some());
        assert_eq!(response.json(), serde_json::to_string_pretty(&whole).unwrap() + "\n");
    }
}
