//! Tensors: what is known about one, and its life as a value in a graph.

use std::collections::hash_map::Entry;
use std::hash::BuildHasher;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use arcstr::ArcStr;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::{DType, ValueId};
use crate::error::{Result, ensure, error};
use crate::names::choice;
use crate::units::show;

pub type Shape = SmallVec<[u64; 4]>;

/// The builder evaluates tensors of up to this many elements, which covers every shape computation.
pub const MOST_LITERAL_ELEMENTS: u64 = 1024;
/// Shapes need only a few floats, such as scales. More would be weights.
const MOST_LITERAL_FLOATS: u64 = 32;
pub const MOST_AXES: usize = 64;

/// The product of some sizes. It saturates; the builder refuses any tensor that large.
pub fn product(dims: &[u64]) -> u64 {
    dims.iter().fold(1, |total, &dim| total.saturating_mul(dim))
}

/// What is known about a tensor before it exists.
#[derive(Debug, Clone, PartialEq)]
pub struct Tensor {
    pub dtype: DType,
    pub shape: Shape,
    /// The elements of a small tensor, in row-major order. NaN marks one that only the run can tell.
    pub literal: Option<Arc<[f64]>>,
    /// The shape depends on data, and is an upper bound.
    pub dynamic: bool,
    /// The shape goes back to a guess about an unknown op, so a mismatch is no proof of a broken file.
    pub guessed: bool,
    /// In the file this is only a handle, of this type, to a tensor of this shape.
    pub handle: Option<DType>,
    /// For a handle: what every item of a list has in common, an optional's value, or an array as declared.
    pub item: Option<Arc<Tensor>>,
}

impl Tensor {
    pub fn new(dtype: DType, shape: impl AsRef<[u64]>) -> Self {
        Self {
            dtype,
            shape: Shape::from_slice(shape.as_ref()),
            literal: None,
            dynamic: false,
            guessed: false,
            handle: None,
            item: None,
        }
    }

    pub fn scalar(dtype: DType, number: f64) -> Self {
        Self::new(dtype, []).holding(|| [number])
    }

    /// A vector of known integers, such as a shape.
    pub fn vector(dtype: DType, numbers: impl IntoIterator<Item = i64>) -> Self {
        let numbers: Vec<f64> = numbers.into_iter().map(|number| number as f64).collect();
        Self::new(dtype, [numbers.len() as u64]).holding(|| numbers)
    }

    /// Gives a small tensor its elements. `numbers` is not called for a large one, and a wrong count is dropped.
    pub fn holding<N: IntoIterator<Item = f64>>(mut self, numbers: impl FnOnce() -> N) -> Self {
        let count = self.elements();
        self.literal = (count
            <= if self.dtype.is_float() {
                MOST_LITERAL_FLOATS
            } else {
                MOST_LITERAL_ELEMENTS
            })
        .then(|| numbers().into_iter().take(count as usize).collect::<Arc<[f64]>>())
        .filter(|numbers| numbers.len() as u64 == count);
        self
    }

    /// Gives a small tensor its elements from little-endian bytes, if its type is one that shapes are computed in.
    pub fn holding_bytes(self, bytes: &[u8]) -> Self {
        macro_rules! read {
            ($type:ty) => {
                self.holding(|| {
                    bytes
                        .as_chunks()
                        .0
                        .iter()
                        .map(|&chunk| <$type>::from_le_bytes(chunk) as f64)
                })
            };
        }
        match self.dtype {
            DType::Fp32 => read!(f32),
            DType::Fp64 => read!(f64),
            DType::Int64 => read!(i64),
            DType::Int32 => read!(i32),
            DType::Int16 => read!(i16),
            DType::Int8 => read!(i8),
            DType::Uint64 => read!(u64),
            DType::Uint32 => read!(u32),
            DType::Uint16 => read!(u16),
            DType::Uint8 | DType::Bool => read!(u8),
            _ => self,
        }
    }

