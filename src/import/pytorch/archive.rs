//! The ZIP container. Only the program's JSON and constants of a few bytes are read; nothing is ever unpickled.

use std::io::{Cursor, Read, Seek};

use bytes::Bytes;
use zip::ZipArchive;
use zip::read::{ArchiveOffset, Config};

use crate::error::{Error, Located, Result, ensure, error};
use crate::import::detect::{KERAS_HELP, PYTORCH_HELP};
use crate::units::show;

/// The program of a model with 80 layers takes 6 MB, or about 30 MB with its stack traces.
const MOST_ENTRY_BYTES: u64 = 512 << 20;
/// Such JSON shrinks by a factor of under 100.
const MOST_INFLATION: u64 = 300;
/// Where PyTorch put the program before it had a folder for models.
const EARLY_PROGRAM: &str = "serialized_exported_program.json";

pub struct Archive {
    zip: ZipArchive<Cursor<Bytes>>,
    names: Vec<String>,
    most_bytes: u64,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(
        "the ZIP archive is damaged or cut short: {cause}",
        help("copy or export it again")
    )
}

fn directory<F: Read + Seek>(file: F) -> Result<ZipArchive<F>> {
    // The sample inputs are an archive within this one, whose directory a search for the start could settle on.
    let config = Config {
        archive_offset: ArchiveOffset::Known(0),
    };
    ZipArchive::with_config(config, file).map_err(damaged)
}

/// The same archive with only the data that is ever read. Other entries keep their names, which tell its kind.
#[cfg(any(test, target_family = "wasm"))]
pub fn without_weights(file: impl Read + Seek) -> Result<Vec<u8>> {
    let mut zip = directory(std::io::BufReader::new(file))?;
    let mut kept = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let names: Vec<String> = zip.file_names().flatten().map(String::from).collect();
    for name in names {
        let is_json = name.ends_with(".json");
        if is_json || name.contains("data/constants/") {
            let entry = zip.by_name(&name).map_err(damaged)?;
            if entry.size()
                <= if is_json {
                    MOST_ENTRY_BYTES
                } else {
                    super::MOST_CONSTANT_BYTES
                }
            {
                kept.raw_copy_file(entry).map_err(damaged)?;
            }
        } else {
            let empty = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
            kept.start_file(name, empty).map_err(damaged)?;
        }
    }
    Ok(kept.finish().map_err(damaged)?.into_inner())
}

impl Archive {
    pub fn open(bytes: Bytes) -> Result<Self> {
        let most_bytes = MOST_ENTRY_BYTES.min(bytes.len() as u64 * MOST_INFLATION);
        let zip = directory(Cursor::new(bytes))?;
        let mut names: Vec<String> = zip.file_names().flatten().map(String::from).collect();
        names.sort_unstable();
        Ok(Self { zip, names, most_bytes })
    }

    /// The entries that hold an exported program, the usual one first. Any other kind of archive is refused.
    pub fn programs(&self) -> Result<Vec<String>> {
        let is_program = |name: &&String| {
            let mut parts = name.rsplit('/');
            let file = parts.next().unwrap_or_default();
            file == EARLY_PROGRAM || (file.ends_with(".json") && parts.next() == Some("models"))
        };
        let mut programs: Vec<String> = self.names.iter().filter(is_program).cloned().collect();
        programs.sort_by_key(|name| !name.ends_with("/model.json"));
        if programs.is_empty() {
            Err(self.other_kind())
        } else {
            Ok(programs)
        }
    }

    fn other_kind(&self) -> Error {
        let has = |part: &str| self.names.iter().any(|name| name.contains(part));
        let (what, help) = if has("data/aotinductor/") {
            (
                "an AOTInductor package, which has compiled code and no graph",
                PYTORCH_HELP,
            )
        } else if has("constants.pkl") {
            ("a TorchScript archive, whose graph has no shapes", PYTORCH_HELP)
        } else if has("data.pkl") {
            ("a torch.save checkpoint, which has weights and no graph", PYTORCH_HELP)
        } else if has("model.weights.") || (has("config.json") && has("metadata.json")) {
            ("a Keras archive, which has layers and no graph", KERAS_HELP)
        } else {
            (
                "a ZIP archive with no exported PyTorch program in it",
                "unpack it, and pass the model inside",
            )
        };
        error!("this is {what}", help("{help}"))
    }

    pub fn read(&mut self, name: &str) -> Result<Vec<u8>> {
        self.read_at_most(name, self.most_bytes).at(|| name)
    }

    pub fn read_at_most(&mut self, name: &str, most_bytes: u64) -> Result<Vec<u8>> {
        let entry = self.zip.by_name(name).map_err(damaged)?;
        // The declared size may be false, so it limits nothing.
        let mut bytes = Vec::with_capacity(entry.size().min(most_bytes) as usize);
        entry.take(most_bytes + 1).read_to_end(&mut bytes).map_err(damaged)?;
        ensure!(
            bytes.len() as u64 <= most_bytes,
            "it unpacks to more than {}, which no program does",
            show::bytes(most_bytes),
            help("pass the file as torch.export.save wrote it")
        );
        Ok(bytes)
    }
}

/// An archive with these entries.
#[cfg(test)]
pub fn zipped(entries: &[(&str, &[u8])], deflate: bool) -> Bytes {
    use std::io::Write;
    let method = if deflate {
        zip::CompressionMethod::Deflated
    } else {
        zip::CompressionMethod::Stored
    };
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for &(name, bytes) in entries {
        writer
            .start_file(
                name,
                zip::write::SimpleFileOptions::default().compression_method(method),
            )
            .unwrap();
        writer.write_all(bytes).unwrap();
    }
    writer.finish().unwrap().into_inner().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_archives_are_named_with_their_fix() {
        for (names, what, help) in [
            (&["m/data.pkl", "m/data/0"][..], "torch.save", PYTORCH_HELP),
            (
                &["m/data.pkl", "m/constants.pkl", "m/code/__torch__.py"],
                "TorchScript",
                PYTORCH_HELP,
            ),
            (
                &["metadata.json", "config.json", "model.weights.h5"],
                "Keras",
                KERAS_HELP,
            ),
        ] {
            let entries: Vec<(&str, &[u8])> = names.iter().map(|&name| (name, &b"x"[..])).collect();
            let error = Archive::open(zipped(&entries, false)).unwrap().programs().unwrap_err();
            assert!(error.cause().contains(what) && error.help() == Some(help), "{error}");
        }
    }

    #[test]
    fn an_entry_that_inflates_too_far_is_refused() {
        let mut archive = Archive::open(zipped(&[("m/models/model.json", &vec![b' '; 4 << 20])], true)).unwrap();
        assert!(
            archive
                .read("m/models/model.json")
                .unwrap_err()
                .cause()
                .contains("unpacks to more than")
        );
    }
}
