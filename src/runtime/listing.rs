//! A built-in profile as a file to copy and edit.

use super::{Runtime, built_in};
use crate::error::{Error, Result};
use crate::evidence::FittedValues;
use crate::files;

/// With the numbers of its fitted values, and every key that its file leaves out.
pub fn listing(name: &str) -> Result<String> {
    let mut text = built_in(name)?.to_owned();
    for (name, fitted) in &FittedValues::built_in().0 {
        let spelled = format!("{} # {}", fitted.unit.write(fitted.value), fitted.remark());
        text = text.replace(&format!("{{ fitted = \"{name}\" }}"), &spelled);
    }
    let own: toml::Table = files::from_toml(&text)?;
    let profile = Runtime::from_spec(name)?;
    let all = toml::Table::try_from(&profile).map_err(Error::new)?;
    let inherited = all.iter().filter(|(key, _)| !own.contains_key(*key));
    let line = |(key, value): (&String, &toml::Value)| {
        let fitted = profile
            .fitted_values
            .get(key)
            .and_then(|name| FittedValues::built_in().0.get(name));
        let remark = fitted
            .map(|fitted| format!(" # {}", fitted.remark()))
            .unwrap_or_default();
        format!("{key} = {value}{remark}\n")
    };
    let inherited: String = inherited.map(line).collect();
    // A key after a table's header would belong to that table.
    let first_table = text
        .find("\n[")
        .map_or(text.len(), |at| text[..at].rfind("\n\n").unwrap_or(at) + 1);
    let (keys, tables) = text.split_at(first_table);
    Ok(format!(
        "{keys}\n# Inherited, or at their defaults:\n{inherited}{tables}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::BUILT_IN;

    #[test]
    fn a_listing_opens_as_the_same_profile() {
        for (name, _) in BUILT_IN {
            let copy = Runtime::from_bytes("copy.toml", listing(name).unwrap().as_bytes()).unwrap();
            let keys = |runtime: &Runtime| serde_json::to_value(runtime).unwrap();
            assert_eq!(keys(&copy), keys(&Runtime::from_spec(name).unwrap()), "{name}");
            assert_eq!(copy.stack.as_deref(), Some(*name));
        }
        let edited = Runtime::from_bytes("mine.toml", b"base = 'vllm'\nproduct_speed = 0.2").unwrap();
        assert_eq!(edited.stack, None);
    }
}