    /// The same type and shape, with unknown elements.
    pub fn like(&self) -> Self {
        Self::new(self.dtype, &self.shape)
    }

    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self::new(dtype, &self.shape)
    }

    pub fn with_shape(&self, shape: impl AsRef<[u64]>) -> Self {
        Self::new(self.dtype, shape)
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn elements(&self) -> u64 {
        product(&self.shape)
    }

    pub fn bytes(&self) -> u64 {
        self.dtype.bytes(self.elements())
    }

    /// Resolves an axis that may count from the end.
    pub fn axis(&self, axis: i64) -> Result<usize> {
        resolve_axis(axis, self.rank())
    }

    pub fn dim(&self, axis: i64) -> Result<u64> {
        Ok(self.shape[self.axis(axis)?])
    }

    /// The shape as an array, for an op that needs this rank.
    pub fn dims<const RANK: usize>(&self) -> Result<[u64; RANK]> {
        <[u64; RANK]>::try_from(&self.shape[..]).map_err(|_| error!("a tensor of shape {self} should have {RANK} axes"))
    }

    /// The size of the last axis; 1 for a scalar.
    pub fn last_dim(&self) -> u64 {
        self.shape.last().copied().unwrap_or(1)
    }

    /// Every element, when all are known.
    pub fn numbers(&self) -> Option<&[f64]> {
        match &self.literal {
            Some(numbers) => Some(&numbers[..]).filter(|numbers| !numbers.iter().any(|number| number.is_nan())),
            None => (self.elements() == 0).then_some(&[]),
        }
    }

    pub fn ints(&self) -> Option<Vec<i64>> {
        Some(self.numbers()?.iter().map(|&number| number as i64).collect())
    }

    /// The only element, when it is known.
    pub fn number(&self) -> Option<f64> {
        self.numbers()
            .and_then(|numbers| <[f64; 1]>::try_from(numbers).ok())
            .map(|[number]| number)
    }
}

impl std::fmt::Display for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&show::shape(&self.shape))
    }
}

pub fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!(
        (-rank..rank).contains(&axis),
        "axis {axis} is outside a tensor of {rank} axes"
    );
    Ok(axis.rem_euclid(rank) as usize)
}

/// Turns the integers of a file into a shape.
pub fn shape_from(dims: &[i64]) -> Result<Shape> {
    dims.iter()
        .map(|&dim| u64::try_from(dim).map_err(|_| error!("the shape {dims:?} has a negative size")))
        .collect()
}

choice! {
    /// What a tensor's memory is spent on.
    #[derive(Default)]
    pub enum MemoryKind as "kind of memory" {
        /// Parameters and stored constants.
        Weights = "weights",
        /// The gradients of the weights.
        Gradients = "gradients",
        /// Moments, master weights and the update's temporaries.
        Optimizer = "optimizer",
        /// Inputs and results of ops, and their gradients.
        #[default]
        Activations = "activations",
        /// Cached keys and values.
        KvCache = "kv_cache",
        /// State that is kept between passes, scratch buffers, and the shapes of dynamic tensors.
        Other = "other",
    }
}

/// The meaning of an axis, which tells the sharding pass how it may be split.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Axis {
    #[default]
    Whole,
    Sequence,
    /// The features of this many heads, side by side. A head is never cut: too few for the ranks are replicated.
    Heads(u16),
    /// The inner width of a feed-forward block.
    Width,
    /// The inner width of a routed expert.
    ExpertWidth,
    Experts,
    /// Tokens, once for each expert that they go to.
    Routed,
    Vocabulary,
}

/// A tensor in a graph.
#[derive(Debug, Clone, PartialEq)]
pub struct Value {
    /// The file's name for it. When empty, it is named after its producer.
    pub name: ArcStr,
    /// A graph has far fewer types than values, so they share them, and a change makes a copy.
    shared: Arc<ValueType>,
}

