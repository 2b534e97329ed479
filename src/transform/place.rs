//! Puts each node on a device, and a transfer on each data edge between two.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arcstr::ArcStr;
use compact_str::format_compact;
use rustc_hash::FxHashMap;

use crate::cluster::{Cluster, Constant, Device, DeviceKind, DeviceName};
use crate::error::{Result, ensure};
use crate::graph::{Arena, Graph, Guesses, Node, Op, Transfer, ValueId};
use crate::{names, vela};

const MOST_PLACES: usize = 4096;

/// The devices of one run, which `Node::device` indexes. The first is the main one.
#[derive(Debug, Clone)]
pub struct Placement {
    pub devices: Vec<Arc<Device>>,
    pub names: Vec<String>,
    /// For each: the device whose memory it works in, and whether that has an area for weights.
    pub homes: Vec<(u16, bool)>,
    /// The graph asks for several accelerators by name, so the cluster does not hold copies of it.
    pub is_spread: bool,
}

impl Placement {
    pub fn on(device: &Arc<Device>) -> Self {
        let mut placement = Self {
            devices: Vec::new(),
            names: Vec::new(),
            homes: Vec::new(),
            is_spread: false,
        };
        placement.index_of(device, 0);
        placement
    }

    /// Training keeps a device at its power limit, so no kernel starts at a higher clock. Its narrow products have
    /// their casts beside them, which the calibrated ones include.
    pub fn adapt_to_training(&mut self, narrow_product_speed: f64) {
        for device in &mut self.devices {
            let is_calibrated = device.entry.has_measured_vendor() && device.kind == DeviceKind::Gpu;
            let constants = &mut Arc::make_mut(device).constants;
            constants[Constant::BurstFactor] = constants[Constant::BurstFactor].min(1.0);
            let fraction = constants[Constant::ByteFraction];
            if is_calibrated {
                constants[Constant::ByteFraction] = (fraction * narrow_product_speed).min(fraction.max(1.0));
            }
        }
    }

    fn index_of(&mut self, device: &Arc<Device>, ordinal: u64) -> u16 {
        let name = if ordinal == 0 {
            device.name.clone()
        } else {
            format!("{} #{ordinal}", device.name)
        };
        let index = self.names.iter().position(|known| *known == name).unwrap_or_else(|| {
            self.homes.push((self.names.len() as u16, device.weight_area.is_some()));
            self.devices.push(device.clone());
            self.names.push(name);
            self.names.len() - 1
        });
        index as u16
    }

    /// The device that a TensorFlow name picks. One that has no such name answers to its kind.
    fn find(&mut self, cluster: &Cluster, wanted: &str) -> Option<u16> {
        let wanted = DeviceName::parse(wanted)?;
        let mut unnamed = [0, 0];
        let (member, ordinal) = cluster.members.iter().find_map(|member| {
            let is_cpu = member.device.kind == DeviceKind::Cpu;
            let ordinal = match DeviceName::parse(&member.device.name) {
                Some(name) => wanted.offset_from(&name),
                None => {
                    let first = unnamed[usize::from(is_cpu)];
                    unnamed[usize::from(is_cpu)] += member.count;
                    wanted.index.checked_sub(first).filter(|_| wanted.is_cpu() == is_cpu)
                }
            };
            Some((member, ordinal.filter(|&ordinal| ordinal < member.count)?))
        })?;
        let index = self.index_of(&member.device, ordinal);
        self.is_spread |= index > 0 && member.device.kind != DeviceKind::Cpu;
        Some(index)
    }
}

/// How a tensor gets to another device.
#[derive(Clone, Copy, PartialEq)]
enum Delivery {
    /// For each edge that needs the data.
    Send,
    /// For every edge, with a node that receives.
    SendAndReceive,
}

/// Places the parts of one rank's graph on one list of devices.
pub fn place(graphs: &mut [&mut Graph], cluster: &Cluster, guesses: &mut Guesses) -> Result<Placement> {
    let placement = assign(graphs, Placement::on(&cluster.main().device), cluster, guesses)?;
    for graph in graphs.iter_mut().filter(|_| placement.devices.len() > 1) {
        graph.at_every_level(&mut |graph| {
            keep_free_nodes_near(graph);
            add_transfers(graph, &placement, Delivery::Send);
        });
    }
    Ok(placement)
}

