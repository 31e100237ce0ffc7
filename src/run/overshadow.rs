//! Publishing to Druid, which has no transactions: new segments are verified once they are served, and undone if they
//! are certainly wrong.

use super::Run;
use super::decide::Change;
use super::report::{Done, Ending};
use crate::druid::Segment;
use crate::error::{Error, Kind, Result};
use crate::interval::Interval;
use crate::ledger::{Entry, Ledger};
use crate::progress::Event;
use crate::target::{Datasource, Survey, Verdict};
use crate::version::{Staged, Version};

impl Run<'_> {
    /// If the changes `are_one`, a wrong chunk undoes them all.
    pub(super) async fn overshadow(
        &self,
        druid: &Datasource,
        ledger: &mut Ledger,
        before: &Survey,
        changes: Vec<Change>,
        are_one: bool,
    ) -> Result<Vec<Done>> {
        let unsent: Vec<&Staged> =
            changes.iter().filter(|change| !change.has_landed).map(|change| &change.version.staged).collect();
        if !unsent.is_empty() {
            // After a failure, new segments may be ours or another loader's. The task stays open for the next run.
            self.send(druid, ledger, before, &unsent).await?;
        }
        self.step("verifying");
        (self.progress)(Event::Step("waiting for Druid to load the new segments"));
        let mut verdicts =
            druid.verify(before, &Vec::from_iter(changes.iter().map(|change| &change.version.staged))).await?;

        // An upsert's chunks are right only together: a key may have moved from one to another.
        let is_wrong = |verdict: &Verdict| matches!(verdict, Verdict::Mismatch { .. } | Verdict::NeverLoaded(_));
        let undo_all = are_one && verdicts.values().any(is_wrong);
        let verified =
            verdicts.iter().filter(|_| !undo_all).filter(|(_, verdict)| matches!(verdict, Verdict::Verified(_)));
        let retired = async {
            // Had this run stalled, a rollback might have brought another loader's segments back since.
            if changes.iter().any(|change| !change.version.replaced.is_empty()) {
                ledger.check_unfenced(&self.id).await?;
            }
            druid.retire(before, verified.map(|(&chunk, _)| chunk)).await
        };
        if let Err(error) = retired.await {
            self.warn(&format!(
                "the old segments are hidden but still marked used, until the Coordinator retires them: {error}"
            ));
        }
        let mut done = Vec::new();
        for change in changes {
            let chunk = change.version.chunk();
            let failed = |error: Error| Ending::Failed { error, restored: None };
            let ending = match verdicts.remove(&chunk).expect("every version has a verdict") {
                Verdict::Verified(proof) if undo_all => {
                    let error = Error::data(format!("{chunk} was undone with the rest of its upsert"));
                    self.undo(druid, ledger, before, change.previous, proof.segments(), error).await
                }
                Verdict::Verified(proof) => Ending::Published(proof.confirm(change.version)),
                Verdict::NotPublished => failed(self.unread(&change.version.staged)),
                Verdict::Unknown(error) => failed(error.context(chunk)),
                Verdict::NeverLoaded(segments) => {
                    failed(self.withdraw(druid, ledger, before, &segments, never_loaded(chunk)).await)
                }
                Verdict::Mismatch { segments, differences } => {
                    let error = Error::data(format!("{chunk} failed verification: {}", differences.join("; ")));
                    self.undo(druid, ledger, before, change.previous, &segments, error).await
                }
            };
            done.push(Done { chunk, ending });
        }
        Ok(done)
    }

    /// Each task's id is in the ledger before Druid hears of it, so that a later run can settle it.
    async fn send(&self, druid: &Datasource, ledger: &mut Ledger, before: &Survey, versions: &[&Staged]) -> Result<()> {
        self.restage(druid, versions)?;
        druid.publish(before, versions, async |chunks| self.announce(ledger, chunks).await).await
    }

    /// Publishes the previous version again, which leaves no gap. With none, withdraws the new segments.
    async fn undo(
        &self,
        druid: &Datasource,
        ledger: &mut Ledger,
        before: &Survey,
        previous: Option<Version>,
        new: &[Segment],
        error: Error,
    ) -> Ending {
        let mut error = error;
        if let Some(previous) = previous {
            let number = previous.number;
            match self.republish(druid, ledger, previous).await {
                Ok(restored) => {
                    return Ending::Failed {
                        error: error.note(format!("Version {number} is served again.")),
                        restored: Some(restored),
                    };
                }
                Err(cause) if cause.is_passing() || cause.kind == Kind::Busy => {
                    let error = cause.context(format!("{error}\nPublishing version {number} again did not finish"));
                    return Ending::Failed { error, restored: None };
                }
                Err(cause) => error = error.note(format!("Version {number} could not be published again: {cause}")),
            }
        }
        Ending::Failed { error: self.withdraw(druid, ledger, before, new, error).await, restored: None }
    }

    async fn republish(&self, druid: &Datasource, ledger: &mut Ledger, version: Version) -> Result<Version> {
        let staged = version.staged.clone();
        // What is published next is not what was planned.
        self.commit(ledger, vec![Entry::Abandoned(staged.chunk)]).await?;
        let before = druid.survey(&[staged.chunk]).await?;
        self.send(druid, ledger, &before, &[&staged]).await?;
        match druid.verify(&before, &[&staged]).await?.remove(&staged.chunk) {
            Some(Verdict::Verified(proof)) => Ok(proof.confirm(version)),
            Some(Verdict::NotPublished) => Err(self.unread(&staged)),
            _ => Err(Error::unavailable("it could not be verified either")),
        }
    }

    /// Gives the error, with what became of the chunk.
    async fn withdraw(
        &self,
        druid: &Datasource,
        ledger: &mut Ledger,
        before: &Survey,
        new: &[Segment],
        error: Error,
    ) -> Error {
        let chunk = new[0].interval;
        let withdrawn = async {
            self.commit(ledger, vec![Entry::Abandoned(chunk)]).await?;
            druid.withdraw(before, chunk, new).await
        };
        match withdrawn.await {
            Ok(()) => error.note("The new segments were withdrawn, and Druid keeps the rows that it had."),
            Err(cause) => cause.context(format!("{error}\nWithdrawing the new segments did not finish")),
        }
    }

    /// Why a task can succeed and publish nothing.
    fn unread(&self, staged: &Staged) -> Error {
        match staged.files.first() {
            Some(file) => Error::usage(format!("Druid's task found no rows in {}", self.store.address(&file.key)))
                .note("Druid's workers must be able to read the store: use S3, or a folder that they see at the same path.")
                .note("Druid is unchanged."),
            None => Error::unavailable(format!("Druid's task did not clear {}: run again", staged.chunk)),
        }
    }
}

fn never_loaded(chunk: Interval) -> Error {
    Error::unavailable(format!("no Historical loaded the new segments of {chunk} within `load_timeout`"))
        .note("Check that `deep_storage` is a place that Druid's Historicals can read, and that they have room.")
}
