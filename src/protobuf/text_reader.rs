//! The text format, turned into the wire format so that one decoder serves both. Unknown fields are skipped.

use prost::encoding::{WireType, encode_key, encode_varint};
use prost_types::field_descriptor_proto::Type;
use prost_types::{DescriptorProto, FieldDescriptorProto};

use super::schema::SCHEMA;
use crate::error::{Result, bail, ensure, error};

const MOST_NESTING: usize = 100;

/// Encodes the text form of one of TensorFlow's messages, such as `GraphDef`.
pub fn text_to_wire(text: &str, message: &str) -> Result<Vec<u8>> {
    let (mut reader, mut wire) = (
        Reader {
            text: text.as_bytes(),
            at: 0,
        },
        Vec::new(),
    );
    reader
        .message(SCHEMA.message(&format!(".tensorflow.{message}")), None, 0, &mut wire)
        .map_err(|error| {
            let line = 1 + text.bytes().take(reader.at).filter(|&byte| byte == b'\n').count();
            error
                .at(format!("line {line}"))
                .or_help("mend the text there, or export the graph again")
        })?;
    Ok(wire)
}

/// The name that the text starts with, which tells what kind of message it is.
pub fn first_field_name(text: &str) -> &str {
    Reader {
        text: text.as_bytes(),
        at: 0,
    }
    .word()
}

struct Reader<'a> {
    text: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    /// The next byte that is neither space nor comment.
    fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.get(self.at)? {
                b'#' => {
                    self.at += self.text[self.at..]
                        .iter()
                        .take_while(|byte| !b"\r\n".contains(byte))
                        .count()
                }
                byte if byte.is_ascii_whitespace() => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    fn eat(&mut self, wanted: u8) -> bool {
        let found = self.peek() == Some(wanted);
        self.at += usize::from(found);
        found
    }

    /// A name or a number; empty if neither comes next.
    fn word(&mut self) -> &'a str {
        self.peek();
        let rest = &self.text[self.at..];
        let length = rest
            .iter()
            .take_while(|byte| byte.is_ascii_alphanumeric() || b"_.+-/".contains(byte))
            .count();
        self.at += length;
        str::from_utf8(&rest[..length]).unwrap_or_default()
    }

    fn unexpected(&mut self, wanted: &str) -> crate::Error {
        match self.peek() {
            Some(byte) => error!("expected {wanted}, but found `{}`", byte.escape_ascii()),
            None => error!(
                "expected {wanted}, but the file ends",
                help("it is truncated: copy or export it again")
            ),
        }
    }

    fn message(
        &mut self,
        schema: Option<&DescriptorProto>,
        closer: Option<u8>,
        depth: usize,
        wire: &mut Vec<u8>,
    ) -> Result<()> {
        ensure!(depth <= MOST_NESTING, "messages nest more than {MOST_NESTING} deep");
        while self.peek() != closer {
            // An extension or an `Any` has its name in brackets.
            let is_extension = self.eat(b'[');
            let name = self.word();
            if name.is_empty() || (is_extension && !self.eat(b']')) {
                return Err(self.unexpected("a field's name"));
            }
            let field = schema.and_then(|schema| schema.field.iter().find(|field| field.name() == name));
            self.eat(b':');
            if !self.eat(b'[') {
                self.value(field, depth, wire)?;
            } else {
                while !self.eat(b']') {
                    self.value(field, depth, wire)?;
                    self.eat(b',');
                }
            }
            let _ = self.eat(b',') || self.eat(b';');
        }
        self.at += usize::from(closer.is_some());
        Ok(())
    }

    fn value(&mut self, field: Option<&FieldDescriptorProto>, depth: usize, wire: &mut Vec<u8>) -> Result<()> {
        let mut payload = Vec::new();
        let suits: &[Type] = match self.peek() {
            Some(opener @ (b'{' | b'<')) => {
                self.at += 1;
                let schema = field.and_then(|field| SCHEMA.message(field.type_name()));
                self.message(
                    schema,
                    Some(if opener == b'{' { b'}' } else { b'>' }),
                    depth + 1,
                    &mut payload,
                )?;
                &[Type::Message]
            }
            Some(b'"' | b'\'') => {
                while let Some(quote @ (b'"' | b'\'')) = self.peek() {
                    self.string(quote, &mut payload)?;
                }
                &[Type::String, Type::Bytes]
            }
            _ => {
                return match (self.word(), field) {
                    ("", _) => Err(self.unexpected("a value")),
                    (word, Some(field)) => encode_scalar(word, field, wire),
                    (_, None) => Ok(()),
                };
            }
        };
        if let Some(field) = field {
            ensure!(
                suits.contains(&field.r#type()),
                "`{}` has the wrong kind of value",
                field.name()
            );
            encode_key(field.number() as u32, WireType::LengthDelimited, wire);
            encode_varint(payload.len() as u64, wire);
            wire.extend(payload);
        }
        Ok(())
    }

    fn string(&mut self, quote: u8, bytes: &mut Vec<u8>) -> Result<()> {
        self.at += 1;
        loop {
            let Some(&byte) = self.text.get(self.at).filter(|&&byte| byte != b'\n') else {
                bail!("a string is not closed")
            };
            self.at += 1;
            match byte {
                b'\\' => self.escape(bytes)?,
                _ if byte == quote => return Ok(()),
                _ => bytes.push(byte),
            }
        }
    }

    fn escape(&mut self, bytes: &mut Vec<u8>) -> Result<()> {
        let Some(&letter) = self.text.get(self.at) else {
            bail!("a string is not closed")
        };
        self.at += usize::from(!letter.is_ascii_digit());
        let mut digits = |radix: u32, most: usize| {
            let digits = self.text[self.at..]
                .iter()
                .take(most)
                .map_while(|&byte| char::from(byte).to_digit(radix));
            digits
                .inspect(|_| self.at += 1)
                .reduce(|number, digit| number * radix + digit)
                .ok_or_else(|| error!("an escape has no digits"))
        };
        match letter {
            b'0'..=b'9' => bytes.push(digits(8, 3)? as u8),
            b'x' | b'X' => bytes.push(digits(16, 2)? as u8),
            b'u' | b'U' => {
                let character = char::from_u32(digits(16, if letter == b'u' { 4 } else { 8 })?);
                bytes.extend(character.unwrap_or(char::REPLACEMENT_CHARACTER).to_string().bytes());
            }
            _ => bytes.push(
                b"abtnvfr"
                    .iter()
                    .position(|&known| known == letter)
                    .map_or(letter, |index| 7 + index as u8),
            ),
        }
        Ok(())
    }
}

