//! A file that is being written, and that is gone unless it is put in its place.

use std::fs::File;
use std::io;
use std::path::Path;

use tempfile::{NamedTempFile, TempPath};

pub enum Temporary {
    /// The system removes it however the process ends, even by `kill -9`.
    #[cfg(target_os = "linux")]
    Unnamed(File),
    /// Deleted when it is dropped.
    Hidden(TempPath),
}

fn under_hidden_name<T>(folder: &Path, make: impl FnMut(&Path) -> io::Result<T>) -> io::Result<NamedTempFile<T>> {
    tempfile::Builder::new().prefix(".dryfit").make_in(folder, make)
}

#[cfg(target_os = "linux")]
fn link_to(file: &File) -> String {
    format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file))
}

impl Temporary {
    pub fn hidden(folder: &Path) -> io::Result<(File, Self)> {
        // `File::create_new` gives the usual permissions; a temporary file's own are private.
        let (file, path) = under_hidden_name(folder, |path| File::create_new(path))?.into_parts();
        Ok((file, Self::Hidden(path)))
    }

    /// Not every file system has these.
    #[cfg(target_os = "linux")]
    pub fn unnamed(folder: &Path) -> io::Result<(File, Self)> {
        use std::os::unix::fs::OpenOptionsExt;

        let file = File::options()
            .write(true)
            .custom_flags(rustix::fs::OFlags::TMPFILE.bits().cast_signed())
            .open(folder)?;
        // Without /proc it could never get a name.
        std::fs::metadata(link_to(&file))?;
        Ok((file.try_clone()?, Self::Unnamed(file)))
    }

    #[cfg(not(target_os = "linux"))]
    pub fn unnamed(_: &Path) -> io::Result<(File, Self)> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Its hidden name in the `folder` where it was made.
    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    pub fn into_path(self, folder: &Path) -> io::Result<TempPath> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Unnamed(file) => {
                use rustix::fs::{AtFlags, CWD, linkat};

                let link = |path: &Path| Ok(linkat(CWD, link_to(&file), CWD, path, AtFlags::SYMLINK_FOLLOW)?);
                Ok(under_hidden_name(folder, link)?.into_temp_path())
            }
            Self::Hidden(path) => Ok(path),
        }
    }
}
