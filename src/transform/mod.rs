//! Graph to graph, one pass a file. `scenario::lowering` runs them in their one order.

mod overwrites;
mod place;
mod prune;
mod taps;
mod unroll;
mod views;

pub use overwrites::order_overwrites;
pub use place::{Placement, place};
pub use prune::prune;
pub use taps::{add_companions, copy_taps, mark_taps};
pub use unroll::unroll;
pub use views::apply_views;
