//! One numbered, create-only log for each datasource. It is all the state there is.

mod record;

use std::collections::{BTreeSet, HashMap};

use chrono::{DateTime, Utc};
use futures::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use record::{Chunk, Debt, Duty, Entry, Event};
use record::{Record, State};

use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::store::{PARALLEL_REQUESTS, Store};
use crate::version::{Feed, Version};

const FORMAT: u32 = 1;
const RECORDS_PER_CHECKPOINT: u64 = 32;

pub struct Ledger {
    store: Store,
    datasource: String,
    state: State,
    /// The time that this run acts on.
    claim: Interval,
    /// A part of it on which another run has acted since this ledger was opened.
    contested: Option<Interval>,
}

#[derive(Serialize, Deserialize)]
struct Stamped<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

impl Ledger {
    /// Reads the newest checkpoint and the records after it.
    pub async fn open(store: &Store, datasource: &str, claim: Interval) -> Result<Self> {
        let mut ledger = Self {
            store: store.clone(),
            datasource: datasource.to_owned(),
            state: State::default(),
            claim,
            contested: None,
        };
        let checkpoints = format!("{datasource}/checkpoints");
        if let Some(newest) = store.list(&checkpoints, "", 1).await?.first() {
            ledger.state = ledger.read(format!("{checkpoints}/{newest}")).await?;
        }
        ledger.catch_up().await?;
        ledger.contested = None;
        Ok(ledger)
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

    pub fn feed(&self) -> Option<&Feed> {
        self.state.feed.as_ref()
    }

    pub fn owed(&self, duty: Duty) -> Option<Debt> {
        self.state.owed.get(&duty).copied()
    }

    /// Tasks that may have changed the claimed time, and that no run has verified.
    pub fn open_tasks(&self) -> BTreeSet<String> {
        self.chunks()
            .filter(|(chunk, _)| chunk.overlaps(self.claim))
            .flat_map(|(_, chunk)| chunk.open_tasks.clone())
            .collect()
    }

    /// The current version of each of these chunks that has one.
    pub async fn current(&self, chunks: &[Interval]) -> Result<HashMap<Interval, Version>> {
        let records: HashMap<Interval, u64> =
            chunks.iter().filter_map(|&chunk| Some((chunk, self.chunk(chunk)?.current?.record))).collect();
        let numbers: BTreeSet<u64> = records.values().copied().collect();
        let mut versions = HashMap::new();
        for (&number, record) in numbers.iter().zip(self.read_records(numbers.iter().copied()).await?) {
            let Event::Commit(entries) = record.event else { continue };
            for entry in entries {
                if let Entry::Version(version) = entry
                    && records.get(&version.staged.chunk) == Some(&number)
                {
                    versions.insert(version.staged.chunk, version);
                }
            }
        }
        Ok(versions)
    }

    /// Appends a record, unless another run has acted on the claim meanwhile: this run's rows could be the older ones.
    pub async fn append(&mut self, run: &str, at: DateTime<Utc>, event: Event) -> Result<()> {
        let (acts, record) = (!event.chunks().is_empty(), Record { run: run.to_owned(), at, event });
        let bytes = stamp(&record)?;
        loop {
            if acts {
                self.refuse_contested()?;
            }
            let number = self.state.records + 1;
            if self.store.create(&self.record_key(number), bytes.clone()).await? {
                break;
            }
            self.catch_up_to(number).await?;
        }
        self.state.apply(&record);
        if self.state.records.is_multiple_of(RECORDS_PER_CHECKPOINT) {
            // Names count down, so that the newest is listed first. Without one, opening only reads more records.
            let key = format!("{}/checkpoints/{:020}.json", self.datasource, u64::MAX - self.state.records);
            self.store.create(&key, stamp(&self.state)?).await.ok();
        }
        Ok(())
    }

    /// Fails if another run has acted on this one's claim since the ledger was opened.
    pub async fn check_uncontested(&mut self) -> Result<()> {
        self.catch_up().await?;
        self.refuse_contested()
    }

    fn refuse_contested(&self) -> Result<()> {
        let what =
            |chunk: Interval| if chunk == Interval::ALL { "the datasource".to_owned() } else { chunk.to_string() };
        let busy = |chunk| {
            Error::busy(format!("another run took up {} during this one: let it finish, then run again", what(chunk)))
        };
        self.contested.map(busy).map_or(Ok(()), Err)
    }

    async fn catch_up(&mut self) -> Result<()> {
        let folder = format!("{}/ledger", self.datasource);
        let names = self.store.list(&folder, &record_name(self.state.records), usize::MAX).await?;
        let last = names.iter().filter_map(|name| name.strip_suffix(".json")?.parse().ok()).max();
        self.catch_up_to(last.unwrap_or(0)).await
    }

    async fn catch_up_to(&mut self, last: u64) -> Result<()> {
        for record in self.read_records(self.state.records + 1..=last).await? {
            self.contested =
                self.contested.or(record.event.chunks().into_iter().find(|chunk| chunk.overlaps(self.claim)));
            self.state.apply(&record);
        }
        Ok(())
    }

    async fn read_records(&self, numbers: impl Iterator<Item = u64>) -> Result<Vec<Record>> {
        stream::iter(numbers)
            .map(|number| self.read(self.record_key(number)))
            .buffered(PARALLEL_REQUESTS)
            .try_collect()
            .await
    }

    async fn read<T: DeserializeOwned>(&self, key: String) -> Result<T> {
        let address = self.store.address(&key);
        let damaged = |why: String| Error::data(format!("the ledger's {address} {why}: restore it from a backup"));
        let bytes = self.store.get(&key).await?.ok_or_else(|| damaged("is missing".to_owned()))?;
        let unreadable = |error| damaged(format!("cannot be read ({error})"));
        let Stamped { format, content: () } = serde_json::from_slice(&bytes).map_err(unreadable)?;
        if format > FORMAT {
            return Err(Error::usage(format!(
                "{address} has ledger format {format}, and this segmill reads {FORMAT}: upgrade it"
            )));
        }
        serde_json::from_slice(&bytes).map_err(unreadable)
    }

    fn record_key(&self, number: u64) -> String {
        format!("{}/ledger/{}", self.datasource, record_name(number))
    }
}

fn record_name(number: u64) -> String {
    format!("{number:020}.json")
}

fn stamp(content: &impl Serialize) -> Result<bytes::Bytes> {
    serde_json::to_vec(&Stamped { format: FORMAT, content }).map(Into::into).map_err(Error::bug)
}
