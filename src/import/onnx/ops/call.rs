//! One node, as a rule sees it.

use std::cell::Cell;

use smallvec::SmallVec;

use crate::error::{Error, Result, ensure, error};
use crate::graph::{Attributes, Builder, DType, Lowered, MOST_AXES, Shape, Tensor, ValueId, Values, rules, shape_from};
use crate::import::onnx::decode;
use crate::import::onnx::lower::{Site, Slot};

pub struct Call<'a> {
    builder: &'a mut Builder,
    site: &'a Site<'a>,
    /// What the node reads, where that is not its inputs in the file's order.
    reads: Option<Values>,
    /// The outputs that earlier steps have made. The rule's own fill the other ports, in order.
    made: Vec<Slot>,
    /// Set when a rule fails for want of a value that only the run can tell.
    lacks_value: Cell<bool>,
    /// Set when a rule has assumed a size that has no bound.
    pub is_open: bool,
}

impl<'a> Call<'a> {
    pub fn new(builder: &'a mut Builder, site: &'a Site<'a>) -> Self {
        let made = vec![Slot::Absent; site.source.outputs.len()];
        Self {
            builder,
            site,
            reads: None,
            made,
            lacks_value: Cell::new(false),
            is_open: false,
        }
    }

    /// Whether a failure may be no fault of the file's.
    pub fn is_excused(&self) -> bool {
        self.lacks_value.get() || self.is_open || self.all().iter().any(|input| input.guessed || input.dynamic)
    }

    pub fn finish(self) -> (Values, Vec<Slot>) {
        (self.reads.unwrap_or_else(|| self.site.reads()), self.made)
    }

