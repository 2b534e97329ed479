//! `dryfit schema`

use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Arg, ArgMatches, Command};

use crate::error::Result;
use crate::export::schema::SCHEMAS;

pub fn command() -> Command {
    let names = PossibleValuesParser::new(
        SCHEMAS
            .iter()
            .map(|&(name, what, _)| PossibleValue::new(name).help(what)),
    );
    Command::new("schema")
        .about("Print the JSON Schema of a result or of an input file")
        .arg(
            Arg::new("name")
                .value_name("NAME")
                .required(true)
                .ignore_case(true)
                .value_parser(names),
        )
        .after_help("Example:\n  dryfit schema cluster > cluster.schema.json")
}

pub fn text(matches: &ArgMatches) -> Result<String> {
    let name = matches.get_one::<String>("name").map_or("", String::as_str);
    Ok(format!("{:#}\n", crate::api::schema(name)?))
}