/// Grappler lists every device of the cluster, and moves no node to its data.
pub fn place_as_grappler(graphs: &mut [&mut Graph], cluster: &Cluster, guesses: &mut Guesses) -> Result<Placement> {
    let mut all = Placement::on(&cluster.main().device);
    cluster
        .members
        .iter()
        .for_each(|member| _ = all.index_of(&member.device, 0));
    let placement = assign(graphs, all, cluster, guesses)?;
    for graph in graphs.iter_mut().filter(|_| placement.devices.len() > 1) {
        graph.at_every_level(&mut |graph| add_transfers(graph, &placement, Delivery::SendAndReceive));
    }
    Ok(placement)
}

/// Gives each node the device that its file names, or the CPU if that does not support it.
fn assign(
    graphs: &mut [&mut Graph],
    mut placement: Placement,
    cluster: &Cluster,
    guesses: &mut Guesses,
) -> Result<Placement> {
    let main = &cluster.main().device;
    let mut found = FxHashMap::<ArcStr, u16>::default();
    let mut fallback = None;
    let mut refused = BTreeMap::<u16, BTreeSet<ArcStr>>::new();
    let mut assign_level = |graph: &mut Graph| {
        for node in graph.nodes.iter_mut() {
            if let Some(wanted) = node
                .details
                .placement
                .as_ref()
                .filter(|_| placement.names.len() < MOST_PLACES)
            {
                node.device = *found.entry(wanted.clone()).or_insert_with(|| {
                    placement.find(cluster, wanted).unwrap_or_else(|| {
                        guesses.add(
                            &**wanted,
                            format!("the cluster has no such device, so its nodes run on {}", main.name),
                        );
                        0
                    })
                });
            }
            let device = &placement.devices[usize::from(node.device)];
            let is_listed = device.supports(&node.op_name);
            if !node.is_free() && node.repeat().is_none() && (!is_listed || vela::is_left_to_cpu(node)) {
                if !is_listed {
                    refused.entry(node.device).or_default().insert(node.op_name.clone());
                }
                let shares_memory = device.entry.shared_memory == Some(true);
                let home = placement.homes[usize::from(node.device)];
                node.device = placement.index_of(fallback.get_or_insert_with(|| cluster.fallback_cpu(guesses)), 0);
                if shares_memory {
                    placement.homes[usize::from(node.device)] = home;
                }
            }
        }
    };
    graphs
        .iter_mut()
        .for_each(|graph| graph.at_every_level(&mut assign_level));
    ensure!(
        placement.names.len() < MOST_PLACES,
        "the graph names {MOST_PLACES} devices or more",
        help("simulate a part of it with --fetch")
    );
    for (device, ops) in &refused {
        list_fallbacks(graphs, &placement.devices[usize::from(*device)], ops, guesses);
    }
    Ok(placement)
}

/// Names the ops that `device` passes on. An unused entry of its list that is close to one may be a slip.
fn list_fallbacks(graphs: &[&mut Graph], device: &Device, refused: &BTreeSet<ArcStr>, guesses: &mut Guesses) {
    let mut in_use = BTreeSet::new();
    for graph in graphs {
        graph.visit(&mut |_, node, _| _ = in_use.insert(node.op_name.as_str()));
    }
    let refused: Vec<&str> = refused.iter().map(ArcStr::as_str).collect();
    let mut message = format!(
        "these ops are not listed, and fall back to the CPU: {}",
        refused.join(", ")
    );
    let listed = device.entry.supported_ops.iter().flatten();
    for unused in listed.filter(|listed| !in_use.iter().any(|op| op.eq_ignore_ascii_case(listed))) {
        if let Some(near) = names::nearest(unused, refused.iter().copied()) {
            message += &format!("; the model has no `{unused}`: did you mean `{near}`?");
        }
    }
    guesses.add(format!("{} supported_ops", device.name), message);
}

