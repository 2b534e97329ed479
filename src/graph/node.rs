//! One step of a graph.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use arcstr::ArcStr;
use compact_str::CompactString;
use smallvec::SmallVec;
use thin_vec::ThinVec;

use super::{Attributes, DType, Op, Origin, Part, Repeat, Role, ValueId};
use crate::names::choice;

pub type Values = SmallVec<[ValueId; 4]>;

choice! {
    /// The part of a step that a node belongs to.
    #[derive(Default)]
    pub enum Phase as "phase" {
        /// The model's own pass.
        #[default]
        Forward = "forward",
        /// A part of that pass, run again for the gradients.
        Recompute = "recompute",
        /// The gradients.
        Backward = "backward",
        /// The update of the weights.
        Optimizer = "optimizer",
    }
}

/// What a fused node stands for besides its own op.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Absorbed {
    /// The nodes of the file that it replaces.
    pub names: Vec<CompactString>,
    /// Their arithmetic, where the node's own op does not cover it.
    pub flops: f64,
}

/// What few nodes have, or many have alike.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Details {
    /// Set on the weights of a model that is built from a config.
    pub origin: Option<Arc<Origin>>,
    /// The device that the file asks for.
    pub placement: Option<ArcStr>,
    pub attributes: Option<Arc<Attributes>>,
    pub absorbed: Option<Box<Absorbed>>,
}

/// Takes no memory of its own until it is changed.
#[derive(Debug, Clone, Default)]
pub struct SharedDetails(Option<Arc<Details>>);

impl SharedDetails {
    /// The placement alone, for a node that stands beside this one.
    pub fn placed_alike(&self) -> Self {
        let mut own = Self::default();
        if let Some(placement) = &self.placement {
            own.placement = Some(placement.clone());
        }
        own
    }
}

impl Deref for SharedDetails {
    type Target = Details;
    fn deref(&self) -> &Details {
        static NONE: Details = Details {
            origin: None,
            placement: None,
            attributes: None,
            absorbed: None,
        };
        self.0.as_deref().unwrap_or(&NONE)
    }
}

impl DerefMut for SharedDetails {
    fn deref_mut(&mut self) -> &mut Details {
        Arc::make_mut(self.0.get_or_insert_default())
    }
}

impl PartialEq for SharedDetails {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

/// A graph may have millions, and its time and memory go with their size.
#[derive(Debug, Clone, PartialEq)]
pub struct Node {
    pub name: CompactString,
    /// The op as the file names it.
    pub op_name: ArcStr,
    /// The layer that it belongs to, where that is not simply the front of its name.
    pub module: Option<ArcStr>,
    pub op: Op,
    pub part: Part,
    pub inputs: Values,
    pub outputs: Values,
    /// Control edges: the `token`s of nodes that must finish first. Edges are values, so that node ids can change.
    pub after: ThinVec<ValueId>,
    pub token: Option<ValueId>,
    /// The device that it runs on, as an index into the devices of the run.
    pub device: u16,
    pub phase: Phase,
    /// The file says that output 0 overwrites input 0.
    pub in_place: bool,
    /// Its result follows from shapes alone, so that no runtime launches a kernel for it.
    pub folded: bool,
    /// No gradient flows back through it.
    pub no_gradient: bool,
    /// The type of its arithmetic, where its operands do not tell.
    pub compute_type: Option<DType>,
    /// Nodes with one number above 0 are recomputed together.
    pub region: u32,
    pub details: SharedDetails,
}

impl Node {
    /// A node with no edges yet. [`Builder::add`](super::Builder::add) gives it its op and its values.
    pub fn named(name: impl Into<CompactString>, op_name: impl Into<ArcStr>) -> Self {
        Self {
            name: name.into(),
            op_name: op_name.into(),
            module: None,
            op: Op::Control,
            part: Part::Other,
            inputs: Values::new(),
            outputs: Values::new(),
            after: ThinVec::new(),
            token: None,
            device: 0,
            phase: Phase::Forward,
            in_place: false,
            folded: false,
            no_gradient: false,
            compute_type: None,
            region: 0,
            details: SharedDetails::default(),
        }
    }

    /// A node that a pass derives from this one: in the same module, phase and place, with a longer name.
    pub fn derive(
        &self,
        suffix: &str,
        op_name: impl Into<ArcStr>,
        op: Op,
        inputs: &[ValueId],
        outputs: &[ValueId],
    ) -> Self {
        let mut name = CompactString::with_capacity(self.name.len() + suffix.len());
        name.push_str(&self.name);
        name.push_str(suffix);
        Self {
            module: self.module.clone().or_else(|| Some(self.module().into())),
            op,
            part: self.part,
            inputs: Values::from_slice(inputs),
            outputs: Values::from_slice(outputs),
            details: self.details.placed_alike(),
            device: self.device,
            phase: self.phase,
            compute_type: self.compute_type,
            region: self.region,
            ..Self::named(name, op_name)
        }
    }

    pub fn module(&self) -> &str {
        self.module
            .as_deref()
            .unwrap_or_else(|| self.name.rsplit_once('/').map_or("", |(front, _)| front))
    }

    pub fn attributes(&self) -> &Attributes {
        self.details.attributes.as_deref().unwrap_or(Attributes::NONE)
    }

    pub fn role(&self) -> Option<Role> {
        if let Op::Source(role) = self.op {
            Some(role)
        } else {
            None
        }
    }

    /// Its outputs are there before the pass and after it.
    pub fn is_stored(&self) -> bool {
        matches!(self.role(), Some(Role::Weight | Role::Constant | Role::State))
    }

    pub fn repeat(&self) -> Option<&Repeat> {
        if let Op::Repeat(repeat) = &self.op {
            Some(repeat)
        } else {
            None
        }
    }

    /// It does no work on a device.
    pub fn is_free(&self) -> bool {
        match &self.op {
            Op::Source(_) | Op::View | Op::Forward | Op::Control => true,
            Op::Collective(collective) => collective.forward.is_none(),
            _ => self.folded,
        }
    }

    /// The input whose storage output `port` shares, if any.
    pub fn shared_input(&self, port: usize) -> Option<ValueId> {
        match &self.op {
            Op::View => self.inputs.first(),
            Op::Forward => self.inputs.get(port),
            Op::Collective(collective) if collective.forward.is_none() => self.inputs.first(),
            _ => self.inputs.first().filter(|_| self.in_place && port == 0),
        }
        .copied()
    }

    /// Every value that it waits for, through data or control.
    pub fn awaited(&self) -> impl DoubleEndedIterator<Item = ValueId> + '_ {
        self.inputs.iter().chain(&self.after).copied()
    }

    /// Its outputs, then its token.
    pub fn produced(&self) -> impl DoubleEndedIterator<Item = ValueId> + '_ {
        self.outputs.iter().copied().chain(self.token)
    }

    /// Whether a user who types `name` means this node, or one that was fused into it.
    pub fn answers_to(&self, name: &str) -> bool {
        self.name == name
            || self
                .details
                .absorbed
                .as_ref()
                .is_some_and(|absorbed| absorbed.names.iter().any(|own| own == name))
    }
}
