//! A load, from start to finish.

use super::decide::Decisions;
use super::report::{Done, Report, Stopwatch};
use super::{Options, Prepared, Run};
use crate::druid::Rules;
use crate::error::{Error, Kind, Result};
use crate::interval::Interval;
use crate::job::{Job, Mode};
use crate::ledger::{Entry, Event, Ledger};
use crate::progress::Progress;
use crate::shape::Summary;
use crate::transform::Stored;
use crate::version::Feed;

/// Makes the `named` chunks, which must be in order, equal to the source. With none, takes a whole snapshot or applies
/// an upsert's changes.
pub async fn ingest(job: &Job, named: &[Interval], options: Options, progress: Progress<'_>) -> Result<Report> {
    Run::new(job, named, options, progress).await?.ingest().await
}

impl Run<'_> {
    async fn ingest(&self) -> Result<Report> {
        let mut watch = Stopwatch::new(self.progress);
        watch.step("checking");
        let (mut ledger, rules) = tokio::try_join!(self.open_ledger(), self.target.check(self.named))?;
        self.target.settle(ledger.open_tasks()).await?;

        let (done, feed, cluster) = match self.prepare(&mut ledger, &rules, &mut watch).await {
            Ok((Decisions { mut done, changes, before }, feed, cluster)) => {
                self.discard_files(done.iter().filter(|done| !done.keeps_files()).map(|done| done.chunk)).await;
                done.extend(self.publish(&mut ledger, &before, changes, &mut watch).await);
                (done, feed, cluster)
            }
            Err(error) => {
                self.uploads.discard(|_| true).await;
                self.target.tidy().await;
                let error = error.note("Nothing was published.");
                if self.named.is_empty() {
                    return Err(error);
                }
                (self.named.iter().map(|&chunk| Done::failed(chunk, error.clone())).collect(), None, None)
            }
        };
        self.target.tidy().await;

        watch.step("recording");
        let mut report = self.record(&mut ledger, done, feed).await;
        report.cluster = cluster;
        report.afterwards = report.afterwards.or(self.do_duties(&mut ledger).await.err());
        Ok(report.timed(watch))
    }

    /// Stages and guards every chunk. The datasource is not changed.
    async fn prepare(
        &self,
        ledger: &mut Ledger,
        rules: &Rules,
        watch: &mut Stopwatch<'_>,
    ) -> Result<(Decisions, Option<Feed>, Option<Summary>)> {
        watch.step("staging");
        let Prepared { staged, feed, clustered } = match self.job.mode {
            Mode::Replace => self.stage_anew(self.named).await?,
            Mode::Snapshot => self.stage_snapshot(ledger).await?,
            Mode::Upsert => self.stage_upsert(ledger).await?,
        };
        watch.step("guarding");
        let decisions = self.decide(ledger, rules, staged).await?;
        if let (Some(job), Some((members, _))) = (self.job.mapping_job(), &clustered) {
            watch.step("mapping");
            self.extend_mapping(&job, members).await.map_err(|error| error.context(&job.datasource))?;
        }
        Ok((decisions, feed, clustered.map(|(_, summary)| summary)))
    }

    /// A row must never be served before its group's members are.
    async fn extend_mapping(&self, job: &Job, members: &[Stored]) -> Result<()> {
        let run =
            Run { supplied: members, ..Run::new(job, &[], Options { force: false, ..self.options }, &|_| {}).await? };
        run.target.check(&[Interval::ETERNITY]).await?;
        Box::pin(run.ingest()).await?.error().map_or(Ok(()), Err)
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
        let changed = Interval::span(done.iter().filter(|done| done.is_change()).map(|done| done.chunk));
        let mut entries: Vec<Entry> =
            done.into_iter().flat_map(Done::into_entries).chain(feed.map(Entry::Feed)).collect();
        entries.extend(changed.into_iter().flat_map(|span| self.duties(span)));
        if !entries.is_empty()
            && let Err(error) = ledger.append(&self.id, self.now(), Event::Commit(entries)).await
        {
            report.fail(error.context("the outcome could not be recorded"));
        }
        report
    }
}
