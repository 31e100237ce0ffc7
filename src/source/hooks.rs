//! A source's own statements, which are the only ones that may write.

use std::sync::{Arc, OnceLock};

use super::sql::Template;
use super::{mysql, postgres, sqlite};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Database, Source};
use crate::schema::Schema;

/// Those of one read. The connection that runs `before` does the reading, and runs `after` when it is dropped.
#[derive(Clone)]
pub struct Hooks {
    before: Vec<String>,
    after: Vec<String>,
    span: Interval,
    after_failed: Arc<OnceLock<Error>>,
}

impl Hooks {
    pub fn new(source: &Source, span: Interval) -> Self {
        let hooks = source.sql().map(|sql| sql.hooks.clone()).unwrap_or_default();
        Self { before: hooks.before, after: hooks.after, span, after_failed: Arc::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.before.is_empty() && self.after.is_empty()
    }

    /// Whether the query may need something that only one connection can see.
    pub fn prepares(&self) -> bool {
        !self.before.is_empty()
    }

    pub fn run_before(&self, literal: impl Fn(i64) -> String, execute: impl FnMut(&str) -> Result<()>) -> Result<()> {
        run("before", &self.before, self.span, literal, execute)
    }

    pub fn run_after(&self, literal: impl Fn(i64) -> String, execute: impl FnMut(&str) -> Result<()>) {
        run("after", &self.after, self.span, literal, execute)
            .unwrap_or_else(|error| drop(self.after_failed.set(error)));
    }

    pub fn failure(&self) -> Option<Error> {
        self.after_failed.get().cloned()
    }
}

fn run(
    name: &str,
    statements: &[String],
    span: Interval,
    literal: impl Fn(i64) -> String,
    mut execute: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    let ran = statements.iter().try_for_each(|sql| execute(&Template::new(sql).render(span, &literal)));
    ran.map_err(|error| error.context(format!("the `{name}` hook")))
}

/// Runs a hook on a connection of its own. It blocks.
pub fn run_hook(name: &str, statements: &[String], database: &Database, schema: &Schema, span: Interval) -> Result<()> {
    let span = span.within(Interval::ALL);
    match database {
        _ if statements.is_empty() => Ok(()),
        Database::Postgres(database) => {
            let session = postgres::Session::connect(database, schema.zone)?;
            run(name, statements, span, postgres::literal, |sql| session.execute(sql))
        }
        Database::MySql(database) => {
            let mut session = mysql::Session::connect(database)?;
            run(name, statements, span, mysql::literal, |sql| session.execute(sql))
        }
        Database::Sqlite(path) => {
            let database = sqlite::Sqlite::open(path, schema, true)?;
            run(name, statements, span, |time| sqlite::literal(time, schema), |sql| database.execute(sql))
        }
    }
}
