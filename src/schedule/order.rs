//! Ready orders: which of the nodes whose inputs are there goes next.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use crate::graph::{Id, Node, NodeId, Op, Transfer};
use crate::units::Picos;

/// A policy for choosing among ready nodes. [`Simulator`](crate::Simulator) has an example.
pub trait ReadyOrder: Send + Sync {
    /// An empty queue, for one pass over one graph.
    fn queue<'a>(&self) -> Box<dyn ReadyQueue<'a> + 'a>;
}

/// The ready nodes of one pass. Every node that is pushed must be popped once.
pub trait ReadyQueue<'a> {
    /// Takes a node whose inputs have all been dispatched.
    fn push(&mut self, node: Ready<'a>);

    /// Gives the node to dispatch next. `free_at[node.device()]` is when a device can next start a kernel.
    fn pop(&mut self, free_at: &[Picos]) -> Option<Ready<'a>>;
}

/// A node that is ready to be dispatched.
#[derive(Debug, Clone, Copy)]
pub struct Ready<'a> {
    pub(crate) id: NodeId,
    pub(crate) node: &'a Node,
    pub(crate) at: Picos,
    pub(crate) priority: i64,
}

impl<'a> Ready<'a> {
    /// The node's name.
    pub fn name(&self) -> &'a str {
        &self.node.name
    }

    /// The op, as the model file names it.
    pub fn op(&self) -> &'a str {
        &self.node.op_name
    }

    /// When its inputs will be there.
    pub fn ready_at(&self) -> Picos {
        self.at
    }

    /// Its place in program order.
    pub fn position(&self) -> usize {
        self.id.index()
    }

    /// The index of its device among those of the run.
    pub fn device(&self) -> usize {
        self.node.device.into()
    }

    /// What `--priority` gave it; 0 by default.
    pub fn priority(&self) -> i64 {
        self.priority
    }
}

struct Keyed<'a, K>(K, Ready<'a>);

impl<K: Ord> PartialEq for Keyed<'_, K> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}
impl<K: Ord> Eq for Keyed<'_, K> {}
impl<K: Ord> PartialOrd for Keyed<'_, K> {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}
impl<K: Ord> Ord for Keyed<'_, K> {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.0.cmp(&other.0)
    }
}

/// The node with the smallest key goes next.
pub struct Smallest<'a, K> {
    /// The nodes from before the first pop, sorted at that time. They are mostly weights, and would make the heap deep.
    initial: Vec<Reverse<Keyed<'a, K>>>,
    has_started: bool,
    heap: BinaryHeap<Reverse<Keyed<'a, K>>>,
    key: fn(&Ready<'a>) -> K,
}

impl<'a, K: Ord> Smallest<'a, K> {
    pub fn by(key: fn(&Ready<'a>) -> K) -> Self {
        Self {
            initial: Vec::new(),
            has_started: false,
            heap: BinaryHeap::new(),
            key,
        }
    }

    fn is_next_initial(&mut self) -> bool {
        if !std::mem::replace(&mut self.has_started, true) {
            self.initial.sort();
        }
        self.initial.last() > self.heap.peek()
    }

    fn peek(&mut self) -> Option<&Ready<'a>> {
        if self.is_next_initial() {
            self.initial.last()
        } else {
            self.heap.peek()
        }
        .map(|top| &top.0.1)
    }
}

impl<'a, K: Ord> ReadyQueue<'a> for Smallest<'a, K> {
    fn push(&mut self, node: Ready<'a>) {
        let keyed = Reverse(Keyed((self.key)(&node), node));
        if self.has_started {
            self.heap.push(keyed)
        } else {
            self.initial.push(keyed)
        }
    }

    fn pop(&mut self, _: &[Picos]) -> Option<Ready<'a>> {
        if self.is_next_initial() {
            self.initial.pop()
        } else {
            self.heap.pop()
        }
        .map(|top| top.0.1)
    }
}

/// Grappler's first-ready order: by the time of the inputs, then by name. It is breadth-first, and so inflates memory.
pub fn by_input_time<'a>() -> Smallest<'a, (Picos, &'a str)> {
    Smallest::by(|node| (node.at, node.name()))
}

