//! Scenario files: `model`, and flags as keys.

use std::path::Path;

use serde_json::Value;

use super::{Arity, Scenario, Sources};
use crate::cluster::{Cluster, Prices, split_count};
use crate::error::{Located, Result, bail, ensure, error};
use crate::{files, names};

/// Keys that `dryfit check` reads, and a run passes over.
const OTHER_KEYS: [&str; 4] = ["format", "model", "check", "$schema"];

impl Scenario {
    /// Reads a scenario file. The paths in it are relative to the file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(path.as_ref(), &Sources::default())
    }

    fn read(path: &Path, sources: &Sources) -> Result<Self> {
        Self::from_document(&sources.document(path)?, path.parent().unwrap_or(Path::new(""))).at(|| path.display())
    }

    /// A scenario file or a recipe if `argument` is one, and otherwise a model.
    pub(crate) fn from_argument(argument: &str, sources: &Sources) -> Result<Self> {
        let ending = Path::new(argument).extension().unwrap_or_default();
        match &*ending.to_string_lossy().to_lowercase() {
            "toml" => Self::read(Path::new(argument), sources),
            "yaml" | "yml" => Self::new("").with("from", argument),
            _ => Ok(Self::new(argument)),
        }
    }

    pub(crate) fn from_document(document: &Value, folder: &Path) -> Result<Self> {
        files::check_format(document)?;
        ensure!(
            !document["model"].is_object(),
            "`model` is a table, so this is not a scenario file",
            help("write model = \"net.onnx\"; for another tool's config, see --from")
        );
        let has_recipe = ["from", "from-command", "from_command"]
            .iter()
            .any(|key| document.get(key).is_some());
        let model = document["model"].as_str().or(has_recipe.then_some("")).ok_or_else(|| {
            error!(
                "the key `model` is missing",
                help("add one, in lower case, as in model = \"net.onnx\"")
            )
        })?;
        let beside = |name: &str| folder.join(name).to_string_lossy().into_owned();
        let is_file = folder.join(model).exists()
            || Path::new(model)
                .extension()
                .is_some_and(|ending| ending.to_string_lossy().starts_with(char::is_alphabetic));
        let mut scenario = Self::new(if is_file && !model.is_empty() {
            beside(model)
        } else {
            model.to_owned()
        });
        for (key, value) in document
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| !OTHER_KEYS.contains(&key.as_str()))
        {
            scenario.set_json(key, value)?;
        }
        let settings = &mut scenario.settings;
        let tables = [&mut settings.costs, &mut settings.inputs].into_iter().flatten();
        for path in tables.chain(&mut settings.families).chain(&mut settings.from) {
            *path = beside(path);
        }
        if let Some(runtime) = settings
            .runtime
            .as_mut()
            .filter(|runtime| crate::runtime::file_in(runtime).is_some())
        {
            *runtime = beside(runtime);
        }
        if let Some(spec) = settings
            .cluster
            .as_mut()
            .filter(|spec| Cluster::file_in(spec).is_some())
        {
            let (count, name) = split_count(spec)?;
            *spec = count.map_or_else(|| beside(name), |count| format!("{count}x{}", beside(name)));
        }
        Ok(scenario)
    }

    /// Sets a flag from a typed value.
    pub(crate) fn set_json(&mut self, flag: &str, value: &Value) -> Result<()> {
        let is_many = Self::FLAGS
            .iter()
            .any(|known| known.name == names::fold(flag) && known.arity == Arity::Many);
        let texts = flag_texts(value, is_many).at(|| format!("`{flag}`"))?;
        if names::fold(flag) == "price" {
            Prices::check_together(&texts)?;
        }
        texts.iter().try_for_each(|text| self.settings.set(flag, text))
    }
}

/// The texts that a typed value stands for: a list repeats the flag, and a table gives `NAME=VALUE` pairs.
pub fn flag_texts(value: &Value, is_many: bool) -> Result<Vec<String>> {
    fn text(value: &Value) -> String {
        match value {
            Value::String(text) => text.clone(),
            Value::Array(sizes) => sizes.iter().map(text).collect::<Vec<_>>().join("x"),
            other => other.to_string(),
        }
    }
    Ok(match value {
        Value::Null => Vec::new(),
        Value::Array(_) | Value::Object(_) if !is_many => {
            bail!("it takes one value", help("use `dryfit sweep` to try several"))
        }
        Value::Array(items) => items.iter().map(text).collect(),
        Value::Object(pairs) => pairs
            .iter()
            .map(|(name, value)| format!("{name}={}", text(value)))
            .collect(),
        single => vec![text(single)],
    })
}
