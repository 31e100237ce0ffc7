//! Reads one source, on as many threads as it allows.

use std::sync::{Mutex, OnceLock};
use std::thread;

use polars_core::prelude::{BooleanChunked, DataType};
use xxhash_rust::xxh3::xxh3_64;

use super::hooks::Hooks;
use super::{Batch, Consume, Scope, Settled, Sink, files, mysql, postgres, sqlite};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Database, Job, Origin, Share, Source};
use crate::schema::{Column, OnInvalid, Schema, Type};
use crate::threads;
use crate::transform::{Pinner, Tally, Window};

pub struct Statement {
    pub sql: String,
    pub window: Window,
}

/// An open snapshot of a database.
pub trait Connection: Send {
    /// Runs a statement whose columns are the pinner's, in order.
    fn read(&mut self, sql: &str, pinner: &mut Pinner, sink: Sink) -> Result<()>;
}

pub struct Request<'a> {
    /// The columns to read: the job's, after `changed_at` if that is the filter, and before `op`.
    pub schema: Schema,
    pub pinned: &'a Schema,
    pub changed_at: Option<&'a str>,
    pub scope: Scope<'a>,
    pub hooks: Hooks,
    /// The share to read, if the database may pick it out. Each has a hash of its own, so only a sole source may.
    pub share: Option<Share>,
    /// A time that may stand for every row's, which a database then need not send.
    pub any_time: Option<i64>,
}

/// Statements that together give every row once, and connections that all see the same data.
pub struct Opened {
    pub statements: Vec<Statement>,
    pub connections: Vec<Box<dyn Connection>>,
    pub settled: Settled,
    /// Those of PostgreSQL that a read with a `before` hook uses.
    pub tables: Vec<String>,
    /// Whether the statements give only the request's share.
    pub is_shared_out: bool,
}

enum Work {
    Sql(Opened),
    Files(Box<files::Queue>),
}

/// A read that is ready to start. Its calls block.
pub struct Input {
    schema: Schema,
    /// The share that is still to be picked out of the rows.
    share: Option<Share>,
    work: Work,
    hooks: Hooks,
}

impl Input {
    /// Reads no rows yet. For a database, it takes the snapshot and checks the columns.
    pub fn open(job: &Job, source: &Source, scope: Scope) -> Result<Self> {
        let share = job.share.filter(|share| share.count > 1);
        let any_time = match scope {
            Scope::Chunks([chunk]) if job.needs_only_chunks() && share.is_none() && Interval::ALL.covers(*chunk) => {
                Some(chunk.start)
            }
            _ => None,
        };
        let request =
            Request { share: share.filter(|_| job.sources.len() == 1), any_time, ..Request::new(source, scope) };
        let work = match &source.origin {
            Origin::Files(files) => Work::Files(Box::new(files::Queue::open(files, job, &request)?)),
            Origin::Sql(sql) => Work::Sql(match &sql.database {
                Database::Postgres(database) => postgres::open(database, sql, &request)?,
                Database::MySql(database) => mysql::open(database, sql, &request)?,
                Database::Sqlite(path) => sqlite::open(path, sql, &request)?,
            }),
        };
        let share = share.filter(|_| !matches!(work, Work::Sql(Opened { is_shared_out: true, .. })));
        Ok(Self { schema: request.schema, share, work, hooks: request.hooks })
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

    pub fn settled(&self) -> Option<&Settled> {
        if let Work::Sql(opened) = &self.work { Some(&opened.settled) } else { None }
    }

    pub fn tables(&self) -> &[String] {
        if let Work::Sql(opened) = &self.work { &opened.tables } else { &[] }
    }

    pub fn read(self, consume: Consume) -> Result<Tally> {
        let (readers, schema, share) = (self.readers(), &self.schema, self.share);
        let (total, failure) = (Mutex::new(Tally::default()), OnceLock::<Error>::new());
        let run = |read: &mut dyn FnMut(Sink) -> Result<Tally>| {
            let consumed = consume(&mut |sink| {
                let tally = read(&mut |batch| failure.get().cloned().map_or_else(|| sink(picked(batch, share)?), Err))?;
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
        failure
            .into_inner()
            .or_else(|| self.hooks.failure())
            .map_or_else(|| Ok(total.into_inner().expect("no holder panics")), Err)
    }
}

fn picked(batch: Batch, share: Option<Share>) -> Result<Batch> {
    let Some(Share { number, count, column }) = share else { return Ok(batch) };
    let values = batch.frame.columns()[column].to_physical_repr().cast(&DataType::String)?;
    // Zero and minus zero are one key.
    let hash = |value: Option<&str>| xxh3_64(value.unwrap_or_default().trim_start_matches('-').as_bytes());
    let wanted: BooleanChunked =
        values.str()?.iter().map(|value| hash(value) % u64::from(count) == u64::from(number)).collect();
    Ok(Batch { frame: batch.frame.filter(&wanted)?, ..batch })
}

impl<'a> Request<'a> {
    fn new(source: &'a Source, scope: Scope<'a>) -> Self {
        let pinned = &source.schema;
        let scope = match scope {
            Scope::Chunks([Interval::ETERNITY]) => Scope::All,
            scope => scope,
        };
        let changed_at = source.sql().and_then(|sql| sql.changed_at.as_deref());
        let filter = changed_at.filter(|_| matches!(scope, Scope::Since(_))).map(|name| {
            let format =
                pinned.columns.iter().find(|column| column.name == name).and_then(|column| column.format.clone());
            Column { format, on_invalid: OnInvalid::Fail, ..Column::new(name, Type::Timestamp) }
        });
        let op = source.op.as_ref().map(|name| Column::new(name, Type::Op));
        let columns = filter.into_iter().chain(pinned.columns.iter().cloned()).chain(op).collect();
        let schema = Schema::new(columns, pinned.zone, pinned.has_time);
        Self { schema, pinned, changed_at, scope, hooks: Hooks::new(source, scope.span()), share: None, any_time: None }
    }

    pub fn window(&self) -> Window {
        match self.scope {
            Scope::Chunks(_) if self.schema.has_time => Window::Filter(self.scope.span()),
            Scope::Since(since) => Window::Since(since),
            _ => Window::All,
        }
    }
}
