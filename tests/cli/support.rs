//! Runs the command, in the root of the checkout.

use std::path::PathBuf;

use serde_json::Value;

pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// `line` is split at spaces.
pub fn run(line: &str) -> Ran {
    run_args(line.split_whitespace())
}

pub fn run_args<'a>(args: impl IntoIterator<Item = &'a str>) -> Ran {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_dryfit"));
    let output = command
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .args(args)
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran {
        code: output.status.code().unwrap(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

/// The JSON of a command that gives a verdict, either way.
#[track_caller]
pub fn json(line: &str) -> Value {
    let ran = run(&format!("{line} --json"));
    assert!(ran.code < 2, "{line}: {}", ran.stderr);
    serde_json::from_str(&ran.stdout).unwrap()
}

/// Asserts that a command is refused as bad input, with a message that has `naming` in it.
#[track_caller]
pub fn refuses(line: &str, naming: &str) {
    let ran = run(line);
    assert_eq!((ran.code, ran.stdout.as_str()), (2, ""), "{line}: {}", ran.stderr);
    assert!(ran.stderr.contains(naming), "{line}: {}", ran.stderr);
}

/// The number at a JSON pointer, such as `/devices/0/peak_bytes`.
#[track_caller]
pub fn number(document: &Value, pointer: &str) -> f64 {
    document
        .pointer(pointer)
        .and_then(Value::as_f64)
        .unwrap_or_else(|| panic!("no number at {pointer}"))
}

#[track_caller]
pub fn assert_close(actual: f64, expected: f64, tolerance: f64) {
    assert!(
        (actual - expected).abs() <= tolerance * expected.abs(),
        "{actual} is not {expected}"
    );
}

/// A folder that is removed after the test.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a file, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(name), content).unwrap();
        self.path(name).to_str().unwrap().to_owned()
    }
}

/// A list of strings, such as `args`, as one line.
#[track_caller]
pub fn words(list: &Value) -> String {
    list.as_array()
        .unwrap()
        .iter()
        .map(|word| word.as_str().unwrap())
        .collect::<Vec<_>>()
        .join(" ")
}
