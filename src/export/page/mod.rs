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
pub use serving::{serving, serving_plans, serving_sweep};
pub use sweep::sweep;
