//! What each `stage` leaves on the store for `publish`.

use chrono::{DateTime, Utc};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::{Ledger, stamp};
use crate::error::Result;
use crate::interval::Interval;
use crate::store::PARALLEL_REQUESTS;
use crate::version::Staged;

#[derive(Serialize, Deserialize)]
pub struct Shard {
    /// As `--run` gave it.
    pub run: String,
    /// Counts from one.
    pub number: u32,
    pub count: u32,
    pub fingerprint: String,
    /// When it began to read, by the real clock and by `--now`.
    pub attempt: DateTime<Utc>,
    pub began: DateTime<Utc>,
    /// Each chunk's rows, and how the chunk stood before they were read.
    pub chunks: Vec<(Staged, Basis)>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Basis {
    versions: u32,
    read_at: Option<DateTime<Utc>>,
}

impl Ledger {
    pub fn basis(&self, chunk: Interval) -> Basis {
        self.chunk(chunk)
            .map_or_else(Basis::default, |chunk| Basis { versions: chunk.versions, read_at: chunk.read_at })
    }

    /// `attempt` is the id of the process's own run, so that a retry does not clash.
    pub async fn add_shard(&self, attempt: &str, shard: &Shard) -> Result<()> {
        self.store
            .create(&format!("{}{attempt}.json", self.shard_folder(Some(&shard.run))), stamp(shard)?)
            .await
            .map(drop)
    }

    /// Every attempt at every shard, with its key: of one run, or of all.
    pub async fn shards(&self, run: Option<&str>) -> Result<Vec<(String, Shard)>> {
        let mut objects = self.store.objects(&self.shard_folder(run)).await?;
        objects.retain(|object| object.key.ends_with(".json"));
        let read = async |key: String| Ok((key.clone(), self.read(key).await?));
        stream::iter(objects).map(|object| read(object.key)).buffer_unordered(PARALLEL_REQUESTS).try_collect().await
    }

    /// A scheduler's run ids have characters that keys should not.
    fn shard_folder(&self, run: Option<&str>) -> String {
        let run = run.map(|run| format!("{:032x}/", xxh3_128(run.as_bytes())));
        format!("{}/shards/{}", self.home, run.unwrap_or_default())
    }
}
