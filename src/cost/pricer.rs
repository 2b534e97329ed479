//! Prices any node of a run: kernels by the estimator, traffic by the links, and whatever the user has timed as given.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Cost, Estimator, Fabric, Kernel, Roofline, collective_time, transfer_time, weights};
use crate::cluster::{Cluster, Device, Mesh, Span};
use crate::error::{Result, error};
use crate::files::Table;
use crate::graph::{Axis, CollectiveKind, FeedForward, Graph, Node, Op, Part, Transfer};
use crate::runtime::Runtime;
use crate::units::Picos;

/// Bytes a second of a PCIe 5.0 x16 slot.
const FASTEST_PCIE: f64 = 64e9;

/// Times by node name, from `--costs`.
#[derive(Debug, Clone, Default)]
pub struct KnownCosts {
    times: FxHashMap<String, Picos>,
    source: String,
}

impl KnownCosts {
    pub const COLUMNS: [&str; 2] = ["name", "seconds"];

    pub fn from_table(table: &Table) -> Result<Self> {
        if table.rows().len() == 0 {
            return Err(error!(
                "the table has no rows",
                help("add a node and its time, or drop --costs")
            )
            .at(table.source()));
        }
        table.require(&Self::COLUMNS)?;
        let mut times = FxHashMap::default();
        for row in table.rows() {
            let (name, time) = (row.text("name")?, Picos::from_seconds(row.number("seconds")?));
            if times
                .insert(name.to_owned(), time)
                .is_some_and(|earlier| earlier != time)
            {
                return Err(row.blame(error!(
                    "`{name}` already has another time",
                    help("keep one row for each node")
                )));
            }
        }
        Ok(Self {
            times,
            source: table.source().to_owned(),
        })
    }

    /// The name of their table.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The names, sorted.
    pub fn names(&self) -> Vec<&str> {
        let mut names: Vec<&str> = self.times.keys().map(String::as_str).collect();
        names.sort_unstable();
        names
    }

    pub fn get(&self, node: &Node) -> Option<Picos> {
        if self.times.is_empty() {
            None
        } else {
            self.times.get(node.name.as_str()).copied()
        }
    }
}

#[derive(Clone, Copy)]
pub struct Pricer<'a> {
    pub estimator: &'a dyn Estimator,
    pub runtime: &'a Runtime,
    pub cluster: &'a Cluster,
    /// The devices of the run, which `Node::device` indexes.
    pub devices: &'a [Arc<Device>],
    pub mesh: Mesh,
    pub known: &'a KnownCosts,
}

impl Pricer<'_> {
    pub fn device_of(&self, node: &Node) -> &Device {
        &self.devices[usize::from(node.device)]
    }

    /// The estimator's own word on any node, or the user's.
    pub fn estimate(&self, graph: &Graph, node: &Node) -> Cost {
        match self.known.get(node) {
            Some(time) => Cost::overlapped(time, Picos::ZERO),
            None => self.estimator.estimate(&Kernel::new(graph, node), self.device_of(node)),
        }
    }

    pub fn price(&self, graph: &Graph, node: &Node) -> Cost {
        if let Some(time) = self.known.get(node) {
            return Cost::overlapped(time, Picos::ZERO);
        }
        let device = self.device_of(node);
        let traffic = |time| Cost::default().with_total(time);
        let runtime = self.runtime;
        let speed = match &node.op {
            _ if node.is_free() => return Cost::default(),
            Op::Transfer(Transfer::Send { from }) => {
                let rate = self.cluster.link_between(&self.devices[usize::from(*from)], device);
                return traffic(transfer_time(graph.work(node).bytes, rate));
            }
            Op::Collective(collective) => {
                let (bytes, span) = (graph.work(node).bytes, self.mesh.span(collective.group));
                return traffic(
                    collective
                        .forward
                        .map_or(Picos::ZERO, |kind| self.collective(kind, bytes, span)),
                );
            }
            Op::Contract(_)
                if node
                    .inputs
                    .get(1)
                    .is_some_and(|&weight| graph[weight].axes[0] == Axis::Experts) =>
            {
                runtime.product_speed * runtime.expert_speed
            }
            Op::Contract(_) | Op::Conv(_) | Op::Recurrent(_) => runtime.product_speed,
            Op::Attention(_) => runtime.attention_speed,
            _ => runtime.memory_speed,
        };
        let kernel = Kernel::new(graph, node);
        let cost = self.at_speed(&kernel, device, speed);
        let cost = weights::as_runtime_multiplies(cost, &kernel, device, runtime);
        cost.with_total(self.beside_expert_launches(cost.total, node))
    }

    /// The device works on one expert while the host launches the next. As with arithmetic and traffic, the two overlap
    /// only in part.
    fn beside_expert_launches(&self, time: Picos, node: &Node) -> Picos {
        let is_routed =
            matches!(node.part, Part::Gate(kind) | Part::Up(kind) | Part::Down(kind) if kind == FeedForward::Routed);
        match node.op {
            Op::Contract(ref product) if is_routed && self.runtime.expert_launch_time.0 > Picos::ZERO => {
                let launches = self.runtime.expert_launch_time.0 * product.batch;
                Picos::from_seconds(time.seconds().hypot(launches.seconds()))
            }
            _ => time,
        }
    }

    /// The estimate, as the runtime's own kernels change it. No runtime speeds a kernel up beyond the data sheet.
    fn at_speed(&self, kernel: &Kernel<'_>, device: &Device, speed: f64) -> Cost {
        let usual = self.estimator.estimate(kernel, device);
        let mut cost = usual.scaled(1.0 / speed);
        let overhead = cost.total - cost.compute.max(cost.memory).min(cost.total);
        cost.total = cost.total - overhead + overhead.scaled(self.runtime.kernel_overhead);
        if cost.total < usual.total {
            let limit = Roofline.estimate(kernel, device);
            cost.compute = cost.compute.max(limit.compute.min(usual.compute));
            cost.memory = cost.memory.max(limit.memory.min(usual.memory));
            cost.total = cost.total.max(limit.total.min(usual.total));
        }
        cost
    }

    /// No runtime takes a collective past the speed of the wire.
    pub fn collective(&self, kind: CollectiveKind, bytes: u64, span: Span) -> Picos {
        let runtime = self.runtime;
        let [latency, whole] = [0, bytes].map(|bytes| collective_time(kind, bytes, span, self.cluster));
        let mut moving = (whole - latency).scaled(1.0 / runtime.collective_speed);
        if runtime.collective_speed > 1.0 {
            moving = moving.max(
                Fabric::of(self.cluster)
                    .ideal_time(kind, bytes, span)
                    .min(whole - latency),
            );
        }
        let direct = runtime.direct_reduce_time.0;
        let sees_peers = span.nodes == 1 && (span.ranks == 2 || self.cluster.intra_node() > FASTEST_PCIE);
        let is_direct = kind == CollectiveKind::AllReduce && sees_peers && span.ranks > 1 && direct > Picos::ZERO;
        moving
            + if is_direct {
                direct
            } else {
                latency.scaled(runtime.collective_latency)
            }
    }
}
