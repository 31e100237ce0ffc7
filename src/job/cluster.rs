//! The `[cluster]` table of a job, and the job that keeps its mapping.

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::toml_file::{OneOrMore, TomlFile};
use super::{Job, Mode, columns};
use crate::error::Result;
use crate::interval::{Calendar, Granularity};
use crate::schema::{Column, Kind, Schema, Type};

pub const GROUP_KEY: &str = "group_key";
pub const MEMBER_COUNT: &str = "member_count";

#[derive(Clone)]
pub struct Cluster {
    /// The rows that are clustered. The positions here are in it.
    pub input: Schema,
    pub dimensions: Vec<usize>,
    pub metrics: Vec<usize>,
    pub tolerance: f64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClusterTable {
    dimensions: OneOrMore,
    metrics: OneOrMore,
    #[serde(default)]
    tolerance: f64,
}

impl Cluster {
    pub(super) fn read(file: &TomlFile, written: Spanned<ClusterTable>, input: &Schema) -> Result<Self> {
        let ClusterTable { dimensions, metrics, tolerance } = written.get_ref();
        Self::new(input, &dimensions.0, &metrics.0, *tolerance).map_err(|why| file.error(written.span(), why))
    }

    pub fn new(input: &Schema, dimensions: &[String], metrics: &[String], tolerance: f64) -> Result<Self, String> {
        let positions = |names: &[String]| names.iter().map(|name| input.position(name)).collect::<Result<Vec<_>, _>>();
        let cluster =
            Self { input: input.clone(), dimensions: positions(dimensions)?, metrics: positions(metrics)?, tolerance };
        let named = [&cluster.dimensions[..], &cluster.metrics].concat();
        if dimensions.is_empty() || metrics.is_empty() {
            return Err("clustering needs at least one of `dimensions` and one of `metrics`".to_owned());
        }
        if !(0.0..1.0).contains(&tolerance) {
            return Err("a tolerance is a share of each value, from 0 to below 1, such as 0.005".to_owned());
        }
        for (at, &position) in named.iter().enumerate() {
            let column @ Column { name, pinned, .. } = &input.columns[position];
            let is_number = matches!(pinned, Type::Long | Type::Double | Type::Decimal { .. })
                && column.field().kind != Kind::String;
            if input.is_time(position) || named[..at].contains(&position) || !column.load {
                return Err(format!(
                    "`{name}` cannot be clustered: it is the time, or is named twice, or has `load = false`"
                ));
            }
            if at >= dimensions.len() && !is_number {
                return Err(format!(
                    "the metric `{name}` is not held as a number: leave it out, and it must agree exactly"
                ));
            }
        }
        columns::check_names(&cluster.schema())
            .and_then(|()| columns::check_names(&cluster.mapping()))
            .map_err(|(_, why)| why)?;
        Ok(cluster)
    }

    /// The columns that stay in the datasource.
    pub fn kept(&self) -> impl Iterator<Item = usize> {
        (0..self.input.columns.len()).filter(|column| !self.dimensions.contains(column))
    }

    /// Those, then the group's key and size.
    pub fn schema(&self) -> Schema {
        let added = [Column::new(GROUP_KEY, Type::String), Column::new(MEMBER_COUNT, Type::Long)];
        let columns = self.kept().map(|column| self.input.columns[column].plain()).chain(added).collect();
        Schema::new(columns, self.input.zone, self.input.has_time)
    }

    /// A group's key, then the dimensions.
    pub fn mapping(&self) -> Schema {
        let dimensions = self.dimensions.iter().map(|&column| self.input.columns[column].plain());
        Schema::timeless(
            [Column::new(GROUP_KEY, Type::String)].into_iter().chain(dimensions).collect(),
            self.input.zone,
        )
    }
}

impl Job {
    /// The upsert that adds members to `DATASOURCE_groups` in Druid. It has no source, and is handed its rows.
    pub fn mapping_job(&self) -> Option<Self> {
        let schema = self.cluster.as_ref().filter(|_| self.table().is_none())?.mapping();
        Some(Self {
            datasource: format!("{}_groups", self.datasource),
            calendar: Calendar::new(Granularity::All, chrono_tz::UTC),
            mode: Mode::Upsert,
            key: (0..schema.columns.len()).collect(),
            latest_by: Vec::new(),
            sources: Vec::new(),
            transform: None,
            pinned: schema.clone(),
            group: None,
            cluster: None,
            partition_by: Vec::new(),
            schedule: None,
            superset: None,
            schema,
            ..self.clone()
        })
    }
}
