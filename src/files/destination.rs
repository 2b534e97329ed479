//! What an output path stands for: a file to replace, or a stream to write through.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::error::{Result, bail, ensure};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

pub fn folder_of(path: &Path) -> &Path {
    path.parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

/// `path`, and then each path that its symbolic links lead to, in folders that are spelled one way.
fn hops(path: &Path) -> impl Iterator<Item = PathBuf> {
    let in_real_folder = |path: &Path| match (folder_of(path).canonicalize(), path.file_name()) {
        (Ok(folder), Some(name)) => folder.join(name),
        _ => path.to_owned(),
    };
    let follow = move |link: &PathBuf| Some(in_real_folder(&folder_of(link).join(fs::read_link(link).ok()?)));
    std::iter::successors(Some(in_real_folder(path)), follow).take(MOST_LINKS)
}

/// The one spelling of the file that `path` stands for, whether or not it exists yet.
pub fn resolve(path: &Path) -> PathBuf {
    path.canonicalize()
        .unwrap_or_else(|_| hops(path).last().unwrap_or_else(|| path.to_owned()))
}

/// Standard output or standard error, if that is where `path` leads.
#[cfg(unix)]
fn standard_stream(path: &Path) -> Option<File> {
    use std::os::fd::AsFd;
    use std::os::unix::fs::MetadataExt;

    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    let wanted = fs::metadata(path).map(identity).ok()?;
    [io::stdout().as_fd(), io::stderr().as_fd()]
        .into_iter()
        .filter_map(|descriptor| descriptor.try_clone_to_owned().ok().map(File::from))
        .find(|stream| stream.metadata().map(identity).is_ok_and(|found| found == wanted))
}

#[cfg(not(unix))]
fn standard_stream(_: &Path) -> Option<File> {
    None
}

/// A pipe, a device, or a file that the caller holds open. Replacing it would cut off whoever is at its other end.
pub fn is_stream(path: &Path) -> bool {
    let is_descriptor = |hop: PathBuf| {
        let folder = folder_of(&hop);
        folder == "/dev/fd" || (folder.starts_with("/proc") && folder.ends_with("fd"))
    };
    fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
        || hops(path).any(is_descriptor)
        || standard_stream(path).is_some()
}

pub fn open_stream(path: &Path) -> io::Result<File> {
    // A copy of the descriptor shares its position, so what is printed next comes after the export.
    standard_stream(path).map_or_else(|| File::options().append(true).open(path), Ok)
}

/// Fails if nothing could be written at `path`.
pub fn check(path: &Path) -> Result<()> {
    ensure!(
        path.as_os_str() != "-",
        "this would be a file of that name",
        help("for standard output, write /dev/stdout")
    );
    ensure!(
        !path.is_dir() && !path.to_string_lossy().ends_with(std::path::is_separator),
        "this is a folder",
        help("name a file to write")
    );
    if is_stream(path) {
        return Ok(());
    }
    ensure!(
        !fs::metadata(path).is_ok_and(|metadata| metadata.permissions().readonly()),
        "this file is read-only",
        help("choose another output path")
    );
    if let Err(cause) = tempfile::tempfile_in(folder_of(&resolve(path))) {
        bail!(
            "cannot write here: {}",
            cause.kind(),
            help("choose a folder that exists and is writable")
        );
    }
    Ok(())
}
