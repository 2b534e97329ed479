//! One command of the NPU: a window that slides over a feature map, or an element-wise op.

use super::weights::Weights;
use crate::graph::{Tensor, ValueId, product};

/// Channels are stored, and weights are sliced, in multiples of this.
pub const BRICK: u64 = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Extent {
    pub height: u64,
    pub width: u64,
    pub depth: u64,
}

impl Extent {
    pub const fn new(height: u64, width: u64, depth: u64) -> Self {
        Self { height, width, depth }
    }

    /// The last two axes are the width and the depth, and all the others the height.
    pub fn of(tensor: &Tensor) -> Self {
        match &tensor.shape[..] {
            [front @ .., width, depth] => Self::new(product(front), *width, *depth),
            _ => Self::new(1, 1, tensor.elements()),
        }
    }

    pub fn area(self) -> u64 {
        self.height * self.width
    }

    pub fn elements(self) -> u64 {
        self.area() * self.depth
    }

    pub fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self::new(
            combine(self.height, other.height),
            combine(self.width, other.width),
            combine(self.depth, other.depth),
        )
    }

    pub fn min(self, other: Self) -> Self {
        self.zip(other, u64::min)
    }

    /// How many of `block` cover it along each axis.
    pub fn blocks(self, block: Self) -> Self {
        self.zip(block, u64::div_ceil)
    }

    pub fn in_bricks(self) -> Self {
        Self {
            depth: self.depth.next_multiple_of(BRICK),
            ..self
        }
    }
}

/// A window along one axis.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reach {
    pub size: u64,
    pub stride: u64,
    pub dilation: u64,
}

impl Reach {
    pub const ONE: Self = Self::of(1);

    pub const fn of(size: u64) -> Self {
        Self {
            size,
            stride: 1,
            dilation: 1,
        }
    }

    pub fn span(self) -> u64 {
        (self.size - 1) * self.dilation + 1
    }

    /// The inputs that `results` neighbouring results read.
    pub fn inputs_for(self, results: u64) -> u64 {
        (results - 1) * self.stride + self.span()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Conv,
    /// A convolution over one pixel for each row of the product. It joins no cascade.
    Dense,
    Depthwise,
    MaxPool,
    AveragePool,
    /// A sum over the depth.
    ReduceSum,
    /// A pool of one pixel, which copies, rescales, clamps or looks up.
    Copy,
    Add,
    Multiply,
    OtherElementwise,
    Transpose,
}

impl Kind {
    pub fn is_elementwise(self) -> bool {
        matches!(self, Self::Add | Self::Multiply | Self::OtherElementwise)
    }

    pub fn is_pool(self) -> bool {
        matches!(self, Self::MaxPool | Self::AveragePool | Self::Copy)
    }

    /// Each channel of the result reads only the same channel of the input.
    pub fn keeps_channels(self) -> bool {
        self.is_elementwise() || self.is_pool() || self == Self::Depthwise
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// Channels last, as the CPU needs it.
    Linear,
    /// Channels in bricks of 16, which the NPU reads in longer bursts.
    Bricks,
    /// Linear, and stored with the weights.
    Constant,
}

/// A feature map as one job sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Port {
    pub value: ValueId,
    pub extent: Extent,
    pub element_bytes: u64,
    pub layout: Layout,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Job {
    pub kind: Kind,
    /// The input that a cascade would feed.
    pub input: Port,
    pub second_input: Option<Port>,
    pub output: Port,
    pub down: Reach,
    pub across: Reach,
    /// The input is read as if it were this many times as high and as wide.
    pub upscale: u64,
    pub weights: Option<Weights>,
    /// Results pass through a look-up table.
    pub has_table: bool,
    /// Vela gives its result a buffer of its own, although it could overwrite an input.
    pub keeps_inputs: bool,
    /// How often it runs: for each sample of a batch, say, or each step of a sequence.
    pub repeats: u64,
}

impl Job {
    pub fn new(kind: Kind, input: Port, output: Port) -> Self {
        Self {
            kind,
            input,
            second_input: None,
            output,
            down: Reach::ONE,
            across: Reach::ONE,
            upscale: 1,
            weights: None,
            has_table: false,
            keeps_inputs: false,
            repeats: 1,
        }
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Port> {
        std::iter::once(&self.input).chain(&self.second_input)
    }

    pub fn taps(&self) -> u64 {
        self.down.size * self.across.size
    }

    /// Each element of the result could overwrite the same element of an input.
    pub fn is_one_to_one(&self) -> bool {
        self.kind.is_elementwise() || (self.kind.is_pool() && self.taps() == 1 && self.upscale == 1)
    }

    /// It can run in stripes, in turn with its neighbours.
    pub fn can_cascade(&self) -> bool {
        let has_rows = !matches!(self.kind, Kind::Dense | Kind::ReduceSum | Kind::Copy | Kind::Transpose);
        has_rows && self.upscale == 1 && self.repeats == 1 && self.input.layout != Layout::Constant
    }

    /// The whole of its work.
    pub fn whole(&self) -> Tile {
        Tile {
            input: self.input.extent,
            output: self.output.extent,
        }
    }

    /// The work for this many rows of the result.
    pub fn stripe(&self, rows: u64) -> Tile {
        let mut tile = self.whole();
        if rows < tile.output.height {
            tile.output.height = rows;
            tile.input.height = tile.input.height.min(self.down.inputs_for(rows).div_ceil(self.upscale));
        }
        tile
    }

    /// Whether the multipliers take several taps at once, and not many channels, because that wastes fewer of them.
    pub fn spreads_taps(&self) -> bool {
        let used = |count: u64, unit: u64| count as f64 / count.next_multiple_of(unit) as f64;
        let (depth, bytes) = (self.input.extent.depth, self.input.element_bytes.min(2));
        matches!(self.kind, Kind::Conv | Kind::Dense)
            && (depth <= 8 || used(depth, 8) * used(self.taps(), 4 / bytes) >= used(depth, 32 / bytes))
    }

    /// Sums of 16-bit inputs take 40 bits.
    pub fn has_wide_sums(&self) -> bool {
        self.input.element_bytes == 2 && !self.kind.is_pool()
    }
}

/// A part of a job's result, and what it reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tile {
    pub input: Extent,
    pub output: Extent,
}
