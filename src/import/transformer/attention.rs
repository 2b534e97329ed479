//! The attention block of a layer: grouped, windowed or latent, with its cache.

use smallvec::smallvec;

use super::architecture::Latent;
use super::emitter::Emitter;
use super::family::{Bias, QkNorm};
use crate::error::Result;
use crate::graph::{Attention, Axis, Func, MemoryKind, Movement, Op, Role, Sequences, ValueId};

impl Emitter<'_> {
    pub fn attention(&mut self, x: ValueId, window: Option<u64>) -> Result<ValueId> {
        let (model, dims) = (self.architecture, self.dims(x));
        let whole = Sequences {
            count: dims[0].0,
            queries: dims[1].0,
            context: dims[1].0,
        };
        let kernel = Attention {
            batch: self
                .build
                .step
                .as_ref()
                .map_or_else(|| smallvec![whole], |step| step.batch.clone()),
            causal: model.is_decoder(),
            window,
            dropout: self.build.training && model.attention_dropout,
            ..Attention::new(whole, model.labels.heads, model.labels.kv_heads, model.head_size)
        };
        let mixed = match model.latent {
            Some(latent) => self.latent_attention(x, latent, kernel)?,
            None => {
                let kv_width = (model.labels.kv_heads * model.head_size, Axis::KeyValueHeads);
                let mut inputs = self.queries_keys_values(x, kv_width.0)?;
                inputs.extend(self.cache(&kernel, (2 * kv_width.0, kv_width.1))?);
                self.op(
                    "scores",
                    "Attention",
                    Op::Attention(Box::new(kernel)),
                    &inputs,
                    self.dims(inputs[0]),
                )?
            }
        };
        self.linear(mixed, ("o", model.hidden, Axis::Whole), self.has_bias(Bias::Out))
    }

    fn queries_keys_values(&mut self, x: ValueId, kv_width: u64) -> Result<Vec<ValueId>> {
        let model = self.architecture;
        let targets = [
            ("q", model.labels.heads * model.head_size, Axis::Heads),
            ("k", kv_width, Axis::KeyValueHeads),
            ("v", kv_width, Axis::KeyValueHeads),
        ];
        let mut parts = self.project(x, &targets, self.has_bias(Bias::Qkv))?.to_vec();
        for (part, name) in parts.iter_mut().zip(["q_norm", "k_norm"]) {
            *part = match model.family.qk_norm {
                Some(QkNorm::Head) => self.norm_over(name, *part, (model.head_size, Axis::Whole))?,
                Some(QkNorm::Whole) => self.norm(name, *part)?,
                None => *part,
            };
        }
        if model.is_rotary && self.build.fused {
            let outputs = [parts[0], parts[1]].map(|part| (model.dtype, self.dims(part)));
            let rotated = self.add("rotary", "Rotary", Op::Map(Func::Rotary), &parts[..2], &outputs)?;
            parts[..2].copy_from_slice(&rotated);
        } else if model.is_rotary {
            (parts[0], parts[1]) = (
                self.spelled_rotary("q_rotary", parts[0])?,
                self.spelled_rotary("k_rotary", parts[1])?,
            );
        }
        Ok(parts)
    }

    /// `x * cos + rotate_half(x) * sin`
    fn spelled_rotary(&mut self, name: &str, x: ValueId) -> Result<ValueId> {
        let straight = self.map(&format!("{name}/cos"), "Rotary", Func::Mul, &[x])?;
        let turned = self.op(
            &format!("{name}/turn"),
            "Rotary",
            Op::Copy(Movement::Plain),
            &[x],
            self.dims(x),
        )?;
        let crossed = self.map(&format!("{name}/sin"), "Rotary", Func::Mul, &[turned])?;
        self.map(&format!("{name}/add"), "Rotary", Func::Add, &[straight, crossed])
    }

    /// This layer's cache, when generating. A step reads or writes only the keys that its sequences can see.
    fn cache(&mut self, kernel: &Attention, width: (u64, Axis)) -> Result<Option<ValueId>> {
        let Some(step) = &self.build.step else { return Ok(None) };
        let visible = |length: u64| length.min(kernel.window.unwrap_or(length));
        let tokens = step.cached_sequences.saturating_mul(visible(step.cached_length));
        let cache = self.op(
            "cache",
            "KeyValueCache",
            Op::Source(Role::State),
            &[],
            smallvec![(tokens, Axis::Whole), width],
        )?;
        let touched = step.batch.iter().fold(0u64, |total, group| {
            total.saturating_add(group.count.saturating_mul(visible(group.context)))
        });
        let value = &mut self.builder.graph[cache];
        (value.kind, value.touched) = (MemoryKind::KvCache, Some(touched.saturating_mul(width.0).min(1 << 56)));
        Ok(Some(cache))
    }

    fn latent_attention(&mut self, x: ValueId, latent: Latent, mut kernel: Attention) -> Result<ValueId> {
        let (heads, key_size) = (kernel.heads, kernel.key_size);
        let query_source = match latent.query_rank {
            Some(rank) => {
                let narrow = self.linear(x, ("q_down", rank, Axis::Whole), self.has_bias(Bias::Qkv))?;
                self.norm("q_norm", narrow)?
            }
            None => x,
        };
        let query = self.linear(query_source, ("q_up", heads * key_size, Axis::Heads), false)?;
        let down = self.project(
            x,
            &[
                ("kv_down", latent.kv_rank, Axis::Whole),
                ("k_rotary", latent.rotary_size, Axis::Whole),
            ],
            self.has_bias(Bias::Qkv),
        )?;
        let compressed = self.norm("kv_norm", down[0])?;
        let targets = [
            ("k_up", heads * (key_size - latent.rotary_size), Axis::Heads),
            ("v_up", heads * latent.value_size, Axis::Heads),
        ];
        let up = self.project(compressed, &targets, false)?;
        let key = self.op(
            "rotary",
            "Rotary",
            Op::Map(Func::Rotary),
            &[up[0], down[1]],
            self.dims(query),
        )?;

        let cached_width = latent.kv_rank + latent.rotary_size;
        let mut inputs = vec![query, key, up[1]];
        inputs.extend(self.cache(&kernel, (cached_width, Axis::Whole))?);
        kernel.value_size = latent.value_size;
        if self.build.step.is_some() && kernel.batch.iter().all(|group| group.queries == 1) {
            // Decoding folds the up-projections into the queries, and attends to the compressed cache itself.
            (kernel.kv_heads, kernel.key_size, kernel.value_size) = (1, cached_width, latent.kv_rank);
        }
        self.op(
            "scores",
            "Attention",
            Op::Attention(Box::new(kernel)),
            &inputs,
            self.dims(up[1]),
        )
    }
}
