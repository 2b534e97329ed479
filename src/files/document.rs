//! TOML and JSON documents, read into typed structures with errors that name the key.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::read_text;
use crate::error::{Error, Located, Result, ensure, error};
use crate::names;

/// The version of every file format that dryfit stores or prints.
pub const FORMAT: u64 = 1;

/// Reads a TOML or JSON file; its content decides which.
pub fn read_document(path: &Path) -> Result<Value> {
    parse_document(&read_text(path)?).at(|| path.display())
}

pub fn parse_document(text: &str) -> Result<Value> {
    ensure!(!text.trim().is_empty(), "the file is empty");
    if text.trim_start().starts_with('{') {
        return serde_json::from_str(text).map_err(|cause| error!("this is not valid JSON: {cause}"));
    }
    from_toml(&text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|cause| {
        let start = cause.span().map_or(0, |span| span.start);
        let line = text.bytes().take(start).filter(|&byte| byte == b'\n').count();
        let source: String = text.lines().nth(line).unwrap_or_default().trim().chars().take(80).collect();
        let hint = match source.contains(['“', '”', '‘', '’']) {
            true => "use straight quotes",
            false => "write `key = value`, with text and quantities in quotes",
        };
        error!("{} in `{source}`", cause.message().trim(); "{hint}").at(format!("line {}", line + 1))
    })
}

/// Refuses a document from a later dryfit, before any of its new keys can be mistaken for typing errors.
pub fn check_format(document: &Value) -> Result<()> {
    match document.get("format") {
        Some(format) if format.as_u64() != Some(FORMAT) => Err(
            error!("format {format} is not one that this version reads"; "upgrade dryfit, which reads format {FORMAT}"),
        ),
        _ => Ok(()),
    }
}

pub fn from_json<T: DeserializeOwned>(document: &Value) -> Result<T> {
    serde_path_to_error::deserialize(document).map_err(|failure| {
        let (path, error) = (failure.path().to_string(), explain(&failure.inner().to_string()));
        if path == "." { error } else { error.at(format!("`{path}`")) }
    })
}

/// Rewords serde's message about an unknown key, and recovers the help of one of our own errors.
fn explain(message: &str) -> Error {
    if message.starts_with("unknown field") {
        let mut quoted = message.split('`').skip(1).step_by(2);
        return names::unknown("key", quoted.next().unwrap_or_default(), quoted);
    }
    match message.split_once("\n  help: ") {
        Some((cause, help)) => Error::new(cause).with_help(help),
        None => Error::new(message),
    }
}
