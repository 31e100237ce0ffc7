//! One thread's way into a merge: each row is put aside whole, and its key and version go to the sorter.

use std::sync::atomic::Ordering;

use polars_arrow::bitmap::Bitmap;
use polars_core::frame::DataFrame;
use xxhash_rust::xxh3::xxh3_64;

use super::Merge;
use super::candidate::{Mark, Origin};
use crate::error::Result;
use crate::interval::Chunks;
use crate::job::Mode;
use crate::schema::Op;
use crate::spill::{PileWriter, entry};
use crate::transform::{Cell, Stored};

/// A run of this size is sorted within the processor's cache.
const MAX_RUN_BYTES: usize = 8 << 20;

pub struct Writer<'m, 'a> {
    merge: &'m Merge<'a>,
    rows: PileWriter<'m, 'a>,
    /// For each sorter.
    entries: Vec<Vec<u8>>,
    chunks: Chunks,
}

/// What a source says of some rows beside their values.
#[derive(Default)]
pub struct Provenance<'a> {
    /// Insert, if none are given.
    pub ops: Vec<Op>,
    /// The file, and the first row's place in it.
    pub file: Option<(&'a str, u64)>,
}

impl<'a> Provenance<'a> {
    /// `frame` has the op column after the job's `columns`, if there is one.
    pub fn of(frame: &DataFrame, columns: usize, file: Option<(&'a str, u64)>) -> Result<Self> {
        let ops = frame.columns().get(columns).map(|ops| ops.i64()).transpose()?;
        Ok(Self {
            ops: ops.into_iter().flat_map(|ops| ops.into_no_null_iter()).map(|op| Op::ALL[op as usize]).collect(),
            file,
        })
    }

    pub fn filter(self, wanted: &Bitmap) -> Self {
        Self { ops: self.ops.into_iter().zip(wanted).filter_map(|(op, wanted)| wanted.then_some(op)).collect(), ..self }
    }
}

impl<'m, 'a> Writer<'m, 'a> {
    pub(super) fn new(merge: &'m Merge<'a>) -> Self {
        Self {
            merge,
            rows: merge.pile.writer(1),
            entries: vec![Vec::new(); merge.sorters.len()],
            chunks: Chunks::new(merge.job.calendar),
        }
    }

    pub fn push(&mut self, stored: &Stored, origin: Origin, provenance: &Provenance) -> Result<()> {
        let Merge { job, key, version, kept, .. } = self.merge;
        let file = provenance.file.map(|(name, place)| (self.merge.file_number(name), place));
        let file_column = stored.columns.last().filter(|_| job.pinned.tracks_files() && file.is_none());
        let content = if file.is_none() && origin >= Origin::Change { stored.row_hashes() } else { Vec::new() };
        let (mut key_bytes, mut version_bytes, mut value, mut last_file) =
            (Vec::new(), Vec::new(), Vec::new(), (Cell::Null, 0));
        let (piece, first_row) = self.rows.push(stored, None)?;
        for row in 0..stored.rows() {
            let chunk = if let Cell::Long(time) = stored.columns[0].cell(row) {
                self.chunks.at(time).map(|chunk| chunk.start)
            } else {
                None
            };
            key_bytes.clear();
            key.write(stored, row, &mut key_bytes);
            if self.merge.is_per_chunk {
                key_bytes.extend(chunk.unwrap_or_default().to_be_bytes());
            }
            version_bytes.clear();
            version.write(stored, row, &mut version_bytes);
            if let Some(name) = file_column.map(|column| column.cell(row)).filter(|name| *name != last_file.0) {
                last_file =
                    (name.clone(), if let Cell::String(name) = name { self.merge.file_number(&name) } else { 0 });
            }

            let op = provenance.ops.get(row).copied().unwrap_or(Op::Insert);
            let is_null = |fields: &std::ops::Range<usize>| stored.columns[fields.start].cell(row) == Cell::Null;
            let mark = Mark {
                origin,
                op,
                is_blind: op == Op::Delete && version.is_all_null(&version_bytes),
                file: file.map_or(last_file.1, |(number, _)| number),
                tie: file
                    .map_or_else(|| content.get(row).copied().unwrap_or_default(), |(_, place)| place + row as u64),
                piece,
                row: first_row + row as u32,
                chunk: chunk.filter(|_| job.mode == Mode::Upsert || origin == Origin::Stored),
                omitted: kept.iter().rev().fold(0, |bits, fields| bits << 1 | u32::from(is_null(fields))),
            };
            value.clear();
            mark.write(&mut value);
            value.extend_from_slice(&version_bytes);
            let sorter = (u64::from(xxh3_64(&key_bytes) as u32) * self.entries.len() as u64) >> 32;
            entry::put(&mut self.entries[sorter as usize], &key_bytes, &value);
        }
        self.merge.rows.fetch_add(stored.rows(), Ordering::Relaxed);
        self.sort_entries(MAX_RUN_BYTES.min(self.merge.piece_bytes / self.entries.len() / 2))
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.sort_entries(0)?;
        self.rows.finish().map(drop)
    }

    /// Hands over each list of entries that is longer than this.
    fn sort_entries(&mut self, bytes: usize) -> Result<()> {
        for (entries, sorter) in
            self.entries.iter_mut().zip(&self.merge.sorters).filter(|(entries, _)| entries.len() > bytes)
        {
            sorter.add(entries)?;
            entries.clear();
        }
        Ok(())
    }
}
