//! One thread's way into a merge: each row is put aside whole, and its key and version go to the sorter.

use std::sync::atomic::Ordering;

use polars_arrow::bitmap::Bitmap;
use polars_core::frame::DataFrame;
use xxhash_rust::xxh3::xxh3_64;

use super::candidate::{Mark, Origin};
use super::{Merge, Piece, entry};
use crate::error::Result;
use crate::format;
use crate::interval::Interval;
use crate::job::Mode;
use crate::schema::Op;
use crate::transform::{Cell, PartBuilder, Stored};
use crate::version::Format;

/// A run of this size is sorted within the processor's cache.
const MAX_RUN_BYTES: usize = 8 << 20;
const MAX_PIECE_ROWS: usize = 1 << 20;

pub struct Writer<'m, 'a> {
    merge: &'m Merge<'a>,
    piece: u32,
    rows: PartBuilder<'a>,
    /// For each sorter.
    entries: Vec<Vec<u8>>,
    /// Chunks seen so far, in order, since working one out is slow.
    chunks: Vec<Interval>,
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
        let rows = PartBuilder::new(merge.job.schema.fields());
        Self {
            merge,
            piece: merge.new_piece(),
            rows,
            entries: vec![Vec::new(); merge.sorters.len()],
            chunks: Vec::new(),
        }
    }

    pub fn push(&mut self, stored: &Stored, origin: Origin, provenance: &Provenance) -> Result<()> {
        let Merge { job, key, version, kept, .. } = self.merge;
        let file = provenance.file.map(|(name, place)| (self.merge.file_number(name), place));
        let file_column = stored.columns.last().filter(|_| job.schema.tracks_files() && file.is_none());
        let content = if file.is_none() && origin >= Origin::Change { stored.row_hashes() } else { Vec::new() };
        let (mut key_bytes, mut version_bytes, mut value, mut last_file) =
            (Vec::new(), Vec::new(), Vec::new(), (Cell::Null, 0));
        for row in 0..stored.rows() {
            let chunk = if let Cell::Long(time) = stored.columns[0].cell(row) { self.chunk_of(time) } else { None };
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
                piece: self.piece,
                row: (self.rows.rows() + row) as u32,
                chunk: chunk.filter(|_| job.mode == Mode::Upsert),
                omitted: kept.iter().rev().fold(0, |bits, fields| bits << 1 | u32::from(is_null(fields))),
            };
            value.clear();
            mark.write(&mut value);
            value.extend_from_slice(&version_bytes);
            let sorter = (u64::from(xxh3_64(&key_bytes) as u32) * self.entries.len() as u64) >> 32;
            entry::put(&mut self.entries[sorter as usize], &key_bytes, &value);
        }
        self.rows.append(stored, None);
        self.merge.rows.fetch_add(stored.rows(), Ordering::Relaxed);
        self.sort_entries(MAX_RUN_BYTES.min(self.merge.piece_bytes / self.entries.len() / 2))?;
        let is_full = self.rows.rows() >= MAX_PIECE_ROWS || self.rows.bytes() >= self.merge.piece_bytes;
        if is_full { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> Result<()> {
        let Merge { job, spill, pieces, .. } = self.merge;
        if self.rows.rows() == 0 {
            return Ok(());
        }
        self.sort_entries(0)?;
        let part = std::mem::replace(&mut self.rows, PartBuilder::new(job.schema.fields())).finish_unsorted();
        let rows = part.rows();
        let piece = if spill.admits(part.bytes()) {
            Piece::Memory(part)
        } else {
            let mut bytes = Vec::new();
            format::write(Format::Parquet, &part, 0..rows, &mut bytes)?;
            Piece::Spilled(spill.write(&bytes)?)
        };
        pieces.lock().expect("no holder panics")[self.piece as usize] = (rows, piece);
        self.piece = self.merge.new_piece();
        Ok(())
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

    fn chunk_of(&mut self, time: i64) -> Option<i64> {
        let position = self.chunks.partition_point(|chunk| chunk.end <= time);
        if self.chunks.get(position).is_none_or(|chunk| !chunk.holds(time)) {
            self.chunks.insert(position, self.merge.job.calendar.chunk_at(time)?);
        }
        Some(self.chunks[position].start)
    }
}
