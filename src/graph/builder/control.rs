//! Branches and loops: choosing an arm, deriving a trip count, and building the `Repeat`.

use super::{Builder, MOST_NODES, entry_for};
use crate::error::{Result, ensure};
use crate::graph::{Graph, Lowered, Node, Op, Repeat, Role, Tensor, ValueId, Values};

/// Trips that are followed one by one when the loop's counters do not move in even steps.
const MOST_FOLLOWED_TRIPS: u64 = 300;
/// Nodes that are lowered to compare the trips of one loop.
const MOST_COMPARED_NODES: usize = 30_000;
const MOST_TRIPS: u64 = 1 << 40;
/// Trips after which the state is taken to move evenly, if it does. The first may still settle a shape.
const SETTLING_TRIPS: usize = 4;

/// A loop as its file states it.
#[derive(Debug)]
pub struct Loop<'a> {
    /// The first values of the variables that each trip replaces.
    pub carried: &'a [ValueId],
    /// Outer values that the body only reads.
    pub captured: &'a [ValueId],
    /// The count, where the file gives it outright.
    pub count: Option<u64>,
    /// A count that the loop cannot exceed, for when its condition depends on data.
    pub bound: Option<u64>,
}

/// One trip, lowered from given values of the loop's variables.
#[derive(Debug)]
pub struct Trip {
    /// Whether the loop's condition holds on entry to this trip; `None` when that depends on data.
    pub runs: Option<bool>,
    /// The variables' next values, then any results that are stacked over the trips.
    pub outputs: Vec<ValueId>,
}

impl Trip {
    /// The answer for a state in which the condition fails. The body may be invalid there, and must not be lowered.
    pub fn stopped(carried: &[ValueId]) -> Self {
        Self {
            runs: Some(false),
            outputs: carried.to_vec(),
        }
    }
}

type State = Vec<Tensor>;

/// Lowers the body on demand, each time into a builder of its own.
struct Prober<'a, F> {
    parent: &'a Builder,
    name: &'a str,
    captured: State,
    lower: F,
}

struct Probe {
    builder: Builder,
    runs: Option<bool>,
    next: State,
    work: f64,
}

/// What the trips of a loop come to.
struct Survey {
    /// The trip that stands for all.
    costliest: Builder,
    results: State,
    /// What that assumes.
    notes: Vec<String>,
}

fn differs(work: f64, other: f64) -> bool {
    (work - other).abs() > 0.01 * work
}

