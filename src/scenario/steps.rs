//! The time of any step of a server, however ragged: graphs are simulated on a grid, as needed, and interpolated.

use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashMap;

use super::forward::Forward;
use super::generation::Generator;
use super::{Settings, Setup, Simulator};
use crate::cluster::{Mesh, split_count};
use crate::error::Result;
use crate::graph::{Op, Sequences};
use crate::report::{DeviceReport, Report};

/// The first point after 0 on the axis of tokens already cached. Each later one is twice the last.
const LEAST_PAST: u64 = 128;

/// Sequences that each add `queries` tokens to `past` cached ones. Means need not be whole.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Group {
    pub count: f64,
    pub queries: f64,
    pub past: f64,
}

impl Group {
    fn tokens(&self) -> f64 {
        self.count * self.queries
    }
}

/// What one step works on.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Batch {
    pub decoding: Group,
    /// Prompts that start in this step.
    pub starting: Group,
    /// The prompt that an earlier step left unfinished.
    pub continuing: Group,
}

/// Seconds of a simulated step.
#[derive(Debug, Clone, Copy, Default)]
struct Parts {
    latency: f64,
    launches: f64,
    /// On the device, when it never waits for a launch. It includes the next two.
    device: f64,
    attention: f64,
    /// The embedding and the output layer.
    ends: f64,
}

impl Parts {
    fn of(forward: &Forward) -> Self {
        let mut parts = Self {
            latency: forward.latency().seconds(),
            ..Self::default()
        };
        for stage in &forward.stages {
            let (summary, pricer) = (stage.timeline.summary, stage.setup.pricer(&stage.placement));
            parts.launches += summary.host.seconds();
            parts.device += summary.queued.seconds();
            let ends = stage
                .timeline
                .slots
                .iter()
                .filter(|slot| stage.graph[slot.node].repeat().is_none());
            parts.ends += ends.map(|slot| slot.cost.total.seconds()).sum::<f64>();
            stage.graph.visit(&mut |graph, node, times| {
                if matches!(node.op, Op::Attention(_)) {
                    parts.attention += pricer.price(graph, node).total.seconds() * times.runs as f64;
                }
            });
        }
        parts
    }

    fn add(&mut self, other: &Self, weight: f64) {
        self.latency += weight * other.latency;
        self.launches += weight * other.launches;
        self.device += weight * other.device;
        self.attention += weight * other.attention;
        self.ends += weight * other.ends;
    }
}

/// Two neighbouring points of an axis, each with its weight.
type Neighbours = [(u64, f64); 2];

fn between(at: f64, below: u64, above: u64) -> Neighbours {
    let way = (at - below as f64) / (above - below) as f64;
    [(below, 1.0 - way), (above, way)]
}

/// On the axis 1, 2, 3, 4, 6, 8, 12, 16, …
fn around_count(at: f64) -> Neighbours {
    let whole = (at as u64).max(1);
    let spacing = 1 << whole.ilog2().saturating_sub(1);
    let below = whole / spacing * spacing;
    between(at.max(1.0), below, below + spacing)
}

/// Attention is close to linear in the cached tokens, so this axis is coarser.
fn around_past(at: f64) -> Neighbours {
    match at as u64 {
        ..LEAST_PAST => between(at, 0, LEAST_PAST),
        whole => between(at, 1 << whole.ilog2(), 2 << whole.ilog2()),
    }
}

type Points = FxHashMap<([u64; 3], bool), Parts>;

/// The steps of one replica.
pub struct StepTable {
    generator: Generator,
    points: Mutex<Points>,
}

/// The settings that step times depend on.
pub type Key = (Vec<String>, Mesh);

impl Simulator {
    /// Scenarios that differ only in their lengths, price or number of replicas share a table.
    pub(crate) fn step_table(&self, setup: &Setup) -> Result<Arc<StepTable>> {
        let mut replica = setup.clone();
        // Ranks that share experts step together.
        replica.mesh.data = setup.mesh.expert.div_ceil(setup.mesh.tensor);
        replica.mesh.per_node = setup.mesh.per_node.min(replica.mesh.ranks());
        let device = split_count(setup.settings.cluster.as_deref().unwrap_or_default())?
            .1
            .to_owned();
        let shared = Settings {
            cluster: Some(device),
            prompt: None,
            output: None,
            price: None,
            ..setup.settings.clone()
        };
        let key = (
            [vec![setup.scenario.model.clone()], shared.args()].concat(),
            replica.mesh,
        );
        self.step_tables.get(key, || {
            Ok(StepTable {
                generator: Generator::new(&Arc::new(replica)),
                points: Mutex::default(),
            })
        })
    }
}

