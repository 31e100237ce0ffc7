//! Forgets old versions, and deletes the files that nothing names.
//!
//! It lists the files, then reads the leases, then the ledger. A file's run is then either still at work, or has
//! recorded all that it ever will.

use std::collections::HashSet;
use std::time::Duration;

use serde::Serialize;
use tokio::task::block_in_place;

use super::{Options, Run};
use crate::error::Result;
use crate::interval::Interval;
use crate::job::{Job, Mode};
use crate::ledger::{self, Entry, Ledger, Terms};
use crate::progress::Progress;
use crate::stage;
use crate::store::{Object, Store, Unfinished};
use crate::version::{Cause, Version};

/// The least time that shards wait for their `publish`.
const SHARDS_KEPT: Duration = Duration::from_hours(24);

#[derive(Debug, Default, Serialize)]
pub struct Collected {
    pub versions: usize,
    pub files: usize,
    pub bytes: u64,
    pub uploads: usize,
}

/// Also collects a clustered job's mapping.
pub async fn gc(job: &Job, options: Options, progress: Progress<'_>) -> Result<Collected> {
    let mut collected = Collected::default();
    for job in [job].into_iter().chain(&job.mapping_job()) {
        let run = Run::new(job, &[], options, progress).await?;
        let mut ledger = run.open_ledger().await?;
        collected.versions += run.forget(&mut ledger).await?;
        run.sweep(&mut ledger, &mut collected).await?;
    }
    Ok(collected)
}

/// What was on a store when the sweep began.
struct Listing {
    store: Store,
    files: Vec<Object>,
    uploads: Vec<Unfinished>,
}