impl<F: FnMut(&mut Builder, &[ValueId]) -> Result<Trip>> Prober<'_, F> {
    fn probe(&mut self, state: &[Tensor]) -> Result<Probe> {
        let mut builder = self.parent.child()?;
        for (index, tensor) in state.iter().chain(&self.captured).enumerate() {
            let node = Node::named(format!("{}/argument_{index}", self.name), "Argument");
            builder.source(node, Role::Argument, tensor.clone())?;
        }
        let arguments = builder.graph.inputs.clone();
        let trip = (self.lower)(&mut builder, &arguments)?;
        ensure!(
            trip.outputs.len() >= state.len(),
            "the loop's body returns fewer values than it takes"
        );
        let next = trip.outputs[..state.len()]
            .iter()
            .map(|&value| builder.tensor(value).clone())
            .collect();
        builder.graph.inputs = arguments;
        builder.graph.outputs = trip.outputs;
        Ok(Probe {
            work: builder.graph.weight_of_work(),
            builder,
            runs: trip.runs,
            next,
        })
    }

    fn runs_from(&mut self, state: &[Tensor]) -> Option<bool> {
        self.probe(state).ok()?.runs
    }

    /// Follows the loop from `states[0]`, recording the state before each trip.
    fn derive_count(&mut self, states: &mut Vec<State>) -> Result<Option<u64>> {
        for trip in 0..MOST_FOLLOWED_TRIPS {
            let probe = self.probe(&states[trip as usize])?;
            match probe.runs {
                Some(true) => states.push(probe.next),
                Some(false) => return Ok(Some(trip)),
                None => return Ok(None),
            }
            if states.len() == SETTLING_TRIPS
                && let Some(count) = self.bisect(states)
            {
                return Ok(Some(count));
            }
        }
        Ok(None)
    }

    /// Lowers the first trips and the last. Where they differ, or hold a branch, it follows as many as it can afford.
    fn survey(&mut self, mut states: Vec<State>, count: u64) -> Result<Survey> {
        let budget = (self.parent.lowered_nodes() + MOST_COMPARED_NODES).min(MOST_NODES / 4);
        let mut costliest = self.probe(&states[0])?;
        if count <= 1 {
            let results = if count == 0 {
                states.swap_remove(0)
            } else {
                costliest.next
            };
            return Ok(Survey {
                costliest: costliest.builder,
                results,
                notes: Vec::new(),
            });
        }
        let (mut works, mut has_branch) = (vec![costliest.work], costliest.builder.has_decided);
        let (first_next, mut is_steady) = (costliest.next.clone(), true);
        states.extend((states.len() == 1).then(|| first_next.clone()));
        for trip in 1..(count - 1).min(MOST_FOLLOWED_TRIPS) as usize {
            let is_settled = trip + 1 >= SETTLING_TRIPS;
            let is_plain = is_steady && !has_branch && !has_uneven_sizes(&states);
            if is_settled && (is_plain || self.parent.lowered_nodes() > budget) {
                break;
            }
            let probe = self.probe(&states[trip])?;
            // A count from the user may outlast the loop's own condition.
            if probe.runs == Some(false) {
                states.extend((states.len() == trip + 1).then_some(probe.next));
                break;
            }
            states.extend((states.len() == trip + 1).then(|| probe.next.clone()));
            is_steady &= !differs(works[0], probe.work);
            has_branch |= probe.builder.has_decided;
            works.push(probe.work);
            if probe.work > costliest.work {
                costliest = probe;
            }
        }
        let last = self.probe(&state_before(&states, count - 1))?;
        let results = if last.runs == Some(false) {
            first_next
        } else {
            last.next.clone()
        };
        if last.runs != Some(false) {
            works.push(last.work);
            if last.work >= costliest.work {
                costliest = last;
            }
        }

        let (mut notes, seen) = (Vec::new(), works.len() as u64);
        let is_uneven = works.iter().any(|&work| differs(costliest.work, work));
        if is_uneven && seen == count {
            let excess = costliest.work * count as f64 / works.iter().sum::<f64>();
            notes.push(format!(
                "the loop's work changes from trip to trip; each is priced as the costliest, {excess:.2} times the mean"
            ));
        } else if is_uneven || (has_branch && seen < count) {
            notes.push(format!(
                "the loop's work may change from trip to trip; each is priced as the costliest of {seen} that were \
                 tried"
            ));
        }
        if count > states.len() as u64 && has_uneven_sizes(&states) {
            let followed = states.len() - 1;
            notes.push(format!(
                "a size changes unevenly and is kept as it is after {followed} trips, so memory may be higher"
            ));
        }
        Ok(Survey {
            costliest: costliest.builder,
            results,
            notes,
        })
    }

    /// Finds the first trip that does not run, when the counters move in even steps.
    fn bisect(&mut self, states: &[State]) -> Option<u64> {
        let (mut running, mut stopped) = (states.len() as u64 - 2, states.len() as u64 - 1);
        while self.runs_from(&state_before(states, stopped))? {
            (running, stopped) = (stopped, Some(stopped * 2).filter(|&trip| trip <= MOST_TRIPS)?);
        }
        while stopped - running > 1 {
            let middle = running + (stopped - running) / 2;
            *if self.runs_from(&state_before(states, middle))? {
                &mut running
            } else {
                &mut stopped
            } = middle;
        }
        Some(stopped)
    }
}

/// Whether a size moves in a way that [`state_before`] cannot continue.
fn has_uneven_sizes(states: &[State]) -> bool {
    let [.., first, second, third] = states else {
        return false;
    };
    let is_uneven = |((a, b), c): ((&Tensor, &Tensor), &Tensor)| {
        a.shape
            .iter()
            .zip(&b.shape)
            .zip(&c.shape)
            .any(|((&a, &b), &c)| a + c != 2 * b)
    };
    first.iter().zip(second).zip(third).any(is_uneven)
}

