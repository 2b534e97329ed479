//! Operators, and the functions that build nothing.

use super::{Arguments, Data, Operator, Term};
use crate::error::{Result, ensure};
use crate::graph::Axis;
use crate::import::transformer::plan::Width;

const MOST_TEXT: usize = 1024;

pub fn operate<'a>(operator: Operator, left: Term<'a>, right: Term<'a>) -> Result<Term<'a>> {
    use Operator::*;
    let flag = |flag: bool| Ok(Data::Flag(flag).into());
    match (operator, &left.data, &right.data) {
        (Or | And | Otherwise, ..) => {
            // Where neither side has a value, the first key is the one to name.
            let key = if right.holds() {
                right.key
            } else {
                left.key.or(right.key)
            };
            return Ok(Term { key, ..right });
        }
        (Equal, ..) => return flag(left.equals(&right)),
        (NotEqual, ..) => return flag(!left.equals(&right)),
        (In, Data::Text(part), Data::Text(whole)) => return flag(whole.contains(&**part)),
        (In, ..) => return flag(right.items().any(|item| item.equals(&left))),
        (Index, Data::Object(keys), _) => return Ok(Term::of_json(keys.get(right.text()?), left.key)),
        (Index, _, Data::Text(_)) => return Ok(Term::of_json(None, left.key)),
        (Index, ..) => return Ok(left.item(right.count()? as usize)),
        (Add, Data::Text(front), _) if left.key.is_none() => {
            let text = right
                .text()
                .map_or_else(|_| format!("{front}{right}"), |rest| format!("{front}{rest:.80}"));
            ensure!(text.len() <= MOST_TEXT, "a text is longer than {MOST_TEXT} bytes");
            return Ok(Data::Text(text.into()).into());
        }
        _ => {}
    }
    let (a, b) = (left.number()?, right.number()?);
    let number = match operator {
        Less => return flag(a < b),
        LessEqual => return flag(a <= b),
        Greater => return flag(a > b),
        GreaterEqual => return flag(a >= b),
        Add => a + b,
        Subtract => a - b,
        Multiply => a * b,
        _ if b == 0.0 => return Err(right.unfit("a divisor")),
        Divide => a / b,
        FloorDivide => (a / b).floor(),
        _ => a - b * (a / b).floor(),
    };
    Ok(Term {
        data: Data::Number(number),
        key: left.key.or(right.key),
    })
}

/// `None` if there is no function of that name.
pub fn call_function<'a>(name: &str, arguments: &mut Arguments<'a>) -> Result<Option<Term<'a>>> {
    let key = arguments.positional.front().and_then(|first| first.key);
    let mut next = || arguments.positional.pop_front().unwrap_or_default();
    let labelled = |size: Term<'_>, axis| size.size().map(|size| Data::Width(Width::new(size, axis)));
    let data = match name {
        "min" => Data::Number(next().number()?.min(next().number()?)),
        "max" => Data::Number(next().number()?.max(next().number()?)),
        "floor" => Data::Number(next().number()?.floor()),
        "ceil" => Data::Number(next().number()?.ceil()),
        "round" => Data::Number(next().number()?.round_ties_even()),
        "sqrt" => Data::Number(next().number()?.sqrt()),
        "len" => Data::Number(next().length().unwrap_or(0) as f64),
        "is_list" => Data::Flag(matches!(next().data, Data::List(_) | Data::Array(_))),
        "ends_with" => Data::Flag(next().text_or("")?.ends_with(next().text()?)),
        "places" => {
            let (list, wanted) = (next(), next());
            let places = list.items().zip(0..).filter(|(item, _)| item.equals(&wanted));
            Data::List(places.map(|(_, place)| Term::of_count(Some(place))).collect())
        }
        "split" => labelled(next(), Axis::Width)?,
        "by_expert" => labelled(next(), Axis::ExpertWidth)?,
        "by_word" => labelled(next(), Axis::Vocabulary)?,
        "by_head" => {
            let (heads, size) = (next(), next().size()?);
            let count = u16::try_from(heads.size()?).map_err(|_| heads.unfit("at most 65,535 heads"))?;
            Data::Width(Width::by_head(count, size))
        }
        _ => return Ok(None),
    };
    Ok(Some(Term { data, key }))
}
