//! Tensors that no operator produces: constants and variables. Each becomes a source when it is first read.

use std::sync::Arc;

use compact_str::CompactString;
use rustc_hash::FxHashMap;

use super::flatbuffer::FlatBuffer;
use super::lower::Scope;
use super::model::{Data, Model, Operator, Options};
use crate::error::{Result, ensure};
use crate::graph::{Attribute, Attributes, Builder, DType, Lowered, Node, Op, Role, Tensor, ValueId};

/// What a resource variable holds, by its container and name.
pub type Variables = FxHashMap<[String; 2], Tensor>;

/// The sources of one graph, which the subgraphs that are inlined into it share.
#[derive(Default)]
pub struct Stored {
    constants: FxHashMap<Data, ValueId>,
    variables: FxHashMap<[String; 2], ValueId>,
}

fn variable_key(model: &Model, handle: &Operator) -> Result<[String; 2]> {
    let file = FlatBuffer::new(&model.bytes);
    let options = Options::of(handle, &file)?;
    Ok([options.text(0)?, options.text(1)?])
}

/// A handle has no shape, so it is found where the variable is assigned or read: at the latest, in the set-up graph.
pub fn variables(model: &Model) -> Result<Variables> {
    let mut variables = Variables::default();
    for subgraph in &model.subgraphs {
        let mut handles = FxHashMap::default();
        for operator in &subgraph.operators {
            match (operator.op.as_str(), &operator.inputs[..], &operator.outputs[..]) {
                ("VAR_HANDLE", _, &[handle]) => _ = handles.insert(handle, operator),
                ("ASSIGN_VARIABLE", &[Some(handle), Some(value)], _) | ("READ_VARIABLE", &[Some(handle)], &[value]) => {
                    if let Some(handle) = handles.remove(&handle) {
                        let contents = || subgraph.tensors[value].tensor.clone();
                        variables.entry(variable_key(model, handle)?).or_insert_with(contents);
                    }
                }
                _ => {}
            }
        }
    }
    Ok(variables)
}

/// How often each signed byte occurs in a sample of 8-bit weights, which tells how well they compress.
fn histogram(bytes: &[u8], dtype: DType) -> Vec<i64> {
    // A few runs, so that the pages of a large tensor stay unread.
    const RUNS: usize = 64;
    const RUN_BYTES: usize = 256;
    let mut counts = vec![0; 256];
    for run in bytes
        .chunks(RUN_BYTES)
        .step_by(bytes.len().div_ceil(RUNS * RUN_BYTES).max(1))
    {
        run.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
    }
    if dtype == DType::Uint8 {
        let zero_point = (0..counts.len()).max_by_key(|&byte| counts[byte]).unwrap_or(0);
        counts.rotate_left(zero_point);
    }
    counts
}

impl Scope<'_> {
    /// Adds the source of a tensor that `reader` reads and that nothing has produced.
    pub fn add_stored(&mut self, builder: &mut Builder, index: usize, reader: Option<&Operator>) -> Result<ValueId> {
        let declared = &self.subgraph.tensors[index];
        let (name, mut tensor) = (self.name_of(index), declared.tensor.clone());
        if declared.is_variable {
            return builder.source(Node::named(name, "VARIABLE"), Role::State, tensor);
        }
        let is_parameter = (tensor.dtype.is_float() || declared.is_quantized) && tensor.rank() > 0;
        let role = if is_parameter { Role::Weight } else { Role::Constant };
        let Some(data) = &declared.data else {
            return self.add_dataless(builder, index, role, reader);
        };
        if let (Data::Inside(span), false) = (data, declared.is_quantized || declared.is_sparse) {
            tensor = tensor.holding_bytes(&self.context.model.bytes[span.clone()]);
        }
        if declared.is_sparse {
            builder.guesses.add(
                "sparsity",
                "sparse weights are held and multiplied as if they were dense",
            );
        }
        let mut node = Node::named(name, "CONSTANT");
        if let Some(&first) = self.stored.constants.get(data) {
            return Ok(builder.add(node, &[first], Lowered::new(Op::View, tensor))?[0]);
        }
        if let (Data::Inside(span), true) = (data, declared.is_quantized && tensor.dtype.width() == 1.0) {
            let counts = histogram(&self.context.model.bytes[span.clone()], tensor.dtype);
            node.details.attributes = Some(Arc::new(Attributes(vec![(
                "histogram".into(),
                Attribute::Ints(counts),
            )])));
        }
        let value = builder.source(node, role, tensor)?;
        self.stored.constants.insert(data.clone(), value);
        Ok(value)
    }

    /// Tools strip the weights from a model, and compilers give their custom op its scratch space as an input.
    fn add_dataless(
        &self,
        builder: &mut Builder,
        index: usize,
        role: Role,
        reader: Option<&Operator>,
    ) -> Result<ValueId> {
        let (name, tensor) = (self.name_of(index), self.subgraph.tensors[index].tensor.clone());
        ensure!(reader.is_some(), "nothing produces the output `{name}`");
        let is_scratch = reader.is_some_and(|reader| reader.is_custom);
        if tensor.elements() > 0 {
            let taken = if is_scratch {
                "the working memory of a custom op"
            } else {
                "constants"
            };
            builder.guesses.add(
                "tensors without data",
                format!("some, such as `{name}`, have no producer either, and are taken as {taken}"),
            );
        }
        builder.source(
            Node::named(name, "CONSTANT"),
            if is_scratch { Role::State } else { role },
            tensor,
        )
    }

    /// A handle is lowered as the variable that it stands for.
    pub fn add_variable(&mut self, builder: &mut Builder, name: CompactString, handle: &Operator) -> Result<ValueId> {
        let key = variable_key(self.context.model, handle)?;
        if let Some(&value) = self.stored.variables.get(&key) {
            return Ok(value);
        }
        let contents = self.context.variables.get(&key).cloned().unwrap_or_else(|| {
            builder.guesses.add(
                name.as_str(),
                "the file does not say what this variable holds, and it is taken as one number",
            );
            Tensor {
                guessed: true,
                ..Tensor::new(DType::Fp32, [])
            }
        });
        let value = builder.source(Node::named(name, "VAR_HANDLE"), Role::State, contents)?;
        self.stored.variables.insert(key, value);
        Ok(value)
    }
}
