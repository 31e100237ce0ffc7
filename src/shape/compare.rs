//! Which rows two flows of one schema do not share.

use std::collections::BTreeMap;
use std::sync::Mutex;

use itertools::Itertools;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_128;

use super::SetAside;
use super::exact_sum::ExactSum;
use super::keys::{CHUNK_BYTES, Keys};
use crate::error::Result;
use crate::interval::{Calendar, Chunks, Interval};
use crate::schema::{Schema, Type};
use crate::spill::Sorter;
use crate::spill::entry::{self, Entry};
use crate::threads::{self, Queue};
use crate::transform::{Flow, Scalar, Stored, decimal_text};

const EXAMPLES: usize = 5;
const RUN_BYTES: usize = 2 << 20;

#[derive(Default, Serialize)]
pub struct Comparison {
    pub chunks: BTreeMap<Interval, Difference>,
    pub examples: Vec<Example>,
    /// Of each number column.
    pub sums: Vec<Sums>,
}

#[derive(Debug, Default, Clone, Copy, Serialize)]
pub struct Difference {
    pub added: u64,
    pub removed: u64,
    pub changed: u64,
    pub same: u64,
}

/// A row that was added has no `before`, and one that was removed no `after`.
#[derive(Serialize)]
pub struct Example {
    pub before: Option<String>,
    pub after: Option<String>,
}

#[derive(Serialize)]
pub struct Sums {
    pub column: String,
    pub before: String,
    pub after: String,
}

/// A piece and a row.
type Place = [u32; 2];

/// Rows that agree in `key` and differ otherwise are changed. With no key, rows are only added and removed.
pub fn compare(
    schema: &Schema,
    key: &[usize],
    calendar: Calendar,
    flows: [Flow; 2],
    memory: usize,
) -> Result<Comparison> {
    let [old, new] = flows;
    let sides = [SetAside::new(schema, old, memory / 4)?, SetAside::new(schema, new, memory / 4)?];
    let sorter = Sorter::new(memory / 2);
    let [before, after] = [0, 1].map(|side| enter(schema, key, calendar, &sides[side], side as u8, &sorter));
    let sums = before?.into_iter().zip(after?).map(|((column, before), (_, after))| Sums { column, before, after });

    let mut comparison = Comparison { sums: sums.collect(), ..Comparison::default() };
    let (mut chunks, mut examples) = (Chunks::new(calendar), [Vec::new(), Vec::new(), Vec::new()]);
    sorter.groups(|key, entries| {
        let start = i64::from_be_bytes(*key.last_chunk().expect("it ends with its chunk"));
        let difference = comparison.chunks.entry(chunks.of(start)).or_default();
        let [old, new] = [0, 1]
            .map(|side| Entry::all(entries).filter(move |entry| entry.value[0] == side).map(|entry| &entry.value[1..]));
        for pair in old.zip_longest(new) {
            let (old, new) = pair.left_and_right();
            let (count, kind) = match (old, new) {
                (None, _) => (&mut difference.added, Some(0)),
                (_, None) => (&mut difference.removed, Some(1)),
                (Some(old), Some(new)) if old[8..] != new[8..] => (&mut difference.changed, Some(2)),
                _ => (&mut difference.same, None),
            };
            *count += 1;
            if let Some(examples) =
                kind.map(|kind: usize| &mut examples[kind]).filter(|examples| examples.len() < EXAMPLES)
            {
                examples.push([old, new].map(|value| value.map(place)));
            }
        }
        Ok(())
    })?;
    for [old, new] in examples.into_iter().flatten() {
        let describe =
            |side: usize, place: Option<Place>| place.map(|place| describe(schema, &sides[side], place)).transpose();
        comparison.examples.push(Example { before: describe(0, old)?, after: describe(1, new)? });
    }
    Ok(comparison)
}

/// Gives the sorter each row's key, with its side, its place and a hash of it. Gives the sum of each number column.
fn enter(
    schema: &Schema,
    key: &[usize],
    calendar: Calendar,
    rows: &SetAside,
    side: u8,
    sorter: &Sorter,
) -> Result<Vec<(String, String)>> {
    let all: Vec<usize> = (0..schema.columns.len()).collect();
    let is_number =
        |&column: &usize| matches!(schema.columns[column].pinned, Type::Long | Type::Double | Type::Decimal { .. });
    let totals =
        Mutex::new(all.iter().copied().filter(is_number).map(|column| (column, Total::default())).collect::<Vec<_>>());
    let pieces = Queue::new(rows.pieces.iter().zip(0u32..).collect());
    threads::on_each(threads::count(), || {
        let (mut contents, mut keys) = (Keys::new(schema, &all, calendar), Keys::new(schema, key, calendar));
        let mut entries = Vec::new();
        while let Some((piece, number)) = pieces.next() {
            let mut places = 0u32..;
            rows.read(piece, &mut |stored| {
                for (row, place) in (0..stored.rows()).zip(&mut places) {
                    let content = xxh3_128(contents.of(&stored, row)).to_le_bytes();
                    let own = keys.of(&stored, row);
                    let identity = if key.is_empty() { content } else { xxh3_128(own).to_le_bytes() };
                    let value = [&[side][..], &number.to_le_bytes(), &place.to_le_bytes(), &content].concat();
                    entry::put(&mut entries, &[&identity, &own[..CHUNK_BYTES]].concat(), &value);
                }
                totals
                    .lock()
                    .expect("no holder panics")
                    .iter_mut()
                    .for_each(|(column, total)| total.add(&stored, schema, *column));
                if entries.len() >= RUN_BYTES { sorter.add(&std::mem::take(&mut entries)) } else { Ok(()) }
            })?;
        }
        sorter.add(&entries)
    })?;
    let text = |(column, total): (usize, Total)| {
        let text = match schema.columns[column].pinned {
            Type::Double => total.doubles.value().to_string(),
            Type::Decimal { scale, .. } => decimal_text(total.units, scale),
            _ => total.units.to_string(),
        };
        (schema.columns[column].name.clone(), text)
    };
    Ok(totals.into_inner().expect("no holder panics").into_iter().map(text).collect())
}

#[derive(Default)]
struct Total {
    units: i128,
    doubles: ExactSum,
}

impl Total {
    fn add(&mut self, stored: &Stored, schema: &Schema, column: usize) {
        let pinned = schema.columns[column].pinned;
        for value in (0..stored.rows()).map(stored.scalars(schema, column)) {
            match (value, pinned) {
                (Scalar::Float(value), Type::Double) => self.doubles.add(value),
                (value, Type::Decimal { scale, .. }) => {
                    self.units = self.units.saturating_add(value.units(scale).unwrap_or_default())
                }
                (value, _) => self.units += value.units(0).unwrap_or_default(),
            }
        }
    }
}

fn place(value: &[u8]) -> Place {
    let (words, _) = value.as_chunks();
    [words[0], words[1]].map(u32::from_le_bytes)
}

fn describe(schema: &Schema, rows: &SetAside, [piece, row]: Place) -> Result<String> {
    let mut found = String::new();
    rows.read_row(piece, row, &mut |stored| {
        found.extend((stored.rows() == 1).then(|| stored.describe(schema, 0..schema.columns.len(), 0)));
        Ok(())
    })?;
    Ok(found)
}
