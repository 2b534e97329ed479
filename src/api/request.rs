//! What a caller asks for.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde_json::Value;

/// A command, with its operands and flags. Nothing is checked before [`Simulator::respond`](crate::Simulator::respond).
#[derive(Debug, Clone)]
pub struct Request {
    pub(super) command: String,
    pub(super) operands: Vec<PathBuf>,
    pub(super) flags: Vec<(String, Given)>,
    pub(super) files: Vec<(String, Bytes)>,
}

#[derive(Debug, Clone)]
pub(super) enum Given {
    Value(Value),
    /// It need not be Unicode.
    Path(PathBuf),
}

impl Request {
    /// `command` is a name from [`Command::ALL`](super::Command::ALL). Most commands have one operand: the model.
    pub fn new(command: &str, operands: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        Self {
            command: command.to_owned(),
            operands: operands.into_iter().map(|path| path.as_ref().to_owned()).collect(),
            flags: Vec::new(),
            files: Vec::new(),
        }
    }

    /// Gives a flag, spelled with `-` or `_`, a value as in a scenario file: a list repeats the flag, an object gives
    /// `NAME=VALUE` pairs, and null leaves it out.
    pub fn with(mut self, flag: &str, value: impl Into<Value>) -> Self {
        self.flags.push((flag.to_owned(), Given::Value(value.into())));
        self
    }

    /// Gives the content of the file that an operand or a flag calls `name`, so that no file system is needed.
    /// `check`, `kernels` and `calibrate` take none.
    ///
    /// It is parsed anew for each request. To parse it once for many, use
    /// [`Simulator::with_file`](crate::Simulator::with_file).
    pub fn with_file(mut self, name: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        self.files.push((name.into(), Bytes::from(bytes.into())));
        self
    }

    /// Gives a flag that names a file to write, such as `html`.
    pub fn with_output(mut self, flag: &str, path: impl AsRef<Path>) -> Self {
        self.flags
            .push((flag.to_owned(), Given::Path(path.as_ref().to_owned())));
        self
    }
}
