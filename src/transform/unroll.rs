//! Inlines every `Repeat`.

use crate::error::{Result, ensure};
use crate::graph::{Arena, Graph, Movement, Node, Op, Repeat, Role, ValueId, Values};
use crate::units::show;

const MOST_UNROLLED_NODES: u64 = 1 << 20;

/// Layers get weights of their own, the trips of a loop share theirs, and each stacked result gets a concatenation.
///
/// The outer values keep their ids, and each trip's nodes keep the body's names, so that `--costs` still finds them.
/// On an error the graph is as it was.
pub fn unroll(graph: &mut Graph) -> Result<()> {
    let repeats = graph
        .nodes
        .iter()
        .filter_map(|node| Some((inlined_len(node.repeat()?), &node.name)));
    let total = repeats.clone().fold(0u64, |total, (len, _)| total.saturating_add(len));
    let Some((_, longest)) = repeats.max() else {
        return Ok(());
    };
    ensure!(
        total <= MOST_UNROLLED_NODES,
        "unrolling `{longest}` takes the model past {} nodes",
        show::grouped(MOST_UNROLLED_NODES),
        help("give it fewer trips with --trips {longest}=N, or simulate a part of the model with --fetch")
    );
    inline_all(graph);
    Ok(())
}

fn inlined_len(repeat: &Repeat) -> u64 {
    let lens = repeat
        .body
        .nodes
        .iter()
        .map(|node| node.repeat().map_or(1, inlined_len));
    lens.fold(1, u64::saturating_add).saturating_mul(repeat.count.max(1))
}

fn inline_all(graph: &mut Graph) {
    graph.rewrite(
        |graph, _, mut node| match std::mem::replace(&mut node.op, Op::Forward) {
            Op::Repeat(mut repeat) => {
                inline_all(&mut repeat.body);
                inline(graph, node, &repeat);
            }
            op => _ = graph.nodes.push(Node { op, ..node }),
        },
    );
}

/// Copies a body into a graph, again and again.
struct Copier<'a> {
    body: &'a Graph,
    /// What each of the body's values is in the current trip.
    copies: Arena<ValueId, Option<ValueId>>,
}

impl Copier<'_> {
    fn value(&mut self, graph: &mut Graph, value: ValueId) -> ValueId {
        if let Some(copy) = self.copies[value] {
            return copy;
        }
        let copy = graph.add_value(self.body[value].clone());
        graph[copy].companion = self.body[value].companion.map(|companion| self.value(graph, companion));
        *self.copies[value].insert(copy)
    }

    fn node(&mut self, graph: &mut Graph, node: &Node) -> Node {
        let mut copy = node.clone();
        for value in copy
            .inputs
            .iter_mut()
            .chain(&mut copy.after)
            .chain(&mut copy.outputs)
            .chain(&mut copy.token)
        {
            *value = self.value(graph, *value);
        }
        copy
    }

    /// Starts a trip from these values.
    fn bind(&mut self, graph: &Graph, values: &[ValueId]) {
        for (&argument, &value) in self.body.inputs.iter().zip(values) {
            if let Some(companion) = self.body[argument].companion {
                self.copies[companion] = graph[value].companion;
            }
            self.copies[argument] = Some(value);
        }
    }
}

/// `node` has become a `Forward`, and ends the inlined trips by handing on the variables' last values.
fn inline(graph: &mut Graph, mut node: Node, repeat: &Repeat) {
    let body = &repeat.body;
    // A loop holds its inputs until it starts, and starts after its control inputs.
    let entry = Node {
        after: node.after.clone(),
        ..node.derive("@entry", "LoopEntry", Op::Control, &node.inputs, &[])
    };
    let entry = graph.nodes.push(entry);
    let started = (!node.after.is_empty()).then(|| graph.token_of(entry));

    let is_shared = |node: &Node| node.is_stored() && !repeat.layers;
    let mut copier = Copier {
        body,
        copies: Arena::filled(body.values.len(), None),
    };
    for stored in body.nodes.iter().filter(|node| is_shared(node)) {
        // What it waits for belongs to one trip, and must not be shared with it.
        let copy = copier.node(
            graph,
            &Node {
                after: Default::default(),
                ..stored.clone()
            },
        );
        graph.nodes.push(copy);
    }
    let shared = copier.copies.clone();
    let mut stacks = vec![Values::new(); body.outputs.len() - repeat.carried];
    for _ in 0..repeat.count {
        copier.copies.clone_from(&shared);
        copier.bind(graph, &node.inputs);
        for inner in body.nodes.iter().filter(|node| !is_shared(node)) {
            let Some(mut copy) = copy_for_trip(&mut copier, graph, inner) else {
                continue;
            };
            copy.after.extend(started.filter(|_| !copy.is_free()));
            let is_awaited_write = copy.in_place && node.token.is_some();
            let id = graph.nodes.push(copy);
            node.after.extend(is_awaited_write.then(|| graph.token_of(id)));
        }
        for (index, &output) in body.outputs.iter().enumerate() {
            let value = copier.value(graph, output);
            match index.checked_sub(repeat.carried) {
                Some(stack) => stacks[stack].push(value),
                None => node.inputs[index] = value,
            }
        }
    }
    for (index, (slices, &stacked)) in stacks.iter().zip(&node.outputs[repeat.carried..]).enumerate() {
        graph[stacked].name = graph.output_name(&node, repeat.carried + index).into();
        let concat = Op::Copy(Movement::Concat);
        graph
            .nodes
            .push(node.derive(&format!("@stack{index}"), "Concat", concat, slices, &[stacked]));
    }
    node.inputs.truncate(repeat.carried);
    node.outputs.truncate(repeat.carried);
    graph.nodes.push(node);
}

/// An argument leaves only its token, unless the body was lowered for another size of it.
fn copy_for_trip(copier: &mut Copier<'_>, graph: &mut Graph, node: &Node) -> Option<Node> {
    let (Some(Role::Argument), &[argument]) = (node.role(), &node.outputs[..]) else {
        return Some(copier.node(graph, node));
    };
    let (given, wanted) = (copier.value(graph, argument), &copier.body[argument]);
    let is_alike = graph[given].like() == wanted.like() && graph[given].touched == wanted.touched;
    if is_alike {
        return node.token.map(|_| Node {
            op: Op::Control,
            outputs: Values::new(),
            ..copier.node(graph, node)
        });
    }
    copier.copies[argument] = None;
    Some(Node {
        op: Op::Forward,
        inputs: Values::from_slice(&[given]),
        ..copier.node(graph, node)
    })
}
