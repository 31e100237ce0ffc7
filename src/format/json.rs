//! Parts as newline-delimited JSON. A null is left out.

use std::io::{self, BufReader, Read, Write};
use std::ops::Range;

use flate2::Compression;
use flate2::write::GzEncoder;
use polars_arrow::array::{StaticArray, Utf8ViewArray};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::part::{NULL_ID, Packed, Part, Values, even_ranges};
use crate::schema::{Field, Kind};
use crate::transform::Sink;
use crate::transform::{Pinner, Stored, StoredColumn};

const BUFFER_BYTES: usize = 256 << 10;

pub fn write(part: &Part, rows: Range<usize>, out: impl Write) -> Result<()> {
    write_rows(part, rows, out).map_err(Error::bug)
}

pub fn write_gzip(part: &Part, rows: Range<usize>, out: impl Write) -> Result<()> {
    let mut gzip = GzEncoder::new(out, Compression::fast());
    write_rows(part, rows, &mut gzip).and_then(|()| gzip.try_finish()).map_err(Error::bug)
}

fn write_rows(part: &Part, rows: Range<usize>, mut out: impl Write) -> io::Result<()> {
    // `__time` is first and never null, so every other key follows a comma.
    let key = |(position, column): (usize, &Packed)| {
        format!("{}{}:", if position == 0 { '{' } else { ',' }, Value::from(column.field.name.as_str()))
    };
    let keys: Vec<String> = part.columns.iter().enumerate().map(key).collect();
    let mut buffer = Vec::new();
    for rows in even_ranges(rows, Part::CACHED_ROWS) {
        let columns: Vec<Values> = part.columns.iter().map(|column| column.unpack(rows.clone())).collect();
        for row in 0..rows.len() {
            for (key, values) in keys.iter().zip(&columns) {
                match values {
                    Values::Long(array) => write_member(&mut buffer, key, array.get(row))?,
                    Values::Double(array) => write_member(&mut buffer, key, array.get(row))?,
                    Values::String { dictionary, ids } => {
                        write_member(
                            &mut buffer,
                            key,
                            (ids[row] != NULL_ID).then(|| dictionary.value(ids[row] as usize)),
                        )?;
                    }
                }
            }
            buffer.extend(b"}\n");
            if buffer.len() >= BUFFER_BYTES {
                out.write_all(&buffer)?;
                buffer.clear();
            }
        }
    }
    out.write_all(&buffer)
}

fn write_member(buffer: &mut Vec<u8>, key: &str, value: Option<impl serde::Serialize>) -> serde_json::Result<()> {
    let Some(value) = value else { return Ok(()) };
    buffer.extend_from_slice(key.as_bytes());
    serde_json::to_writer(buffer, &value)
}

/// Gives the rows a few at a time.
pub fn read(input: impl Read, fields: &[Field], sink: Sink) -> Result<()> {
    let mut lines = serde_json::Deserializer::from_reader(BufReader::new(input)).into_iter::<Value>().peekable();
    while lines.peek().is_some() {
        let rows: Vec<Value> =
            lines.by_ref().take(Pinner::FRAME_ROWS).collect::<Result<_, _>>().map_err(Error::data)?;
        let column = |field: &Field| {
            let values = rows.iter().map(|row| &row[&field.name]);
            match field.kind {
                Kind::Long => StoredColumn::Long(values.map(Value::as_i64).collect()),
                Kind::Double => StoredColumn::Double(values.map(Value::as_f64).collect()),
                Kind::String => {
                    StoredColumn::String(Utf8ViewArray::from_slice(values.map(Value::as_str).collect::<Vec<_>>()))
                }
            }
        };
        sink(Stored { columns: fields.iter().map(column).collect() })?;
    }
    Ok(())
}
