//! Druid's HTTP API. Replies are read leniently, because their shapes differ between releases.

mod actions;
mod http;
mod queries;
mod rules;
mod segments;
mod tasks;

pub use actions::{Commit, Holder};
pub use http::Druid;
pub use queries::Grid;
pub use rules::Rules;
pub use segments::{Segment, Timeline};
pub use tasks::{TaskState, noop_task};
