//! A plan as a tool's writer gets it, and what the writer makes of it.

use serde_json::{Map, Value};

use super::reading::Part;
use super::tools::Tool;
use crate::import::Model;
use crate::import::transformer::Architecture;
use crate::scenario::{Extent, Offload, Overlap, Settings};
use crate::serving::{Layout, Options};

#[derive(Clone, Copy)]
pub struct Plan<'a> {
    pub model: &'a Model,
    pub architecture: &'a Architecture,
    /// The tool's name for the model.
    pub checkpoint: &'a str,
    /// For training, as resolved. For an engine, only those that were asked for, since it has the same defaults.
    pub settings: &'a Settings,
    pub options: &'a Options,
    pub devices: u64,
    /// In one machine, which in a rack is less than a node of the network.
    pub per_node: u64,
    /// The engine is to shorten its context to what its cache holds.
    pub fits_context: bool,
    /// Of a pipeline, where it is known.
    pub layers_by_chunk: &'a [u64],
    pub pool: Option<Pool>,
    /// The user's own files.
    pub parts: &'a [Part],
}

/// Of a service whose prompts are read apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pool {
    Prefill,
    Decode,
}

impl Plan<'_> {
    pub fn tp(&self) -> u64 {
        self.settings.tp.unwrap_or(1)
    }

    pub fn pp(&self) -> u64 {
        self.settings.pp.unwrap_or(1)
    }

    pub fn cp(&self) -> u64 {
        self.settings.cp.unwrap_or(1)
    }

    pub fn ep(&self) -> u64 {
        self.settings.ep.unwrap_or(1)
    }

    pub fn zero(&self) -> u64 {
        self.settings.zero.unwrap_or(0)
    }

    pub fn attention_dp(&self) -> u64 {
        Layout::of(self.settings, self.options).attention
    }

    /// The devices of one server.
    pub fn replica_devices(&self) -> u64 {
        Layout::of(self.settings, self.options).devices()
    }

    /// The data-parallel replicas of a training run.
    pub fn replicas(&self) -> u64 {
        (self.devices / self.tp() / self.pp() / self.cp()).max(1)
    }

    pub fn batch(&self) -> u64 {
        self.settings.batch.and_then(Extent::exact).unwrap_or(1)
    }

    pub fn seq(&self) -> Option<u64> {
        self.settings.seq.and_then(Extent::exact)
    }

    /// The passes of each replica in a step.
    pub fn passes(&self) -> u64 {
        let counted = self
            .settings
            .global_batch
            .map(|global| global / self.batch() / self.replicas());
        counted.or(self.settings.accumulate).unwrap_or(1).max(1)
    }

    pub fn global_batch(&self) -> u64 {
        self.passes()
            .saturating_mul(self.batch())
            .saturating_mul(self.replicas())
    }

    pub fn offloads(&self, item: Offload) -> bool {
        self.settings.offload.is_some_and(|list| list.has(item))
    }

    /// Never for traffic that the plan does not have, or cannot hide.
    pub fn overlaps(&self, item: Overlap) -> bool {
        let is_possible = match item {
            Overlap::Tensor => self.tp() > 1 && self.settings.sequence_parallel,
            Overlap::Pipeline => self.pp() > 1,
            Overlap::Expert => self.ep() > 1,
            Overlap::Data | Overlap::Optimizer => true,
        };
        is_possible && self.settings.overlap.is_some_and(|list| list.has(item))
    }

    /// The size of the groups that shard, and how many there are, where that is more than one.
    pub fn shard_groups(&self) -> Option<(u64, u64)> {
        let (size, ranks) = (self.settings.shard_group?, self.replicas() * self.cp());
        (self.zero() > 0 && size < ranks).then_some((size, ranks / size))
    }

    pub fn nodes(&self) -> u64 {
        self.devices.div_ceil(self.per_node)
    }

    pub fn runtime(&self) -> &str {
        crate::runtime::without_version(self.settings.runtime.as_deref().unwrap_or_default())
    }

    pub fn user_file(&self, tool: &Tool) -> Option<&str> {
        self.parts.iter().find(|part| part.tool == tool)?.file.as_deref()
    }
}

/// Keys or options, in order.
#[derive(Debug, Clone, Default)]
pub struct Pairs(pub Map<String, Value>);

impl Pairs {
    /// `None` leaves it out.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        let value = value.into();
        self.0.extend((!value.is_null()).then(|| (key.to_owned(), value)));
    }

    /// A key that is there only when it is on.
    pub fn switch(&mut self, key: &str, is_on: bool) {
        self.set(key, is_on.then_some(true));
    }

    /// A size that is there only when it is above 1.
    pub fn size(&mut self, key: &str, size: u64) {
        self.set(key, (size > 1).then_some(size));
    }

    /// With a level for each dot in a key.
    fn nested(&self) -> Value {
        let mut document = Value::Object(Map::new());
        for (key, value) in &self.0 {
            *key.split('.').fold(&mut document, |level, part| &mut level[part]) = value.clone();
        }
        document
    }

    fn words(&self) -> impl Iterator<Item = String> {
        let word = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        self.0.iter().flat_map(move |(option, value)| {
            let values = match value {
                Value::Bool(true) => Vec::new(),
                Value::Array(items) => items.iter().map(word).collect(),
                single => vec![word(single)],
            };
            std::iter::once(option.clone()).chain(values)
        })
    }
}

#[derive(Debug, Clone)]
pub struct File {
    pub tool: &'static Tool,
    pub name: String,
    pub keys: Pairs,
}

impl File {
    pub fn text(&self) -> String {
        let document = self.keys.nested();
        match self.name.ends_with(".json") {
            true => format!("{document:#}\n"),
            false => serde_saphyr::to_string(&document).expect("keys are text"),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Draft {
    /// The words before the options.
    pub program: Vec<String>,
    pub options: Pairs,
    pub files: Vec<File>,
    /// What the user still has to do.
    pub notes: Vec<String>,
}

impl Draft {
    pub fn new<'a>(program: impl IntoIterator<Item = &'a str>) -> Self {
        Self {
            program: program.into_iter().map(str::to_owned).collect(),
            ..Self::default()
        }
    }

    /// `program` under `torchrun`.
    pub fn with_torchrun(plan: &Plan<'_>, program: &[&str]) -> Self {
        let [nodes, each] = [plan.nodes(), plan.devices.min(plan.per_node)].map(|count| count.to_string());
        let mut draft = Self::new(["torchrun", "--nnodes", &nodes, "--nproc_per_node", &each]);
        draft.program.extend(program.iter().map(|&word| word.to_owned()));
        draft.note_nodes(plan.nodes(), "torchrun's --node_rank and --master_addr");
        draft
    }

    /// Adds a config for `tool`, and returns its name: that of the user's own, or else `usual`.
    pub fn add_file(&mut self, plan: &Plan<'_>, tool: &'static Tool, usual: &str, keys: Pairs) -> String {
        let name = plan.user_file(tool).unwrap_or(usual).to_owned();
        self.files.push(File {
            tool,
            name: name.clone(),
            keys,
        });
        name
    }

    pub fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    pub fn note_nodes(&mut self, nodes: u64, options: &str) {
        if nodes > 1 {
            self.note(format!("start it on each of {nodes} nodes, with {options}"));
        }
    }

    pub fn texts(&self) -> Vec<(String, String)> {
        self.files.iter().map(|file| (file.name.clone(), file.text())).collect()
    }

    pub fn command(&self) -> Vec<String> {
        self.program.iter().cloned().chain(self.options.words()).collect()
    }
}
