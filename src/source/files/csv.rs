//! CSV, with a header or, as AWS DMS writes it, without.

use std::iter::once;
use std::sync::Mutex;

use super::Rows;
use super::dialect::{Decimal, find_header, plain_number};
use super::file::Text;
use super::records::{Lot, Records};
use crate::error::Result;
use crate::job::Layout;
use crate::schema::{Column, Op, Type};
use crate::transform::Scalar;

pub const NULL_WORDS: [&str; 4] = ["NULL", "null", "\\N", "NA"];
const NOT_UTF8: Scalar = Scalar::Unusable {
    shown: "a value",
    why: "it is not UTF-8; save the file as UTF-8, or set `encoding` under [source]",
};

pub struct Opened {
    /// The header's, or else the first row's values.
    names: Vec<String>,
    has_header: bool,
    /// Of each of the job's columns.
    positions: Vec<Option<usize>>,
    decimal: Decimal,
    /// At the next row, if there is one.
    records: Mutex<Option<Records<Text>>>,
}

impl Opened {
    /// None if the file has no rows and no header.
    pub fn new(head: &[u8], input: Text, rows: &Rows) -> Result<Option<Self>> {
        let (columns, options) = (rows.columns(), rows.options());
        // A DMS row may well hold a column's name, but hardly most of them.
        let header = find_header(head, options.delimiter, columns)
            .filter(|header| options.layout == Layout::Plain || header.known * 2 > columns.len());
        let delimiter = header.as_ref().map(|header| header.delimiter).or(options.delimiter).unwrap_or(b',');
        let decimal = match options.decimal {
            Some(mark) => Decimal::Given(mark),
            None if delimiter == b',' || options.layout == Layout::Dms => Decimal::LikelyPoint,
            None => Decimal::Unknown,
        };

        let mut records = Records::new(input, delimiter, header.as_ref().is_some_and(|header| header.is_spaced));
        let mut has_row = advance(&mut records, rows)?;
        while has_row && let Some(header) = header.as_ref().filter(|header| records.line < header.line) {
            // A title has few cells. Anything fuller may be data, which must not be skipped.
            if records.texts().iter().filter(|text| !text.is_empty()).count() > (header.known / 2).max(1) {
                let why =
                    format!("it looks like data, but the header is on line {}: put the header first", header.line);
                return Err(rows.fault(records.line, why));
            }
            has_row = advance(&mut records, rows)?;
        }
        if !has_row {
            return Ok(None);
        }
        let texts = records.texts();
        let names: Vec<&str> = texts.iter().map(String::as_str).collect();
        let has_header = header.is_some() || options.layout == Layout::Plain;
        let positions = match has_header {
            true => rows.find_columns(&names)?,
            false => by_position(&names, rows).map_err(|why| rows.fault(records.line, why))?,
        };
        if has_header {
            rows.require(|column| positions[column].is_some(), &names, true)?;
            has_row = advance(&mut records, rows)?;
        }
        Ok(Some(Self { names: texts, has_header, positions, decimal, records: Mutex::new(has_row.then_some(records)) }))
    }

    pub fn read(&self, rows: &mut Rows) -> Result<()> {
        let (columns, null, is_full_load) = (rows.columns(), rows.options().null.clone(), rows.is_full_load());
        let op = columns.iter().position(|column| column.pinned == Type::Op).and_then(|op| self.positions[op]);
        let (mut lot, mut is_checked, mut buffer) = (Lot::default(), false, String::new());
        while self.take(&mut lot, rows)? {
            let texts = lot.texts();
            for (row, &line) in lot.lines.iter().enumerate() {
                let field = |at: usize| texts(row * self.names.len() + at);
                if !is_checked && op.and_then(|at| Op::parse(field(at).0?)) != Some(Op::Delete) {
                    let has = |column: usize| self.positions[column].is_some() || columns[column].pinned == Type::Op;
                    rows.require(has, &Vec::from_iter(self.names.iter().map(String::as_str)), false)?;
                    is_checked = true;
                }
                rows.pinner.number_next(line);
                for (position, column) in columns.iter().enumerate() {
                    let value = match self.positions[position].map(field) {
                        None if column.pinned == Type::Op => Scalar::Text("I"),
                        None => Scalar::Null,
                        Some((None, _)) => NOT_UTF8,
                        Some((Some(""), _)) if column.pinned == Type::Op && is_full_load => Scalar::Text("I"),
                        Some((Some(text), quoted)) => value(text, quoted, column, &null, self.decimal, &mut buffer),
                    };
                    if position > 0 {
                        rows.pinner.extend(position, once(value));
                    } else if !rows.pinner.admit(&value) {
                        break;
                    }
                }
            }
            rows.flush()?;
        }
        Ok(())
    }

