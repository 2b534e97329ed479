//! TOML and JSON documents, read into typed structures with errors that name the key.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::read_text;
use crate::error::{Error, Located, Result, ensure, error};
use crate::names;

/// The version of every file format that dryfit stores or prints.
pub const FORMAT: u64 = 1;

pub const JSON_HELP: &str = "mend it there: JSON has no comments, and no comma before a closing bracket";

/// Reads a TOML or JSON file; its content decides which.
pub fn read_document(path: &Path) -> Result<Value> {
    parse_document(&read_text(path)?).at(|| path.display())
}

pub fn parse_document(text: &str) -> Result<Value> {
    ensure!(!text.trim().is_empty(), "the file is empty");
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let parse = |text: &str| match is_json(text) {
        true => {
            serde_json::from_str(text).map_err(|cause| error!("this is not valid JSON: {cause}", help("{JSON_HELP}")))
        }
        false => from_toml(text),
    };
    // Text that is copied from a web page has non-breaking spaces.
    let mut document = parse(&text).or_else(|_| parse(&text.replace('\u{a0}', " ")))?;
    make_whole(&mut document);
    Ok(document)
}

/// Also where a comment comes first, so that the comment is what gets the blame.
pub fn is_json(text: &str) -> bool {
    ["{", "//", "/*"]
        .iter()
        .any(|start| text.trim_start().starts_with(start))
}

/// The text from each `heading` to the next, so that one table of a built-in file can be parsed without the others.
pub fn tables_after<'a>(heading: &'a str, text: &'a str) -> impl Iterator<Item = &'a str> {
    let mut starts = memchr::memmem::find_iter(text.as_bytes(), heading).peekable();
    std::iter::from_fn(move || {
        let start = starts.next()? + heading.len();
        Some(&text[start..starts.peek().copied().unwrap_or(text.len())])
    })
}

/// Scripts and spreadsheets write a count as `2.0`.
fn make_whole(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_whole),
        Value::Object(entries) => entries.values_mut().for_each(make_whole),
        _ => {
            if let Some(whole) = value
                .as_f64()
                .filter(|number| number.fract() == 0.0 && number.abs() < 1e15)
            {
                *value = (whole as i64).into();
            }
        }
    }
}

pub fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|cause| {
        let start = cause.span().map_or(0, |span| span.start);
        let line = text.bytes().take(start).filter(|&byte| byte == b'\n').count();
        let source: String = text
            .lines()
            .nth(line)
            .unwrap_or_default()
            .trim()
            .chars()
            .take(80)
            .collect();
        let hint = match source.contains(['“', '”', '‘', '’']) {
            true => "use straight quotes",
            false if source.contains('\\') => "write a path with `/`, or in single quotes",
            false => "write `key = value`, with text and quantities in quotes",
        };
        error!("{} in `{source}`", cause.message().trim(), help("{hint}")).at(format!("line {}", line + 1))
    })
}

/// Refuses a document from a later dryfit, before any of its new keys can be mistaken for typing errors.
pub fn check_format(document: &Value) -> Result<()> {
    match document.get("format") {
        Some(format) if format.as_str() == Some(&FORMAT.to_string()) => Err(error!(
            "the format is the text {format}",
            help("write the number {FORMAT}, without quotes")
        )),
        Some(format) if format.as_u64() != Some(FORMAT) => Err(error!(
            "format {format} is not one that this version reads",
            help("upgrade dryfit, which reads format {FORMAT}")
        )),
        _ => Ok(()),
    }
}

pub fn from_json<T: DeserializeOwned>(document: &Value) -> Result<T> {
    serde_path_to_error::deserialize(document).map_err(|failure| {
        let (path, error) = (failure.path().to_string(), explain(&failure.inner().to_string()));
        if path == "." {
            error
        } else {
            error.at(format!("`{path}`"))
        }
    })
}

/// Rewords serde's message about an unknown key, and recovers the help of one of our own errors.
fn explain(message: &str) -> Error {
    if message.starts_with("unknown field") {
        let mut quoted = message.split('`').skip(1).step_by(2);
        return names::unknown("key", quoted.next().unwrap_or_default(), quoted);
    }
    for (rust, plain) in [
        ("u64", "a whole number"),
        ("f64", "a number"),
        ("a boolean", "true or false"),
    ] {
        if let Some((_, found)) = message
            .strip_suffix(&format!(", expected {rust}"))
            .and_then(|rest| rest.split_once(": "))
        {
            return error!("it is the {found}", help("give {plain}, without quotes"));
        }
    }
    match message.split_once("\n  help: ") {
        Some((cause, help)) => Error::new(cause).with_help(help),
        None => Error::new(message),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn count(text: &str) -> Result<u64> {
        Ok(from_json::<BTreeMap<String, u64>>(&parse_document(text)?)?["count"])
    }

    #[test]
    fn untidy_documents_mean_the_same() {
        for text in ["count = 2", "count\u{a0}= 2.0\r", "\n{\"count\": 2.0}"] {
            assert_eq!(count(text), Ok(2), "{text:?}");
        }
    }

    #[test]
    fn a_refusal_names_the_cause() {
        assert_eq!(
            count("count = '2'").unwrap_err().help(),
            Some("give a whole number, without quotes")
        );
        let quoted = check_format(&parse_document("format = '1'").unwrap()).unwrap_err();
        assert_eq!(quoted.help(), Some("write the number 1, without quotes"));
        assert_eq!(count("// mine\n{}").unwrap_err().help(), Some(JSON_HELP));
    }
}
