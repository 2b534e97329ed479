//! The cost graph: every node that runs in a step, with its edges, sizes and times.

use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::graph::{Graph, Op, Role, ValueId};
use crate::machine::{Event, Traffic};
use crate::report::TensorReport;
use crate::schedule::{Lane, NodeRun};
use crate::simulator::Simulation;
use crate::units::Picos;

/// What TensorFlow's `VirtualCluster` returns, for a model of any format. See [`Simulation::cost_graph`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct CostGraph {
    /// Each comes after all that it waits for. A node of a loop or of a repeated block is here once for each run.
    pub nodes: Vec<CostNode>,
}

/// One run of a node.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct CostNode {
    /// Unique in the graph: later runs of a node end in `#1`, `#2` and so on.
    pub name: String,
    /// As the model's file names it.
    pub op: String,
    /// The device, or the link between two.
    pub device: String,
    /// The tensors that it reads.
    pub inputs: Vec<CostEdge>,
    /// Other nodes that it waits for, as indices into [`CostGraph::nodes`].
    pub control_inputs: Vec<usize>,
    /// The tensors that it gives.
    pub outputs: Vec<CostOutput>,
    /// From the start of the step.
    pub start: Picos,
    /// From the start of the step.
    pub end: Picos,
    /// The price of its kernel.
    pub cost: Picos,
    /// What its arithmetic alone would take.
    pub compute_time: Picos,
    /// What its memory traffic alone would take.
    pub memory_time: Picos,
    /// What it holds from step to step, such as weights.
    pub persistent_bytes: u64,
    /// The op is unknown, or the shape of an output is a guess.
    pub is_guessed: bool,
}

/// Where an input of a [`CostNode`] comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct CostEdge {
    /// An index into [`CostGraph::nodes`].
    pub node: usize,
    /// An index into that node's outputs.
    pub output: usize,
}

/// A result of a [`CostNode`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct CostOutput {
    /// Its type, shape and size.
    pub tensor: TensorReport,
    /// The input whose memory it shares.
    pub aliased_input: Option<usize>,
}

impl Simulation {
    /// The step, unrolled into a graph with times.
    ///
    /// ```
    /// use dryfit::{Scenario, Simulator};
    ///
    /// let scenario = Scenario::new("datasets/fixtures/diamond.pbtxt").with("cluster", "t4")?;
    /// let nodes = Simulator::new().run(&scenario)?.cost_graph()?.nodes;
    /// let join = nodes.iter().find(|node| node.name == "join").unwrap();
    /// let inputs: Vec<&str> = join.inputs.iter().map(|edge| nodes[edge.node].name.as_str()).collect();
    /// assert_eq!(inputs, ["left", "right"]);
    /// # Ok::<(), dryfit::Error>(())
    /// ```
    pub fn cost_graph(&self) -> Result<CostGraph> {
        let mut nodes = Vec::new();
        each_node(self, &mut |node| nodes.push(node))?;
        Ok(CostGraph { nodes })
    }
}

/// Gives the nodes of the cost graph in order, and keeps none.
pub fn each_node(simulation: &Simulation, visit: &mut dyn FnMut(CostNode)) -> Result<()> {
    let mut linker = Linker {
        simulation,
        next_index: 0,
        producers: FxHashMap::default(),
        last_on: FxHashMap::default(),
    };
    let mut uses = FxHashMap::<String, u64>::default();
    simulation.unroll(&mut |event| {
        let mut node = match event {
            Event::Node { place, run, .. } => linker.node_of_run(place, &run),
            Event::Traffic(traffic) => linker.node_of_traffic(&traffic),
            Event::Host { .. } | Event::Span { .. } | Event::Served(_) => return,
        };
        linker.next_index += 1;
        let earlier = uses.entry(node.name.clone()).or_default();
        if *earlier > 0 {
            node.name = format!("{}#{earlier}", node.name);
        }
        *earlier += 1;
        visit(node);
    })
}

