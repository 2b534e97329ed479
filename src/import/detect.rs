//! Telling the formats apart by their content.

use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::tensorflow::{Container, Program};
use super::{Format, Importer, onnx, pytorch, tflite};
use crate::error::{Result, bail, ensure, error};
use crate::files;
use crate::protobuf::{self, Field};

pub const PYTORCH_HELP: &str =
    "export it: torch.export.save(torch.export.export(model, example_inputs), \"model.pt2\")";
pub const KERAS_HELP: &str = "export it, and pass the folder: keras.models.load_model(path).export(\"saved_model\")";

/// The files that stand for a folder, most telling first.
const FOLDER_FILES: [&str; 3] = ["saved_model.pb", "saved_model.pbtxt", "config.json"];
/// A folder with none of those stands for its only file with one of these endings.
const GRAPH_ENDINGS: [&str; 4] = ["gguf", "onnx", "pt2", "tflite"];
pub const LFS_POINTER: &[u8] = b"version https://git-lfs";

pub fn model_file(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.to_owned());
    }
    if let Some(file) = FOLDER_FILES
        .iter()
        .map(|name| path.join(name))
        .find(|file| file.is_file())
    {
        return Ok(file);
    }
    let cause = match &graph_files(path)[..] {
        [only] => return Ok(only.clone()),
        [] => format!(
            "this folder has none of {}, and no model's file",
            FOLDER_FILES.join(", ")
        ),
        [one, other, ..] => format!(
            "this folder has several models, such as {} and {}",
            one.display(),
            other.display()
        ),
    };
    Err(error!("{cause}", help("name the model's file itself")).at(path.display()))
}

/// The files in a folder that are models by themselves. The first shard of a GGUF file stands for all.
pub fn graph_files(folder: &Path) -> Vec<PathBuf> {
    let is_model = |path: &PathBuf| {
        let ending = path.extension().unwrap_or_default();
        let is_hidden = path
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        GRAPH_ENDINGS.iter().any(|known| ending.eq_ignore_ascii_case(known))
            && !is_hidden
            && super::gguf::shard_number(path).is_none_or(|number| number == 1)
    };
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files: Vec<PathBuf> = entries.map(|entry| entry.path()).filter(is_model).collect();
    files.sort();
    files
}

/// Points a name that is no file at the preset that it resembles, or at the way to fetch a config.
pub fn explain_absence(spec: &str, error: crate::Error) -> crate::Error {
    let last = spec.rsplit('/').next().unwrap_or(spec).to_lowercase();
    let presets = || super::transformer::presets::PRESETS.keys().map(String::as_str);
    let is_file_name = Path::new(spec)
        .extension()
        .is_some_and(|ending| ending.to_string_lossy().starts_with(char::is_alphabetic));
    let is_hub_id = spec.contains('/') && super::hub::is_id(spec);
    match presets()
        .filter(|name| last.contains(name))
        .max_by_key(|name| name.len())
        .or_else(|| crate::names::nearest(&last, presets()))
    {
        _ if is_file_name => error,
        // A like name is often another size, a distilled model or a quantized one.
        Some(name) if is_hub_id => error.with_help(format!(
            "--download fetches it; the built-in `{name}` has a like name, but may differ in size or precision"
        )),
        Some(name) => error.with_help(format!("did you mean the built-in `{name}`?")),
        None => error.with_help(
            "`dryfit models` lists the built-in models; for another on the Hugging Face Hub, add --download",
        ),
    }
}

/// The document, if the file is JSON.
pub fn config(bytes: &[u8]) -> Result<Option<serde_json::Value>> {
    if !looks_like_text(bytes) {
        return Ok(None);
    }
    let start = files::decode(&bytes[..bytes.len().min(1024)]);
    start
        .is_ok_and(|text| files::is_json(&text))
        .then(|| super::transformer::parse_json(&files::decode(bytes)?))
        .transpose()
}

