//! Parts as newline-delimited JSON. A null is left out.

use std::io::{self, BufRead, Write};
use std::ops::Range;

use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use polars_arrow::array::StaticArray;
use serde_json::Value;

use super::lines::{self, Members};
use crate::error::{Error, Result};
use crate::part::{NULL_ID, Packed, Part, Values, even_ranges};
use crate::schema::{Field, Kind};
use crate::transform::{Cell, Sink, Stored, StoredColumn};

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
pub fn read(mut input: impl BufRead, fields: &[Field], sink: Sink) -> Result<()> {
    let positions: HashMap<&str, usize> = fields.iter().zip(0..).map(|(field, at)| (&*field.name, at)).collect();
    let mut lines = Vec::new();
    loop {
        lines::take(&mut input, &mut lines, u64::MAX).map_err(Error::data)?;
        if lines.is_empty() {
            return Ok(());
        }
        let mut columns = vec![vec![Cell::Null; lines.len()]; fields.len()];
        for (row, line) in lines.iter().enumerate() {
            for (name, value) in Members::of(line).map_err(Error::data)?.0 {
                let Some(&at) = positions.get(&*name) else { continue };
                columns[at][row] = match fields[at].kind {
                    Kind::Long => Cell::Long(value.parse().map_err(Error::data)?),
                    Kind::Double => Cell::Double(value.parse().map_err(Error::data)?),
                    Kind::String => lines::string(value).map_err(Error::data)?.map_or(Cell::Null, Cell::String),
                };
            }
        }
        let column = |(field, cells): (&Field, Vec<Cell>)| StoredColumn::from_cells(field.kind, cells.into_iter());
        sink(Stored { columns: fields.iter().zip(columns).map(column).collect() })?;
    }
}
