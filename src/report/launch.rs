//! What starts a plan with its own stack.

use std::collections::BTreeMap;

use serde_json::Value;

use super::records;
use crate::files::shell_line;

records! {
    /// The command and the files that start a plan.
    pub struct Launch {
        /// The program that they are for.
        pub tool: String,
        /// Its words, without any quoting.
        pub command: Vec<String>,
        /// Where prompts have a pool of their own: the command for that pool.
        pub prefill_command: Option<Vec<String>>,
        /// New files that the command names: the text of each, by its name.
        pub files: BTreeMap<String, String>,
        /// With a recipe: what to change in it, before its files are used.
        pub edits: Vec<Edit>,
        /// Each setting that the tool cannot be told, so that it would not run quite the plan that was simulated.
        pub differences: Vec<String>,
        /// What is left to do.
        pub notes: Vec<String>,
    }

    /// One key of a recipe that has to change.
    pub struct Edit {
        /// The file that has it. Absent for an option of a command line.
        pub file: Option<String>,
        /// With a dot between its levels.
        pub key: String,
        /// Its new value. Null removes it.
        pub value: Value,
        /// The value is items to add to a list.
        pub is_added: bool,
    }
}

fn word(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => format!("[{}]", items.iter().map(word).collect::<Vec<_>>().join(", ")),
        other => other.to_string(),
    }
}

impl Edit {
    /// As on a command line.
    fn option(&self) -> String {
        let values = match &self.value {
            Value::Bool(true) => Vec::new(),
            Value::Array(items) => items.iter().map(word).collect(),
            single => vec![word(single)],
        };
        shell_line(&[vec![self.key.clone()], values].concat())
    }

    /// Those of one place, as they are to be written there: a level is named once, and its keys are indented.
    fn lines(edits: &[Self]) -> Vec<String> {
        let (mut lines, mut open): (_, Vec<&str>) = (Vec::new(), Vec::new());
        for edit @ Self { key, value, .. } in edits {
            if value.is_null() || edit.file.is_none() {
                lines.push(if value.is_null() {
                    format!("remove {key}")
                } else {
                    edit.option()
                });
                open.clear();
                continue;
            }
            let mut levels: Vec<&str> = key.split('.').collect();
            let name = levels.pop().unwrap_or_default();
            let shared = levels.iter().zip(&open).take_while(|(a, b)| a == b).count();
            let indent = |depth: usize| "  ".repeat(depth);
            lines.extend((shared..levels.len()).map(|depth| format!("{}{}:", indent(depth), levels[depth])));
            let remark = if edit.is_added {
                "  # beside any that it has"
            } else {
                ""
            };
            lines.push(format!("{}{name}: {}{remark}", indent(levels.len()), word(value)));
            open = levels;
        }
        lines
    }

    /// The edits in words, under the place where they are made.
    fn by_place(edits: &[Self]) -> impl Iterator<Item = (String, Vec<String>)> {
        edits.chunk_by(|a, b| a.file == b.file).map(|edits| {
            let place = edits[0].file.as_deref().unwrap_or("your command");
            (format!("in {place}:"), Self::lines(edits))
        })
    }
}

impl Launch {
    /// The changes to the user's files and the new ones, each as lines under the words that say where they go.
    pub(crate) fn listings(&self) -> impl Iterator<Item = (String, Vec<String>)> {
        let new = self.files.iter();
        let new = new.map(|(name, text)| (format!("save as {name}:"), text.lines().map(str::to_owned).collect()));
        Edit::by_place(&self.edits).chain(new)
    }

    /// Quoted for a shell, in the order in which they are started.
    pub(crate) fn command_lines(&self) -> impl Iterator<Item = String> {
        let commands = self.prefill_command.iter().chain([&self.command]);
        commands.map(|words| shell_line(words))
    }
}
