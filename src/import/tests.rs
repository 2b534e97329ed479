//! What holds for every format, and what the importers' tests share.

use std::path::Path;

use super::Model;
use crate::error::Result;
use crate::report::{Inspection, NamedTensor};
use crate::{Scenario, Simulator};

/// Inspects a file, which is a fixture unless its path is absolute.
pub fn inspect(file: impl AsRef<Path>, flags: &[(&str, &str)]) -> Result<Inspection> {
    let scenario = Scenario::new(Path::new("datasets/fixtures").join(file));
    let scenario = flags
        .iter()
        .try_fold(scenario, |scenario, (flag, value)| scenario.with(flag, value))?;
    Simulator::new().inspect_tensors(&scenario)
}

pub fn inspect_bytes(bytes: &[u8], flags: &[(&str, &str)]) -> Result<Inspection> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    inspect(&file, flags)
}

pub fn shape(named: &NamedTensor) -> Vec<u64> {
    named.tensor.shape.to_vec()
}

pub fn subjects(model: &Inspection) -> Vec<&str> {
    model.guesses.iter().map(|guess| guess.subject.as_str()).collect()
}

#[test]
fn a_checkpoint_is_named_with_its_fix() {
    let cases: [(&[u8], &str, &str); 4] = [
        (
            b"version https://git-lfs.github.com/spec/v1\n",
            "Git LFS",
            "git lfs pull",
        ),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors", "config.json"),
        (b"\x89HDF\r\n\x1a\n", "HDF5", ".export("),
        (b"\x80\x02\x8a\x0a", "pickled", "torch.export.save"),
    ];
    for (bytes, what, fix) in cases {
        let error = inspect_bytes(bytes, &[]).unwrap_err();
        assert!(
            error.cause().contains(what) && error.help().unwrap().contains(fix),
            "{error}"
        );
    }
}

#[test]
fn bytes_give_the_model_that_their_file_gives() {
    let mut formats = std::collections::BTreeSet::new();
    for entry in std::fs::read_dir("datasets/fixtures").unwrap() {
        let path = entry.unwrap().path();
        let (Ok(bytes), Ok(opened)) = (std::fs::read(&path), Model::open(path.to_str().unwrap())) else {
            continue;
        };
        let read = Model::from_bytes("upload", bytes.into(), &Default::default()).unwrap();
        let weights = |model: &Model| model.bind(&Default::default()).ok().map(|bound| bound.weights());
        assert_eq!((read.format, weights(&read)), (opened.format, weights(&opened)));
        assert_eq!(read.path, None);
        formats.insert(read.format);
    }
    assert!(formats.len() >= 4, "{formats:?}");
}
