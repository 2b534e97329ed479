//! JSON Schemas, generated from the types that write each result and read each file.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::cluster::ClusterFile;
use crate::files::FORMAT;
use crate::planning::check::Rules;
use crate::report::{Inspection, Report, SearchReport, ServingPlans, ServingReport, SweepReport};
use crate::scenario::Scenario;

/// Its name, what it describes, and the schema.
type Entry = (&'static str, &'static str, fn() -> Value);

pub const SCHEMAS: &[Entry] = &[
    ("report", "What `run --json` prints", written::<Report>),
    ("inspect", "What `inspect --json` prints", written::<Inspection>),
    ("sweep", "What `sweep --json` prints", written::<SweepReport>),
    ("plan", "What `plan --json` prints", written::<SearchReport>),
    ("serving", "What `serving --json` prints", written::<ServingReport>),
    (
        "serving-plans",
        "What `serving --cheapest --json` prints",
        written::<ServingPlans>,
    ),
    (
        "serving-sweep",
        "What `sweep --json` prints for servers",
        written::<SweepReport<ServingReport>>,
    ),
    ("cluster", "A cluster file", read::<ClusterFile>),
    ("scenario", "A scenario file", scenario),
];

fn written<T: JsonSchema>() -> Value {
    SchemaSettings::draft2020_12()
        .for_serialize()
        .into_generator()
        .into_root_schema_for::<T>()
        .to_value()
}

fn read<T: JsonSchema>() -> Value {
    SchemaSettings::draft2020_12()
        .into_generator()
        .into_root_schema_for::<T>()
        .to_value()
}

fn scenario() -> Value {
    let inlined = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    let rules = inlined.into_generator().subschema_for::<Rules>();
    let mut keys = Map::from_iter([
        ("$schema".to_owned(), json!({ "type": "string" })),
        (
            "format".to_owned(),
            json!({ "const": FORMAT, "description": "The version of this format" }),
        ),
        (
            "model".to_owned(),
            json!({ "type": "string", "description": "A preset, or a path relative to this file" }),
        ),
        ("check".to_owned(), rules.to_value()),
    ]);
    for flag in Scenario::FLAGS {
        let mut schema = (flag.schema)();
        schema["description"] = flag.help.into();
        keys.insert(flag.name.to_owned(), schema);
        keys.entry(flag.name.replace('-', "_"))
            .or_insert(json!({ "$ref": format!("#/properties/{}", flag.name) }));
    }
    json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Scenario",
        "description": "A model, with the flags of `dryfit run` as keys.",
        "type": "object",
        "properties": keys,
        "anyOf": [{ "required": ["model"] }, { "required": ["from"] }, { "required": ["from-command"] }],
        "additionalProperties": false,
    })
}