/// The state before a trip: as recorded, or continued from the last three. A number that does not move in even steps
/// becomes unknown.
fn state_before(states: &[State], trip: u64) -> State {
    let ([.., first, second, third], None) = (states, states.get(trip as usize)) else {
        return states[(trip as usize).min(states.len() - 1)].clone();
    };
    let ahead = (trip - (states.len() as u64 - 1)) as f64;
    let continued = |a: f64, b: f64, c: f64| if b - a == c - b { c + (c - b) * ahead } else { f64::NAN };
    let advance = |((a, b), c): ((&Tensor, &Tensor), &Tensor)| {
        let mut tensor = Tensor {
            literal: None,
            ..c.clone()
        };
        for ((dim, &a), &b) in tensor.shape.iter_mut().zip(&a.shape).zip(&b.shape) {
            let size = continued(a as f64, b as f64, *dim as f64);
            *dim = if size.is_nan() { *dim } else { size as u64 };
        }
        match (&a.literal, &b.literal, &c.literal) {
            (Some(a), Some(b), Some(c)) => tensor.holding(|| {
                a.iter()
                    .zip(b.iter())
                    .zip(c.iter())
                    .map(|((&a, &b), &c)| continued(a, b, c))
            }),
            _ => tensor,
        }
    };
    first.iter().zip(second).zip(third).map(advance).collect()
}

impl Builder {
    fn state(&self, values: &[ValueId]) -> State {
        values.iter().map(|&value| self.tensor(value).clone()).collect()
    }

    /// The number of trips for which `lower` reports that the loop runs, unless that depends on data.
    pub fn count_trips(
        &self,
        spec: &Loop<'_>,
        lower: impl FnMut(&mut Builder, &[ValueId]) -> Result<Trip>,
    ) -> Result<Option<u64>> {
        Prober {
            parent: self,
            name: "",
            captured: self.state(spec.captured),
            lower,
        }
        .derive_count(&mut vec![self.state(spec.carried)])
    }

    /// Appends a loop as one `Repeat`. `lower` builds one trip from the carried values followed by the captured ones;
    /// it is called several times. Returns the variables' last values, then the stacked results.
    pub fn repeat(
        &mut self,
        node: Node,
        spec: &Loop<'_>,
        lower: impl FnMut(&mut Builder, &[ValueId]) -> Result<Trip>,
    ) -> Result<Values> {
        let name = node.name.to_string();
        let mut prober = Prober {
            parent: self,
            name: &name,
            captured: self.state(spec.captured),
            lower,
        };
        let mut states = vec![self.state(spec.carried)];
        let named = entry_for(&self.assumptions.trips, &name);
        let known = match named.or(spec.count) {
            Some(count) => Some(count),
            None => prober.derive_count(&mut states)?,
        };
        let for_all = entry_for(&self.assumptions.trips, "").filter(|_| known.is_none());
        let within_bound = |count: u64| spec.bound.map_or(count, |bound| bound.min(count));
        let count = known.or(for_all.map(within_bound)).or(spec.bound).unwrap_or(1);
        ensure!(
            count <= MOST_TRIPS,
            "a loop of {count} trips is too long",
            help("give its real count with --trips {name}=N")
        );
        let Survey {
            costliest,
            mut results,
            mut notes,
        } = prober.survey(states, count)?;
        let body = self.adopt(costliest);

        self.loops.push((name.clone(), for_all.is_some()));
        match (known.or(for_all), spec.bound) {
            (None, bound) => {
                let assumed = if bound.is_some() {
                    format!("its limit of {count}")
                } else {
                    "1".to_owned()
                };
                let help = format!("set it with --trips {name}=N");
                notes.insert(
                    0,
                    format!("the trip count depends on data, and is taken as {assumed}; {help}"),
                );
            }
            (Some(_), Some(bound)) if for_all.or(named).is_some_and(|given| given > bound) => {
                notes.insert(
                    0,
                    format!("--trips is past the loop's own limit of {bound}; {count} trips are simulated"),
                );
            }
            _ => {}
        }
        if !notes.is_empty() {
            self.guesses.add(&name, notes.join("; also, "));
        }
        if known.is_none() {
            results.iter_mut().for_each(|tensor| tensor.literal = None);
        }
        results.extend(body.outputs[spec.carried.len()..].iter().map(|&output| {
            let each = &body[output];
            Tensor {
                dynamic: each.dynamic,
                ..each.with_shape([&[count], &each.shape[..]].concat())
            }
        }));
        let repeat = Repeat {
            count,
            carried: spec.carried.len(),
            layers: false,
            body,
        };
        self.add(
            node,
            &[spec.carried, spec.captured].concat(),
            Lowered::many(Op::Repeat(Box::new(repeat)), results),
        )
    }

