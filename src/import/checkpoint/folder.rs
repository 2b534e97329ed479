//! The files beside a checkpoint's `config.json`.

use std::collections::BTreeMap;
use std::path::Path;

use bytes::Bytes;
use serde_json::Value;

use super::safetensors::{self, Tensor};
use super::{Checkpoint, Listed};
use crate::error::{Located, Result, ensure};
use crate::files;
use crate::graph::DType;
use crate::import::{detect, transformer};
use crate::quantization::Quantization;
use crate::units::show;

pub const CONFIG: &str = "config.json";
pub const QUANTIZATION_FILE: &str = "hf_quant_config.json";
/// Where a quantization may stand if the config has none, and the method that the file implies.
const QUANTIZATION_FILES: [(&str, &str); 3] = [
    (QUANTIZATION_FILE, "modelopt"),
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
];
/// Buffers that older checkpoints saved, and that no engine loads.
const UNLOADED_ENDINGS: [&str; 5] = [
    ".attn.bias",
    ".attention.bias",
    ".masked_bias",
    ".position_ids",
    ".inv_freq",
];

/// Gives the bytes of a file, if it is there.
type Find<'a> = &'a dyn Fn(&Path) -> Option<Result<Bytes>>;

impl Checkpoint {
    /// A config under another name is taken alone, since its folder may hold many.
    pub fn beside(config: Value, path: &Path) -> Result<Self> {
        let mut checkpoint = Self::of(config);
        if path.file_name().is_some_and(|name| name == CONFIG) && checkpoint.config.is_object() {
            let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
            checkpoint.add_quantization(folder, &|path| path.is_file().then(|| files::map(path)))?;
            checkpoint.add_headers(folder)?;
            checkpoint.mention_graphs(folder);
        }
        Ok(checkpoint)
    }

    /// Likewise for files in memory, which have no headers of weights.
    pub fn among(config: Value, path: &Path, find: Find<'_>) -> Result<Self> {
        let mut checkpoint = Self::of(config);
        if path.file_name().is_some_and(|name| name == CONFIG) && checkpoint.config.is_object() {
            checkpoint.add_quantization(path.parent().unwrap_or(Path::new("")), find)?;
        }
        Ok(checkpoint)
    }

    fn add_quantization(&mut self, folder: &Path, find: Find<'_>) -> Result<()> {
        if Quantization::is_named_in(&self.config) {
            return Ok(());
        }
        let found = QUANTIZATION_FILES.iter().find_map(|&(name, method)| {
            let path = folder.join(name);
            Some((find(&path)?, path, method))
        });
        let Some((bytes, path, method)) = found else {
            return Ok(());
        };
        let bytes = bytes?;
        let read = || {
            let document = transformer::parse_json(&files::decode(&bytes)?)?;
            let section = document.get("quantization").unwrap_or(&document);
            ensure!(
                section.is_object(),
                "this names no quantization",
                help("download it again, or move it away")
            );
            Ok(section.clone())
        };
        let mut section = read().at(|| path.display())?;
        if section["quant_method"].is_null() {
            section["quant_method"] = method.into();
        }
        self.config["quantization_config"] = section;
        Ok(())
    }

    fn add_headers(&mut self, folder: &Path) -> Result<()> {
        let headers = safetensors::read_folder(folder)?;
        if headers.tensors.is_empty() {
            return Ok(());
        }
        if let Some(name) = headers.missing.first() {
            let warning = format!("`{name:.80}` is missing, so the weights are counted from the config alone");
            self.guesses.warn(warning);
            return Ok(());
        }
        let (loaded, unloaded): (Vec<&Tensor>, Vec<&Tensor>) =
            headers.tensors.iter().partition(|tensor| self.is_loaded(&tensor.name));
        let total = |tensors: &[&Tensor]| {
            tensors
                .iter()
                .fold(0u64, |sum, tensor| sum.saturating_add(tensor.bytes))
        };
        if let Some(largest) = unloaded.iter().max_by_key(|tensor| tensor.bytes) {
            let size = show::bytes(total(&unloaded));
            let message = format!(
                "{size} of tensors such as `{:.80}` are taken not to be loaded",
                largest.name
            );
            self.guesses.add("checkpoint", message);
        }
        self.listed = Some(Listed {
            bytes: total(&loaded),
            parameters: None,
        });
        self.follow_wide_type(&loaded);
        Ok(())
    }

    /// Not buffers, layers for multi-token prediction, or the second copy of a tied embedding.
    fn is_loaded(&self, name: &str) -> bool {
        let text = self.config.get("text_config").unwrap_or(&self.config);
        let layer = (name
            .split_once("layers.")
            .filter(|(front, _)| front.is_empty() || front.ends_with("model.")))
        .filter(|(front, _)| !front.contains("vision"))
        .and_then(|(_, back)| back.split('.').next()?.parse::<u64>().ok());
        let predicts = layer
            .zip(text["num_hidden_layers"].as_u64())
            .is_some_and(|(layer, count)| layer >= count)
            && text["num_nextn_predict_layers"].as_u64() > Some(0);
        let is_buffer = UNLOADED_ENDINGS.iter().any(|ending| name.ends_with(ending));
        let is_copy = name == "lm_head.weight" && text["tie_word_embeddings"] == true && !self.is_quantized();
        !(predicts || name.split('.').any(|part| part == "mtp") || is_buffer || is_copy)
    }

    fn is_quantized(&self) -> bool {
        Quantization::is_named_in(&self.config)
    }

    /// Takes the type of what is not quantized from the headers.
    fn follow_wide_type(&mut self, tensors: &[&Tensor]) {
        let mut bytes = BTreeMap::<DType, f64>::new();
        // Scales are no sign of the model's type.
        for tensor in tensors
            .iter()
            .filter(|tensor| !self.is_quantized() || tensor.name.ends_with(".weight"))
        {
            if let Some(dtype) = tensor.wide_type {
                *bytes.entry(dtype).or_default() += tensor.bytes as f64;
            }
        }
        let Some((&stored, _)) = bytes.iter().max_by(|a, b| a.1.total_cmp(b.1)) else {
            return;
        };
        let places = [&self.config["text_config"], &self.config];
        let names = places.map(|config| config["torch_dtype"].as_str().or(config["dtype"].as_str()));
        match names.into_iter().flatten().find_map(|name| name.parse::<DType>().ok()) {
            Some(named) if named.width() == stored.width() => return,
            Some(named) => self.guesses.warn(format!(
                "the safetensors headers list {stored} weights, but the config says {named}: the headers' type is used"
            )),
            None => {}
        }
        for key in ["torch_dtype", "dtype"] {
            self.config[key] = stored.name().into();
            if self.config["text_config"].is_object() {
                self.config["text_config"][key] = stored.name().into();
            }
        }
    }

    fn mention_graphs(&mut self, folder: &Path) {
        let graphs = [folder.to_owned(), folder.join("onnx")]
            .into_iter()
            .flat_map(|folder| detect::graph_files(&folder));
        if let Some(path) = graphs.min() {
            let name = path.strip_prefix(folder).unwrap_or(&path).display();
            let message = format!("the config is simulated, and not `{name}`; name that file to simulate it instead");
            self.guesses.add("model", message);
        }
    }
}
