//! The indexer engine: Druid's `index_parallel` builds and publishes the segments from the staged files.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::druid::{Druid, Grid};
use crate::error::Result;
use crate::job::StoreAccess;
use crate::schema::{Kind, TIME_FIELD, dimensions};
use crate::store::{Address, Store};
use crate::target::Journal;
use crate::version::{Format, Staged};

/// Druid never splits a file, so files must be small enough to share out evenly.
pub const FILE_ROWS: usize = 500_000;
/// Two files and a little over. Druid then builds a segment from few batches, which spares it most of its merge.
const SEGMENT_ROWS: usize = 1_010_000;
/// A subtask costs a process start, which fewer rows do not repay.
const LEAST_SUBTASK_ROWS: u64 = 250_000;
/// Keeps a task's spec well under the 512 KiB that ZooKeeper takes by default.
const MAX_TASK_CHUNKS: usize = 750;
const DEFAULT_WORKERS: usize = 2;

pub struct Indexer {
    pub store: Store,
    pub access: StoreAccess,
    pub partition_by: Vec<String>,
    pub segment_rows: usize,
}

impl Indexer {
    pub async fn publish(&self, druid: &Druid, versions: &[&Staged], mut journal: impl Journal) -> Result<()> {
        let workers = match druid.config.workers {
            Some(workers) => workers.get(),
            // The parent task takes a slot too, and the cluster has other work.
            None => druid
                .task_slots()
                .await
                .map_or(DEFAULT_WORKERS, |slots| (slots / 2).max(DEFAULT_WORKERS).min(slots - 1)),
        };
        // One task takes files of one kind, or only clears.
        let kinds = versions
            .iter()
            .copied()
            .into_group_map_by(|staged| (staged.files.is_empty(), staged.format, &staged.fields));
        for batch in kinds
            .values()
            .sorted_by_key(|kind| (kind[0].files.is_empty(), kind[0].chunk))
            .flat_map(|kind| kind.chunks(MAX_TASK_CHUNKS))
        {
            for grid in Grid::of(batch.iter().map(|staged| staged.chunk)) {
                let members: Vec<&Staged> =
                    batch.iter().copied().filter(|staged| grid.chunks.contains(&staged.chunk)).collect();
                let id = journal(grid.chunks.clone()).await?;
                druid.run(&id, &self.task(&id, &druid.datasource, &grid, &members, workers)).await?;
            }
        }
        Ok(())
    }

    pub fn preview(&self, druid: &Druid, version: &Staged) -> Value {
        let workers = druid.config.workers.map_or(DEFAULT_WORKERS, usize::from);
        self.task("TASK_ID", &druid.datasource, &Grid { chunks: vec![version.chunk] }, &[version], workers)
    }

    /// Either all the versions have files, or none has.
    fn task(&self, id: &str, datasource: &str, grid: &Grid, versions: &[&Staged], workers: usize) -> Value {
        let dimensions = dimensions(&versions[0].fields).map(|field| match field.kind {
            Kind::String => json!({"type": field.kind, "name": field.name, "createBitmapIndex": field.indexed}),
            _ => json!({"type": field.kind, "name": field.name}),
        });
        // With no dimensions listed, Druid takes every field that it finds.
        let hidden: Vec<&str> =
            versions[0].fields.iter().filter(|field| !field.loaded).map(|field| field.name.as_str()).collect();
        let mut task = json!({
            "type": "index_parallel",
            "id": id,
            "spec": {
                "dataSchema": {
                    "dataSource": datasource,
                    "timestampSpec": {"column": TIME_FIELD, "format": "millis"},
                    "dimensionsSpec": {"dimensions": dimensions.collect::<Vec<_>>(), "dimensionExclusions": hidden},
                    "metricsSpec": [],
                    "granularitySpec": {
                        "type": "uniform",
                        "segmentGranularity": grid.granularity(),
                        "queryGranularity": "none",
                        "rollup": false,
                        "intervals": grid.intervals(),
                    },
                },
                "ioConfig": {"type": "index_parallel", "appendToExisting": false},
                "tuningConfig": {"type": "index_parallel", "maxParseExceptions": 0, "maxSavedParseExceptions": 5},
            },
            // A cluster may default to locks that let appended rows in, or to marking every segment as compacted.
            "context": {"forceTimeChunkLock": true, "useConcurrentLocks": false, "storeEmptyColumns": true, "storeCompactionState": false},
        });
        let spec = &mut task["spec"];
        if versions[0].files.is_empty() {
            clear(spec, grid)
        } else {
            self.load(spec, versions, workers)
        }
        task
    }

