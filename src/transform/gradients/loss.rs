//! Cross-entropy on a model's first output.

use crate::error::{Result, error};
use crate::graph::{DType, Func, Graph, Node, Op, Part, Role, Tensor, ValueId};

#[derive(Debug, Clone, Copy)]
pub struct Loss {
    /// The logits are widened to fp32 first, as mixed precision does.
    pub in_fp32: bool,
    /// One kernel each way, which works in place on its wide copy.
    pub fused: bool,
}

/// Makes the loss the graph's only output.
pub fn add_loss(graph: &mut Graph, loss: Loss) -> Result<()> {
    let needs = graph.needing_gradients();
    let mut x = *graph.outputs.iter().find(|&&output| needs[output]).ok_or_else(|| {
        error!(
            "no output depends on a trainable floating-point weight",
            help("export the model with its parameters, unquantized and outside no_grad")
        )
    })?;
    graph.outputs = vec![x];
    if graph[x].elements() == 1 {
        // The model computes its own loss.
        return Ok(());
    }
    let logits = graph[x].like();
    let wide = if loss.in_fp32 && logits.dtype.width() < 4.0 {
        logits.with_dtype(DType::Fp32)
    } else {
        logits.clone()
    };
    let loss_node = Node {
        part: Part::Loss,
        ..Node::named("loss", "")
    };
    let mut add = |name: &str, op: Op, inputs: &[ValueId], output: Tensor| {
        let output = graph.add_value(output);
        graph
            .nodes
            .push(loss_node.derive(name, "CrossEntropy", op, inputs, &[output]));
        output
    };
    let columns = logits.last_dim();
    let labels = add(
        "/labels",
        Op::Source(Role::Input),
        &[],
        Tensor::new(DType::Int64, [logits.elements() / columns.max(1)]),
    );
    if wide != logits && !loss.fused {
        x = add("/to_fp32", Op::Map(Func::Cast), &[x], wide.clone());
    }
    let probabilities = add("/log_softmax", Op::Softmax { columns }, &[x], wide.clone());
    // Unfused, the gradient of picking the labels is a whole tensor of zeros; fused, the softmax's kernel does it.
    let picked = add(
        "/pick",
        if loss.fused { Op::Forward } else { Op::Gather },
        &[probabilities, labels],
        wide.with_shape([]),
    );
    graph.outputs = vec![picked];
    Ok(())
}
