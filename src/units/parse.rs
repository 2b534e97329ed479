//! Quantities as people write them: `80GiB`, `3.35 TB/s`, `989 TFLOPS`, `50ms`, `5%`, `15e12`.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::Picos;
use crate::error::{Error, Result, bail, ensure, error};

/// Splits `1.5e3 GB` into its number and its unit.
fn split(text: &str) -> Result<(f64, &str)> {
    let text = text.trim();
    let bytes = text.as_bytes();
    let is_exponent = |at: usize| {
        matches!(bytes.get(at), Some(b'e' | b'E'))
            && bytes
                .get(at + 1)
                .is_some_and(|next| next.is_ascii_digit() || b"+-".contains(next))
    };
    let end = (0..bytes.len())
        .find(|&at| !(bytes[at].is_ascii_digit() || b".,_+-".contains(&bytes[at]) || is_exponent(at)))
        .unwrap_or(bytes.len());
    let (digits, unit) = text.split_at(end);
    ensure!(
        !digits.contains(','),
        "`{text}` has a comma, which could mark decimals or thousands",
        help("write a point for decimals and no separator for thousands, as in 1234.5")
    );
    let number: f64 = digits
        .replace('_', "")
        .parse()
        .map_err(|_| error!("`{text}` is not a number"))?;
    ensure!(number.is_finite(), "`{text}` is too large");
    ensure!(number >= 0.0, "`{text}` is negative");
    Ok((number, unit.trim()))
}

/// A plain number that is finite and not negative.
pub fn parse_number(text: &str) -> Result<f64> {
    let (number, unit) = split(text)?;
    ensure!(unit.is_empty(), "`{text}` is not a plain number");
    Ok(number)
}

/// A whole number: `4096`, `15e12`, `300B` or `1.4T`. `k` is refused, since `8k` may be 8,000 or 8,192.
pub fn parse_count(text: &str) -> Result<u64> {
    if let Ok(count) = text.trim().parse() {
        return Ok(count);
    }
    ensure!(
        !text.trim().eq_ignore_ascii_case("max"),
        "this size is not searched for",
        help("give a number; --batch and --seq take `max`, and when generating --seq is the prompt")
    );
    let (number, unit) = split(text)?;
    let scale = match unit {
        "" if number > 0.0 && number < 1000.0 && text.trim().ends_with(".000") => bail!(
            "`{text}` could mean {number} or {}",
            number * 1e3,
            help("write the number with no separator")
        ),
        "" => 1.0,
        "M" => 1e6,
        "B" | "G" => 1e9,
        "T" => 1e12,
        "k" | "K" => {
            bail!(
                "`{text}` could mean {} or {}",
                number * 1e3,
                number * 1024.0,
                help("write the number in full")
            )
        }
        _ => bail!("`{text}` is not a whole number"),
    };
    let count = number * scale;
    ensure!(
        (count - count.round()).abs() <= count * 1e-15,
        "`{text}` is not a whole number"
    );
    ensure!(count < u64::MAX as f64, "`{text}` is too large");
    Ok(count.round() as u64)
}

/// The factor of `k`, `Mi`, `G` and so on, in any case.
fn prefix(text: &str) -> Option<f64> {
    let text = text.trim().to_ascii_lowercase();
    let (letter, base) = text
        .strip_suffix('i')
        .map_or((text.as_str(), 1000f64), |letter| (letter, 1024.0));
    ["", "k", "m", "g", "t", "p"]
        .iter()
        .position(|&known| known == letter)
        .map(|power| base.powi(power as i32))
}

fn strip_any<'a>(text: &'a str, suffixes: &[&str]) -> Option<&'a str> {
    suffixes.iter().find_map(|suffix| {
        let at = text.len().checked_sub(suffix.len())?;
        text.get(at..)?.eq_ignore_ascii_case(suffix).then(|| &text[..at])
    })
}

fn bytes_per_unit(unit: &str) -> Option<f64> {
    match strip_any(unit, &["bits", "bit"]) {
        Some(rest) => Some(prefix(rest)? / 8.0),
        None => prefix(strip_any(unit, &["bytes", "byte", "b"])?),
    }
}

