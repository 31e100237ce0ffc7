//! Who may write which chunks. One object lists every holder, and changes only by conditional PUT.
//!
//! Clocks decide when a lease may be taken over, and the ledger makes that safe: the new holder first records a fence,
//! after which the old one can record nothing, and so can submit nothing.

use std::time::{Duration, Instant};

use bytes::Bytes;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;

use super::{Event, Ledger, stamp, unstamp};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::store::{Store, Tagged};

const RENEWALS_PER_LEASE: u32 = 4;
/// Each lost race is another run's success, so only a store that misbehaves makes a run lose this many.
const MOST_RACES: u32 = 200;
const PATIENCE_WITH_BRIEF_HOLDERS: Duration = Duration::from_mins(10);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Holder {
    pub run: String,
    /// In order and apart. With none, it only shows that the run's files are in use.
    pub spans: Vec<Interval>,
    until: DateTime<Utc>,
    is_brief: bool,
    /// The machine, and the process on it.
    process: Option<(String, u32)>,
}

#[derive(Default, Serialize, Deserialize)]
struct Holders {
    holders: Vec<Holder>,
    /// A store's tag is a hash of the content, so no content may come twice.
    changes: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Terms {
    /// Take those of the chunks that are free, where otherwise any that is held is an error.
    pub takes_any: bool,
    /// Others should wait for this run rather than give up.
    pub is_brief: bool,
}

pub struct Lease {
    pub chunks: Vec<Interval>,
    table: Table,
    run: String,
    renewer: JoinHandle<()>,
}

/// Every run that holds a lease, or held one and has not been fenced.
pub async fn holders(store: &Store, home: &str) -> Result<Vec<Holder>> {
    Ok(Table::new(store, home).read().await?.1.holders)
}

impl Holder {
    pub fn is_live(&self) -> bool {
        let has_ended = |(machine, id): &(String, u32)| {
            this_machine().as_ref() == Some(machine) && !std::path::Path::new(&format!("/proc/{id}")).exists()
        };
        Utc::now() < self.until && !self.process.as_ref().is_some_and(has_ended)
    }

    pub fn holds(&self, chunk: Interval) -> bool {
        chunk.without(&self.spans) != [chunk]
    }
}

/// Names this boot and its set of process ids.
fn this_machine() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/pid").ok()?.display()))
}

impl Ledger {
    /// Afterwards the ledger has all that earlier holders recorded.
    pub async fn lease(&mut self, run: &str, wanted: &[Interval], length: Duration, terms: Terms) -> Result<Lease> {
        let (table, started) = (Table::new(&self.store, &self.home), Instant::now());
        let mut races = 0..MOST_RACES;
        let (chunks, bytes) = loop {
            let (tagged, mut all) = table.read().await?;
            all.holders.retain(|holder| holder.run != run);
            // One that is only late, and in nobody's way, is left alone for an hour.
            let is_in_the_way = |holder: &Holder| wanted.iter().any(|&chunk| holder.holds(chunk));
            let is_gone =
                |holder: &Holder| Utc::now() < holder.until || holder.until + Duration::from_hours(1) < Utc::now();
            let dead =
                all.holders.extract_if(.., |holder| !holder.is_live() && (is_in_the_way(holder) || is_gone(holder)));
            let dead: Vec<String> = dead.map(|holder| holder.run).collect();

            let rivals: Vec<&Holder> = all.holders.iter().filter(|holder| is_in_the_way(holder)).collect();
            if !rivals.is_empty()
                && rivals.iter().all(|rival| rival.is_brief)
                && started.elapsed() < PATIENCE_WITH_BRIEF_HOLDERS
            {
                tokio::time::sleep(Duration::from_millis(200)).await;
                continue;
            }
            if let Some(Holder { run, spans, .. }) = rivals.first().filter(|_| !terms.takes_any) {
                let held = Interval::span(spans.iter().copied()).filter(|&span| span != Interval::ETERNITY);
                return Err(Error::busy(format!(
                    "another run, {run}, holds {}",
                    held.map_or("the datasource".to_owned(), Interval::brief)
                ))
                .note(format!("Let it finish, then run again. If it has crashed, its hold ends within {length:?}.")));
            }
            let chunks: Vec<Interval> =
                wanted.iter().copied().filter(|&chunk| !rivals.iter().any(|rival| rival.holds(chunk))).collect();
            if !dead.is_empty() {
                self.append(run, Utc::now(), Event::Fence(dead)).await?;
            }
            all.holders.push(Holder {
                run: run.to_owned(),
                spans: Interval::union(chunks.iter().copied()),
                until: Utc::now() + length,
                is_brief: terms.is_brief,
                process: this_machine().map(|machine| (machine, std::process::id())),
            });
            if let Some(bytes) = table.write(tagged, all).await? {
                break (chunks, bytes);
            }
            back_off(races.next()).await?;
        };

        let renewer = tokio::spawn(table.clone().renew(run.to_owned(), length));
        let lease = Lease { chunks, table: table.clone(), run: run.to_owned(), renewer };
        match tokio::try_join!(table.store.check_conditions(&table.key, bytes), self.catch_up()) {
            Ok(_) => Ok(lease),
            Err(error) => Err((lease.release().await, error).1),
        }
    }
}

impl Lease {
    /// If this fails, the lease only runs out.
    pub async fn release(self) {
        self.renewer.abort();
        self.table.change(&self.run, |holders, own| drop(holders.remove(own))).await.ok();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewer.abort();
    }
}

#[derive(Clone)]
struct Table {
    store: Store,
    key: String,
}

impl Table {
    fn new(store: &Store, home: &str) -> Self {
        Self { store: store.clone(), key: format!("{home}/leases.json") }
    }

    async fn read(&self) -> Result<(Option<Tagged>, Holders)> {
        let tagged = self.store.get_tagged(&self.key).await?;
        let holders =
            tagged.as_ref().map(|tagged| unstamp(&tagged.bytes, &self.store.address(&self.key))).transpose()?;
        Ok((tagged, holders.unwrap_or_default()))
    }

    /// Gives what was written, unless another run wrote first.
    async fn write(&self, old: Option<Tagged>, new: Holders) -> Result<Option<Bytes>> {
        let bytes = stamp(&Holders { changes: new.changes + 1, ..new })?;
        Ok(self.store.replace(&self.key, old.as_ref(), bytes.clone()).await?.then_some(bytes))
    }

    /// False if the run is no longer listed.
    async fn change(&self, run: &str, change: impl Fn(&mut Vec<Holder>, usize)) -> Result<bool> {
        let mut races = 0..MOST_RACES;
        loop {
            let (tagged, mut all) = self.read().await?;
            let Some(own) = all.holders.iter().position(|holder| holder.run == run) else { return Ok(false) };
            change(&mut all.holders, own);
            if self.write(tagged, all).await?.is_some() {
                return Ok(true);
            }
            back_off(races.next()).await?;
        }
    }

    async fn renew(self, run: String, length: Duration) {
        loop {
            tokio::time::sleep(length / RENEWALS_PER_LEASE).await;
            if self.change(&run, |holders, own| holders[own].until = Utc::now() + length).await == Ok(false) {
                return;
            }
        }
    }
}

async fn back_off(race: Option<u32>) -> Result<()> {
    let race = race.ok_or_else(|| {
        Error::unavailable("the store refuses every change to the leases: check that it honours If-Match")
    })?;
    let millis = getrandom::u32().map_err(Error::bug)? % (10 << race.min(4));
    tokio::time::sleep(Duration::from_millis(millis.into())).await;
    Ok(())
}