impl Run<'_> {
    /// Chunks that another run holds are left for the next time.
    async fn forget(&self, ledger: &mut Ledger) -> Result<usize> {
        let (before, rules) = (self.began - self.job.retain, self.target.check(&[]).await?);
        let old = |ledger: &Ledger, chunk| {
            ledger.chunk(chunk).map_or(0, |state| state.earlier.iter().filter(|(_, at)| *at < before).count())
        };
        // An upsert's staged rows may be the only copy of what its files held.
        let can_reload = self.job.mode != Mode::Upsert || self.job.sources.iter().any(|source| source.sql().is_some());
        let is_dropped = |ledger: &Ledger, chunk: Interval| {
            can_reload
                && chunk.end < self.began.timestamp_millis()
                && rules.discarding(chunk, chrono::Utc::now()).is_some()
                && ledger.chunk(chunk).and_then(|state| state.current).is_some_and(|kept| kept.rows > 0)
        };
        let chunks: Vec<Interval> = ledger
            .chunks()
            .map(|(chunk, _)| chunk)
            .filter(|&chunk| old(ledger, chunk) > 0 || is_dropped(ledger, chunk))
            .collect();

        let lease = ledger.lease(&self.id, &chunks, self.job.lease, Terms { takes_any: true, is_brief: true }).await?;
        let is_planning = ledger.chunks().any(|(_, state)| state.plan.is_some()) && self.job.mode == Mode::Upsert;
        let free = lease
            .chunks
            .iter()
            .copied()
            .filter(|&chunk| !is_planning && ledger.chunk(chunk).is_some_and(|state| state.plan.is_none()));
        let (mut entries, mut forgotten) = (Vec::new(), 0);
        for chunk in free {
            forgotten += old(ledger, chunk);
            entries.push(Entry::Forgotten { chunk, before });
            // Its files then last as long as any superseded ones, in case the rule was a mistake.
            if is_dropped(ledger, chunk) {
                entries.push(Entry::Version(Version::new(
                    ledger.next_number(chunk),
                    Cause::Expiry,
                    stage::empty(self.job, chunk),
                )));
            }
        }
        if entries.iter().any(|entry| matches!(entry, Entry::Version(_))) {
            entries.extend(ledger.feed().cloned().map(Entry::Feed));
        }
        let committed = self.commit(ledger, entries).await;
        lease.release().await;
        committed.map(|()| forgotten)
    }

    async fn sweep(&self, ledger: &mut Ledger, collected: &mut Collected) -> Result<()> {
        let name = &self.job.home();
        let drafts = async || self.store.list(&format!("{name}/drafts"), "", usize::MAX).await;
        let own = Listing::of(&self.store, &[format!("{name}/data/"), format!("{name}/index/")]).await?;
        let mut deep = None;
        if let Some(location) = self.job.druid().and_then(|druid| druid.deep_storage.as_ref())
            && !drafts().await?.is_empty()
        {
            deep = Some(Listing::of(&Store::open(location).await, &[format!("{name}/")]).await?);
        }

        let at_work: HashSet<String> =
            ledger::holders(&self.store, name).await?.into_iter().map(|holder| holder.run).collect();
        let mut abandoned = drafts().await?;
        abandoned.retain(|run| !at_work.contains(run));
        let (old_shards, shards): (Vec<_>, Vec<_>) = ledger
            .shards(None)
            .await?
            .into_iter()
            .partition(|(_, shard)| shard.began + self.job.retain.max(SHARDS_KEPT) < self.began);
        self.store.delete(&old_shards.into_iter().map(|(key, _)| key).collect::<Vec<_>>()).await?;
        ledger.catch_up().await?;
        let mut named = self.named_files(ledger).await?;
        named.extend(
            shards
                .into_iter()
                .flat_map(|(_, shard)| shard.chunks)
                .flat_map(|(staged, _)| staged.files)
                .map(|file| file.key),
        );

        let is_of = |key: &str, is_wanted: &dyn Fn(&str) -> bool| key.split('/').any(is_wanted);
        own.delete(collected, |key| !named.contains(key) && !is_of(key, &|run| at_work.contains(run))).await?;
        if let Some(deep) = deep {
            deep.delete(collected, |key| is_of(key, &|run| abandoned.iter().any(|own| own == run))).await?;
            self.store.delete(&abandoned.iter().map(|run| format!("{name}/drafts/{run}")).collect::<Vec<_>>()).await?;
        }
        self.store.delete(&ledger.old_checkpoints().await?).await
    }

    /// Those of the kept versions, of unfinished plans, and of every feed that a rollback could return to.
    async fn named_files(&self, ledger: &Ledger) -> Result<HashSet<String>> {
        let kept = ledger
            .versions(ledger.chunks().flat_map(|(chunk, state)| state.kept().map(move |kept| (chunk, kept))))
            .await?;
        let plans = ledger.read_records(ledger.chunks().filter_map(|(_, state)| state.plan)).await?;
        let earlier_feeds = ledger.read_records(ledger.runs().iter().filter_map(|run| run.feed_before)).await?;

        let versions =
            kept.iter().map(|(_, version)| version).chain(plans.values().flat_map(|record| record.event.versions()));
        let mut named: HashSet<String> =
            versions.flat_map(|version| &version.staged.files).map(|file| file.key.clone()).collect();
        let feeds =
            plans.values().chain(earlier_feeds.values()).filter_map(|record| record.event.feed()).chain(ledger.feed());
        for root in feeds.flat_map(|feed| [&feed.locations, &feed.deleted, &feed.files]).collect::<HashSet<_>>() {
            named.extend(block_in_place(|| self.map(root))?.objects());
        }
        Ok(named)
    }
}

impl Listing {
    async fn of(store: &Store, prefixes: &[String]) -> Result<Self> {
        let mut listing = Self { store: store.clone(), files: Vec::new(), uploads: Vec::new() };
        for prefix in prefixes {
            listing.files.extend(store.objects(prefix).await?);
            listing.uploads.extend(store.unfinished(prefix).await?);
        }
        Ok(listing)
    }

    async fn delete(mut self, collected: &mut Collected, is_garbage: impl Fn(&str) -> bool) -> Result<()> {
        self.files.retain(|file| is_garbage(&file.key));
        collected.files += self.files.len();
        collected.bytes += self.files.iter().map(|file| file.bytes).sum::<u64>();
        self.store.delete(&self.files.into_iter().map(|file| file.key).collect::<Vec<_>>()).await?;
        for upload in self.uploads.iter().filter(|upload| is_garbage(&upload.key)) {
            self.store.abort(upload).await?;
            collected.uploads += 1;
        }
        Ok(())
    }
}
