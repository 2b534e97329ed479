//! Views, copies, indexing, and ops that create tensors.

use super::Rule::{Creates, Is, With};
use super::{Call, Row};
use crate::error::{Result, ensure};
use crate::graph::{Attribute, Attributes, Func, Movement, Op};
use crate::import::pytorch::strides;

pub const ROWS: &[Row] = &[
    (
        "expand expand_as broadcast_to broadcast_in_dim select slice narrow split split_with_sizes \
         unsafe_split unsafe_split_with_sizes tensor_split hsplit vsplit dsplit chunk unsafe_chunk unbind \
         unfold as_strided diagonal linalg_diagonal t numpy_T mT mH matrix_H adjoint movedim moveaxis view_as_real \
         view_as_complex real imag conj _conj _neg_view _reshape_alias",
        Is(Op::View),
    ),
    (
        "alias lift lift_fresh positive resolve_conj resolve_neg requires_grad view_of",
        With(alias),
    ),
    ("detach data", With(detach)),
    (
        "view view_as _unsafe_view squeeze unsqueeze unflatten",
        With(|call| same_elements(call).and_then(|()| view(call))),
    ),
    ("reshape reshape_as flatten ravel", With(reshape)),
    ("transpose swapaxes swapdims permute", With(permute)),
    (
        "meshgrid broadcast_tensors atleast_1d atleast_2d atleast_3d",
        With(view_each),
    ),
    ("contiguous to type_as", With(|call| convert(call, call.flag("copy")))),
    (
        "clone _to_copy lift_fresh_copy convert_element_type",
        With(|call| convert(call, true)),
    ),
    (
        "cat concat concatenate stack hstack vstack dstack column_stack row_stack block_diag",
        Is(Op::Copy(Movement::Concat)),
    ),
    (
        "repeat tile repeat_interleave roll flip fliplr flipud rot90 pad constant_pad_nd _pad_circular \
         reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d \
         tril triu diag diagflat diag_embed one_hot im2col col2im pad_sequence cartesian_prod resize fft_fftshift \
         fft_ifftshift",
        Is(Op::Copy(Movement::Plain)),
    ),
    (
        "pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle",
        Is(Op::Copy(Movement::Transpose { innermost: true })),
    ),
    (
        "index _unsafe_index _unsafe_masked_index index_select gather take take_along_dim masked_select",
        Is(Op::Gather),
    ),
    (
        "embedding embedding_bag _embedding_bag _embedding_bag_forward_only",
        With(look_up),
    ),
    (
        "copy index_put _index_put_impl _unsafe_index_put index_add index_copy index_fill index_reduce put scatter \
         scatter_add scatter_reduce masked_scatter slice_scatter select_scatter diagonal_scatter as_strided_scatter \
         fill_diagonal max_unpool2d max_unpool3d embedding_dense_backward",
        Is(Op::Scatter),
    ),
    (
        "zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full zero fill scalar_tensor arange \
         iota linspace logspace eye tril_indices triu_indices hann_window hamming_window blackman_window \
         bartlett_window kaiser_window fft_fftfreq fft_rfftfreq",
        Creates(Op::Copy(Movement::Fill)),
    ),
    // These allocate, and launch nothing.
    (
        "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
        Creates(Op::Control),
    ),
    ("item _local_scalar_dense is_nonzero", Is(Op::Control)),
];

/// The op returns its input.
pub fn alias(call: &mut Call<'_, '_>) -> Result<Op> {
    same_elements(call)?;
    call.hold(call.input(0)?.number());
    call.real_strides = call.operands[0].real_strides.clone();
    Ok(Op::View)
}

fn detach(call: &mut Call<'_, '_>) -> Result<Op> {
    call.node.no_gradient = true;
    alias(call)
}

fn same_elements(call: &Call<'_, '_>) -> Result<()> {
    let (x, y) = (call.input(0)?, call.output()?);
    let agree = x.elements() == y.elements() || x.bytes() == y.bytes();
    ensure!(
        agree || call.is_dynamic(),
        "a tensor of shape {x} cannot be reshaped to {y}"
    );
    Ok(())
}

