//! Operations that make or read weights: tables, projections, norms, and the routing around experts.

use compact_str::{CompactString, format_compact};

use super::operations::chosen;
use super::{Traced, Tracer, inputs_of, joined, term_of};
use crate::error::{Result, ensure};
use crate::graph::{Axis, GroupLimit, NormKind, Part};
use crate::import::transformer::formula::{Arguments, Data, Term};
use crate::import::transformer::plan::{Action, Dims, Weight, Width};

const MOST_EXPERTS: u64 = 1 << 16;

/// A projection that has no input yet.
#[derive(Debug)]
pub struct Matrix {
    name: CompactString,
    stored_as: CompactString,
    width: Width,
    part: Part,
    has_bias: bool,
    experts: Option<u64>,
    /// Each of this many groups of outputs reads its own share of the inputs.
    groups: u64,
}

/// A weight's names: in the graph, and within its module of the checkpoint.
struct Naming<'n> {
    name: &'n str,
    stored_as: &'n str,
    part: Part,
    is_bias: bool,
}

/// A limit among more groups of experts than this is passed over.
const MOST_GROUPS: u64 = 1024;

impl<'a> Tracer<'a> {
    fn add_weight(&mut self, naming: Naming<'_>, dims: Dims) -> Result<Traced> {
        let shared = self.module.shared.clone();
        if let Some((weights, used)) = shared.as_ref().and_then(|name| self.draft.shared.get_mut(name)) {
            *used += 1;
            if let Some(&weight) = weights.get(*used - 1) {
                ensure!(
                    dims.last() == Some(&weight.width),
                    "shared modules differ in their weights"
                );
                return Ok(weight);
            }
        }
        ensure!(
            shared.is_none() || !self.draft.is_layer,
            "each of the layers has weights of its own, so use `loop` for modules that share theirs"
        );
        let (rows, width) = (dims[0], dims[dims.len() - 1]);
        let weight = Weight {
            dims,
            tower: self.module.tower,
            stored_as: joined(&self.module.stored_as, '.', naming.stored_as),
            is_bias: naming.is_bias,
        };
        let name = format_compact!("{}.{}", naming.name, if naming.is_bias { "bias" } else { "weight" });
        let name = self.unique(&name);
        let traced = Traced {
            rows: Some(rows),
            ..self.push(name, naming.part, Action::Weight(weight), &[], &[width])?[0]
        };
        if let Some(name) = shared {
            self.draft.shared.entry(name).or_default().0.push(traced);
        }
        Ok(traced)
    }

    pub(super) fn weight(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let (name, stored_as, experts) = (given.take("name"), given.named("stored"), given.named("experts"));
        let naming = Naming {
            name: name.text()?,
            stored_as: stored_as.text_or(name.text()?)?,
            part: self.part(given)?,
            is_bias: given.named("bias").holds(),
        };
        let mut dims = Dims::from_iter(experts.optional_size()?.map(|count| Width::new(count, Axis::Experts)));
        for size in given.rest() {
            dims.push(size.width()?);
        }
        ensure!((1..=3).contains(&dims.len()), "a weight has one, two or three sizes");
        Ok(Data::Tensor(self.add_weight(naming, dims)?).into())
    }

    pub(super) fn lookup(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let [ids, table] = [given.take("ids").tensor()?, given.take("table").tensor()?];
        let (name, part) = (given.take("name"), self.part(given)?);
        let inputs = [Some(ids.slot), Some(table.slot)];
        self.step_of(part, name.text_or("tokens")?, Action::Lookup, &inputs, &[table.width])
    }

    pub(super) fn matrix(&self, given: &mut Arguments<'a>) -> Result<Matrix> {
        let name = given.take("name");
        Ok(Matrix {
            name: name.text()?.into(),
            width: given.take("width").width()?,
            has_bias: given.take("bias").holds(),
            stored_as: given.named("stored").text_or(name.text()?)?.into(),
            part: self.part(given)?,
            experts: given.named("experts").optional_size()?,
            groups: given.named("groups").optional_size()?.unwrap_or(1),
        })
    }

    /// A matrix that is `none` gives `none`.
    pub(super) fn project_all(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let (x, is_joined) = (given.take("x").tensor()?, given.named("joined").holds());
        let terms = given.rest();
        let mut matrices = Vec::new();
        for term in terms.iter().filter(|term| !term.is_none()) {
            let Data::Matrix(matrix) = &term.data else {
                return Err(term.unfit("a matrix"));
            };
            matrices.push(&**matrix);
        }
        ensure!(!matrices.is_empty(), "`project` is given no matrix");
        let results = self.project(x, &matrices, is_joined)?;
        let mut results = if matrices.len() == 1 {
            vec![results]
        } else {
            results.items().collect()
        }
        .into_iter();
        let placed = terms
            .iter()
            .map(|term| (!term.is_none()).then(|| results.next()).flatten().unwrap_or_default());
        Ok(Data::List(placed.collect()).into())
    }

