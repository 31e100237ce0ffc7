//! Writes a part as a Druid V9 segment, zipped for deep storage. There is no I/O here.
//!
//! Druid checks nothing in a segment, so a mistake gives wrong answers and no error. The differential test against
//! Druid's own indexer is what keeps this module right.

mod bitmap;
mod blocks;
mod indexed;
mod numbers;
mod strings;

use std::fmt::Write as _;
use std::io::{Cursor, Write};

use serde_json::json;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::part::{Part, Values};
use crate::schema::TIME_FIELD;

/// Druid maps each data file with one 32-bit offset.
const MAX_DATA_BYTES: usize = i32::MAX as usize;

pub struct Segment {
    pub zip: Vec<u8>,
    /// Of the files inside the zip.
    pub bytes: u64,
}

/// Each column is freed once it is written, so the segment takes the part's place in memory.
pub fn write(part: Part, chunk: Interval) -> Result<Segment> {
    let mut archive = Archive::new(&part);
    let mut dimensions = Vec::new();
    let mut file = Vec::new();
    archive.start("00000.smoosh")?;
    for (field, values) in part.columns.into_iter().filter(|(field, _)| field.loaded) {
        file.clear();
        match values {
            Values::Long(array) => numbers::write_longs(&mut file, &array),
            Values::Double(array) => numbers::write_doubles(&mut file, &array),
            Values::String(coded) => strings::write(&mut file, coded, field.indexed),
        }
        archive.add_inner(&field.name, &file)?;
        if field.name != TIME_FIELD {
            dimensions.push(field.name);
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

fn index(dimensions: &[String], chunk: Interval) -> Vec<u8> {
    let mut out = Vec::new();
    // All the columns, then those that are dimensions. Without rollup, these are the same.
    for _ in 0..2 {
        let mut list = indexed::List::new(&mut out, dimensions.len(), false);
        dimensions.iter().for_each(|name| list.push(|out| out.extend(name.as_bytes())));
    }
    out.extend(chunk.start.to_be_bytes());
    out.extend(chunk.end.to_be_bytes());
    put_sized(&mut out, |out| out.extend(br#"{"type":"roaring"}"#));
    out
}

/// The JSON that opens a column and says how to read the rest.
fn put_descriptor(out: &mut Vec<u8>, value_type: &str, part_type: &str) {
    let part = json!({"type": part_type, "byteOrder": "LITTLE_ENDIAN", "bitmapSerdeFactory": {"type": "roaring"}});
    let descriptor = json!({"valueType": value_type, "hasMultipleValues": false, "parts": [part]});
    put_sized(out, |out| out.extend(descriptor.to_string().as_bytes()));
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

/// The zip, whose first entry holds the inner files end to end.
struct Archive {
    zip: ZipWriter<Cursor<Vec<u8>>>,
    listing: String,
    bytes: usize,
}

impl Archive {
    fn new(part: &Part) -> Self {
        let likely_bytes = part.rows() * part.columns.len() * 4;
        let zip = ZipWriter::new(Cursor::new(Vec::with_capacity(likely_bytes)));
        Self { zip, listing: format!("v1,{MAX_DATA_BYTES},1\n"), bytes: 0 }
    }

    /// Entries are stored: the columns are packed already, and deflating them would take longer than the whole load.
    fn start(&mut self, name: &str) -> Result<()> {
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        self.zip.start_file(name, options).map_err(Error::bug)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes += bytes.len();
        self.zip.write_all(bytes).map_err(Error::bug)
    }

    fn add_inner(&mut self, name: &str, file: &[u8]) -> Result<()> {
        let end = self.bytes + file.len();
        if end > MAX_DATA_BYTES {
            return Err(Error::data(format!(
                "column `{name}` takes a segment past 2 GiB: lower --memory for smaller ones"
            )));
        }
        writeln!(self.listing, "{name},0,{},{end}", self.bytes).map_err(Error::bug)?;
        self.append(file)
    }

    fn finish(mut self) -> Result<Segment> {
        let listing = std::mem::take(&mut self.listing);
        for (name, content) in [
            ("meta.smoosh", listing.as_bytes()),
            ("version.bin", &int(9)),
            ("factory.json", br#"{"type":"mMapSegmentFactory"}"#),
        ] {
            self.start(name)?;
            self.append(content)?;
        }
        Ok(Segment { zip: self.zip.finish().map_err(Error::bug)?.into_inner(), bytes: self.bytes as u64 })
    }
}

#[cfg(test)]
fn hex(text: &str) -> Vec<u8> {
    let digits: String = text.split_whitespace().collect();
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}
