//! A load, from start to finish.

use super::decide::Decisions;
use super::report::{Done, Report, Stopwatch};
use super::{Options, Run};
use crate::druid::Rules;
use crate::error::{Error, Kind, Result};
use crate::interval::Interval;
use crate::job::{Job, Mode};
use crate::ledger::{Entry, Event, Ledger};
use crate::progress::Progress;
use crate::version::Feed;

/// Makes the `named` chunks, which must be in order, equal to the source. With none, applies an upsert's changes.
pub async fn ingest(job: &Job, named: &[Interval], options: Options, progress: Progress<'_>) -> Result<Report> {
    let mut watch = Stopwatch::new(progress);
    watch.step("checking");
    let run = Run::new(job, named, options, progress).await?;
    let (mut ledger, rules) = tokio::try_join!(run.open_ledger(), run.target.check(named))?;
    run.target.settle(ledger.open_tasks()).await?;

    let (done, feed) = match run.prepare(&mut ledger, &rules, &mut watch).await {
        Ok((Decisions { mut done, changes, before }, feed)) => {
            run.discard_files(done.iter().filter(|done| !done.keeps_files()).map(|done| done.chunk)).await;
            done.extend(run.publish(&mut ledger, &before, changes, &mut watch).await);
            (done, feed)
        }
        Err(error) => {
            run.uploads.discard(|_| true).await;
            run.target.tidy().await;
            let error = error.note("Nothing was published.");
            if named.is_empty() {
                return Err(error);
            }
            (named.iter().map(|&chunk| Done::failed(chunk, error.clone())).collect(), None)
        }
    };
    run.target.tidy().await;

    watch.step("recording");
    Ok(run.record(&mut ledger, done, feed).await.timed(watch))
}

impl Run<'_> {
    /// Stages and guards every chunk. Druid is not changed.
    async fn prepare(
        &self,
        ledger: &mut Ledger,
        rules: &Rules,
        watch: &mut Stopwatch<'_>,
    ) -> Result<(Decisions, Option<Feed>)> {
        watch.step("staging");
        let (staged, feed) = match self.job.mode {
            Mode::Replace => (self.stage_replacement().await?, None),
            Mode::Upsert => self.stage_upsert(ledger).await.map(|(staged, feed)| (staged, Some(feed)))?,
        };
        watch.step("guarding");
        Ok((self.decide(ledger, rules, staged).await?, feed))
    }

    /// One record holds the whole outcome. An upsert's chunks, key index and watermark move together or not at all.
    pub(super) async fn record(&self, ledger: &mut Ledger, mut done: Vec<Done>, mut feed: Option<Feed>) -> Report {
        let failure = done.iter().find_map(Done::error).cloned();
        if let Some(cause) = failure.as_ref().filter(|_| feed.is_some()) {
            let error =
                Error::new(cause.kind, "No change counts as applied, and the next run takes them all up again.");
            done.iter_mut()
                .filter(|done| done.error().is_none())
                .for_each(|done| *done = Done::failed(done.chunk, error.clone()));
            feed = None;
        }
        let mut report = Report::new(&done);
        // A wrong job or a busy chunk says nothing about the chunk's data.
        done.retain(|done| !matches!(done.error().map(|error| error.kind), Some(Kind::Usage | Kind::Busy)));
        // Nor does a failure that never reached Druid tell which of several loaded chunks it was about.
        let is_untouched =
            |chunk| ledger.chunk(chunk).is_some_and(|chunk| chunk.current.is_some() && chunk.open_tasks.is_empty());
        done.retain(|done| self.named.len() == 1 || done.error().is_none() || !is_untouched(done.chunk));
        let feed = feed.filter(|feed| !done.is_empty() || ledger.feed() != Some(feed));
        let entries: Vec<Entry> = done.into_iter().flat_map(Done::into_entries).chain(feed.map(Entry::Feed)).collect();
        if !entries.is_empty()
            && let Err(error) = ledger.append(&self.id, self.now(), Event::Commit(entries)).await
        {
            report.fail(error.context("the outcome could not be recorded"));
        }
        report
    }
}
