//! Small graphs for tests, and a rig that takes them down the same road as a model file.

pub mod random;

use std::sync::Arc;

use tempfile::TempDir;

use crate::compile::{Key, Segment, Site};
use crate::error::Result;
use crate::graph::{Builder, DType, Func, Graph, Lowered, Node, Op, Reduction, Role, Tensor, ValueId};
use crate::import::{Binding, Facts, Importer, Inputs, Model};
use crate::memory::Lifetimes;
use crate::schedule::Timeline;
use crate::{Report, Scenario, Simulator};

/// Two GPUs and a CPU, which all move a byte in a nanosecond and compute at once.
const CLUSTER: &str = r#"
device = [
    { name = "gpu", kind = "gpu", count = 2, bandwidth = "1 GB/s", peak = { fp32 = "1000 TFLOP/s" } },
    { name = "cpu", kind = "cpu", bandwidth = "1 GB/s", peak = { fp32 = "1000 TFLOP/s" } },
]
network = { intra_node = "1 GB/s" }
"#;

/// An op that is neither element-wise nor free.
pub const KERNEL: Op = Op::Reduce(Reduction::Other);

pub fn bytes(count: u64) -> Tensor {
    Tensor::new(DType::Int8, [count])
}

pub fn micros(seconds: f64) -> f64 {
    (seconds * 1e9).round() / 1e3
}

impl Builder {
    /// A node with one output, whose op in the file is its name.
    pub fn op(&mut self, name: &str, op: Op, inputs: &[ValueId], output: Tensor) -> ValueId {
        self.add(Node::named(name, name), inputs, Lowered::new(op, output))
            .unwrap()[0]
    }

    pub fn given(&mut self, name: &str, role: Role, tensor: Tensor) -> ValueId {
        self.source(Node::named(name, name), role, tensor).unwrap()
    }

    pub fn input(&mut self, name: &str, size: u64) -> ValueId {
        self.given(name, Role::Input, bytes(size))
    }

    pub fn kernel(&mut self, name: &str, inputs: &[ValueId], size: u64) -> ValueId {
        self.op(name, KERNEL, inputs, bytes(size))
    }

    /// An element-wise op, shaped like its first input.
    pub fn map(&mut self, name: &str, inputs: &[ValueId]) -> ValueId {
        self.op(name, Op::Map(Func::Add), inputs, self.tensor(inputs[0]).like())
    }

    pub fn newest(&mut self) -> &mut Node {
        let id = self.last().unwrap();
        &mut self.graph[id]
    }
}

type Recipe = dyn Fn(&mut Builder, &Binding) -> Result<Vec<ValueId>> + Send + Sync;

struct Sketch(Arc<Recipe>);

impl Importer for Sketch {
    fn lower(&self, builder: &mut Builder, binding: &Binding) -> Result<Facts> {
        builder.graph.outputs = self.0(builder, binding)?;
        Ok(Facts {
            inputs: Inputs {
                is_open: true,
                ..Inputs::default()
            },
            ..Facts::default()
        })
    }
}

/// A scenario on [`CLUSTER`], under a runtime that has no costs and keeps program order until it is told otherwise.
#[derive(Clone)]
pub struct Rig {
    recipe: Arc<Recipe>,
    scenario: Scenario,
    profile: toml::Table,
    folder: Arc<TempDir>,
}

impl Rig {
    /// `recipe` builds the graph, and returns its outputs.
    pub fn new(recipe: impl Fn(&mut Builder, &Binding) -> Result<Vec<ValueId>> + Send + Sync + 'static) -> Self {
        let (scenario, folder) = (Scenario::new("sketch"), Arc::new(TempDir::new().unwrap()));
        let rig = Self {
            recipe: Arc::new(recipe),
            scenario,
            profile: toml::Table::new(),
            folder,
        };
        rig.file("cluster", "toml", CLUSTER)
            .runtime("order = 'program'\nestimator = 'roofline'")
    }

    pub fn of(recipe: impl Fn(&mut Builder) -> Vec<ValueId> + Send + Sync + 'static) -> Self {
        Self::new(move |builder, _| Ok(recipe(builder)))
    }

    pub fn flag(&self, flag: &str, value: impl std::fmt::Display) -> Self {
        Self {
            scenario: self.scenario.clone().with(flag, value).unwrap(),
            ..self.clone()
        }
    }

    /// Sets a flag to a new file with this text.
    pub fn file(&self, flag: &str, extension: &str, text: &str) -> Self {
        let number = self.folder.path().read_dir().unwrap().count();
        let path = self.folder.path().join(format!("{number}.{extension}"));
        std::fs::write(&path, text).unwrap();
        self.flag(flag, path.display())
    }

    /// Sets keys of the runtime's profile, given as TOML.
    pub fn runtime(&self, keys: &str) -> Self {
        let mut profile = self.profile.clone();
        profile.extend(keys.parse::<toml::Table>().unwrap());
        Self {
            profile: profile.clone(),
            ..self.file("runtime", "toml", &profile.to_string())
        }
    }

    /// Gives nodes their times, in microseconds.
    pub fn costs(&self, times: &[(&str, u64)]) -> Self {
        if times.is_empty() {
            return self.clone();
        }
        let rows: String = times.iter().map(|(name, time)| format!("{name},{time}e-6\n")).collect();
        self.file("costs", "csv", &format!("name,seconds\n{rows}"))
    }

    fn simulator(&self) -> Simulator {
        Simulator::new()
            .with_model(Model::built_by("sketch", Sketch(self.recipe.clone())))
            .unwrap()
    }

    pub fn try_report(&self) -> Result<Report> {
        Ok(self.simulator().evaluate(&self.flag("nodes", true).scenario)?.report)
    }

    pub fn report(&self) -> Report {
        self.try_report().unwrap()
    }

    pub fn pass(&self) -> Pass {
        let simulator = self.simulator();
        let key = Key::forward(&simulator.job(&self.scenario).unwrap());
        let segment = simulator.compiler.compile(&key).unwrap().segments[0].clone();
        Pass {
            segment,
            report: simulator.evaluate(&self.scenario).unwrap().report,
        }
    }
}

/// A forward pass as it was compiled, and its report.
pub struct Pass {
    segment: Arc<Segment>,
    pub report: Report,
}

impl Pass {
    pub fn graph(&self) -> &Graph {
        &self.segment.graph
    }

    pub fn timeline(&self) -> &Timeline {
        &self.segment.blocks[0].timeline
    }

    pub fn site(&self) -> &Site {
        &self.segment.site
    }

    pub fn lifetimes(&self) -> Lifetimes<'_> {
        self.segment.footprint(true).lifetimes
    }
}
