//! A value as a source holds it.

use std::fmt;

use chrono::{DateTime, NaiveDate, SecondsFormat};

use super::Invalid;
use super::number::{decimal_text, scaled};

/// Lives only between a source's decoder and the column it is pinned into.
///
/// With a whole word for its tag, no payload is copied in overlapping pieces, which stalls the processor.
#[derive(Debug, Clone, PartialEq)]
#[repr(u64)]
pub enum Scalar<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// `units` times ten to the power of minus `scale`.
    Decimal {
        scale: u32,
        units: i128,
    },
    /// The plain digits of a decimal that is too long for 128 bits.
    LongDecimal(Box<str>),
    Text(&'a str),
    Bytes(&'a [u8]),
    /// Microseconds since 1970.
    Instant(i64),
    /// The same, on a clock that does not say its zone.
    Local(i64),
    /// Days since 1970.
    Date(i32),
    /// Something that no pinned type can hold.
    Unusable {
        shown: &'a str,
        why: Invalid,
    },
}

impl<'a> Scalar<'a> {
    /// A fraction goes by way of its digits, so that 19.99 does not become 19.989999771118164.
    pub fn single(value: f32) -> Self {
        Self::Float(if value.fract() == 0.0 { value.into() } else { value.to_string().parse().unwrap_or(f64::NAN) })
    }

    #[inline]
    pub fn utf8(bytes: &'a [u8]) -> Self {
        str::from_utf8(bytes).map_or(Self::Unusable { shown: "a value", why: "it is not UTF-8 text" }, Self::Text)
    }

    /// The value times ten to the power of `scale`, if that is whole.
    #[inline(always)]
    pub fn units(&self, scale: u32) -> Option<i128> {
        scaled(self, scale, false).ok()
    }

    pub(super) fn boolean(&self) -> Result<bool, Invalid> {
        const WHY: Invalid = "a boolean is true or false, yes or no, or 1 or 0";
        match self {
            Self::Bool(value) => Ok(*value),
            Self::Int(value @ (0 | 1)) => Ok(*value == 1),
            other => match other.to_string().trim().to_ascii_lowercase().as_str() {
                "true" | "t" | "yes" | "y" | "1" => Ok(true),
                "false" | "f" | "no" | "n" | "0" => Ok(false),
                _ => Err(WHY),
            },
        }
    }
}

/// The one spelling of each value, whichever source it came from. Numbers have no trailing zeros.
impl fmt::Display for Scalar<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let time = |micros: i64, zone: &str| match DateTime::from_timestamp_micros(micros) {
            Some(time) => time.to_rfc3339_opts(SecondsFormat::AutoSi, true).replace('Z', zone),
            None => format!("{micros} microseconds after 1970"),
        };
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => (value + 0.0).fmt(f),
            Self::Decimal { units, scale } => f.write_str(without_trailing_zeros(&decimal_text(*units, *scale))),
            Self::LongDecimal(digits) => f.write_str(without_trailing_zeros(digits)),
            Self::Text(text) => f.write_str(text),
            Self::Bytes(bytes) => {
                f.write_str("\\x").and_then(|()| bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}")))
            }
            Self::Instant(micros) => f.write_str(&time(*micros, "Z")),
            Self::Local(micros) => f.write_str(&time(*micros, "")),
            Self::Date(days) => match NaiveDate::from_epoch_days(*days) {
                Some(date) => date.fmt(f),
                None => write!(f, "{days} days after 1970"),
            },
            Self::Unusable { shown, .. } => f.write_str(shown),
        }
    }
}

fn without_trailing_zeros(number: &str) -> &str {
    if number.contains('.') { number.trim_end_matches('0').trim_end_matches('.') } else { number }
}