/// All of a value but its name.
#[derive(Debug, Clone, PartialEq)]
pub struct ValueType {
    pub tensor: Tensor,
    pub kind: MemoryKind,
    /// Elements that a kernel really moves, where that is fewer than the shape holds: the expected size of a dynamic
    /// tensor, the source of a broadcast view, the experts that a batch visits.
    pub touched: Option<u64>,
    /// The vector that carries a dynamic tensor's real shape, and lives as long as it does. No node lists it.
    pub companion: Option<ValueId>,
    /// Its place in the file's list of tensors, which breaks ties in TensorFlow Lite Micro's planner.
    pub file_index: Option<u32>,
    /// Labels of the first axes, where the importer knows them.
    pub axes: [Axis; 4],
    /// For a quantized weight: its bytes with all scales, over those of its elements alone.
    pub packing: Option<f64>,
}

impl ValueType {
    pub fn named(self, name: impl Into<ArcStr>) -> Value {
        Value {
            name: name.into(),
            shared: Arc::new(self),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes_of(self.elements())
    }

    fn bytes_of(&self, elements: u64) -> u64 {
        match self.packing {
            Some(packing) => (elements as f64 * self.dtype.width() * packing).round() as u64,
            None => self.dtype.bytes(elements),
        }
    }

    pub fn touched_elements(&self) -> u64 {
        self.touched.unwrap_or_else(|| self.elements())
    }

    pub fn touched_bytes(&self) -> u64 {
        self.bytes_of(self.touched_elements())
    }
}

impl From<Tensor> for ValueType {
    fn from(tensor: Tensor) -> Self {
        let (kind, axes) = Default::default();
        Self {
            tensor,
            kind,
            touched: None,
            companion: None,
            file_index: None,
            axes,
            packing: None,
        }
    }
}

impl From<ValueType> for Value {
    fn from(own: ValueType) -> Self {
        own.named(ArcStr::default())
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        ValueType::from(tensor).into()
    }
}

impl Deref for Value {
    type Target = ValueType;
    fn deref(&self) -> &ValueType {
        &self.shared
    }
}

impl DerefMut for Value {
    fn deref_mut(&mut self) -> &mut ValueType {
        Arc::make_mut(&mut self.shared)
    }
}

/// Gives equal types one copy.
#[derive(Debug, Default)]
pub struct TypeTable {
    by_hash: FxHashMap<u64, Arc<ValueType>>,
    asked: usize,
}

impl TypeTable {
    /// A small graph has nothing to gain.
    const FIRST_SHARED: usize = 1000;

    /// An unnamed value.
    pub fn value_of(&mut self, own: ValueType) -> Value {
        Value {
            name: ArcStr::default(),
            shared: self.share(own),
        }
    }

    /// Changes the element of a value, where a plain change would give each value a copy.
    pub fn convert(&mut self, value: &mut Value, dtype: DType) {
        if value.dtype != dtype {
            let mut own = ValueType::clone(value);
            own.dtype = dtype;
            value.shared = self.share(own);
        }
    }

    /// Of types that differ in more than their kind, element and shape, only the latest is kept.
    fn share(&mut self, own: ValueType) -> Arc<ValueType> {
        self.asked += 1;
        if self.asked < Self::FIRST_SHARED || own.literal.is_some() {
            return Arc::new(own);
        }
        match self
            .by_hash
            .entry(FxBuildHasher.hash_one((own.kind, own.dtype, &own.shape[..])))
        {
            Entry::Occupied(known) if **known.get() == own => known.get().clone(),
            entry => entry.insert_entry(Arc::new(own)).get().clone(),
        }
    }
}

impl Deref for ValueType {
    type Target = Tensor;
    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}

impl DerefMut for ValueType {
    fn deref_mut(&mut self) -> &mut Tensor {
        &mut self.tensor
    }
}
