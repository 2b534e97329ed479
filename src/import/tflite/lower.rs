//! Walks the operators of one subgraph, and adds each to the builder.

use std::cell::Cell;
use std::sync::Arc;

use compact_str::{CompactString, format_compact};
use rustc_hash::{FxHashMap, FxHashSet};

use super::flatbuffer::FlatBuffer;
use super::model::{FileTensor, Model, Operator, Options, Subgraph};
use super::ops::{self, Call};
use super::stored::{Stored, Variables};
use crate::error::{Error, Located, Result, bail, ensure};
use crate::graph::{Builder, Lowered, Movement, Node, Op, Tensor, ValueId, Values};

/// What every scope of one binding shares, and the subgraphs that are being lowered.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub model: &'a Model,
    pub variables: &'a Variables,
    /// The inputs have other sizes than in the file, so its other shapes are out of date too.
    pub is_resized: bool,
    pub callers: Option<&'a (&'a Subgraph, Context<'a>)>,
}

pub struct Scope<'a> {
    pub context: Context<'a>,
    pub stored: &'a mut Stored,
    pub subgraph: &'a Subgraph,
    prefix: &'a str,
    values: FxHashMap<usize, ValueId>,
    node_names: FxHashSet<&'a str>,
}

impl<'a> Scope<'a> {
    /// Lowers a subgraph from its arguments, and returns its results.
    pub fn run(
        builder: &mut Builder,
        context: Context<'_>,
        stored: &mut Stored,
        subgraph: &Subgraph,
        prefix: &str,
        arguments: &[ValueId],
    ) -> Result<Values> {
        let mut callers = std::iter::successors(context.callers, |(_, outer)| outer.callers);
        ensure!(
            !callers.any(|(caller, _)| std::ptr::eq(*caller, subgraph)),
            "a subgraph calls itself"
        );
        let count = subgraph.inputs.len();
        ensure!(
            arguments.len() == count,
            "a subgraph of {count} inputs is given {}",
            arguments.len()
        );
        let link = (subgraph, context);
        let context = Context {
            callers: Some(&link),
            ..context
        };
        let mut scope = Scope {
            context,
            stored,
            subgraph,
            prefix,
            values: Default::default(),
            node_names: Default::default(),
        };
        for (&index, &value) in subgraph.inputs.iter().zip(arguments) {
            scope.define(builder, index, value)?;
        }
        builder.nested(|builder| {
            for (position, operator) in subgraph.operators.iter().enumerate() {
                scope
                    .lower(builder, position)
                    .at(|| format!("operator {position} ({})", operator.op))?;
            }
            subgraph
                .outputs
                .iter()
                .map(|&index| scope.read(builder, index, None))
                .collect()
        })
    }

    pub fn name_of(&self, tensor: usize) -> CompactString {
        format_compact!("{}{}", self.prefix, self.subgraph.tensors[tensor].name)
    }

    /// An operator has no name. Its result has those of all the ops that were fused into it, joined by `;`.
    fn node_name(&mut self, position: usize) -> CompactString {
        let (subgraph, prefix) = (self.subgraph, self.prefix);
        let operator = &subgraph.operators[position];
        match operator
            .outputs
            .first()
            .and_then(|&output| subgraph.tensors[output].name.split(';').next())
        {
            Some(name) if self.node_names.insert(name) => format_compact!("{prefix}{name}"),
            name => format_compact!("{prefix}{}@{position}", name.unwrap_or(&operator.op)),
        }
    }

    fn define(&mut self, builder: &mut Builder, index: usize, value: ValueId) -> Result<()> {
        if builder.graph[value].name.is_empty() {
            builder.graph[value].name = self.name_of(index).as_str().into();
            builder.graph[value].file_index = Some(index as u32);
        }
        let earlier = self.values.insert(index, value);
        ensure!(
            earlier.is_none(),
            "the tensor `{}` is produced twice, or after it is read",
            self.name_of(index)
        );
        Ok(())
    }

    fn read(&mut self, builder: &mut Builder, index: usize, reader: Option<&Operator>) -> Result<ValueId> {
        if let Some(&value) = self.values.get(&index) {
            return Ok(value);
        }
        let value = self.add_stored(builder, index, reader)?;
        self.define(builder, index, value).map(|()| value)
    }

