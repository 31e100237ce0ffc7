//! The `[target]` table of a job, which sends its rows to PostgreSQL.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::columns::{Columns, Options};
use super::config::Config;
use super::toml_file::{Keyword, OneOrMore, TextOr, TomlFile};
use super::{Database, Destination, Hooks, Job, Mode, Origin, Relation, Server, Source, Sql};
use crate::error::Result;
use crate::schema::{Column, DecimalForm, Schema, Type, quote};

/// PostgreSQL cuts a longer name short without an error.
const NAME_BYTES: usize = 63;
/// This leaves room for what the names of partitions add.
const TABLE_NAME_BYTES: usize = 40;
/// A long holds every decimal of so many digits.
const LONG_DIGITS: u32 = 18;

#[derive(Clone)]
pub struct TableConfig {
    pub server: Server,
    /// Without one, the search path decides.
    pub schema: Option<String>,
    pub name: String,
    /// The columns of each.
    pub indexes: Vec<Vec<String>>,
    /// How long to try for a lock that a query holds.
    pub lock_timeout: Duration,
    pub hooks: Hooks,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TargetTable {
    database: String,
    #[serde(default)]
    #[schemars(with = "Vec<OneOrMore>")]
    indexes: Vec<Spanned<OneOrMore>>,
    #[schemars(with = "Option<String>")]
    lock_timeout: Option<Spanned<String>>,
    after: Option<OneOrMore>,
    on_change: Option<OneOrMore>,
}

impl TableConfig {
    pub(super) fn new(
        file: &TomlFile,
        config: &Config,
        written: Spanned<TargetTable>,
        datasource: &str,
        columns: &Schema,
    ) -> Result<Self> {
        let (span, written) = (written.span(), written.into_inner());
        let refuse = |why: String| Err(file.error(span.clone(), why));
        let server = match config.database(&written.database)? {
            Some(Database::Postgres(server)) => server,
            Some(_) => return refuse(format!("a target must be PostgreSQL, and `{}` is not", written.database)),
            None => return refuse(config.lacks(&written.database)),
        };
        if !server.name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)) {
            return refuse("a target's name goes into the store's keys: use letters, digits, `_`, `-` and `.`".into());
        }
        let (schema, name) = datasource.split_once('.').map_or((None, datasource), |(own, name)| (Some(own), name));
        if !(1..=TABLE_NAME_BYTES).contains(&name.len()) || name.contains('.') {
            return refuse(format!(
                "`datasource` must be TABLE or SCHEMA.TABLE, with at most {TABLE_NAME_BYTES} characters in TABLE"
            ));
        }
        if let Some(long) = columns.columns.iter().find(|column| column.load && column.name.len() > NAME_BYTES) {
            return refuse(format!(
                "`{}` is longer than PostgreSQL's {NAME_BYTES} bytes: rename it in a query",
                long.name
            ));
        }
        let indexed = |name: &str| match columns.position(name)? {
            position if columns.columns[position].load => Ok(position),
            _ => Err(format!("`{name}` has `load = false`, so it cannot be indexed")),
        };
        let index = |names: Spanned<OneOrMore>| {
            let positions = file.positions(Some(names), indexed)?;
            Ok(Vec::from_iter(positions.into_iter().map(|position| columns.columns[position].name.clone())))
        };
        let lock_timeout = written.lock_timeout.map(|text| file.duration(text.get_ref(), text.span())).transpose()?;
        Ok(Self {
            server,
            schema: schema.map(str::to_owned),
            name: name.to_owned(),
            indexes: written.indexes.into_iter().map(index).collect::<Result<_>>()?,
            lock_timeout: lock_timeout.unwrap_or(Duration::from_mins(5)),
            hooks: Hooks {
                before: Vec::new(),
                after: OneOrMore::list(&written.after),
                on_change: OneOrMore::list(&written.on_change),
            },
        })
    }

    /// As SQL has it.
    pub fn quoted(&self) -> String {
        self.schema.iter().chain([&self.name]).map(|step| quote(step)).collect::<Vec<_>>().join(".")
    }
}

/// PostgreSQL's decimals have no 64-bit limit, so those that could pass it are staged as text. Clustering needs numbers.
pub(super) fn widen_decimals(columns: &mut Columns, is_clustered: bool) {
    for column in columns.values_mut().map(Spanned::get_mut).filter(|_| !is_clustered) {
        let mut options = match std::mem::replace(column, TextOr::Text(String::new())) {
            TextOr::Text(r#type) => Options { r#type, ..Options::default() },
            TextOr::Table(options) => options,
        };
        if matches!(options.r#type.parse(), Ok(Type::Decimal { precision, .. }) if precision > LONG_DIGITS) {
            options.r#as.get_or_insert(Keyword(DecimalForm::String));
        }
        *column = TextOr::Table(options);
    }
}

impl Job {
    pub fn table(&self) -> Option<&TableConfig> {
        if let Destination::Table(table) = &self.destination { Some(table) } else { None }
    }

    /// A job whose source is this one's table, and whose rows are in the form that this one stages.
    pub fn reading_own_table(&self) -> Option<Self> {
        let (table, mut schema) = (self.table()?, self.schema.clone());
        schema.columns.iter_mut().for_each(|column| *column = column.plain());
        let selected =
            |Column { name, load, .. }: &Column| format!("{}{}", if *load { "" } else { "NULL AS " }, quote(name));
        let columns: Vec<String> = schema.columns.iter().map(selected).collect();
        let sql = Sql {
            database: Database::Postgres(table.server.clone()),
            relation: Relation::Query(format!("SELECT {} FROM {}", columns.join(", "), table.quoted())),
            split_by: None,
            changed_at: None,
            overlap: None,
            hooks: Hooks::default(),
        };
        let source = Source { name: table.name.clone(), schema: schema.clone(), origin: Origin::Sql(sql), op: None };
        Some(Self { mode: Mode::Replace, sources: vec![source], transform: None, pinned: schema, ..self.clone() })
    }
}
