//! Chrome's trace format, as Perfetto reads it.

use std::fmt;
use std::io::{self, Write};
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Map, Value, json};

use super::step::{Activity, Chart, Label, Row, Span, Track};
use crate::error::{Located, Result};
use crate::files::Sink;
use crate::machine::PassLabel;
use crate::memory::ByKind;
use crate::report::Report;
use crate::simulator::Simulation;

pub fn write(simulation: &Simulation, path: &Path, sink: &mut dyn Sink) -> Result<()> {
    let step = Chart::of(simulation).at(|| path.display())?;
    sink.write(path, &mut |out| {
        if !path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gz")) {
            return write_events(&step, &simulation.report, out);
        }
        let mut packed = io::BufWriter::new(GzEncoder::new(out, Compression::fast()));
        write_events(&step, &simulation.report, &mut packed)?;
        packed.into_inner()?.finish().map(drop)
    })
}

/// Nanoseconds, printed as microseconds. Perfetto rounds a start and a length apart, and drops a slice that then
/// overlaps its neighbour, so both are whole nanoseconds already.
struct Micros(u64);

impl fmt::Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

fn write_events(step: &Chart, report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let about = json!({ "run": report.title(), "dryfit": env!("CARGO_PKG_VERSION") });
    write!(out, r#"{{"displayTimeUnit":"ms","otherData":{about},"traceEvents":["#)?;
    for (place, device) in report.devices.iter().enumerate() {
        let ids = format!(r#""pid":{}"#, place + 1);
        write_name(
            out,
            if place == 0 { "\n" } else { ",\n" },
            "process",
            &ids,
            &device.long_name(),
            place,
        )?;
    }
    let rows = step.rows(report);
    let mut row_of = vec![0; step.spans.len()];
    // Thread ids lie above every process id: Perfetto takes a thread with its process's id for the main one.
    let ids: Vec<String> = (rows.iter().enumerate())
        .map(|(index, row)| format!(r#""pid":{},"tid":{}"#, row.place + 1, report.devices.len() + 1 + index))
        .collect();
    let texts: Vec<(Value, String)> = step
        .labels
        .iter()
        .map(|label| (label.name.as_str().into(), facts(label)))
        .collect();
    for (index, Row { title, spans, .. }) in rows.iter().enumerate() {
        write_name(out, ",\n", "thread", &ids[index], title, index)?;
        for &at in spans {
            row_of[at] = index;
            let span = &step.spans[at];
            let (name, facts) = &texts[span.label as usize];
            write_slice(out, &ids[index], span, name, step.label(span).part.name(), facts)?;
        }
    }
    for (id, (from, to)) in arrows(step).enumerate() {
        // An end binds to the slice around its time, and the middle is in no neighbour.
        for (at, phase) in [(from, r#""s""#), (to, r#""f","bp":"e""#)] {
            let Span { start, end, .. } = step.spans[at];
            let (ids, time) = (
                &ids[row_of[at]],
                Micros(start.whole_nanos().midpoint(end.whole_nanos())),
            );
            write!(
                out,
                ",\n{{\"ph\":{phase},\"name\":\"transfer\",\"cat\":\"transfer\",\"id\":{},{ids},\"ts\":{time}}}",
                id + 1
            )?;
        }
    }
    write_memory(step, out)?;
    out.write_all(b"\n]}\n")
}

fn write_name(out: &mut dyn Write, lead: &str, kind: &str, ids: &str, name: &str, rank: usize) -> io::Result<()> {
    writeln!(
        out,
        r#"{lead}{{"ph":"M","name":"{kind}_name",{ids},"args":{}}},"#,
        json!({ "name": name })
    )?;
    write!(
        out,
        r#"{{"ph":"M","name":"{kind}_sort_index",{ids},"args":{{"sort_index":{rank}}}}}"#
    )
}

/// The members of a slice's `args` that all runs of a label share.
fn facts(label: &Label) -> String {
    let Label { op, flops, bytes, .. } = label;
    let facts = match &label.activity {
        Activity::Kernel { bound, output, .. } => {
            json!({ "op": op.as_str(), "flops": flops, "bytes": bytes, "bound": bound, "output": output })
        }
        Activity::Collective(..) | Activity::Transfer => json!({ "op": op.as_str(), "bytes": bytes }),
        Activity::Other => json!({ "op": op.as_str() }),
    };
    let text = facts.to_string();
    text[1..text.len() - 1].to_owned()
}

fn write_slice(out: &mut dyn Write, ids: &str, span: &Span, name: &Value, part: &str, facts: &str) -> io::Result<()> {
    let (start, end) = (span.start.whole_nanos(), span.end.whole_nanos());
    let category = match span.track {
        Track::Passes => "pass",
        Track::Worker(_) | Track::Host(..) => "host",
        _ => part,
    };
    let (time, length) = (Micros(start), Micros(end - start));
    write!(
        out,
        ",\n{{\"ph\":\"X\",\"name\":{name},\"cat\":\"{category}\",{ids},\"ts\":{time},\"dur\":{length}"
    )?;
    if span.track.is_device() {
        write!(out, r#","args":{{{facts}"#)?;
        match span.pass {
            PassLabel::Only => {}
            PassLabel::MicroBatch(index) => write!(out, r#","micro_batch":{index}"#)?,
            PassLabel::Token(index) => write!(out, r#","token":{index}"#)?,
        }
        span.trip.map_or(Ok(()), |trip| write!(out, r#","trip":{trip}"#))?;
        out.write_all(b"}")?;
    }
    out.write_all(b"}")
}

/// From each producer to its transfer, and from the transfer to each reader.
fn arrows(step: &Chart) -> impl Iterator<Item = (usize, usize)> {
    let edges = (step.spans.iter().enumerate())
        .flat_map(|(child, span)| span.parents.iter().map(move |&parent| (parent as usize, child)));
    edges.filter(|&(parent, child)| {
        let ends = [&step.spans[parent], &step.spans[child]];
        ends.iter().any(|span| span.route().is_some())
            && ends
                .iter()
                .all(|span| span.start.whole_nanos() < span.end.whole_nanos())
    })
}

/// Each key of a counter is a track of its own, so only those that change are written.
fn write_memory(step: &Chart, out: &mut dyn Write) -> io::Result<()> {
    for (place, curve) in step.memory.iter().enumerate() {
        let mut before = ByKind::default();
        for &(time, live) in curve {
            let changed = ByKind::KINDS.into_iter().filter(|&kind| live[kind] != before[kind]);
            let mut values = Map::from_iter([("total".to_owned(), live.total().into())]);
            values.extend(changed.map(|kind| (kind.name().to_owned(), live[kind].into())));
            let (time, values) = (Micros(time.whole_nanos()), Value::Object(values));
            write!(
                out,
                ",\n{{\"ph\":\"C\",\"name\":\"memory\",\"pid\":{},\"ts\":{time},\"args\":{values}}}",
                place + 1
            )?;
            before = live;
        }
    }
    Ok(())
}
