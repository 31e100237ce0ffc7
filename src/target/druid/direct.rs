//! The direct engine: segmill writes the segments to deep storage, and publishes them under an Overlord lock.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::druid::{Commit, Druid, Holder, TaskState, Timeline, noop_task};
use crate::error::{Error, Kind, Result};
use crate::interval::Interval;
use crate::job::{DruidConfig, Job};
use crate::part::Part;
use crate::schema::dimensions;
use crate::segment;
use crate::store::{Address, PIECE_BYTES, Store, Uploads};
use crate::target::Journal;
use crate::version::Staged;

/// A holder keeps a task slot for as long as it lives, so the first is brief. Each later one lives twice as long.
const FIRST_HOLD: Duration = Duration::from_secs(2);
const LONGEST_HOLD: Duration = Duration::from_secs(64);
const HOLD_PER_SEGMENT: Duration = Duration::from_millis(5);
const BETWEEN_TRIES: Duration = Duration::from_millis(250);
const COMMIT_TRIES: u32 = 5;

pub struct Direct {
    deep: Uploads,
    datasource: String,
    run: String,
    partition_by: Vec<String>,
    segments_begun: AtomicUsize,
    built: Mutex<HashMap<Interval, Vec<Built>>>,
    /// Files that Druid has, or may have, and so must never be deleted here.
    offered: Mutex<HashSet<String>>,
    /// Holds the draft, which says that Druid has been offered none of this run's files, so that `gc` may delete them.
    store: Store,
}

struct Built {
    key: String,
    bytes: u64,
    /// Its range of `partition_by`.
    bounds: [Vec<Option<String>>; 2],
}

impl Direct {
    pub async fn new(job: &Job, config: &DruidConfig, store: &Store, run: &str, memory: usize) -> Result<Self> {
        let location = config.deep_storage.as_ref().ok_or_else(|| {
            Error::usage("the direct engine needs `deep_storage` under [druid]: Druid's s3://bucket/baseKey, or its storageDirectory")
        })?;
        Ok(Self {
            deep: Uploads::new(&Store::open(location).await, memory),
            datasource: job.datasource.clone(),
            run: run.to_owned(),
            partition_by: job.partition_fields(),
            segments_begun: 0.into(),
            built: Mutex::default(),
            offered: Mutex::default(),
            store: store.clone(),
        })
    }

    pub async fn check(&self, druid: &Druid) -> Result<()> {
        let holder =
            Holder { druid, task: noop_task(&format!("segmill_{}_check", self.run), &self.datasource, FIRST_HOLD) };
        let (permitted, properties) = tokio::join!(holder.check_permission(), druid.properties());
        permitted?;
        let ours = self.deep.store().address("");
        match properties.and_then(|properties| other_deep_storage(&properties, &ours)) {
            Some(theirs) => Err(Error::usage(format!("`deep_storage` is {ours}, but Druid's is {theirs}"))
                .note("Set `deep_storage` under [druid] to Druid's own, or use --engine indexer.")),
            None => self.deep.store().probe(&format!("{}/{}/probe", self.datasource, self.run)).await,
        }
    }

    /// To be called under a lease, before any segment is built.
    pub async fn begin(&self) -> Result<()> {
        self.store.create(&self.draft(), self.run.clone().into()).await.map(drop)
    }

    fn draft(&self) -> String {
        format!("{}/drafts/{}", self.datasource, self.run)
    }

    pub fn build(&self, chunk: Interval, part: Part) -> Result<()> {
        let bounds = segment::bounds(&part, &self.partition_by);
        let segment = segment::write(part, chunk, PIECE_BYTES)?;
        let key = self.key(chunk, self.segments_begun.fetch_add(1, Ordering::Relaxed));
        self.deep.put_zip(&key, segment.zip)?;
        self.built.lock().expect("no holder panics").entry(chunk).or_default().push(Built {
            key,
            bytes: segment.bytes,
            bounds,
        });
        Ok(())
    }

    pub fn has_built(&self, chunk: Interval) -> bool {
        self.built.lock().expect("no holder panics").contains_key(&chunk)
    }

    /// Druid deletes a local segment's whole folder, so each has its own.
    fn key(&self, chunk: Interval, number: usize) -> String {
        format!("{}/{}/{}/{number}/index.zip", self.datasource, chunk.slug(), self.run)
    }

