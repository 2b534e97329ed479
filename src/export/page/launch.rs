//! What starts a plan with its own stack.

use maud::{Markup, html};

use super::blocks::{listing, note, section};
use crate::report::Launch;

/// The changes to the user's files, and the new ones.
pub fn files(launch: &Launch) -> Markup {
    html! {
        @for (place, lines) in launch.listings() { (note(&place)) (listing(&lines)) }
    }
}

pub fn launch(launch: Option<&Launch>) -> Markup {
    let Some(launch) = launch else {
        return html! {};
    };
    let steps = html! {
        (files(launch))
        @for line in launch.command_lines() { (listing(&[line])) }
        @for remark in launch.differences.iter().chain(&launch.notes) { (note(remark)) }
    };
    html! { div.launch { (section(&format!("Launch with {}", launch.tool), "", steps)) } }
}
