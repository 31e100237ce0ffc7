//! A job file, joined with the connections that it uses.

mod columns;
mod config;
mod toml_file;

use std::path::Path;

use chrono_tz::{TZ_VARIANTS, Tz};
use serde::Deserialize;
use toml::Spanned;

pub use config::{Auth, Bucket, Database, DruidConfig, Location, Postgres};
use toml_file::{Keyword, TomlFile};

use crate::error::{Result, nearest};
use crate::interval::{Calendar, Granularity};
use crate::schema::Schema;
use crate::version::Format;

pub struct Job {
    pub datasource: String,
    pub calendar: Calendar,
    pub engine: Engine,
    pub format: Format,
    /// The largest share of a chunk's rows that a load may remove unasked.
    pub max_shrink: f64,
    pub schema: Schema,
    pub source: Source,
    pub store: Location,
    pub druid: DruidConfig,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    /// Druid's workers build the segments
    Indexer,
    /// segmill builds the segments
    Direct,
}

pub struct Source {
    pub database: Database,
    pub relation: Relation,
    pub split_by: Option<String>,
}

pub enum Relation {
    /// A table or a view.
    Table(String),
    Query(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JobFile {
    datasource: Spanned<String>,
    time: Spanned<String>,
    granularity: Option<Keyword<Granularity>>,
    timezone: Option<Spanned<String>>,
    mode: Option<Keyword<Mode>>,
    engine: Option<Keyword<Engine>>,
    format: Option<Keyword<FileFormat>>,
    compression: Option<Spanned<Keyword<Compression>>>,
    max_shrink: Option<Spanned<f64>>,
    source: Spanned<SourceTable>,
    columns: columns::Columns,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SourceTable {
    database: Spanned<String>,
    table: Option<String>,
    query: Option<String>,
    query_file: Option<Spanned<String>>,
    split_by: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Replace,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum FileFormat {
    Parquet,
    Json,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Compression {
    None,
    Gzip,
}

impl Job {
    /// Reads a job, and the given `segmill.toml` or else the nearest one.
    pub fn load(path: &Path, config: Option<&Path>) -> Result<Self> {
        let file = TomlFile::read(path, false)?;
        let written: JobFile = file.parse()?;
        let (None | Some(Keyword(Mode::Replace))) = written.mode;
        let datasource = datasource(&file, written.datasource)?;
        let zone = written.timezone.map_or(Ok(Tz::UTC), |name| zone(&file, name))?;
        let schema = columns::schema(&file, written.columns, &written.time, zone)?;
        let format = format(&file, written.format, written.compression)?;
        let max_shrink = match written.max_shrink {
            None => 0.5,
            Some(share) if (0.0..=1.0).contains(share.get_ref()) => share.into_inner(),
            Some(share) => return Err(file.error(share.span(), "`max_shrink` is a share of the rows, from 0 to 1")),
        };
        let relation = relation(&file, &written.source)?;

        let config = config::Config::find(path, config)?;
        let SourceTable { database: name, split_by, .. } = written.source.into_inner();
        let database =
            config.database(name.get_ref())?.ok_or_else(|| file.error(name.span(), config.lacks(name.get_ref())))?;
        Ok(Self {
            datasource,
            calendar: Calendar { granularity: written.granularity.map(|keyword| keyword.0).unwrap_or_default(), zone },
            engine: written.engine.map_or(Engine::Indexer, |keyword| keyword.0),
            format,
            max_shrink,
            schema,
            source: Source { database, relation, split_by },
            store: config.store()?,
            druid: config.druid()?,
        })
    }
}

/// The name goes into URLs, object keys and ids that Druid cuts at 255 characters.
fn datasource(file: &TomlFile, name: Spanned<String>) -> Result<String> {
    let text = name.get_ref();
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    if !(1..=100).contains(&text.len()) || !text.chars().all(allowed) || text.starts_with('.') {
        return Err(file.error(name.span(), "a datasource name is 1 to 100 letters, digits, `_`, `-` and inner `.`"));
    }
    Ok(name.into_inner())
}

fn zone(file: &TomlFile, name: Spanned<String>) -> Result<Tz> {
    TZ_VARIANTS.into_iter().find(|zone| zone.name().eq_ignore_ascii_case(name.get_ref())).ok_or_else(|| {
        let meant = nearest(name.get_ref(), TZ_VARIANTS.iter().map(|zone| zone.name())).unwrap_or_default();
        file.error(name.span(), format!("`{name}` is not an IANA time zone; did you mean `{meant}`?"))
    })
}

fn format(
    file: &TomlFile,
    format: Option<Keyword<FileFormat>>,
    compression: Option<Spanned<Keyword<Compression>>>,
) -> Result<Format> {
    match (format.map_or(FileFormat::Parquet, |keyword| keyword.0), compression) {
        (FileFormat::Parquet, None) => Ok(Format::Parquet),
        (FileFormat::Parquet, Some(compression)) => {
            Err(file
                .error(compression.span(), "`compression` is only for `format = \"json\"`; Parquet always uses Snappy"))
        }
        (FileFormat::Json, compression) => match compression.map(|keyword| keyword.into_inner().0) {
            Some(Compression::Gzip) => Ok(Format::JsonGzip),
            Some(Compression::None) | None => Ok(Format::Json),
        },
    }
}

fn relation(file: &TomlFile, source: &Spanned<SourceTable>) -> Result<Relation> {
    let SourceTable { table, query, query_file, .. } = source.get_ref();
    match (table, query, query_file) {
        (Some(table), None, None) => Ok(Relation::Table(table.clone())),
        (None, Some(query), None) => Ok(Relation::Query(query.clone())),
        (None, None, Some(path)) => toml_file::read_text(&file.resolve(path.get_ref())?)
            .map(Relation::Query)
            .map_err(|error| file.error(path.span(), error)),
        _ => Err(file.error(source.span(), "[source] needs exactly one of `table`, `query` and `query_file`")),
    }
}
