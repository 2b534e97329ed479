//! The values of an archive's symbols, and the shapes that follow from them.

use std::cell::Cell;

use compact_str::CompactString;
use rustc_hash::FxHashMap;

use super::expression::Expr;
use super::schema::{Size, TensorMeta};
use crate::error::{Result, bail, ensure};
use crate::graph::{Shape, Tensor};

/// Floats hold every integer up to here.
const MOST_EXACT: f64 = (1u64 << 53) as f64;

#[derive(Debug, Clone, Copy)]
struct Bound {
    value: f64,
    depends_on_data: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Symbols(FxHashMap<CompactString, Bound>);

impl Symbols {
    pub fn set(&mut self, name: &str, value: f64, depends_on_data: bool) {
        self.0.insert(name.into(), Bound { value, depends_on_data });
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name).map(|bound| bound.value)
    }

    /// The first symbol of an expression that has no value yet.
    pub fn unbound<'a>(&self, expr: &'a Expr) -> Option<&'a str> {
        expr.find(&|leaf| leaf.as_symbol().filter(|name| self.get(name).is_none()))
    }

    /// The value of an expression that the input sizes alone decide.
    pub fn certain(&self, expr: &Expr) -> Option<f64> {
        expr.evaluate(&|name| {
            self.0
                .get(name)
                .filter(|bound| !bound.depends_on_data)
                .map(|bound| bound.value)
        })
    }

    /// A size, and whether it depends on data.
    pub fn size(&self, expr: &Expr) -> Result<(u64, bool)> {
        let depends_on_data = Cell::new(false);
        let value = expr.evaluate(&|name| {
            let bound = self.0.get(name)?;
            depends_on_data.set(depends_on_data.get() || bound.depends_on_data);
            Some(bound.value)
        });
        let Some(value) = value else {
            if let Some(name) = expr.find(&|leaf| {
                if let Expr::Unknown(name) = leaf {
                    Some(name)
                } else {
                    None
                }
            }) {
                bail!(
                    "a size uses the function `{name}`, which dryfit does not know",
                    help("export the model with fixed sizes")
                );
            }
            match self.unbound(expr) {
                Some(name) => bail!("a size uses the symbol `{name}`, which nothing defines"),
                None => bail!("a size is undefined"),
            }
        };
        // A difference of two bounds may be negative, where the real sizes' is not.
        let size = if depends_on_data.get() {
            value.max(0.0).floor()
        } else {
            value
        };
        ensure!(
            (0.0..MOST_EXACT).contains(&size) && (size - size.round()).abs() < 1e-6,
            "a size comes out as {size:e}"
        );
        Ok((size.round() as u64, depends_on_data.get()))
    }

    pub fn tensor(&self, meta: &TensorMeta) -> Result<Tensor> {
        let mut tensor = Tensor::new(meta.dtype()?, []);
        for size in &meta.sizes {
            let (size, depends_on_data) = self.size(&size.expr)?;
            tensor.shape.push(size);
            tensor.dynamic |= depends_on_data;
        }
        Ok(tensor)
    }

    /// `None` for a tensor that has none, such as a sparse one.
    pub fn strides(&self, meta: &TensorMeta) -> Option<Shape> {
        let strides: Shape = meta
            .strides
            .iter()
            .map(|size| Some(self.size(&size.expr).ok()?.0))
            .collect::<Option<_>>()?;
        (strides.len() == meta.sizes.len()).then_some(strides)
    }

    /// Gives the symbols that are new in `sizes` the values that they have in `tensor`.
    pub fn learn(&mut self, sizes: &[Size], tensor: &Tensor) {
        for (size, &value) in sizes.iter().zip(&tensor.shape) {
            if let Some(name) = size.expr.as_symbol().filter(|name| self.get(name).is_none()) {
                self.set(name, value as f64, tensor.dynamic);
            }
        }
    }
}
