//! Reading bytes and text.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use bytes::Bytes;
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};

use crate::error::{Error, ErrorKind, Located, Result, ensure, error};

/// Pipes cannot be mapped, so they are read whole, up to this size.
const MOST_STREAMED_BYTES: u64 = 1 << 30;
/// Smaller files are copied: read-ahead beats one page fault after another.
pub const LEAST_MAPPED_BYTES: u64 = 16 << 20;
/// The detector is slow past the first character that is not ASCII, so it gets only this much from there on.
const MOST_SNIFFED_BYTES: usize = 4 << 20;
/// The detector takes its prior from a country's domain. With this one, Windows-1252 wins where it is plausible.
const WESTERN_DOMAIN: &[u8] = b"fr";

pub fn io_error(path: &Path, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound => {
            error!("no such file or folder", help("check the path")).with_kind(ErrorKind::NotFound)
        }
        io::ErrorKind::Unsupported if cfg!(target_family = "wasm") => {
            error!("no such file is open", help("drop it on the page")).with_kind(ErrorKind::NotFound)
        }
        io::ErrorKind::IsADirectory => error!("this is a folder", help("name a file")),
        _ => Error::new(error),
    }
    .at(path.display())
}

/// A file's bytes. A large file is mapped, so that weights which nobody looks at are never read.
///
/// Every input is read through here, which is what keeps outputs from replacing it.
pub fn map(path: &Path) -> Result<Bytes> {
    let failed = |error| io_error(path, &error);
    let file = File::open(path).map_err(failed)?;
    super::write::note_input(path);
    let metadata = file.metadata().map_err(failed)?;
    if metadata.is_file() && metadata.len() >= LEAST_MAPPED_BYTES {
        // SAFETY: the mapping is only read, and every parser checks its bounds. Truncating the file meanwhile ends
        // the process, as with any mapped file.
        let mapped = unsafe { memmap2::Mmap::map(&file) }.map_err(failed)?;
        return Ok(Bytes::from_owner(mapped));
    }
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    file.take(MOST_STREAMED_BYTES).read_to_end(&mut bytes).map_err(failed)?;
    if bytes.len() as u64 == MOST_STREAMED_BYTES {
        return Err(error!("this stream holds 1 GiB or more", help("save it as a file first")).at(path.display()));
    }
    Ok(bytes.into())
}

pub fn read_text(path: &Path) -> Result<String> {
    decode(&map(path)?).map(Cow::into_owned).at(|| path.display())
}

/// Decodes text as a browser does: by its byte-order mark, or else as UTF-8 or the likeliest Windows code page.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    let end = bytes
        .len()
        .min(encoding_rs::Encoding::ascii_valid_up_to(bytes) + MOST_SNIFFED_BYTES);
    detector.feed(&bytes[..end], end == bytes.len());
    // Files of format 1 may be UTF-16 with no mark, which the detector does not know.
    let encoding = match bytes {
        [1..=255, 0, ..] => encoding_rs::UTF_16LE,
        [0, 1..=255, ..] => encoding_rs::UTF_16BE,
        _ => detector.guess(Some(WESTERN_DOMAIN), Utf8Detection::Allow),
    };
    let (text, _, damaged) = encoding.decode(bytes);
    ensure!(
        !bytes.starts_with(b"PK\x03\x04"),
        "this is a workbook or an archive, not text",
        help("save it as text (CSV for a table)")
    );
    ensure!(
        !damaged && !text.contains('\0'),
        "this is not a text file",
        help("save it as UTF-8 text")
    );
    Ok(without_fence(&text).map_or(text, Cow::Owned))
}

/// Text that was copied with its Markdown fence. Lines keep their numbers.
fn without_fence(text: &str) -> Option<String> {
    let opened = text.strip_prefix("```")?.trim_end().trim_end_matches("```");
    Some(opened[opened.find(['\r', '\n'])?..].to_owned())
}

/// Users' text with control characters spelled out, so that it cannot move a cursor or reorder a line.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe = |c: char| c.is_control() || matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars()
        .map(|c| {
            if is_unsafe(c) {
                c.escape_default().to_string()
            } else {
                c.to_string()
            }
        })
        .collect()
}

/// Words as a shell reads them.
pub fn shell_line(words: &[String]) -> String {
    let quoter = shlex::Quoter::new().allow_nul(true);
    quoter
        .join(words.iter().map(String::as_str))
        .expect("only NUL is refused")
}

/// The line that gives these arguments to one of dryfit's commands.
pub fn command_line(command: &str, args: &[String]) -> String {
    format!("dryfit {command} {}", shell_line(args))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_common_encoding_gives_the_same_text() {
        let wide: Vec<u8> = "2 µs".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let marked = [&[0xFF, 0xFE], &wide[..]].concat();
        for bytes in ["2 µs".as_bytes(), "\u{feff}2 µs".as_bytes(), b"2 \xB5s", &marked, &wide] {
            assert_eq!(decode(bytes).unwrap(), "2 µs");
        }
        assert_eq!(decode(b"\0\0\0\0").unwrap_err().help(), Some("save it as UTF-8 text"));
    }

    #[test]
    fn a_few_characters_of_windows_1252_are_read_as_such() {
        for (bytes, text) in [
            (&b"count\xA0= 2"[..], "count\u{a0}= 2"),
            (b"size;time\r\n1\xA0024;5\xA0\xB5s", "size;time\r\n1\u{a0}024;5\u{a0}µs"),
            (
                b"name = \"Z\xFCrich \x96 caf\xE9\" # 2 \x80",
                "name = \"Zürich – café\" # 2 €",
            ),
            (b"name = \x93t4\x94", "name = “t4”"),
            (b"latency = \"2\xB5s\"", "latency = \"2µs\""),
            (b"mod\xE8le.onnx,Gr\xF6\xDFe", "modèle.onnx,Größe"),
        ] {
            assert_eq!(decode(bytes).unwrap(), text);
        }
    }

    #[test]
    fn an_accent_may_come_first_or_late() {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            let wide: Vec<u8> = "Übersicht".encode_utf16().flat_map(order).collect();
            assert_eq!(decode(&wide).unwrap(), "Übersicht");
        }
        let long = [&vec![b'\n'; MOST_SNIFFED_BYTES + 1][..], b"caf\xE9,1"].concat();
        assert_eq!(decode(&long).unwrap().trim_start(), "café,1");
    }

    #[test]
    fn a_markdown_fence_is_dropped() {
        assert_eq!(decode(b"```toml\nbatch = 8\n```\n").unwrap(), "\nbatch = 8\n");
    }

    #[test]
    fn escapes_stay_text() {
        assert_eq!(printable("a\x1b[2J\n"), "a\\u{1b}[2J\\n");
    }
}
