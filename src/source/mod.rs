//! Reads rows of a job's sources as pinned frames.

mod combine;
mod describe;
mod files;
mod filter;
mod hooks;
mod input;
mod mysql;
mod postgres;
mod sql;
mod sqlite;

use itertools::Itertools;
use polars_core::frame::DataFrame;

pub use combine::{Reading, plan};
pub use describe::{Described, describe, sample};
pub use files::{NULL_WORDS, SourceFile, list_files};
pub use hooks::run_hook;
use input::{Connection, Opened, Request, Statement};
pub use postgres::tables_read;

use crate::error::Result;
use crate::interval::Interval;
use crate::transform::{Cell, Pinner};

/// Which rows to read.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Chunks(&'a [Interval]),
    All,
    /// Those whose `changed_at` is no earlier than this.
    Since(i64),
    /// At least those that have one of these values in this column.
    Keys {
        column: usize,
        values: &'a [Cell<'static>],
    },
    /// All the rows of these files.
    Files(&'a [SourceFile]),
}

impl Scope<'_> {
    /// The time that `{{start}}` and `{{end}}` stand for, unless it is one chunk's.
    fn span(self) -> Interval {
        let chunks = if let Self::Chunks(chunks) = self { chunks } else { &[] };
        Interval::span(chunks.iter().copied()).map_or(Interval::ALL, |span| span.within(Interval::ALL))
    }
}

/// What a database's snapshot is known to hold.
#[derive(Clone)]
pub struct Settled {
    /// Every change stamped before this time is in it, but for those of the unseen transactions.
    pub until: i64,
    /// The ids of the open transactions whose start this user may not see.
    pub unseen: Vec<String>,
}

/// Rows in the schema's columns, followed by `source.op` if the job has one.
pub struct Batch<'a> {
    pub frame: DataFrame,
    /// The file that they came from, and a number that orders this batch within it.
    pub file: Option<(&'a str, u64)>,
}

impl Batch<'_> {
    fn take(pinner: &mut Pinner) -> Result<Self> {
        Ok(Self { frame: pinner.take_frame()?, file: None })
    }
}

/// Takes the batches of one reader.
pub type Sink<'a> = &'a mut dyn FnMut(Batch) -> Result<()>;

/// Is called on each reader's thread, with a function that gives that reader's batches to a sink.
pub type Consume<'a> = &'a (dyn Fn(&mut dyn FnMut(Sink) -> Result<()>) -> Result<()> + Sync);

/// Where a column is among a source's: under exactly its name, or else under those that are alike.
fn positions_named(name: &str, names: &[&str], is_alike: impl Fn(&str) -> bool) -> Vec<usize> {
    let exact: Vec<usize> = names.iter().positions(|own| *own == name).collect();
    if exact.is_empty() { names.iter().positions(|own| is_alike(own)).collect() } else { exact }
}
