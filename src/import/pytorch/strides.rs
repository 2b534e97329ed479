//! What strides say about sharing storage.

use crate::graph::{Shape, product};

/// Whether PyTorch can give a tensor the shape `to` without a copy: no new axis may span a break in the strides.
pub fn can_view(shape: &[u64], strides: &[u64], to: &[u64]) -> bool {
    let mut edges = to.iter().rev().scan(1u64, |size, &dim| {
        *size = size.saturating_mul(dim);
        Some(*size)
    });
    let (mut inner_elements, mut unbroken) = (1u64, None);
    for (&dim, &stride) in shape.iter().zip(strides).rev().filter(|&(&dim, _)| dim != 1) {
        if unbroken.is_some_and(|unbroken| unbroken != stride) && !edges.any(|edge| edge == inner_elements) {
            return product(shape) == 0;
        }
        (inner_elements, unbroken) = (inner_elements.saturating_mul(dim), Some(stride.saturating_mul(dim)));
    }
    true
}

/// The strides that a tensor has once it is viewed with the shape `to`, if it can be.
pub fn of_view(shape: &[u64], strides: &[u64], to: &[u64]) -> Option<Shape> {
    let mut axes = shape.iter().zip(strides).rev().filter(|&(&dim, _)| dim > 1);
    // Elements inside the new axis; and inside, and up to the end of, the old axis in which it starts.
    let (mut inner, mut start, mut end, mut step) = (1u64, 1u64, 1u64, 1u64);
    let mut found = Shape::from_slice(to);
    for stride in found.iter_mut().rev() {
        while end <= inner
            && let Some((&dim, &old)) = axes.next()
        {
            (start, end, step) = (end, end.saturating_mul(dim), old);
        }
        (*stride, inner) = (step.saturating_mul(inner / start), inner.saturating_mul(*stride));
    }
    (product(shape) == product(to) && can_view(shape, strides, to)).then_some(found)
}

/// Whether two sets of strides lay a shape out alike.
pub fn same_layout(shape: &[u64], a: &[u64], b: &[u64]) -> bool {
    shape
        .iter()
        .zip(a.iter().zip(b))
        .all(|(&dim, (a, b))| dim <= 1 || a == b)
}

/// The axis whose elements lie closest together.
pub fn innermost_axis(shape: &[u64], strides: &[u64]) -> Option<usize> {
    (0..shape.len().min(strides.len()))
        .filter(|&axis| shape[axis] > 1 && strides[axis] > 0)
        .min_by_key(|&axis| strides[axis])
}

/// The elements that are not repeats along a broadcast axis.
pub fn distinct_elements(shape: &[u64], strides: &[u64]) -> u64 {
    product(
        &shape
            .iter()
            .zip(strides)
            .map(|(&dim, &stride)| if stride == 0 { dim.min(1) } else { dim })
            .collect::<Shape>(),
    )
}

/// The strides of a dense tensor whose axes lie in the same order as those of another.
pub fn dense_like(shape: &[u64], model: &[u64]) -> Shape {
    let mut axes: Vec<usize> = (0..shape.len()).rev().collect();
    axes.sort_by_key(|&axis| {
        model
            .get(axis)
            .copied()
            .filter(|&stride| stride > 0)
            .unwrap_or(u64::MAX)
    });
    let (mut strides, mut step) = (Shape::from_slice(shape), 1u64);
    for axis in axes {
        (strides[axis], step) = (step, step.saturating_mul(shape[axis]));
    }
    strides
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each answer is whether `torch.empty_strided(shape, strides).view(to)` succeeds.
    #[test]
    fn views_are_those_that_pytorch_allows() {
        type Sizes = &'static [u64];
        let cases: [(Sizes, Sizes, Sizes, bool); 8] = [
            (&[2, 3, 4], &[12, 4, 1], &[6, 4], true),
            (&[2, 4, 3], &[12, 1, 4], &[2, 12], false),
            (&[2, 4, 3], &[12, 1, 4], &[2, 2, 2, 3], true),
            (&[2, 1, 3], &[3, 99, 1], &[6], true),
            (&[2, 3, 4], &[36, 12, 1], &[6, 4], true),
            (&[2, 3, 4], &[36, 12, 1], &[2, 12], false),
            (&[8, 4, 5], &[5, 0, 1], &[32, 5], false),
            (&[1, 4, 5], &[5, 0, 1], &[4, 5], true),
        ];
        for (shape, strides, to, expected) in cases {
            assert_eq!(can_view(shape, strides, to), expected, "{shape:?} {strides:?} {to:?}");
        }
    }

    /// Each answer is `torch.empty_strided(shape, strides).view(to).stride()`.
    #[test]
    fn a_view_splits_and_joins_strides() {
        let view = |to: &[u64]| of_view(&[2, 6, 5, 4], &[120, 4, 24, 1], to).map(|strides| strides.to_vec());
        assert_eq!(view(&[2, 6, 5, 4]), Some(vec![120, 4, 24, 1]));
        assert_eq!(view(&[2, 2, 3, 5, 4]), Some(vec![120, 12, 4, 24, 1]));
        assert_eq!(view(&[12, 5, 4]), None);
        assert_eq!(of_view(&[2, 3, 4], &[3, 1, 6], &[6, 4]).unwrap()[..], [1, 6]);
    }

    #[test]
    fn a_dense_tensor_keeps_the_order_of_its_model() {
        assert_eq!(dense_like(&[2, 3, 5, 4], &[180, 4, 36, 1])[..], [60, 4, 12, 1]);
    }
}
