//! The parsers of text. Those of size expressions are with their importers.

use std::fmt::Display;
use std::str::FromStr;

use super::importers::FIXTURES;
use super::{mutated_bytes, mutated_text, run, samples, simulate};
use crate::error::{Error, Result};
use crate::files::{self, Table};
use crate::units::{ByteRate, ByteSize, Duration, FlopRate, Share, parse_count, parse_number};
use crate::{Scenario, Simulator};

#[test]
fn text_protobuf() {
    let mut texts: Vec<String> = samples(FIXTURES, "pbtxt")
        .into_iter()
        .flat_map(String::from_utf8)
        .collect();
    texts.push(
        r#"# every other spelling
        node: [< name: 'a' "\012\x41\u00e9"; op: 'Const', later { [a.b/c] { d: -1e3f } } attr [{ key: 'value' value {
        tensor { dtype: 3 tensor_shape { dim { size: 0x2 } } int_val: [1, -017] float_val: inf bool_val: t } } }] >]"#
            .into(),
    );
    run("text-protobuf", 500, |dice| mutated_text(dice, &texts).into(), simulate);
}

/// What is accepted prints as text that is accepted too.
fn reads_back<Q: FromStr<Err = Error> + Display>(text: &str) -> Result<()> {
    let printed = text.parse::<Q>()?.to_string();
    assert!(printed.parse::<Q>().is_ok(), "`{text}` prints as `{printed}`");
    Ok(())
}

#[test]
fn quantities() {
    let texts = [
        "80GiB",
        "1.5e3 kB",
        "3.35 TB/s",
        "400Gbit/s",
        "989 TFLOP/s",
        "2 µs",
        "50ms",
        "5%",
        "1.4T",
        "1_000",
        "x=2x3",
    ];
    let read = |bytes: &[u8], _: &_| {
        let text = str::from_utf8(bytes).unwrap();
        let typed = [
            reads_back::<ByteSize>,
            reads_back::<ByteRate>,
            reads_back::<FlopRate>,
            reads_back::<Duration>,
            reads_back::<Share>,
        ];
        let plain = [
            parse_count(text).map(drop),
            parse_number(text).map(|number| assert!(number.is_finite())),
        ];
        let flags = ["batch", "shape", "dim"].map(|flag| Scenario::new("").with(flag, text).map(drop));
        typed
            .map(|read| read(text))
            .into_iter()
            .chain(plain)
            .chain(flags)
            .reduce(Result::or)
            .unwrap()
    };
    run("quantities", 2000, |dice| mutated_text(dice, &texts).into(), read);
}

#[test]
fn tables() {
    let texts = [
        "name,seconds\nleft,0.5\nright,1e-3\n",
        "Run 7\r\n\r\n Name ; Seconds ;Size\r\n;;\r\n\"left\";0,5;2.048\r\n",
        "sep=\t\nSECONDS\tNAME\r5E-01\tjoin\r",
        "batch\n1\n\"2,048\"\nbatch\n4\n",
    ];
    let make = |dice: &mut _| {
        let text = mutated_text(dice, &texts);
        match text.len() % 8 {
            0 => mutated_bytes(
                dice,
                &text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
            ),
            1 => mutated_bytes(dice, text.as_bytes()),
            _ => text.into(),
        }
    };
    let read = |bytes: &[u8], path: &std::path::Path| {
        let table = Table::parse(&files::decode(bytes)?, "table", &[])?;
        for (row, column) in table
            .rows()
            .flat_map(|row| table.columns().iter().map(move |column| (row, column)))
        {
            assert!(row.count(column).is_err() || row.number(column).ok().is_none_or(f64::is_finite));
        }
        let scenario = Scenario::new(format!("{FIXTURES}/diamond.pbtxt")).with("cluster", "t4")?;
        let flag = if table.has("batch") { "inputs" } else { "costs" };
        Simulator::new()
            .evaluate(&scenario.with(flag, path.display())?)
            .map(drop)
    };
    run("tables", 500, make, read);
}

#[test]
fn cluster_files() {
    let texts = [
        r#"[[device]]
        name = "gpu"
        count = 16
        memory = "80 GiB"
        bandwidth = "3.35 TB/s"
        peak = { bf16 = "989 TFLOP/s", fp32 = "67 TFLOP/s" }
        price_per_hour = 2.49
        area = [{ name = "flash", holds = "weights", size = "2 MiB", bandwidth = "0.5 GB/s" }]
        [network]
        per_node = 8
        inter_node = "400 Gbit/s""#,
        r#"{"device": [{"name": "a", "base": "t4", "count": 2, "supported_ops": ["MatMul"]},
        {"name": "b", "tensorflow": {"type": "GPU", "num_cores": 1, "frequency": 125, "bandwidth": 2000000,
        "memory_size": 0, "environment": {"architecture": "7"}}}]}"#,
    ];
    let read = |_: &[u8], path: &std::path::Path| {
        let scenario = Scenario::new(format!("{FIXTURES}/diamond.pbtxt")).with("cluster", path.display())?;
        Simulator::new().evaluate(&scenario).map(drop)
    };
    run("cluster-files", 300, |dice| mutated_text(dice, &texts).into(), read);
}