impl StepTable {
    /// The seconds of a step, the engine's own work included.
    pub fn seconds(&self, batch: &Batch) -> Result<f64> {
        let mut points = self.points.lock().unwrap_or_else(PoisonError::into_inner);
        let Batch {
            decoding,
            starting,
            continuing,
        } = batch;
        let mut parts = |group: &Group, is_decode| self.interpolate(&mut points, group, is_decode);
        let host = self
            .generator
            .host_time((decoding.count + starting.count + continuing.count).round() as u64)
            .seconds();
        if starting.count + continuing.count == 0.0 {
            return Ok(host + parts(decoding, true)?.latency);
        }
        // Outside attention, a step costs what one prompt of as many tokens does, with more rows in the output layer.
        let tokens = decoding.tokens() + starting.tokens() + continuing.tokens();
        let whole = parts(
            &Group {
                count: 1.0,
                queries: tokens,
                past: 0.0,
            },
            false,
        )?;
        let mut device = whole.device - whole.attention;
        device += parts(starting, false)?.attention + parts(continuing, false)?.attention;
        if decoding.count > 0.0 {
            let (all, one) = (
                parts(decoding, true)?,
                parts(
                    &Group {
                        count: 1.0,
                        queries: 1.0,
                        past: 0.0,
                    },
                    true,
                )?,
            );
            device += all.attention + (all.ends - one.ends).max(0.0);
        }
        let lead_in = (whole.latency - whole.device.max(whole.launches)).max(0.0);
        Ok(host + lead_in + device.max(whole.launches))
    }

    fn interpolate(&self, points: &mut Points, group: &Group, is_decode: bool) -> Result<Parts> {
        let mut sum = Parts::default();
        if group.count == 0.0 {
            return Ok(sum);
        }
        let axes = [
            around_count(group.count),
            around_count(group.queries),
            around_past(group.past),
        ];
        for corner in 0..8 {
            let [(count, a), (queries, b), (past, c)] =
                [axes[0][corner & 1], axes[1][corner >> 1 & 1], axes[2][corner >> 2]];
            if a * b * c == 0.0 {
                continue;
            }
            let key = ([count, queries, past], is_decode);
            let parts = match points.get(&key) {
                Some(parts) => *parts,
                None => {
                    let sequences = Sequences {
                        count,
                        queries,
                        context: past + queries,
                    };
                    let parts = Parts::of(&self.generator.step(sequences, is_decode, (count, sequences.context))?);
                    points.insert(key, parts);
                    parts
                }
            };
            sum.add(&parts, a * b * c);
        }
        Ok(sum)
    }

    /// The memory of each stage in a step over `sequences`, beside the cache of one sequence of `cached` tokens.
    pub fn memory(&self, sequences: Sequences, cached: u64) -> Result<Vec<DeviceReport>> {
        let mut report = Report::default();
        self.generator
            .step(sequences, false, (1, cached))?
            .describe(&mut report);
        Ok(report.devices)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Scenario;

    #[test]
    fn the_neighbours_average_to_the_point() {
        assert_eq!(around_count(1.0), [(1, 1.0), (2, 0.0)]);
        assert_eq!(around_count(7.5), [(6, 0.25), (8, 0.75)]);
        assert_eq!(around_past(96.0), [(0, 0.25), (128, 0.75)]);
        assert_eq!(around_past(1280.0), [(1024, 0.75), (2048, 0.25)]);
    }

    #[test]
    fn the_table_is_close_to_the_graph_between_its_points() {
        let (simulator, scenario) = (
            Simulator::new(),
            Scenario::new("llama-3-8b").with("cluster", "h100-sxm").unwrap(),
        );
        let table = simulator
            .step_table(&Setup::resolve(&simulator, &scenario).unwrap())
            .unwrap();
        for (count, queries, past) in [
            (1, 1, 700),
            (45, 1, 3000),
            (1, 1800, 0),
            (5, 700, 0),
            (1, 3500, 5000),
            (50, 20, 0),
        ] {
            let group = Group {
                count: count as f64,
                queries: queries as f64,
                past: past as f64,
            };
            let batch = match (queries, past) {
                (1, _) => Batch {
                    decoding: group,
                    ..Batch::default()
                },
                (_, 0) => Batch {
                    starting: group,
                    ..Batch::default()
                },
                _ => Batch {
                    continuing: group,
                    ..Batch::default()
                },
            };
            let (generator, context) = (&table.generator, past + queries);
            let step = generator
                .step(
                    Sequences {
                        count,
                        queries,
                        context,
                    },
                    queries == 1,
                    (count, context),
                )
                .unwrap();
            let ratio = table.seconds(&batch).unwrap() / (step.latency() + generator.host_time(count)).seconds();
            assert!((ratio - 1.0).abs() < 0.05, "{group:?}: {ratio}");
        }
    }
}
