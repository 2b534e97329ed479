//! Writing a set of files whole or not at all, and never over an input.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::destination::{self, resolve};
use super::io_error;
use super::temporary::Temporary;
use crate::error::{Located, Result, ensure};

/// A file with no name has to stay open, and a process may have only so many.
const MOST_UNNAMED: usize = 64;

/// Writes the content of one file.
pub type Fill<'a> = &'a mut dyn FnMut(&mut dyn Write) -> io::Result<()>;

/// Where exporters put their files.
pub trait Sink {
    fn write(&mut self, path: &Path, fill: Fill<'_>) -> Result<()>;
}

/// The outputs of one command. They are written beside their paths, and all renamed by [`Self::commit`].
///
/// Open it before the work starts: it then refuses to replace any file that was read meanwhile, whichever cluster,
/// table or folder led to that file.
pub struct FileSet {
    id: u64,
    outputs: BTreeSet<PathBuf>,
}

/// What other threads must reach of an open set: readers add inputs, and an interrupt removes the staged files.
#[derive(Default)]
struct Shared {
    inputs: BTreeSet<PathBuf>,
    staged: Vec<Staged>,
}

struct Staged {
    temporary: Temporary,
    target: PathBuf,
}

fn open_sets() -> MutexGuard<'static, BTreeMap<u64, Shared>> {
    static OPEN_SETS: Mutex<BTreeMap<u64, Shared>> = Mutex::new(BTreeMap::new());
    OPEN_SETS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tells every open set that `path` is an input.
pub(super) fn note_input(path: &Path) {
    let resolved = resolve(path);
    for set in open_sets().values_mut() {
        set.inputs.insert(resolved.clone());
    }
}

/// Deletes what is half written, and then calls `end`, which is to end the process. A commit is never cut in two.
#[cfg(feature = "cli")]
pub fn abandon_writes(end: impl FnOnce()) {
    let mut sets = open_sets();
    sets.clear();
    end();
}

impl FileSet {
    /// `inputs` are those that are known already.
    pub fn open(inputs: &[PathBuf]) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let shared = Shared {
            inputs: inputs.iter().map(|input| resolve(input)).collect(),
            staged: Vec::new(),
        };
        open_sets().insert(id, shared);
        Self {
            id,
            outputs: BTreeSet::new(),
        }
    }

    /// Fails now, before any work, if these could not all be written.
    pub fn check(&self, paths: &[PathBuf]) -> Result<()> {
        let mut outputs = self.outputs.clone();
        paths.iter().try_for_each(|path| claim(self.id, &mut outputs, path))
    }

    fn stage(&self, path: &Path, fill: Fill<'_>) -> io::Result<()> {
        let mut fill_buffered = |file: &File| {
            let mut writer = BufWriter::new(file);
            fill(&mut writer)?;
            writer.flush()
        };
        if destination::is_stream(path) {
            return fill_buffered(&destination::open_stream(path)?);
        }
        // The link's target is replaced, so that a symbolic link stays one.
        let target = resolve(path);
        let file = self.create_beside(&target)?;
        fill_buffered(&file)?;
        if let Ok(earlier) = fs::metadata(&target) {
            file.set_permissions(earlier.permissions())?;
        }
        file.sync_data()
    }

    fn create_beside(&self, target: &Path) -> io::Result<File> {
        let mut sets = open_sets();
        let set = sets.get_mut(&self.id).ok_or(io::ErrorKind::Interrupted)?;
        let folder = destination::folder_of(target);
        let (file, temporary) = match set.staged.len() {
            ..MOST_UNNAMED => Temporary::unnamed(folder).or_else(|_| Temporary::hidden(folder))?,
            _ => Temporary::hidden(folder)?,
        };
        set.staged.push(Staged {
            temporary,
            target: target.to_owned(),
        });
        Ok(file)
    }

    /// Puts every file in its place. Without this, dropping the set leaves all as it was.
    pub fn commit(self) -> Result<()> {
        let mut sets = open_sets();
        // A name takes room on the disk, so all get one before any file is replaced.
        let mut named = Vec::new();
        for Staged { temporary, target } in sets.remove(&self.id).unwrap_or_default().staged {
            let path = temporary.into_path(destination::folder_of(&target));
            named.push((path.map_err(|error| io_error(&target, &error))?, target));
        }
        for (temporary, target) in named {
            temporary
                .persist(&target)
                .map_err(|failed| io_error(&target, &failed.error))?;
        }
        Ok(())
    }
}

/// Adds `path` to the `outputs` of a set, unless it cannot or must not be written.
fn claim(set: u64, outputs: &mut BTreeSet<PathBuf>, path: &Path) -> Result<()> {
    let mut checked = || {
        destination::check(path)?;
        let resolved = resolve(path);
        ensure!(
            !open_sets().get(&set).is_some_and(|set| set.inputs.contains(&resolved)),
            "this command also uses that file, and would overwrite it",
            help("choose another output path")
        );
        ensure!(
            outputs.insert(resolved),
            "this command also uses that file for another output, and would overwrite it",
            help("give each output a path of its own")
        );
        Ok(())
    };
    checked().at(|| path.display())
}

impl Sink for FileSet {
    fn write(&mut self, path: &Path, fill: Fill<'_>) -> Result<()> {
        claim(self.id, &mut self.outputs, path)?;
        self.stage(path, fill).map_err(|error| io_error(path, &error))
    }
}

impl Drop for FileSet {
    fn drop(&mut self) {
        open_sets().remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_keeps_the_old_set_and_leaves_no_litter() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["first", "second"].map(|name| folder.path().join(name));
        paths.iter().for_each(|path| fs::write(path, "old").unwrap());
        let mut files = FileSet::open(&[]);
        files.write(&paths[0], &mut |out| out.write_all(b"new")).unwrap();
        let failed = files.write(&paths[1], &mut |out| {
            out.write_all(b"new").and(Err(io::Error::other("disk full")))
        });
        assert_eq!(failed.unwrap_err().cause(), "disk full");
        drop(files);
        assert_eq!(paths.map(|path| fs::read_to_string(path).unwrap()), ["old", "old"]);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }

    #[test]
    fn a_set_may_have_more_files_than_stay_open() {
        let folder = tempfile::tempdir().unwrap();
        let names: Vec<String> = (0..2 * MOST_UNNAMED).map(|number| number.to_string()).collect();
        let mut files = FileSet::open(&[]);
        for name in &names {
            files
                .write(&folder.path().join(name), &mut |out| out.write_all(name.as_bytes()))
                .unwrap();
        }
        files.commit().unwrap();
        assert!(
            names
                .iter()
                .all(|name| fs::read_to_string(folder.path().join(name)).unwrap() == *name)
        );
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), names.len());
    }

    #[test]
    fn a_file_that_any_thread_has_read_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("input");
        fs::write(&path, "old").unwrap();
        let mut files = FileSet::open(&[]);
        std::thread::scope(|scope| drop(scope.spawn(|| crate::files::map(&path).unwrap())));
        assert!(files.write(&path, &mut |out| out.write_all(b"new")).is_err());
        files.commit().unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
    }
}
