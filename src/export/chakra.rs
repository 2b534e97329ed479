//! MLCommons Chakra execution traces: one file for each rank, and the groups of its collectives.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use prost::Message;
use rustc_hash::FxHashMap;

use super::step::{Activity, Chart, Span, Track};
use crate::cluster::{Mesh, Peers};
use crate::error::{Error, Located, Result, ensure};
use crate::files::Sink;
use crate::graph::{CollectiveKind, Group};
use crate::protobuf::chakra::attribute::Value;
use crate::protobuf::chakra::{Attribute, GlobalMetadata, Node, NodeType};
use crate::simulator::Simulation;
use crate::units::{Picos, show};

/// Over all ranks; about 2 GB.
const MOST_NODES: u64 = 20_000_000;
const MOST_RANKS: u64 = 16_384;

fn with_ending(prefix: &Path, ending: &str) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(ending);
    path.into()
}

fn rank_file(prefix: &Path, rank: u64) -> PathBuf {
    with_ending(prefix, &format!(".{rank}.et"))
}

fn groups_file(prefix: &Path) -> PathBuf {
    with_ending(prefix, ".groups.json")
}

/// The files that a trace of any size has.
pub fn least_files(prefix: &Path) -> Result<Vec<PathBuf>> {
    ensure!(
        !prefix.to_string_lossy().ends_with(std::path::is_separator),
        "{} is a folder",
        prefix.display(),
        help(
            "give the start of the files' names, as in {}",
            prefix.join("run").display()
        )
    );
    ensure!(
        prefix.as_os_str() != "-",
        "Chakra traces are several files, and cannot go to standard output",
        help("give the start of the files' names, as in --chakra run")
    );
    Ok(vec![rank_file(prefix, 0), groups_file(prefix)])
}

/// The ranks of each place, and of all places.
fn width_and_ranks(simulation: &Simulation) -> (u64, u64) {
    let places = &simulation.report.devices;
    let width = places.first().map_or(1, |device| device.count.max(1));
    (width, width.saturating_mul(places.len() as u64))
}

/// A warning, if an earlier trace with more ranks has files here: a reader that globs would mix the two.
pub fn stale_files(simulation: &Simulation, prefix: &Path) -> Option<String> {
    let (_, ranks) = width_and_ranks(simulation);
    let last = (ranks..MOST_RANKS)
        .take_while(|&rank| rank_file(prefix, rank).exists())
        .last()?;
    let [from, to] = [ranks, last].map(|rank| rank_file(prefix, rank).display().to_string());
    Some(match last == ranks {
        true => format!("{from} is left from an earlier trace with more ranks; remove it"),
        false => format!("{from} to {to} are left from an earlier trace with more ranks; remove them"),
    })
}

pub fn write(simulation: &Simulation, prefix: &Path, sink: &mut dyn Sink) -> Result<()> {
    let step = Chart::of(simulation).at(|| prefix.display())?;
    let (width, ranks) = width_and_ranks(simulation);
    let mut writer = Writer::new(&step, simulation.mesh, width);
    let nodes = width.saturating_mul(writer.work.iter().map(|own| own.len() as u64).sum());
    let check_size = || {
        ensure!(
            nodes <= MOST_NODES && ranks <= MOST_RANKS,
            "the traces would hold {} nodes on {} ranks, and the most is {} on {}",
            show::grouped(nodes),
            show::grouped(ranks),
            show::grouped(MOST_NODES),
            show::grouped(MOST_RANKS),
            help("narrow it with a smaller --cluster, --global-batch or --output")
        );
        Ok(())
    };
    check_size().at(|| prefix.display())?;
    for rank in 0..ranks {
        sink.write(&rank_file(prefix, rank), &mut |out| writer.write_rank(rank, out))?;
    }
    let groups: BTreeMap<usize, &Vec<u64>> = writer.groups.iter().map(|(members, &id)| (id, members)).collect();
    let text = serde_json::to_string(&groups).map_err(Error::new)?;
    sink.write(&groups_file(prefix), &mut |out| writeln!(out, "{text}"))
}

struct Writer<'a> {
    step: &'a Chart,
    mesh: Mesh,
    /// The ranks of each place, which all do the same work.
    width: u64,
    /// The spans that each place takes part in.
    work: Vec<Vec<usize>>,
    /// The id of each set of ranks, from 1: to ASTRA-sim, 0 is every rank.
    groups: FxHashMap<Vec<u64>, usize>,
}

fn attribute(name: &str, value: Value) -> Attribute {
    Attribute {
        name: name.to_owned(),
        value: Some(value),
    }
}

/// A span has an even id, and its receiving end the odd one after it.
fn id_of(index: usize, is_receive: bool) -> u64 {
    2 * index as u64 + 2 + u64::from(is_receive)
}

fn point_to_point(from: u64, to: u64, tag: usize, bytes: u64) -> Vec<Attribute> {
    vec![
        attribute("comm_size", Value::Int64Val(bytes as i64)),
        attribute("comm_src", Value::Int32Val(from as i32)),
        attribute("comm_dst", Value::Int32Val(to as i32)),
        attribute("comm_tag", Value::Int32Val(tag as i32)),
    ]
}

