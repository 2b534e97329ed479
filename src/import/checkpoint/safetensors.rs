//! The headers of a checkpoint's safetensors files, which list the size of every tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::error::{Error, Located, Result, ensure, error};
use crate::files;
use crate::graph::DType;

pub const INDEX: &str = "model.safetensors.index.json";
pub const SINGLE: &str = "model.safetensors";
/// After a file's name, marks a copy of its header alone.
pub const HEADER_ENDING: &str = ".header";
/// The format's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;
const MOST_TENSOR_BYTES: u64 = 1 << 44;
const MOST_FILES: usize = 4096;

#[derive(Debug)]
pub struct Tensor {
    pub name: String,
    pub bytes: u64,
    /// Set for floats of 16 bits or more.
    pub wide_type: Option<DType>,
}

#[derive(Deserialize)]
struct Entry {
    dtype: Option<String>,
    #[serde(default)]
    shape: Vec<u64>,
    data_offsets: Option<[u64; 2]>,
}

#[derive(Deserialize)]
struct Entries {
    #[serde(rename = "__metadata__")]
    _metadata: Option<IgnoredAny>,
    #[serde(flatten)]
    tensors: BTreeMap<String, Entry>,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(
        "this safetensors file is truncated or damaged: {cause}",
        help("download it again, or move it away")
    )
}

/// The bytes from the start of a file to the end of its header.
pub fn header_end(start: &[u8]) -> Result<u64> {
    let length = start.first_chunk().ok_or_else(|| damaged("it has no header"))?;
    match u64::from_le_bytes(*length) {
        length @ ..=MOST_HEADER_BYTES => Ok(8 + length),
        length => Err(damaged(format!("its header claims {length} bytes"))),
    }
}

/// The file may end after its header.
pub fn read_header(bytes: &[u8]) -> Result<Vec<Tensor>> {
    let json = bytes.get(8..header_end(bytes)? as usize);
    let json = json.ok_or_else(|| damaged("it ends inside its header"))?;
    let entries: Entries = serde_json::from_slice(json).map_err(damaged)?;
    entries
        .tensors
        .into_iter()
        .map(|(name, entry)| tensor(name, &entry))
        .collect()
}

fn tensor(name: String, entry: &Entry) -> Result<Tensor> {
    let dtype = entry.dtype.as_deref().unwrap_or_default();
    // Every type's name has its bits after the first letters, but for `BOOL`.
    let digits = dtype.trim_start_matches(char::is_alphabetic).split('_').next();
    let bits = if dtype == "BOOL" {
        Some(8)
    } else {
        digits.and_then(|digits| digits.parse::<u64>().ok())
    };
    let wanted = bits.map(|bits| crate::graph::product(&entry.shape).saturating_mul(bits).div_ceil(8));
    let given = entry.data_offsets.and_then(|[start, end]| end.checked_sub(start));
    let Some(bytes) = given.filter(|&bytes| Some(bytes) == wanted && bytes <= MOST_TENSOR_BYTES) else {
        return Err(damaged(format!(
            "the offsets of `{name:.80}` do not fit its type and shape"
        )));
    };
    let wide_type = match dtype {
        "F32" => Some(DType::Fp32),
        "F16" => Some(DType::Fp16),
        "BF16" => Some(DType::Bf16),
        _ => None,
    };
    Ok(Tensor { name, bytes, wide_type })
}

/// The files that an index names.
pub fn indexed_files(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: rustc_hash::FxHashMap<String, String>,
    }
    let read = || {
        let help = "download it again, or move it away";
        let index: Index = serde_json::from_str(&files::decode(&files::map(index)?)?)
            .map_err(|cause| error!("this is no index of a checkpoint: {cause}", help("{help}")))?;
        let names: BTreeSet<String> = index.weight_map.into_values().collect();
        ensure!(
            names.len() <= MOST_FILES,
            "it names {} files; the limit is {MOST_FILES}",
            names.len(),
            help("{help}")
        );
        let is_inside = |name: &&String| {
            let mut parts = Path::new(name).components();
            parts.all(|part| matches!(part, std::path::Component::Normal(_))) && !name.contains(['?', '#', '%'])
        };
        match names.iter().find(|name| !is_inside(name)) {
            Some(name) => Err(error!("`{name:.80}` is no file inside its folder", help("{help}"))),
            None => Ok(names),
        }
    };
    read().at(|| index.display())
}

/// The files of the checkpoint in `folder`, whether they are there or not.
fn checkpoint_files(folder: &Path) -> Result<BTreeSet<String>> {
    if folder.join(INDEX).is_file() {
        return indexed_files(&folder.join(INDEX));
    }
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let mut names: BTreeSet<String> = names
        .map(|name| name.trim_end_matches(HEADER_ENDING).to_owned())
        .filter(|name| name.ends_with(".safetensors") && !name.starts_with(['.']) && !name.starts_with("adapter"))
        .collect();
    // Shards say how many they are.
    let shards = names.iter().find_map(|name| {
        let (front, back) = name.rsplit_once("-of-")?;
        let count = back.strip_suffix(".safetensors")?.parse::<usize>().ok()?;
        Some((
            format!("{}-", front.rsplit_once('-')?.0),
            count.min(MOST_FILES),
            back.to_owned(),
        ))
    });
    if names.contains(SINGLE) {
        names.retain(|name| name == SINGLE);
    } else if let Some((stem, count, back)) = shards {
        names = (1..=count)
            .map(|number| format!("{stem}{number:05}-of-{back}"))
            .collect();
    } else if names.len() > 1 {
        // They may be versions of one model as well as parts of it.
        names.clear();
    }
    Ok(names)
}

/// The tensors of a folder's checkpoint, and the files of it that are not there.
#[derive(Debug, Default)]
pub struct Headers {
    pub tensors: Vec<Tensor>,
    pub missing: Vec<String>,
}

pub fn read_folder(folder: &Path) -> Result<Headers> {
    let mut headers = Headers::default();
    for name in checkpoint_files(folder)? {
        let paths: [PathBuf; 2] = [folder.join(&name), folder.join(format!("{name}{HEADER_ENDING}"))];
        let path = paths.iter().find(|path| path.is_file());
        match path.map(|path| files::map(path)).transpose()?.zip(path) {
            Some((bytes, path)) if !bytes.starts_with(super::super::detect::LFS_POINTER) => {
                headers.tensors.extend(read_header(&bytes).at(|| path.display())?);
            }
            _ => headers.missing.push(name),
        }
    }
    Ok(headers)
}
