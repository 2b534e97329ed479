//! Adds up where the time of a step goes: by op type, by node, and by what limits it.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use crate::cluster::{Device, DeviceKind};
use crate::cost::{Cost, Estimator, Kernel, KernelClass, Pricer, Roofline};
use crate::graph::{DType, Graph, MemoryKind, Op, ValueId};
use crate::machine::Program;
use crate::report::{Bound, LISTED_NODES, OpTime, TimeSplit};
use crate::schedule::{Slot, Timeline};
use crate::units::Picos;

const BOUNDS: [Bound; 5] = [
    Bound::Compute,
    Bound::Memory,
    Bound::Launch,
    Bound::Communication,
    Bound::Bubble,
];

#[derive(Debug, Clone, Copy, Default)]
struct Sum {
    runs: f64,
    /// By bound.
    seconds: [f64; 4],
    ideal_seconds: f64,
    flops: f64,
    bytes: f64,
}

impl Bound {
    pub(crate) fn of(kernel: &Kernel<'_>, cost: Cost, device: &Device) -> Self {
        // What a GPU's cores spend on a kernel of little arithmetic is spent on loading.
        let streams = || {
            device.kind == DeviceKind::Gpu && kernel.ideal_memory_seconds(device) > kernel.ideal_compute_seconds(device)
        };
        match kernel.node.op {
            Op::Collective(_) | Op::Transfer(_) => Self::Communication,
            _ if cost.total > cost.compute.max(cost.memory) * 2 => Self::Launch,
            _ if cost.memory > cost.compute || (cost.memory > Picos::ZERO && streams()) => Self::Memory,
            _ => Self::Compute,
        }
    }
}

impl Sum {
    fn of(kernel: &Kernel<'_>, slot: &Slot, runs: f64, pricer: &Pricer<'_>) -> Self {
        let (cost, device) = (slot.cost, pricer.device_of(kernel.node));
        let bound = Bound::of(kernel, cost, device);
        let mut seconds = [0.0; 4];
        seconds[bound as usize] = cost.total.seconds() * runs;
        let ideal = Roofline.estimate(kernel, device).total;
        Self {
            runs,
            seconds,
            ideal_seconds: ideal.seconds() * runs,
            flops: kernel.flops() * runs,
            bytes: kernel.bytes() as f64 * runs,
        }
    }

    fn add(&mut self, other: &Self) {
        self.runs += other.runs;
        self.seconds
            .iter_mut()
            .zip(other.seconds)
            .for_each(|(own, other)| *own += other);
        self.ideal_seconds += other.ideal_seconds;
        self.flops += other.flops;
        self.bytes += other.bytes;
    }

    fn total(&self) -> f64 {
        self.seconds.iter().sum()
    }

    fn report(&self, name: &str, op: &str, all_seconds: f64) -> OpTime {
        let (seconds, bound) = (self.total(), largest(self.seconds));
        OpTime {
            name: name.to_owned(),
            op: op.to_owned(),
            runs: self.runs.round() as u64,
            seconds,
            share: seconds / all_seconds,
            flops: self.flops,
            bytes: self.bytes,
            bound,
            efficiency: (bound != Bound::Communication).then(|| self.ideal_seconds / seconds),
        }
    }
}

fn largest<const N: usize>(seconds: [f64; N]) -> Bound {
    BOUNDS
        .into_iter()
        .zip(seconds)
        .rev()
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .map(|(bound, _)| bound)
        .unwrap_or_default()
}

#[derive(Debug, Clone, Default)]
pub struct Tally {
    ops: BTreeMap<String, Sum>,
    /// By name and op. Only the costliest of each timeline, and the nodes of numbered blocks, which are merged.
    nodes: BTreeMap<(String, String), Sum>,
    /// The time of kernels that an estimator priced.
    pub seconds_by_class: BTreeMap<KernelClass, f64>,
    /// The types of the products on each device of the run.
    pub product_types: BTreeSet<(u16, DType)>,
    /// The time that all products would take at the data sheet's peak.
    pub seconds_at_peak: f64,
    /// Some traffic leaves its node.
    pub crosses_nodes: bool,
    /// What the host spends on launches for a mean stage, whether or not the device waits for them.
    pub launch_seconds: f64,
    pub has_recurrence: bool,
    /// Some weights are narrower than the arithmetic that reads them.
    pub widens_weights: bool,
}

