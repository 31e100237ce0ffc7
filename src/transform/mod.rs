//! Turns a source's values into pinned frames, and frames into sorted parts. There is no I/O here.

mod builder;
mod dictionary;
pub mod key;
mod number;
mod pin;
mod scalar;
mod stored;
mod time;

pub use builder::PartBuilder;
pub use pin::{LONGEST_DAY, Pinner, Tally, Window};
pub use scalar::Scalar;
pub use stored::{Cell, Stored, StoredColumn};
pub use time::instant_of;

/// Why a value does not fit its pinned type.
type Invalid = &'static str;
