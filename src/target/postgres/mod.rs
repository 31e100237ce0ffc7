//! Publishes staged versions to a PostgreSQL table, and proves them before anyone can see them.

mod catalog;
mod columns;
mod copy;
mod figures;
mod leftovers;
mod mapping;
mod publish;
mod shadow;

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use serde_json::{Value, json};
use tokio_postgres::{Client, SimpleQueryMessage};

use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Job, Server, TableConfig};
use crate::postgres::{self, failure, identity, text};
use crate::schema::Relation;
use crate::transform::Stored;
use catalog::{Described, Kind};
use columns::Layout;

/// Before it, `extract` gave a double, which cannot verify microseconds.
const OLDEST_RELEASE: u32 = 14;

pub struct Table<'a> {
    job: &'a Job,
    config: &'a TableConfig,
    run: String,
    /// What a clustered job's mapping must have when its rows are published.
    members: Mutex<Vec<Stored>>,
    has_written: AtomicBool,
    may_have_committed: AtomicBool,
}

/// A connection to the target. Dropping it rolls back what it has not committed.
struct Link {
    client: Client,
    /// For messages.
    name: String,
}

impl Link {
    async fn open(server: &Server) -> Result<Self> {
        let name = format!("database `{}`", server.name);
        Ok(Self { client: postgres::connect(server, 3).await.map_err(|error| error.context(&name))?, name })
    }

    /// Runs statements, and gives their rows as text. A null is empty.
    async fn ask(&self, sql: &str) -> Result<Vec<Vec<String>>> {
        // Compiling a query of many partitions takes longer than running it. A policy must not hide rows unnoticed.
        let sql = format!("SET LOCAL jit = off; SET LOCAL row_security = off; {sql}");
        let row = |message| match message {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|at| row.get(at).unwrap_or_default().to_owned()).collect())
            }
            _ => None,
        };
        Ok(self
            .client
            .simple_query(&sql)
            .await
            .map_err(|error| self.failure(error))?
            .into_iter()
            .filter_map(row)
            .collect())
    }

    async fn value(&self, sql: &str) -> Result<String> {
        Ok(self.ask(sql).await?.into_iter().flatten().next().unwrap_or_default())
    }

    async fn run(&self, sql: &str) -> Result<()> {
        self.client.batch_execute(sql).await.map_err(|error| self.failure(error))
    }

    fn failure(&self, error: tokio_postgres::Error) -> Error {
        failure(error).context(&self.name)
    }
}

impl<'a> Table<'a> {
    pub fn new(job: &'a Job, config: &'a TableConfig, run: &str) -> Self {
        Self {
            job,
            config,
            run: run.to_owned(),
            members: Mutex::default(),
            has_written: false.into(),
            may_have_committed: false.into(),
        }
    }

    /// A run may stage for a long time between two questions, so each has a connection of its own.
    async fn open(&self) -> Result<(Link, Described)> {
        let link = Link::open(&self.config.server).await?;
        let described = Described::read(&link, self.config.schema.as_deref(), &self.config.name).await?;
        Ok((link, described))
    }

