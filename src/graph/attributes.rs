//! A node's attributes as its file gave them, in one form for every format.

use compact_str::CompactString;

use super::{DType, Tensor};
use crate::error::{Result, error};

#[derive(Debug, Clone, PartialEq)]
pub enum Attribute {
    /// Also booleans.
    Int(i64),
    Ints(Vec<i64>),
    Float(f64),
    Floats(Vec<f64>),
    /// Also the name of a function.
    Text(String),
    Texts(Vec<String>),
    Type(DType),
    Types(Vec<DType>),
    /// `None` is an unknown rank, and a negative size an unknown size.
    Shape(Option<Vec<i64>>),
    Shapes(Vec<Option<Vec<i64>>>),
    Tensor(Tensor),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Attributes(pub Vec<(CompactString, Attribute)>);

macro_rules! getter {
    ($name:ident -> $result:ty: $pattern:pat => $value:expr) => {
        pub fn $name(&self, key: &str) -> Option<$result> {
            if let $pattern = self.get(key)? {
                Some($value)
            } else {
                None
            }
        }
    };
}

impl Attributes {
    pub const NONE: &'static Self = &Self(Vec::new());

    pub fn get(&self, key: &str) -> Option<&Attribute> {
        self.0
            .iter()
            .find(|(known, _)| known == key)
            .map(|(_, attribute)| attribute)
    }

    getter!(int -> i64: Attribute::Int(int) => *int);
    getter!(ints -> &[i64]: Attribute::Ints(ints) => ints);
    getter!(float -> f64: Attribute::Float(float) => *float);
    getter!(floats -> &[f64]: Attribute::Floats(floats) => floats);
    getter!(text -> &str: Attribute::Text(text) => text);
    getter!(texts -> &[String]: Attribute::Texts(texts) => texts);
    getter!(dtype -> DType: Attribute::Type(dtype) => *dtype);
    getter!(dtypes -> &[DType]: Attribute::Types(dtypes) => dtypes);
    getter!(shape -> Option<&[i64]>: Attribute::Shape(shape) => shape.as_deref());
    getter!(shapes -> &[Option<Vec<i64>>]: Attribute::Shapes(shapes) => shapes);
    getter!(tensor -> &Tensor: Attribute::Tensor(tensor) => tensor);

    /// A boolean that is false when absent.
    pub fn flag(&self, key: &str) -> bool {
        self.int(key).is_some_and(|int| int != 0)
    }

    /// `attributes.need("axis", Attributes::int)`: an attribute that has no default.
    pub fn need<'a, T>(&'a self, key: &str, getter: impl FnOnce(&'a Self, &str) -> Option<T>) -> Result<T> {
        getter(self, key).ok_or_else(|| error!("the attribute `{key}` is missing or has the wrong type"))
    }
}
