//! What the shells' scripts offer.

use crate::support::{refuses, run};

#[cfg(unix)]
#[test]
fn bash_offers_what_each_argument_takes() {
    let folder = crate::support::Folder::new();
    let script = folder.write("script", run("completions bash").stdout);
    let offers = |line: &str| {
        let press_tab = r#"source "$0"; COMP_WORDS=(dryfit "$@"); COMP_CWORD=$#
            _dryfit dryfit "${COMP_WORDS[$#]}" "${COMP_WORDS[$# - 1]}"; echo "${COMPREPLY[*]}""#;
        let mut bash = std::process::Command::new("bash");
        bash.args(["-c", press_tab, &script])
            .args(line.split(' '))
            .current_dir(folder.path(""));
        String::from_utf8(bash.output().unwrap().stdout)
            .unwrap()
            .trim()
            .to_owned()
    };
    for (line, name) in [
        ("run lla", "llama-3-8b"),
        ("models lla", "llama-3-8b"),
        ("devices h1", "h100-sxm"),
        ("runtimes v", "vllm"),
        ("run m --cluster h1", "h100-sxm"),
        ("run m --order m", "min-memory"),
        ("run m --costs s", "script"),
    ] {
        assert!(
            offers(line).split(' ').any(|offer| offer == name),
            "{line}: {}",
            offers(line)
        );
    }
    assert_eq!(offers("pack t --allocator "), "greedy best");
    assert_eq!(offers("plan m --objective "), "time cost");
    assert_eq!(offers("run m --batch "), "");
}

#[test]
fn zsh_and_fish_offer_files_beside_names() {
    let line = |shell: &str, naming: &str| {
        let script = run(&format!("completions {shell}")).stdout;
        assert!(!script.contains("FILES_TOO"), "{shell}");
        script.lines().find(|line| line.contains(naming)).unwrap().to_owned()
    };
    for naming in [":model -- ", "--cluster=", "--runtime="] {
        assert!(line("zsh", naming).contains(":{_files; compadd "), "{naming}");
    }
    assert!(line("fish", "-l cluster ").contains(" -r -F -a "));
    assert!(line("fish", "-l batch ").ends_with(" -r -f"));
    assert!(!run("completions bash").stdout.contains("FILES_TOO"));
    refuses("completions dos", "bash");
}
