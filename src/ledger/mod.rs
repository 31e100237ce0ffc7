//! One numbered, create-only log for each datasource. It is all the state there is.

mod lease;
mod record;
mod shards;
mod state;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use chrono::{DateTime, Utc};
use futures::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use lease::{Holder, Lease, Terms, holders};
pub use record::{Duty, Entry, Event, Outline, OutlinedColumn, Plan, Quiet, Record};
pub use shards::{Basis, Shard};
use state::State;
pub use state::{Chunk, Debt, Kept, Undoable};

use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::store::{Address, PARALLEL_REQUESTS, Store};
use crate::version::{Feed, Version};

const FORMAT: u32 = 2;
const RECORDS_PER_CHECKPOINT: u64 = 32;

pub struct Ledger {
    store: Store,
    home: String,
    state: State,
    /// The runs that were fenced since it was opened.
    fenced: HashSet<String>,
}

#[derive(Serialize)]
struct Stamped<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

impl Ledger {
    /// Reads the newest checkpoint and the records after it.
    pub async fn open(store: &Store, home: &str) -> Result<Self> {
        let mut ledger = Self::unread(store, home);
        if let Some((key, _)) = ledger.newest_checkpoint().await? {
            ledger.state = ledger.read(key).await?;
        }
        ledger.catch_up().await.map(|()| ledger)
    }

    /// What [`Self::quiet`] would give, from the last record alone.
    pub async fn peek_quiet(store: &Store, home: &str) -> Result<Option<Quiet>> {
        let ledger = Self::unread(store, home);
        let last = ledger.last_record(ledger.newest_checkpoint().await?.map_or(0, |(_, records)| records)).await?;
        Ok(match ledger.read_records((last > 0).then_some(last)).await?.remove(&last) {
            Some(Record { event: Event::Quiet(quiet), .. }) if quiet.after + 1 == last => Some(quiet),
            _ => None,
        })
    }

    fn unread(store: &Store, home: &str) -> Self {
        Self { store: store.clone(), home: home.to_owned(), state: State::default(), fenced: HashSet::new() }
    }

    pub fn records(&self) -> u64 {
        self.state.records
    }

    pub fn chunks(&self) -> impl Iterator<Item = (Interval, &Chunk)> {
        self.state.chunks.iter().map(|(&interval, chunk)| (interval, chunk))
    }

    pub fn chunk(&self, chunk: Interval) -> Option<&Chunk> {
        self.state.chunks.get(&chunk)
    }

    pub fn is_held(&self, chunk: Interval) -> bool {
        self.chunk(chunk).is_some_and(|chunk| chunk.is_held)
    }

    /// Whether no task may have changed the chunk since its current version was verified.
    pub fn is_settled(&self, chunk: Interval) -> bool {
        self.chunk(chunk).is_none_or(|chunk| chunk.open_tasks.is_empty())
    }

    pub fn next_number(&self, chunk: Interval) -> u32 {
        self.chunk(chunk).map_or(0, |chunk| chunk.versions) + 1
    }

    pub fn feed(&self) -> Option<&Feed> {
        self.state.feed.as_ref().map(|(_, feed)| feed)
    }

    /// An upsert's runs that can still be rolled back, oldest first.
    pub fn runs(&self) -> &[Undoable] {
        &self.state.runs
    }

    pub fn is_paused(&self) -> bool {
        self.state.is_paused
    }

    pub fn outline(&self) -> Option<&Outline> {
        self.state.outline.as_ref()
    }

    pub fn owes(&self) -> bool {
        !self.state.owed.is_empty()
    }

    pub fn quiet(&self) -> Option<&Quiet> {
        self.state.quiet.as_ref()
    }

    pub fn owed(&self, duty: Duty) -> Option<Debt> {
        self.state.owed.get(&duty).copied()
    }

    /// The current version of each of these chunks that has one.
    pub async fn current(&self, chunks: &[Interval]) -> Result<HashMap<Interval, Version>> {
        let wanted = chunks.iter().filter_map(|&chunk| Some((chunk, self.chunk(chunk)?.current?)));
        let current = |(_, version): (_, Version)| {
            (version.chunk(), Version { is_held: self.is_held(version.chunk()), ..version })
        };
        Ok(self.versions(wanted).await?.into_iter().map(current).collect())
    }

    /// Each of these versions in full, with its time, in the order of their records.
    pub async fn versions(
        &self,
        wanted: impl Iterator<Item = (Interval, Kept)>,
    ) -> Result<Vec<(DateTime<Utc>, Version)>> {
        let wanted: BTreeSet<(u64, Interval)> = wanted.map(|(chunk, kept)| (kept.record, chunk)).collect();
        let mut versions = Vec::new();
        for (number, Record { at, event, .. }) in self.read_records(wanted.iter().map(|&(number, _)| number)).await? {
            let found = event.versions().filter(|version| wanted.contains(&(number, version.chunk())));
            versions.extend(found.map(|version| (at, version.clone())));
        }
        Ok(versions)
    }

