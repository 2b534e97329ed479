use std::io::Cursor;

use super::*;
use crate::api::Request;

fn ask(engine: &mut Engine, message: Value, file: &[u8]) -> Value {
    engine.reply(message.to_string().as_bytes(), Cursor::new(file), &Monitor::new())
}

fn answer(engine: &mut Engine, line: &str) -> Value {
    let question = Question::parse(line).unwrap();
    ask(
        engine,
        json!({ "ask": "answer", "question": question, "depth": "fixes" }),
        &[],
    )
}

#[test]
fn a_line_is_answered_as_its_request_is() {
    let line = "dryfit run llama-3.2-1b --train --cluster l4 --seq 128";
    let reply = &answer(&mut Engine::default(), line)["value"];
    let request = Request::new("run", ["llama-3.2-1b"])
        .with("train", true)
        .with("cluster", "l4")
        .with("seq", 128);
    assert_eq!(
        reply["json"],
        Simulator::new().respond(&request, &Monitor::new()).unwrap().json()
    );
    assert_eq!(reply["line"], line);
}

#[test]
fn fixes_and_charts_are_worked_out_on_request() {
    let question = Question::parse("run llama-3.2-1b --cluster l4 --capacity 2GiB --output 2").unwrap();
    let mut engine = Engine::default();
    let found = ["verdict", "fixes", "charts"].map(|depth| {
        let reply = ask(
            &mut engine,
            json!({ "ask": "answer", "question": question, "depth": depth }),
            &[],
        );
        ["Does not fit", "These changes fit", "Timeline"]
            .map(|text| reply["value"]["html"].as_str().unwrap().contains(text))
    });
    assert_eq!(found, [[true, false, false], [true, true, false], [true, true, true]]);
}

#[test]
fn a_line_keeps_its_words_through_a_form() {
    let question = Question::parse("run 'my  model.onnx' --dim a=1 --dim=b=2 --nodes --json").unwrap();
    assert!(question.line().starts_with("dryfit run 'my  model.onnx' --dim "));
    assert_eq!(
        json!(question)["flags"],
        json!([["dim", "a=1"], ["dim", "b=2"], ["nodes", null]])
    );
    assert_eq!(Question::parse(&question.line()).unwrap(), question);
}

#[test]
fn a_bad_line_is_refused_with_its_cause() {
    for (line, cause) in [
        ("run 'gpt2", "not closed"),
        ("walk gpt2", "walk"),
        ("run gpt2 gpt2", "too many"),
        ("run gpt2 --clutser t4", "clutser"),
        ("run gpt2 --cluster", "takes a value"),
        ("run gpt2 --train=false", "takes no value"),
        ("run gpt2 --html page.html", "for the command line"),
    ] {
        let reply = ask(&mut Engine::default(), json!({ "ask": "parse", "line": line }), &[]);
        assert!(reply["error"]["cause"].as_str().unwrap().contains(cause), "{reply}");
    }
}

#[test]
fn opened_shards_are_one_model() {
    let (mut engine, name) = (Engine::default(), |shard| {
        format!("llama-3.1-70b-Q6_K-0000{shard}-of-00003.gguf")
    });
    let line = format!("inspect {}", name(1));
    for shard in 1..=3 {
        let bytes = std::fs::read(format!("datasets/fixtures/gguf/{}", name(shard))).unwrap();
        ask(&mut engine, json!({ "ask": "open", "name": name(shard) }), &bytes);
        assert_eq!(answer(&mut engine, &line).get("error").is_some(), shard < 3);
    }
    let on_disk = Scenario::new(format!("datasets/fixtures/gguf/{}", name(1)));
    let opened: Value = serde_json::from_str(answer(&mut engine, &line)["value"]["json"].as_str().unwrap()).unwrap();
    assert_eq!(
        opened["weight_bytes"],
        Simulator::new().inspect(&on_disk).unwrap().weight_bytes
    );
}

#[test]
fn a_config_takes_the_quantization_that_is_opened_with_it() {
    let config = Simulator::new()
        .respond(&Request::new("models", ["llama-3.2-1b"]), &Monitor::new())
        .unwrap()
        .text();
    let quantization = r#"{ "quantization": { "quant_algo": "FP8", "exclude_modules": ["lm_head"] } }"#;
    let (mut engine, folder) = (Engine::default(), tempfile::tempdir().unwrap());
    let weights = [("config.json", &*config), ("hf_quant_config.json", quantization)].map(|(name, text)| {
        std::fs::write(folder.path().join(name), text).unwrap();
        ask(&mut engine, json!({ "ask": "open", "name": name }), text.as_bytes());
        let reply = answer(&mut engine, "inspect config.json");
        let opened: Value = serde_json::from_str(reply["value"]["json"].as_str().unwrap()).unwrap();
        let on_disk = Simulator::new()
            .inspect(&Scenario::new(folder.path()))
            .unwrap()
            .weight_bytes;
        assert_eq!(opened["weight_bytes"], on_disk);
        on_disk
    });
    assert!(weights[1] < weights[0]);
}

#[test]
fn a_form_gets_each_setting_with_its_choices() {
    let flags = &ask(
        &mut Engine::default(),
        json!({ "ask": "flags", "command": "serving" }),
        &[],
    )["value"];
    let find = |name: &str| flags.as_array().unwrap().iter().find(|flag| flag["name"] == name);
    assert!(find("router").unwrap()["schema"].to_string().contains("round-robin"));
    assert!(find("html").is_none());
}
