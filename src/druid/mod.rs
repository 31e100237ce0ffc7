//! Druid's HTTP API. Replies are read leniently, because their shapes differ between releases.

mod actions;
mod http;
mod queries;
mod rules;
mod scan;
mod segments;
mod tasks;

use std::time::{Duration, Instant};

pub use actions::{Commit, Holder};
pub use http::Druid;
pub use queries::Grid;
pub use rules::Rules;
pub use segments::{Segment, Timeline};
pub use tasks::{TaskState, noop_task};

/// How long to wait before asking again: briefly at first, when waiting is a large share of a load, and gently on a
/// cluster that takes minutes.
pub fn pause(since: Instant) -> Duration {
    (since.elapsed() / 80).clamp(Duration::from_millis(40), Duration::from_secs(2))
}
