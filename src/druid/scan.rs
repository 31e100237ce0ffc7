//! Queries that read a datasource's rows and columns.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufReader, Seek, Write};

use serde::Deserialize;
use serde::de::{Deserializer, Error as _, SeqAccess, Visitor};
use serde_json::{Value, json};

use super::http::{Druid, Service};
use crate::error::{Error, Result, with_causes};
use crate::interval::Interval;
use crate::schema::Kind;

/// A scan's reply, in a temporary file.
pub struct Scan(File);

impl Druid {
    /// From the first row in the interval to just past the last.
    pub async fn extent(&self, interval: Interval) -> Result<Option<Interval>> {
        // A `timeBoundary` query may answer from the segments' own ends, which can lie outside the interval.
        let bound = |kind: &str| json!({"type": kind, "name": kind, "fieldName": "__time"});
        let aggregations = [bound("longMin"), bound("longMax")];
        let query = json!({"queryType": "timeseries", "granularity": "all", "intervals": [interval], "aggregations": aggregations});
        let extent = |bucket: &Value| {
            Some(Interval {
                start: bucket["result"]["longMin"].as_i64()?,
                end: bucket["result"]["longMax"].as_i64()? + 1,
            })
        };
        Ok(self.query(query).await?.first().and_then(extent))
    }

    /// Each column of the served segments, with its kind or else Druid's name for its type.
    pub async fn columns(&self, intervals: &[Interval]) -> Result<BTreeSet<(String, Result<Kind, String>)>> {
        let query =
            json!({"queryType": "segmentMetadata", "intervals": intervals, "analysisTypes": [], "merge": false});
        if intervals.is_empty() {
            return Ok(BTreeSet::new());
        }
        // Before Druid 31, an answer that fails midway looks whole.
        let (served, segments) = (self.served(intervals).await?, self.query(query).await?);
        if segments.len() < served.len() {
            return Err(Error::unavailable("Druid did not give the columns of every segment: run again"));
        }
        let column = |(name, column): (&String, &Value)| {
            let kind = match column["type"].as_str().unwrap_or_default() {
                _ if column["hasMultipleValues"] == true => Err("multi-value string".to_owned()),
                "LONG" => Ok(Kind::Long),
                "DOUBLE" => Ok(Kind::Double),
                "STRING" => Ok(Kind::String),
                other => Err(other.to_lowercase()),
            };
            (name.clone(), kind)
        };
        Ok(segments.iter().filter_map(|segment| segment["columns"].as_object()).flatten().map(column).collect())
    }

    /// Each column with its type, as SQL has them. That view lags behind the segments.
    pub async fn sql_columns(&self) -> Result<Vec<(String, String)>> {
        let query = json!({
            "query": "SELECT COLUMN_NAME, DATA_TYPE FROM INFORMATION_SCHEMA.COLUMNS WHERE TABLE_SCHEMA = 'druid' AND TABLE_NAME = ?",
            "parameters": [{"type": "VARCHAR", "value": self.datasource}],
            "resultFormat": "array",
        });
        self.call(Service::Broker, "/druid/v2/sql", Some(&query)).await?.json()
    }

    pub async fn scan(&self, interval: Interval, columns: &[&str]) -> Result<Scan> {
        let query = json!({
            "queryType": "scan",
            "dataSource": self.datasource,
            "intervals": [interval],
            "columns": columns,
            "resultFormat": "compactedList",
            "batchSize": 2048,
        });
        let mut response = self.stream(Service::Broker, "/druid/v2", &query).await?;
        let failed =
            |error: &dyn std::error::Error| Error::unavailable(with_causes(error)).context("reading rows from Druid");
        let mut file = tempfile::tempfile().map_err(|error| failed(&error))?;
        while let Some(bytes) = response.chunk().await.map_err(|error| failed(&error))? {
            file.write_all(&bytes).map_err(|error| failed(&error))?;
        }
        file.rewind().map_err(|error| failed(&error))?;
        Ok(Scan(file))
    }
}

type Rows = Vec<Vec<Value>>;

impl Scan {
    /// A query that fails midway still answers 200, and shows only by not parsing to its end, or by its figures.
    pub fn batches(self, visit: &mut dyn FnMut(Rows) -> Result<()>) -> Result<()> {
        let mut failure = None;
        let mut reply = serde_json::Deserializer::from_reader(BufReader::new(self.0));
        let parsed =
            reply.deserialize_seq(Batches(&mut |rows| visit(rows).map_err(|error| failure = Some(error)).is_ok()));
        failure.map_or_else(
            || parsed.map_err(|error| Error::unavailable(format!("Druid's rows were cut short: {error}"))),
            Err,
        )
    }
}

struct Batches<'a>(&'a mut dyn FnMut(Rows) -> bool);

impl<'de> Visitor<'de> for Batches<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("batches of rows")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut batches: A) -> Result<(), A::Error> {
        #[derive(Deserialize)]
        struct Batch {
            events: Rows,
        }
        while let Some(Batch { events }) = batches.next_element()? {
            if !(self.0)(events) {
                return Err(A::Error::custom("stopped"));
            }
        }
        Ok(())
    }
}