    fn load(&self, spec: &mut Value, versions: &[&Staged], workers: usize) {
        let (mut paths, mut objects) = (Vec::new(), Vec::new());
        for file in versions.iter().flat_map(|staged| &staged.files) {
            match self.store.address(&file.key) {
                Address::Path(path) => paths.push(path.display().to_string()),
                Address::Object { bucket, key } => objects.push(json!({"bucket": bucket, "path": key})),
            }
        }
        let files = paths.len() + objects.len();
        let source = if paths.is_empty() {
            let mut source = json!({"type": "s3", "objects": objects});
            if let Some(role) = &self.access.role {
                source["properties"]["assumeRoleArn"] = role.as_str().into();
            }
            for (property, variable) in
                ["accessKeyId", "secretAccessKey"].iter().zip(self.access.variables.iter().flatten())
            {
                source["properties"][property] = json!({"type": "environment", "variable": variable});
            }
            // With credentials of its own, a task does not take the cluster's endpoint in every release.
            if let Some(endpoint) = self.store.endpoint().filter(|_| !source["properties"].is_null()) {
                let client = json!({"enablePathStyleAccess": true});
                merge(&mut source, json!({"endpointConfig": {"url": endpoint}, "clientConfig": client}));
            }
            source
        } else {
            json!({"type": "local", "files": paths})
        };
        let format = json!({"type": if versions[0].format == Format::Parquet { "parquet" } else { "json" }});
        // Never `dropExisting`: a worker that cannot see a local file reads no rows and succeeds, and would blank the chunk.
        merge(&mut spec["ioConfig"], json!({"inputSource": source, "inputFormat": format, "dropExisting": false}));

        let rows: u64 = versions.iter().map(|staged| staged.rows()).sum();
        let subtasks = workers.min(files).min((rows / LEAST_SUBTASK_ROWS) as usize).max(1);
        // One setting covers all numbers, and Druid's slow LZ4 gains little on longs that are bit-packed already.
        let has_doubles = dimensions(&versions[0].fields).any(|field| field.kind == Kind::Double);
        let tuning = json!({
            "maxNumConcurrentSubTasks": subtasks,
            "splitHintSpec": {"type": "maxSize", "maxNumFiles": files.div_ceil(subtasks), "maxSplitSize": 1u64 << 40},
            "partitionsSpec": {"type": "dynamic", "maxRowsPerSegment": SEGMENT_ROWS},
            "maxRowsInMemory": 150_000,
            "taskStatusCheckPeriodMs": 200,
            "indexSpec": {"longEncoding": "auto", "metricCompression": if has_doubles { "lz4" } else { "uncompressed" }},
            "indexSpecForIntermediatePersists": {"dimensionCompression": "uncompressed", "metricCompression": "none"},
        });
        merge(&mut spec["tuningConfig"], tuning);
        if !self.partition_by.is_empty() {
            let ranges = json!({"type": "range", "partitionDimensions": self.partition_by, "targetRowsPerSegment": self.segment_rows});
            // This flag only turns on the shuffle. Rows are still not rolled up.
            let tuning =
                json!({"partitionsSpec": ranges, "forceGuaranteedRollup": true, "totalNumMergeTasks": subtasks});
            merge(&mut spec["tuningConfig"], tuning);
        }
    }
}

/// Druid wants some input even to write tombstones, so it gets one row and a filter that refuses it.
fn clear(spec: &mut Value, grid: &Grid) {
    let row = json!({TIME_FIELD: grid.chunks[0].start}).to_string();
    let input =
        json!({"inputSource": {"type": "inline", "data": row}, "inputFormat": {"type": "json"}, "dropExisting": true});
    merge(&mut spec["ioConfig"], input);
    spec["dataSchema"]["transformSpec"] = json!({"filter": {"type": "false"}});
}

fn merge(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}
