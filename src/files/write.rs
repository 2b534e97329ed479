//! Writing files whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::io_error;
use crate::error::{Result, error};

/// The file that `path` stands for, so that a symbolic link stays one.
fn target(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

/// A pipe or a device, which must be written through and never replaced.
fn is_stream(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

fn sibling(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    // `File::create_new` gives the usual permissions; a temporary file's own are private.
    tempfile::Builder::new()
        .prefix(".dryfit")
        .make_in(folder, |path| File::create_new(path))
}

/// Fails now, before any work, if `path` cannot be written or is one of the `inputs`.
pub fn check_writable(path: &Path, inputs: &[PathBuf]) -> Result<()> {
    let resolved = target(path);
    let refusal = if path.as_os_str() == "-" {
        error!(
            "this would be a file of that name",
            help("for standard output, write /dev/stdout")
        )
    } else if inputs.iter().any(|input| target(input) == resolved) {
        error!(
            "this command also uses that file, and would overwrite it",
            help("choose another output path")
        )
    } else if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) {
        error!("this is a folder", help("name a file to write"))
    } else if is_stream(path) {
        return Ok(());
    } else if fs::metadata(path).is_ok_and(|metadata| metadata.permissions().readonly()) {
        error!("this file is read-only", help("choose another output path"))
    } else {
        match sibling(&resolved) {
            Ok(_) => return Ok(()),
            Err(cause) => {
                error!(
                    "cannot write here: {}",
                    cause.kind(),
                    help("choose a folder that exists and is writable")
                )
            }
        }
    };
    Err(refusal.at(path.display()))
}

/// Writes beside `path` and renames, so that a failure leaves any earlier file as it was.
pub fn write_atomically(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let buffered = |file: &File| {
        let mut writer = BufWriter::new(file);
        fill(&mut writer)?;
        writer.flush()
    };
    let write = || {
        if is_stream(path) {
            return buffered(&File::options().write(true).open(path)?);
        }
        let resolved = target(path);
        let file = sibling(&resolved)?;
        buffered(file.as_file())?;
        if let Ok(earlier) = fs::metadata(&resolved) {
            file.as_file().set_permissions(earlier.permissions())?;
        }
        file.as_file().sync_data()?;
        file.persist(&resolved).map(drop).map_err(|failed| failed.error)
    };
    write().map_err(|error| io_error(path, &error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_keeps_the_old_file_and_leaves_no_litter() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kept");
        fs::write(&path, "old").unwrap();
        let failed = write_atomically(&path, |out| {
            out.write_all(b"new").and(Err(io::Error::other("disk full")))
        });
        assert!(failed.is_err());
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
