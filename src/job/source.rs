//! The `[source]` table of a job.

use std::time::Duration;

use encoding_rs::Encoding;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::columns::{Columns, Options};
use super::config::Config;
use super::toml_file::{self, Keyword, OneOrMore, TextOr, TomlFile};
use super::{Database, Location, Mode};
use crate::error::Result;
use crate::schema::Schema;

#[derive(Clone)]
pub struct Source {
    /// What a transform calls it.
    pub name: String,
    /// The columns to read.
    pub schema: Schema,
    pub origin: Origin,
    /// The column of I, U and D.
    pub op: Option<String>,
}

#[derive(Clone)]
pub enum Origin {
    Sql(Sql),
    Files(Files),
}

#[derive(Clone)]
pub struct Sql {
    pub database: Database,
    pub relation: Relation,
    pub split_by: Option<String>,
    pub changed_at: Option<String>,
    /// How far the watermark stays behind, for commits that come late.
    pub overlap: Option<Duration>,
    pub hooks: Hooks,
}

/// Statements that may write.
#[derive(Clone, Default)]
pub struct Hooks {
    pub before: Vec<String>,
    pub after: Vec<String>,
    pub on_change: Vec<String>,
}

#[derive(Clone)]
pub enum Relation {
    /// A table or a view.
    Table(String),
    Query(String),
}

#[derive(Clone)]
pub struct Files {
    /// As the job has it, for messages.
    pub written: String,
    /// The deepest folder that has no wildcard. Files are named relative to it.
    pub base: Location,
    pub pattern: glob::Pattern,
    pub layout: Layout,
    /// Whether the job names its op column, so that a change file without it is wrong rather than all inserts.
    pub needs_op: bool,
    /// In CSV, the unquoted text that stands for null.
    pub null: String,
    pub delimiter: Option<u8>,
    pub decimal: Option<u8>,
    pub encoding: Option<&'static Encoding>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    Plain,
    Dms,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SourceTable {
    #[schemars(with = "Option<String>")]
    database: Option<Spanned<String>>,
    table: Option<String>,
    query: Option<String>,
    #[schemars(with = "Option<String>")]
    query_file: Option<Spanned<String>>,
    split_by: Option<String>,
    #[schemars(with = "Option<String>")]
    changed_at: Option<Spanned<String>>,
    #[schemars(with = "Option<String>")]
    overlap: Option<Spanned<String>>,
    #[schemars(with = "Option<String>")]
    op: Option<Spanned<String>>,
    #[schemars(with = "Option<String>")]
    files: Option<Spanned<String>>,
    layout: Option<Keyword<Layout>>,
    null: Option<String>,
    #[schemars(with = "Option<String>")]
    delimiter: Option<Spanned<String>>,
    #[schemars(with = "Option<String>")]
    decimal: Option<Spanned<String>>,
    #[schemars(with = "Option<String>")]
    encoding: Option<Spanned<String>>,
    before: Option<OneOrMore>,
    after: Option<OneOrMore>,
    on_change: Option<OneOrMore>,
    #[schemars(with = "Option<IndexMap<String, TextOr<Options>>>")]
    pub(super) columns: Option<Columns>,
    #[schemars(with = "Option<String>")]
    pub(super) time: Option<Spanned<String>>,
    pub(super) whole: Option<bool>,
}

impl Source {
    pub fn layout(&self) -> Layout {
        if let Origin::Files(files) = &self.origin { files.layout } else { Layout::Plain }
    }

    pub fn sql(&self) -> Option<&Sql> {
        if let Origin::Sql(sql) = &self.origin { Some(sql) } else { None }
    }