/// The node that can start first goes next. Nodes that only wait for their device go in program order.
#[derive(Default)]
pub struct FirstReady<'a> {
    /// For each device, and last for the nodes that need none.
    queues: Vec<Waiting<'a>>,
}

struct Waiting<'a> {
    for_inputs: Smallest<'a, (Picos, NodeId)>,
    for_device: Smallest<'a, NodeId>,
}

impl<'a> ReadyQueue<'a> for FirstReady<'a> {
    fn push(&mut self, node: Ready<'a>) {
        let index = if matches!(node.node.op, Op::Transfer(_)) {
            0
        } else {
            node.device() + 1
        };
        let empty = || Waiting {
            for_inputs: Smallest::by(|node| (node.at, node.id)),
            for_device: Smallest::by(|node| node.id),
        };
        self.queues.resize_with(self.queues.len().max(index + 1), empty);
        self.queues[index].for_inputs.push(node);
    }

    fn pop(&mut self, free_at: &[Picos]) -> Option<Ready<'a>> {
        let mut best = None;
        for (index, queue) in self.queues.iter_mut().enumerate() {
            let free = index.checked_sub(1).map_or(Picos::ZERO, |device| free_at[device]);
            while queue.for_inputs.peek().is_some_and(|node| node.at <= free) {
                queue.for_device.push(queue.for_inputs.pop(free_at)?);
            }
            let next = queue.for_device.peek().or(queue.for_inputs.peek());
            best = next
                .map(|node| (node.at.max(free), node.id, index))
                .into_iter()
                .chain(best)
                .min();
        }
        let queue = &mut self.queues[best?.2];
        queue.for_device.pop(free_at).or_else(|| queue.for_inputs.pop(free_at))
    }
}

#[derive(Default)]
pub struct Fifo<'a>(VecDeque<Ready<'a>>);

impl<'a> ReadyQueue<'a> for Fifo<'a> {
    fn push(&mut self, node: Ready<'a>) {
        self.0.push_back(node);
    }

    fn pop(&mut self, _: &[Picos]) -> Option<Ready<'a>> {
        self.0.pop_front()
    }
}

#[derive(Default)]
pub struct Lifo<'a>(VecDeque<Ready<'a>>);

impl<'a> ReadyQueue<'a> for Lifo<'a> {
    fn push(&mut self, node: Ready<'a>) {
        // As in Grappler, so that a `Merge` sees as many of its inputs as it can.
        if node.op() == "Merge" {
            self.0.push_front(node)
        } else {
            self.0.push_back(node)
        }
    }

    fn pop(&mut self, _: &[Picos]) -> Option<Ready<'a>> {
        self.0.pop_back()
    }
}

/// A queue whose next node, once looked at, stays its next node.
struct Committed<'a> {
    queue: Box<dyn ReadyQueue<'a> + 'a>,
    next: Option<Ready<'a>>,
}

/// Sends, receives, and a LIFO for each device; the earliest of their next nodes goes first.
#[derive(Default)]
pub struct Composite<'a>(Vec<Committed<'a>>);

const SENDS: usize = 0;
const RECEIVES: usize = 1;
const FIRST_DEVICE: usize = 2;

impl<'a> ReadyQueue<'a> for Composite<'a> {
    fn push(&mut self, node: Ready<'a>) {
        let index = match node.node.op {
            Op::Transfer(Transfer::Send { .. }) => SENDS,
            Op::Transfer(Transfer::Receive) => RECEIVES,
            _ => FIRST_DEVICE + node.device(),
        };
        while self.0.len() <= index {
            let queue: Box<dyn ReadyQueue<'a>> = if self.0.len() < FIRST_DEVICE {
                Box::new(by_input_time())
            } else {
                Box::<Lifo>::default()
            };
            self.0.push(Committed { queue, next: None });
        }
        self.0[index].queue.push(node);
    }

    fn pop(&mut self, free_at: &[Picos]) -> Option<Ready<'a>> {
        let candidates = self.0.iter_mut().enumerate().filter_map(|(index, committed)| {
            committed.next = committed.next.or_else(|| committed.queue.pop(free_at));
            committed
                .next
                .map(|node| (node.at, index.min(FIRST_DEVICE), node.name(), index))
        });
        let (.., index) = candidates.min()?;
        self.0[index].next.take()
    }
}
