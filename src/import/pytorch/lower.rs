//! Walks the nodes of one graph, and adds each to the builder.

use compact_str::{CompactString, format_compact};
use rustc_hash::FxHashMap;

use super::ops::{Call, Target};
use super::schema::{Argument, Exported, FxGraph, FxNode, TensorMeta};
use super::storage::Storage;
use super::strides;
use super::symbols::Symbols;
use crate::error::{Located, Result, ensure, error};
use crate::graph::{Builder, Lowered, Node, Op, Shape, Tensor, ValueId, Values, rules};
use crate::import::Binding;

/// What the scopes that build one graph share.
pub struct State<'a> {
    pub exported: &'a Exported,
    pub binding: &'a Binding,
    pub symbols: Symbols,
    /// The node that each unbound symbol comes from.
    pub origins: FxHashMap<&'a str, CompactString>,
    storage: Storage,
}

impl<'a> State<'a> {
    pub fn new(exported: &'a Exported, binding: &'a Binding, symbols: Symbols) -> Self {
        Self {
            exported,
            binding,
            symbols,
            origins: FxHashMap::default(),
            storage: Storage::default(),
        }
    }

    /// The state for another builder: that of a loop's body, or of a trial.
    pub fn fork(&self) -> Self {
        Self {
            origins: self.origins.clone(),
            ..Self::new(self.exported, self.binding, self.symbols.clone())
        }
    }
}

/// What a nested graph inherits from the nodes around it.
#[derive(Debug, Clone, Default)]
pub struct Mode {
    /// Goes before the names of its nodes, which are unique only within it.
    pub prefix: CompactString,
    pub no_gradient: bool,
    pub autocast: bool,
}

/// A tensor that has been lowered.
#[derive(Debug, Clone)]
pub struct Slot<'a> {
    pub value: ValueId,
    pub meta: &'a TensorMeta,
    /// The strides that it has on a real device, where those differ from what tracing recorded.
    pub real_strides: Option<Shape>,
}

pub struct Scope<'a, 's> {
    pub graph: &'a FxGraph,
    pub state: &'s mut State<'a>,
    pub mode: Mode,
    slots: FxHashMap<&'a str, Slot<'a>>,
}

impl<'a, 's> Scope<'a, 's> {
    pub fn top(graph: &'a FxGraph, state: &'s mut State<'a>) -> Self {
        Self {
            graph,
            state,
            mode: Mode::default(),
            slots: FxHashMap::default(),
        }
    }

    pub fn name_of(&self, source: &FxNode) -> CompactString {
        format_compact!("{}{}", self.mode.prefix, source.name())
    }

    /// A node with no op and no edges yet.
    pub fn origin(&self, source: &FxNode) -> Node {
        Node {
            module: Some(source.metadata.module.clone()),
            no_gradient: self.mode.no_gradient,
            ..Node::named(self.name_of(source), source.op())
        }
    }

    /// Gives a value the file's name for it, unless it already has one.
    pub fn define(
        &mut self,
        builder: &mut Builder,
        name: &'a str,
        value: ValueId,
        real_strides: Option<Shape>,
    ) -> Result<()> {
        let meta = self.graph.tensor(name)?;
        self.state.symbols.learn(&meta.sizes, builder.tensor(value));
        if builder.graph[value].name.is_empty() {
            builder.graph[value].name = format!("{}{name}", self.mode.prefix).into();
        }
        let earlier = self.slots.insert(
            name,
            Slot {
                value,
                meta,
                real_strides,
            },
        );
        ensure!(earlier.is_none(), "the tensor `{name}` is produced twice");
        Ok(())
    }

