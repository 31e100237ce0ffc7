//! Reads an interval of a job's source as pinned frames.

mod postgres;
mod sql;
mod sqlite;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use polars_core::frame::DataFrame;

use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Database, Job};
use crate::schema::Schema;
use crate::transform::{Pinner, Tally, Window};

/// Takes the frames of one reader, in the order read.
pub type Sink<'a> = &'a mut dyn FnMut(DataFrame) -> Result<()>;

pub struct Statement {
    pub sql: String,
    window: Window,
}

/// An open snapshot of a database.
trait Connection: Send {
    /// Runs a statement whose columns are the schema's, in order.
    fn read(&mut self, sql: &str, pinner: &mut Pinner, sink: Sink) -> Result<()>;
}

/// Statements that together give every row once, and connections that all see the same data. Its calls block.
pub struct Reading {
    pub statements: Vec<Statement>,
    connections: Vec<Box<dyn Connection>>,
}

impl Reading {
    /// Checks the source's columns against the job's, and reads no rows.
    pub fn open(job: &Job, chunks: &[Interval]) -> Result<Self> {
        match &job.source.database {
            Database::Postgres(database) => postgres::open(database, job, chunks),
            Database::Sqlite(path) => sqlite::open(path, job, chunks),
        }
    }

    pub fn readers(&self) -> usize {
        self.connections.len()
    }

    /// Calls `consume` on a thread for each reader, with a function that feeds that reader's frames to a sink.
    pub fn read(
        self,
        schema: &Schema,
        consume: impl Fn(&mut dyn FnMut(Sink) -> Result<()>) -> Result<()> + Sync,
    ) -> Result<Tally> {
        let (next, failure) = (AtomicUsize::new(0), OnceLock::<Error>::new());
        let reader = |mut connection: Box<dyn Connection>| {
            let mut tally = Tally::default();
            let consumed = consume(&mut |sink| {
                let mut sink = |frame| failure.get().cloned().map_or_else(|| sink(frame), Err);
                while let Some(statement) = self.statements.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let mut pinner = Pinner::new(schema, statement.window);
                    connection.read(&statement.sql, &mut pinner, &mut sink)?;
                    tally.add(pinner.into_tally());
                }
                Ok(())
            });
            consumed.unwrap_or_else(|error| drop(failure.set(error)));
            tally
        };
        let mut total = Tally::default();
        thread::scope(|scope| {
            let readers: Vec<_> =
                self.connections.into_iter().map(|connection| scope.spawn(|| reader(connection))).collect();
            readers.into_iter().for_each(|reader| total.add(reader.join().expect("a reader panicked")));
        });
        failure.into_inner().map_or(Ok(total), Err)
    }
}

fn span(chunks: &[Interval]) -> Interval {
    Interval::span(chunks.iter().copied()).expect("a run has chunks")
}
