//! The fixtures are the `fixture_` programs of `python/tools/tflite_zoo.py`.

use super::flatbuffer::{FlatBuffer, Table};
use crate::error::Result;
use crate::import::tests::{inspect, shape, subjects};
use crate::{Scenario, Simulator, fuzz};

#[test]
fn work_follows_the_batch() {
    // A 3 x 3 filter from 2 to 4 channels at 4 x 4 places, then a 64 x 3 matrix.
    let (filter, matrix) = (3 * 3 * 2 * 4, 64 * 3);
    let model = inspect("cnn.tflite", &[("batch", "5")]).unwrap();
    assert_eq!(model.matmul_flops, f64::from(2 * 5 * (16 * filter + matrix)));
    assert_eq!((shape(&model.outputs[0]), subjects(&model)), (vec![5, 3], vec![]));
}

#[test]
fn a_loop_is_counted_and_the_costlier_branch_is_a_guess() {
    let model = inspect("control.tflite", &[("batch", "2")]).unwrap();
    assert_eq!(model.matmul_flops, f64::from((5 + 1) * 2 * 2 * 8 * 8));
    assert!(
        matches!(&model.guesses[..], [guess] if guess.message.contains("branch")),
        "{:?}",
        model.guesses
    );
}

#[test]
fn a_variable_has_the_shape_that_is_assigned_to_it() {
    let model = inspect("streaming.tflite", &[("batch", "1")]).unwrap();
    assert!(subjects(&model).is_empty());
    assert!(
        model
            .ops
            .iter()
            .any(|share| share.name == "READ_VARIABLE" && share.bytes == f64::from(2 * 4 * 8 * 4))
    );
}

#[test]
fn fuzz_reader() {
    let samples = fuzz::samples("datasets/fixtures", "tflite");
    let make = |dice: &mut fuzz::Dice| {
        let sample = dice.pick(&samples);
        fuzz::mutated_bytes(dice, sample)
    };
    fuzz::run("tflite-reader", 500, make, fuzz::simulate);
}

/// The places and widths of a file's op codes, options, edges, shapes, types and small constants: not its offsets.
fn numbers_of(bytes: &[u8]) -> Result<[Vec<(usize, usize)>; 5]> {
    let field = |table: Table<'_>, slot, width| table.field(slot).map(|at| (at, width));
    // A list's length comes before it.
    let list = |table: Table<'_>, slot| {
        table
            .span(slot, 4)
            .map(|span| (span.start.saturating_sub(4)..span.end).step_by(4).map(|at| (at, 4)))
    };
    let file = FlatBuffer::new(bytes);
    let [mut codes, mut options, mut edges, mut tensors, mut constants] = [const { Vec::new() }; 5];
    for code in file.root()?.tables(1, "", Ok)? {
        codes.extend(field(code, 3, 1));
    }
    for buffer in file.root()?.tables(4, "", Ok)? {
        constants.extend(buffer.span(0, 1)?.step_by(4).take(8).map(|at| (at, 4)));
    }
    for subgraph in file.root()?.tables(2, "", Ok)? {
        edges.extend(list(subgraph, 1)?.chain(list(subgraph, 2)?));
        for tensor in subgraph.tables(0, "", Ok)? {
            tensors.extend(
                list(tensor, 0)?
                    .chain(list(tensor, 7)?)
                    .chain(field(tensor, 1, 1))
                    .chain(field(tensor, 2, 4)),
            );
        }
        for operator in subgraph.tables(3, "", Ok)? {
            codes.extend(field(operator, 0, 4));
            edges.extend(list(operator, 1)?.chain(list(operator, 2)?));
            let fields = operator
                .table(4)?
                .into_iter()
                .flat_map(|table| (0..8).filter_map(move |slot| table.field(slot)));
            options.extend(fields.map(|at| (at, if at % 4 == 0 { 4 } else { 1 })));
        }
    }
    Ok([codes, options, edges, tensors, constants])
}

#[test]
fn fuzz_importer() {
    let samples = fuzz::samples("datasets/fixtures", "tflite");
    let samples: Vec<_> = samples
        .iter()
        .map(|bytes| (bytes, numbers_of(bytes).unwrap()))
        .collect();
    let make = |dice: &mut fuzz::Dice| {
        let (sample, kinds) = dice.pick(&samples);
        let mut bytes = sample.to_vec();
        for _ in 0..dice.changes() {
            let places = dice.pick(kinds);
            match places.get(dice.below(places.len())) {
                Some(&(at, 1)) => bytes[at] = dice.below(210) as u8,
                Some(&(at, width)) => fuzz::change_number(dice, &mut bytes, at, width),
                None => {}
            }
        }
        bytes
    };
    fuzz::run("tflite", 500, make, fuzz::simulate);
    fuzz::run("vela", 200, make, |input, path| {
        let runtime = if input.iter().fold(0, |sum, byte| sum ^ byte) % 2 == 0 {
            "vela"
        } else {
            "vela-size"
        };
        let scenario = Scenario::new(path)
            .with("cluster", "ethos-u55-128")?
            .with("runtime", runtime)?;
        let verdict = Simulator::new()
            .evaluate(&scenario.with("capacity", "64KiB")?)?
            .into_verdict();
        assert!(verdict.report().step_seconds.is_finite());
        Ok(())
    });
}
