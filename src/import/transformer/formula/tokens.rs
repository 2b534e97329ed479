//! Cuts a formula into words.

use crate::error::{Result, ensure, error};

const MOST_TOKENS: usize = 4096;
/// Longer ones first.
const SIGNS: [&str; 21] = [
    "??", "==", "!=", "<=", ">=", "//", "<", ">", "+", "-", "*", "/", "%", "=", ",", ".", "(", ")", "[", "]", "\n",
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Token<'a> {
    /// A name, a keyword or a sign.
    Word(&'a str),
    Key(&'a str),
    Number(f64),
    Text(&'a str),
}

pub fn is_in_word(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

/// A line ends a statement, except within brackets.
pub fn tokens(formula: &str) -> Result<Vec<Token<'_>>> {
    let (mut found, mut rest, mut open) = (Vec::new(), formula, 0usize);
    while let Some(first) = rest.chars().next() {
        let after = &rest[first.len_utf8()..];
        let run =
            |belongs: fn(char) -> bool| first.len_utf8() + after.find(|next| !belongs(next)).unwrap_or(after.len());
        let length = match first {
            '#' => run(|next| next != '\n'),
            _ if first.is_whitespace() && (first != '\n' || open > 0) => first.len_utf8(),
            '\'' | '"' => {
                let length = after.find(first).ok_or_else(|| error!("a quote is not closed"))?;
                found.push(Token::Text(&after[..length]));
                length + 2
            }
            '0'..='9' => {
                let digits = &rest[..run(|next| next.is_ascii_digit() || next == '.')];
                found.push(Token::Number(
                    digits.parse().map_err(|_| error!("`{digits:.40}` is not a number"))?,
                ));
                digits.len()
            }
            _ if first == '$' || is_in_word(first) => {
                let word = &rest[..run(is_in_word)];
                found.push(word.strip_prefix('$').map_or(Token::Word(word), Token::Key));
                word.len()
            }
            _ => {
                let sign = SIGNS.iter().find(|sign| rest.starts_with(**sign));
                let sign = sign.ok_or_else(|| error!("`{first}` has no meaning in a formula"))?;
                open = (open + usize::from("([".contains(first))).saturating_sub(usize::from(")]".contains(first)));
                found.push(Token::Word(sign));
                sign.len()
            }
        };
        ensure!(
            found.len() <= MOST_TOKENS,
            "the formula has more than {MOST_TOKENS} words",
            help("split it into several")
        );
        rest = &rest[length..];
    }
    Ok(found)
}