fn parse_integer(word: &str) -> Option<u64> {
    let (is_negative, digits) = word.strip_prefix('-').map_or((false, word), |digits| (true, digits));
    let size = match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&digits[2..], 16),
        [b'0', _, ..] => u64::from_str_radix(digits, 8),
        _ => digits.parse(),
    };
    size.ok()
        .map(|size| if is_negative { size.wrapping_neg() } else { size })
}

fn parse_data_type(word: &str) -> Option<u64> {
    let (base, offset) = word.strip_suffix("_REF").map_or((word, 0), |base| (base, 100));
    let named = SCHEMA.data_types.iter().find(|value| value.name() == base);
    named
        .map(|value| value.number() as u64 + offset)
        .or_else(|| parse_integer(word))
}

fn encode_scalar(word: &str, field: &FieldDescriptorProto, wire: &mut Vec<u8>) -> Result<()> {
    let float = || {
        word.parse::<f64>()
            .or_else(|_| word.trim_end_matches(['f', 'F']).parse())
            .ok()
    };
    let (wire_type, bits) = match field.r#type() {
        Type::Float => (
            WireType::ThirtyTwoBit,
            float().map(|number| u64::from((number as f32).to_bits())),
        ),
        Type::Double => (WireType::SixtyFourBit, float().map(f64::to_bits)),
        Type::Enum => (WireType::Varint, parse_data_type(word)),
        Type::Bool if ["true", "True", "t"].contains(&word) => (WireType::Varint, Some(1)),
        Type::Bool if ["false", "False", "f"].contains(&word) => (WireType::Varint, Some(0)),
        Type::Message | Type::String | Type::Bytes => (WireType::LengthDelimited, None),
        _ => (WireType::Varint, parse_integer(word)),
    };
    let bits = bits.ok_or_else(|| error!("`{word}` is not a value for `{}`", field.name()))?;
    encode_key(field.number() as u32, wire_type, wire);
    match wire_type {
        WireType::ThirtyTwoBit => wire.extend((bits as u32).to_le_bytes()),
        WireType::SixtyFourBit => wire.extend(bits.to_le_bytes()),
        _ => encode_varint(bits, wire),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::protobuf::tensorflow::GraphDef;

    fn read(text: &str) -> Result<GraphDef> {
        Ok(GraphDef::decode(&text_to_wire(text, "GraphDef")?[..]).unwrap())
    }

    #[test]
    fn every_spelling_means_the_same() {
        let plain = read(r#"node { name: "a\n" input: "x" input: "y" attr { key: "T" value { type: DT_FLOAT } } }"#);
        let varied = read(
            "# comment\nnode: [< name: 'a' \"\\012\"; input: ['\\x78', 'y'], later { [a.b/c] { d: -1e3 } } \
             attr [{ key: 'T' value { type: 1 } }] >]",
        );
        assert_eq!(plain, varied);
        assert_eq!(plain.unwrap().node[0].name, "a\n");
    }

    #[test]
    fn errors_name_the_line() {
        assert_eq!(read("node {\n name: 3 }").unwrap_err().place(), "line 2");
        assert!(read("node { name: \"a\"").unwrap_err().cause().contains("file ends"));
        assert!(read(&"a {".repeat(10_000)).unwrap_err().cause().contains("nest"));
    }
}
