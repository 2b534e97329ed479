//! The wire format of our own exports, spelled as text.

use std::io::{self, Write};

use prost::encoding::decode_varint;
use prost_types::field_descriptor_proto::Type;

use super::schema::SCHEMA;
use super::{Field, fields};

/// Writes one of TensorFlow's messages that has no floating-point field, such as `CostGraphDef`.
pub fn wire_to_text(wire: &[u8], message: &str, out: &mut dyn Write) -> io::Result<()> {
    write_message(wire, &format!(".tensorflow.{message}"), 0, out)
}

fn write_message(wire: &[u8], message: &str, indent: usize, out: &mut dyn Write) -> io::Result<()> {
    let schema = SCHEMA.message(message).map_or(&[][..], |schema| &schema.field);
    for (number, value) in fields(wire) {
        let Some(field) = schema.iter().find(|field| field.number() as u32 == number) else {
            continue;
        };
        let name = format_args!("{:indent$}{}", "", field.name());
        match (field.r#type(), value) {
            (Type::Message, Field::Bytes(nested)) => {
                writeln!(out, "{name} {{")?;
                write_message(nested, field.type_name(), indent + 2, out)?;
                writeln!(out, "{:indent$}}}", "")?;
            }
            (Type::String, Field::Bytes(text)) => writeln!(out, "{name}: \"{}\"", text.escape_ascii())?,
            (Type::Bool, Field::Number(flag)) => writeln!(out, "{name}: {}", flag != 0)?,
            (Type::Enum, Field::Number(number)) => {
                writeln!(out, "{name}: {}", SCHEMA.data_types[number as usize].name())?
            }
            (_, Field::Number(number)) => writeln!(out, "{name}: {}", number as i64)?,
            (_, Field::Bytes(mut packed)) => {
                while let Ok(number) = decode_varint(&mut packed) {
                    writeln!(out, "{name}: {}", number as i64)?;
                }
            }
        }
    }
    Ok(())
}
