//! What the Broker answers. These are native queries, because SQL's view of a datasource lags behind.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::http::{Druid, Service};
use crate::error::{Error, Result};
use crate::figures::Figures;
use crate::interval::{Interval, iso, parse_iso};
use crate::schema::{Field, Kind};

/// Chunks of one length, a whole number of lengths apart.
///
/// Druid is told of chunks by length and origin, never by zone, so its boundaries are ours whatever its zone data says.
pub struct Grid {
    pub chunks: Vec<Interval>,
}

impl Grid {
    /// Groups chunks, which must be in order.
    pub fn of(chunks: impl IntoIterator<Item = Interval>) -> Vec<Self> {
        let mut grids = indexmap::IndexMap::<(i64, i64), Vec<Interval>>::new();
        for chunk in chunks {
            grids.entry((chunk.length(), chunk.start.rem_euclid(chunk.length()))).or_default().push(chunk);
        }
        grids.into_values().map(|chunks| Self { chunks }).collect()
    }

    pub fn granularity(&self) -> Value {
        let first = self.chunks[0];
        if first == Interval::ETERNITY {
            return json!({"type": "all"});
        }
        json!({"type": "period", "period": format!("PT{}S", first.length() / 1000), "origin": iso(first.start), "timeZone": "UTC"})
    }

    pub fn intervals(&self) -> Vec<Interval> {
        Interval::union(self.chunks.iter().copied())
    }
}

impl Druid {
    /// Whether null and the empty string are one value, as they were by default up to Druid 27.
    pub async fn merges_null_and_empty(&self) -> Result<bool> {
        // SQL's `'' IS NULL` is false in both modes, because the planner answers it.
        let query = json!({
            "queryType": "scan",
            "dataSource": {"type": "inline", "columnNames": ["text"], "columnTypes": ["STRING"], "rows": [[""]]},
            "intervals": [Interval::ALL],
            "filter": {"type": "selector", "dimension": "text", "value": null},
        });
        let matches: Vec<Value> = self.call(Service::Broker, "/druid/v2", Some(&query)).await?.json()?;
        Ok(!matches.is_empty())
    }

    /// The ids of the segments that the Broker answers from.
    pub async fn served(&self, intervals: &[Interval]) -> Result<HashSet<String>> {
        let query = json!({
            "queryType": "segmentMetadata",
            "intervals": intervals,
            "analysisTypes": [],
            "toInclude": {"type": "none"},
            "merge": false,
        });
        Ok(self.query(query).await?.iter().filter_map(|segment| Some(segment["id"].as_str()?.to_owned())).collect())
    }

    /// The figures of each chunk that has rows, for those of the fields that Druid holds.
    pub async fn figures(&self, chunks: &[Interval], fields: &[Field]) -> Result<HashMap<Interval, Figures>> {
        let fields: Vec<&Field> = fields.iter().filter(|field| field.loaded).collect();
        let mut aggregations = vec![json!({"type": "count", "name": "rows"})];
        for (position, Field { name, kind, .. }) in fields.iter().enumerate() {
            aggregations.push(json!({
                "type": "filtered",
                "filter": {"type": "selector", "dimension": name, "value": null},
                "aggregator": {"type": "count", "name": format!("nulls{position}")},
            }));
            if *kind == Kind::Long {
                aggregations.push(json!({"type": "longSum", "name": format!("sum{position}"), "fieldName": name}));
            }
        }
        let mut found = HashMap::new();
        for grid in Grid::of(chunks.iter().copied()) {
            let query = json!({
                "queryType": "timeseries",
                "intervals": grid.intervals(),
                "granularity": grid.granularity(),
                "aggregations": aggregations,
            });
            for bucket in self.query(query).await? {
                let start = bucket["timestamp"].as_str().and_then(parse_iso);
                let chunk = start.and_then(|start| Interval::holding(&grid.chunks, start)).ok_or_else(|| {
                    Error::bug(format!("Druid answered for a chunk that was not asked for: {bucket}"))
                })?;
                found.insert(chunk, read_figures(&bucket["result"], &fields));
            }
        }
        Ok(found)
    }

    pub(super) async fn query(&self, mut query: Value) -> Result<Vec<Value>> {
        query["dataSource"] = self.datasource.as_str().into();
        query["context"] = json!({
            "useCache": false,
            "populateCache": false,
            "useResultLevelCache": false,
            "populateResultLevelCache": false,
            "skipEmptyBuckets": true,
        });
        self.call(Service::Broker, "/druid/v2", Some(&query)).await?.json()
    }
}

fn read_figures(result: &Value, fields: &[&Field]) -> Figures {
    let number = |name: String| result[name].as_i64().unwrap_or_default();
    let mut figures = Figures { rows: number("rows".to_owned()) as u64, ..Figures::default() };
    for (position, field) in fields.iter().enumerate() {
        figures.non_null.insert(field.name.clone(), figures.rows - number(format!("nulls{position}")) as u64);
        if field.kind == Kind::Long {
            figures.sums.insert(field.name.clone(), number(format!("sum{position}")));
        }
    }
    figures
}
