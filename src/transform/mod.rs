//! Turns a source's values into pinned frames, and frames into sorted parts. There is no I/O here.

mod arrays;
mod builder;
mod column;
mod dictionary;
mod flow;
mod guess;
mod judge;
pub mod key;
mod number;
mod pin;
mod scalar;
mod stored;
mod strings;
mod time;

pub use arrays::{is_pinnable, pin_frame};
pub use builder::PartBuilder;
pub use dictionary::Dictionary;
pub use flow::{Drain, Flow, Pour, Sink};
pub use guess::guess_type;
pub use number::{decimal_text, plain_decimal};
pub use pin::{LONGEST_DAY, Pinner, Tally, Window};
pub use scalar::Scalar;
pub use stored::{Cell, Stored, StoredColumn, array};
pub use strings::Strings;
pub use time::{day_of, instant_of, midnight};

/// Why a value does not fit its pinned type.
type Invalid = &'static str;