    fn layout(&self, table: &Described) -> Result<Layout<'a>> {
        Layout::new(&self.job.schema, table)
    }

    pub async fn check(&self) -> Result<()> {
        let (link, table) = self.open().await?;
        if table.release < OLDEST_RELEASE {
            return Err(Error::usage(format!(
                "a target must be PostgreSQL {OLDEST_RELEASE} or later, and {} is {}",
                link.name, table.release
            )));
        }
        let name = table.quoted();
        let refuse = |why: String, remedy: &str| Err(Error::usage(why).note(remedy));
        if table.is_other_relation {
            return refuse(
                format!("{name} is a view, or something else that is no table"),
                "Give `datasource` another name.",
            );
        }
        if table.hides_rows {
            return refuse(
                format!("row-level security hides rows of {name} from this user"),
                "Load it as a role with BYPASSRLS.",
            );
        }
        if let Some(other) = table.referenced_by.iter().find(|other| other.cascades || table.kind == Kind::Chunked) {
            return refuse(
                format!("replacing rows of {name} would change `{}`, or break its foreign key", other.table),
                "Such a key needs a plain table, and must be ON DELETE NO ACTION DEFERRABLE INITIALLY DEFERRED.",
            );
        }
        self.layout(&table)?;
        self.check_mapping(&link, &table).await
    }

    /// Refuses if the table is among those that the sources read, which are given by their [`identity`].
    pub async fn refuse_among(&self, read: &[String]) -> Result<()> {
        if read.is_empty() {
            return Ok(());
        }
        let (link, table) = self.open().await?;
        let own = link.ask(&format!("SELECT {} FROM ({}) AS relatives", identity("oid"), table.relatives())).await?;
        match own.concat().iter().any(|own| read.contains(own)) {
            true => {
                Err(Error::usage(format!("{} is the job's own source, which a load would overwrite", table.quoted()))
                    .note("Give `datasource` another name."))
            }
            false => Ok(()),
        }
    }

    /// Says what a load would do, if this user may.
    pub async fn rehearse(&self) -> Result<String> {
        self.check().await?;
        let (link, table) = self.open().await?;
        let (schema, name) = (text(&table.schema), text(&table.quoted()));
        let may_create = format!("has_schema_privilege({schema}, 'CREATE')");
        let owns = format!("(SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = {name}::regclass)");
        let (test, needs, does) = match table.kind {
            Kind::Missing => (may_create, "CREATE on the schema", "will be created, with a partition for each chunk"),
            Kind::Chunked => (
                format!("{may_create} AND {owns}"),
                "CREATE on the schema, and to own the table",
                "fits, and its partitions can be swapped",
            ),
            Kind::Plain if !self.alterations(&table, &self.layout(&table)?).is_empty() => (
                format!("{may_create} AND {owns}"),
                "to own the table, to add `indexes`",
                "fits, and will get its indexes",
            ),
            Kind::Plain => (
                ["SELECT", "INSERT", "DELETE"]
                    .map(|right| format!("has_table_privilege({name}, '{right}')"))
                    .join(" AND "),
                "SELECT, INSERT and DELETE on the table",
                "fits, and its rows can be deleted and copied",
            ),
        };
        match link.value(&format!("SELECT {test} AND current_setting('transaction_read_only') = 'off'")).await?.as_str()
        {
            "t" => Ok(format!("{} {does}", table.quoted())),
            _ => Err(Error::usage(format!(
                "this user may not load {}: it needs {needs}, on a server that takes writes",
                table.quoted()
            ))),
        }
    }

    pub async fn check_adoptable(&self) -> Result<()> {
        let (_, table) = self.open().await?;
        let is_pinned = |name: &str| self.job.schema.columns.iter().any(|column| column.load && column.name == name);
        match table.columns.iter().find(|column| !column.is_generated && !is_pinned(&column.name)) {
            Some(column) => {
                Err(Error::usage(format!("{} has the column `{}`, and the job does not", table.quoted(), column.name))
                    .note("Pin every column, or the next load of each chunk would lose it."))
            }
            None => Ok(()),
        }
    }

    /// The table, and a clustered job's view.
    pub async fn relations(&self) -> Result<Vec<Relation>> {
        let (link, table) = self.open().await?;
        let view = if self.job.cluster.is_some() { Some(table.beside(&link, mapping::VIEW).await?) } else { None };
        let catalog = link.value("SELECT current_database()").await?;
        let relation = |Described { schema, name, columns, .. }| Relation {
            catalog: Some(catalog.clone()),
            schema,
            name,
            columns: columns.into_iter().map(|column| (column.name, column.shown.to_uppercase())).collect(),
        };
        Ok([table].into_iter().chain(view).map(relation).collect())
    }

    pub async fn preview(&self, chunk: Interval) -> Result<Value> {
        let (_, table) = self.open().await?;
        let layout = self.layout(&table)?;
        Ok(json!({
            "table": table.quoted(),
            "way": if table.kind == Kind::Plain { "delete and copy" } else { "swap partitions" },
            "rows": layout.within(&[chunk]),
            "changes": self.alterations(&table, &layout),
            "after": self.config.hooks.after,
            "on_change": self.config.hooks.on_change,
        }))
    }
}
