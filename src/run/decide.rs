//! Decides what each staged chunk needs, and refuses a load that would lose too much.

use std::collections::HashMap;

use super::Run;
use super::report::{Done, Ending};
use super::session::Session;
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::Mode;
use crate::ledger::Ledger;
use crate::stage;
use crate::target::Survey;
use crate::version::{Cause, Staged, Version};

pub struct Decisions {
    /// The chunks that need no publishing.
    pub done: Vec<Done>,
    pub changes: Vec<Change>,
    pub before: Survey,
}

/// A version to publish.
pub struct Change {
    pub version: Version,
    /// The version that Druid serves now, if it is one of ours.
    pub previous: Option<Version>,
    /// Whether an earlier run has published it already, so that it needs only to be verified.
    pub has_landed: bool,
}

impl Decisions {
    /// Nothing is decided yet. Also gives the current versions of these chunks.
    pub(super) async fn begin(
        run: &Run<'_>,
        ledger: &Ledger,
        chunks: &[Interval],
    ) -> Result<(Self, HashMap<Interval, Version>)> {
        let (before, current) = tokio::try_join!(run.target.survey(chunks), ledger.current(chunks))?;
        Ok((Self { done: Vec::new(), changes: Vec::new(), before }, current))
    }

    /// Has this version take the place of whatever is served.
    pub fn put(&mut self, ledger: &Ledger, mut version: Version, current: Option<Version>) {
        let chunk = version.chunk();
        if version.staged.rows() == 0 && !self.before.has_rows(chunk) {
            return self.done.push(Done { chunk, ending: Ending::Published(version) });
        }
        if ledger.is_settled(chunk) && current.as_ref().is_none_or(|current| self.before.is_overwritten(current)) {
            version.replaced = self.before.segments(chunk);
        }
        let previous = current.filter(|current| ledger.is_settled(chunk) && self.before.descends_from(current));
        self.changes.push(Change { version, previous, has_landed: false });
    }
}

