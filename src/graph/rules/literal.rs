//! Moving the elements of small tensors about.

use crate::graph::{Shape, Tensor};

/// Every index of a shape, in row-major order. Only for shapes small enough to hold a literal.
pub fn indices(shape: &[u64]) -> impl Iterator<Item = Shape> + '_ {
    (0..crate::graph::product(shape)).map(move |mut flat| {
        let mut index = Shape::from_slice(shape);
        for position in index.iter_mut().rev() {
            (flat, *position) = (flat / *position, flat % *position);
        }
        index
    })
}

/// One element, with the index aligned to the last axes and wrapped around, which covers broadcasting and tiling.
pub fn element(tensor: &Tensor, index: &[u64]) -> f64 {
    let Some(numbers) = tensor.literal.as_ref().filter(|numbers| !numbers.is_empty()) else {
        return f64::NAN;
    };
    let aligned = &index[index.len().saturating_sub(tensor.rank())..];
    let flat = tensor
        .shape
        .iter()
        .zip(aligned)
        .fold(0, |flat, (&dim, &position)| flat * dim + position % dim);
    numbers[flat as usize]
}

/// A tensor of `shape` whose element at each index is the element of `source` at `locate(index)`.
pub fn rearranged(source: &Tensor, shape: &[u64], locate: impl Fn(Shape) -> Shape) -> Tensor {
    let result = source.with_shape(shape);
    match source.literal {
        Some(_) => result.holding(|| indices(shape).map(|index| element(source, &locate(index)))),
        None => result,
    }
}
