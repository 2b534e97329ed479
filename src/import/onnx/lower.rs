//! Walks the nodes of one graph or function, and adds each to the builder.

use std::rc::Rc;
use std::sync::Arc;

use compact_str::{CompactString, format_compact};

use super::formula;
use super::ops::{Call, Rule};
use super::program::{Body, Kind, NameId, OnnxNode, Program};
use crate::error::{Error, Located, Result, bail, ensure};
use crate::graph::{Arena, Attributes, Builder, MemoryKind, Node, Op, Tensor, ValueId, Values};
use crate::import::{Dim, Inputs};

/// What every scope of one binding shares.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub program: &'a Program,
    pub inputs: &'a Inputs,
    pub weights_in_constants: bool,
}

/// What a name stands for.
#[derive(Debug, Clone, Default)]
pub enum Slot {
    /// An input that is left out, or an empty optional.
    #[default]
    Absent,
    /// Also a sequence whose members are not followed one by one, stacked along a first axis.
    Tensor(ValueId),
    Sequence(Rc<[ValueId]>),
}

impl Slot {
    pub fn values(&self) -> &[ValueId] {
        match self {
            Self::Absent => &[],
            Self::Tensor(value) => std::slice::from_ref(value),
            Self::Sequence(members) => members,
        }
    }

    pub fn tensor(&self) -> Option<ValueId> {
        if let Self::Tensor(value) = self {
            Some(*value)
        } else {
            None
        }
    }
}

/// Where a body is lowered.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub context: Context<'a>,
    /// The call of the enclosing function, which lends its name, module and attributes.
    pub caller: Option<&'a Node>,
    /// The conditions of the enclosing branches.
    pub after: &'a [ValueId],
}

/// One node, with what it reads.
pub struct Site<'a> {
    pub scope: Scope<'a>,
    pub body: &'a Body,
    pub source: &'a OnnxNode,
    pub slots: &'a Arena<NameId, Slot>,
    pub node: Node,
}

impl<'a> Scope<'a> {
    pub fn top(context: Context<'a>) -> Self {
        Self {
            context,
            caller: None,
            after: &[],
        }
    }

    /// Lowers a body from its inputs followed by its captures. Returns its outputs.
    pub fn run(self, builder: &mut Builder, body: &Body, arguments: Vec<Slot>) -> Result<Vec<Slot>> {
        let given = arguments.len().saturating_sub(body.captures.len());
        ensure!(
            given == body.inputs.len(),
            "a graph of {} inputs is given {given}",
            body.inputs.len()
        );
        let mut slots = Arena::filled(body.names.len(), Slot::Absent);
        for (&name, argument) in body.inputs.iter().chain(&body.captures).zip(arguments) {
            slots[name] = argument;
        }
        for (name, value) in self.store(builder, body)? {
            slots[name] = Slot::Tensor(value);
        }
        for source in &body.nodes {
            let first_new = builder.graph.values.len();
            let site = Site {
                scope: self,
                body,
                source,
                slots: &slots,
                node: self.origin(source),
            };
            let results = site.lower(builder).at(|| source.place())?;
            for (name, result) in source.outputs.iter().zip(results) {
                let Some(name) = *name else { continue };
                if let Some(value) = result
                    .tensor()
                    .filter(|&value| crate::graph::Id::index(value) >= first_new)
                {
                    builder.graph[value].name = self.qualified(&body.names[name]).as_str().into();
                }
                slots[name] = result;
            }
        }
        Ok(body.outputs.iter().map(|&name| slots[name].clone()).collect())
    }

    /// Adds a body's initializers.
    pub fn store(self, builder: &mut Builder, body: &Body) -> Result<Vec<(NameId, ValueId)>> {
        let store = |(id, tensor): &(NameId, Tensor)| {
            let (name, role) = (self.qualified(&body.names[*id]), body.uses[*id].role(tensor));
            let value = builder.source(Node::named(name.clone(), "Initializer"), role, tensor.clone());
            let value = value.at(|| format!("initializer `{name}`"))?;
            builder.graph[value].name = name.as_str().into();
            Ok((*id, value))
        };
        body.initializers.iter().map(store).collect()
    }