/// Finds the edges of each node among the nodes before it.
struct Linker<'a> {
    simulation: &'a Simulation,
    next_index: usize,
    /// What last produced each value of each graph.
    producers: FxHashMap<(*const Graph, ValueId), CostEdge>,
    /// The last node of each place.
    last_on: FxHashMap<usize, usize>,
}

impl Linker<'_> {
    fn node_of_run(&mut self, place: usize, run: &NodeRun<'_>) -> CostNode {
        let NodeRun { graph, node, slot, .. } = *run;
        let parity = self.simulation.parity;
        let level = std::ptr::from_ref(graph);
        let producer = |value: &ValueId| self.producers.get(&(level, *value)).copied();
        let inputs: Vec<CostEdge> = node.inputs.iter().filter_map(producer).collect();
        let mut control_inputs: Vec<usize> = node.after.iter().filter_map(producer).map(|edge| edge.node).collect();
        // What a body or a block is handed comes from whatever ran before it.
        let is_handed = node.role() == Some(Role::Argument) || inputs.len() < node.inputs.len();
        control_inputs.extend(self.last_on.insert(place, self.next_index).filter(|_| is_handed));

        // Grappler reports no size for a reference to a variable, and points the readers of a copy at its origin.
        let is_reference = parity
            && matches!(
                node.op_name.as_str(),
                "Variable" | "VariableV2" | "Assign" | "AssignAdd" | "AssignSub"
            );
        let origin = inputs
            .first()
            .copied()
            .filter(|_| parity && matches!(node.op, Op::Transfer(_)));
        for (output, value) in node.produced().enumerate() {
            let own = CostEdge {
                node: self.next_index,
                output,
            };
            self.producers.insert((level, value), origin.unwrap_or(own));
        }
        let describe = |(port, &output): (usize, &ValueId)| {
            let mut tensor = TensorReport::of(&graph[output]);
            if is_reference {
                tensor.bytes = 0;
            }
            let shared = node.shared_input(port).filter(|_| !parity);
            let aliased_input = shared.and_then(|shared| node.inputs.iter().position(|&input| input == shared));
            CostOutput { tensor, aliased_input }
        };
        let is_persistent = if parity {
            node.is_persistent_to_grappler()
        } else {
            node.is_stored()
        };
        let persistent = node.outputs.iter().filter(|_| is_persistent);
        let name_of = |place: usize| &self.simulation.report.devices[place].name;
        let device = match slot.lane {
            Lane::Link { from } => {
                format!("Channel_from_{}_to_{}", name_of(from.into()), name_of(place)).replace(':', "_")
            }
            _ => self.device_name(place),
        };
        CostNode {
            name: node.name.to_string(),
            op: node.op_name.to_string(),
            device,
            inputs,
            control_inputs,
            outputs: node.outputs.iter().enumerate().map(describe).collect(),
            start: run.start,
            end: run.end,
            cost: slot.cost.total,
            compute_time: slot.cost.compute,
            memory_time: slot.cost.memory,
            persistent_bytes: persistent.map(|&output| graph[output].bytes()).sum(),
            is_guessed: node.op == Op::Opaque || node.outputs.iter().any(|&output| graph[output].guessed),
        }
    }

    fn node_of_traffic(&self, traffic: &Traffic) -> CostNode {
        CostNode {
            name: traffic.name.to_owned(),
            op: traffic.kind.name().to_owned(),
            device: format!("{} network", self.device_name(traffic.place)),
            inputs: Vec::new(),
            control_inputs: self.last_on.get(&traffic.place).copied().into_iter().collect(),
            outputs: Vec::new(),
            start: traffic.start,
            end: traffic.end,
            cost: traffic.end - traffic.start,
            compute_time: Picos::ZERO,
            memory_time: Picos::ZERO,
            persistent_bytes: 0,
            is_guessed: false,
        }
    }

    fn device_name(&self, place: usize) -> String {
        let device = &self.simulation.report.devices[place];
        device
            .stage
            .map_or_else(|| device.name.clone(), |stage| format!("{} stage {stage}", device.name))
    }
}
