//! Dimensions that are written as arithmetic, such as `past+sequence` or `floor(height/2)`.

const MOST_NESTING: usize = 32;

/// The size that `text` gives, with `size_of` asked for each name in it. `None` if it is no formula or no size.
pub fn evaluate(text: &str, mut size_of: impl FnMut(&str) -> Option<u64>) -> Option<u64> {
    let size = number(text, &mut size_of)?.floor();
    (0.0..2f64.powi(53)).contains(&size).then_some(size as u64)
}

/// The names in a formula. `None` for a plain name, or for text that does not parse.
pub fn names(text: &str) -> Option<Vec<String>> {
    let mut names = Vec::new();
    number(text, &mut |name| {
        names.push(name.to_owned());
        Some(1)
    })?;
    (names != [text]).then_some(names)
}

fn number(text: &str, size_of: &mut dyn FnMut(&str) -> Option<u64>) -> Option<f64> {
    let mut parser = Parser { rest: text, size_of };
    parser.sum(0).filter(|_| parser.rest.trim().is_empty())
}

struct Parser<'a> {
    rest: &'a str,
    size_of: &'a mut dyn FnMut(&str) -> Option<u64>,
}

impl Parser<'_> {
    fn take(&mut self, symbols: &[&'static str]) -> Option<&'static str> {
        let (symbol, rest) = symbols
            .iter()
            .find_map(|&symbol| Some((symbol, self.rest.trim_start().strip_prefix(symbol)?)))?;
        self.rest = rest;
        Some(symbol)
    }

    fn sum(&mut self, depth: usize) -> Option<f64> {
        let mut total = self.product(depth)?;
        while let Some(sign) = self.take(&["+", "-"]) {
            total += self.product(depth)? * if sign == "+" { 1.0 } else { -1.0 };
        }
        Some(total)
    }

    fn product(&mut self, depth: usize) -> Option<f64> {
        let mut total = self.power(depth)?;
        while let Some(symbol) = self.take(&["*", "//", "/", "%"]) {
            let other = self.power(depth)?;
            total = match symbol {
                "*" => total * other,
                "//" => (total / other).floor(),
                "/" => total / other,
                _ => total.rem_euclid(other),
            };
        }
        Some(total)
    }

    fn power(&mut self, depth: usize) -> Option<f64> {
        let depth = Some(depth + 1).filter(|&depth| depth < MOST_NESTING)?;
        if self.take(&["-"]).is_some() {
            return Some(-self.power(depth)?);
        }
        let base = self.atom(depth)?;
        Some(if self.take(&["**"]).is_some() {
            base.powf(self.power(depth)?)
        } else {
            base
        })
    }

    fn atom(&mut self, depth: usize) -> Option<f64> {
        let text = self.rest.trim_start();
        let word;
        (word, self.rest) = text.split_at(
            text.find(|c: char| !c.is_alphanumeric() && !"_.".contains(c))
                .unwrap_or(text.len()),
        );
        if self.take(&["("]).is_none() {
            return match word.chars().next()? {
                '0'..='9' => word.parse().ok(),
                _ => Some((self.size_of)(word)? as f64),
            };
        }
        let mut arguments = vec![self.sum(depth)?];
        while self.take(&[","]).is_some() {
            arguments.push(self.sum(depth)?);
        }
        self.take(&[")"])?;
        Some(match (word.to_lowercase().as_str(), &arguments[..]) {
            ("" | "tofloat", &[a]) => a,
            ("floor" | "floortoint" | "trunctoint" | "int", &[a]) => a.floor(),
            ("ceil" | "ceiling" | "ceiltoint", &[a]) => a.ceil(),
            ("floordiv", &[a, b]) => (a / b).floor(),
            ("inttruediv" | "floattruediv", &[a, b]) => a / b,
            ("mod" | "pythonmod", &[a, b]) => a.rem_euclid(b),
            ("max", _) => arguments.into_iter().fold(f64::MIN, f64::max),
            ("min", _) => arguments.into_iter().fold(f64::MAX, f64::min),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_follow_python() {
        let size = |text| {
            evaluate(text, |name| {
                [("past", 7), ("s0", 10)].iter().find(|n| n.0 == name).map(|n| n.1)
            })
        };
        assert_eq!(size("past+s0"), Some(17));
        assert_eq!(size("2*s0**2 - -past % 4"), Some(199));
        assert_eq!(size("((s0 - 1)//2) + 1"), Some(5));
        assert_eq!(size("Max(1, ceiling(past/2), 3)"), Some(4));
        for text in [
            "past - s0",
            "s0/0",
            "other+1",
            "s0 past",
            "(s0",
            "",
            &"(".repeat(100_000),
        ] {
            assert_eq!(size(text), None);
        }
    }

    #[test]
    fn fuzz_formulas() {
        let texts = [
            "past+sequence",
            "2*s0**2 - -past % 4",
            "((s0 - 1)//2) + 1",
            "Max(1, ceiling(h/2.5), Mod(w, 3))",
        ];
        let read = |bytes: &[u8], _: &_| {
            let text = str::from_utf8(bytes).unwrap();
            assert!(names(text).iter().flatten().all(|name| text.contains(name)));
            evaluate(text, |_| Some(7))
                .map(drop)
                .ok_or_else(|| crate::Error::new("no size"))
        };
        crate::fuzz::run(
            "formulas",
            2000,
            |dice| crate::fuzz::mutated_text(dice, &texts).into(),
            read,
        );
    }

    #[test]
    fn a_plain_name_is_no_formula() {
        assert_eq!(names("a + 2*b"), Some(vec!["a".into(), "b".into()]));
        assert_eq!((names("batch_size"), names("batch size")), (None, None));
    }
}
