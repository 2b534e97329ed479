//! The config that a GGUF header amounts to.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use rustc_hash::FxHashSet;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::header::{Header, Tensor, damaged};
use crate::error::{Result, bail, ensure};
use crate::files;

const HELP: &str = "pass the model's config.json, with --runtime llama-cpp and the file's type as --weight-precision";
const MOST_LAYERS: u64 = 4096;

type Keys = BTreeMap<String, Source>;

/// `datasets/gguf.toml`, which explains the fields.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Dataset {
    common: Keys,
    groups: BTreeMap<String, Keys>,
    architectures: BTreeMap<String, Row>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Row {
    family: String,
    #[serde(default)]
    groups: Vec<String>,
    #[serde(default)]
    keys: Keys,
    window_period: Option<u64>,
    /// A layer's type is that of the first of these tensors that it has.
    #[serde(default)]
    layer_types: Vec<LayerType>,
    layer_types_key: Option<String>,
    /// The row to use instead if the file has experts.
    with_experts: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LayerType {
    with: String,
    is: String,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Source {
    Key(String),
    Derived(Box<Derived>),
}

#[derive(Deserialize, Default)]
#[serde(default, deny_unknown_fields)]
struct Derived {
    key: Vec<String>,
    minus: Option<String>,
    over: Option<String>,
    last: Option<String>,
    varies: Option<String>,
    rows: Option<String>,
    has: Option<String>,
    lacks: Option<String>,
    some_layer_lacks: Option<String>,
    is: Option<Value>,
    or: Option<Source>,
}

static DATASET: LazyLock<Dataset> =
    LazyLock::new(|| files::from_toml(include_str!("../../../datasets/gguf.toml")).expect("the dataset is tested"));

struct Reader<'a> {
    header: &'a Header,
    architecture: &'a str,
}

/// The layers that run. Those for multi-token prediction come after them.
pub fn layer_count(header: &Header) -> Result<u64> {
    let reader = Reader::new(header)?;
    let blocks = reader.number("block_count").unwrap_or(0);
    let count = blocks.saturating_sub(reader.number("nextn_predict_layers").unwrap_or(0));
    match count {
        1..=MOST_LAYERS => Ok(count),
        _ => Err(damaged(format!("it has {count} layers"))),
    }
}

pub fn config(header: &Header) -> Result<Value> {
    let reader = Reader::new(header)?;
    let row = reader.row()?;
    let layers = layer_count(header)?;
    ensure!(
        reader.get("attention.kv_lora_rank").is_null() || !reader.get("attention.key_length_mla").is_null(),
        "this GGUF file is from before llama.cpp cached latent attention compressed",
        help("convert the model again, or {HELP}")
    );
    let mut config = Map::new();
    config.insert("model_type".into(), row.family.as_str().into());
    config.insert("dtype".into(), "float16".into());
    config.insert("num_hidden_layers".into(), layers.into());
    let groups = row.groups.iter().map(|name| &DATASET.groups[name]);
    for (key, source) in [&DATASET.common].into_iter().chain(groups).chain([&row.keys]).flatten() {
        config.extend(reader.value(source).map(|value| (key.clone(), value)));
    }
    let missing = ["vocab_size", "hidden_size", "num_attention_heads"];
    if let Some(key) = missing.iter().find(|key| !config.contains_key(**key)) {
        return Err(damaged(format!("it does not give the model's `{key}`")));
    }
    reader.add_windows(row, layers, &mut config);
    if !row.layer_types.is_empty() {
        let key = row.layer_types_key.as_deref().unwrap_or("layer_types");
        config.insert(key.into(), reader.layer_types(row, layers));
    }
    Ok(config.into())
}

impl<'a> Reader<'a> {
    fn new(header: &'a Header) -> Result<Self> {
        match header.get("general.architecture").as_str() {
            Some(architecture) => Ok(Self { header, architecture }),
            None => Err(damaged("it has no `general.architecture`")),
        }
    }

    fn row(&self) -> Result<&'static Row> {
        if let Some(kind) = self.header.get("general.type").as_str().filter(|&kind| kind != "model") {
            bail!(
                "this GGUF file is of the kind `{kind}`, and no model",
                help("pass the model's own file")
            );
        }
        let Some(row) = DATASET.architectures.get(self.architecture) else {
            bail!(
                "GGUF files of the architecture `{}` are not read",
                self.architecture,
                help("{HELP}")
            );
        };
        let with_experts = row
            .with_experts
            .as_ref()
            .filter(|_| self.number("expert_count") > Some(0));
        Ok(with_experts.map_or(row, |name| &DATASET.architectures[name]))
    }

    fn get(&self, key: &str) -> &'a Value {
        self.header.get(&format!("{}.{key}", self.architecture))
    }

    /// A key holds one value, or one for each layer.
    fn values(&self, key: &str) -> &'a [Value] {
        match self.get(key) {
            Value::Array(values) => values,
            value => std::slice::from_ref(value),
        }
    }

    fn number(&self, key: &str) -> Option<u64> {
        // A layer without the block has a zero.
        let numbers = || self.values(key).iter().filter_map(Value::as_u64);
        numbers().find(|&number| number > 0).or(numbers().next())
    }

    fn count_tensors(&self, name: &str) -> usize {
        self.header
            .tensors
            .iter()
            .filter(|tensor| tensor.place().1 == name)
            .count()
    }

    fn value(&self, source: &Source) -> Option<Value> {
        match source {
            Source::Key(key) => self.number(key).map(Value::from),
            Source::Derived(derived) => (self.size(derived).map(Value::from))
                .or_else(|| self.switch(derived).map(Value::from))
                .or_else(|| derived.is.clone())
                .or_else(|| self.value(derived.or.as_ref()?)),
        }
    }

    fn size(&self, derived: &Derived) -> Option<u64> {
        if let Some(name) = &derived.rows {
            let tensor = self.header.tensors.iter().find(|tensor| tensor.place().1 == name)?;
            return tensor.shape.get(1).copied();
        }
        if let Some(key) = &derived.last {
            return self.values(key).last()?.as_u64();
        }
        let mut size = derived.key.iter().find_map(|key| self.number(key))?;
        if let Some(key) = &derived.minus {
            size = size.checked_sub(self.number(key)?)?;
        }
        if let Some(key) = &derived.over {
            size = size.checked_div(self.number(key)?)?;
        }
        Some(size)
    }

    fn switch(&self, derived: &Derived) -> Option<bool> {
        let count = |name: &Option<String>| name.as_ref().map(|name| self.count_tensors(name));
        let varies = |key: &String| self.values(key).windows(2).any(|pair| pair[0] != pair[1]);
        (count(&derived.has).map(|count| count > 0))
            .or(count(&derived.lacks).map(|count| count == 0))
            .or(count(&derived.some_layer_lacks).map(|count| count < self.count_tensors("attn_k.weight")))
            .or(derived.varies.as_ref().map(varies))
    }

    fn add_windows(&self, row: &Row, layers: u64, config: &mut Map<String, Value>) {
        let window = self.number("attention.sliding_window").filter(|&window| window > 0);
        config.insert(
            "sliding_window".into(),
            json!(window.filter(|_| row.window_period.is_some())),
        );
        let Some(period) = row.window_period else { return };
        let slides = |layer: u64| match self.get("attention.sliding_window_pattern") {
            _ if window.is_none() => false,
            Value::Array(listed) => listed
                .get(layer as usize)
                .is_some_and(|item| *item == true || *item == 1),
            given => !(layer + 1).is_multiple_of(given.as_u64().unwrap_or(period)),
        };
        let types = (0..layers).map(|layer| {
            if slides(layer) {
                "sliding_attention"
            } else {
                "full_attention"
            }
        });
        config.insert("layer_types".into(), types.collect());
    }

    fn layer_types(&self, row: &Row, layers: u64) -> Value {
        let places: FxHashSet<_> = self.header.tensors.iter().map(Tensor::place).collect();
        let type_of = |layer: u32| {
            let found = row
                .layer_types
                .iter()
                .find(|own| places.contains(&(Some(layer), own.with.as_str())));
            found.map_or("full_attention", |own| &own.is)
        };
        (0..layers as u32).map(type_of).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_names_groups_and_rows_that_exist() {
        for (name, row) in &DATASET.architectures {
            assert!(
                row.groups.iter().all(|group| DATASET.groups.contains_key(group)),
                "{name}"
            );
            assert!(
                row.with_experts
                    .iter()
                    .all(|other| DATASET.architectures.contains_key(other))
            );
        }
    }
}