    /// One transaction publishes every chunk. Gives the version of the segments.
    pub async fn publish(
        &self,
        druid: &Druid,
        before: &Timeline,
        versions: &[&Staged],
        mut journal: impl Journal,
    ) -> Result<String> {
        self.deep.flush().await?;
        self.store.delete(&[self.draft()]).await?;
        let take =
            |staged: &&Staged| self.built.lock().expect("no holder panics").remove(&staged.chunk).unwrap_or_default();
        let mut built: Vec<Vec<Built>> = versions.iter().map(take).collect();
        built.iter_mut().for_each(|built| built.sort_by(|a, b| a.bounds.cmp(&b.bounds)));
        // A chunk with no segments gets a tombstone, so a missing one must not pass for that.
        if versions.iter().zip(&built).any(|(staged, built)| staged.files.len() != built.len()) {
            return Err(Error::bug("a staged file has no segment"));
        }
        let chunks: Vec<Interval> = versions.iter().map(|staged| staged.chunk).collect();
        let span = Interval::span(chunks.iter().copied()).ok_or_else(|| Error::bug("nothing to publish"))?;
        let keys = || built.iter().flatten().map(|built| built.key.clone());

        let deadline = Instant::now() + druid.config.lock_timeout;
        let mut hold = FIRST_HOLD + HOLD_PER_SEGMENT * keys().count() as u32;
        loop {
            let id = journal(chunks.clone()).await?;
            let holder = Holder { druid, task: noop_task(&id, &self.datasource, hold) };
            druid.submit(&holder.task).await?;
            let mut refusal = "another task holds a lock on it".to_owned();
            if let Some(version) = lock(&holder, &id, span, deadline).await? {
                let segments =
                    versions.iter().zip(&built).flat_map(|(staged, built)| self.descriptors(staged, built, &version));
                self.offered.lock().expect("no holder panics").extend(keys());
                let outcome = commit_above(&holder, before, &chunks, &version, segments.collect()).await;
                holder.release(span).await;
                if let Err(_) | Ok(Commit::Refused(_)) = outcome {
                    let refused: HashSet<String> = keys().collect();
                    self.offered.lock().expect("no holder panics").retain(|key| !refused.contains(key));
                }
                match outcome? {
                    Commit::Refused(reason) => refusal = reason,
                    Commit::Unknown(error) => return Err(error),
                    Commit::Done => return Ok(version),
                }
            }
            if Instant::now() >= deadline {
                return Err(Error::busy(format!("Druid would not let segmill publish {span}: {refusal}"))
                    .note("Run again when the task that loads that time has ended."));
            }
            hold = (hold * 2).min(LONGEST_HOLD).max(hold);
            tokio::time::sleep(BETWEEN_TRIES).await;
        }
    }

    pub async fn discard_unpublished(&self) {
        let offered = self.offered.lock().expect("no holder panics").clone();
        if self.deep.discard(|key| !offered.contains(key)).await && offered.is_empty() {
            self.store.delete(&[self.draft()]).await.ok();
        }
    }

    pub fn preview(&self, version: &Staged) -> Value {
        let built = [Built { key: self.key(version.chunk, 0), bytes: 0, bounds: Default::default() }];
        json!({"type": "segmentTransactionalInsert", "segments": self.descriptors(version, &built, "LOCK_VERSION")})
    }

