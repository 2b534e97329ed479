//! The whole model: embeddings, layers as `Repeat`s, and the head.

use smallvec::smallvec;

use super::architecture::LayerKind;
use super::emitter::Emitter;
use super::family::{Bias, Layout, Positions};
use super::{Architecture, Build};
use crate::error::{Result, ensure};
use crate::graph::{Axis, Builder, DType, Func, Movement, Op, Repeat, Role, ValueId};

/// The longest pattern of layer kinds that is folded as one body.
const LONGEST_PERIOD: usize = 8;

pub fn build(architecture: &Architecture, builder: &mut Builder, build: &Build, batch: u64, length: u64) -> Result<()> {
    // A step of generation packs its sequences into one row.
    let packed = |step: &super::GenerationStep| {
        step.batch.iter().fold(0u64, |total, group| {
            total.saturating_add(group.count.saturating_mul(group.queries))
        })
    };
    let (batch, length) = build.step.as_ref().map_or((batch, length), |step| (1, packed(step)));
    ensure!(
        batch > 0 && length > 0,
        "the input has no tokens",
        help("give a batch and a length of 1 or more")
    );
    let mut emitter = Emitter {
        builder,
        architecture,
        build,
        scope: String::new(),
    };
    let dims = smallvec![(batch, Axis::Whole), (length, Axis::Sequence)];
    let ids = emitter.add(
        "input_ids",
        "Input",
        Op::Source(Role::Input),
        &[],
        &[(DType::Int64, dims)],
    )?[0];
    emitter.builder.graph.inputs.push(ids);
    let (table, mut x) = emitter.embed(ids)?;
    let (runs, mut first) = (runs(&architecture.layers), 0);
    for &(kinds, count) in &runs {
        let name = if runs.len() == 1 {
            "layers".to_owned()
        } else {
            format!("layers_from_{first}")
        };
        x = emitter.layers(&name, x, kinds, count)?;
        first += kinds.len() as u64 * count;
    }
    emitter.builder.graph.outputs = emitter.head(x, table)?;
    Ok(())
}

/// The layers as repeated patterns, in order.
fn runs(layers: &[LayerKind]) -> Vec<(&[LayerKind], u64)> {
    let repeats_every = |&period: &usize| {
        layers
            .iter()
            .enumerate()
            .all(|(index, kind)| *kind == layers[index % period])
    };
    let period = (1..=LONGEST_PERIOD.min(layers.len() / 2)).find(repeats_every);
    let (folded, rest) = layers.split_at(period.map_or(0, |period| layers.len() / period * period));
    let pattern = period.map(|period| (&folded[..period], (folded.len() / period) as u64));
    pattern
        .into_iter()
        .chain(rest.chunk_by(|a, b| a == b).map(|run| (&run[..1], run.len() as u64)))
        .collect()
}

