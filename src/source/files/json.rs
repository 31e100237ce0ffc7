//! Newline-delimited JSON. Numbers are pinned from their digits, never by way of a double.

use std::iter::once;
use std::sync::Mutex;

use super::Rows;
use super::file::Text;
use crate::error::Result;
use crate::format::lines::{self, Members};
use crate::schema::{Op, Type};
use crate::transform::Scalar;

const MAX_LINE_BYTES: u64 = 64 << 20;

pub struct Opened(Mutex<Shared>);

struct Shared {
    /// None after a fault.
    input: Option<Text>,
    lines_taken: u64,
    /// How many threads have lines that they have not pinned.
    at_work: usize,
    found: Found,
}

/// What some lines have shown.
#[derive(Clone)]
struct Found {
    /// The keys of the last line, and where each of the job's columns is among them.
    names: Vec<String>,
    positions: Vec<Option<usize>>,
    /// For each column, whether any line has it.
    seen: Vec<bool>,
    only_deletes: bool,
}

impl Opened {
    pub fn new(input: Text, rows: &Rows) -> Self {
        let columns = rows.columns().len();
        let found =
            Found { names: Vec::new(), positions: vec![None; columns], seen: vec![false; columns], only_deletes: true };
        Self(Mutex::new(Shared { input: Some(input), lines_taken: 0, at_work: 0, found }))
    }

    pub fn read(&self, rows: &mut Rows) -> Result<()> {
        let (mut shared, mut lines) = (self.0.lock().expect("no holder panics"), Vec::new());
        while let Some(mut input) = shared.input.take() {
            let first = shared.lines_taken + 1;
            let taken = lines::take(&mut input, &mut lines, MAX_LINE_BYTES);
            taken.map_err(|error| rows.fault(first + lines.len() as u64, error))?;
            shared.input = Some(input);
            if lines.is_empty() {
                return if shared.at_work == 0 { shared.found.check(rows) } else { Ok(()) };
            }
            shared.lines_taken += lines.len() as u64;
            shared.at_work += 1;
            let mut found = shared.found.clone();
            drop(shared);

            for (line, number) in lines.iter().zip(first..).filter(|(line, _)| !line.trim().is_empty()) {
                found.pin(line, number, rows)?;
            }
            rows.flush()?;

            shared = self.0.lock().expect("no holder panics");
            shared.at_work -= 1;
            found.seen.iter_mut().zip(&shared.found.seen).for_each(|(seen, elsewhere)| *seen |= elsewhere);
            shared.found = Found { only_deletes: found.only_deletes && shared.found.only_deletes, ..found };
        }
        Ok(())
    }
}

impl Found {
    fn pin(&mut self, line: &str, number: u64, rows: &mut Rows) -> Result<()> {
        let Members(members) = Members::of(line).map_err(|error| {
            rows.fault(number, format!("it is not one JSON object, from column {}", error.column()))
                .note("Write one object on each line.")
        })?;
        // Most lines have the same keys as the one before.
        if !members.iter().map(|(name, _)| &**name).eq(&self.names) {
            self.positions = rows.find_columns(&Vec::from_iter(members.iter().map(|(name, _)| &**name)))?;
            self.names = members.iter().map(|(name, _)| name.to_string()).collect();
            self.seen.iter_mut().zip(&self.positions).for_each(|(seen, position)| *seen |= position.is_some());
        }

        rows.pinner.number_next(number);
        let mut is_delete = false;
        for (position, column) in rows.columns().iter().enumerate() {
            let raw = self.positions[position].map_or("null", |at| members[at].1);
            let text = lines::string(raw).map_err(|error| rows.fault(number, error))?;
            let value = match (&text, raw) {
                (Some(text), _) => Scalar::Text(text),
                (_, "null") => Scalar::Null,
                (_, "true" | "false") => Scalar::Bool(raw == "true"),
                _ if raw.starts_with(['{', '[']) => Scalar::Text(raw),
                _ => number_of(raw, column.pinned),
            };
            is_delete |= column.pinned == Type::Op && text.as_deref().and_then(Op::parse) == Some(Op::Delete);
            if position > 0 {
                rows.pinner.extend(position, once(value));
            } else if !rows.pinner.admit(&value) {
                break;
            }
        }
        self.only_deletes &= is_delete;
        Ok(())
    }

    /// A null may be left out of a line, but a column that no line has is likely misspelt.
    fn check(&self, rows: &Rows) -> Result<()> {
        let names: Vec<&str> = self.names.iter().map(String::as_str).collect();
        rows.require(|column| self.seen[column], &names, self.only_deletes)
    }
}

fn number_of(digits: &str, pinned: Type) -> Scalar<'_> {
    match digits.parse() {
        Ok(whole) => Scalar::Int(whole),
        Err(_) if !matches!(pinned, Type::String | Type::Boolean) => Scalar::Text(digits),
        Err(_) if digits.contains(['e', 'E']) => digits.parse().map_or(Scalar::Text(digits), Scalar::Float),
        Err(_) => Scalar::LongDecimal(digits.into()),
    }
}