    /// A tensor as it is now. If part of it has been written since, a view of that write stands for it.
    pub fn read(&mut self, builder: &mut Builder, name: &str) -> Result<Slot<'a>> {
        let slot = self
            .slots
            .get_mut(name)
            .ok_or_else(|| error!("nothing produces `{name}` before it is read"))?;
        if let Some(write) = self.state.storage.write_since(slot.value) {
            let old = &builder.graph[slot.value];
            let (tensor, touched) = (
                Tensor {
                    literal: None,
                    ..old.tensor.clone()
                },
                old.touched,
            );
            let name = format_compact!("{}{name}@{}", self.mode.prefix, builder.graph[write].name);
            let node = Node {
                module: Some(Default::default()),
                ..Node::named(name, "aten.alias.default")
            };
            slot.value = add(
                builder,
                &mut self.state.storage,
                node,
                &[write],
                Lowered::new(Op::View, tensor),
            )?[0];
            builder.graph[slot.value].touched = touched;
        }
        Ok(slot.clone())
    }

    pub fn read_all(&mut self, builder: &mut Builder, names: impl Iterator<Item = &'a str>) -> Result<Values> {
        names.map(|name| Ok(self.read(builder, name)?.value)).collect()
    }

    /// A number among a node's arguments, when the input sizes alone decide it.
    pub fn number(&self, argument: &Argument) -> Option<f64> {
        match argument {
            Argument::Number(number) => Some(*number),
            Argument::Scalar(name) => self.state.symbols.certain(&self.graph.scalar(name)?.expr),
            _ => None,
        }
    }

    pub fn lower_nodes(&mut self, builder: &mut Builder) -> Result<()> {
        for source in &self.graph.nodes {
            self.lower(builder, source)
                .at(|| format!("node `{}` ({})", source.name(), source.op()))?;
        }
        Ok(())
    }

    fn lower(&mut self, builder: &mut Builder, source: &'a FxNode) -> Result<()> {
        let target = Target::of(source.op());
        if target.is_bookkeeping() && source.results().next().is_none() {
            return self.check_assertion(source);
        }
        if self.lower_higher_order(builder, source, target.name)? {
            return Ok(());
        }
        let operands = source
            .operands()
            .map(|name| self.read(builder, name))
            .collect::<Result<Vec<_>>>()?;
        let inputs: Values = operands.iter().map(|slot| slot.value).collect();
        self.note_numbers(builder, source, &inputs);
        self.bind_data_sizes(builder, source, target.name, &inputs)?;
        let declared = |name| self.state.symbols.tensor(self.graph.tensor(name)?);
        let outputs = source.results().map(declared).collect::<Result<_>>()?;

        let node = Node {
            inputs,
            in_place: target.in_place,
            ..self.origin(source)
        };
        let (real_strides, copies) = (None, Vec::new());
        let mut call = Call {
            builder,
            scope: self,
            source,
            target,
            operands,
            node,
            outputs,
            real_strides,
            copies,
        };
        let op = call.apply_rule()?;
        let Call {
            mut node,
            outputs,
            mut real_strides,
            copies,
            ..
        } = call;
        if self.mode.autocast && matches!(op, Op::Contract(_) | Op::Conv(_) | Op::Attention(_) | Op::Recurrent(_)) {
            self.cast_operands(builder, &mut node, &outputs[0])?;
        }
        // Until the op returns, the caller holds what it only copies or takes a shape from. Idioms and fusion ignore
        // a folded reader.
        let originals: Values = copies
            .iter()
            .map(|&(port, ..)| node.inputs[port])
            .chain(node.after.clone())
            .collect();
        let release = (!originals.is_empty()).then(|| Node {
            folded: true,
            ..node.derive("/release", "Release", Op::Control, &originals, &[])
        });
        for (port, shape, movement) in copies {
            let tensor = Tensor {
                dynamic: outputs[0].dynamic,
                ..builder.tensor(node.inputs[port]).with_shape(shape)
            };
            let copy = Lowered::new(Op::Copy(movement), tensor);
            self.prepare_input(builder, &mut node, port, ("copy", "aten.clone.default"), copy)?;
        }
        let (inputs, is_view) = (node.inputs.clone(), op == Op::View);
        let values = add(
            builder,
            &mut self.state.storage,
            node,
            &inputs,
            Lowered::many(op, outputs),
        )?;
        release
            .into_iter()
            .for_each(|release| _ = builder.graph.nodes.push(release));
        for (name, value) in source.results().zip(values) {
            if is_view && let Some(strides) = self.state.symbols.strides(self.graph.tensor(name)?) {
                let view = &builder.graph[value];
                let distinct = strides::distinct_elements(&view.shape, &strides);
                builder.graph[value].touched = (distinct < view.elements()).then_some(distinct);
            }
            self.define(builder, name, value, real_strides.take())?;
        }
        Ok(())
    }

    /// Conditions that tracing could not settle are left in the graph, such as two input sizes being equal.
    fn check_assertion(&self, source: &FxNode) -> Result<()> {
        if let Some(Argument::Text(message)) = source.argument("assert_msg") {
            let holds = source.argument("self").and_then(|condition| self.number(condition));
            ensure!(
                holds != Some(0.0),
                "the model rejects these input sizes: {message:.200}",
                help("give sizes that meet the condition")
            );
        }
        Ok(())
    }

    /// Autocast converts the operands of a product when it runs, so the graph has no nodes for that.
    fn cast_operands(&mut self, builder: &mut Builder, node: &mut Node, result: &Tensor) -> Result<()> {
        for port in 0..node.inputs.len() {
            let operand = builder.tensor(node.inputs[port]);
            if operand.dtype.is_float() && result.dtype.is_float() && operand.dtype != result.dtype {
                let mut lowered = rules::cast(operand, result.dtype)?;
                lowered.outputs[0].dynamic = operand.dynamic;
                self.prepare_input(builder, node, port, ("cast", "aten._to_copy.default"), lowered)?;
            }
        }
        Ok(())
    }

    /// Passes an input through a kernel that the op launches by itself.
    fn prepare_input(
        &mut self,
        builder: &mut Builder,
        node: &mut Node,
        port: usize,
        (purpose, op_name): (&str, &str),
        lowered: Lowered,
    ) -> Result<()> {
        let step = node.derive(&format!("/{purpose}_{port}"), op_name, Op::Control, &[], &[]);
        let step = Node {
            no_gradient: node.no_gradient,
            ..step
        };
        node.inputs[port] = add(builder, &mut self.state.storage, step, &[node.inputs[port]], lowered)?[0];
        Ok(())
    }
}

fn add(
    builder: &mut Builder,
    storage: &mut Storage,
    node: Node,
    inputs: &[ValueId],
    lowered: Lowered,
) -> Result<Values> {
    let dynamic: Vec<bool> = lowered.outputs.iter().map(|output| output.dynamic).collect();
    let values = builder.add(node, inputs, lowered)?;
    // The file says exactly which shapes depend on data, where the builder can only suspect it.
    values
        .iter()
        .zip(dynamic)
        .for_each(|(&value, dynamic)| builder.graph[value].dynamic = dynamic);
    if let Some(id) = builder.last() {
        // PyTorch launches a kernel even where the result is known beforehand.
        builder.graph[id].folded = false;
        storage.record(&builder.graph[id]);
    }
    Ok(values)
}
