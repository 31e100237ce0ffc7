//! Makes fewer or better-ordered rows of a flow, within a bound on memory. Its calls block.

mod aggregate;
mod aside;
mod cluster;
mod compare;
mod exact_sum;
mod group;
mod interner;
mod keys;
mod members;
mod partition;
mod slots;
mod totals;

pub use aside::SetAside;
pub use cluster::{Mapping, Summary, cluster, try_tolerances};
pub use compare::{Comparison, Difference, Sums, compare};
pub use group::group;
pub use partition::partition;