    pub(super) fn new(
        file: &TomlFile,
        config: &Config,
        name: String,
        written: Spanned<SourceTable>,
        mode: Mode,
        schema: Schema,
    ) -> Result<Self> {
        let (span, written) = (written.span(), written.into_inner());
        let refuse = |why: &str| Err(file.error(span.clone(), why));
        let SourceTable { table, query, query_file, files, changed_at, overlap, layout, .. } = &written;
        if [table.is_some(), query.is_some(), query_file.is_some(), files.is_some()]
            .into_iter()
            .filter(|&given| given)
            .count()
            != 1
        {
            return refuse("[source] needs exactly one of `table`, `query`, `query_file` and `files`");
        }
        let is_dms = matches!(layout, Some(Keyword(Layout::Dms)));
        if mode != Mode::Upsert && (written.op.is_some() || changed_at.is_some() || is_dms) {
            return refuse("`op`, `changed_at` and `layout = \"dms\"` describe changes, and need `mode = \"upsert\"`");
        }
        let for_sql = written.database.is_some()
            || written.split_by.is_some()
            || changed_at.is_some()
            || [&written.before, &written.after, &written.on_change].iter().any(|hook| hook.is_some());
        let for_files = layout.is_some()
            || written.null.is_some()
            || [&written.delimiter, &written.decimal, &written.encoding].iter().any(|key| key.is_some());
        let op = written.op.as_ref().map(|op| op.get_ref().clone()).or_else(|| is_dms.then(|| "Op".to_owned()));
        if schema.columns.iter().any(|column| Some(&column.name) == op.as_ref()) {
            return refuse("the `op` column is not one of the row's: take it out of [columns]");
        }
        let origin = match (files, &written.database) {
            (Some(_), _) if for_sql => {
                return refuse("`database`, `split_by`, `changed_at` and hooks do not go with `files`");
            }
            (None, _) if for_files => {
                return refuse("`layout`, `null`, `delimiter`, `decimal` and `encoding` are only for `files`");
            }
            _ if overlap.is_some() && changed_at.is_none() => return refuse("`overlap` needs `changed_at`"),
            (None, None) => return refuse("[source] needs a `database`"),
            (Some(files), _) => Origin::Files(written.files(file, config, files)?),
            (None, Some(database)) => Origin::Sql(written.sql(file, config, database)?),
        };
        Ok(Self { name, schema, origin, op })
    }
}

impl SourceTable {
    fn sql(&self, file: &TomlFile, config: &Config, name: &Spanned<String>) -> Result<Sql> {
        let relation = match (&self.table, &self.query_file) {
            (Some(table), _) => Relation::Table(table.clone()),
            (_, Some(path)) => Relation::Query(
                toml_file::read_text(&file.resolve(path.get_ref())?).map_err(|error| file.error(path.span(), error))?,
            ),
            _ => Relation::Query(self.query.clone().unwrap_or_default()),
        };
        let overlap = self.overlap.as_ref().map(|text| file.duration(text.get_ref(), text.span())).transpose()?;
        Ok(Sql {
            database: config
                .database(name.get_ref())?
                .ok_or_else(|| file.error(name.span(), config.lacks(name.get_ref())))?,
            relation,
            split_by: self.split_by.clone(),
            changed_at: self.changed_at.clone().map(Spanned::into_inner),
            overlap,
            hooks: Hooks {
                before: OneOrMore::list(&self.before),
                after: OneOrMore::list(&self.after),
                on_change: OneOrMore::list(&self.on_change),
            },
        })
    }

    fn files(&self, file: &TomlFile, config: &Config, written: &Spanned<String>) -> Result<Files> {
        let layout = self.layout.as_ref().map_or(Layout::Plain, |layout| layout.0);
        let mut glob = written.get_ref().clone();
        let is_wild = |text: &str| text.find(['*', '?', '[']);
        if is_wild(&glob).is_none() && (layout == Layout::Dms || glob.ends_with('/') || file.resolve(&glob)?.is_dir()) {
            glob = format!("{}/**/*", glob.trim_end_matches('/'));
        }
        let (base, pattern) =
            glob.split_at(glob[..is_wild(&glob).unwrap_or(glob.len())].rfind('/').map_or(0, |slash| slash + 1));
        let character = |text: &Option<Spanned<String>>, allowed: &dyn Fn(u8) -> bool, what: &str| match text {
            None => Ok(None),
            Some(text) => match text.get_ref().as_bytes() {
                &[byte] if allowed(byte) => Ok(Some(byte)),
                _ => Err(file.error(text.span(), format!("this must be {what}"))),
            },
        };
        let encoding = |label: &Spanned<String>| {
            Encoding::for_label(label.get_ref().as_bytes())
                .ok_or_else(|| file.error(label.span(), "give an encoding such as \"windows-1252\""))
        };
        Ok(Files {
            written: written.get_ref().clone(),
            base: if base.contains("://") {
                config.bucket(base)?
            } else {
                Location::Folder(file.resolve(&format!("{base}."))?)
            },
            pattern: glob::Pattern::new(pattern).map_err(|error| file.error(written.span(), error.msg))?,
            null: self.null.clone().unwrap_or_else(|| if layout == Layout::Dms { "NULL" } else { "" }.to_owned()),
            layout,
            needs_op: self.op.is_some(),
            delimiter: character(
                &self.delimiter,
                &|byte| !b"\"\r\n".contains(&byte),
                "one character, such as \";\" or \"\\t\"",
            )?,
            decimal: character(&self.decimal, &|byte| b".,".contains(&byte), "\".\" or \",\"")?,
            encoding: self.encoding.as_ref().map(encoding).transpose()?,
        })
    }
}

impl Layout {
    /// Whether a file holds the rows from which a change feed starts.
    pub fn is_full_load(self, file: &str) -> bool {
        let name = file.rsplit('/').next().unwrap_or(file);
        self == Self::Dms && (name.starts_with("LOAD") || name.contains("_LOAD"))
    }
}