impl Tally {
    /// Of one device of each stage.
    pub fn of(program: &Program) -> Self {
        let mut tally = Self {
            crosses_nodes: program.crosses_nodes(),
            ..Self::default()
        };
        for (block, runs) in program.block_counts() {
            let segment = &program.library.segments[block.segment];
            let launches = segment.blocks[block.index].timeline.summary.host.seconds();
            tally.launch_seconds += launches * runs as f64 / program.stages.len() as f64;
            tally.add(
                &segment.graph,
                &segment.blocks[block.index].timeline,
                runs as f64,
                &segment.site.pricer(),
            );
        }
        tally
    }

    /// Counts a timeline that runs `times` in a step.
    fn add(&mut self, graph: &Graph, timeline: &Timeline, times: f64, pricer: &Pricer<'_>) {
        let mut ops = FxHashMap::<&str, Sum>::default();
        let mut costliest: Vec<(&crate::graph::Node, Sum)> = Vec::new();
        let mut merged = FxHashMap::<(String, &str), Sum>::default();
        timeline.visit(graph, 1, &mut |graph, slot, runs| {
            if slot.cost.total == Picos::ZERO || runs == 0 {
                return;
            }
            let (kernel, runs) = (Kernel::new(graph, &graph[slot.node]), runs as f64 * times);
            let (node, sum) = (kernel.node, Sum::of(&kernel, slot, runs, pricer));
            ops.entry(&node.op_name).or_default().add(&sum);
            if let Some(class) = KernelClass::of(&node.op).filter(|_| pricer.known.get(node).is_none()) {
                *self.seconds_by_class.entry(class).or_default() += sum.total();
            }
            if let Op::Collective(collective) = node.op {
                self.crosses_nodes |= pricer.mesh.span(collective.group).nodes > 1;
            }
            self.has_recurrence |= matches!(node.op, Op::Recurrence(_) | Op::Recurrent(_));
            let is_narrow =
                |&input: &ValueId| graph[input].kind == MemoryKind::Weights && graph[input].dtype.is_narrow();
            self.widens_weights |= !kernel.dtype().is_narrow() && node.inputs.iter().any(is_narrow);
            if kernel.is_matrix() {
                self.product_types.insert((node.device, kernel.dtype()));
                // Scores that a mask hides are not computed.
                let flops = kernel.work.matmul_flops.min(kernel.work.flops);
                self.seconds_at_peak += flops * runs / pricer.device_of(node).flops_per_second(kernel.dtype());
            }
            if let Some(name) = node.name_in_any_block() {
                merged.entry((name, &node.op_name)).or_default().add(&sum);
            } else if costliest
                .get(4 * LISTED_NODES - 1)
                .is_none_or(|(_, least)| least.total() < sum.total())
            {
                costliest.insert(
                    costliest.partition_point(|(_, other)| other.total() >= sum.total()),
                    (node, sum),
                );
                costliest.truncate(4 * LISTED_NODES);
            }
        });
        for (op, sum) in ops {
            self.ops.entry(op.to_owned()).or_default().add(&sum);
        }
        for ((name, op), sum) in merged {
            self.nodes.entry((name, op.to_owned())).or_default().add(&sum);
        }
        for (node, sum) in costliest {
            self.nodes
                .entry((node.name.to_string(), node.op_name.to_string()))
                .or_default()
                .add(&sum);
        }
    }

    fn all(&self) -> Sum {
        let mut all = Sum::default();
        self.ops.values().for_each(|sum| all.add(sum));
        all
    }

    /// The time of everything but communication.
    pub fn kernel_seconds(&self) -> f64 {
        self.all().seconds[..Bound::Communication as usize].iter().sum()
    }

    /// The op types, and the costliest nodes.
    pub fn lists(&self) -> (Vec<OpTime>, Vec<OpTime>) {
        let all_seconds = self.all().total();
        let mut ops: Vec<OpTime> = self
            .ops
            .iter()
            .map(|(op, sum)| sum.report(op, op, all_seconds))
            .collect();
        let mut nodes: Vec<OpTime> = self
            .nodes
            .iter()
            .map(|((name, op), sum)| sum.report(name, op, all_seconds))
            .collect();
        for list in [&mut ops, &mut nodes] {
            list.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        }
        nodes.truncate(LISTED_NODES);
        (ops, nodes)
    }

    /// What takes the largest share of a step with this split.
    pub fn bound(&self, time: &TimeSplit) -> Bound {
        let [compute, memory, launch, _] = self.all().seconds;
        let scale = time.compute_seconds / (compute + memory + launch).max(f64::MIN_POSITIVE);
        largest([
            compute * scale,
            memory * scale,
            launch * scale + time.host_seconds,
            time.communication_seconds,
            time.bubble_seconds,
        ])
    }
}
