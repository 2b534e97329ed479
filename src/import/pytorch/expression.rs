//! Symbolic sizes and the conditions on them, parsed and evaluated, never simplified.
//!
//! An archive spells a size as nested SymPy constructors, and a guard as Python. One small grammar covers both.

use compact_str::{CompactString, format_compact};
use smallvec::SmallVec;

use crate::error::{Result, bail, ensure};
use crate::graph::Func;

const MOST_DEPTH: usize = 100;

#[derive(Debug, Clone, PartialEq)]
pub enum Expr {
    Number(f64),
    Symbol(CompactString),
    Apply(Func, Vec<Expr>),
    /// A function with no rule here. It fails only if it has to be evaluated.
    Unknown(CompactString),
}

/// Python's operators with their precedence. One that starts another comes after it.
const OPERATORS: [(&str, u8, Func); 15] = [
    ("or ", 1, Func::Or),
    ("and ", 2, Func::And),
    ("==", 3, Func::Equal),
    ("!=", 3, Func::NotEqual),
    ("<=", 3, Func::LessEqual),
    (">=", 3, Func::GreaterEqual),
    ("<", 3, Func::Less),
    (">", 3, Func::Greater),
    ("+", 4, Func::Add),
    ("-", 4, Func::Sub),
    ("**", 7, Func::Pow),
    ("*", 5, Func::Mul),
    ("//", 5, Func::FloorDiv),
    ("/", 5, Func::Div),
    ("%", 5, Func::FloorRem),
];
const NEGATION: u8 = 6;

/// The symbol by which a guard refers to an axis of an input.
pub fn axis_symbol(input: &str, axis: usize) -> CompactString {
    format_compact!("{input}[{axis}]")
}

impl Expr {
    pub fn parse(text: &str) -> Result<Self> {
        let mut parser = Parser { rest: text };
        let expr = parser.expression(0, 0)?;
        ensure!(parser.rest.trim().is_empty(), "a size expression goes on after its end");
        Ok(expr)
    }

    /// `None` when a symbol has no value, or a function is unknown or undefined there.
    pub fn evaluate(&self, value_of: &impl Fn(&str) -> Option<f64>) -> Option<f64> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Symbol(name) => value_of(name),
            Self::Unknown(_) => None,
            Self::Apply(func, operands) => {
                let operands: Option<SmallVec<[f64; 4]>> = operands.iter().map(|x| x.evaluate(value_of)).collect();
                match (func, &operands?[..]) {
                    (Func::Mul, all) => Some(all.iter().product()),
                    (Func::And, all) => Some(all.iter().all(|&x| x != 0.0).into()),
                    (Func::Or, all) => Some(all.iter().any(|&x| x != 0.0).into()),
                    (_, all) => func.evaluate(all),
                }
                .filter(|result| !result.is_nan())
            }
        }
    }

    /// The first leaf, from the left, for which `pick` gives something.
    pub fn find<'a, T>(&'a self, pick: &impl Fn(&'a Self) -> Option<T>) -> Option<T> {
        match self {
            Self::Apply(_, operands) => operands.iter().find_map(|operand| operand.find(pick)),
            leaf => pick(leaf),
        }
    }

    pub fn as_symbol(&self) -> Option<&str> {
        if let Self::Symbol(name) = self {
            Some(name)
        } else {
            None
        }
    }
}

