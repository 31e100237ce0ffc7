//! Writes a part as a Druid V9 segment, zipped for deep storage. There is no I/O here.
//!
//! Druid checks nothing in a segment, so a mistake gives wrong answers and no error. The differential test against
//! Druid's own indexer is what keeps this module right.

mod archive;
mod bitmap;
mod blocks;
mod indexed;
mod numbers;
mod range;
mod strings;

use serde_json::{Value, json};

use crate::error::Result;
use crate::interval::Interval;
use crate::part::{Part, Values};
use crate::schema::{Kind, TIME_FIELD};
use archive::Archive;
pub use range::bounds;

pub struct Segment {
    /// In pieces of the size that was asked for, and a last one.
    pub zip: Vec<Vec<u8>>,
    /// Of the files inside the zip.
    pub bytes: u64,
}

/// Each column is freed once it is written, so the segment takes the part's place in memory.
pub fn write(part: Part, chunk: Interval, piece_bytes: usize) -> Result<Segment> {
    let mut archive = Archive::new(piece_bytes)?;
    let mut dimensions = Vec::new();
    let mut file = Vec::new();
    let rows = 0..part.rows();
    for column in part.columns.into_iter().filter(|column| column.field.loaded) {
        let field = column.field.clone();
        file.clear();
        let values = column.unpack(rows.clone());
        let is_all_null = field.kind == Kind::String && values.null_count() == rows.len();
        match values {
            // Druid uses this form for strings alone, and its older filters answer differently on the other.
            _ if is_all_null => put_descriptor(&mut file, field.kind, json!({"type": "null", "numRows": rows.len()})),
            Values::Long(array) => numbers::write_longs(&mut file, &array),
            Values::Double(array) => numbers::write_doubles(&mut file, &array),
            Values::String { dictionary, ids } => strings::write(&mut file, dictionary, ids, field.indexed),
        }
        drop(column);
        archive.add_inner(&field.name, &file)?;
        if field.name != TIME_FIELD {
            dimensions.push((field.name, is_all_null));
        }
    }
    archive.add_inner("index.drd", &index(&dimensions, chunk))?;
    let metadata = json!({
        "container": {},
        "aggregators": [],
        "queryGranularity": {"type": "none"},
        "rollup": false,
        "ordering": [{"columnName": TIME_FIELD, "order": "ascending"}],
    });
    archive.add_inner("metadata.drd", metadata.to_string().as_bytes())?;
    archive.finish()
}

/// Each dimension comes with whether it has the form of an all-null column.
fn index(dimensions: &[(String, bool)], chunk: Interval) -> Vec<u8> {
    // Each list is of all the columns, then of those that are dimensions. Without rollup, these are the same.
    let put_twice = |out: &mut Vec<u8>, names: Vec<Option<&String>>| {
        for _ in 0..2 {
            let mut list = indexed::List::new(out, names.len(), false);
            for name in &names {
                match name {
                    Some(name) => list.push(|out| out.extend(name.as_bytes())),
                    None => list.push_null(),
                }
            }
        }
    };
    let mut out = Vec::new();
    put_twice(
        &mut out,
        dimensions.iter().filter(|(_, is_all_null)| !is_all_null).map(|(name, _)| Some(name)).collect(),
    );
    out.extend(chunk.start.to_be_bytes());
    out.extend(chunk.end.to_be_bytes());
    put_sized(&mut out, |out| out.extend(br#"{"type":"roaring"}"#));
    // The all-null columns in their places. Druid fills the gaps from the first lists.
    put_twice(&mut out, dimensions.iter().map(|(name, is_all_null)| is_all_null.then_some(name)).collect());
    out
}

/// The JSON that opens a column and says how to read the rest.
fn put_descriptor(out: &mut Vec<u8>, kind: Kind, mut part: Value) {
    part["bitmapSerdeFactory"] = json!({"type": "roaring"});
    let descriptor =
        json!({"valueType": format!("{kind:?}").to_uppercase(), "hasMultipleValues": false, "parts": [part]});
    put_sized(out, |out| out.extend(descriptor.to_string().as_bytes()));
}

fn little_endian(part_type: &str) -> Value {
    json!({"type": part_type, "byteOrder": "LITTLE_ENDIAN"})
}

/// A count or an offset. One that overflows makes the data file too large, which [`Archive`] refuses.
fn int(value: usize) -> [u8; 4] {
    (value as u32).to_be_bytes()
}

/// Writes something with its length in front.
fn put_sized(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.extend(int(0));
    let start = out.len();
    write(out);
    let length = int(out.len() - start);
    out[start - 4..start].copy_from_slice(&length);
}

#[cfg(test)]
fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}
