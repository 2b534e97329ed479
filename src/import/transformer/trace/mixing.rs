//! Operations that mix tokens: attention and recurrences, with what they keep between steps.

use super::operations::chosen;
use super::{Tracer, inputs_of};
use crate::error::{Result, ensure};
use crate::graph::{Axis, Part, StateRule, Tower};
use crate::import::transformer::formula::{Arguments, Data, Term};
use crate::import::transformer::plan::{Action, Cache, Keys, Reach, Scores, Update, Width};

const RULES: [(&str, StateRule); 3] = [
    ("diagonal", StateRule::Diagonal),
    ("additive", StateRule::Additive),
    ("delta", StateRule::Delta),
];
/// Tokens that a chunked kernel takes at once, where the config does not say.
const USUAL_CHUNK: u64 = 64;

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

fn head_count(term: &Term<'_>) -> Result<u16> {
    u16::try_from(term.size()?).map_err(|_| term.unfit("at most 65,535 heads"))
}

fn read_reach(given: &mut Arguments<'_>) -> Result<Reach> {
    Ok(Reach {
        every: given.named("every").optional_size()?.unwrap_or(1),
        most: given.named("window").optional_size()?,
    })
}

fn read_scores(given: &mut Arguments<'_>) -> Result<Scores> {
    let (heads, kv_heads) = (
        head_count(&given.named("heads"))?,
        head_count(&given.named("kv_heads"))?,
    );
    ensure!(
        heads.is_multiple_of(kv_heads),
        "{heads} heads do not share {kv_heads} key/value heads evenly",
        help("check `num_key_value_heads`")
    );
    let key_size = given.named("size").size()?;
    let (keys, absorbed) = (given.named("keys"), given.named("absorbed"));
    Ok(Scores {
        heads,
        kv_heads,
        key_size,
        value_size: given.named("value_size").optional_size()?.unwrap_or(key_size),
        causal: given.named("causal").holds(),
        dropout: given.named("dropout").holds(),
        reach: read_reach(given)?,
        recent: given.named("recent").optional_size()?.unwrap_or(0),
        keys: match keys.data {
            Data::Text(_) => chosen("kind of keys", &keys, &[("other", Keys::Other)])?.unwrap_or(Keys::Own),
            _ => keys.optional_size()?.map_or(Keys::Own, Keys::Fixed),
        },
        absorbed: match absorbed.holds() {
            true => Some([absorbed.item(0).size()?, absorbed.item(1).size()?]),
            false => None,
        },
    })
}

impl<'a> Tracer<'a> {
    /// Tensor parallelism must divide the heads of every layer; other towers are padded where it does not.
    fn count_heads(&mut self, heads: u64, kv_heads: Option<u64>) {
        if self.module.tower == Tower::Text || !self.plan.reads_tokens {
            let labels = &mut self.plan.labels;
            labels.heads = greatest_common_divisor(labels.heads, heads);
            labels.kv_heads = labels.kv_heads.max(kv_heads.unwrap_or(0));
        }
    }

    pub(super) fn cache(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let (x, width) = (given.take("x").tensor()?, given.take("width").width()?);
        let held = read_reach(given)?;
        let cache = Cache {
            width,
            held,
            read: Reach {
                most: given.named("reads").optional_size()?.or(held.most),
                ..held
            },
            length: given.named("length").optional_size()?,
            is_shared: given.named("shared").holds(),
        };
        self.plan.window = self.plan.window.or(held.most);
        self.step_of(
            Part::Attention,
            "cache",
            Action::Cache(cache),
            &[Some(x.slot)],
            &[width],
        )
    }

    pub(super) fn state(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let (x, channels) = (given.take("x").tensor()?, given.take("channels").width()?);
        let width = Width::new(channels.size.saturating_mul(given.take("each").size()?), channels.axis);
        let in_fp32 = given.named("fp32").holds();
        self.step_of(
            Part::Mixing,
            "state",
            Action::State { width, in_fp32 },
            &[Some(x.slot)],
            &[width],
        )
    }

    pub(super) fn attend(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let (scores, inputs) = (read_scores(given)?, given.rest());
        ensure!(inputs.len() >= 3, "`attend` takes queries, keys and values");
        let mut width = Width::by_head(scores.heads, scores.value_size);
        match inputs[0].tensor()?.width.axis {
            Axis::Whole => width.axis = Axis::Whole,
            _ => self.count_heads(scores.heads.into(), Some(scores.kv_heads.into())),
        }
        self.step_of(
            Part::Attention,
            "scores",
            Action::Attention(scores),
            &inputs_of(&inputs)?,
            &[width],
        )
    }

    pub(super) fn select(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let top = given.named("top").size()?;
        let scores = Scores {
            value_size: 0,
            ..read_scores(given)?
        };
        let inputs = given.rest();
        ensure!(
            inputs.len() >= 3,
            "`select` takes queries, keys and the weights of the heads"
        );
        inputs[0].tensor()?;
        let action = Action::Select { scores, top };
        self.step_of(
            Part::Attention,
            "select",
            action,
            &inputs_of(&inputs)?,
            &[Width::whole(top)],
        )
    }

    /// Its result is as wide as its first input, the values.
    pub(super) fn recur(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let rule = given.take("rule");
        let rule = chosen("rule", &rule, &RULES)?.ok_or_else(|| rule.unfit("a rule"))?;
        let (heads, key_size) = (given.named("heads").size()?, given.named("size").size()?);
        let chunk = given.named("chunk").optional_size()?.unwrap_or(USUAL_CHUNK);
        let inputs = given.rest();
        let width = inputs.first().cloned().unwrap_or_default().tensor()?.width;
        let update = Update {
            rule,
            heads,
            key_size,
            value_size: width.size.div_ceil(heads),
            chunk,
        };
        self.count_heads(heads, None);
        self.plan.guesses.add(
            "recurrence",
            "the kernels of linear attention and state-space layers are priced from their arithmetic and traffic, \
             and have not been compared with measurements",
        );
        self.step_of(
            Part::Attention,
            "recurrence",
            Action::Recurrence(update),
            &inputs_of(&inputs)?,
            &[width],
        )
    }
}