    /// Druid shows a version only once all its numbered partitions are loaded, which makes the switch atomic.
    fn descriptors(&self, staged: &Staged, built: &[Built], version: &str) -> Vec<Value> {
        let names: Vec<&str> = dimensions(&staged.fields).map(|field| field.name.as_str()).collect();
        let descriptor = |load_spec: Value, shard_spec: Value, size: u64| {
            json!({
                "dataSource": self.datasource,
                "interval": staged.chunk,
                "version": version,
                "loadSpec": load_spec,
                "dimensions": names.join(","),
                "metrics": "",
                "shardSpec": shard_spec,
                "binaryVersion": 9,
                "size": size,
            })
        };
        if built.is_empty() {
            return vec![descriptor(json!({"type": "tombstone"}), json!({"type": "tombstone"}), 1)];
        }
        let segment = |(number, Built { key, bytes, bounds: [start, end] }): (usize, &Built)| {
            let load_spec = match self.deep.store().address(key) {
                Address::Path(path) => json!({"type": "local", "path": path.display().to_string()}),
                Address::Object { bucket, key } => {
                    json!({"type": "s3_zip", "bucket": bucket, "key": key, "S3Schema": "s3n"})
                }
            };
            let shard_spec = match self.partition_by.is_empty() {
                true => json!({"type": "numbered", "partitionNum": number, "partitions": built.len()}),
                false => json!({
                    "type": "range",
                    "dimensions": self.partition_by,
                    "start": start,
                    "end": end,
                    "partitionNum": number,
                    "numCorePartitions": built.len(),
                }),
            };
            descriptor(load_spec, shard_spec, *bytes)
        };
        built.iter().enumerate().map(segment).collect()
    }
}

/// The lock's version, or none if the holder or the time ran out first.
async fn lock(holder: &Holder<'_>, id: &str, span: Interval, deadline: Instant) -> Result<Option<String>> {
    loop {
        match holder.try_lock(span).await {
            Ok(None) => {}
            Err(error) if error.is_passing() && Instant::now() < deadline => {}
            granted => return granted,
        }
        if Instant::now() >= deadline || holder.druid.task_state(id).await? != TaskState::Running {
            return Ok(None);
        }
        tokio::time::sleep(BETWEEN_TRIES).await;
    }
}

/// An error means that nothing was published.
async fn commit_above(
    holder: &Holder<'_>,
    before: &Timeline,
    chunks: &[Interval],
    version: &str,
    segments: Vec<Value>,
) -> Result<Commit> {
    if let Some(newer) =
        chunks.iter().filter_map(|&chunk| before.newest_version(chunk)).find(|&newest| newest >= version)
    {
        return Err(Error::data(format!(
            "Druid has segments of version {newer}, which would hide the new version {version}"
        ))
        .note("Check the Overlord's clock, or mark those segments unused."));
    }
    let mut unknown = match holder.commit(&segments).await {
        Commit::Unknown(error) if error.kind == Kind::Usage => return Err(error),
        Commit::Unknown(error) => error,
        certain => return Ok(certain),
    };
    // The first commit may still land. So only the very same one is sent again, and a refusal proves nothing.
    for attempt in 1..COMMIT_TRIES {
        tokio::time::sleep(BETWEEN_TRIES * attempt).await;
        let listed = holder.druid.timeline(chunks[0]).await;
        if listed.is_ok_and(|timeline| timeline.segments.iter().any(|segment| segment.version == version)) {
            return Ok(Commit::Done);
        }
        match holder.commit(&segments).await {
            Commit::Done => return Ok(Commit::Done),
            Commit::Unknown(error) => unknown = error,
            Commit::Refused(_) => {}
        }
    }
    Ok(Commit::Unknown(unknown.context("whether Druid took the new segments is not known").note("Run again.")))
}

/// Druid's deep storage, if its settings show that ours is not within it.
fn other_deep_storage(properties: &Value, ours: &Address) -> Option<String> {
    let setting = |name: &str| properties[format!("druid.storage.{name}")].as_str();
    let resolved = |path: &Path| {
        path.ancestors().find_map(|top| Some(top.canonicalize().ok()?.join(path.strip_prefix(top).ok()?)))
    };
    match (setting("type")?, ours) {
        ("s3", Address::Object { bucket, .. }) if setting("bucket").is_none_or(|theirs| theirs == bucket) => None,
        ("s3", _) => Some(format!("in s3://{}", setting("bucket").unwrap_or("BUCKET"))),
        ("local", Address::Path(path)) => {
            // A relative folder depends on where Druid was started, which cannot be seen from here.
            let theirs = Some(Path::new(setting("storageDirectory")?)).filter(|theirs| theirs.is_absolute())?;
            (!resolved(path)?.starts_with(resolved(theirs)?)).then(|| theirs.display().to_string())
        }
        ("local", _) => Some(format!("the folder {}", setting("storageDirectory").unwrap_or_default())),
        (other, _) => Some(format!("of type {other}, which the direct engine cannot write")),
    }
}