    fn lower(&mut self, builder: &mut Builder, position: usize) -> Result<()> {
        let operator = &self.subgraph.operators[position];
        let read = |input: &Option<usize>| input.map(|index| self.read(builder, index, Some(operator))).transpose();
        let operands = operator.inputs.iter().map(read).collect::<Result<Vec<_>>>()?;
        let inputs: Values = operands.iter().flatten().copied().collect();
        let mut node = Node::named(self.node_name(position), operator.op.as_str());
        let file = FlatBuffer::new(&self.context.model.bytes);
        let options = Options::of(operator, &file)?;
        let values = match (
            if operator.is_custom { "" } else { operator.op.as_str() },
            ops::rule(operator),
        ) {
            (_, Some(rule)) => {
                let declared = operator
                    .outputs
                    .iter()
                    .map(|&index| &self.subgraph.tensors[index].tensor)
                    .collect();
                let (name, lacks_value) = (&node.name, Cell::new(false));
                let mut call = Call {
                    builder,
                    name,
                    options,
                    operands,
                    inputs,
                    declared,
                    lacks_value,
                    window: Cell::new(None),
                };
                let (
                    inferred,
                    Call {
                        inputs,
                        lacks_value,
                        window,
                        ..
                    },
                ) = (rule.apply(&mut call), call);
                node.details.attributes = window.take().map(Arc::new);
                match inferred {
                    Ok(lowered) => self.add_inferred(builder, operator, node, &inputs, lowered)?,
                    Err(obstacle) if lacks_value.get() || builder.reads_guess(&inputs) => {
                        self.add_declared(builder, operator, node, &inputs, Some(obstacle))?
                    }
                    Err(error) => return Err(error),
                }
            }
            ("VAR_HANDLE", _) => Values::from_slice(&[self.add_variable(builder, node.name, operator)?]),
            ("IF", _) => self.branch(builder, node, options, &inputs)?,
            ("WHILE" | "STABLEHLO_WHILE", _) => self.while_loop(builder, node, options, &inputs)?,
            ("CALL", _) => self.call(builder, node, options.int(0)?, &inputs)?,
            ("STABLEHLO_COMPOSITE", _) => self.call(builder, node, options.int(1)?, &inputs)?,
            _ => self.add_declared(builder, operator, node, &inputs, None)?,
        };
        ensure!(
            values.len() == operator.outputs.len(),
            "it lists {} outputs, but gives {}",
            operator.outputs.len(),
            values.len()
        );
        operator
            .outputs
            .iter()
            .zip(values)
            .try_for_each(|(&index, value)| self.define(builder, index, value))
    }

    fn outputs_of(&self, operator: &'a Operator) -> impl Iterator<Item = &'a FileTensor> + use<'a> {
        let tensors = &self.subgraph.tensors;
        operator.outputs.iter().map(|&index| &tensors[index])
    }

    /// Types are always the file's, since quantized ops change them at will.
    fn add_inferred(
        &self,
        builder: &mut Builder,
        operator: &'a Operator,
        node: Node,
        inputs: &[ValueId],
        mut lowered: Lowered,
    ) -> Result<Values> {
        lowered.outputs.truncate(operator.outputs.len());
        let is_dynamic = inputs.iter().any(|&input| builder.tensor(input).dynamic);
        for (
            inferred,
            FileTensor {
                tensor: declared,
                open_axes,
                ..
            },
        ) in lowered.outputs.iter_mut().zip(self.outputs_of(operator))
        {
            inferred.dtype = declared.dtype;
            // An empty shape is a scalar, or else one that the converter did not know.
            let is_binding = open_axes.is_empty()
                && declared.rank() > 0
                && !(self.context.is_resized || is_dynamic || inferred.dynamic);
            if is_binding && inferred.shape != declared.shape {
                if inferred.elements() != declared.elements() {
                    builder.guesses.add(node.op_name.as_str(), format!(
                        "`{}` should give shape {inferred}, but the file has {declared}; its work follows the first, \
                         its memory the second",
                        node.name
                    ));
                }
                *inferred = declared.clone();
            }
        }
        builder.add(node, inputs, lowered)
    }

    /// Adds an operator that has no rule, or whose rule met an `obstacle`, with the shapes of the file.
    fn add_declared(
        &self,
        builder: &mut Builder,
        operator: &'a Operator,
        node: Node,
        inputs: &[ValueId],
        obstacle: Option<Error>,
    ) -> Result<Values> {
        let in_file = |index: &usize| &self.subgraph.tensors[*index].tensor.shape;
        let now = |index: &usize| &builder.tensor(self.values[index]).shape;
        let changed = operator
            .inputs
            .iter()
            .flatten()
            .find(|index| self.context.is_resized && in_file(index) != now(index));
        let mut outputs = Vec::new();
        for FileTensor { tensor, open_axes, .. } in self.outputs_of(operator) {
            outputs.push(match changed {
                None => Tensor {
                    guessed: !open_axes.is_empty() || tensor.rank() == 0,
                    ..tensor.clone()
                },
                Some(input) if *in_file(input) == tensor.shape => Tensor {
                    guessed: true,
                    ..tensor.with_shape(now(input))
                },
                Some(_) => bail!(
                    "the shape of its result is known only for the input sizes in the file",
                    help("drop --batch, --seq and --shape, or convert the model at the sizes that you want")
                ),
            });
        }
        match obstacle {
            // Only ops that move data need values for their shapes, so nothing is lost if the file has those.
            Some(_) if !builder.reads_guess(inputs) && outputs.iter().all(|output| !output.guessed) => {
                let op = if operator.op == "RESHAPE" {
                    Op::View
                } else {
                    Op::Copy(Movement::Plain)
                };
                builder.add(node, inputs, Lowered::many(op, outputs))
            }
            Some(obstacle) => builder.add_unresolved(node, inputs, outputs.into_iter().map(Some).collect(), &obstacle),
            None => builder.add_opaque(node, inputs, outputs.into_iter().map(Some).collect()),
        }
    }
}
