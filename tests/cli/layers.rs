//! The source keeps the order of folders that `docs/architecture.md` lists.

use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

const EXCEPTION: (&str, &str) = ("simulator", "serving");

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

#[test]
fn a_folder_uses_only_those_above_it() {
    let manual = fs::read_to_string("docs/architecture.md").unwrap();
    let table = manual.split_once("| Folder in `src`").unwrap().1.lines().skip(2);
    let rows: Vec<&str> = table.map_while(|row| row.split('|').nth(1)).collect();
    let row_of = |folder: &str| rows.iter().position(|row| row.contains(&format!("`{folder}`")));
    let used_folder = Regex::new("crate::([a-z_]+)::").unwrap();

    let mut upward = Vec::new();
    for path in sources(Path::new("src")) {
        let folder = path.iter().nth(1).unwrap().to_str().unwrap().trim_end_matches(".rs");
        let name = path.file_stem().unwrap().to_str().unwrap();
        let is_for_tests = |name: &str| name.ends_with("tests") || ["testing", "fuzz", "checker"].contains(&name);
        if path.extension().unwrap() != "rs" || is_for_tests(name) || is_for_tests(folder) {
            continue;
        }
        if ["lib", "main"].contains(&folder) {
            continue;
        }
        let own = row_of(folder).unwrap_or_else(|| panic!("`{folder}` is not in the table"));
        let text = fs::read_to_string(&path).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
        for used in lines.flat_map(|line| used_folder.captures_iter(line)) {
            if row_of(&used[1]) > Some(own) && (folder, &used[1]) != EXCEPTION {
                upward.push(format!("{} uses {}", path.display(), &used[1]));
            }
        }
    }
    assert_eq!(upward, [""; 0]);
}
