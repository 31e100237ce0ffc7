//! Keys and versions as bytes that compare as their values do. The key index stores them, so they never change.

use super::{Cell, Stored, StoredColumn};
use crate::schema::{DecimalForm, Field, Schema, Type};

const NULL: u8 = 0;
const LONG: u8 = 1;
const DOUBLE: u8 = 2;
const DIGITS: u8 = 3;
const TEXT: u8 = 4;
const SIGN: u64 = 1 << 63;

/// Writes some columns of a row.
#[derive(Clone)]
pub struct Encoder {
    fields: Vec<(usize, Strings)>,
}

/// How a field's strings compare.
#[derive(Clone, Copy, PartialEq)]
enum Strings {
    Exactly,
    /// A string of digits as the number it spells, and an empty one as null.
    AsVersions,
    AsDecimals,
}

impl Encoder {
    /// Rows have equal bytes only if they have equal values. Null is a value.
    pub fn key(schema: &Schema, columns: &[usize]) -> Self {
        Self::fields(columns.iter().flat_map(|&column| schema.fields_of(column)))
    }

    /// The same, for fields.
    pub fn fields(fields: impl IntoIterator<Item = usize>) -> Self {
        Self { fields: fields.into_iter().map(|field| (field, Strings::Exactly)).collect() }
    }

    /// The later version has the greater bytes. Null is lowest.
    pub fn version(schema: &Schema, columns: &[usize]) -> Self {
        let fields = |&column: &usize| {
            let is_decimal = matches!(schema.columns[column].pinned, Type::Decimal { form: DecimalForm::String, .. });
            schema
                .fields_of(column)
                .map(move |field| (field, if is_decimal { Strings::AsDecimals } else { Strings::AsVersions }))
        };
        Self { fields: columns.iter().flat_map(fields).collect() }
    }

    #[inline]
    pub fn write(&self, stored: &Stored, row: usize, out: &mut Vec<u8>) {
        for &(field, strings) in &self.fields {
            write_cell(&stored.columns[field].cell(row), strings, out);
        }
    }

    /// Whether these bytes, which it wrote, are of nothing but nulls.
    pub fn is_all_null(&self, bytes: &[u8]) -> bool {
        !bytes.is_empty() && bytes.len() == self.fields.len() && bytes.iter().all(|&byte| byte == NULL)
    }

    /// Its fields, which are among these, with a row for each key that it wrote.
    pub fn columns<'k>(&self, fields: &[Field], keys: impl Iterator<Item = &'k [u8]>) -> Vec<StoredColumn> {
        let mut keys: Vec<&[u8]> = keys.collect();
        let mut column =
            |kind| StoredColumn::from_cells(kind, keys.iter_mut().map(|key| read_cell(key).unwrap_or(Cell::Null)));
        self.fields.iter().map(|&(field, _)| column(fields[field].kind)).collect()
    }

    /// The value of each field in a key that it wrote.
    pub fn read(&self, mut key: &[u8]) -> Vec<(usize, Cell<'static>)> {
        self.fields.iter().map_while(|&(field, _)| Some((field, read_cell(&mut key)?))).collect()
    }
}

#[inline(always)]
fn write_cell(cell: &Cell, strings: Strings, out: &mut Vec<u8>) {
    match cell {
        Cell::Null => out.push(NULL),
        Cell::Long(value) => put(out, LONG, *value as u64 ^ SIGN),
        Cell::Double(value) => {
            let bits = (value + 0.0).to_bits();
            put(out, DOUBLE, if bits & SIGN == 0 { bits ^ SIGN } else { !bits });
        }
        Cell::String(text) => write_string(text, strings, out),
    }
}

#[inline(always)]
fn put(out: &mut Vec<u8>, tag: u8, bits: u64) {
    out.push(tag);
    out.extend_from_slice(&bits.to_be_bytes());
}

