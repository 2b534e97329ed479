//! GGUF files, from their headers alone: the model's sizes, and the type of every tensor.

mod config;
mod header;
#[cfg(test)]
pub mod tests;

use std::path::{Path, PathBuf};

use bytes::Bytes;

pub use self::header::MAGIC;
use self::header::{Header, Tensor, damaged};
use super::checkpoint::{Checkpoint, Listed};
use crate::error::{Located, Result, ensure, error};
use crate::graph::{DType, FeedForward, Guesses};
use crate::quantization::ggml::{Kind, Mix, Table};

const MOST_SHARDS: u64 = 4096;

/// Gives the bytes of a shard.
type Open<'a> = &'a dyn Fn(&Path) -> Result<Bytes>;

/// The start of a file is too short to read.
#[cfg(any(test, target_family = "wasm"))]
pub fn ends_inside_header(start: &[u8]) -> bool {
    Header::read(start).is_err_and(|error| error.cause().ends_with(header::CUT_SHORT))
}

/// `path` is where the other shards are looked for.
pub fn read(bytes: &[u8], path: Option<&Path>, open: Open<'_>) -> Result<Checkpoint> {
    let header = with_shards(Header::read(bytes)?, path, open)?;
    let config = config::config(&header)?;
    let layers = config::layer_count(&header)?;
    let is_loaded = |tensor: &&Tensor| tensor.place().0.is_none_or(|layer| u64::from(layer) < layers);
    let mut guesses = Guesses::default();
    if !header.tensors.iter().all(|tensor| is_loaded(&tensor)) {
        guesses.add("prediction layers", "those in the file are taken not to be loaded");
    }
    let mut table = Table::default();
    let mut listed = Listed::default();
    let mut mix = Mix::default();
    let mut parameters = 0u64;
    for tensor in header.tensors.iter().filter(is_loaded) {
        parameters = parameters.saturating_add(tensor.elements());
        listed.bytes = listed.bytes.saturating_add(tensor.bytes());
        mix.add(tensor.dtype, tensor.elements() as f64);
        if let Some(kind) = kind_of(tensor) {
            table.add(kind, tensor.place().0, tensor.dtype, tensor.elements());
        }
    }
    listed.parameters = Some(parameters);
    let recipe = header.get("general.file_type").as_u64().and_then(header::recipe);
    // The commonest type may be one that no flag names.
    let is_flag = |dtype: &DType| dtype.is_ggml() || matches!(dtype, DType::Fp32 | DType::Bf16);
    let name = recipe.or(mix.commonest().filter(is_flag)).unwrap_or(DType::Fp16);
    Ok(Checkpoint {
        table: Some((table, name)),
        listed: Some(listed),
        guesses,
        ..Checkpoint::of(config)
    })
}

/// A shard's number, from 1, as its name gives it.
pub fn shard_number(path: &Path) -> Option<u64> {
    let (front, _) = path.file_stem()?.to_str()?.rsplit_once("-of-")?;
    front.rsplit_once('-')?.1.parse().ok()
}

fn shard_path(any: &Path, number: u64) -> Option<PathBuf> {
    let (front, back) = any.file_name()?.to_str()?.rsplit_once("-of-")?;
    let (stem, _) = front.rsplit_once('-')?;
    Some(any.with_file_name(format!("{stem}-{number:05}-of-{back}")))
}

/// The first shard's metadata, with the tensors of all.
fn with_shards(given: Header, path: Option<&Path>, open: Open<'_>) -> Result<Header> {
    let count = given.get("split.count").as_u64().unwrap_or(0);
    if count <= 1 {
        return Ok(given);
    }
    ensure!(
        count <= MOST_SHARDS,
        "the model has {count} shards; the limit is {MOST_SHARDS}",
        help("join them with llama-gguf-split --merge")
    );
    let help = "keep all shards in one folder under their own names, or join them with llama-gguf-split --merge";
    let read = |index: u64| {
        let path = path.and_then(|path| shard_path(path, index + 1));
        let path = path.ok_or_else(|| error!("this is one of {count} shards", help("{help}")))?;
        let bytes = open(&path).map_err(|error| error.with_help(help))?;
        let shard = Header::read(&bytes).at(|| path.display())?;
        if *shard.get("split.no") != index || *shard.get("split.count") != count {
            return Err(error!("this is not shard {} of {count}", index + 1, help("{help}")).at(path.display()));
        }
        Ok(shard)
    };
    let mut header = read(0)?;
    for index in 1..count {
        header.tensors.extend(read(index)?.tensors);
    }
    match header.get("split.tensors.count").as_u64() {
        Some(claimed) if claimed != header.tensors.len() as u64 => Err(damaged(format!(
            "its shards have {} tensors, and should have {claimed}",
            header.tensors.len()
        ))),
        _ => Ok(header),
    }
}

/// `None` for what is not multiplied.
fn kind_of(tensor: &Tensor) -> Option<Kind> {
    let name = tensor.place().1.strip_suffix(".weight")?;
    if tensor.shape.len() < 2 || name.contains("conv") || name.ends_with("norm") {
        return None;
    }
    let (name, block) = match (name.strip_suffix("_exps"), name.strip_suffix("_shexp")) {
        (Some(name), _) => (name, FeedForward::Routed),
        (_, Some(name)) => (name, FeedForward::Shared),
        _ => (name, FeedForward::Dense),
    };
    Some(match name {
        "token_embd" | "per_layer_token_embd" => Kind::Embedding,
        "output" => Kind::Head,
        "attn_q" => Kind::Query,
        "attn_k" => Kind::Key,
        "attn_v" => Kind::Value,
        "attn_qkv" | "attn_qkv_gate" => Kind::Joint,
        "attn_output" => Kind::Output,
        "attn_k_b" => Kind::LatentKey,
        "ffn_gate" => Kind::Gate(block),
        "ffn_up" | "ffn_gate_up" => Kind::Up(block),
        "ffn_down" => Kind::Down(block),
        "ffn_gate_inp" => Kind::Router,
        _ => Kind::Other,
    })
}