    /// The value of a branch's condition, unless it depends on data.
    pub fn decided(&mut self, branch: &str, condition: ValueId) -> Option<f64> {
        let number = self.tensor(condition).number()?;
        if self.tensor(condition).dynamic {
            if self.assumptions.open_branches.iter().any(|open| open == branch) {
                return None;
            }
            self.sized_branches.push((branch.to_owned(), number));
        }
        self.has_decided = true;
        Some(number)
    }

    /// Picks the arm of a branch whose condition depends on data: the one with the most work, as a guess.
    /// `lower(builder, arm, arguments)` builds one arm on trial; the caller then inlines the arm that is returned.
    pub fn costliest_arm(
        &mut self,
        name: &str,
        arms: usize,
        arguments: &[ValueId],
        mut lower: impl FnMut(&mut Builder, usize, &[ValueId]) -> Result<()>,
    ) -> Result<usize> {
        let (mut best, mut failure) = (None::<(f64, usize)>, None);
        for arm in 0..arms {
            match self.trial(arguments, |builder, arguments| lower(builder, arm, arguments)) {
                Ok((graph, ())) if best.is_none_or(|(most, _)| graph.weight_of_work() > most) => {
                    best = Some((graph.weight_of_work(), arm));
                }
                Ok(_) => {}
                // An arm may be valid only for sizes that would not have chosen it.
                Err(error) => failure = Some(error),
            }
        }
        self.guesses.add(
            name,
            "the branch that is taken depends on data; the costliest one is simulated",
        );
        best.map(|(_, arm)| arm)
            .ok_or_else(|| failure.unwrap_or_else(|| crate::error::error!("the branch has no arms")))
    }

