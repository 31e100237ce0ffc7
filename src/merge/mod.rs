//! Keeps one row for each key, among more rows than fit in memory. Its calls block.
//!
//! Rows are put aside as they come, and only their keys and versions are sorted. A pass over the sorted keys picks the
//! winners and updates the maps on the store; the winners are then read back in the order they came.

mod candidate;
mod entry;
mod keys;
mod map;
mod settle;
mod sorter;
mod spill;
mod writer;

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;

use indexmap::IndexSet;

pub use candidate::Origin;
pub use keys::{KeyFilter, Unsettled};
pub use map::{LEAF_BYTES, Map};
pub use settle::{Maps, Winners};
pub use writer::{Provenance, Writer};

use crate::error::Result;
use crate::format::{self, Sink};
use crate::job::{Job, Layout, Mode};
use crate::part::Part;
use crate::threads;
use crate::transform::key::{Encoder, natural_order};
use crate::transform::{Pinner, Stored};
use crate::version::Format;
use candidate::{Candidate, Mark};
use entry::Entry;
use sorter::Sorter;
use spill::Spill;

pub struct Merge<'a> {
    job: &'a Job,
    key: Encoder,
    version: Encoder,
    /// The fields of each `keep` column.
    kept: Vec<Range<usize>>,
    piece_bytes: usize,
    /// Whether rows of different chunks may share a key.
    is_per_chunk: bool,
    spill: Spill,
    /// Keys are shared out among these by hash. An upsert has one, since its maps want every key in order.
    sorters: Vec<Sorter>,
    /// With the number of rows in each.
    pieces: Mutex<Vec<(usize, Piece)>>,
    /// Number zero is no file.
    files: Mutex<IndexSet<String>>,
    rows: AtomicUsize,
}

#[derive(Default)]
enum Piece {
    #[default]
    Empty,
    Memory(Part),
    Spilled(Range<u64>),
}

impl<'a> Merge<'a> {
    /// Half the memory is for rows, and half for their keys. A replacement is of so many `chunks`.
    pub fn new(job: &'a Job, chunks: usize, memory: usize) -> Self {
        let sorters = if job.mode == Mode::Upsert { 1 } else { threads::count() };
        let schema = &job.schema;
        Self {
            job,
            key: Encoder::key(schema, &job.key),
            version: Encoder::version(schema, &job.latest_by),
            kept: (0..schema.columns.len())
                .filter(|&column| schema.columns[column].keep)
                .map(|column| schema.fields_of(column))
                .collect(),
            piece_bytes: memory / threads::count() / 8,
            spill: Spill::new(memory / 2),
            is_per_chunk: job.mode == Mode::Replace && chunks > 1,
            sorters: (0..sorters).map(|_| Sorter::new(memory / 2 / sorters)).collect(),
            pieces: Mutex::default(),
            files: Mutex::new(IndexSet::from([String::new()])),
            rows: 0.into(),
        }
    }

    /// Gives `fill` a writer for the calling thread.
    pub fn write(&self, fill: impl FnOnce(&mut Writer<'_, 'a>) -> Result<()>) -> Result<()> {
        let mut writer = Writer::new(self);
        fill(&mut writer)?;
        writer.flush()
    }

    fn new_piece(&self) -> u32 {
        let mut pieces = self.pieces.lock().expect("no holder panics");
        pieces.push(Default::default());
        pieces.len() as u32 - 1
    }

    fn file_number(&self, name: &str) -> u32 {
        let mut files = self.files.lock().expect("no holder panics");
        files.get_index_of(name).unwrap_or_else(|| files.insert_full(name.to_owned()).0) as u32
    }

    /// Visits each key of a sorter in order, with the rows that have it.
    fn groups(
        &self,
        sorter: &Sorter,
        mut visit: impl FnMut(&[u8], &mut dyn Iterator<Item = Candidate>) -> Result<()>,
    ) -> Result<()> {
        let layout = self.job.source.layout();
        let describe = |name: &String| {
            // Rows from before the feed, such as adopted ones, rank with a full load. DMS's date folders need not sort by time.
            let is_base = layout == Layout::Dms && (name.is_empty() || layout.is_full_load(name));
            let last_step = if layout == Layout::Dms { name.rsplit('/').next().unwrap_or(name) } else { "" };
            (
                is_base,
                if name.is_empty() {
                    Vec::new()
                } else {
                    [vec![u8::from(!is_base)], natural_order(last_step), natural_order(name)].concat()
                },
            )
        };
        let files: Vec<(bool, Vec<u8>)> = self.files.lock().expect("no holder panics").iter().map(describe).collect();
        sorter.groups(|key, entries| {
            let mut candidates = Entry::all(entries).map(|entry| {
                let (mark, version) = Mark::read(entry.value);
                let (is_base, file_order) = &files[mark.file as usize];
                Candidate { mark, version: (!is_base).then_some(version), file_order }
            });
            visit(key, &mut candidates)
        })
    }

    fn read_piece(&self, piece: &Piece, sink: Sink) -> Result<()> {
        let fields = self.job.schema.fields();
        match piece {
            Piece::Empty => Ok(()),
            Piece::Memory(part) => {
                part.ranges(Pinner::FRAME_ROWS).try_for_each(|rows| sink(Stored::unpack(part, fields, rows)?))
            }
            Piece::Spilled(range) => format::read(Format::Parquet, self.spill.read(range.clone())?, fields, sink),
        }
    }
}
