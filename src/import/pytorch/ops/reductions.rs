//! Reductions, scans, searches and losses.

use super::Rule::{Is, With};
use super::{Call, Row, elementwise};
use crate::error::Result;
use crate::graph::{Func, Op, Reduction, rules};

pub const ROWS: &[Row] = &[
    ("sum nansum sum_to_size trace", Is(Op::Reduce(Reduction::Sum))),
    ("mean nanmean", Is(Op::Reduce(Reduction::Mean))),
    ("prod", Is(Op::Reduce(Reduction::Product))),
    ("amax any", Is(Op::Reduce(Reduction::Max))),
    ("amin all", Is(Op::Reduce(Reduction::Min))),
    ("max", With(|call| extreme(call, Func::Max, Reduction::Max))),
    ("min", With(|call| extreme(call, Func::Min, Reduction::Min))),
    (
        "argmax argmin aminmax var std var_mean std_mean norm frobenius_norm linalg_norm linalg_vector_norm \
         linalg_matrix_norm logsumexp special_logsumexp count_nonzero histc bincount cosine_similarity \
         pairwise_distance dist pdist _pdist_forward norm_except_dim linalg_vecdot equal allclose _is_all_true \
         _is_any_true mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy \
         binary_cross_entropy_with_logits quantized_decomposed.choose_qparams \
         quantized_decomposed.choose_qparams_per_token_asymmetric torchao.choose_qparams_affine",
        Is(Op::Reduce(Reduction::Other)),
    ),
    (
        "cumsum cumprod cummax cummin logcumsumexp higher_order.associative_scan",
        Is(Op::Scan),
    ),
    (
        "sort argsort msort topk kthvalue median nanmedian mode quantile searchsorted bucketize multinomial nonzero \
         nonzero_numpy nonzero_static argwhere _unique _unique2 unique_dim unique_consecutive torchvision.nms",
        Is(Op::Sort),
    ),
    // A Fourier transform has the n log n work of a sort.
    (
        "fft_fft fft_ifft fft_rfft fft_irfft fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 fft_fftn fft_ifftn fft_rfftn \
         fft_irfftn _fft_c2c _fft_r2c _fft_c2r stft istft",
        Is(Op::Sort),
    ),
    (
        "softmax _softmax _safe_softmax special_softmax log_softmax _log_softmax special_log_softmax \
         _softmax_backward_data _log_softmax_backward_data",
        With(|call| call.agreed(rules::softmax(call.input(0)?, call.int_or("dim", -1))?)),
    ),
    (
        "nll_loss nll_loss_nd nll_loss2d nll_loss_forward nll_loss2d_forward",
        Is(Op::Gather),
    ),
    ("cross_entropy_loss", With(cross_entropy)),
];

/// `max` and `min` of one tensor reduce it, and of two compare them.
fn extreme(call: &Call<'_, '_>, func: Func, reduction: Reduction) -> Result<Op> {
    if call.target.overload == "other" {
        elementwise::broadcast(call, func)
    } else {
        Ok(Op::Reduce(reduction))
    }
}

/// The log-probabilities are a second result, which the file does not show.
fn cross_entropy(call: &mut Call<'_, '_>) -> Result<Op> {
    let logits = call.input(0)?;
    let lowered = rules::softmax(logits, i64::from(logits.rank() > 1))?;
    call.output()?;
    call.outputs.push(logits.clone());
    Ok(lowered.op)
}
