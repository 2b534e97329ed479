//! Runs the guides in `docs/guides`, as a reader would in an empty folder beside `datasets`.
//!
//! A `toml` block whose first line is `# NAME` is saved as that file. In a `console` block, each `$` line is run by
//! the shell, and must exit with 0, or with 1 if it ends in `# exits 1`. The lines after it must be in what it prints,
//! in order, where `…` stands for any text.
#![cfg(unix)]

use std::path::Path;
use std::process::Command;

use crate::support::Folder;

fn squeezed(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn run_session(folder: &Folder, block: &str) -> usize {
    let binaries = Path::new(env!("CARGO_BIN_EXE_dryfit")).parent().unwrap();
    let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap());
    let block = format!("\n{}", block.replace("\\\n", " "));
    let steps: Vec<&str> = block.split("\n$ ").skip(1).collect();
    for step in &steps {
        let (line, shown) = step.split_once('\n').unwrap_or((step, ""));
        let output = Command::new("sh")
            .args(["-c", line])
            .current_dir(folder.path(""))
            .env("PATH", &path)
            .output()
            .unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(
            output.status.code(),
            Some(line.ends_with("# exits 1").into()),
            "{line}\n{printed}"
        );
        let mut rest = &*squeezed(&printed);
        for piece in shown.split(['\n', '…']).map(squeezed) {
            rest = rest
                .split_once(&piece)
                .unwrap_or_else(|| panic!("{line}\ndoes not print `{piece}`:\n{printed}"))
                .1;
        }
    }
    steps.len()
}

fn follow(name: &str) {
    let (root, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")), Folder::new());
    std::os::unix::fs::symlink(root.join("datasets"), folder.path("datasets")).unwrap();
    let guide = std::fs::read_to_string(root.join("docs/guides").join(name)).unwrap();
    let mut commands = 0;
    for block in guide.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("console", session) => commands += run_session(&folder, session),
            ("toml", text) => _ = folder.write(text.lines().next().unwrap().strip_prefix("# ").unwrap(), text),
            (language, _) => assert_eq!(language, "yaml", "{name} has a block that nothing runs"),
        }
    }
    assert!(commands > 0, "{name} has no commands");
}

#[test]
fn fine_tuning() {
    follow("fine-tuning.md");
}

#[test]
fn parallel_plan() {
    follow("parallel-plan.md");
}

#[test]
fn cheapest_service() {
    follow("cheapest-service.md");
}

#[test]
fn choosing_a_gpu() {
    follow("choosing-a-gpu.md");
}

#[test]
fn pull_requests() {
    follow("pull-requests.md");
}

#[test]
fn agent_service() {
    follow("agent-service.md");
}

#[test]
fn my_machine() {
    follow("my-machine.md");
}
