//! A job file, joined with the connections that it uses.

mod cluster;
mod columns;
mod config;
mod connections;
mod group;
mod inputs;
mod parse;
mod schedule;
mod share;
mod source;
mod table;
mod toml_file;

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

pub use cluster::{Cluster, GROUP_KEY, MEMBER_COUNT};
pub use connections::{Auth, Bucket, Database, DruidConfig, Location, Server, StoreAccess, SupersetConfig};
pub use group::{Function, Group, Metric};
pub use schedule::{Rhythm, Schedule, Timetable};
pub use share::Share;
pub use source::{Files, Hooks, Layout, Origin, Relation, Source, Sql};
pub use table::TableConfig;

use crate::interval::Calendar;
use crate::query::Query;
use crate::schema::Schema;
use crate::version::Format;

#[derive(Clone)]
pub struct Job {
    pub datasource: String,
    pub calendar: Calendar,
    pub mode: Mode,
    /// Positions among the pinned columns. Empty if rows have no key.
    pub key: Vec<usize>,
    pub latest_by: Vec<usize>,
    pub engine: Engine,
    pub format: Format,
    /// The largest share of a chunk's rows that a load may remove unasked.
    pub max_shrink: f64,
    pub sources: Vec<Source>,
    pub transform: Option<Query>,
    /// The job's `[columns]`.
    pub pinned: Schema,
    pub group: Option<Group>,
    pub cluster: Option<Cluster>,
    /// The columns after shaping, which are the ones staged.
    pub schema: Schema,
    /// Positions in `schema`.
    pub partition_by: Vec<usize>,
    /// About the most rows in a segment that `partition_by` cuts.
    pub segment_rows: usize,
    pub schedule: Option<Schedule>,
    pub share: Option<Share>,
    /// Of all that decides its rows: its text, its queries, and this release of segmill.
    pub fingerprint: String,
    /// How long a superseded version is kept.
    pub retain: Duration,
    pub store: Location,
    pub lease: Duration,
    pub destination: Destination,
    /// If the job has `[superset]`.
    pub superset: Option<SupersetConfig>,
}

#[derive(Clone)]
pub enum Destination {
    Druid(Box<DruidConfig>),
    Table(Box<TableConfig>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    /// Druid's workers build the segments
    Indexer,
    /// segmill builds the segments
    Direct,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Replace,
    Upsert,
    Snapshot,
}

impl Job {
    pub const MAX_KEPT_COLUMNS: usize = 32;

    /// Its folder on the store. A table has a ledger of its own, apart from a Druid datasource of the same name.
    pub fn home(&self) -> String {
        self.table()
            .map_or_else(|| self.datasource.clone(), |table| format!("{}@{}", self.datasource, table.server.name))
    }

    pub fn druid(&self) -> Option<&DruidConfig> {
        if let Destination::Druid(druid) = &self.destination { Some(druid) } else { None }
    }

    pub fn layout(&self) -> Layout {
        self.sources.first().map_or(Layout::Plain, Source::layout)
    }

    /// Whether nothing depends on a row's time but which chunk it is in.
    pub fn needs_only_chunks(&self) -> bool {
        let ignores_time = |group: &Group| {
            group.every.is_none() && group.arguments.as_ref().is_none_or(|(_, used)| !used.contains(&0))
        };
        self.pinned.has_time
            && self.key.is_empty()
            && self.transform.is_none()
            && self.group.as_ref().is_some_and(ignores_time)
    }

    pub fn has_op(&self) -> bool {
        self.sources.iter().any(|source| source.op.is_some())
    }

    /// The fields whose ranges cut the segments.
    pub fn partition_fields(&self) -> Vec<String> {
        self.partition_by.iter().map(|&column| self.schema.columns[column].field().name).collect()
    }
}
