//! What `--help` says.

use std::process::Command;

use crate::support::run;

const COLUMNS: usize = 80;

/// Of one command, or of the program if `name` is empty.
fn help(name: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dryfit"));
    command
        .args(name.split_whitespace())
        .arg("--help")
        .env("COLUMNS", COLUMNS.to_string());
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

fn every_help() -> Vec<(String, String)> {
    let listing = help("");
    let listed = listing
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty());
    let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let names: Vec<&str> = names.filter(|name| !["", "help"].contains(name)).chain([""]).collect();
    assert!(names.contains(&"run"));
    names.into_iter().map(|name| (name.to_owned(), help(name))).collect()
}

#[test]
fn every_command_has_examples_that_can_be_pasted() {
    for (name, text) in every_help() {
        let (_, examples) = text
            .split_once("\n\nExample")
            .unwrap_or_else(|| panic!("{name} has no example"));
        assert!(examples.contains(&format!("\n  dryfit {name}")), "{name}");
        for line in examples.replace(" \\\n", " ").lines().skip(1) {
            assert!(line.starts_with("  dryfit "), "an example of {name} is wrapped: {line}");
        }
    }
}

#[test]
fn prose_fills_its_lines() {
    for (name, text) in every_help() {
        let lines: Vec<&str> = text.lines().collect();
        let is_prose = |line: &str| line.starts_with(|first: char| first != ' ');
        for pair in lines.windows(2).filter(|pair| is_prose(pair[0]) && is_prose(pair[1])) {
            let next_word = pair[1].split(' ').next().unwrap();
            assert!(
                pair[0].len() + 1 + next_word.len() > COLUMNS,
                "{name} breaks early: {}",
                pair[0]
            );
        }
    }
}

#[test]
fn the_precision_flags_list_every_type_that_they_take() {
    let text = help("run");
    for flag in ["precision", "weight-precision", "kv-precision"] {
        let refusal = run(&format!("run llama-3-8b --cluster t4 --{flag} bool")).stderr;
        let described = text
            .split_once(&format!("--{flag} <TYPE>"))
            .unwrap()
            .1
            .split(" --")
            .next()
            .unwrap();
        let words: Vec<&str> = described.split([' ', ',', '\n']).collect();
        // llama.cpp's many types, which all have an underscore, are named by an example.
        let names = refusal.split_once("choose from ").unwrap().1.trim().split(", ");
        assert_eq!(
            described.contains("llama.cpp"),
            names.clone().any(|name| name.contains('_'))
        );
        for name in names.filter(|name| !name.contains('_')) {
            assert!(words.contains(&name), "--{flag} takes {name}");
        }
    }
}

#[test]
fn a_command_offers_only_what_applies() {
    let (inspect, plan) = (help("inspect"), help("plan"));
    assert!(inspect.contains("--trips") && !inspect.contains("--cluster") && !inspect.contains("`max`"));
    assert!(plan.contains("--zero") && !plan.contains("--fail") && !plan.contains("--nodes"));
}

#[test]
fn flags_can_be_found_by_the_fields_own_words() {
    let text = help("sweep")
        .to_lowercase()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    let words = "micro-batch|gradient accumulation|fsdp|activation checkpointing|disaggregated|mtp|kv cache|qlora";
    for word in words.split('|') {
        assert!(text.contains(word), "{word}");
    }
}
