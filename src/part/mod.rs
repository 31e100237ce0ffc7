//! Some rows of one chunk, sorted and in stored form: what one segment, or a few staged files, hold.
//!
//! A part is packed, because memory that was never touched is the largest saving in a load. Strings are
//! dictionary-coded once, and the digest, the file and the segment all reuse that work.

mod ints;

use std::ops::Range;

use polars_arrow::array::{Array, PrimitiveArray, Utf8ViewArray};
use polars_arrow::bitmap::Bitmap;

pub use ints::Ints;

use crate::schema::{Field, Kind};

/// `__time` is the first column. A field that Druid is not told of is left out when it is all null.
#[derive(Debug, Clone)]
pub struct Part {
    pub columns: Vec<Packed>,
}

#[derive(Debug, Clone)]
pub struct Packed {
    pub field: Field,
    /// Longs, the bits of doubles, or ids in the dictionary.
    pub ints: Ints,
    /// Of numbers. A null string has an id of its own.
    pub validity: Option<Bitmap>,
    /// Of strings: the distinct values, each of which some row uses. Entry [`NULL_ID`] is a placeholder.
    pub dictionary: Utf8ViewArray,
}

pub const NULL_ID: u32 = 0;

/// Rows of a column, unpacked. The slot of a null number holds zero, as it does in Druid's own segments.
pub enum Values<'a> {
    Long(PrimitiveArray<i64>),
    Double(PrimitiveArray<f64>),
    String { dictionary: &'a Utf8ViewArray, ids: Vec<u32> },
}

impl Part {
    /// So many rows of a column stay in the processor's cache while they are worked on.
    pub const CACHED_ROWS: usize = 4096;

    pub fn rows(&self) -> usize {
        self.columns.first().map_or(0, |column| column.ints.count())
    }

    pub fn bytes(&self) -> usize {
        let column = |Packed { ints, dictionary, .. }: &Packed| {
            ints.bytes() + 16 * dictionary.len() + dictionary.total_buffer_len()
        };
        self.columns.iter().map(column).sum()
    }

    pub fn ranges(&self, most: usize) -> impl Iterator<Item = Range<usize>> {
        even_ranges(0..self.rows(), most)
    }
}

/// Cuts rows into the fewest pieces of at most so many, of about equal size.
pub fn even_ranges(rows: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let each = rows.len().div_ceil(rows.len().div_ceil(most).max(1)).max(1);
    rows.clone().step_by(each).map(move |start| start..rows.end.min(start + each))
}

impl Values<'_> {
    pub fn null_count(&self) -> usize {
        match self {
            Self::Long(array) => array.null_count(),
            Self::Double(array) => array.null_count(),
            Self::String { ids, .. } => ids.iter().filter(|&&id| id == NULL_ID).count(),
        }
    }
}

impl Packed {
    pub fn unpack(&self, rows: Range<usize>) -> Values<'_> {
        if self.field.kind == Kind::String {
            return Values::String { dictionary: &self.dictionary, ids: self.ints.read(rows, |id| id as u32) };
        }
        let validity = self.validity.clone().map(|validity| validity.sliced(rows.start, rows.len()));
        let mut ints = self.ints.read(rows, |int| int);
        if let Some(validity) = &validity {
            (!validity).true_idx_iter().for_each(|row| ints[row] = 0);
        }
        if self.field.kind == Kind::Long {
            return Values::Long(PrimitiveArray::from_vec(ints).with_validity(validity));
        }
        let doubles = ints.into_iter().map(|bits| f64::from_bits(bits as u64)).collect();
        Values::Double(PrimitiveArray::from_vec(doubles).with_validity(validity))
    }
}