    /// Lowers something into a graph of its own, from copies of `arguments`, and leaves this graph as it is.
    pub fn trial<T>(
        &self,
        arguments: &[ValueId],
        lower: impl FnOnce(&mut Builder, &[ValueId]) -> Result<T>,
    ) -> Result<(Graph, T)> {
        let mut builder = self.child()?;
        for &argument in arguments {
            builder.source(
                Node::named("argument", "Argument"),
                Role::Argument,
                self.tensor(argument).clone(),
            )?;
        }
        let arguments = builder.graph.inputs.clone();
        let result = lower(&mut builder, &arguments)?;
        Ok((builder.graph, result))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::{Assumptions, DType, Func, rules};

    /// `i = 1; while i < limit { i = func(i, 3); x = concat(x, row) }`
    fn count_up(builder: &mut Builder, func: Func, limit: Tensor) -> (u64, Tensor) {
        let mut constant = |tensor| {
            builder
                .source(Node::named("c", "Const"), Role::Constant, tensor)
                .unwrap()
        };
        let carried = [
            constant(Tensor::scalar(DType::Int64, 1.0)),
            constant(Tensor::new(DType::Fp32, [0, 8])),
        ];
        let captured = [
            limit,
            Tensor::scalar(DType::Int64, 3.0),
            Tensor::new(DType::Fp32, [1, 8]),
        ]
        .map(constant);
        let spec = Loop {
            carried: &carried,
            captured: &captured,
            count: None,
            bound: None,
        };
        let outputs = builder
            .repeat(Node::named("loop", "While"), &spec, |body, values| {
                let [i, x, limit, step, row] = [0, 1, 2, 3, 4].map(|index| body.tensor(values[index]).clone());
                let runs = rules::map(Func::Less, &[&i, &limit])?.outputs[0]
                    .number()
                    .map(|holds| holds != 0.0);
                let next = body.add(Node::named("i", "Op"), &[values[0]], rules::map(func, &[&i, &step])?)?[0];
                let longer = body.add(Node::named("x", "Concat"), &[values[1]], rules::concat(&[&x, &row], 0)?)?[0];
                Ok(Trip {
                    runs,
                    outputs: vec![next, longer],
                })
            })
            .unwrap();
        (
            builder.graph[builder.last().unwrap()].repeat().unwrap().count,
            builder.tensor(outputs[1]).clone(),
        )
    }

    #[test]
    fn even_steps_are_counted_without_walking_them() {
        let (count, grown) = count_up(
            &mut Builder::default(),
            Func::Add,
            Tensor::scalar(DType::Int64, 3_000_001.0),
        );
        assert_eq!((count, &grown.shape[..]), (1_000_000, &[1_000_000, 8][..]));
    }

    #[test]
    fn uneven_steps_are_walked() {
        // 1, 3, 9, 27, 81, 243 and 729 are under 1000.
        assert_eq!(
            count_up(&mut Builder::default(), Func::Mul, Tensor::scalar(DType::Int64, 1000.0)).0,
            7
        );
    }

    /// A loop over a counter from 0 and a vector of one element. `step` gets the counter's value and the vector.
    fn stepping(
        builder: &mut Builder,
        (count, bound): (Option<u64>, Option<u64>),
        step: impl Fn(&mut Builder, f64, ValueId) -> ValueId,
    ) -> Vec<u64> {
        let carried = [
            builder.given("i", Role::Constant, Tensor::scalar(DType::Int64, 0.0)),
            builder.input("x", 1),
        ];
        let trip = |body: &mut Builder, values: &[ValueId]| {
            let index = body.tensor(values[0]).number().unwrap();
            let next = body.given("next", Role::Constant, Tensor::scalar(DType::Int64, index + 1.0));
            Ok(Trip {
                runs: None,
                outputs: vec![next, step(body, index, values[1])],
            })
        };
        let spec = Loop {
            carried: &carried,
            captured: &[],
            count,
            bound,
        };
        let outputs = builder.repeat(Node::named("loop", "While"), &spec, trip).unwrap();
        builder.tensor(outputs[1]).shape.to_vec()
    }

    fn guess(builder: Builder) -> String {
        builder
            .guesses
            .into_vec()
            .pop()
            .map(|guess| guess.message)
            .unwrap_or_default()
    }

    #[test]
    fn work_on_some_middle_trips_is_seen() {
        let mut builder = Builder::default();
        stepping(&mut builder, (Some(100), None), |body, index, x| {
            let holds = body.given(
                "holds",
                Role::Constant,
                Tensor::scalar(DType::Bool, f64::from(index % 10.0 == 5.0)),
            );
            if body.decided("if", holds) == Some(1.0) {
                body.kernel("rare", &[x], 1)
            } else {
                x
            }
        });
        assert!(builder.graph.weight_of_work() > 0.0);
        // One trip in ten does any work.
        assert!(guess(builder).contains("10.00 times the mean"));
    }

    #[test]
    fn a_size_that_grows_unevenly_is_followed_or_else_a_guess() {
        let doubling = |body: &mut Builder, _, x| body.kernel("twice", &[x], (2 * body.tensor(x).shape[0]).min(1024));
        assert_eq!(stepping(&mut Builder::default(), (Some(50), None), doubling), [1024]);
        let mut builder = Builder::default();
        let squares = |body: &mut Builder, index: f64, x| body.kernel("square", &[x], (index * index) as u64);
        stepping(&mut builder, (Some(1000), None), squares);
        assert!(guess(builder).contains("memory may be higher"));
    }

    #[test]
    fn trips_for_all_loops_stop_at_the_limit_of_each() {
        let mut builder = Builder::new(Assumptions {
            trips: vec![(String::new(), 1000)],
            ..Default::default()
        });
        stepping(&mut builder, (None, Some(10)), |_, _, x| x);
        assert_eq!(builder.graph[builder.last().unwrap()].repeat().unwrap().count, 10);
        assert!(guess(builder).contains("limit of 10"));
    }

    #[test]
    fn a_count_that_depends_on_data_is_a_guess_until_it_is_given() {
        let mut builder = Builder::default();
        assert_eq!(count_up(&mut builder, Func::Add, Tensor::new(DType::Int64, [])).0, 1);
        assert!(builder.guesses.has("loop"));
        let mut builder = Builder::new(Assumptions {
            trips: vec![("loop".into(), 50)],
            ..Default::default()
        });
        assert_eq!(count_up(&mut builder, Func::Add, Tensor::new(DType::Int64, [])).0, 50);
    }
}
