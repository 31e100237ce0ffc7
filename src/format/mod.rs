//! The bytes of staged files. There is no I/O here beyond the writer that is passed in.

mod json;
pub mod lines;
pub mod parquet;

use std::io::Write;
use std::ops::Range;

use bytes::Bytes;

use crate::error::Result;
use crate::part::Part;
use crate::schema::Field;
use crate::transform::Sink;
use crate::version::Format;

pub fn write(format: Format, part: &Part, rows: Range<usize>, out: impl Write) -> Result<()> {
    match format {
        Format::Parquet => parquet::write(part, rows, out),
        Format::Json => json::write(part, rows, out),
        Format::JsonGzip => json::write_gzip(part, rows, out),
    }
}

/// A field that the file lacks is null.
pub fn read(format: Format, bytes: Bytes, fields: &[Field], sink: Sink) -> Result<()> {
    match format {
        Format::Parquet => parquet::read(bytes, fields, sink),
        Format::Json => json::read(&bytes[..], fields, sink),
        Format::JsonGzip => json::read(std::io::BufReader::new(flate2::read::GzDecoder::new(&bytes[..])), fields, sink),
    }
}