fn parse_size(text: &str) -> Result<u64> {
    if let Ok(bytes) = text.trim().parse() {
        return Ok(bytes);
    }
    let (number, unit) = split(text)?;
    let scale = if unit.is_empty() {
        Some(1.0)
    } else {
        bytes_per_unit(unit)
    };
    let scale = scale.ok_or_else(|| {
        error!(
            "`{text}` is not a size",
            help("write it like `80 GiB`, `512 MB` or in bytes")
        )
    })?;
    ensure!(number * scale < u64::MAX as f64, "`{text}` is too large");
    Ok((number * scale).round() as u64)
}

fn positive_rate(text: &str, rate: f64) -> Result<f64> {
    ensure!(
        rate >= 1.0 && rate.is_finite(),
        "a rate of `{text}` would never finish",
        help("give a rate above zero")
    );
    Ok(rate)
}

fn parse_byte_rate(text: &str) -> Result<f64> {
    let (number, unit) = split(text)?;
    let scale = strip_any(unit, &["/s", "/sec", "ps"]).and_then(|amount| match amount.strip_suffix('b') {
        // `Gb/s` and `Gbps` are bits by convention.
        Some(rest) => Some(prefix(rest)? / 8.0),
        None => bytes_per_unit(amount),
    });
    ensure!(
        !["gb/s", "tb/s", "mb/s"].contains(&unit),
        "`{text}` could be bits or bytes",
        help("write `GB/s` for bytes or `Gbit/s` for bits")
    );
    let scale = scale.ok_or_else(|| {
        error!(
            "`{text}` is not a bandwidth",
            help("write it like `3.35 TB/s` or `400 Gbit/s`")
        )
    })?;
    positive_rate(text, number * scale)
}

fn parse_flop_rate(text: &str) -> Result<f64> {
    let (number, unit) = split(text)?;
    let scale = strip_any(unit, &["flop/s", "flops/s", "flops", "op/s", "ops/s", "ops"]).and_then(prefix);
    let scale = scale.ok_or_else(|| error!("`{text}` is not a compute rate", help("write it like `989 TFLOP/s`")))?;
    positive_rate(text, number * scale)
}

fn parse_seconds(text: &str) -> Result<f64> {
    let (number, unit) = split(text)?;
    let scale = match unit.to_lowercase().as_str() {
        "" if number == 0.0 => 0.0,
        "ps" => 1e-12,
        "ns" => 1e-9,
        "us" | "µs" | "μs" => 1e-6,
        "ms" => 1e-3,
        "s" | "sec" => 1.0,
        "min" => 60.0,
        "h" => 3600.0,
        "d" | "days" => 86_400.0,
        _ => bail!(
            "`{text}` is not a time",
            help("give a unit, as in `50ms`, `2us` or `1s`")
        ),
    };
    Ok(number * scale)
}

fn parse_duration(text: &str) -> Result<Picos> {
    let time = Picos::from_seconds(parse_seconds(text)?);
    ensure!(time < Picos::MAX, "`{text}` is too long");
    Ok(time)
}

fn parse_share(text: &str) -> Result<f64> {
    match split(text)? {
        (percent, "%") => Ok(percent / 100.0),
        (fraction, "") if fraction < 1.0 => Ok(fraction),
        _ => bail!(
            "`{text}` is not a share",
            help("write it like `5%`, or as a fraction below 1")
        ),
    }
}

/// Drops the noise of binary fractions, so that a printed quantity reads as it was typed.
fn tidy(number: f64) -> f64 {
    format!("{number:.12e}").parse().unwrap_or(number)
}

fn exact_size(bytes: u64) -> String {
    [
        (1 << 30, "GiB"),
        (1_000_000_000, "GB"),
        (1 << 20, "MiB"),
        (1_000_000, "MB"),
        (1 << 10, "KiB"),
    ]
    .into_iter()
    .find(|(unit, _)| bytes > 0 && bytes.is_multiple_of(*unit))
    .map_or_else(|| bytes.to_string(), |(unit, name)| format!("{}{name}", bytes / unit))
}

fn exact_duration(time: Picos) -> String {
    let units = [(1e12, "s"), (1e9, "ms"), (1e6, "us")];
    let (scale, name) = units
        .into_iter()
        .find(|(scale, _)| time.0 as f64 >= *scale)
        .unwrap_or((1e3, "ns"));
    format!("{}{name}", time.0 as f64 / scale)
}

