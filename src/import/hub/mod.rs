//! Models by their ids on the Hugging Face Hub: the local cache, and fetching into it.

#[cfg(all(feature = "download", not(target_family = "wasm")))]
mod download;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

#[cfg(all(feature = "download", not(target_family = "wasm")))]
use self::download::download;
use super::detect;
use super::transformer::presets;
use crate::error::Result;

#[cfg(not(all(feature = "download", not(target_family = "wasm"))))]
fn download(_: &str) -> Result<()> {
    crate::error::bail!(
        "this build of dryfit cannot download",
        help("download the model's config.json, and pass that")
    )
}

/// Fetches a model's config and headers, unless `spec` is a file or the name of a preset.
pub fn fetch_unless_local(spec: &str) -> Result<()> {
    if Path::new(spec).exists() || presets::is_name(spec) || !is_id(spec) {
        return Ok(());
    }
    download(spec)
}

/// `name` or `owner/name`, in the characters that the Hub allows.
pub fn is_id(spec: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part
                .chars()
                .all(|next| next.is_ascii_alphanumeric() || "-_.".contains(next))
    };
    spec.len() <= 200 && spec.split('/').count() <= 2 && spec.split('/').all(is_part)
}

/// Where huggingface_hub keeps its cache, given a way to read the environment.
fn cache_folder_in(variable: impl Fn(&str) -> Option<OsString>, home: Option<PathBuf>) -> Option<PathBuf> {
    let places = [
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
    ];
    let named = places.into_iter().find_map(|(name, rest)| {
        let folder = variable(name).filter(|folder| !folder.is_empty())?;
        Some(Path::new(&folder).join(rest))
    });
    let folder = named.unwrap_or_else(|| "~/.cache/huggingface/hub".into());
    match folder.strip_prefix("~") {
        Ok(rest) => Some(home?.join(rest)),
        Err(_) => Some(folder),
    }
}

fn cache_folder() -> Option<PathBuf> {
    cache_folder_in(|name| std::env::var_os(name), std::env::home_dir())
}

/// The model's file, if an id such as `openai-community/gpt2` was downloaded earlier.
pub fn cached(id: &str) -> Option<PathBuf> {
    cached_in(&cache_folder().filter(|_| is_id(id))?, id)
}

fn cached_in(cache: &Path, id: &str) -> Option<PathBuf> {
    let folder = cache.join(format!("models--{}", id.replace('/', "--")));
    let named = std::fs::read_to_string(folder.join("refs/main"))
        .ok()
        .map(|revision| folder.join("snapshots").join(revision.trim()));
    let entries = std::fs::read_dir(folder.join("snapshots")).ok()?.flatten();
    let mut snapshots: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    snapshots.sort();
    let folders = named.into_iter().chain(snapshots).filter(|snapshot| snapshot.is_dir());
    folders
        .into_iter()
        .find_map(|snapshot| detect::model_file(&snapshot).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_is_where_huggingface_hub_puts_it() {
        let folder = |set: &[(&str, &str)]| {
            let variable = |name: &str| set.iter().find(|(own, _)| *own == name).map(|(_, value)| value.into());
            cache_folder_in(variable, Some("/home/ada".into())).unwrap()
        };
        assert_eq!(folder(&[]), Path::new("/home/ada/.cache/huggingface/hub"));
        assert_eq!(folder(&[("HF_HOME", "~/hf")]), Path::new("/home/ada/hf/hub"));
        assert_eq!(
            folder(&[("HF_HOME", "/a"), ("HUGGINGFACE_HUB_CACHE", "/b")]),
            Path::new("/b")
        );
        assert_eq!(
            folder(&[("HF_HUB_CACHE", "/c"), ("HUGGINGFACE_HUB_CACHE", "/b")]),
            Path::new("/c")
        );
    }

    #[test]
    fn an_id_names_its_preset() {
        assert_eq!(
            presets::find("meta-llama/llama-3.1-8b-instruct"),
            Some(&presets::PRESETS["llama-3.1-8b"])
        );
        assert_eq!(presets::find("meta-llama/Llama-3.1-8B-Instruct-FP8"), None);
    }

    #[test]
    fn a_path_is_no_id() {
        assert!(is_id("Qwen/Qwen2.5-7B_x") && is_id("gpt2"));
        for spec in ["", "../x", "a/b/c", "/a", "a/..", "a b", "a/b?c"] {
            assert!(!is_id(spec), "{spec}");
        }
    }
}