/// An unplaced view stays with its input, and an unplaced stored tensor with its first reader.
fn keep_free_nodes_near(graph: &mut Graph) {
    let (producers, readers) = (graph.producers(), graph.readers());
    let is_loose = |node: &Node| node.details.placement.is_none() && node.is_free();
    for id in graph.nodes.ids() {
        if let Some(producer) = graph[id]
            .inputs
            .first()
            .and_then(|&input| producers[input])
            .filter(|_| is_loose(&graph[id]))
        {
            graph[id].device = graph[producer].device;
        }
    }
    for id in graph.nodes.ids().rev() {
        let node = &graph[id];
        let holds_weights = node
            .outputs
            .first()
            .filter(|&&output| graph[output].kind == crate::graph::MemoryKind::Weights);
        let has_fixed_source = node
            .inputs
            .first()
            .and_then(|&input| producers[input])
            .is_some_and(|producer| graph[producer].details.placement.is_some());
        if let Some(&reader) = holds_weights
            .and_then(|&output| readers[output].first())
            .filter(|_| is_loose(node) && !has_fixed_source)
        {
            graph[id].device = graph[reader].device;
        }
    }
}

fn add_transfers(graph: &mut Graph, placement: &Placement, delivery: Delivery) {
    let home = |device: u16| placement.homes[usize::from(device)].0;
    // Grappler's names, because they break its ties.
    let label = |device: u16| placement.names[usize::from(device)].replace(':', "_");
    let mut origins = Arena::<ValueId, Option<(crate::graph::NodeId, usize)>>::filled(graph.values.len(), None);
    let mut copies = FxHashMap::<(ValueId, u16), ValueId>::default();
    graph.rewrite(|graph, _, mut node| {
        let to = node.device;
        let needs_data = delivery == Delivery::SendAndReceive || node.op != Op::Control;
        for input in node.inputs.iter_mut().filter(|_| needs_data) {
            let Some((producer, port)) =
                origins[*input].filter(|&(producer, _)| home(graph[producer].device) != home(to))
            else {
                continue;
            };
            *input = *copies.entry((*input, to)).or_insert_with(|| {
                let (from, name) = (graph[producer].device, graph[producer].name.clone());
                let mut hop = |name, op_name: &str, transfer, input| {
                    let output = graph.add_value_like(input);
                    let node = graph[producer].derive("", op_name, Op::Transfer(transfer), &[input], &[output]);
                    graph.nodes.push(Node {
                        name,
                        device: to,
                        ..node
                    });
                    output
                };
                let sent = hop(
                    format_compact!("Send_{name}_{port}_from_{}_to_{}", label(from), label(to)),
                    "_Send",
                    Transfer::Send { from },
                    *input,
                );
                if delivery == Delivery::SendAndReceive {
                    hop(
                        format_compact!("Recv_{name}_{port}_on_{}", label(to)),
                        "_Recv",
                        Transfer::Receive,
                        sent,
                    )
                } else {
                    sent
                }
            });
        }
        let id = graph.nodes.push(node);
        graph[id]
            .outputs
            .iter()
            .enumerate()
            .for_each(|(port, &output)| origins[output] = Some((id, port)));
    });
}

#[cfg(test)]
mod tests {
    use crate::testing::Rig;

    #[test]
    fn ops_that_fall_back_are_listed_with_a_likely_slip() {
        let rig = Rig::of(|builder| {
            let x = builder.input("x", 8);
            vec![
                ["CONV_2D", "ADD", "SOFTMAX"]
                    .iter()
                    .fold(x, |x, op| builder.kernel(op, &[x], 8)),
            ]
        });
        let cluster = "[[device]]\nname = 'npu'\nbase = 't4'\nsupported_ops = ['CONV2D', 'ADD', 'MUL']";
        let guesses = rig.file("cluster", "toml", cluster).report().guesses;
        let message = &guesses
            .iter()
            .find(|guess| guess.subject == "npu supported_ops")
            .unwrap()
            .message;
        assert!(
            message.ends_with("CONV_2D, SOFTMAX; the model has no `CONV2D`: did you mean `CONV_2D`?"),
            "{message}"
        );
    }
}