fn reshape(call: &mut Call<'_, '_>) -> Result<Op> {
    same_elements(call)?;
    call.node.inputs.truncate(1);
    let x = call.input(0)?;
    Ok(match call.input_strides() {
        Some(from) if !strides::can_view(&x.shape, &from, &call.output()?.shape) => {
            let innermost = strides::innermost_axis(&x.shape, &from) != x.shape.iter().rposition(|&dim| dim > 1);
            rearranging(&x.shape, &from, innermost)
        }
        _ => view(call)?,
    })
}

/// The same elements in another shape, which lie as they did.
fn view(call: &mut Call<'_, '_>) -> Result<Op> {
    let (x, y) = (call.input(0)?, call.output()?);
    call.real_strides = call.operands[0]
        .real_strides
        .as_ref()
        .and_then(|real| strides::of_view(&x.shape, real, &y.shape));
    Ok(Op::View)
}

/// The kernel that makes a dense tensor of a strided one.
fn rearranging(shape: &[u64], from: &[u64], innermost: bool) -> Op {
    let steps = || {
        shape
            .iter()
            .zip(from)
            .filter(|&(&dim, _)| dim > 1)
            .map(|(_, &stride)| stride)
    };
    Op::Copy(if steps().any(|stride| stride == 0) {
        Movement::Broadcast
    } else if innermost || !steps().rev().is_sorted() {
        Movement::Transpose { innermost }
    } else {
        Movement::Plain
    })
}

fn permute(call: &mut Call<'_, '_>) -> Result<Op> {
    let x = call.input(0)?;
    let Some(mut strides) = call.operands[0]
        .real_strides
        .clone()
        .filter(|strides| strides.len() == x.rank())
    else {
        return Ok(Op::View);
    };
    match [
        call.ints("dim0"),
        call.ints("dim1"),
        call.ints("axis0"),
        call.ints("axis1"),
    ]
    .concat()[..]
    {
        [a, b] => strides.swap(x.axis(a)?, x.axis(b)?),
        _ => {
            strides = call
                .ints("dims")
                .iter()
                .map(|&axis| Ok(strides[x.axis(axis)?]))
                .collect::<Result<_>>()?
        }
    }
    call.real_strides = Some(strides);
    Ok(Op::View)
}

/// Each result is a view of the operand in the same place.
fn view_each(call: &mut Call<'_, '_>) -> Result<Op> {
    ensure!(
        call.outputs.len() == call.operands.len(),
        "it must have one result for each tensor argument"
    );
    Ok(Op::Forward)
}

/// A change of type or memory format. Unless it `must_copy`, PyTorch returns a tensor that needs neither as it is.
fn convert(call: &mut Call<'_, '_>, must_copy: bool) -> Result<Op> {
    call.node.inputs.truncate(1);
    same_elements(call)?;
    let x = call.input(0)?;
    call.hold(x.number());
    // 4 is the format that keeps the layout.
    let keeps_layout = call.int_or("memory_format", if call.target.name == "contiguous" { 1 } else { 4 }) == 4;
    if keeps_layout {
        call.real_strides = call.operands[0].real_strides.clone();
    }
    if x.dtype != call.output()?.dtype {
        return Ok(Op::Map(Func::Cast));
    }
    Ok(match (call.input_strides(), call.output_strides()) {
        (Some(from), Some(to)) if !keeps_layout && !strides::same_layout(&x.shape, &from, &to) => {
            let innermost = strides::innermost_axis(&x.shape, &from) != strides::innermost_axis(&x.shape, &to);
            rearranging(&x.shape, &from, innermost)
        }
        _ if must_copy => Op::Copy(Movement::Plain),
        _ => Op::View,
    })
}

fn look_up(call: &mut Call<'_, '_>) -> Result<Op> {
    if call.flag("sparse") {
        call.node.details.attributes = Some(Attributes(vec![("sparse".into(), Attribute::Int(1))]).into());
    }
    Ok(Op::Gather)
}
