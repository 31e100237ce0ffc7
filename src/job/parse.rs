//! The top of a job file, and how its settings must fit together.

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Duration;

use chrono_tz::{TZ_VARIANTS, Tz};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::toml_file::{self, Keyword, OneOrMore, TextOr, TomlFile};
use super::{Cluster, Destination, Engine, Group, Job, Mode, Relation, Schedule, Source, SupersetConfig, TableConfig};
use super::{cluster, columns, config, group, inputs, schedule, source, table};
use crate::error::{Result, nearest};
use crate::interval::{Calendar, Granularity};
use crate::schema::{Kind, OnInvalid, Schema};
use crate::version::Format;

/// A segmill job. Its keys are described in docs/jobs.md.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct JobFile {
    #[schemars(with = "String")]
    datasource: Spanned<String>,
    #[schemars(with = "Option<String>")]
    time: Option<Spanned<String>>,
    granularity: Option<Keyword<Granularity>>,
    #[schemars(with = "Option<String>")]
    timezone: Option<Spanned<String>>,
    #[schemars(with = "Option<Keyword<Mode>>")]
    mode: Option<Spanned<Keyword<Mode>>>,
    #[schemars(with = "Option<OneOrMore>")]
    key: Option<Spanned<OneOrMore>>,
    #[schemars(with = "Option<OneOrMore>")]
    latest_by: Option<Spanned<OneOrMore>>,
    engine: Option<Keyword<Engine>>,
    format: Option<Keyword<FileFormat>>,
    #[schemars(with = "Option<Keyword<Compression>>")]
    compression: Option<Spanned<Keyword<Compression>>>,
    #[schemars(with = "Option<f64>")]
    max_shrink: Option<Spanned<f64>>,
    #[schemars(with = "Option<String>")]
    retain: Option<Spanned<String>>,
    #[schemars(with = "Option<OneOrMore>")]
    partition_by: Option<Spanned<OneOrMore>>,
    #[schemars(with = "Option<NonZeroUsize>")]
    segment_rows: Option<Spanned<NonZeroUsize>>,
    #[schemars(with = "Option<String>")]
    transform: Option<Spanned<String>>,
    #[schemars(with = "Option<source::SourceTable>")]
    source: Option<Spanned<source::SourceTable>>,
    #[serde(default)]
    #[schemars(with = "IndexMap<String, source::SourceTable>")]
    inputs: inputs::Inputs,
    #[schemars(with = "IndexMap<String, TextOr<columns::Options>>")]
    columns: columns::Columns,
    #[schemars(with = "Option<group::GroupTable>")]
    group: Option<Spanned<group::GroupTable>>,
    #[schemars(with = "Option<cluster::ClusterTable>")]
    cluster: Option<Spanned<cluster::ClusterTable>>,
    #[schemars(with = "Option<schedule::ScheduleTable>")]
    schedule: Option<Spanned<schedule::ScheduleTable>>,
    #[schemars(with = "Option<table::TargetTable>")]
    target: Option<Spanned<table::TargetTable>>,
    superset: Option<SupersetTable>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SupersetTable {
    database: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum FileFormat {
    Parquet,
    Json,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Compression {
    None,
    Gzip,
}

impl Job {
    /// What Druid advises.
    const SEGMENT_ROWS: usize = 5_000_000;

    /// Reads a job, and the given `segmill.toml` or else the nearest one.
    pub fn load(path: &Path, config: Option<&Path>) -> Result<Self> {
        Self::parse(path, toml_file::read_text(path)?, config)
    }

    /// The JSON Schema of job files.
    pub fn json_schema() -> serde_json::Value {
        schemars::schema_for!(JobFile).into()
    }

    /// Reads a job as if it were at this path.
    pub fn parse(path: &Path, text: String, config: Option<&Path>) -> Result<Self> {
        let file = TomlFile::new(path, text, false);
        let mut written: JobFile = file.parse()?;
        if let Some(target) = &written.target {
            if written.engine.is_some() || written.partition_by.is_some() {
                return Err(file.error(target.span(), "`engine` and `partition_by` are only for Druid: leave them out"));
            }
            table::widen_decimals(&mut written.columns, written.cluster.is_some());
        }
        let (mode_span, mode) = written.mode.map_or((0..0, Mode::Replace), |mode| (mode.span(), mode.into_inner().0));
        let datasource = datasource(&file, written.datasource)?;
        let zone = written.timezone.map_or(Ok(Tz::UTC), |name| zone(&file, name))?;
        let mut calendar = Calendar::new(written.granularity.map(|keyword| keyword.0).unwrap_or_default(), zone);
        if written.time.is_none() && calendar.granularity != Granularity::All {
            return Err(file.error(0..0, "missing key `time`; for rows that have none, set `granularity = \"all\"`"));
        }
        let schedule =
            written.schedule.map(|schedule| Schedule::new(&file, schedule, mode, &mut calendar)).transpose()?;
        let pinned = columns::schema(&file, written.columns, written.time.as_ref(), zone)?;
        let format = format(&file, written.format, written.compression)?;
        let max_shrink = match written.max_shrink {
            None => 0.5,
            Some(share) if (0.0..=1.0).contains(share.get_ref()) => share.into_inner(),
            Some(share) => return Err(file.error(share.span(), "`max_shrink` is a share of the rows, from 0 to 1")),
        };
        let identifying = |name: &str| identifying(&pinned, name);
        let (key, latest_by) =
            (file.positions(written.key, identifying)?, file.positions(written.latest_by, identifying)?);
        let kept = pinned.columns.iter().filter(|column| column.keep).count();
        let refuse = |why: &str| Err(file.error(mode_span.clone(), why));
        if key.is_empty() && (mode == Mode::Upsert || !latest_by.is_empty()) {
            return refuse("an upsert, and `latest_by`, need a `key`, such as key = [\"id\"]");
        }
        if kept > 0 && (mode != Mode::Upsert || kept > Self::MAX_KEPT_COLUMNS) {
            return refuse("`keep` is only for upserts, and for up to 32 columns");
        }
        if mode == Mode::Upsert && (written.group.is_some() || written.cluster.is_some()) {
            return refuse(
                "an upsert sees only the changes, so it cannot have [group] or [cluster]: use replace or snapshot",
            );
        }

        let group = written.group.map(|group| Group::new(&file, group, &pinned, calendar)).transpose()?;
        let grouped = group.as_ref().map_or(&pinned, |group| &group.schema);
        let cluster = written.cluster.map(|cluster| Cluster::read(&file, cluster, grouped)).transpose()?;
        let mut schema = cluster.as_ref().map_or_else(|| grouped.clone(), Cluster::schema);
        let partition_by = file.positions(written.partition_by, |name| partitioning(&schema, name))?;
        if let Some(rows) = written.segment_rows.as_ref().filter(|_| partition_by.is_empty()) {
            return Err(file.error(rows.span(), "`segment_rows` needs `partition_by`"));
        }

        let config = config::Config::find(path, config)?;
        let inputs =
            inputs::Reader { file: &file, config: &config, mode, pinned: &pinned, transform: written.transform };
        let (sources, transform) = inputs.read(written.source, written.inputs)?;
        let table =
            written.target.map(|target| TableConfig::new(&file, &config, target, &datasource, &schema)).transpose()?;
        let superset = |own: SupersetTable| {
            let database = own.database.or(table.as_ref().map(|table| table.server.name.clone()));
            config
                .superset()
                .map(|superset| SupersetConfig { database: database.unwrap_or(superset.database), ..superset })
        };
        let superset = written.superset.map(superset).transpose()?;
        if table.is_some() {
            schema = schema.loading_micros();
        }
        let mut pinned = pinned;
        if mode == Mode::Upsert && sources[0].sql().is_none() {
            (pinned, schema) = (pinned.tracking_files(), schema.tracking_files());
        }
        Ok(Self {
            datasource,
            calendar,
            engine: written.engine.map_or(Engine::Indexer, |keyword| keyword.0),
            format,
            max_shrink,
            schedule,
            share: None,
            fingerprint: fingerprint(&file, &sources),
            sources,
            transform,
            pinned,
            group,
            cluster,
            schema,
            partition_by,
            segment_rows: written.segment_rows.map_or(Self::SEGMENT_ROWS, |rows| rows.get_ref().get()),
            mode,
            key,
            latest_by,
            retain: written
                .retain
                .map_or(Ok(Duration::from_hours(72)), |text| file.duration(text.get_ref(), text.span()))?,
            store: config.store()?,
            lease: config.lease()?,
            destination: match table {
                Some(table) => Destination::Table(Box::new(table)),
                None => Destination::Druid(Box::new(config.druid()?)),
            },
            superset,
        })
    }
}

fn fingerprint(file: &TomlFile, sources: &[Source]) -> String {
    let queries = sources.iter().filter_map(|source| match &source.sql()?.relation {
        Relation::Query(query) => Some(query.as_str()),
        Relation::Table(_) => None,
    });
    let all: Vec<&str> = [env!("CARGO_PKG_VERSION"), &file.text].into_iter().chain(queries).collect();
    format!("{:032x}", xxhash_rust::xxh3::xxh3_128(all.join("\0").as_bytes()))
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

fn identifying(schema: &Schema, name: &str) -> Result<usize, String> {
    match schema.position(name)? {
        position if schema.columns[position].keep => {
            Err(format!("`{name}` identifies or orders rows, so it cannot have `keep`"))
        }
        position if schema.columns[position].on_invalid == OnInvalid::Null => {
            Err(format!("`{name}` identifies or orders rows, so it cannot have `on_invalid = \"null\"`"))
        }
        position => Ok(position),
    }
}

fn partitioning(schema: &Schema, name: &str) -> Result<usize, String> {
    let position = schema.position(name)?;
    let field = schema.columns[position].field();
    let why = || format!("Druid skips segments only by strings that it holds, and `{name}` is not one");
    (field.kind == Kind::String && field.loaded).then_some(position).ok_or_else(why)
}
