//! `pack`, and the offsets of a run.

use crate::support::{Folder, json, number, refuses, run};

/// Each buffer meets the next. Greedy needs 7 bytes, and 5 are enough.
const CHAIN: &str = "id,lower,upper,size\na,0,2,3\nb,1,3,2\nc,2,4,2\nd,3,5,3\n";

#[test]
fn a_plan_over_capacity_is_printed_and_exits_with_one() {
    let folder = Folder::new();
    let table = folder.write("chain.csv", CHAIN);
    let greedy = run(&format!("pack {table} --allocator greedy --capacity 5"));
    assert_eq!(
        greedy.stdout,
        "id,lower,upper,size,offset\na,0,2,3,0\nb,1,3,2,5\nc,2,4,2,3\nd,3,5,3,0\n"
    );
    assert!(
        greedy.code == 1 && greedy.stderr.contains("2 over capacity; try --allocator best"),
        "{}",
        greedy.stderr
    );
    assert_eq!(run(&format!("pack {table} --capacity 5")).code, 0);
    assert_eq!(
        number(&json(&format!("pack {table} --alignment 16")), "/height_bytes"),
        32.0
    );
}

#[test]
fn other_columns_are_kept_and_each_device_has_its_own_arena() {
    let folder = Folder::new();
    let text =
        "Buffers\r\nID;Lower;Upper;Size;Offset;Note;device\r\na;0;2;1 KiB;7;=1+1;npu\r\n\r\na;0;2;2.048;7;;cpu\r\n";
    let packed = run(&format!("pack {}", folder.write("sheet.csv", text))).stdout;
    assert_eq!(
        packed,
        "id,lower,upper,size,Note,device,offset\na,0,2,1024,'=1+1,npu,0\na,0,2,2048,,cpu,0\n"
    );
}

#[test]
fn a_malformed_table_names_its_row() {
    let folder = Folder::new();
    for (row, naming) in [
        ("e,0,1,many", "line 6, column `size`"),
        ("e,0,1,-4", "line 6, column `size`"),
        ("e,0.5,1,4", "line 6, column `lower`"),
        ("e,0,1", "line 6, column `size`: the cell is empty"),
        ("e,3,3,4", "line 6: `e` is never alive"),
        ("a,0,1,4", "line 6: `a` is also the id"),
        ("e,0,1,9000000000000000000", "line 6"),
    ] {
        refuses(
            &format!("pack {}", folder.write("bad.csv", format!("{CHAIN}{row}\n"))),
            naming,
        );
    }
    refuses(
        &format!("pack {}", folder.write("bad.csv", "id,lower,size\na,0,1\n")),
        "no column `upper`",
    );
    refuses(
        &format!("pack {} --allocator caching", folder.write("chain.csv", CHAIN)),
        "greedy, best",
    );
}

#[test]
fn packing_the_offsets_of_a_run_gives_its_arena() {
    let folder = Folder::new();
    let offsets = folder.path("offsets.csv").display().to_string();
    let scenario = "run datasets/fixtures/resnet50.pb --cluster t4 --runtime tflite-micro --allocator best";
    let report = json(&format!("{scenario} --offsets {offsets}"));
    let arena = number(&report, "/devices/0/reserved_bytes") - number(&report, "/devices/0/memory/weights_bytes");
    assert_eq!(number(&json(&format!("pack {offsets}")), "/height_bytes"), arena);
    refuses(
        &format!("{scenario} --allocator ideal --offsets {offsets}"),
        "--allocator greedy",
    );
}

#[test]
fn a_failure_names_what_does_not_fit() {
    let said = |line: &str| {
        crate::support::run(line)
            .stdout
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    };
    // 70.6 billion parameters of 2 bytes.
    let text = said("run llama-3.1-70b --cluster 2xh100-sxm --output 2");
    assert!(
        text.contains("the weights alone do not fit: they take 131 GiB"),
        "{text}"
    );
    assert!(text.contains("against the 2 replicas that do not fit"), "{text}");
    let text = said("run gpt2 --train --seq 1024 --batch 64 --cluster t4");
    assert!(text.contains("Failure memory runs out at "), "{text}");
}
