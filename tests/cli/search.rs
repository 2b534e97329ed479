//! The search for a parallel plan.

use crate::support::{json, number, refuses, run, words};

const GPT2: &str = "plan gpt2 --train --seq 1024 --global-batch 16";
const GPT2_XL: &str = "plan gpt2-xl --train --seq 1024 --global-batch 8";

#[test]
fn pruning_changes_the_work_and_not_the_answer() {
    for search in [GPT2, GPT2_XL] {
        let [pruned, whole] = ["", "--exhaustive"].map(|flag| json(&format!("{search} --cluster 4xl4 {flag}")));
        assert_eq!(pruned["plans"], whole["plans"]);
        assert_eq!(whole["evaluated"], whole["candidates"]);
        assert!(number(&pruned, "/evaluated") < number(&whole, "/evaluated"));
        assert_eq!(
            json(&format!("run {}", words(&pruned["plans"][0]["args"]))),
            pruned["plans"][0]["report"]
        );
    }
}

#[test]
fn every_cluster_shows_its_best_plan_or_why_it_has_none() {
    let found = json(&format!(
        "{GPT2} --tp 2 --top 1 --cluster 2xh100-sxm --cluster 2xt4 --cluster 3xl4"
    ));
    let alone = json(&format!("{GPT2} --tp 2 --top 1 --cluster 2xt4"));
    assert_eq!(found["plans"][0]["report"]["scenario"]["cluster"], "2xh100-sxm");
    assert_eq!(found["other_clusters"][0]["args"], alone["plans"][0]["args"]);
    assert_eq!(found["rejected"][0]["cluster"], "3xl4");
}

#[test]
fn no_plan_is_a_verdict_that_names_the_nearest() {
    let line = "plan llama-3-8b --train --cluster 2xt4";
    assert_eq!(run(line).code, 1);
    let found = json(line);
    assert!(number(&found, "/nearest/required_bytes") > number(&found, "/nearest/capacity_bytes"));
}

#[test]
fn the_objective_decides_between_clusters() {
    let best = |objective: &str| {
        let found = json(&format!(
            "{GPT2_XL} --cluster 1xh100-sxm --cluster 4xh100-sxm --top 1 --objective {objective}"
        ));
        found["plans"][0]["report"]["scenario"]["cluster"].clone()
    };
    assert_eq!([best("time"), best("cost")], ["4xh100-sxm", "1xh100-sxm"]);
}

#[test]
fn no_plan_is_a_verdict_and_a_wrong_flag_an_error() {
    let ran = run("plan llama-3-70b --train --cluster 2xl4");
    assert_eq!(ran.code, 1);
    assert!(ran.stdout.contains("Nearest"), "{}", ran.stdout);
    refuses(&format!("{GPT2_XL} --cluster 4xl4 --tp 3"), "heads");
    refuses(&format!("{GPT2_XL} --cluster 4xl4 --margin 100%"), "margin");
}

#[test]
fn the_best_validated_plan_is_on_the_page_and_has_its_launch() {
    let folder = crate::support::Folder::new();
    let page = folder.write("plan.html", "");
    let line = "plan llama-3.1-8b --train --seq 4096 --global-batch 32 --cluster 8xh100-sxm";
    let plan = &json(&format!("{line} --launch --html {page}"))["best_measured"];
    assert_eq!(plan["report"]["scenario"]["launch"], true);
    let html = std::fs::read_to_string(page).unwrap();
    let (_, section) = html.split_once("data-title=\"Validated\"").unwrap();
    assert!(
        section
            .split("</section>")
            .next()
            .unwrap()
            .contains(&crate::support::words(&plan["args"]))
    );
}
