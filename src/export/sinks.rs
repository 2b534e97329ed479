//! Exports that go to a writer, and not to the file system.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use zip::ZipWriter;
use zip::write::{SimpleFileOptions, StreamWriter};

use super::Export;
use crate::error::{Error, Result};
use crate::files::{Fill, Sink, io_error};

/// Gives `write` a sink that leads to `out`. An export of several files becomes a zip archive.
pub fn into_writer(export: Export, out: &mut dyn Write, write: impl FnOnce(&mut dyn Sink) -> Result<()>) -> Result<()> {
    if export != Export::Chakra {
        return write(&mut OneFile(out));
    }
    let mut archive = Archive(ZipWriter::new_stream(out));
    write(&mut archive)?;
    archive.0.finish().map(drop).map_err(Error::new)
}

fn fill_buffered(out: &mut dyn Write, fill: Fill<'_>) -> io::Result<()> {
    let mut buffered = BufWriter::new(out);
    fill(&mut buffered)?;
    buffered.flush()
}

struct OneFile<'a>(&'a mut dyn Write);

impl Sink for OneFile<'_> {
    fn write(&mut self, path: &Path, fill: Fill<'_>) -> Result<()> {
        fill_buffered(self.0, fill).map_err(|error| io_error(path, &error))
    }
}

struct Archive<'a>(ZipWriter<StreamWriter<&'a mut dyn Write>>);

impl Sink for Archive<'_> {
    fn write(&mut self, path: &Path, fill: Fill<'_>) -> Result<()> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        self.0
            .start_file(name, SimpleFileOptions::default())
            .map_err(Error::new)?;
        fill_buffered(&mut self.0, fill).map_err(|error| io_error(path, &error))
    }
}
