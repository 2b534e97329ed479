//! What starts a plan, and the changes to a recipe.

use super::Page;
use crate::files::{command_line, shell_line};
use crate::report::{Edit, Fix, Launch};

/// The changes to the user's files, and the new ones.
fn files(page: &mut Page, launch: &Launch) {
    let new = launch.files.iter();
    let new = new.map(|(name, text)| (format!("save as {name}:"), text.lines().map(str::to_owned).collect()));
    for (place, lines) in Edit::by_place(&launch.edits).chain(new) {
        page.command(&place);
        lines.iter().for_each(|line| page.command(&format!("  {line}")));
    }
}

fn commands(page: &mut Page, launch: &Launch) {
    for command in launch.prefill_command.iter().chain([&launch.command]) {
        page.command(&shell_line(command));
    }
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
