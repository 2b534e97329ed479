use proptest::prelude::*;

use crate::graph::{Graph, Node};
use crate::memory::{Area, Lifetimes, Rules};
use crate::testing::Pass;
use crate::testing::Rig;
use crate::testing::random::{self, Style, seeded};

fn peaks(pass: &Pass) -> Vec<u64> {
    pass.site().peaks(pass.graph(), pass.timeline())
}

/// Replays every valid order that begins with `done`.
fn lowest_peak(graph: &Graph, rules: Rules<'_>, done: &mut Vec<Node>, left: &[Node]) -> u64 {
    if left.is_empty() {
        let reordered = Graph {
            nodes: done.iter().cloned().collect(),
            ..graph.clone()
        };
        return Lifetimes::of(&reordered, None, rules)
            .live_bytes(Area::working(0))
            .into_iter()
            .max()
            .unwrap();
    }
    let is_ready = |node: &Node| {
        !node
            .awaited()
            .any(|value| left.iter().any(|other| other.produced().any(|made| made == value)))
    };
    let peaks = (0..left.len()).filter(|&next| is_ready(&left[next])).map(|next| {
        done.push(left[next].clone());
        let lowest = lowest_peak(graph, rules, done, &[&left[..next], &left[next + 1..]].concat());
        done.pop();
        lowest
    });
    peaks.min().unwrap()
}

#[test]
fn a_large_tree_that_the_file_lists_by_levels_is_walked_depth_first() {
    let rig = Rig::of(|graph| {
        let mut level: Vec<_> = (0..1024)
            .map(|leaf| graph.kernel(&format!("leaf{leaf}"), &[], 100))
            .collect();
        while level.len() > 1 {
            let pairs = level.chunks(2).enumerate();
            level = pairs
                .map(|(index, pair)| graph.kernel(&format!("{}/{index}", level.len()), pair, 100))
                .collect();
        }
        level
    });
    assert_eq!(peaks(&rig.pass()), [1025 * 100]);
    // Pebbling a full binary tree of height h takes h + 2 pebbles.
    assert_eq!(peaks(&rig.flag("order", "min-memory").pass()), [12 * 100]);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn no_order_of_a_small_graph_has_a_lower_peak(program in random::flat(7), in_place: bool) {
        let rig = random::rig(&program, Style::default()).runtime("collective_stream = false");
        let pass = rig.flag("in-place", in_place).flag("order", "min-memory").pass();
        let nodes: Vec<Node> = pass.graph().nodes.iter().cloned().collect();
        let lowest = lowest_peak(pass.graph(), pass.site().memory_rules(), &mut Vec::new(), &nodes);
        prop_assert_eq!(peaks(&pass), [lowest]);
    }

    #[test]
    fn it_is_never_worse_than_the_file(
        program in random::nested(true), in_place: bool, is_spread: bool, streams in 1..3
    ) {
        let rig = random::rig(&program, Style { is_spread, ..Style::default() });
        let rig = rig.flag("in-place", in_place).flag("streams", streams);
        let (file, found) = (peaks(&rig.pass()), peaks(&rig.flag("order", "min-memory").pass()));
        prop_assert!(found.iter().zip(&file).all(|(found, file)| found <= file), "{found:?} against {file:?}");
    }
}
