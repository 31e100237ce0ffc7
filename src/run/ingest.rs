//! A load, from start to finish.

use super::decide::Decisions;
use super::report::{Done, Report, Stopwatch};
use super::{Options, Run};
use crate::error::{Kind, Result};
use crate::interval::Interval;
use crate::job::Job;
use crate::ledger::{Event, Ledger};
use crate::progress::Progress;

/// Makes these chunks, which must be in order, equal to the source.
pub async fn ingest(job: &Job, chunks: &[Interval], options: Options, progress: Progress<'_>) -> Result<Report> {
    let mut watch = Stopwatch::new(progress);
    watch.step("checking");
    let run = Run::new(job, options, progress).await?;
    let (mut ledger, ()) = tokio::try_join!(Ledger::open(&run.store, &job.datasource), run.target.check(chunks))?;
    run.settle(&ledger, chunks).await?;

    let done = match run.prepare(&ledger, chunks, &mut watch).await {
        Ok(Decisions { mut done, changes, before }) => {
            run.discard_files(done.iter().filter(|done| !done.keeps_files()).map(|done| done.chunk)).await;
            done.extend(run.publish(&mut ledger, &before, changes, &mut watch).await);
            done
        }
        Err(error) => {
            run.discard_files(chunks.iter().copied()).await;
            let error = error.note("Nothing was published.");
            chunks.iter().map(|&chunk| Done::failed(chunk, error.clone())).collect()
        }
    };
    run.target.tidy().await;

    watch.step("recording");
    let mut report = Report::new(&done);
    // A wrong job or a busy chunk says nothing about the chunk's data.
    if !matches!(report.error().map(|error| error.kind), Some(Kind::Usage | Kind::Busy)) || report.any_succeeded() {
        let entries = done.into_iter().flat_map(Done::into_entries).collect();
        if let Err(error) = ledger.append(&run.id, run.now(), Event::Commit(entries)).await {
            report.fail(error.context("the outcome could not be recorded"));
        }
    }
    Ok(report.timed(watch))
}

impl Run<'_> {
    /// Ends whatever earlier runs left open on these chunks, so that nothing older can be published after us.
    async fn settle(&self, ledger: &Ledger, chunks: &[Interval]) -> Result<()> {
        let open = Interval::span(chunks.iter().copied()).map(|span| ledger.open_tasks(span)).unwrap_or_default();
        self.target.settle(open).await
    }

    /// Stages and guards every chunk. Druid is not changed.
    async fn prepare(&self, ledger: &Ledger, chunks: &[Interval], watch: &mut Stopwatch<'_>) -> Result<Decisions> {
        watch.step("staging");
        let staged = self.stage(chunks).await?;
        watch.step("guarding");
        self.decide(ledger, staged).await
    }
}
