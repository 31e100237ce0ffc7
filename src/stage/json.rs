//! Parts as newline-delimited JSON. A null is left out.

use std::io::{self, BufRead, BufReader, Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use polars_arrow::array::{MutableArray, MutableBinaryViewArray, MutablePrimitiveArray, StaticArray};
use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::part::{Coded, Part, Values};
use crate::schema::{Field, Kind};
use crate::transform::values_of;

const BUFFER_BYTES: usize = 256 << 10;

pub fn write(part: &Part, out: impl Write) -> Result<()> {
    write_rows(part, out).map_err(Error::bug)
}

pub fn write_gzip(part: &Part, out: impl Write) -> Result<()> {
    let mut gzip = GzEncoder::new(out, Compression::fast());
    write_rows(part, &mut gzip).and_then(|()| gzip.try_finish()).map_err(Error::bug)
}

fn write_rows(part: &Part, mut out: impl Write) -> io::Result<()> {
    // `__time` is first and never null, so every other key follows a comma.
    let key = |(position, (field, _)): (usize, &(Field, Values))| {
        format!("{}{}:", if position == 0 { '{' } else { ',' }, Value::from(field.name.as_str()))
    };
    let keys: Vec<String> = part.columns.iter().enumerate().map(key).collect();
    let mut buffer = Vec::new();
    for row in 0..part.rows() {
        for (key, (_, values)) in keys.iter().zip(&part.columns) {
            match values {
                Values::Long(array) => write_member(&mut buffer, key, array.get(row))?,
                Values::Double(array) => write_member(&mut buffer, key, array.get(row))?,
                Values::String(Coded { dictionary, ids }) => {
                    write_member(
                        &mut buffer,
                        key,
                        (ids[row] != Coded::NULL).then(|| dictionary.value(ids[row] as usize)),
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
    out.write_all(&buffer)
}

fn write_member(buffer: &mut Vec<u8>, key: &str, value: Option<impl serde::Serialize>) -> serde_json::Result<()> {
    let Some(value) = value else { return Ok(()) };
    buffer.extend_from_slice(key.as_bytes());
    serde_json::to_writer(buffer, &value)
}

pub fn read(input: impl Read, fields: &[Field]) -> Result<Part> {
    enum Builder {
        Long(MutablePrimitiveArray<i64>),
        Double(MutablePrimitiveArray<f64>),
        String(MutableBinaryViewArray<str>),
    }
    let builder = |field: &Field| match field.kind {
        Kind::Long => Builder::Long(MutablePrimitiveArray::new()),
        Kind::Double => Builder::Double(MutablePrimitiveArray::new()),
        Kind::String => Builder::String(MutableBinaryViewArray::new()),
    };
    let mut builders: Vec<Builder> = fields.iter().map(builder).collect();
    for line in BufReader::new(input).lines() {
        let row: Map<String, Value> = serde_json::from_str(&line.map_err(Error::data)?).map_err(Error::data)?;
        for (field, builder) in fields.iter().zip(&mut builders) {
            let value = row.get(&field.name);
            match builder {
                Builder::Long(array) => array.push(value.and_then(Value::as_i64)),
                Builder::Double(array) => array.push(value.and_then(Value::as_f64)),
                Builder::String(array) => array.push(value.and_then(Value::as_str)),
            }
        }
    }
    let column = |(field, builder): (&Field, Builder)| {
        let array = match builder {
            Builder::Long(mut array) => array.as_box(),
            Builder::Double(mut array) => array.as_box(),
            Builder::String(mut array) => array.as_box(),
        };
        Ok((field.clone(), values_of(&*array)?))
    };
    Ok(Part { columns: fields.iter().zip(builders).map(column).collect::<Result<_>>()? })
}