    pub(super) fn project(&mut self, x: Traced, matrices: &[&Matrix], is_joined: bool) -> Result<Term<'a>> {
        let (mut inputs, mut biases, mut targets) = (vec![Some(x.slot)], Vec::new(), Vec::new());
        for matrix in matrices {
            let name = self.unique(&matrix.name);
            let experts = matrix.experts.map(|count| Width::new(count, Axis::Experts));
            ensure!(
                matrix.experts.is_none_or(|count| count == self.plan.labels.experts),
                "a matrix has other experts than `dispatch` deals tokens to"
            );
            let rows = match matrix.groups {
                1 => x.width,
                groups => Width::whole(x.width.size.div_ceil(groups)),
            };
            let naming = |is_bias| Naming {
                name: &name,
                stored_as: &matrix.stored_as,
                part: matrix.part,
                is_bias,
            };
            let dims = |rest: &[Width]| experts.iter().chain(rest).copied().collect();
            inputs.push(Some(self.add_weight(naming(false), dims(&[rows, matrix.width]))?.slot));
            biases.push(
                matrix
                    .has_bias
                    .then(|| self.add_weight(naming(true), dims(&[matrix.width])))
                    .transpose()?,
            );
            targets.push((name, matrix.width));
        }
        inputs.extend(biases.iter().map(|bias| bias.map(|bias| bias.slot)));
        let widths: Vec<Width> = matrices.iter().map(|matrix| matrix.width).collect();
        let action = Action::Project { targets, is_joined };
        Ok(term_of(&self.push(
            "".into(),
            matrices[0].part,
            action,
            &inputs,
            &widths,
        )?))
    }

    /// The product with a table that has a row for each result.
    pub(super) fn unembed(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let terms = [given.take("x"), given.take("table"), given.take("bias")];
        let table = terms[1].tensor()?;
        let width = table.rows.ok_or_else(|| terms[1].unfit("a weight"))?;
        ensure!(
            terms[0].tensor()?.width.size == table.width.size,
            "the table has another width than the rows"
        );
        let action = Action::Project {
            targets: vec![(self.unique("logits"), width)],
            is_joined: true,
        };
        Ok(term_of(&self.push(
            "".into(),
            Part::Head,
            action,
            &inputs_of(&terms)?,
            &[width],
        )?))
    }

    pub(super) fn normalize(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let x = given.take("x").tensor()?;
        let name = self.unique(given.take("name").text_or("norm")?);
        let kinds = [("rms", NormKind::Rms), ("layer", NormKind::Layer)];
        let kind = chosen("kind of norm", &given.named("kind"), &kinds)?.unwrap_or(NormKind::Rms);
        let columns = given.named("columns").optional_size()?.map_or(x.width, Width::whole);
        ensure!(columns.size <= x.width.size, "a norm spans more than its rows");
        let scales = if given.named("each").holds() { x.width } else { columns };
        let (weight, bias) = (given.named("weight"), given.named("bias").holds());
        let mut inputs = vec![Some(x.slot)];
        for (is_there, is_bias) in [(weight.is_none() || weight.holds(), false), (bias, true)] {
            let naming = Naming {
                name: &name,
                stored_as: &name,
                part: Part::Norm,
                is_bias,
            };
            if is_there {
                inputs.push(Some(self.add_weight(naming, Dims::from_slice(&[scales]))?.slot));
            }
        }
        let action = Action::Norm {
            kind,
            columns: columns.size,
        };
        Ok(term_of(&self.push(name, Part::Norm, action, &inputs, &[x.width])?))
    }

    /// Gives the routed rows, and what `combine` needs to merge them again.
    pub(super) fn dispatch(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let [x, scores] = [given.take("x").tensor()?, given.take("scores").tensor()?];
        let (experts, top) = (given.take("experts").size()?, given.take("top").size()?);
        ensure!(
            top <= experts && experts <= MOST_EXPERTS,
            "a token cannot choose {top} of {experts} experts",
            help("check `num_experts_per_tok`")
        );
        let labels = &mut self.plan.labels;
        ensure!(
            labels.experts == 0 || (labels.experts, labels.experts_per_token) == (experts, top),
            "the layers differ in their numbers of experts",
            help("simulate a config in which they have one number")
        );
        (labels.experts, labels.experts_per_token) = (experts, top);
        let count = |term: Term<'_>| term.count().unwrap_or(0);
        let (groups, per_token) = (count(given.named("groups")), count(given.named("top_groups")));
        let limits = groups <= MOST_GROUPS && (1..groups).contains(&per_token) && experts.is_multiple_of(groups);
        labels.group_limit =
            (limits && experts / groups * per_token >= top).then_some(GroupLimit { groups, per_token });
        let name = self.unique("dispatch");
        let (inputs, widths) = (
            [Some(x.slot), Some(scores.slot)],
            [x.width, Width::whole(top), Width::whole(top)],
        );
        let results = self.push(name, Part::Router, Action::Dispatch { top }, &inputs, &widths)?;
        Ok(Data::List([term_of(&results[..1]), term_of(&[x, results[1], results[2]])].into()).into())
    }

    pub(super) fn combine(&mut self, given: &mut Arguments<'a>) -> Result<Term<'a>> {
        let (answers, choice) = (given.take("answers"), given.take("choice"));
        let terms = [choice.item(0), answers, choice.item(1), choice.item(2)];
        terms.iter().try_for_each(|term| term.tensor().map(drop))?;
        self.step_of(
            Part::Router,
            "combine",
            Action::Combine,
            &inputs_of(&terms)?,
            &[terms[1].tensor()?.width],
        )
    }
}
