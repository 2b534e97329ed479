//! Self-contained pages. The verdict and the figures are plain HTML; scripts draw the charts from embedded data.
//!
//! All markup comes from `maud` templates, which escape what is put in them.

mod blocks;
mod document;
mod folded;
mod kernels;
mod launch;
mod memory;
mod plan;
mod run;
mod serving;
mod sweep;
mod timeline;
mod widgets;

pub use document::Page;
pub use plan::plan;
pub use run::run;
#[cfg(any(test, target_family = "wasm"))]
pub use run::run_in_brief;
pub use serving::{serving, serving_plans};
pub use sweep::{serving_sweep, sweep};
