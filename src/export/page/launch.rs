//! What starts a plan with its own stack.

use maud::{Markup, html};

use super::blocks::{listing, note, section};
use crate::files::shell_line;
use crate::report::{Edit, Launch};

/// The changes to the user's files, and the new ones.
pub fn files(launch: &Launch) -> Markup {
    let new = launch.files.iter();
    let new = new.map(|(name, text)| (format!("save as {name}:"), text.lines().map(str::to_owned).collect()));
    html! {
        @for (place, lines) in Edit::by_place(&launch.edits).chain(new) { (note(&place)) (listing(&lines)) }
    }
}

pub fn launch(launch: Option<&Launch>) -> Markup {
    let Some(launch) = launch else {
        return html! {};
    };
    let steps = html! {
        (files(launch))
        @for command in launch.prefill_command.iter().chain([&launch.command]) { (listing(&[shell_line(command)])) }
        @for remark in launch.differences.iter().chain(&launch.notes) { (note(remark)) }
    };
    html! { div.launch { (section(&format!("Launch with {}", launch.tool), "", steps)) } }
}