/// Declares a quantity that flags and files hold as text, and that prints as text that parses back.
macro_rules! quantity {
    ($(#[$doc:meta])* $name:ident($inner:ty), $example:literal, $parse:expr, $print:expr) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, PartialOrd)]
        pub struct $name(pub $inner);

        impl FromStr for $name {
            type Err = Error;
            fn from_str(text: &str) -> Result<Self> {
                $parse(text).map(Self)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&$print(self.0))
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(AsText($example))?.parse().map_err(de::Error::custom)
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> Cow<'static, str> {
                stringify!($name).into()
            }
            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "type": ["string", "number"], "examples": [$example] })
            }
        }
    };
}

quantity!(
    /// Bytes.
    ByteSize(u64), "80 GiB", parse_size, exact_size
);
quantity!(
    /// Bytes per second, above zero.
    ByteRate(f64), "3.35 TB/s", parse_byte_rate, |rate: f64| format!("{}GB/s", tidy(rate / 1e9))
);
quantity!(
    /// Operations per second, above zero.
    FlopRate(f64), "989 TFLOP/s", parse_flop_rate, |rate: f64| format!("{}TFLOP/s", tidy(rate / 1e12))
);
quantity!(
    /// A length of time.
    Duration(Picos), "50ms", parse_duration, exact_duration
);
quantity!(
    /// In seconds: a time that may be years long.
    Lifetime(f64), "50000h", parse_seconds, |seconds: f64| format!("{}h", tidy(seconds / 3600.0))
);
quantity!(
    /// A part of a whole, where 1 is all of it.
    Share(f64), "5%", parse_share, |share: f64| format!("{}%", tidy(share * 100.0))
);

/// Takes a string or a bare number, and leaves the judging to the quantity's parser.
struct AsText(&'static str);

impl de::Visitor<'_> for AsText {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a quantity such as \"{}\"", self.0)
    }
    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.to_owned())
    }
    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }
    fn visit_u64<E>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }
    fn visit_f64<E>(self, number: f64) -> Result<String, E> {
        Ok(number.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_usual_spellings() {
        assert_eq!("80GiB".parse(), Ok(ByteSize(80 << 30)));
        assert_eq!("1.5 gb".parse(), Ok(ByteSize(1_500_000_000)));
        assert_eq!("15e3".parse(), Ok(ByteSize(15_000)));
        assert_eq!("3.35 TB/s".parse(), Ok(ByteRate(3.35e12)));
        for bits in ["400Gbit/s", "400 Gb/s", "400Gbps"] {
            assert_eq!(bits.parse(), Ok(ByteRate(50e9)));
        }
        for flops in ["989 TFLOP/s", "989TFLOPS", "989 tops"] {
            assert_eq!(flops.parse(), Ok(FlopRate(989e12)));
        }
        assert_eq!("2us".parse(), Ok(Duration(Picos(2_000_000))));
        assert_eq!("5%".parse(), Ok(Share(0.05)));
        assert_eq!(parse_count("1.4T"), Ok(1_400_000_000_000));
    }

    #[test]
    fn refuses_what_is_wrong_or_ambiguous() {
        for size in ["24 GFLOP/s", "1,5 GB", "-1", "", "1e400"] {
            assert!(size.parse::<ByteSize>().is_err(), "{size}");
        }
        for rate in ["0 GB/s", "900", "900 gb/s"] {
            assert!(rate.parse::<ByteRate>().is_err(), "{rate}");
        }
        assert!("50".parse::<Duration>().is_err());
        assert!(parse_count("8k").is_err() && parse_count("1.5").is_err());
    }

    #[test]
    fn printing_parses_back() {
        for bytes in [0, 1, 1536, 80 << 30, 85_017_493_504, u64::MAX] {
            assert_eq!(ByteSize(bytes).to_string().parse(), Ok(ByteSize(bytes)));
        }
        for time in [0, 1, 2_500_000, 50_000_000_000] {
            assert_eq!(Duration(Picos(time)).to_string().parse(), Ok(Duration(Picos(time))));
        }
    }
}
