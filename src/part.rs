//! Some rows of one chunk, sorted by time and in stored form: what one staged file and one segment hold.
//!
//! Strings are dictionary-coded once, and the digest, the file and the segment all reuse that work.

use polars_arrow::array::{Array, PrimitiveArray, Utf8ViewArray};
use polars_buffer::Buffer;

use crate::schema::Field;

/// `__time` is the first column. A field that Druid is not told of may be left out when it is all null.
#[derive(Debug, Clone)]
pub struct Part {
    pub columns: Vec<(Field, Values)>,
}

/// The slot of a null number holds zero, as it does in Druid's own segments.
#[derive(Debug, Clone)]
pub enum Values {
    Long(PrimitiveArray<i64>),
    Double(PrimitiveArray<f64>),
    String(Coded),
}

/// Strings as positions in a dictionary of distinct values, each of which some row uses.
#[derive(Debug, Clone)]
pub struct Coded {
    /// Entry [`Coded::NULL`] is a placeholder.
    pub dictionary: Utf8ViewArray,
    pub ids: Buffer<u32>,
}

impl Coded {
    pub const NULL: u32 = 0;
}

impl Part {
    pub fn rows(&self) -> usize {
        self.columns.first().map_or(0, |(_, values)| values.rows())
    }
}

impl Values {
    pub fn rows(&self) -> usize {
        match self {
            Self::Long(array) => array.len(),
            Self::Double(array) => array.len(),
            Self::String(coded) => coded.ids.len(),
        }
    }

    pub fn null_count(&self) -> usize {
        match self {
            Self::Long(array) => array.null_count(),
            Self::Double(array) => array.null_count(),
            Self::String(coded) => coded.ids.iter().filter(|&&id| id == Coded::NULL).count(),
        }
    }
}
