//! Attention and recurrences over a ragged batch, with their caches and states.

use smallvec::{SmallVec, smallvec};

use super::{Emitter, Flow, present, rows, sequences, whole};
use crate::error::Result;
use crate::graph::{Attention, Axis, DType, MemoryKind, Op, Recurrence, Role, Sequences, ValueId};
use crate::import::transformer::plan::{Cache, Dims, Keys, Scores, Update, Width};

/// Up to this many new tokens, a sequence attends to a latent cache as it is, and does not widen it.
const MOST_ABSORBED_QUERIES: u64 = 8;
/// No kernel is said to move more elements than this, so that sums of bytes cannot overflow.
const MOST_TOUCHED: u64 = 1 << 56;

impl Emitter<'_> {
    /// This layer's cache, when generating. A step reads or writes only the entries that its sequences can see.
    pub(super) fn cache(&mut self, name: &str, x: &Flow, cache: &Cache) -> Result<Option<ValueId>> {
        let Some(step) = &self.build.step else { return Ok(None) };
        let read = x.batch.iter().fold(0u64, |total, group| {
            // Queries that each choose their own keys read more of them together, up to all that are held.
            let chosen = cache.read.entries(group.context).saturating_mul(group.queries);
            let entries = cache.length.unwrap_or(chosen.min(cache.held.entries(group.context)));
            total.saturating_add(group.count.saturating_mul(entries))
        });
        let entries = step.cached_length / cache.held.every;
        let held = cache.length.unwrap_or(self.build.cells.held(entries, cache.held.most));
        let dims = smallvec![
            Width::whole(step.cached_sequences.saturating_mul(held).max(1)),
            cache.width
        ];
        let value = match cache.is_shared {
            true => self.op(name, "SharedCache", Op::View, &[x.value], dims)?,
            false => self.op(name, "KeyValueCache", Op::Source(Role::State), &[], dims)?,
        };
        Ok(Some(self.kept(value, read.saturating_mul(cache.width.size))))
    }

    /// What a recurrence or a convolution keeps for each sequence. A step reads it and writes it back.
    pub(super) fn state(&mut self, name: &str, x: &Flow, width: Width, in_fp32: bool) -> Result<Option<ValueId>> {
        let Some(step) = &self.build.step else { return Ok(None) };
        let dtype = if in_fp32 { DType::Fp32 } else { self.architecture.dtype };
        let dims = smallvec![Width::whole(step.cached_sequences), width];
        let value = self.add(name, "RecurrentState", Op::Source(Role::State), &[], &[(dtype, dims)])?[0];
        Ok(Some(self.kept(
            value,
            sequences(&x.batch).saturating_mul(width.size).saturating_mul(2),
        )))
    }

    fn kept(&mut self, value: ValueId, touched: u64) -> ValueId {
        self.builder.graph[value].kind = MemoryKind::KvCache;
        self.builder.graph[value].touched = Some(touched.min(MOST_TOUCHED));
        value
    }

    fn kernel(&self, queries: &Flow, keys: Option<&Flow>, scores: &Scores) -> Attention {
        // An encoder-decoder's context counts its prompt too, so the keys of both its attentions are in its own.
        let other = keys.map_or(1, |keys| rows(&keys.batch) / sequences(&keys.batch).max(1));
        let seen = |&group: &Sequences| match scores.keys {
            Keys::Own => group,
            Keys::Other => Sequences {
                context: other,
                ..group
            },
            Keys::Fixed(context) => Sequences { context, ..group },
        };
        let batch: SmallVec<[Sequences; 1]> = queries.batch.iter().map(seen).collect();
        let window = match (scores.reach.every, scores.recent) {
            (1, 0) => scores.reach.most,
            // Compressed keys grow more slowly than the context, so each query is given the mean of their numbers.
            _ => {
                let keys = |group: &Sequences| {
                    let reached = scores
                        .reach
                        .entries(group.context - group.queries.min(group.context) / 2);
                    reached as f64 * group.count as f64 * group.queries as f64
                };
                Some(((batch.iter().map(keys).sum::<f64>() / rows(&batch) as f64) as u64 + scores.recent).max(1))
            }
        };
        Attention {
            batch,
            value_size: scores.value_size,
            causal: scores.causal,
            window,
            dropout: self.build.training && scores.dropout,
            ..Attention::new(
                whole(1, 1),
                scores.heads.into(),
                scores.kv_heads.into(),
                scores.key_size,
            )
        }
    }

    /// Queries, keys and values, then the rest. Keys and values that only a cache has are stood in for by a view.
    fn operands(&mut self, name: &str, x: &Flow, inputs: &[Option<Flow>], scores: &Scores) -> Result<Vec<ValueId>> {
        let mut operands = vec![x.value];
        for (input, side) in inputs[1..3].iter().zip(["keys", "values"]) {
            let mut width = Width::by_head(scores.kv_heads, scores.key_size);
            if self.width(x.value).axis == Axis::Whole {
                width.axis = Axis::Whole;
            }
            operands.push(match input {
                Some(flow) => flow.value,
                None => self.op(
                    &format!("{name}/{side}"),
                    "View",
                    Op::View,
                    &[x.value],
                    self.widened(x.value, width),
                )?,
            });
        }
        operands.extend(present(&inputs[3..]));
        Ok(operands)
    }

    pub(super) fn attention(
        &mut self,
        name: &str,
        x: &Flow,
        inputs: &[Option<Flow>],
        scores: &Scores,
    ) -> Result<ValueId> {
        let mut kernel = self.kernel(x, inputs[1].as_ref(), scores);
        let mut operands = self.operands(name, x, inputs, scores)?;
        let mut width = Width::by_head(scores.heads, scores.value_size);
        if self.width(x.value).axis == Axis::Whole {
            width.axis = Axis::Whole;
        }
        if let Some([key_size, value_size]) = scores.absorbed.filter(|_| self.build.step.is_some()) {
            // Decoding folds the up-projections into the queries, and attends to the compressed cache itself.
            let decodes = |group: &Sequences| {
                let is_short = group.queries <= MOST_ABSORBED_QUERIES && group.queries < group.context;
                // So does a prompt once an indexer chooses among its keys.
                group.queries == 1 || is_short || scores.reach.most.is_some_and(|most| group.context > most)
            };
            let (decoding, prompts): (SmallVec<_>, SmallVec<_>) = kernel.batch.iter().copied().partition(decodes);
            let absorbed = Attention {
                batch: decoding,
                kv_heads: 1,
                key_size,
                value_size,
                ..kernel.clone()
            };
            if prompts.is_empty() {
                kernel = absorbed;
            } else if !absorbed.batch.is_empty() {
                let decoded = self.attend_apart(name, &operands, absorbed, width)?;
                operands.splice(3.., [decoded]);
                kernel.batch = prompts;
            }
        }
        let dims = self.widened(x.value, width);
        self.op(name, "Attention", Op::Attention(Box::new(kernel)), &operands, dims)
    }

    /// A kernel of their own for the sequences of a mixed batch that decode.
    fn attend_apart(&mut self, name: &str, operands: &[ValueId], kernel: Attention, width: Width) -> Result<ValueId> {
        let dims = |width| -> Dims { smallvec![Width::whole(rows(&kernel.batch)), width] };
        let own = dims(self.width(operands[0]));
        let queries = self.op(&format!("{name}/decoding_rows"), "View", Op::View, &operands[..1], own)?;
        let (operands, dims) = ([&[queries; 3], &operands[3..]].concat(), dims(width));
        self.op(
            &format!("{name}/decoding"),
            "Attention",
            Op::Attention(Box::new(kernel)),
            &operands,
            dims,
        )
    }

    pub(super) fn select(
        &mut self,
        name: &str,
        x: &Flow,
        inputs: &[Option<Flow>],
        scores: &Scores,
        top: u64,
    ) -> Result<ValueId> {
        let kernel = self.kernel(x, None, scores);
        let pairs = |group: &Sequences| group.count as f64 * group.queries as f64 * kernel.mean_keys(group);
        let scored = (kernel.batch.iter().map(pairs).sum::<f64>() as u64).min(MOST_TOUCHED);
        let operands = self.operands(name, x, inputs, scores)?;
        // Engines score some queries at a time, so all scores pass through memory, but few are there at once.
        let dims = self.widened(x.value, Width::whole(top));
        let op = Op::Attention(Box::new(kernel));
        let logits = self.add(
            &format!("{name}/scores"),
            "Indexer",
            op,
            &operands,
            &[(DType::Fp32, dims.clone())],
        )?[0];
        self.builder.graph[logits].touched = Some(scored);
        Ok(self.add(name, "TopK", Op::Sort, &[logits], &[(DType::Int32, dims)])?[0])
    }

    pub(super) fn recurrence(&mut self, name: &str, x: &Flow, inputs: &[ValueId], update: &Update) -> Result<ValueId> {
        let kernel = Recurrence {
            batch: x.batch.iter().copied().collect(),
            rule: update.rule,
            heads: update.heads,
            key_size: update.key_size,
            value_size: update.value_size,
            chunk: update.chunk,
            backward: false,
        };
        self.op(
            name,
            "Recurrence",
            Op::Recurrence(Box::new(kernel)),
            inputs,
            self.dims(x.value),
        )
    }
}
