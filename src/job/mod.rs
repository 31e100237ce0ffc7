//! A job file, joined with the connections that it uses.

mod columns;
mod config;
mod source;
mod toml_file;

use std::path::Path;

use chrono_tz::{TZ_VARIANTS, Tz};
use serde::Deserialize;
use toml::Spanned;

pub use config::{Auth, Bucket, Database, DruidConfig, Location, Postgres};
pub use source::{Files, Layout, Origin, Relation, Source, Sql};
use toml_file::{Keyword, OneOrMore, TomlFile};

use crate::error::{Result, nearest};
use crate::interval::{Calendar, Granularity};
use crate::schema::{OnInvalid, Schema};
use crate::version::Format;

pub struct Job {
    pub datasource: String,
    pub calendar: Calendar,
    pub mode: Mode,
    /// Positions in the schema. Empty if rows have no key.
    pub key: Vec<usize>,
    pub latest_by: Vec<usize>,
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Replace,
    Upsert,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JobFile {
    datasource: Spanned<String>,
    time: Spanned<String>,
    granularity: Option<Keyword<Granularity>>,
    timezone: Option<Spanned<String>>,
    mode: Option<Spanned<Keyword<Mode>>>,
    key: Option<Spanned<OneOrMore>>,
    latest_by: Option<Spanned<OneOrMore>>,
    engine: Option<Keyword<Engine>>,
    format: Option<Keyword<FileFormat>>,
    compression: Option<Spanned<Keyword<Compression>>>,
    max_shrink: Option<Spanned<f64>>,
    source: Spanned<source::SourceTable>,
    columns: columns::Columns,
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
    pub const MAX_KEPT_COLUMNS: usize = 32;

    /// Reads a job, and the given `segmill.toml` or else the nearest one.
    pub fn load(path: &Path, config: Option<&Path>) -> Result<Self> {
        let file = TomlFile::read(path, false)?;
        let written: JobFile = file.parse()?;
        let (mode_span, mode) = written.mode.map_or((0..0, Mode::Replace), |mode| (mode.span(), mode.into_inner().0));
        let datasource = datasource(&file, written.datasource)?;
        let zone = written.timezone.map_or(Ok(Tz::UTC), |name| zone(&file, name))?;
        let schema = columns::schema(&file, written.columns, &written.time, zone)?;
        let format = format(&file, written.format, written.compression)?;
        let max_shrink = match written.max_shrink {
            None => 0.5,
            Some(share) if (0.0..=1.0).contains(share.get_ref()) => share.into_inner(),
            Some(share) => return Err(file.error(share.span(), "`max_shrink` is a share of the rows, from 0 to 1")),
        };
        let (key, latest_by) = (positions(&file, &schema, written.key)?, positions(&file, &schema, written.latest_by)?);
        let kept = schema.columns.iter().filter(|column| column.keep).count();
        let refuse = |why: &str| Err(file.error(mode_span.clone(), why));
        if key.is_empty() && (mode == Mode::Upsert || !latest_by.is_empty()) {
            return refuse("an upsert, and `latest_by`, need a `key`, such as key = [\"id\"]");
        }
        if kept > 0 && (mode != Mode::Upsert || kept > Self::MAX_KEPT_COLUMNS) {
            return refuse("`keep` is only for upserts, and for up to 32 columns");
        }

        let config = config::Config::find(path, config)?;
        let source = Source::new(&file, &config, written.source, mode, &schema)?;
        let schema = if mode == Mode::Upsert && matches!(source.origin, Origin::Files(_)) {
            schema.tracking_files()
        } else {
            schema
        };
        Ok(Self {
            datasource,
            calendar: Calendar { granularity: written.granularity.map(|keyword| keyword.0).unwrap_or_default(), zone },
            engine: written.engine.map_or(Engine::Indexer, |keyword| keyword.0),
            format,
            max_shrink,
            schema,
            source,
            mode,
            key,
            latest_by,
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

/// The positions in the schema of the columns that a setting lists.
fn positions(file: &TomlFile, schema: &Schema, names: Option<Spanned<OneOrMore>>) -> Result<Vec<usize>> {
    let Some(names) = names else { return Ok(Vec::new()) };
    let position = |name: &String| match schema.columns.iter().position(|column| column.name == *name) {
        Some(position) if schema.columns[position].keep => {
            Err(format!("`{name}` identifies or orders rows, so it cannot have `keep`"))
        }
        Some(position) if schema.columns[position].on_invalid == OnInvalid::Null => {
            Err(format!("`{name}` identifies or orders rows, so it cannot have `on_invalid = \"null\"`"))
        }
        Some(position) => Ok(position),
        None => {
            let meant = nearest(name, schema.columns.iter().map(|column| column.name.as_str())).unwrap_or_default();
            Err(format!("`{name}` is not in [columns]; did you mean `{meant}`?"))
        }
    };
    names.get_ref().0.iter().map(position).collect::<Result<_, _>>().map_err(|why| file.error(names.span(), why))
}