    /// Appends a record, unless the run has been fenced: its rows could be the older ones.
    pub async fn append(&mut self, run: &str, at: DateTime<Utc>, event: Event) -> Result<()> {
        let record = Record { run: run.to_owned(), at, event };
        let bytes = stamp(&record)?;
        loop {
            self.refuse_fenced(run)?;
            if self.store.create(&self.record_key(self.state.records + 1), bytes.clone()).await? {
                break;
            }
            self.catch_up_to(self.last_record(self.state.records + 1).await?).await?;
        }
        self.state.apply(&record);
        if self.state.records.is_multiple_of(RECORDS_PER_CHECKPOINT) {
            // Names count down, so that the newest is listed first. Without one, opening only reads more records.
            let key = format!("{}/checkpoints/{}", self.home, record_name(u64::MAX - self.state.records));
            self.store.create(&key, stamp(&self.state)?).await.ok();
        }
        Ok(())
    }

    /// Fails if another run has taken this one's lease.
    pub async fn check_unfenced(&mut self, run: &str) -> Result<()> {
        self.catch_up().await?;
        self.refuse_fenced(run)
    }

    fn refuse_fenced(&self, run: &str) -> Result<()> {
        let lost = || Error::busy("this run stalled past its lease, and another run took over: let that one finish");
        if self.fenced.contains(run) { Err(lost()) } else { Ok(()) }
    }

    pub async fn catch_up(&mut self) -> Result<()> {
        self.catch_up_to(self.last_record(self.state.records).await?).await
    }

    async fn catch_up_to(&mut self, last: u64) -> Result<()> {
        for record in self.read_records(self.state.records + 1..=last).await?.values() {
            if let Event::Fence(runs) = &record.event {
                self.fenced.extend(runs.iter().cloned());
            }
            self.state.apply(record);
        }
        Ok(())
    }

    /// Its key, and the number of records that it sums up.
    async fn newest_checkpoint(&self) -> Result<Option<(String, u64)>> {
        let folder = format!("{}/checkpoints", self.home);
        let names = self.store.list(&folder, "", 1).await?;
        Ok(names.first().and_then(|name| Some((format!("{folder}/{name}"), u64::MAX - number_of(name)?))))
    }

    /// The checkpoints that a run which is opening the ledger now could not be reading.
    pub async fn old_checkpoints(&self) -> Result<Vec<String>> {
        let folder = format!("{}/checkpoints", self.home);
        Ok(self
            .store
            .list(&folder, "", usize::MAX)
            .await?
            .iter()
            .skip(3)
            .map(|name| format!("{folder}/{name}"))
            .collect())
    }

    async fn last_record(&self, at_least: u64) -> Result<u64> {
        let names = self.store.list(&format!("{}/ledger", self.home), &record_name(at_least), usize::MAX).await?;
        Ok(names.iter().filter_map(|name| number_of(name)).fold(at_least, u64::max))
    }

    pub async fn read_records(&self, numbers: impl IntoIterator<Item = u64>) -> Result<BTreeMap<u64, Record>> {
        let read = async |number| Ok((number, self.read(self.record_key(number)).await?));
        stream::iter(BTreeSet::from_iter(numbers)).map(read).buffer_unordered(PARALLEL_REQUESTS).try_collect().await
    }

    async fn read<T: DeserializeOwned>(&self, key: String) -> Result<T> {
        let address = self.store.address(&key);
        let missing = || Error::data(format!("the ledger's {address} is missing: restore it from a backup"));
        unstamp(&self.store.get(&key).await?.ok_or_else(missing)?, &address)
    }

    fn record_key(&self, number: u64) -> String {
        format!("{}/ledger/{}", self.home, record_name(number))
    }
}

fn record_name(number: u64) -> String {
    format!("{number:020}.json")
}

fn number_of(name: &str) -> Option<u64> {
    name.strip_suffix(".json")?.parse().ok()
}

fn unstamp<T: DeserializeOwned>(bytes: &[u8], address: &Address) -> Result<T> {
    let unreadable =
        |error| Error::data(format!("the ledger's {address} cannot be read ({error}): restore it from a backup"));
    #[derive(Deserialize)]
    struct Stamp {
        format: u32,
    }
    let Stamp { format } = serde_json::from_slice(bytes).map_err(unreadable)?;
    if format != FORMAT {
        let remedy = if format > FORMAT { "upgrade it" } else { "use a new store, and `adopt` what is loaded" };
        return Err(Error::usage(format!(
            "{address} has ledger format {format}, and this segmill reads {FORMAT}: {remedy}"
        )));
    }
    serde_json::from_slice(bytes).map_err(unreadable)
}

fn stamp(content: &impl Serialize) -> Result<bytes::Bytes> {
    serde_json::to_vec(&Stamped { format: FORMAT, content }).map(Into::into).map_err(Error::bug)
}
