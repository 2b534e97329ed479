//! No output costs the user a file.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use crate::support::{Folder, refuses, run};

const SMALL: &str = "run gpt2 --prompt 8 --output 2 --cluster t4";

fn dryfit(folder: &Folder, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dryfit"));
    command.current_dir(folder.path("")).args(line.split_whitespace());
    command
}

fn names_in(folder: &Folder) -> Vec<String> {
    let entries = fs::read_dir(folder.path("")).unwrap();
    let mut names: Vec<String> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn a_redirected_stream_gets_the_export_and_then_the_report() {
    let folder = Folder::new();
    symlink("/proc/self/fd/1", folder.path("stdout")).unwrap();
    let log = folder.write("log", "earlier\n");
    let appended = File::options().read(true).append(true).open(log).unwrap();
    let plain = File::create_new(folder.path("plain")).unwrap();
    let named = File::create_new(folder.path("named")).unwrap();
    let unlinked = tempfile::tempfile().unwrap();
    for (mut file, output, start) in [
        (appended, "stdout", "earlier\n{"),
        (plain, "stdout", "{"),
        (named, "named", "{"),
        (unlinked, "stdout", "{"),
    ] {
        let mut command = dryfit(&folder, &format!("{SMALL} --trace {output}"));
        assert!(command.stdout(file.try_clone().unwrap()).status().unwrap().success());
        let mut text = String::new();
        file.rewind().unwrap();
        file.read_to_string(&mut text).unwrap();
        let (trace, report) = text.split_once("\n]}\n").unwrap();
        assert!(trace.starts_with(start) && trace.contains("traceEvents") && report.contains("Fits"));
    }
    assert!(folder.path("stdout").is_symlink());
}

#[test]
fn any_open_descriptor_is_written_through() {
    let folder = Folder::new();
    symlink("/proc/self/fd/0", folder.path("held")).unwrap();
    let log = folder.write("log", "earlier\n");
    let held = File::options().append(true).open(&log).unwrap();
    let ran = dryfit(&folder, &format!("{SMALL} --trace held")).stdin(held).output();
    assert!(ran.unwrap().status.success());
    assert!(fs::read_to_string(log).unwrap().starts_with("earlier\n{"));
}

#[test]
fn no_input_is_overwritten_however_it_was_named() {
    let folder = Folder::new();
    fs::create_dir(folder.path("hf")).unwrap();
    folder.write("hf/config.json", run("models gpt2").stdout);
    folder.write("card.toml", run("devices t4").stdout);
    folder.write("scenario.toml", "model = 'hf'\ncluster = 'card.toml'");
    folder.write(
        "runs.csv",
        "model,cluster,prompt,output,step_seconds\nhf,card.toml,8,2,0.05\nhf,card.toml,8,3,0.07\nhf,card.toml,8,4,0.09\n",
    );
    let calibrate = "calibrate runs.csv --runtime eager --fit launch_time --force -o";
    for (line, input) in [
        (
            "plan gpt2 --train --batch 1 --cluster 2xcard.toml --cluster t4 --html",
            "card.toml",
        ),
        (
            "serving gpt2 --cheapest --concurrency 1 --output 2 --cluster 1xcard.toml --cluster 1xt4 --html",
            "card.toml",
        ),
        (
            "sweep gpt2 --output 2 --vary cluster=t4,2xcard.toml --html",
            "card.toml",
        ),
        (
            "sweep gpt2 --output 2 --cluster t4 --vary model=gpt2,hf --html",
            "hf/config.json",
        ),
        ("sweep scenario.toml --vary output=2 --html", "scenario.toml"),
        ("run scenario.toml --output 2 --trace", "hf/config.json"),
        (calibrate, "card.toml"),
        (calibrate, "hf/config.json"),
    ] {
        let before = fs::read(folder.path(input)).unwrap();
        let ran = dryfit(&folder, &format!("{line} ./{input}")).output().unwrap();
        let message = String::from_utf8(ran.stderr).unwrap();
        assert!(message.contains("would overwrite it"), "{line}: {message}");
        assert_eq!(ran.status.code(), Some(2));
        assert_eq!(fs::read(folder.path(input)).unwrap(), before, "{line}");
    }
}

#[test]
fn two_outputs_cannot_share_a_path() {
    let folder = Folder::new();
    symlink("new", folder.path("link")).unwrap();
    let root = folder.path("").display().to_string();
    for outputs in [
        format!("{SMALL} --html {root}new --trace {root}./new"),
        format!("{SMALL} --html {root}new --trace {root}link"),
        format!("run gpt2 --output 2 --cluster 2xt4 --tp 2 --chakra {root}set --html {root}set.1.et"),
    ] {
        refuses(&outputs, "another output");
        assert_eq!(names_in(&folder), ["link"]);
    }
}

#[test]
fn an_interrupted_export_leaves_the_old_set_and_no_litter() {
    for (name, number) in [("INT", 2), ("TERM", 15), ("KILL", 9)] {
        let folder = Folder::new();
        let old = folder.write("set.0.et", "old");
        // The last rank goes to a pipe, which fills up and holds the command in the middle of the set.
        symlink("/proc/self/fd/1", folder.path("set.1.et")).unwrap();
        let mut command = dryfit(&folder, "run gpt2 --output 32 --cluster 2xt4 --tp 2 --chakra set");
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut pipe = child.stdout.take().unwrap();
        pipe.read_exact(&mut [0]).unwrap();
        let is_named = names_in(&folder).len() == 3;
        let mut held = fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap();
        let root = folder.path("").canonicalize().unwrap();
        let is_held = held.any(|entry| fs::read_link(entry.unwrap().path()).is_ok_and(|file| file.starts_with(&root)));
        assert!(is_named || is_held, "the first rank is staged");
        // Only a file system that has unnamed files can clean up after a process that is given no say.
        let has_unnamed = File::options()
            .write(true)
            .custom_flags(rustix::fs::OFlags::TMPFILE.bits().cast_signed())
            .open(&root)
            .is_ok();
        let (name, number) = if name == "KILL" && !has_unnamed {
            ("TERM", 15)
        } else {
            (name, number)
        };
        let kill = format!("kill -{name} {}", child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_eq!(child.wait().unwrap().signal(), Some(number));
        assert_eq!(names_in(&folder), ["set.0.et", "set.1.et"]);
        assert_eq!(fs::read_to_string(old).unwrap(), "old");
    }
}

#[test]
fn ctrl_c_ends_a_sweep_with_the_rows_that_are_done() {
    let folder = Folder::new();
    assert!(
        Command::new("mkfifo")
            .arg(folder.path("card.toml"))
            .status()
            .unwrap()
            .success()
    );
    let mut command = dryfit(
        &folder,
        "sweep gpt2 --output 2 --cluster card.toml --vary batch=1..20000",
    );
    let child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    // This returns once the sweep has begun, and has opened its cluster.
    fs::write(folder.path("card.toml"), run("devices l4").stdout).unwrap();
    let kill = format!("kill -INT {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    let ran = child.wait_with_output().unwrap();
    assert_eq!(ran.status.code(), Some(130));
    assert!(String::from_utf8(ran.stdout).unwrap().contains("stopped early"));
}
