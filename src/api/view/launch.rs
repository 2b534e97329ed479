//! What starts a plan, and the changes to a recipe.

use super::Page;
use crate::files::command_line;
use crate::report::{Fix, Launch};

/// The changes to the user's files, and the new ones.
fn files(page: &mut Page, launch: &Launch) {
    for (place, lines) in launch.listings() {
        page.command(&place);
        lines.iter().for_each(|line| page.command(&format!("  {line}")));
    }
}

fn commands(page: &mut Page, launch: &Launch) {
    launch.command_lines().for_each(|line| page.command(&line));
}

/// How a fix is made: in the recipe's keys if it changes any, and otherwise as dryfit's own command.
pub fn fix(page: &mut Page, fix: &Fix, shows_command: bool) {
    let launch = fix.launch.as_ref();
    if launch.is_none_or(|launch| launch.edits.is_empty()) {
        page.command(&command_line("run", &fix.args));
    }
    if let Some(launch) = launch.filter(|launch| shows_command || !launch.edits.is_empty()) {
        files(page, launch);
        if shows_command {
            commands(page, launch);
        }
        launch
            .differences
            .iter()
            .for_each(|line| page.command(&format!("but {line}")));
    }
}

pub fn section(page: &mut Page, launch: Option<&Launch>) {
    if let Some(launch) = launch {
        page.heading(&format!("Launch with {}", launch.tool));
        files(page, launch);
        commands(page, launch);
        launch
            .differences
            .iter()
            .chain(&launch.notes)
            .for_each(|note| page.bullet(note));
    }
}
