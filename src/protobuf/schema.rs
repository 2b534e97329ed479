//! TensorFlow's message descriptors, which the text format needs for its names.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use prost::Message;
use prost_types::{DescriptorProto, EnumValueDescriptorProto, FileDescriptorSet};

pub struct Schema {
    /// By full name, as in `.tensorflow.GraphDef`.
    messages: BTreeMap<String, DescriptorProto>,
    /// The values of `DataType`, the only enum.
    pub data_types: Vec<EnumValueDescriptorProto>,
}

pub static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    let encoded = include_bytes!(concat!(env!("OUT_DIR"), "/tensorflow.descriptors"));
    let mut file = FileDescriptorSet::decode(&encoded[..])
        .expect("the build script wrote it")
        .file
        .remove(0);
    let mut pending: Vec<_> = file
        .message_type
        .into_iter()
        .map(|message| (".tensorflow".to_owned(), message))
        .collect();
    let mut messages = BTreeMap::new();
    while let Some((scope, mut message)) = pending.pop() {
        let name = format!("{scope}.{}", message.name());
        pending.extend(message.nested_type.drain(..).map(|nested| (name.clone(), nested)));
        messages.insert(name, message);
    }
    Schema {
        messages,
        data_types: file.enum_type.remove(0).value,
    }
});

impl Schema {
    pub fn message(&self, full_name: &str) -> Option<&DescriptorProto> {
        self.messages.get(full_name)
    }
}
