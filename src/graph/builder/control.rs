//! Branches and loops: choosing an arm, deriving a trip count, and building the `Repeat`.

use super::{Builder, entry_for};
use crate::error::{Result, ensure};
use crate::graph::{Graph, Lowered, Node, Op, Repeat, Role, Tensor, ValueId, Values};

/// Trips that are followed one by one when the loop's counters do not move in even steps.
const MOST_FOLLOWED_TRIPS: u64 = 300;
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
        Self { runs: Some(false), outputs: carried.to_vec() }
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
        ensure!(trip.outputs.len() >= state.len(), "the loop's body returns fewer values than it takes");
        let next = trip.outputs[..state.len()].iter().map(|&value| builder.tensor(value).clone()).collect();
        builder.graph.inputs = arguments;
        builder.graph.outputs = trip.outputs;
        Ok(Probe { builder, runs: trip.runs, next })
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

    /// Finds the first trip that does not run, when the counters move in even steps.
    fn bisect(&mut self, states: &[State]) -> Option<u64> {
        let (mut running, mut stopped) = (states.len() as u64 - 2, states.len() as u64 - 1);
        while self.runs_from(&state_before(states, stopped))? {
            (running, stopped) = (stopped, Some(stopped * 2).filter(|&trip| trip <= MOST_TRIPS)?);
        }
        while stopped - running > 1 {
            let middle = running + (stopped - running) / 2;
            *if self.runs_from(&state_before(states, middle))? { &mut running } else { &mut stopped } = middle;
        }
        Some(stopped)
    }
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
        let mut tensor = Tensor { literal: None, ..c.clone() };
        for ((dim, &a), &b) in tensor.shape.iter_mut().zip(&a.shape).zip(&b.shape) {
            let size = continued(a as f64, b as f64, *dim as f64);
            *dim = if size.is_nan() { *dim } else { size as u64 };
        }
        match (&a.literal, &b.literal, &c.literal) {
            (Some(a), Some(b), Some(c)) => {
                tensor.holding(|| a.iter().zip(b.iter()).zip(c.iter()).map(|((&a, &b), &c)| continued(a, b, c)))
            }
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
        Prober { parent: self, name: "", captured: self.state(spec.captured), lower }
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
        let mut prober = Prober { parent: self, name: &name, captured: self.state(spec.captured), lower };
        let mut states = vec![self.state(spec.carried)];
        let known = match entry_for(&self.assumptions.trips, &name).or(spec.count) {
            Some(count) => Some(count),
            None => prober.derive_count(&mut states)?,
        };
        let for_all = entry_for(&self.assumptions.trips, "").filter(|_| known.is_none());
        let count = known.or(for_all).or(spec.bound).unwrap_or(1);
        ensure!(
            count <= MOST_TRIPS,
            "a loop of {count} trips is too long",
            help("give its real count with --trips {name}=N")
        );
        while states.len() < SETTLING_TRIPS.min(count as usize) {
            states.push(prober.probe(&states[states.len() - 1])?.next);
        }

        let (first, last) = (prober.probe(&states[0])?, prober.probe(&state_before(&states, count.saturating_sub(1)))?);
        // A count from the user may outlast the loop's own condition.
        let last = if last.runs == Some(false) { prober.probe(&states[0])? } else { last };
        let mut results = if count == 0 { states.swap_remove(0) } else { last.next };
        let weights = [&first.builder, &last.builder].map(|builder| builder.graph.weight_of_work());
        let body = self.adopt(if weights[0] > weights[1] { first.builder } else { last.builder });

        self.loops.push((name.clone(), for_all.is_some()));
        if known.or(for_all).is_none() {
            let assumed = if spec.bound.is_some() { format!("its limit of {count}") } else { "1".to_owned() };
            self.guesses.add(
                &name,
                format!("the trip count depends on data, and is taken as {assumed}; set it with --trips {name}=N"),
            );
        } else if (weights[0] - weights[1]).abs() > 0.01 * weights[0] {
            self.guesses.add(
                &name,
                "the loop's work changes from trip to trip; every trip is priced as the costlier of its first and last",
            );
        }
        if known.is_none() {
            results.iter_mut().for_each(|tensor| tensor.literal = None);
        }
        results.extend(body.outputs[spec.carried.len()..].iter().map(|&output| {
            let each = &body[output];
            Tensor { dynamic: each.dynamic, ..each.with_shape([&[count], &each.shape[..]].concat()) }
        }));
        let repeat = Repeat { count, carried: spec.carried.len(), layers: false, body };
        self.add(node, &[spec.carried, spec.captured].concat(), Lowered::many(Op::Repeat(Box::new(repeat)), results))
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
        self.guesses.add(name, "the branch that is taken depends on data; the costliest one is simulated");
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
            builder.source(Node::named("argument", "Argument"), Role::Argument, self.tensor(argument).clone())?;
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
        let mut constant = |tensor| builder.source(Node::named("c", "Const"), Role::Constant, tensor).unwrap();
        let carried = [constant(Tensor::scalar(DType::Int64, 1.0)), constant(Tensor::new(DType::Fp32, [0, 8]))];
        let captured = [limit, Tensor::scalar(DType::Int64, 3.0), Tensor::new(DType::Fp32, [1, 8])].map(constant);
        let spec = Loop { carried: &carried, captured: &captured, count: None, bound: None };
        let outputs = builder
            .repeat(Node::named("loop", "While"), &spec, |body, values| {
                let [i, x, limit, step, row] = [0, 1, 2, 3, 4].map(|index| body.tensor(values[index]).clone());
                let runs = rules::map(Func::Less, &[&i, &limit])?.outputs[0].number().map(|holds| holds != 0.0);
                let next = body.add(Node::named("i", "Op"), &[values[0]], rules::map(func, &[&i, &step])?)?[0];
                let longer = body.add(Node::named("x", "Concat"), &[values[1]], rules::concat(&[&x, &row], 0)?)?[0];
                Ok(Trip { runs, outputs: vec![next, longer] })
            })
            .unwrap();
        (builder.graph[builder.last().unwrap()].repeat().unwrap().count, builder.tensor(outputs[1]).clone())
    }

    #[test]
    fn even_steps_are_counted_without_walking_them() {
        let (count, grown) = count_up(&mut Builder::default(), Func::Add, Tensor::scalar(DType::Int64, 3_000_001.0));
        assert_eq!((count, &grown.shape[..]), (1_000_000, &[1_000_000, 8][..]));
    }

    #[test]
    fn uneven_steps_are_walked() {
        // 1, 3, 9, 27, 81, 243 and 729 are under 1000.
        assert_eq!(count_up(&mut Builder::default(), Func::Mul, Tensor::scalar(DType::Int64, 1000.0)).0, 7);
    }

    #[test]
    fn a_count_that_depends_on_data_is_a_guess_until_it_is_given() {
        let mut builder = Builder::default();
        assert_eq!(count_up(&mut builder, Func::Add, Tensor::new(DType::Int64, [])).0, 1);
        assert!(builder.guesses.has("loop"));
        let mut builder = Builder::new(Assumptions { trips: vec![("loop".into(), 50)], ..Default::default() });
        assert_eq!(count_up(&mut builder, Func::Add, Tensor::new(DType::Int64, [])).0, 50);
    }
}
