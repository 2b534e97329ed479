//! Runs the guides in `docs/guides` and the other pages with commands, as a reader would in an empty folder beside `datasets`.
//!
//! In a `console` block, each `$` line is run by bash. It must exit with 0, or with 1 if it ends in `# exits 1`, and the
//! lines after it must be all that it prints; `| head` or `| sed` shortens them. Any other block whose first line is
//! `# NAME` is saved as that file.
//!
//! `UPDATE_GUIDES=1 cargo test --test cli guides` writes today's output into the guides.
#![cfg(unix)]

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::Folder;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const FENCE: &str = "```";

/// What a command prints, with its warnings in their place.
fn output_of(command: &str, folder: &Folder) -> String {
    let binaries = Path::new(env!("CARGO_BIN_EXE_dryfit")).parent().unwrap();
    let output = Command::new("bash")
        .args(["-o", "pipefail", "-c", &format!("exec 2>&1\n{command}")])
        .current_dir(folder.path(""))
        .env(
            "PATH",
            format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()),
        )
        .env("NO_COLOR", "1")
        .output()
        .unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let expected_code = command.trim_end().ends_with("# exits 1").into();
    assert_eq!(output.status.code(), Some(expected_code), "{command}\n{printed}");
    let lines = printed.trim_end().lines();
    lines.map(|line| format!("{}\n", line.trim_end())).collect()
}

/// A console block, with what its commands print now.
fn rerun(session: &str, folder: &Folder) -> String {
    let mut fresh = String::new();
    let mut lines = session.split_inclusive('\n');
    while let Some(line) = lines.next() {
        let Some(mut command) = line.strip_prefix("$ ").map(str::to_owned) else {
            continue;
        };
        while command.ends_with("\\\n") {
            command += lines.next().expect("the command goes on");
        }
        fresh += &format!("$ {command}{}", output_of(&command, folder));
    }
    fresh
}

/// The page, with every console block run again.
fn refreshed(page: &str) -> String {
    let folder = Folder::new();
    std::os::unix::fs::symlink(Path::new(ROOT).join("datasets"), folder.path("datasets")).unwrap();
    let mut fresh = String::new();
    let mut lines = page.split_inclusive('\n');
    while let Some(line) = lines.next() {
        fresh += line;
        let Some(language) = line.trim_end().strip_prefix(FENCE) else {
            continue;
        };
        // A block ends at a fence as long as its first, so a longer one can hold output that has fences of its own.
        let fence = &line[..line.find(|c| c != '`').unwrap()];
        let mut block: String = lines.by_ref().take_while(|line| line.trim_end() != fence).collect();
        let name = block.lines().next().and_then(|first| first.strip_prefix("# "));
        if language.trim_start_matches('`') == "console" {
            block = rerun(&block, &folder);
        } else if let Some(name) = name.filter(|name| !name.contains([' ', '/'])) {
            folder.write(name, &block);
        }
        fresh += &format!("{block}{fence}\n");
    }
    fresh
}

fn follow(name: &str) {
    let path = Path::new(ROOT).join(name);
    let page = fs::read_to_string(&path).unwrap();
    assert!(page.contains("console\n$ "), "{name} has no commands");
    let fresh = refreshed(&page);
    if std::env::var_os("UPDATE_GUIDES").is_some() {
        return fs::write(path, fresh).unwrap();
    }
    let first_change = page
        .lines()
        .zip(fresh.lines())
        .find(|(shown, printed)| shown != printed);
    assert!(
        page == fresh,
        "{name} is out of date; run this test with UPDATE_GUIDES=1. Shown, and printed: {first_change:#?}"
    );
}

macro_rules! pages {
    ($($test:ident $path:literal)*) => {
        const FOLLOWED: &[&str] = &[$($path),*];
        $(#[test]
        fn $test() {
            follow($path);
        })*
    };
}

pages! {
    agent_service "docs/guides/agent-service.md"
    cheapest_service "docs/guides/cheapest-service.md"
    choosing_a_gpu "docs/guides/choosing-a-gpu.md"
    fine_tuning "docs/guides/fine-tuning.md"
    memory "docs/memory.md"
    my_machine "docs/guides/my-machine.md"
    parallel_plan "docs/guides/parallel-plan.md"
    pull_requests "docs/guides/pull-requests.md"
    readme "README.md"
}

#[test]
fn every_guide_and_every_page_with_commands_has_a_test() {
    for folder in ["docs", "docs/guides"] {
        for entry in fs::read_dir(Path::new(ROOT).join(folder)).unwrap().map(Result::unwrap) {
            let name = format!("{folder}/{}", entry.file_name().display());
            let has_commands = fs::read_to_string(entry.path()).is_ok_and(|page| page.contains("```console"));
            assert!(
                FOLLOWED.contains(&&*name) || !(has_commands || folder == "docs/guides"),
                "list {name} above"
            );
        }
    }
}

#[test]
fn stale_output_is_replaced_and_prose_is_kept() {
    let page =
        |shown: &str| format!("Text\n```toml\n# a.toml\nb = 1\n```\n```console\n$ tail -1 \\\n  a.toml\n{shown}```\n");
    assert_eq!(refreshed(&page("old\nlines\n")), page("b = 1\n"));
}
