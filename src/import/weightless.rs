//! What is needed of a file that cannot be mapped, as in a browser.

use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use super::{detect, gguf, onnx, pytorch};
use crate::error::{Error, Result, ensure};
use crate::units::show;

/// A file of this size is read whole, and so is the start of any other.
const FIRST_BYTES: u64 = 1 << 20;
const MOST_BYTES: u64 = 1 << 30;

/// Bytes that describe the same model as `file`. The weights of a GGUF, ONNX or `.pt2` file are never read.
pub fn without_weights(mut file: impl Read + Seek, name: &str) -> Result<Vec<u8>> {
    let length = file.seek(SeekFrom::End(0)).map_err(Error::new)?;
    let mut start = first(&mut file, FIRST_BYTES.min(length))?;
    if start.len() as u64 == length {
        return Ok(start);
    }
    detect::refuse_checkpoint(&start)?;
    if start.starts_with(gguf::MAGIC) {
        while gguf::ends_inside_header(&start) && (start.len() as u64) < length.min(MOST_BYTES) {
            start = first(&mut file, length.min(4 * start.len() as u64))?;
        }
        return Ok(start);
    }
    if start.starts_with(b"PK\x03\x04") {
        return pytorch::without_weights(file);
    }
    file.rewind().map_err(Error::new)?;
    let is_onnx = !detect::looks_like_text(&start) && detect::is_onnx(&start, Path::new(name));
    if let Some(outline) = is_onnx.then(|| onnx::without_weights(&mut file, length)).flatten() {
        return Ok(outline);
    }
    ensure!(
        length <= MOST_BYTES,
        "this kind of file is read whole, and a page takes at most {}",
        show::bytes(MOST_BYTES),
        help("use the `dryfit` command")
    );
    first(&mut file, length)
}

fn first(file: &mut (impl Read + Seek), count: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; count as usize];
    file.rewind()
        .and_then(|()| file.read_exact(&mut bytes))
        .map_err(Error::new)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write};

    use prost::encoding::bytes::encode;

    use super::*;
    use crate::import::Model;

    const WEIGHTS: usize = 8 << 20;

    fn fixture(name: &str) -> Vec<u8> {
        std::fs::read(format!("datasets/fixtures/{name}")).unwrap()
    }

    fn weights_of(bytes: Vec<u8>) -> (u64, u64) {
        let model = Model::from_bytes("model", bytes.into(), &Default::default()).unwrap();
        model.bind(&Default::default()).unwrap().weights()
    }

    #[test]
    fn a_large_file_gives_the_same_model_from_a_small_part() {
        let padding = vec![0; WEIGHTS];
        let gguf = [fixture("gguf/qwen2.5-0.5b-Q5_K_M.gguf"), padding.clone()].concat();
        let mut onnx = fixture("resnet50.onnx");
        // The field of a model's training graphs.
        encode(20, &padding, &mut onnx);
        let mut pt2 = zip::ZipWriter::new_append(Cursor::new(fixture("mlp.pt2"))).unwrap();
        let stored = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
        pt2.start_file("mlp/data/weights/weight_99", stored).unwrap();
        pt2.write_all(&padding).unwrap();
        for whole in [gguf, onnx, pt2.finish().unwrap().into_inner()] {
            let part = without_weights(Cursor::new(&whole), "model").unwrap();
            assert!(part.len() < WEIGHTS / 4);
            assert_eq!(weights_of(part), weights_of(whole));
        }
    }

    #[test]
    fn a_checkpoint_is_refused_by_its_start() {
        let checkpoint = [&b"\x10\0\0\0\0\0\0\0{"[..], &vec![0; WEIGHTS]].concat();
        let error = without_weights(Cursor::new(checkpoint), "model.safetensors").unwrap_err();
        assert!(error.cause().contains("safetensors"), "{error}");
    }
}
