//! An upsert's memory: checking that it still describes the datasource, and rebuilding its key index.

use tokio::task::block_in_place;

use super::Run;
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::ledger::{Entry, Ledger};
use crate::merge::{LEAF_BYTES, Map, Origin};
use crate::version::{Feed, Staged};

impl Run<'_> {
    /// The feed, with a key index that covers every row that Druid has.
    pub(super) async fn feed(&self, ledger: &mut Ledger) -> Result<Feed> {
        let feed = self.stored_feed(ledger)?;
        if let Some(unknown) = self.target.holding_rows(&self.unknown_time(ledger)).await?.first() {
            return Err(Error::data(format!(
                "the target has rows in {unknown} that segmill did not load, so their keys are not known"
            ))
            .note("Run `segmill adopt` on this job to take them over."));
        }
        if feed.is_indexed {
            return Ok(feed);
        }
        let feed = self.reindex(ledger, feed, &[]).await?;
        self.commit(ledger, vec![Entry::Feed(feed.clone())]).await?;
        Ok(feed)
    }

    /// The ledger's feed, unless the job has changed in a way that would make it wrong.
    pub(super) fn stored_feed(&self, ledger: &Ledger) -> Result<Feed> {
        let columns = |positions: &[usize]| {
            let column = |&position: &usize| {
                format!(
                    "{} {}",
                    self.job.schema.columns[position].field().name,
                    self.job.schema.columns[position].pinned
                )
            };
            positions.iter().map(column).collect::<Vec<_>>().join(", ")
        };
        let calendar = self.job.calendar;
        let (key, latest_by) = (columns(&self.job.key), columns(&self.job.latest_by));
        let keyed_by = format!(
            "key [{key}], latest_by [{latest_by}], time {}, {:?} in {}",
            if self.job.schema.has_time { columns(&[0]) } else { "none".to_owned() },
            calendar.granularity,
            calendar.zone
        );
        let is_in_use = ledger.chunks().any(|(_, chunk)| chunk.current.is_some());
        match ledger.feed() {
            Some(feed) if feed.keyed_by == keyed_by => Ok(feed.clone()),
            Some(feed) if is_in_use => Err(Error::usage(format!(
                "the datasource was built with {}, and the job now has {keyed_by}",
                feed.keyed_by
            ))
            .note("Change the job back, or load it into a new datasource.")),
            _ => Ok(Feed { keyed_by, ..Feed::default() }),
        }
    }

    /// The time in which the ledger accounts for nothing.
    pub(super) fn unknown_time(&self, ledger: &Ledger) -> Vec<Interval> {
        // With an index, an unverified chunk is an upsert's own, since that began by finding no other rows there.
        let is_indexed = ledger.feed().is_some_and(|feed| feed.is_indexed);
        let known = ledger
            .chunks()
            .filter(|(_, chunk)| chunk.current.is_some() || (is_indexed && !chunk.open_tasks.is_empty()));
        Interval::ALL.without(&Interval::union(known.map(|(chunk, _)| chunk)))
    }

    /// Builds the key index anew from every current version, and from some that are about to be.
    pub(super) async fn reindex(&self, ledger: &Ledger, feed: Feed, more: &[Staged]) -> Result<Feed> {
        let chunks: Vec<Interval> =
            ledger.chunks().filter(|(_, chunk)| chunk.current.is_some()).map(|(chunk, _)| chunk).collect();
        self.refuse_other_calendar(ledger)?;
        let feed = block_in_place(|| {
            let (merge, current) = (self.new_merge(), self.mergeable(ledger, &chunks)?);
            merge.take(self.read_back(current.values().map(|version| &version.staged).chain(more)), Origin::Stored)?;
            let mut locations = self.locations(&Feed::default())?;
            merge.index(locations.as_mut())?;
            Ok::<_, Error>(Feed {
                locations: locations.map(Map::finish).transpose()?.flatten(),
                is_indexed: true,
                ..feed
            })
        })?;
        self.uploads.flush().await.map(|()| feed)
    }

    pub(super) fn refuse_other_calendar(&self, ledger: &Ledger) -> Result<()> {
        let mut loaded = ledger.chunks().filter(|(_, chunk)| chunk.current.is_some()).map(|(chunk, _)| chunk);
        match loaded.find(|&chunk| self.job.calendar.chunk_at(chunk.start) != Some(chunk)) {
            Some(odd) => Err(Error::usage(format!("the ledger has the chunk {odd}, which is not one of this job's"))
                .note("Use the granularity, zone and time of day of `start` that it was loaded with, or load a new datasource and switch to it.")),
            None => Ok(()),
        }
    }

    /// None when the time is part of the key, and so says where a key is. It blocks.
    pub(super) fn locations(&self, feed: &Feed) -> Result<Option<Map<'_>>> {
        (self.job.schema.has_time && !self.job.key.contains(&0)).then(|| self.map(&feed.locations)).transpose()
    }

    /// It blocks.
    pub(super) fn map(&self, root: &Option<String>) -> Result<Map<'_>> {
        Map::open(&self.uploads, format!("{}/index/{}/", self.job.home(), self.id), root.as_ref(), LEAF_BYTES)
    }
}
