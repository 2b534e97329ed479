//! What `check` and `diff` print.

use super::{Align, BAD, BOLD, GOOD, Sheet};
use crate::planning::check::{CheckReport, Checked};
use crate::planning::diff::{Amount, Change, Comparison, Judgement, Kind, figures};

const LISTED_PER_KIND: usize = 4;

pub fn diff<S: Sheet>(title: &str, comparison: &Comparison) -> String {
    let mut sheet = S::default();
    sheet.headline(if comparison.failures.is_empty() { BOLD } else { BAD }, title);
    sheet.bullets(&comparison.failures);
    if comparison.changes.is_empty() {
        sheet.note("The settings and the figures are the same.");
    }
    table(
        &mut sheet,
        "Setting",
        of_kind(comparison, Kind::Setting).collect(),
        false,
    );
    changes(&mut sheet, comparison);
    sheet.finish()
}

pub fn check<S: Sheet>(report: &CheckReport) -> String {
    let mut sheet = S::default();
    let (count, failed) = (
        report.scenarios.len(),
        report.scenarios.iter().filter(|checked| !checked.passed).count(),
    );
    let plural = if count == 1 { "" } else { "s" };
    let written = if report.updated {
        format!("Wrote {count} baseline{plural}. ")
    } else {
        String::new()
    };
    match failed {
        0 => sheet.headline(GOOD, &format!("{written}{count} scenario{plural} passed")),
        _ => sheet.headline(BAD, &format!("{written}{failed} of {count} scenario{plural} failed")),
    }
    let columns = [
        ("Scenario", Align::Name),
        ("Step", Align::Right),
        ("Change", Align::Right),
        ("Peak", Align::Right),
        ("Change", Align::Right),
        ("Result", Align::Left),
    ];
    sheet.table(&columns, report.scenarios.iter().map(summary).collect());
    for checked in report.scenarios.iter().filter(|checked| !checked.passed) {
        sheet.headline(BAD, &format!("{} failed", checked.name));
        sheet.bullets(&checked.comparison.failures);
        if !checked.causes.is_empty() {
            let messages = checked
                .causes
                .iter()
                .map(|cause| cause.message.as_str())
                .collect::<Vec<_>>()
                .join("; ");
            let is_dryfit = checked.causes.iter().all(|cause| cause.is_dryfit);
            let acquittal = if is_dryfit {
                "The model and the scenario are unchanged. "
            } else {
                ""
            };
            sheet.note(&format!("{acquittal}Why: {messages}."));
        }
        changes(&mut sheet, &checked.comparison);
    }
    let has = |judgement| {
        report
            .scenarios
            .iter()
            .any(|checked| is_judged(&checked.comparison, judgement))
    };
    if !report.updated && has(Judgement::Worse) {
        sheet.note("If this is intended, accept it with --update and commit the baselines.");
    } else if !report.updated && has(Judgement::Better) {
        sheet.note("Keep the gains with --update: until then, losing them again passes.");
    }
    sheet.finish()
}

fn is_judged(comparison: &Comparison, judgement: Judgement) -> bool {
    comparison
        .changes
        .iter()
        .any(|change| change.verdict == Some(judgement))
}

fn of_kind(comparison: &Comparison, kind: Kind) -> impl Iterator<Item = &Change> {
    comparison.changes.iter().filter(move |change| change.kind == kind)
}

fn summary(checked: &Checked) -> Vec<String> {
    let mut cells = vec![checked.name.clone()];
    for figure in [figures::STEP, figures::PEAK] {
        cells.push(text(&(figure.read)(&checked.report).map(figure.unit), "-"));
        cells.push(
            of_kind(&checked.comparison, Kind::Figure)
                .find(|change| change.name == figure.name)
                .map_or_else(|| "-".to_owned(), relative),
        );
    }
    let is_better = is_judged(&checked.comparison, Judgement::Better);
    cells.push(
        (if !checked.passed {
            "FAILED"
        } else if is_better {
            "better"
        } else {
            "passed"
        })
        .to_owned(),
    );
    cells
}

fn changes(sheet: &mut impl Sheet, comparison: &Comparison) {
    table(sheet, "Figure", of_kind(comparison, Kind::Figure).collect(), false);
    let lists = [
        (Kind::Time, "Part of the step"),
        (Kind::Op, "Op type"),
        (Kind::Node, "Node"),
        (Kind::Memory, "Part of the peak"),
        (Kind::Tensor, "Tensor at the peak"),
    ];
    for (kind, title) in lists {
        let moved: Vec<&Change> = of_kind(comparison, kind).take(LISTED_PER_KIND).collect();
        // The step has said it already.
        let is_all_compute = kind == Kind::Time && moved.iter().all(|change| change.name == "compute");
        if !is_all_compute {
            table(sheet, title, moved, true);
        }
    }
}

fn table(sheet: &mut impl Sheet, title: &str, changes: Vec<&Change>, is_part: bool) {
    let absent = if is_part { "unlisted" } else { "-" };
    let row = |change: &Change| {
        let verdict = change.verdict.map_or(
            "",
            |verdict| if verdict == Judgement::Worse { "WORSE" } else { "better" },
        );
        vec![
            change.label().to_owned(),
            text(&change.before, absent),
            text(&change.after, absent),
            relative(change),
            verdict.to_owned(),
        ]
    };
    let is_text = changes.iter().all(|change| change.kind == Kind::Setting);
    let align = if is_text { Align::Left } else { Align::Right };
    let columns = [
        (title, if is_part { Align::Name } else { Align::Left }),
        ("Before", align),
        ("After", align),
        ("Change", Align::Right),
        ("Verdict", Align::Left),
    ];
    let width = if is_text {
        3
    } else {
        4 + usize::from(changes.iter().any(|change| change.verdict.is_some()))
    };
    sheet.table(
        &columns[..width],
        changes
            .into_iter()
            .map(|change| row(change)[..width].to_vec())
            .collect(),
    );
}

fn text(amount: &Option<Amount>, absent: &str) -> String {
    amount.as_ref().map_or_else(|| absent.to_owned(), Amount::to_string)
}

fn relative(change: &Change) -> String {
    change
        .relative
        .map_or_else(|| "-".to_owned(), |share| format!("{:+.1}%", share * 100.0))
}
