//! A first look at a source: its columns, and a few of its rows. No hook is run. Its calls block.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use polars_core::frame::DataFrame;

use super::{Reading, Scope, files, mysql, postgres, sqlite};
use crate::error::{Error, Result};
use crate::job::{Database, Hooks, Job, Origin, Source, Sql};
use crate::schema::Type;

pub struct Described {
    pub name: String,
    /// None where only the values can tell.
    pub declared: Option<Type>,
    pub is_key: bool,
}

/// In a CSV file, the header is the line that names the source's columns.
pub fn describe(source: &Source) -> Result<Vec<Described>> {
    match &source.origin {
        Origin::Files(options) => files::describe(options, &source.schema.columns),
        Origin::Sql(Sql { database, relation, .. }) => match database {
            Database::Postgres(server) => postgres::describe(server, relation),
            Database::MySql(server) => mysql::describe(server, relation),
            Database::Sqlite(path) => sqlite::describe(path, relation, &source.schema),
        },
    }
}

/// At least so many of the first rows of one source, pinned, unless it has fewer.
pub fn sample(job: &Job, source: &Source, rows: usize) -> Result<Vec<DataFrame>> {
    let mut source = source.clone();
    if let Origin::Sql(sql) = &mut source.origin {
        sql.hooks = Hooks::default();
    }
    let job = Job { sources: vec![source], transform: None, ..job.clone() };
    let (frames, enough) = (Mutex::new(Vec::<DataFrame>::new()), Error::bug("that is enough"));
    let has_reader = AtomicBool::new(false);
    let read = Reading::open(&job, Scope::All, usize::MAX)?.read(&|pour| {
        // With one reader, the rows are the same each time.
        if has_reader.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        pour(&mut |batch| {
            let mut frames = frames.lock().expect("no holder panics");
            frames.push(batch.frame);
            if frames.iter().map(DataFrame::height).sum::<usize>() < rows { Ok(()) } else { Err(enough.clone()) }
        })
    });
    match read {
        Err(error) if error != enough => Err(error),
        _ => Ok(frames.into_inner().expect("no holder panics")),
    }
}
