//! CSV, with a header or, as AWS DMS writes it, without.

use std::io::BufRead;
use std::iter::once;

use super::Rows;
use super::dialect::{Decimal, find_header, plain_number};
use super::records::Records;
use crate::error::Result;
use crate::job::Layout;
use crate::schema::{Column, Op, Type};
use crate::transform::Scalar;

pub fn read(head: &[u8], input: impl BufRead, rows: &mut Rows) -> Result<()> {
    let (columns, options) = (rows.columns(), rows.queue.options.clone());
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
    let advance =
        |records: &mut Records<_>, rows: &Rows| records.advance().map_err(|error| rows.fault(records.line, error));
    let mut has_row = advance(&mut records, rows)?;
    while has_row && let Some(header) = header.as_ref().filter(|header| records.line < header.line) {
        // A title has few cells. Anything fuller may be data, which must not be skipped.
        if records.texts().iter().filter(|text| !text.is_empty()).count() > (header.known / 2).max(1) {
            let why = format!("it looks like data, but the header is on line {}: put the header first", header.line);
            return Err(rows.fault(records.line, why));
        }
        has_row = advance(&mut records, rows)?;
    }
    if !has_row {
        return Ok(());
    }
    let (texts, width) = (records.texts(), records.count());
    let names: Vec<&str> = texts.iter().map(String::as_str).collect();
    let (positions, against) = if header.is_none() && options.layout == Layout::Dms {
        (by_position(&names, rows).map_err(|why| rows.fault(records.line, why))?, "the first row")
    } else {
        let positions = rows.find_columns(&names)?;
        rows.require(|column| positions[column].is_some(), &names, true)?;
        has_row = advance(&mut records, rows)?;
        (positions, "the header")
    };

    let op = columns.iter().position(|column| column.pinned == Type::Op);
    let (mut is_checked, mut buffer) = (false, String::new());
    while has_row {
        if records.count() != width {
            let column = names
                .get(records.count())
                .filter(|_| against == "the header")
                .map(|name| format!(", so `{name}` is missing"));
            let why =
                format!("it has {} fields and {against} has {width}{}", records.count(), column.unwrap_or_default());
            return Err(rows
                .fault(records.line, why)
                .note("A value that holds the separator must be in double quotes."));
        }
        let is_delete =
            || op.and_then(|op| positions[op]).is_some_and(|at| Op::parse(&records.texts()[at]) == Some(Op::Delete));
        if !is_checked && !is_delete() {
            rows.require(|column| positions[column].is_some() || columns[column].pinned == Type::Op, &names, false)?;
            is_checked = true;
        }
        rows.pinner.number_next(records.line);
        for (position, column) in columns.iter().enumerate() {
            let value = match positions[position].map(|at| records.field(at)) {
                None if column.pinned == Type::Op => Scalar::Text("I"),
                None => Scalar::Null,
                Some((b"", _)) if column.pinned == Type::Op && rows.is_full_load() => Scalar::Text("I"),
                Some((field, quoted)) => value(field, quoted, column, &options.null, decimal, &mut buffer),
            };
            if position > 0 {
                rows.pinner.extend(position, once(value));
            } else if !rows.pinner.admit(&value) {
                break;
            }
        }
        rows.added(records.size())?;
        has_row = advance(&mut records, rows)?;
    }
    Ok(())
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
    field: &'a [u8],
    quoted: bool,
    column: &Column,
    null: &str,
    decimal: Decimal,
    buffer: &'a mut String,
) -> Scalar<'a> {
    let Ok(text) = str::from_utf8(field) else {
        return Scalar::Unusable {
            shown: "a value",
            why: "it is not UTF-8; save the file as UTF-8, or set `encoding` under [source]",
        };
    };
    match column.pinned {
        _ if !quoted && (text == null || (text.is_empty() && column.keep)) => Scalar::Null,
        Type::String => Scalar::Text(text),
        // These are no number or time, so they can mean nothing else.
        _ if matches!(text.trim(), "" | "NULL" | "null" | "\\N") || text == null => Scalar::Null,
        Type::Long | Type::Double | Type::Decimal { .. } => plain_number(text, decimal, buffer),
        _ => Scalar::Text(text),
    }
}