fn write_string(text: &str, strings: Strings, out: &mut Vec<u8>) {
    match strings {
        // All have the same scale, so their digits compare as they do.
        Strings::AsDecimals => {
            let units: i128 = text.replace('.', "").parse().unwrap_or_default();
            out.push(DIGITS);
            out.extend((units as u128 ^ 1 << 127).to_be_bytes());
        }
        Strings::AsVersions if text.is_empty() => out.push(NULL),
        Strings::AsVersions if text.bytes().all(|byte| byte.is_ascii_digit()) => {
            out.push(DIGITS);
            write_digits(text.as_bytes(), out);
        }
        _ => {
            // No byte of UTF-8 is 0xFF, so adding one to each frees zero to end the string.
            out.push(TEXT);
            out.extend(text.bytes().map(|byte| byte + 1));
            out.push(0);
        }
    }
}

fn write_digits(digits: &[u8], out: &mut Vec<u8>) {
    let digits = &digits[digits.iter().take_while(|&&digit| digit == b'0').count()..];
    out.extend((digits.len() as u32).to_be_bytes());
    out.extend_from_slice(digits);
}

fn read_cell(key: &mut &[u8]) -> Option<Cell<'static>> {
    let tag = *key.split_off_first()?;
    if tag == NULL {
        return Some(Cell::Null);
    }
    if tag == TEXT {
        let text = key.split_off(..=key.iter().position(|&byte| byte == 0)?)?;
        return Some(Cell::String(
            String::from_utf8(text.iter().filter_map(|byte| byte.checked_sub(1)).collect()).ok()?.into(),
        ));
    }
    let bits = u64::from_be_bytes(key.split_off(..8)?.try_into().ok()?);
    Some(match tag {
        LONG => Cell::Long((bits ^ SIGN) as i64),
        _ => Cell::Double(f64::from_bits(if bits & SIGN == 0 { !bits } else { bits ^ SIGN })),
    })
}

/// A name as bytes in which `part-9` comes before `part-10`.
pub fn natural_order(name: &str) -> Vec<u8> {
    let mut out = Vec::new();
    for run in name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        if run[0].is_ascii_digit() {
            out.push(b'0');
            write_digits(run, &mut out);
        } else {
            out.extend_from_slice(run);
        }
    }
    // Names that differ only in leading zeros still differ.
    [&out, &[0][..], name.as_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::Column;

    fn encode(pinned: &str, cells: &[Cell], new: fn(&Schema, &[usize]) -> Encoder) -> (Encoder, Vec<Vec<u8>>) {
        let schema = Schema::new(vec![Column::new("v", pinned.parse().unwrap())], chrono_tz::UTC, true);
        let stored = Stored { columns: vec![StoredColumn::from_cells(schema.fields()[0].kind, cells.iter().cloned())] };
        let encoder = new(&schema, &[0]);
        let bytes = |row| {
            let mut out = Vec::new();
            encoder.write(&stored, row, &mut out);
            out
        };
        let all = (0..cells.len()).map(bytes).collect();
        (encoder, all)
    }

    #[test]
    fn keys_ascend_with_their_values_and_read_back() {
        let strings = ["", "\0", "\0\0", "007", "7", "a", "a\0", "\u{10ffff}"].map(|text| Cell::String(text.into()));
        for (pinned, values) in [
            ("long", [i64::MIN, -1, 0, 1, i64::MAX].map(Cell::Long).to_vec()),
            ("double", [f64::MIN, -0.5, 0.0, 5e-324, f64::MAX].map(Cell::Double).to_vec()),
            ("string", strings.to_vec()),
        ] {
            let cells = [vec![Cell::Null], values].concat();
            let (encoder, keys) = encode(pinned, &cells, Encoder::key);
            assert!(keys.is_sorted_by(|a, b| a < b), "{pinned}");
            assert_eq!(keys.iter().map(|key| encoder.read(key).remove(0).1).collect::<Vec<_>>(), cells);
        }
    }

    #[test]
    fn strings_of_digits_compare_as_numbers() {
        let versions =
            ["", "0", "9", "010", "20260301100000000000000000000000001", "20260301100000000000000000000000002"];
        let (_, bytes) = encode("string", &versions.map(|text| Cell::String(text.into())), Encoder::version);
        assert!(bytes.is_sorted_by(|a, b| a < b));
        assert!(
            ["a-9.csv", "a-010.csv", "a-10.csv", "a-11.csv", "b-1.csv"].map(natural_order).is_sorted_by(|a, b| a < b)
        );
    }
}