    fn qualified(self, name: &CompactString) -> CompactString {
        self.caller
            .map_or_else(|| name.clone(), |caller| format_compact!("{}/{name}", caller.name))
    }

    fn origin(self, source: &OnnxNode) -> Node {
        let mut attributes = source.attributes.clone();
        for (key, outer) in &source.references {
            if let Some(value) = self.caller.and_then(|caller| caller.attributes().get(outer)) {
                Arc::make_mut(&mut attributes).0.push((key.clone(), value.clone()));
            }
        }
        let mut node = Node {
            module: self
                .caller
                .and_then(|caller| caller.module.clone())
                .or_else(|| source.module.clone()),
            after: self.after.into(),
            ..Node::named(self.qualified(&source.name), source.op.clone())
        };
        if !attributes.0.is_empty() {
            node.details.attributes = Some(attributes);
        }
        node
    }
}

impl Site<'_> {
    pub fn attributes(&self) -> &Attributes {
        self.node.attributes()
    }

    pub fn slot(&self, index: usize) -> &Slot {
        self.source
            .inputs
            .get(index)
            .copied()
            .flatten()
            .map_or(&Slot::Absent, |name| &self.slots[name])
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Slot> {
        (0..self.source.inputs.len()).map(|index| self.slot(index))
    }

    pub fn input(&self, index: usize) -> Result<ValueId> {
        match self.slot(index) {
            Slot::Tensor(value) => Ok(*value),
            _ => bail!(
                "input {index} is missing, or is no tensor",
                help("export the model again")
            ),
        }
    }

    /// Every value that it reads.
    pub fn reads(&self) -> Values {
        self.inputs().flat_map(Slot::values).copied().collect()
    }

    /// Gives one slot for each of the node's outputs.
    fn lower(&self, builder: &mut Builder) -> Result<Vec<Slot>> {
        let results = match self.source.kind {
            Kind::Known(Rule::Whole(lower)) => lower(self, builder)?,
            Kind::Known(rule) => self.lower_by_rule(builder, rule)?,
            Kind::Call(function) => self.call(builder, &self.scope.context.program.functions[function])?,
            Kind::Unknown => self.opaque(builder, None)?,
        };
        let is_complete = self.source.outputs.iter().skip(results.len()).all(Option::is_none);
        ensure!(
            is_complete,
            "it lists {} outputs, but gives {}",
            self.source.outputs.len(),
            results.len()
        );
        Ok(results)
    }

    pub fn lower_by_rule(&self, builder: &mut Builder, rule: Rule) -> Result<Vec<Slot>> {
        let mut call = Call::new(builder, self);
        let mut lowered = match rule.apply(&mut call) {
            Ok(lowered) if call.is_open => lowered.dynamic(),
            Ok(lowered) => lowered,
            Err(obstacle) if call.is_excused() => return self.opaque(builder, Some(&obstacle)),
            Err(error) => return Err(error),
        };
        let (reads, mut results) = call.finish();
        let mut open_ports = (0..results.len()).filter(|&port| results[port].tensor().is_none());
        let mut ports = Vec::new();
        lowered.outputs.retain(|_| {
            let port = open_ports.next().filter(|&port| self.source.outputs[port].is_some());
            ports.extend(port);
            port.is_some()
        });
        if let Some(port) = open_ports.find(|&port| self.source.outputs[port].is_some()) {
            return self.opaque(
                builder,
                Some(&crate::error::error!("its output {port} is not one that dryfit knows")),
            );
        }
        if let (Op::Source(role), Some(&Some(name)), Some(tensor)) =
            (&mut lowered.op, self.source.outputs.first(), lowered.outputs.first())
            && self.body.uses[name].is_stored(tensor, self.scope.context.weights_in_constants)
        {
            *role = self.body.uses[name].role(tensor);
        }
        let is_update = lowered.op == Op::Map(crate::graph::Func::Update);
        for (port, value) in ports.into_iter().zip(builder.add(self.node.clone(), &reads, lowered)?) {
            if is_update {
                builder.graph[value].kind = MemoryKind::Optimizer;
            }
            results[port] = Slot::Tensor(value);
        }
        Ok(results)
    }

    /// Adds the node as an unknown op, or as a known one whose rule met an obstacle.
    pub fn opaque(&self, builder: &mut Builder, obstacle: Option<&Error>) -> Result<Vec<Slot>> {
        let mut reads = self.reads();
        for inner in &self.source.subgraphs {
            reads.extend(
                inner
                    .captured
                    .iter()
                    .flat_map(|&name| self.slots[name].values())
                    .copied(),
            );
            self.keep_stored(builder, &inner.body)?;
        }
        let first = reads.first().map(|&value| builder.tensor(value));
        let declared = self
            .source
            .outputs
            .iter()
            .flatten()
            .map(|&name| self.declared(builder, name, first))
            .collect();
        let mut values = match obstacle {
            Some(obstacle) => builder.add_unresolved(self.node.clone(), &reads, declared, obstacle)?,
            None => builder.add_opaque(self.node.clone(), &reads, declared)?,
        }
        .into_iter();
        let slot = |name: &Option<NameId>| name.and_then(|_| values.next()).map_or(Slot::Absent, Slot::Tensor);
        Ok(self.source.outputs.iter().map(slot).collect())
    }

    /// Adds the initializers of a graph that is not lowered, since a runtime loads them all the same.
    pub fn keep_stored(&self, builder: &mut Builder, body: &Body) -> Result<()> {
        body.with_nested()
            .into_iter()
            .try_for_each(|body| self.scope.store(builder, body).map(drop))
    }

    /// Whether the file declares every size of the first output.
    pub fn has_declared_shape(&self, builder: &Builder) -> bool {
        let name = self.source.outputs.first().copied().flatten();
        name.and_then(|name| self.declared(builder, name, None))
            .is_some_and(|tensor| !tensor.guessed)
    }

    /// An output as the file declares it. What that leaves open is taken from the first input.
    fn declared(&self, builder: &Builder, name: NameId, first: Option<&Tensor>) -> Option<Tensor> {
        let declared = self.body.declared.get(&name)?;
        let dtype = declared.dtype.or(first.map(|first| first.dtype))?;
        let Some(dims) = &declared.dims else {
            return Some(Tensor {
                guessed: true,
                ..first?.with_dtype(dtype)
            });
        };
        // Sizes that the file fixes are stale once one of its inputs is changed.
        let mut guessed = self.scope.context.inputs.is_overridden;
        let size = |(axis, dim): (usize, &Dim)| {
            self.size_of(builder, dim).unwrap_or_else(|| {
                guessed = true;
                first
                    .filter(|first| first.rank() == dims.len())
                    .map_or(1, |first| first.shape[axis])
            })
        };
        let shape: Vec<u64> = dims.iter().enumerate().map(size).collect();
        Some(Tensor {
            guessed,
            ..Tensor::new(dtype, shape)
        })
    }

    fn size_of(&self, builder: &Builder, dim: &Dim) -> Option<u64> {
        // A name that no input of the model has may be declared on an input of this node.
        let named = |name: &str| {
            self.scope.context.inputs.dims.get(name).copied().or_else(|| {
                self.source.inputs.iter().flatten().find_map(|input| {
                    let dims = self.body.declared.get(input)?.dims.as_ref()?;
                    let axis = dims
                        .iter()
                        .position(|dim| matches!(dim, Dim::Named(own) if own == name))?;
                    builder.tensor(self.slots[*input].tensor()?).shape.get(axis).copied()
                })
            })
        };
        match dim {
            Dim::Fixed(size) => Some(*size),
            Dim::Named(text) => named(text).or_else(|| formula::evaluate(text, named)),
            Dim::Open => None,
        }
    }
}