fn function(name: &str, mut operands: Vec<Expr>) -> Expr {
    use Func::*;

    let func = match (name, &operands[..]) {
        ("Integer" | "Float" | "ToFloat" | "Identity" | "float", [_]) => return operands.remove(0),
        ("CeilDiv", _) => return Expr::Apply(Ceil, vec![Expr::Apply(Div, operands)]),
        ("ModularIndexing", [_, _, _]) => {
            let modulus = operands.remove(2);
            operands = vec![Expr::Apply(FloorDiv, operands), modulus];
            FloorRem
        }
        ("Add", _) => Add,
        ("Mul", _) => Mul,
        ("Pow" | "PowByNatural" | "FloatPow", _) => Pow,
        ("Rational" | "FloatTrueDiv" | "IntTrueDiv", _) => Div,
        ("FloorDiv" | "CleanDiv", _) => FloorDiv,
        ("Mod" | "PythonMod", _) => FloorRem,
        ("Min" | "min", _) => Min,
        ("Max" | "max", _) => Max,
        ("Abs" | "abs", _) => Abs,
        // Sizes are not negative, so truncating one rounds it down.
        ("floor" | "FloorToInt" | "math.floor" | "TruncToInt" | "TruncToFloat" | "math.trunc" | "int", _) => Floor,
        ("ceiling" | "CeilToInt" | "math.ceil", _) => Ceil,
        ("RoundToInt" | "round", _) => Round,
        ("OpaqueUnaryFn_sqrt" | "math.sqrt" | "torch._sym_sqrt", _) => Sqrt,
        ("Equality" | "Eq", _) => Equal,
        ("Unequality" | "Ne", _) => NotEqual,
        ("LessThan", _) => LessEqual,
        ("StrictLessThan", _) => Less,
        ("GreaterThan", _) => GreaterEqual,
        ("StrictGreaterThan", _) => Greater,
        ("And", _) => And,
        ("Or", _) => Or,
        ("Not", _) => Not,
        ("Where", _) => Select,
        _ => return Expr::Unknown(name.into()),
    };
    Expr::Apply(func, operands)
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> bool {
        self.rest
            .trim_start()
            .strip_prefix(token)
            .map(|rest| self.rest = rest)
            .is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        ensure!(self.eat(token), "a size expression lacks a `{token}`");
        Ok(())
    }

    /// A name or a number, bare or in quotes.
    fn word(&mut self) -> Result<&'a str> {
        let is_quoted = self.eat("'");
        let rest = self.rest.trim_start();
        let is_end = |c: char| {
            if is_quoted {
                c == '\''
            } else {
                !c.is_ascii_alphanumeric() && c != '_' && c != '.'
            }
        };
        let word;
        (word, self.rest) = rest.split_at(rest.find(is_end).unwrap_or(rest.len()));
        ensure!(
            !word.is_empty() && (!is_quoted || self.eat("'")),
            "a size expression lacks a name or a number"
        );
        Ok(word)
    }

    /// Reads operators that bind more tightly than `floor`.
    fn expression(&mut self, floor: u8, mut depth: usize) -> Result<Expr> {
        let mut left = self.operand(depth + 1)?;
        loop {
            let rest = self.rest.trim_start();
            let next = OPERATORS
                .iter()
                .find(|(token, ..)| !rest.starts_with([',', ')']) && rest.starts_with(token));
            let Some(&(token, precedence, func)) = next.filter(|&&(_, precedence, _)| precedence > floor) else {
                return Ok(left);
            };
            self.rest = &rest[token.len()..];
            // Each operator of a chain makes the tree deeper too.
            depth += 1;
            left = Expr::Apply(func, vec![left, self.expression(precedence, depth)?]);
        }
    }

    fn operand(&mut self, depth: usize) -> Result<Expr> {
        ensure!(
            depth <= MOST_DEPTH,
            "a size expression nests more than {MOST_DEPTH} deep"
        );
        if self.eat("(") {
            let inner = self.expression(0, depth)?;
            return self.expect(")").map(|()| inner);
        }
        if self.eat("-") {
            return Ok(Expr::Apply(Func::Neg, vec![self.expression(NEGATION, depth)?]));
        }
        if self.eat("L[") {
            return self.input_axis();
        }
        let word = self.word()?;
        if self.eat("(") {
            return self.call(word, depth);
        }
        Ok(match word {
            "true" | "True" => Expr::Number(1.0),
            "false" | "False" => Expr::Number(0.0),
            "oo" | "int_oo" => Expr::Number(f64::INFINITY),
            _ if word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') => Expr::Symbol(word.into()),
            _ => match word.parse() {
                Ok(number) => Expr::Number(number),
                Err(_) => bail!("a size expression has something that is neither a name nor a number"),
            },
        })
    }

    fn call(&mut self, name: &str, depth: usize) -> Result<Expr> {
        let mut operands = Vec::new();
        while !self.eat(")") {
            let operand = self.expression(0, depth)?;
            // Keyword arguments only state assumptions, such as `positive=True`.
            if self.eat("=") {
                self.word()?;
            } else {
                operands.push(operand);
            }
            ensure!(
                self.eat(",") || self.rest.trim_start().starts_with(')'),
                "a size expression lacks a `)`"
            );
        }
        Ok(match &operands[..] {
            [Expr::Symbol(_)] if name == "Symbol" => operands.remove(0),
            _ => function(name, operands),
        })
    }

    /// The rest of `L['images'][0].size()[2]`. The graph names that input `images_0`.
    fn input_axis(&mut self) -> Result<Expr> {
        let mut path = Vec::new();
        while path.is_empty() || self.eat("[") {
            path.push(self.word()?);
            self.expect("]")?;
        }
        self.expect(".size()[")?;
        let Ok(axis) = self.word()?.parse() else {
            bail!("a guard names an axis that is not a number")
        };
        self.expect("]")?;
        Ok(Expr::Symbol(axis_symbol(&path.join("_").to_lowercase(), axis)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(text: &str) -> Option<f64> {
        let known = [("s0", 224.0), ("s1", 7.0), ("images_0[2]", 30.0)];
        Expr::parse(text)
            .unwrap()
            .evaluate(&|name| Some(known.iter().find(|(known, _)| *known == name)?.1))
    }

    #[test]
    fn constructors_evaluate_as_in_python() {
        for (text, expected) in [
            (
                "Add(FloorDiv(Add(Symbol('s0', positive=True, integer=True), Integer(-1)), Integer(2)), Integer(1))",
                112,
            ),
            ("Mul(Integer(3), Symbol('s0'), Pow(Symbol('s1'), Integer(2)))", 32_928),
            ("TruncToInt(Mul(Float('1.5', precision=53), ToFloat(Symbol('s1'))))", 10),
            ("PythonMod(Mul(Integer(-1), Symbol('s0')), Integer(5))", 1),
            ("CeilDiv(Symbol('s1'), Integer(2))", 4),
            ("ModularIndexing(Symbol('s0'), Integer(10), Integer(4))", 2),
            ("Min(Integer(9223372036854775807), Symbol('s1'))", 7),
            ("GreaterThan(Symbol('s1'), Integer(7))", 1),
            ("StrictGreaterThan(Symbol('s1'), Integer(7))", 0),
        ] {
            assert_eq!(value(text), Some(expected.into()), "{text}");
        }
    }

    #[test]
    fn guards_follow_pythons_precedence() {
        assert_eq!(value("(1 + (((-1) + L['images'][0].size()[2]) // 4)) == 8"), Some(1.0));
        assert_eq!(value("20 - 2*s1 - 1"), Some(5.0));
        assert_eq!(value("-s1**2 % 10"), Some(1.0));
        assert_eq!(value("2 <= s1 and s1 <= 6"), Some(0.0));
    }

    #[test]
    fn what_is_unknown_has_no_value() {
        for text in [
            "Symbol('u0', integer=True)",
            "Gamma(Integer(3))",
            "Mod(Integer(3), Integer(0))",
            "Pow(Integer(3))",
        ] {
            assert_eq!(value(text), None, "{text}");
        }
    }

    #[test]
    fn fuzz_expressions() {
        let texts = [
            "Add(FloorDiv(Add(Symbol('s0', positive=True, integer=True), Integer(-1)), Integer(2)), Integer(1))",
            "TruncToInt(Mul(Float('1.5', precision=53), Pow(Symbol('s1'), Rational(1, 2))))",
            "Where(Not(Eq(s0, 1)), ModularIndexing(s0, 10, 4), CeilDiv(Max(s1, 2), PythonMod(s0, 5)))",
            "(1 + (((-1) + L['images'][0].size()[2]) // 4)) == 8 and -s1**2 % 10 <= math.floor(oo) or True",
        ];
        let read = |bytes: &[u8], _: &_| {
            let value = Expr::parse(str::from_utf8(bytes).unwrap())?.evaluate(&|_| Some(7.0));
            assert!(!value.is_some_and(f64::is_nan));
            Ok(())
        };
        crate::fuzz::run(
            "expressions",
            2000,
            |dice| crate::fuzz::mutated_text(dice, &texts).into(),
            read,
        );
    }

    #[test]
    fn deep_or_broken_text_is_refused() {
        let deep = ["Add(", "(", "-", "1+"].map(|part| part.repeat(100_000) + "1");
        for text in deep
            .iter()
            .map(String::as_str)
            .chain(["", "Add(1", "Add(1 2)", "Symbol('s0)", "1 1", "1.2.3"])
        {
            assert!(Expr::parse(text).is_err(), "{text:.20}");
        }
    }
}