pub fn parse(bytes: Bytes, name: &str, path: Option<&Path>) -> Result<(Format, Box<dyn Importer>)> {
    ensure!(!bytes.is_empty(), "the file is empty", help("copy or export it again"));
    refuse_checkpoint(&bytes)?;
    if bytes.starts_with(b"PK\x03\x04") {
        return Ok((Format::PyTorch, pytorch::parse(bytes)?));
    }
    if bytes.get(4..8) == Some(b"TFL3") {
        return Ok((Format::TfLite, tflite::parse(bytes)?));
    }
    if looks_like_text(&bytes) {
        let text = files::decode(&bytes)?;
        let container = match protobuf::first_field_name(&text) {
            "node" | "library" | "versions" => Container::GraphDef,
            "meta_info_def" | "graph_def" => Container::MetaGraphDef,
            "saved_model_schema_version" | "meta_graphs" => Container::SavedModel,
            _ => return unrecognised(),
        };
        let wire = protobuf::text_to_wire(&text, container.message())?;
        return Ok((Format::TensorFlow, Box::new(Program::decode(wire.into(), container)?)));
    }
    if is_onnx(&bytes, Path::new(name)) {
        return Ok((Format::Onnx, onnx::parse(bytes, path.unwrap_or(Path::new("")))?));
    }
    match tensorflow_container(&bytes) {
        Some(container) => Ok((Format::TensorFlow, Box::new(Program::decode(bytes, container)?))),
        None => unrecognised(),
    }
}

/// Files that hold weights and no graph. None of them is ever unpickled or read further.
pub fn refuse_checkpoint(bytes: &[u8]) -> Result<()> {
    let is_safetensors = bytes.get(4..9) == Some(b"\0\0\0\0{");
    let (what, help) = match bytes {
        _ if bytes.starts_with(LFS_POINTER) => (
            "a Git LFS pointer, not the model itself",
            "fetch the file with `git lfs pull`",
        ),
        _ if is_safetensors => (
            "a safetensors checkpoint, which has weights and no graph",
            "pass the config.json beside it, or export the model to ONNX or .pt2",
        ),
        [0x89, b'H', b'D', b'F', ..] => ("an HDF5 checkpoint, which has no graph", KERAS_HELP),
        [0x80, 2..=5, ..] => ("a pickled checkpoint, which has no graph", PYTORCH_HELP),
        _ => return Ok(()),
    };
    bail!("this is {what}", help("{help}"))
}

/// An ONNX model and a SavedModel both start with a version, but only the first has a graph in field 7.
pub fn is_onnx(bytes: &[u8], path: &Path) -> bool {
    let fields = || protobuf::fields(bytes).take(16);
    let has_version = fields().any(|field| matches!(field, (1, Field::Number(_))));
    let is_named_so = path
        .extension()
        .is_some_and(|ending| ending.eq_ignore_ascii_case("onnx"));
    let has_graph = fields().any(|field| matches!(field, (7, Field::Bytes(_))));
    (has_graph && (has_version || is_named_so)) || fields().any(|field| matches!(field, (1, Field::Number(2..))))
}

fn unrecognised<T>() -> Result<T> {
    bail!(
        "this is not a model file that dryfit reads",
        help(
            "pass a TensorFlow graph or SavedModel, an .onnx, .pt2, .tflite or .gguf file, or a Hugging Face config.json"
        )
    )
}

pub fn looks_like_text(bytes: &[u8]) -> bool {
    let is_wide = matches!(
        bytes,
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] | [b' '..=b'~', 0, 1..=255, 0, ..]
    );
    is_wide
        || bytes
            .iter()
            .take(4096)
            .all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
}

fn tensorflow_container(bytes: &[u8]) -> Option<Container> {
    // A node's field 2 is the name of its op; in a meta graph's header it is a nested list.
    let is_node = |message: &[u8]| {
        protobuf::fields(message)
            .any(|field| matches!(field, (2, Field::Bytes([b'A'..=b'Z' | b'a'..=b'z' | b'_', ..]))))
    };
    let mut fields = protobuf::fields(bytes).take(4);
    match protobuf::fields(bytes).next()? {
        (1, Field::Number(1)) => Some(Container::SavedModel),
        _ if fields.any(|field| matches!(field, (1, Field::Bytes(message)) if is_node(message))) => {
            Some(Container::GraphDef)
        }
        (1 | 2, Field::Bytes(_)) => Some(Container::MetaGraphDef),
        _ => None,
    }
}
