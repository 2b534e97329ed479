//! Compiles the protobuf subsets in `proto/`, in pure Rust, so that building needs no `protoc`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    let mut files = fs::read_dir("proto")?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| path.extension().is_some_and(|ending| ending == "proto"));
    files.sort();

    // The text format is read and written from TensorFlow's descriptors at run time.
    let mut described = protox::compile(["tensorflow.proto"], ["proto"])?;
    described.file.iter_mut().for_each(|file| file.source_code_info = None);
    fs::write(
        PathBuf::from(env::var("OUT_DIR")?).join("tensorflow.descriptors"),
        described.encode_to_vec(),
    )?;

    // `Bytes` fields point into the file, so weights are never copied.
    prost_build::Config::new()
        .bytes(["."])
        .btree_map(["."])
        .compile_fds(protox::compile(files, ["proto"])?)?;
    Ok(())
}
