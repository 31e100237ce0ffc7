//! Reads rows of a job's source as pinned frames.

mod files;
mod postgres;
mod sql;
mod sqlite;

use std::sync::{Mutex, OnceLock};
use std::thread;

use polars_core::frame::DataFrame;

pub use files::{SourceFile, list_files};

use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Database, Job, Origin};
use crate::schema::{Column, OnInvalid, Schema, Type};
use crate::threads;
use crate::transform::{Cell, Pinner, Tally, Window};

/// Which rows to read.
pub enum Scope<'a> {
    Chunks(&'a [Interval]),
    All,
    /// Those whose `changed_at` is no earlier than this.
    Since(i64),
    /// At least those that have one of these values in this column.
    Keys {
        column: usize,
        values: Vec<Cell<'static>>,
    },
    /// All the rows of these files.
    Files(&'a [SourceFile]),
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

pub struct Statement {
    pub sql: String,
    window: Window,
}

/// An open snapshot of a database.
trait Connection: Send {
    /// Runs a statement whose columns are the pinner's, in order.
    fn read(&mut self, sql: &str, pinner: &mut Pinner, sink: Sink) -> Result<()>;
}

struct Request<'a> {
    /// The columns to read: the job's, after `changed_at` if that is the filter, and before `op`.
    schema: Schema,
    pinned: &'a Schema,
    changed_at: Option<&'a str>,
    scope: Scope<'a>,
}

/// Statements that together give every row once, and connections that all see the same data.
struct Opened {
    statements: Vec<Statement>,
    connections: Vec<Box<dyn Connection>>,
    settled_until: Option<i64>,
}

enum Work {
    Sql(Opened),
    Files(Box<files::Queue>),
}

/// A read that is ready to start. Its calls block.
pub struct Reading {
    schema: Schema,
    work: Work,
}

impl Reading {
    /// Reads no rows yet. For a database, it takes the snapshot and checks the columns.
    pub fn open(job: &Job, scope: Scope) -> Result<Self> {
        let request = Request::new(job, scope);
        let work = match &job.source.origin {
            Origin::Files(files) => Work::Files(Box::new(files::Queue::open(files, job, &request)?)),
            Origin::Sql(sql) => Work::Sql(match &sql.database {
                Database::Postgres(database) => postgres::open(database, sql, &request)?,
                Database::Sqlite(path) => sqlite::open(path, sql, &request)?,
            }),
        };
        Ok(Self { schema: request.schema, work })
    }

    pub fn readers(&self) -> usize {
        match &self.work {
            Work::Sql(opened) => opened.connections.len(),
            Work::Files(_) => threads::count(),
        }
    }

    /// The SQL that will run, or the files that will be read.
    pub fn plan(&self) -> Vec<String> {
        match &self.work {
            Work::Sql(opened) => opened.statements.iter().map(|statement| statement.sql.clone()).collect(),
            Work::Files(queue) => queue.addresses(),
        }
    }

    /// By the database's clock, every change stamped before this time is in the snapshot, as far as can be seen.
    pub fn settled_until(&self) -> Option<i64> {
        if let Work::Sql(opened) = &self.work { opened.settled_until } else { None }
    }

    /// Calls `consume` on a thread for each reader, with a function that feeds that reader's batches to a sink.
    pub fn read(self, consume: impl Fn(&mut dyn FnMut(Sink) -> Result<()>) -> Result<()> + Sync) -> Result<Tally> {
        let (readers, schema) = (self.readers(), &self.schema);
        let (total, failure) = (Mutex::new(Tally::default()), OnceLock::<Error>::new());
        let run = |read: &mut dyn FnMut(Sink) -> Result<Tally>| {
            let consumed = consume(&mut |sink| {
                let tally = read(&mut |batch| failure.get().cloned().map_or_else(|| sink(batch), Err))?;
                total.lock().expect("no holder panics").add(tally);
                Ok(())
            });
            consumed.unwrap_or_else(|error| drop(failure.set(error)));
        };
        match self.work {
            Work::Files(queue) => thread::scope(|scope| {
                (0..readers).for_each(|_| drop(scope.spawn(|| run(&mut |sink| queue.read(schema, sink)))));
            }),
            Work::Sql(Opened { statements, connections, .. }) => {
                let statements = threads::Queue::new(statements);
                let read = |connection: &mut dyn Connection, sink: Sink| {
                    let mut tally = Tally::default();
                    while let Some(statement) = statements.next() {
                        let mut pinner = Pinner::new(schema, statement.window);
                        connection.read(&statement.sql, &mut pinner, sink)?;
                        tally.add(pinner.into_tally());
                    }
                    Ok(tally)
                };
                thread::scope(|scope| {
                    for mut connection in connections {
                        let (run, read) = (&run, &read);
                        scope.spawn(move || run(&mut |sink| read(&mut *connection, sink)));
                    }
                });
            }
        }
        failure.into_inner().map_or_else(|| Ok(total.into_inner().expect("no holder panics")), Err)
    }
}

impl<'a> Request<'a> {
    fn new(job: &'a Job, scope: Scope<'a>) -> Self {
        let changed_at = if let Origin::Sql(sql) = &job.source.origin { sql.changed_at.as_deref() } else { None };
        let filter = changed_at.filter(|_| matches!(scope, Scope::Since(_))).map(|name| {
            let pinned = job.schema.columns.iter().find(|column| column.name == name);
            let format = pinned.and_then(|column| column.format.clone());
            Column { format, on_invalid: OnInvalid::Fail, ..Column::new(name, Type::Timestamp) }
        });
        let op = job.source.op.as_ref().map(|name| Column::new(name, Type::Op));
        let columns = filter.into_iter().chain(job.schema.columns.iter().cloned()).chain(op).collect();
        Self { schema: Schema::new(columns, job.schema.zone), pinned: &job.schema, changed_at, scope }
    }

    fn window(&self) -> Window {
        match self.scope {
            Scope::Chunks(chunks) => Window::Filter(Interval::span(chunks.iter().copied()).expect("a read has chunks")),
            Scope::Since(since) => Window::Since(since),
            Scope::All | Scope::Keys { .. } | Scope::Files(_) => Window::All,
        }
    }
}
