//! Merges changes into the staged rows of the chunks that they touch.

use std::collections::{BTreeSet, HashMap};

use tokio::runtime::Handle;
use tokio::task::block_in_place;

use super::{Prepared, Run};
use crate::error::{Error, Result};
use crate::interval::{Interval, MAX_CHUNKS, too_many_chunks};
use crate::ledger::Ledger;
use crate::merge::{KeyFilter, Maps, Merge, Origin, Provenance};
use crate::schema::Type;
use crate::source::Scope;
use crate::threads;
use crate::transform::{Drain, Flow};
use crate::version::{Feed, Staged, Version};

impl Run<'_> {
    /// A new version of each touched chunk, and the feed that goes with them.
    pub(super) async fn stage_upsert(&self, ledger: &mut Ledger) -> Result<Prepared> {
        let mut feed = self.feed(ledger).await?;
        let staged = block_in_place(|| self.merge(ledger, &mut feed))?;
        self.uploads.flush().await?;
        Ok(Prepared { staged, feed: Some(feed), clustered: None })
    }

    fn merge(&self, ledger: &Ledger, feed: &mut Feed) -> Result<Vec<Staged>> {
        let merge = self.new_merge();
        // With files, the staged rows are the truth, so a repair has nothing to read.
        let repaired = if self.job.sources.iter().any(|source| source.sql().is_some()) { &self.named[..] } else { &[] };
        if self.named.is_empty() {
            self.read_changes(&merge, feed)?;
        } else if !repaired.is_empty() {
            self.read_repair(&merge, ledger, feed)?;
        }

        // With nothing loaded, there are no rows to find, and so no need to go through the keys twice.
        let is_first = ledger.chunks().all(|(_, chunk)| chunk.current.is_none());
        let (starts, filter) = (!is_first).then(|| merge.touched(self.locations(feed)?)).transpose()?.unzip();
        // What a failed run may have published is put right too.
        let unverified = ledger.chunks().filter(|(_, chunk)| !chunk.open_tasks.is_empty()).map(|(chunk, _)| chunk);
        let touched = starts.into_iter().flatten().filter_map(|start| self.job.calendar.chunk_at(start));
        let touched: Vec<Interval> =
            touched.chain(unverified).chain(self.named.iter().copied()).collect::<BTreeSet<_>>().into_iter().collect();
        if touched.len() > MAX_CHUNKS {
            return Err(too_many_chunks());
        }
        let unread: Vec<Interval> =
            touched.iter().copied().filter(|chunk| repaired.binary_search(chunk).is_err()).collect();
        let current = self.mergeable(ledger, &unread)?;

        let rows = Flow::new(threads::count(), |drain| {
            if let Some(filter) = filter {
                self.sift(&current, &filter, &merge, drain)?;
            }
            let mut maps = Maps { locations: self.locations(feed)?, deleted: self.map(&feed.deleted)? };
            let winners = merge.settle(Some(&mut maps))?;
            feed.locations = maps.locations.map(|locations| locations.finish()).transpose()?.flatten();
            feed.deleted = maps.deleted.finish()?;
            if winners.updates_of_unknown_keys > 0 {
                self.warn(&format!(
                    "{} updates were of unknown keys, and were taken as inserts. If a key was changed at the source, \
                     its old row is still here; only a delete or a reload removes it",
                    winners.updates_of_unknown_keys
                ));
            }
            winners.flow().drain(drain)
        });
        self.stage(&touched, rows)
    }

    /// Sends the staged rows that changes may affect to the merge, and all the others straight on.
    fn sift(
        &self,
        current: &HashMap<Interval, Version>,
        filter: &KeyFilter,
        merge: &Merge,
        drain: Drain,
    ) -> Result<()> {
        self.read_back(current.values().map(|version| &version.staged)).drain(|pour| {
            merge.write(|writer| {
                drain(&mut |sink| {
                    pour(&mut |stored| {
                        let may_change = filter.may_change(&stored);
                        writer.push(&stored.filter(&may_change)?, Origin::Stored, &Provenance::default())?;
                        sink(stored.filter(&!&may_change)?)
                    })
                })
            })
        })
    }

    /// Reads the named chunks from the database and from their staged files, and looks up the keys that differ.
    fn read_repair(&self, merge: &Merge, ledger: &Ledger, feed: &Feed) -> Result<()> {
        self.read_into(merge, self.open(Scope::Chunks(&self.named))?, Origin::Repair, None)?;
        // Only their keys matter here, so a retyped column is no obstacle.
        let current = Handle::current().block_on(ledger.current(&self.named))?;
        merge.take(self.read_back(current.values().map(|version| &version.staged)), Origin::Suspect)?;

        let (Some(locations), Some(repaired)) = (self.locations(feed)?, Interval::span(self.named.iter().copied()))
        else {
            return Ok(());
        };
        let unsettled = merge.unsettled(repaired, locations)?;
        if unsettled.is_empty() {
            return Ok(());
        }
        let schema = &self.job.schema;
        let column = self
            .job
            .key
            .iter()
            .copied()
            .find(|&column| matches!(schema.columns[column].pinned, Type::Long | Type::String));
        let values = column.map(|column| unsettled.values(schema.fields_of(column).start)).unwrap_or_default();
        let scope = column.map_or(Scope::All, |column| Scope::Keys { column, values: &values });
        self.read_into(merge, self.open(scope)?, Origin::Repair, Some(&unsettled))
    }

    /// The current versions of these chunks, unless reading them as the job's fields would lose a column.
    pub(super) fn mergeable(&self, ledger: &Ledger, chunks: &[Interval]) -> Result<HashMap<Interval, Version>> {
        let current = Handle::current().block_on(ledger.current(chunks))?;
        match current.values().find_map(|version| Some((version.chunk(), version.staged.outdated_field(&self.job.schema)?))) {
            Some((chunk, field)) => Err(Error::usage(format!("the rows of {chunk} have the field `{}`, which the job has retyped, so a merge would lose it", field.name))
                .note("Reload the chunk from its database with `ingest --interval`, pin the column as before, or load a new datasource.")),
            None => Ok(current),
        }
    }
}