impl Run<'_> {
    pub(super) async fn decide(
        &self,
        Session { ledger, rules, .. }: &Session,
        staged: Vec<Staged>,
    ) -> Result<Decisions> {
        let staged = self.without_held(ledger, staged).await;
        let chunks: Vec<Interval> = staged.iter().map(|staged| staged.chunk).collect();
        let (mut decisions, mut current) = Decisions::begin(self, ledger, &chunks).await?;

        let has_loaded = || ledger.chunks().any(|(_, chunk)| chunk.current.is_some_and(|current| current.rows > 0));
        if decisions.before.is_missing && self.job.mode == Mode::Upsert && self.named.is_empty() && has_loaded() {
            return Err(Error::data(
                "the table that earlier runs loaded is gone, and changes alone would not bring it back",
            )
            .note("Check the target's URL. To build the table again, run `ingest --interval` over all its time."));
        }

        // After a task that nobody verified, equal figures do not show which version Druid serves.
        let alike = staged.iter().filter(|staged| !self.options.force && ledger.is_settled(staged.chunk));
        let alike =
            alike.filter_map(|staged| current.get(&staged.chunk).filter(|current| current.staged.loads_like(staged)));
        let differences = self.target.differences(&decisions.before, &alike.collect::<Vec<_>>()).await?;

        for staged in staged {
            let (chunk, current) = (staged.chunk, current.remove(&staged.chunk));
            let is_served = differences.get(&chunk).is_some_and(Vec::is_empty);
            let version = Version::new(ledger.next_number(chunk), Cause::Load, staged);
            let ending = match current {
                _ if rules.discarding(chunk, chrono::Utc::now()).is_some() => self.expire(version, current),
                Some(current) if is_served && current.staged.digest == version.staged.digest => {
                    Ending::Unchanged(current)
                }
                // Only something that Druid does not see has changed.
                Some(current) if is_served => Ending::Stored(Version { mark: current.mark, ..version }),
                None if version.staged.rows() == 0 && !decisions.before.has_rows(chunk) => Ending::Empty,
                current => {
                    self.guard(ledger, &version.staged, current.as_ref(), &decisions.before)?;
                    if self.erases_for_good(ledger, &decisions.before, chunk, current.as_ref()) {
                        self.warn(&format!(
                            "{} has rows that segmill did not load, and no rollback brings them back",
                            chunk.brief()
                        ));
                    }
                    decisions.put(ledger, version, current);
                    continue;
                }
            };
            decisions.done.push(Done { chunk, ending });
        }
        Ok(decisions)
    }

    /// Druid keeps another loader's segments when they are replaced. A table keeps nothing.
    pub(super) fn erases_for_good(
        &self,
        ledger: &Ledger,
        before: &Survey,
        chunk: Interval,
        current: Option<&Version>,
    ) -> bool {
        self.job.table().is_some()
            && before.has_rows(chunk)
            && ledger.is_settled(chunk)
            && current.is_none_or(|current| before.is_overwritten(current))
    }

    /// A chunk that was rolled back or deleted is loaded only by name.
    async fn without_held(&self, ledger: &Ledger, staged: Vec<Staged>) -> Vec<Staged> {
        let is_skipped =
            |staged: &Staged| ledger.is_held(staged.chunk) && self.named.binary_search(&staged.chunk).is_err();
        let (held, free): (Vec<Staged>, Vec<Staged>) = staged.into_iter().partition(is_skipped);
        for Staged { chunk, figures, .. } in &held {
            self.warn(&format!(
                "{0} is held, so {1} rows were not loaded; `ingest --interval {0}` releases it",
                chunk.brief(),
                figures.rows
            ));
        }
        self.discard_files(held.iter().map(|staged| staged.chunk)).await;
        free
    }

    /// An upsert keeps the rows for a while all the same, so that their keys stay known.
    pub(super) fn expire(&self, version: Version, current: Option<Version>) -> Ending {
        let rows = version.staged.rows();
        let version = match current {
            _ if self.job.mode == Mode::Upsert => Some(version),
            Some(current) if current.cause == Cause::Expiry => None,
            _ => Some(Version::new(version.number, Cause::Expiry, stage::empty(self.job, version.chunk()))),
        };
        Ending::Expired { rows, version }
    }

    fn guard(&self, ledger: &Ledger, staged: &Staged, current: Option<&Version>, before: &Survey) -> Result<()> {
        let chunk = staged.chunk;
        // An upsert's deletes and moves are meant, and it names chunks only to repair them.
        if self.job.mode != Mode::Upsert || self.named.binary_search(&chunk).is_ok() {
            return self.guard_shrink(staged, current, before);
        }
        if ledger.is_settled(chunk) && current.is_some_and(|current| before.is_overwritten(current)) {
            return Err(Error::data(format!(
                "something else has loaded or changed rows of {chunk}, which this upsert would undo"
            ))
            .note(format!("To undo that, run `ingest --interval {chunk}` first.")));
        }
        Ok(())
    }

    /// A lagging replica or a broken query looks just like rows that were deleted.
    fn guard_shrink(&self, staged: &Staged, current: Option<&Version>, before: &Survey) -> Result<()> {
        let (chunk, rows) = (staged.chunk, staged.rows_before_shaping());
        if self.options.allow_shrink {
            return Ok(());
        }
        let had =
            current.map(|current| current.staged.rows_before_shaping()).max(before.rows(chunk)).ok_or_else(|| {
                Error::unavailable(format!(
                    "Druid has segments in {chunk} that it does not serve, so their rows cannot be counted"
                ))
                .note("Run again once they are loaded, or pass --allow-shrink.")
            })?;
        let lost = had.saturating_sub(rows) as f64 / had.max(1) as f64;
        if lost > self.job.max_shrink {
            let (lost, limit) = (lost * 100.0, self.job.max_shrink);
            return Err(Error::data(format!(
                "{chunk} would shrink from {had} rows to {rows}, by {lost:.0}%, which is more than max_shrink = {limit}"
            ))
            .note("Check the source. If those rows are really gone, pass --allow-shrink."));
        }
        Ok(())
    }
}
