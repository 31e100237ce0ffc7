//! What the ledger is told of how a run ended.

use super::Run;
use super::report::{Done, Report};
use crate::error::{Error, Kind, Result};
use crate::interval::Interval;
use crate::ledger::{Entry, Event, Ledger};
use crate::stop;

pub const UNTOUCHED: &str = "Nothing was published.";

impl Run<'_> {
    /// One record holds the whole outcome. An upsert's chunks, key index and watermark move together or not at all.
    pub(super) async fn record(&self, ledger: &mut Ledger, mut done: Vec<Done>, mut together: Vec<Entry>) -> Report {
        if let Some(cause) = done.iter().find_map(Done::error).filter(|_| !together.is_empty()) {
            let error =
                Error::new(cause.kind, "No change counts as applied, and the next run takes them all up again.");
            let succeeded = done.iter_mut().filter(|done| done.error().is_none());
            succeeded.for_each(|done| *done = Done::failed(done.chunk, error.clone()));
            together.clear();
        }
        let mut report = Report::new(&done);
        // Only a load whose outcome is unknown is worth finishing.
        let is_lost = |done: &&Done| done.error().is_some_and(|error| !error.is_passing());
        let has_plan = |&chunk: &Interval| ledger.chunk(chunk).is_some_and(|chunk| chunk.plan.is_some());
        let mut entries: Vec<Entry> =
            done.iter().filter(is_lost).map(|done| done.chunk).filter(has_plan).map(Entry::Abandoned).collect();
        // A wrong job or a busy chunk says nothing about the chunk's data.
        done.retain(|done| !matches!(done.error().map(|error| error.kind), Some(Kind::Usage | Kind::Busy)));
        // Nor does a failure that never reached Druid tell which of several loaded chunks it was about.
        let is_untouched =
            |chunk| ledger.is_settled(chunk) && ledger.chunk(chunk).is_some_and(|chunk| chunk.current.is_some());
        done.retain(|done| self.named.len() == 1 || done.error().is_none() || !is_untouched(done.chunk));

        let changed = Interval::span(done.iter().filter(|done| done.is_change()).map(|done| done.chunk));
        entries.extend(done.into_iter().flat_map(Done::into_entries).chain(together));
        entries.extend(changed.into_iter().flat_map(|span| self.duties(span)));
        if let Err(error) = self.commit(ledger, entries).await {
            report.fail(error.context("the outcome could not be recorded"));
        }
        report
    }

    /// For a failure that came before anything was published.
    pub(super) async fn record_failure(&self, ledger: &mut Ledger, error: Error) -> Report {
        self.uploads.discard(|_| true).await;
        let error = if error.message.ends_with(UNTOUCHED) { error } else { error.note(UNTOUCHED) };
        let done: Vec<Done> = self.named.iter().map(|&chunk| Done::failed(chunk, error.clone())).collect();
        if stop::check().is_err() { Report::new(&done) } else { self.record(ledger, done, Vec::new()).await }
    }

    pub(super) async fn commit(&self, ledger: &mut Ledger, entries: Vec<Entry>) -> Result<()> {
        if entries.is_empty() { Ok(()) } else { self.append(ledger, Event::Commit(entries)).await }
    }
}
