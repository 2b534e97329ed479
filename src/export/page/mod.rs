//! Self-contained pages. The verdict and the figures are plain HTML; scripts draw the charts from embedded data.

mod html;
mod kernels;
mod plan;
mod run;
mod serving;
mod sweep;
mod timeline;

pub use plan::plan;
pub use run::run;
pub use serving::{serving, serving_plans};
pub use sweep::sweep;

use std::path::Path;

use crate::error::Result;

pub fn write(page: &str, path: &Path) -> Result<()> {
    crate::files::write_atomically(path, |out| out.write_all(page.as_bytes()))
}
