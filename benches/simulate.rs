//! Import, scheduling and allocation, through the public API, on generated graphs of two sizes.
//!
//! Every run binds the model anew, so a scheduling or allocation figure includes shape inference, but not parsing.

use std::hint::black_box;
use std::sync::LazyLock;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use dryfit::{Scenario, Simulator};
use prost::encoding::{bytes, string, uint64};
use tempfile::TempDir;

const SIZES: [usize; 2] = [10_000, 100_000];
const COLUMNS: usize = 50;
const NODES_PER_CELL: usize = 4;
const BATCH: u64 = 64;
const FLOAT: u64 = 1;

fn nested(field: u32, content: Vec<u8>) -> Vec<u8> {
    let mut encoded = Vec::new();
    bytes::encode(field, &content, &mut encoded);
    encoded
}

fn number(field: u32, value: u64) -> Vec<u8> {
    let mut encoded = Vec::new();
    uint64::encode(field, &value, &mut encoded);
    encoded
}

/// One entry of a `GraphDef`'s nodes. A source has a `shape`.
fn node(name: &str, op: &str, inputs: &[String], shape: Option<[u64; 2]>) -> Vec<u8> {
    let attribute = |key: &str, value| nested(5, [nested(1, key.into()), nested(2, value)].concat());
    let mut fields = [nested(1, name.into()), nested(2, op.into())].concat();
    string::encode_repeated(3, inputs, &mut fields);
    fields.extend(attribute(if shape.is_some() { "dtype" } else { "T" }, number(6, FLOAT)));
    if let Some(shape) = shape {
        fields.extend(attribute(
            "shape",
            nested(7, shape.map(|size| nested(2, number(1, size))).concat()),
        ));
    }
    nested(1, fields)
}

/// Layers of cells `relu(below @ weight + other)`. Columns differ in width, and `other` is up to three layers down, so
/// that buffers differ in size and in length of life.
fn layered_graph(nodes: usize) -> Vec<u8> {
    let width = |column: usize| 64 * (1 + column as u64 % 5);
    let cell = |layer: usize, column: usize| format!("layer{layer}/cell{column}");
    let inputs = (0..COLUMNS).map(|column| node(&cell(0, column), "Placeholder", &[], Some([BATCH, width(column)])));
    let mut graph: Vec<u8> = inputs.flatten().collect();
    for layer in 1..=nodes / (COLUMNS * NODES_PER_CELL) {
        for column in 0..COLUMNS {
            let name = cell(layer, column);
            let [weight, product, sum] = ["weight", "product", "sum"].map(|part| format!("{name}/{part}"));
            let other = cell(
                layer.saturating_sub(1 + (layer + column) % 3),
                (column + 5 * layer) % COLUMNS,
            );
            graph.extend(node(&weight, "VariableV2", &[], Some([width(column); 2])));
            graph.extend(node(&product, "MatMul", &[cell(layer - 1, column), weight], None));
            graph.extend(node(&sum, "AddV2", &[product, other], None));
            graph.extend(node(&name, "Relu", &[sum], None));
        }
    }
    graph
}

/// Measures `work` on each graph, with each value of a flag.
fn vary(criterion: &mut Criterion, title: &str, flag: &str, values: &[&str], work: impl Fn(&Scenario)) {
    let (folder, mut group) = (TempDir::new().unwrap(), criterion.benchmark_group(title));
    group.sample_size(10);
    for nodes in SIZES {
        let path = folder.path().join(format!("{nodes}.pb"));
        std::fs::write(&path, layered_graph(nodes)).unwrap();
        let scenario = Scenario::new(path.to_str().unwrap())
            .with("cluster", "a100-sxm-80gb")
            .unwrap();
        group.throughput(Throughput::Elements(nodes as u64));
        for value in values {
            let scenario = scenario.clone().with(flag, value).unwrap();
            group.bench_function(BenchmarkId::new(*value, nodes), |bencher| {
                bencher.iter(|| work(&scenario))
            });
        }
    }
}

/// With the file already parsed.
fn simulate(scenario: &Scenario) {
    static SIMULATOR: LazyLock<Simulator> = LazyLock::new(Simulator::new);
    black_box(SIMULATOR.simulate(scenario).unwrap());
}

fn import(criterion: &mut Criterion) {
    vary(criterion, "import", "runtime", &["graph"], |scenario| {
        black_box(Simulator::new().inspect(scenario).unwrap());
    });
}

fn scheduling(criterion: &mut Criterion) {
    vary(
        criterion,
        "runtime",
        "runtime",
        &["grappler", "graph", "caffe2", "graphengine"],
        simulate,
    );
    vary(
        criterion,
        "order",
        "order",
        &["program", "fifo", "composite", "min-memory"],
        simulate,
    );
}

fn allocation(criterion: &mut Criterion) {
    vary(
        criterion,
        "allocator",
        "allocator",
        &["ideal", "greedy", "best", "caching"],
        simulate,
    );
}

criterion_group!(benches, import, scheduling, allocation);
criterion_main!(benches);