    pub(super) fn op(&self) -> &'a str {
        &self.site.source.op
    }

    pub(super) fn opset(&self) -> i64 {
        self.site.source.opset
    }

    pub(super) fn attributes(&self) -> &'a Attributes {
        self.site.attributes()
    }

    pub(super) fn output_count(&self) -> usize {
        self.made.len()
    }

    pub(super) fn wants(&self, port: usize) -> bool {
        self.site.source.outputs.get(port).is_some_and(Option::is_some)
    }

    pub(super) fn value(&self, index: usize) -> Result<ValueId> {
        self.site.input(index)
    }

    /// Those of these inputs that are given.
    pub(super) fn values(&self, indices: impl IntoIterator<Item = usize>) -> Values {
        indices
            .into_iter()
            .filter_map(|index| self.site.slot(index).tensor())
            .collect()
    }

    pub(super) fn tensor(&self, value: ValueId) -> &Tensor {
        self.builder.tensor(value)
    }

    pub fn input(&self, index: usize) -> Result<&Tensor> {
        Ok(self.tensor(self.value(index)?))
    }

    pub(super) fn optional(&self, index: usize) -> Option<&Tensor> {
        self.site.slot(index).tensor().map(|value| self.tensor(value))
    }

    pub(super) fn all(&self) -> SmallVec<[&Tensor; 4]> {
        self.site
            .inputs()
            .filter_map(Slot::tensor)
            .map(|value| self.tensor(value))
            .collect()
    }

    /// An obstacle that makes the node opaque, and does not stop the run.
    pub(super) fn excuse(&self, obstacle: Error) -> Error {
        self.lacks_value.set(true);
        obstacle
    }

    /// Gives up on a variant of the op that the rule does not describe.
    pub(super) fn refuse(&self, switches: &[&str]) -> Result<()> {
        match switches.iter().find(|key| self.flag(key)) {
            Some(key) => Err(self.excuse(error!("dryfit does not know its attribute `{key}`"))),
            None => Ok(()),
        }
    }

    /// States an assumption, once for all nodes of this op type.
    pub(super) fn guess(&mut self, message: &str) {
        self.builder.guesses.add(self.op(), message);
    }

    pub(super) fn lacking(&self, index: usize) -> Error {
        self.excuse(error!("it depends on the values in its input {index}"))
    }

    pub(super) fn numbers(&self, index: usize) -> Result<&[f64]> {
        self.input(index)?.numbers().ok_or_else(|| self.lacking(index))
    }

    pub(super) fn ints(&self, index: usize) -> Result<Vec<i64>> {
        self.input(index)?.ints().ok_or_else(|| self.lacking(index))
    }

    pub(super) fn number(&self, index: usize) -> Result<f64> {
        self.input(index)?.number().ok_or_else(|| self.lacking(index))
    }

    pub(super) fn size(&self, index: usize) -> Result<u64> {
        Ok(shape_from(&[self.number(index)? as i64])?[0])
    }

    pub(super) fn shape(&self, index: usize) -> Result<Shape> {
        shape_from(&self.ints(index)?)
    }

    /// A list that is an attribute in older opsets, and an input in newer ones.
    pub(super) fn list(&self, key: &str, index: usize) -> Result<Option<Vec<i64>>> {
        match self.attributes().ints(key) {
            Some(ints) => Ok(Some(ints.to_vec())),
            None => self.optional(index).map(|_| self.ints(index)).transpose(),
        }
    }

    pub(super) fn needed_list(&self, key: &str, index: usize) -> Result<Vec<i64>> {
        self.list(key, index)?
            .ok_or_else(|| error!("its `{key}` are missing", help("export the model again")))
    }

    pub(super) fn int_or(&self, key: &str, default: i64) -> i64 {
        self.attributes().int(key).unwrap_or(default)
    }

    pub(super) fn flag(&self, key: &str) -> bool {
        self.attributes().flag(key)
    }

    /// An attribute that counts something, and is small enough to multiply by another.
    pub(super) fn count(&self, key: &str, default: Option<u64>) -> Result<u64> {
        if let (None, Some(default)) = (self.attributes().int(key), default) {
            return Ok(default);
        }
        let count = self.attributes().need(key, Attributes::int)?;
        ensure!((1..1 << 30).contains(&count), "the attribute `{key}` cannot be {count}");
        Ok(count as u64)
    }

    pub(super) fn dtype_or(&self, key: &str, default: DType) -> Result<DType> {
        self.attributes()
            .int(key)
            .filter(|&number| number != 0)
            .map_or(Ok(default), decode::dtype)
    }

    /// The size of a result that depends on data.
    pub(super) fn data_size(&mut self, bound: u64) -> Result<u64> {
        self.builder.data_size(&self.site.node.name, bound)
    }

    /// The size of a result that depends on data and has no bound. It equals the number in input `index`, if given.
    pub(super) fn open_size(&mut self, index: Option<usize>) -> Result<u64> {
        // A number may also be unknown because of an unknown op, or be told by the shape that the file declares.
        if self.all().iter().any(|input| input.guessed) || self.site.has_declared_shape(self.builder) {
            return Err(self.lacking(index.unwrap_or(1)));
        }
        let number = index.map(|index| self.value(index)).transpose()?;
        self.is_open = true;
        self.builder
            .open_size(&self.site.node.name, number, self.builder.longest_input_axis())
    }

    /// The sizes in an input, of which one may depend on data.
    pub(super) fn open_ints(&mut self, index: usize) -> Result<Vec<i64>> {
        let sizes = self.partial_ints(index)?;
        self.complete(index, sizes)
    }

    /// The sizes in an input, with `None` for those that only the run can tell.
    pub(super) fn partial_ints(&self, index: usize) -> Result<Vec<Option<i64>>> {
        let given = self.input(index)?;
        match &given.literal {
            Some(numbers) => Ok(numbers
                .iter()
                .map(|&number| (!number.is_nan()).then_some(number as i64))
                .collect()),
            None if given.elements() <= MOST_AXES as u64 => Ok(vec![None; given.elements() as usize]),
            None => Err(self.lacking(index)),
        }
    }

    /// Fills the one gap in the sizes from input `index`.
    pub(super) fn complete(&mut self, index: usize, sizes: Vec<Option<i64>>) -> Result<Vec<i64>> {
        let open = match sizes.iter().filter(|size| size.is_none()).count() {
            0 => 0,
            1 => i64::try_from(self.open_size(Some(index))?).unwrap_or(i64::MAX),
            _ => return Err(self.lacking(index)),
        };
        Ok(sizes.into_iter().map(|size| size.unwrap_or(open)).collect())
    }

    /// Puts these inputs first, where later passes look for them.
    pub(super) fn lead(&mut self, first: &[usize]) {
        let rest = (0..self.site.source.inputs.len()).filter(|index| !first.contains(index));
        self.reads = Some(self.values(first.iter().copied().chain(rest)));
    }

    pub(super) fn read(&mut self, values: impl IntoIterator<Item = ValueId>) {
        self.reads = Some(values.into_iter().collect());
    }

    /// Adds a node that does a part of the work, before the one that the rule returns.
    pub(super) fn step(&mut self, suffix: &str, inputs: &[ValueId], lowered: Lowered) -> Result<Values> {
        let mut node = self.site.part(suffix);
        node.after = self.site.node.after.clone();
        self.builder.add(node, inputs, lowered)
    }

    /// A value of which the kernel reads only some elements. A view says so, since other nodes may read it all.
    pub(super) fn glimpse(&mut self, suffix: &str, value: ValueId, elements: u64) -> Result<ValueId> {
        if elements >= self.tensor(value).elements() {
            return Ok(value);
        }
        let view = self.step(suffix, &[value], rules::identity(&self.tensor(value).like()))?[0];
        self.builder.graph[view].touched = Some(elements);
        Ok(view)
    }

    pub(super) fn is_given(&self, port: usize) -> bool {
        self.made.get(port).and_then(Slot::tensor).is_some()
    }

    /// Makes the result of a step an output of the node.
    pub(super) fn give(&mut self, port: usize, value: ValueId) {
        if let Some(slot) = self.made.get_mut(port) {
            *slot = Slot::Tensor(value);
        }
    }
}
