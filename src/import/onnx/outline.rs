//! A large file without its weights.
//!
//! Touching one byte of a mapped file brings in up to megabytes around it, and ONNX puts a header before every
//! weight. So a large file is read in small pieces instead, seeking past the data.

use std::io::{BufReader, Read, Seek};

use prost::encoding::encode_varint;

/// No tensor whose values are followed takes this much, so smaller messages are copied whole.
const LEAST_STRIPPED_BYTES: u64 = 16 << 10;
const MOST_NESTING: usize = 128;

#[derive(Clone, Copy)]
enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    SparseTensor,
    Tensor,
}

impl Message {
    /// The message in a field, if it may hold weights.
    fn inside(self, field: u64) -> Option<Self> {
        use Message::*;
        Some(match (self, field) {
            (Model, 7) | (Attribute, 6) => Graph,
            (Model, 25) => Function,
            (Function, 7) | (Graph, 1) => Node,
            (Node, 5) => Attribute,
            (Graph, 15) | (Attribute, 22) => SparseTensor,
            (Graph | Attribute, 5) | (SparseTensor, 1 | 2) => Tensor,
            _ => return None,
        })
    }

    /// The elements of a tensor, and a model's training graphs.
    fn drops(self, field: u64) -> bool {
        matches!((self, field), (Self::Tensor, 4..=7 | 9..=11) | (Self::Model, 20))
    }
}

/// The same model with no data in its large tensors. `None` if the file is damaged.
pub fn without_weights(file: impl Read + Seek, length: u64) -> Option<Vec<u8>> {
    Reader {
        file: BufReader::with_capacity(4096, file),
        at: 0,
    }
    .message(Message::Model, length, 0)
}

struct Reader<F> {
    file: BufReader<F>,
    at: u64,
}

impl<F: Read + Seek> Reader<F> {
    fn varint(&mut self) -> Option<u64> {
        let (mut number, mut byte) = (0, [0]);
        for shift in (0..64).step_by(7) {
            self.file.read_exact(&mut byte).ok()?;
            self.at += 1;
            number |= u64::from(byte[0] & 0x7F) << shift;
            if byte[0] < 0x80 {
                return Some(number);
            }
        }
        None
    }

    fn message(&mut self, message: Message, end: u64, depth: usize) -> Option<Vec<u8>> {
        let mut kept = Vec::new();
        while self.at < end {
            let key = self.varint()?;
            let (field, is_delimited) = (key >> 3, key & 7 == 2);
            let (number, length) = match key & 7 {
                0 => (Some(self.varint()?), 0),
                1 => (None, 8),
                2 => (None, self.varint()?),
                5 => (None, 4),
                _ => return None,
            };
            let field_end = self.at.checked_add(length).filter(|&field_end| field_end <= end)?;
            if message.drops(field) {
                self.file.seek_relative(length.try_into().ok()?).ok()?;
                self.at = field_end;
                continue;
            }
            let payload = match message.inside(field).filter(|_| length >= LEAST_STRIPPED_BYTES) {
                Some(inner) => (depth < MOST_NESTING).then(|| self.message(inner, field_end, depth + 1))??,
                None => {
                    let mut payload = vec![0; length.try_into().ok()?];
                    self.file.read_exact(&mut payload).ok()?;
                    self.at = field_end;
                    payload
                }
            };
            let prefix = if is_delimited {
                Some(payload.len() as u64)
            } else {
                number
            };
            [key]
                .into_iter()
                .chain(prefix)
                .for_each(|varint| encode_varint(varint, &mut kept));
            kept.extend(payload);
        }
        Some(kept)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use prost::Message as _;

    use super::*;
    use crate::protobuf::onnx::{AttributeProto, GraphProto, ModelProto, NodeProto, TensorHeader};

    /// A small initializer, and a large tensor as an initializer and as a constant in a branch.
    fn model(large_bytes: usize) -> Vec<u8> {
        let tensor = |size, bytes| {
            let header = TensorHeader {
                dims: vec![size],
                data_type: 2,
                name: "w".into(),
                raw_data: vec![1; bytes].into(),
            };
            bytes::Bytes::from(header.encode_to_vec())
        };
        let graph = |attribute| GraphProto {
            node: vec![
                NodeProto {
                    attribute: vec![attribute],
                    ..Default::default()
                }
                .encode_to_vec()
                .into(),
            ],
            initializer: vec![tensor(8, 8), tensor(1 << 16, large_bytes)],
            ..Default::default()
        };
        let branch = graph(AttributeProto {
            t: Some(tensor(1 << 16, large_bytes)),
            f: Some(0.5),
            ..Default::default()
        });
        let graph = graph(AttributeProto {
            g: Some(branch.encode_to_vec().into()),
            ..Default::default()
        });
        ModelProto {
            graph: Some(graph),
            ..Default::default()
        }
        .encode_to_vec()
    }

    fn stripped(bytes: &[u8]) -> Option<Vec<u8>> {
        without_weights(Cursor::new(bytes), bytes.len() as u64)
    }

    #[test]
    fn only_the_data_of_large_tensors_is_left_out() {
        let whole = model(1 << 16);
        assert_eq!(stripped(&whole), Some(model(0)));
        assert_eq!(stripped(&whole[..whole.len() - 1]), None);
    }

    #[test]
    fn fuzz_outline() {
        let sample = model(LEAST_STRIPPED_BYTES as usize);
        let make = |dice: &mut crate::fuzz::Dice| {
            // Nearly all of the sample is data, so changes go to the headers at its front.
            let (headers, rest) = sample.split_at(64);
            [&crate::fuzz::mutated_bytes(dice, headers), rest].concat()
        };
        crate::fuzz::run("onnx-outline", 500, make, |bytes, _| {
            let outline = stripped(bytes).ok_or_else(|| crate::Error::new("damaged"))?;
            assert!(outline.len() <= bytes.len());
            Ok(())
        });
    }
}