impl Emitter<'_> {
    /// The token table, and the first hidden state.
    fn embed(&mut self, ids: ValueId) -> Result<(ValueId, ValueId)> {
        let model = self.architecture;
        self.scope = "embedding".to_owned();
        let table = self.weight(
            "tokens.weight",
            &[(model.vocabulary, Axis::Vocabulary), (model.embedding, Axis::Whole)],
        )?;
        let mut dims = self.dims(ids);
        dims.push((model.embedding, Axis::Whole));
        let mut x = self.op("tokens", "Embedding", Op::Gather, &[table, ids], dims)?;
        if model.embedding != model.hidden {
            x = self.linear(x, ("project_in", model.hidden, Axis::Whole), false)?;
        }
        let positions = model
            .position_limit
            .filter(|_| model.family.positions == Positions::Learned);
        for (name, rows) in [
            ("positions", positions.map(|limit| limit + model.family.spare_positions)),
            ("token_types", model.token_types),
        ] {
            let Some(rows) = rows else { continue };
            let table = self.weight(
                &format!("{name}.weight"),
                &[(rows, Axis::Whole), (model.hidden, Axis::Whole)],
            )?;
            let looked_up = self.op(name, "Embedding", Op::Gather, &[table, ids], self.dims(x))?;
            x = self.map(&format!("add_{name}"), "Add", Func::Add, &[x, looked_up])?;
        }
        if model.family.encoder {
            x = self.norm("norm", x)?;
        }
        Ok((table, self.dropout("dropout", x)?))
    }

    fn layers(&mut self, name: &str, x: ValueId, kinds: &[LayerKind], count: u64) -> Result<ValueId> {
        let (dims, mut child) = (self.dims(x), self.builder.child()?);
        let mut inner = Emitter {
            builder: &mut child,
            architecture: self.architecture,
            build: self.build,
            scope: name.to_owned(),
        };
        let argument = inner.op("input", "Argument", Op::Source(Role::Argument), &[], dims.clone())?;
        let mut result = argument;
        for (index, &kind) in kinds.iter().enumerate() {
            result = inner.layer(
                &if kinds.len() == 1 {
                    name.to_owned()
                } else {
                    format!("{name}/{index}")
                },
                result,
                kind,
            )?;
        }
        (child.graph.inputs, child.graph.outputs) = (vec![argument], vec![result]);
        let body = self.builder.adopt(child);
        self.scope.clear();
        self.op(
            name,
            "Layers",
            Op::Repeat(Box::new(Repeat {
                count,
                carried: 1,
                layers: true,
                body,
            })),
            &[x],
            dims,
        )
    }

    fn layer(&mut self, name: &str, mut x: ValueId, kind: LayerKind) -> Result<ValueId> {
        let (layout, mut normed) = (self.architecture.layout, x);
        for block in ["attention", "mlp"] {
            self.scope = format!("{name}/{block}");
            normed = match (layout, block) {
                (Layout::Post, _) => x,
                (Layout::Parallel, "mlp") => normed,
                _ => self.norm("norm", x)?,
            };
            let mut change = match block {
                "attention" => self.attention(normed, kind.window)?,
                _ if kind.has_experts => self.expert_block(normed)?,
                _ => self.dense_block("", normed, self.architecture.inner)?,
            };
            if layout == Layout::Sandwich {
                change = self.norm("post_norm", change)?;
            }
            let dropped = self.dropout("dropout", change)?;
            x = self.map("residual", "Add", Func::Add, &[dropped, x])?;
            if layout == Layout::Post {
                x = self.norm("norm", x)?;
            }
        }
        Ok(x)
    }

    /// One row of `x` for each sequence.
    fn one_row_each(&mut self, name: &str, x: ValueId, sequences: u64) -> Result<ValueId> {
        self.op(
            name,
            "Slice",
            Op::Copy(Movement::Slice),
            &[x],
            smallvec![(sequences, Axis::Whole), (self.architecture.hidden, Axis::Whole)],
        )
    }

    fn head(&mut self, mut x: ValueId, table: ValueId) -> Result<Vec<ValueId>> {
        let model = self.architecture;
        self.scope = "head".to_owned();
        if model.layout != Layout::Post {
            x = self.norm("norm", x)?;
        }
        let mut outputs = Vec::new();
        if model.head.vocabulary {
            outputs.push(self.logits(x, table)?);
        }
        if model.head.pooler {
            let first = self.one_row_each("first_token", x, self.dims(x)[0].0)?;
            let pooled = self.linear(first, ("pooler", model.hidden, Axis::Whole), true)?;
            x = self.map("tanh", "Activation", Func::Tanh, &[pooled])?;
        }
        match model.head.classes {
            Some(classes) => outputs.push(self.linear(x, ("classifier", classes, Axis::Whole), true)?),
            None => outputs.extend(model.head.pooler.then_some(x)),
        }
        Ok(outputs)
    }

    fn logits(&mut self, mut x: ValueId, mut table: ValueId) -> Result<ValueId> {
        let model = self.architecture;
        if let Some(step) = &self.build.step {
            x = self.one_row_each("last_token", x, step.batch.iter().map(|group| group.count).sum())?;
        }
        if model.family.encoder {
            x = self.linear(x, ("transform", model.hidden, Axis::Whole), true)?;
            x = self.map("activation", "Activation", model.activation, &[x])?;
            x = self.norm("transform_norm", x)?;
        }
        if model.embedding != model.hidden {
            x = self.linear(x, ("project_out", model.embedding, Axis::Whole), false)?;
        }
        if !model.is_tied {
            table = self.weight("logits.weight", &self.dims(table))?;
        }
        let mut inputs = vec![x, table];
        if self.has_bias(Bias::Head) {
            inputs.push(self.weight("logits.bias", &[(model.vocabulary, Axis::Vocabulary)])?);
        }
        Ok(self.contract(&inputs, &[("logits", model.vocabulary, Axis::Vocabulary)])?[0])
    }
}
