//! Newline-delimited JSON. Numbers are pinned from their digits, never by way of a double.

use std::borrow::Cow;
use std::io::{BufRead, Read};
use std::iter::once;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Rows;
use crate::error::Result;
use crate::schema::{Op, Type};
use crate::transform::Scalar;

const MAX_LINE_BYTES: u64 = 64 << 20;

#[derive(Deserialize, PartialEq, Eq, Hash)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

pub fn read(mut input: impl BufRead, rows: &mut Rows) -> Result<()> {
    let columns = rows.columns();
    // Most lines have the same keys as the one before.
    let (mut names, mut positions) = (Vec::<String>::new(), vec![None; columns.len()]);
    let (mut seen, mut only_deletes, mut line) = (vec![false; columns.len()], true, String::new());
    for number in 1.. {
        line.clear();
        match input.by_ref().take(MAX_LINE_BYTES).read_line(&mut line).map_err(|error| rows.fault(number, error))? {
            0 => break,
            length if length as u64 == MAX_LINE_BYTES => return Err(rows.fault(number, "it is over 64 MiB")),
            _ if line.trim().is_empty() => continue,
            _ => {}
        }
        let object: IndexMap<Text, &RawValue, foldhash::fast::RandomState> =
            serde_json::from_str(&line).map_err(|error| {
                rows.fault(number, format!("it is not one JSON object, from column {}", error.column()))
                    .note("Write one object on each line.")
            })?;
        if !object.keys().map(|key| &*key.0).eq(&names) {
            names = object.keys().map(|key| key.0.to_string()).collect();
            positions = rows.find_columns(&names.iter().map(String::as_str).collect::<Vec<_>>())?;
            seen.iter_mut().zip(&positions).for_each(|(seen, position)| *seen |= position.is_some());
        }

        rows.pinner.number_next(number);
        let mut is_delete = false;
        for (position, column) in columns.iter().enumerate() {
            let raw = positions[position].map_or("null", |at| object[at].get());
            let text = raw
                .starts_with('"')
                .then(|| serde_json::from_str::<Text>(raw))
                .transpose()
                .map_err(|error| rows.fault(number, error))?;
            let value = match (&text, raw) {
                (Some(text), _) => Scalar::Text(&text.0),
                (_, "null") => Scalar::Null,
                (_, "true" | "false") => Scalar::Bool(raw == "true"),
                _ if raw.starts_with(['{', '[']) => Scalar::Text(raw),
                _ => number_of(raw, column.pinned),
            };
            is_delete |=
                column.pinned == Type::Op && text.as_ref().and_then(|text| Op::parse(&text.0)) == Some(Op::Delete);
            if position > 0 {
                rows.pinner.extend(position, once(value));
            } else if !rows.pinner.admit(&value) {
                break;
            }
        }
        only_deletes &= is_delete;
        rows.added(line.len())?;
    }
    // A null may be left out of a line, but a column that no line has is likely misspelt.
    rows.require(|column| seen[column], &names.iter().map(String::as_str).collect::<Vec<_>>(), only_deletes)
}

fn number_of(digits: &str, pinned: Type) -> Scalar<'_> {
    match digits.parse() {
        Ok(whole) => Scalar::Int(whole),
        Err(_) if !matches!(pinned, Type::String | Type::Boolean) => Scalar::Text(digits),
        Err(_) if digits.contains(['e', 'E']) => digits.parse().map_or(Scalar::Text(digits), Scalar::Float),
        Err(_) => Scalar::LongDecimal(digits.into()),
    }
}