    /// Fills the lot with the next rows, if there are any. After a fault there are none.
    fn take(&self, lot: &mut Lot, rows: &Rows) -> Result<bool> {
        let mut shared = self.records.lock().expect("no holder panics");
        let Some(mut records) = shared.take() else { return Ok(false) };
        lot.clear();
        while !lot.is_full() {
            if records.count() != self.names.len() {
                let against = if self.has_header { "the header" } else { "the first row" };
                let missing = self.names.get(records.count()).filter(|_| self.has_header);
                let missing = missing.map(|name| format!(", so `{name}` is missing")).unwrap_or_default();
                let why = format!("it has {} fields and {against} has {}{missing}", records.count(), self.names.len());
                return Err(rows
                    .fault(records.line, why)
                    .note("A value that holds the separator must be in double quotes."));
            }
            lot.push(&records);
            if !advance(&mut records, rows)? {
                return Ok(true);
            }
        }
        *shared = Some(records);
        Ok(true)
    }
}

fn advance(records: &mut Records<Text>, rows: &Rows) -> Result<bool> {
    records.advance().map_err(|error| rows.fault(records.line, error))
}

/// Without a header, the fields are the job's columns in order, after the op if there is one more.
fn by_position(first: &[&str], rows: &Rows) -> Result<Vec<Option<usize>>, String> {
    let pinned = rows.columns().len() - 1;
    // A change that has lost a column would otherwise pass for a row without an op, with every value shifted.
    let starts_with_op = !rows.is_full_load() && ["I", "U", "D"].contains(&first[0]);
    let shift = match first.len().checked_sub(pinned) {
        Some(0) if !starts_with_op => 0,
        Some(1) => 1,
        _ => {
            return Err(format!(
                "it has {} fields and no header, but the job has {pinned} columns after the op",
                first.len()
            ));
        }
    };
    let position = |column: &Column| {
        if column.pinned == Type::Op { (shift == 1).then_some(0) } else { Some(column.position + shift) }
    };
    Ok(rows.columns().iter().map(position).collect())
}

fn value<'a>(
    text: &'a str,
    quoted: bool,
    column: &Column,
    null: &str,
    decimal: Decimal,
    buffer: &'a mut String,
) -> Scalar<'a> {
    let is_number = matches!(column.pinned, Type::Long | Type::Double | Type::Decimal { .. });
    match column.pinned {
        _ if !quoted && (text == null || (text.is_empty() && column.keep)) => Scalar::Null,
        Type::String => Scalar::Text(text),
        _ if text == null => Scalar::Null,
        _ if is_number && decimal.leaves_alone(text) => Scalar::Text(text),
        _ if !is_number && text.starts_with(|c: char| c.is_ascii_digit()) => Scalar::Text(text),
        _ => match text.trim() {
            // These are no number or time, so they can mean nothing else.
            word if word.is_empty() || NULL_WORDS.contains(&word) => Scalar::Null,
            "N/A" | "#N/A" => {
                Scalar::Unusable { shown: text, why: "if that stands for null, give it as `null` under [source]" }
            }
            _ if is_number => plain_number(text, decimal, buffer),
            _ => Scalar::Text(text),
        },
    }
}
