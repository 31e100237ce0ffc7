//! Decides what each staged chunk needs, and refuses a load that would lose too much.

use super::Run;
use super::report::{Done, Ending};
use crate::druid::Rules;
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::Mode;
use crate::ledger::Ledger;
use crate::target::Survey;
use crate::version::{Staged, Version};

pub struct Decisions {
    /// The chunks that need no publishing.
    pub done: Vec<Done>,
    pub changes: Vec<Change>,
    pub before: Survey,
}

/// A version to publish.
pub struct Change {
    pub staged: Staged,
    pub number: u32,
    /// The version that Druid serves now, if it is one of ours.
    pub previous: Option<Version>,
}

impl Run<'_> {
    pub(super) async fn decide(&self, ledger: &Ledger, rules: &Rules, staged: Vec<Staged>) -> Result<Decisions> {
        let chunks: Vec<Interval> = staged.iter().map(|staged| staged.chunk).collect();
        let (before, mut current) = tokio::try_join!(self.target.survey(&chunks), ledger.current(&chunks))?;

        // After a task that nobody verified, equal figures do not show which version Druid serves.
        let is_settled = |chunk| ledger.chunk(chunk).is_none_or(|chunk| chunk.open_tasks.is_empty());
        let alike = staged.iter().filter(|staged| !self.options.force && is_settled(staged.chunk));
        let alike =
            alike.filter_map(|staged| current.get(&staged.chunk).filter(|current| current.staged.loads_like(staged)));
        let served = self.target.still_serves(&before, &alike.collect::<Vec<_>>()).await?;

        let (mut done, mut changes) = (Vec::new(), Vec::new());
        for staged in staged {
            let (chunk, current) = (staged.chunk, current.remove(&staged.chunk));
            let number = current.as_ref().map_or(1, |current| current.number + 1);
            let ending = match current {
                // The rows are kept all the same, so that their keys stay known.
                _ if rules.discarding(chunk, chrono::Utc::now()).is_some() => {
                    Ending::Expired(Version { number, druid_version: None, staged })
                }
                Some(current) if served.contains(&chunk) && current.staged.digest == staged.digest => {
                    Ending::Unchanged(current)
                }
                // Only something that Druid does not see has changed.
                Some(current) if served.contains(&chunk) => Ending::Stored(Version { number, staged, ..current }),
                None if staged.rows() == 0 && !before.has_rows(chunk) => Ending::Empty,
                current => {
                    // An upsert's deletes and moves are meant, and it names chunks only to repair them.
                    if self.job.mode != Mode::Upsert || self.named.binary_search(&chunk).is_ok() {
                        self.guard_shrink(&staged, current.as_ref(), &before)?;
                    } else if is_settled(chunk)
                        && current.as_ref().is_some_and(|current| before.is_overwritten(current))
                    {
                        return Err(Error::data(format!(
                            "something else has loaded rows into {chunk}, which this upsert would erase"
                        ))
                        .note(format!("To give them up, run `ingest --interval {chunk}` first.")));
                    }
                    if staged.rows() > 0 || before.has_rows(chunk) {
                        let previous = current.filter(|current| is_settled(chunk) && before.descends_from(current));
                        changes.push(Change { staged, number, previous });
                        continue;
                    }
                    Ending::Published(Version { number, druid_version: None, staged })
                }
            };
            done.push(Done { chunk, ending });
        }
        Ok(Decisions { done, changes, before })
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