impl<'a> Writer<'a> {
    fn new(step: &'a Chart, mesh: Mesh, width: u64) -> Self {
        let mut work = vec![Vec::new(); step.memory.len()];
        for (index, span) in step.spans.iter().enumerate().filter(|(_, span)| span.track.is_device()) {
            match span.route() {
                Some((from, to)) if from != to => [from, to].into_iter().for_each(|place| work[place].push(index)),
                _ => work[span.place].push(index),
            }
        }
        Self {
            step,
            mesh,
            width,
            work,
            groups: FxHashMap::default(),
        }
    }

    fn is_ring(&self, span: &Span) -> bool {
        matches!(
            self.step.label(span).activity,
            Activity::Collective(CollectiveKind::SendReceive, ..)
        )
    }

    /// The node of `place` that stands for the end of a span. A control edge from another place has none.
    fn seen_from(&self, place: usize, index: usize) -> Option<u64> {
        let span = &self.step.spans[index];
        match span.route() {
            Some((from, _)) if from == place => Some(id_of(index, false)),
            Some((_, to)) => (to == place).then(|| id_of(index, true)),
            None => (span.place == place).then(|| id_of(index, self.is_ring(span))),
        }
    }

    /// The type and the attributes of each node that a span is to this rank.
    fn roles(
        &mut self,
        rank: u64,
        index: usize,
        known: &mut FxHashMap<(Group, Peers), Vec<u64>>,
    ) -> Vec<(NodeType, Vec<Attribute>)> {
        let (span, width) = (&self.step.spans[index], self.width);
        let label = self.step.label(span);
        if let Some((from, to)) = span.route().filter(|(from, to)| from != to) {
            let [from, to] = [from, to].map(|place| place as u64 * width + rank % width);
            let role = if from == rank {
                NodeType::Send
            } else {
                NodeType::Receive
            };
            return vec![(role, point_to_point(from, to, index, label.bytes))];
        }
        let Activity::Collective(kind, group, peers) = label.activity else {
            let flops = attribute("num_ops", Value::Int64Val(label.flops as i64));
            return vec![(
                NodeType::Compute,
                vec![flops, attribute("tensor_size", Value::Uint64Val(label.bytes))],
            )];
        };
        let members = known
            .entry((group, peers))
            .or_insert_with(|| self.mesh.members(group, peers, rank));
        let (size, own) = (members.len(), members.partition_point(|&member| member < rank));
        let (number, input_bytes) = match kind {
            CollectiveKind::AllReduce => (0, label.bytes),
            CollectiveKind::AllGather => (2, label.bytes.div_ceil(size as u64)),
            CollectiveKind::AllToAll => (6, label.bytes),
            CollectiveKind::ReduceScatter => (7, label.bytes),
            // One turn of a ring.
            CollectiveKind::SendReceive => {
                let (next, previous) = (members[(own + 1) % size], members[(own + size - 1) % size]);
                return vec![
                    (NodeType::Send, point_to_point(rank, next, index, label.bytes)),
                    (NodeType::Receive, point_to_point(previous, rank, index, label.bytes)),
                ];
            }
        };
        let id = self.groups.get(members).copied().unwrap_or_else(|| {
            self.groups.insert(members.clone(), self.groups.len() + 1);
            self.groups.len()
        });
        let attributes = vec![
            attribute("comm_type", Value::Int64Val(number)),
            attribute("comm_size", Value::Int64Val(input_bytes as i64)),
            attribute("pg_name", Value::StringVal(id.to_string())),
        ];
        vec![(NodeType::Collective, attributes)]
    }

    fn write_rank(&mut self, rank: u64, out: &mut dyn Write) -> io::Result<()> {
        let schema = attribute("schema", Value::StringVal("1.0.2-chakra.1.0.0".to_owned()));
        let metadata = GlobalMetadata {
            version: "1.0.0".to_owned(),
            attr: vec![schema],
        };
        out.write_all(&metadata.encode_length_delimited_to_vec())?;
        let (step, place) = (self.step, (rank / self.width) as usize);
        // The last node of each track and its busy time, from which lengths are rounded so that no remainder is lost.
        let mut tracks = FxHashMap::<(usize, Track), (Option<u64>, Picos)>::default();
        let mut known = FxHashMap::default();
        for position in 0..self.work[place].len() {
            let index = self.work[place][position];
            let span = &step.spans[index];
            let (last, busy) = tracks.entry((span.place, span.track)).or_default();
            let before = std::mem::replace(busy, *busy + (span.end - span.start));
            let parents = span
                .parents
                .iter()
                .filter_map(|&parent| self.seen_from(place, parent as usize));
            let mut data_deps: Vec<u64> = parents.chain(*last).collect();
            data_deps.sort_unstable();
            data_deps.dedup();
            for (role, mut attr) in self.roles(rank, index, &mut known) {
                attr.push(attribute("is_cpu_op", Value::BoolVal(false)));
                let node = Node {
                    id: id_of(index, role == NodeType::Receive),
                    name: step.label(span).name.to_string(),
                    r#type: role.into(),
                    data_deps: data_deps.clone(),
                    start_time_micros: span.start.whole_micros(),
                    duration_micros: busy.whole_micros() - before.whole_micros(),
                    attr,
                };
                *last = Some(node.id);
                out.write_all(&node.encode_length_delimited_to_vec())?;
            }
        }
        Ok(())
    }
}
