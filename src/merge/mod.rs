//! Keeps one row for each key, among more rows than fit in memory. Its calls block.
//!
//! Rows are put aside as they come, and only their keys and versions are sorted. A pass over the sorted keys picks the
//! winners and updates the maps on the store; the winners are then read back in the order they came.

mod candidate;
mod keys;
mod map;
mod settle;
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
use crate::job::{Job, Layout, Mode};
use crate::spill::entry::Entry;
use crate::spill::{Pile, Sorter};
use crate::threads;
use crate::transform::Flow;
use crate::transform::key::{Encoder, natural_order};
use candidate::{Candidate, Mark};

pub struct Merge<'a> {
    job: &'a Job,
    key: Encoder,
    version: Encoder,
    /// The fields of each `keep` column.
    kept: Vec<Range<usize>>,
    piece_bytes: usize,
    /// Whether rows of different chunks may share a key.
    is_per_chunk: bool,
    pile: Pile<'a>,
    /// Keys are shared out among these by hash. An upsert has one, since its maps want every key in order.
    sorters: Vec<Sorter>,
    /// Number zero is no file.
    files: Mutex<IndexSet<String>>,
    rows: AtomicUsize,
}

impl<'a> Merge<'a> {
    /// Half the memory is for rows, and half for their keys. A replacement is of so many `chunks`.
    pub fn new(job: &'a Job, chunks: usize, memory: usize) -> Self {
        let sorters = if job.mode == Mode::Upsert { 1 } else { threads::count() };
        let schema = &job.pinned;
        Self {
            job,
            key: Encoder::key(schema, &job.key),
            version: Encoder::version(schema, &job.latest_by),
            kept: (0..schema.columns.len())
                .filter(|&column| schema.columns[column].keep)
                .map(|column| schema.fields_of(column))
                .collect(),
            piece_bytes: memory / threads::count() / 8,
            pile: Pile::new(schema.fields(), memory / 2),
            is_per_chunk: job.mode == Mode::Replace && chunks > 1,
            sorters: (0..sorters).map(|_| Sorter::new(memory / 2 / sorters)).collect(),
            files: Mutex::new(IndexSet::from([String::new()])),
            rows: 0.into(),
        }
    }

    /// Takes rows that have no op and no file.
    pub fn take(&self, rows: Flow, origin: Origin) -> Result<()> {
        rows.drain(|pour| self.write(|writer| pour(&mut |stored| writer.push(&stored, origin, &Provenance::default()))))
    }

    /// Gives `fill` a writer for the calling thread.
    pub fn write(&self, fill: impl FnOnce(&mut Writer<'_, 'a>) -> Result<()>) -> Result<()> {
        let mut writer = Writer::new(self);
        fill(&mut writer)?;
        writer.finish()
    }

    fn file_number(&self, name: &str) -> u32 {
        let mut files = self.files.lock().expect("no holder panics");
        files.get_index_of(name).unwrap_or_else(|| files.insert_full(name.to_owned()).0) as u32
    }

    /// Visits each key of a sorter in order, with the rows that have it.
    fn groups(&self, sorter: &Sorter, mut visit: impl FnMut(&[u8], Vec<Candidate>) -> Result<()>) -> Result<()> {
        let layout = self.job.layout();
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
            let candidates = Entry::all(entries).map(|entry| {
                let (mark, version) = Mark::read(entry.value);
                let (is_base, file_order) = &files[mark.file as usize];
                Candidate { mark, version: (!is_base).then_some(version), file_order }
            });
            // Few keys have more rows than this, and growing the list would cost more than filling it.
            let mut list = Vec::with_capacity(4);
            list.extend(candidates);
            visit(key, list)
        })
    }
}
