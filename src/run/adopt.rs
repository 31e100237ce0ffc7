//! Takes over rows that something else loaded. Druid is only read.

use std::collections::BTreeSet;

use tokio::task::block_in_place;

use super::report::{Done, Ending, Report, Stopwatch};
use super::{Options, Run};
use crate::error::{Error, Result};
use crate::interval::{Interval, MAX_CHUNKS};
use crate::job::{Job, Mode};
use crate::ledger::Ledger;
use crate::progress::{Event, Progress};
use crate::version::{Feed, Version};

/// Also rebuilds an upsert's key index.
pub async fn adopt(job: &Job, options: Options, progress: Progress<'_>) -> Result<Report> {
    let mut watch = Stopwatch::new(progress);
    watch.step("checking");
    let run = Run::new(job, &[], options, progress).await?;
    let (mut ledger, _) = tokio::try_join!(run.open_ledger(), run.target.check(&[]))?;
    run.target.settle(ledger.open_tasks()).await?;

    watch.step("staging");
    let (versions, feed) = match run.read_druid(&ledger).await {
        Ok(read) => read,
        Err(error) => {
            run.uploads.discard(|_| true).await;
            return Err(error.note("Nothing was adopted."));
        }
    };
    watch.step("recording");
    let done =
        versions.into_iter().map(|version| Done { chunk: version.staged.chunk, ending: Ending::Adopted(version) });
    Ok(run.record(&mut ledger, done.collect(), feed).await.timed(watch))
}

impl Run<'_> {
    async fn read_druid(&self, ledger: &Ledger) -> Result<(Vec<Version>, Option<Feed>)> {
        let feed = (self.job.mode == Mode::Upsert).then(|| self.stored_feed(ledger)).transpose()?;
        let mut chunks = BTreeSet::new();
        for span in self.target.holding_rows(&self.unknown_time(ledger)).await? {
            let next = |chunk: &Interval| self.job.calendar.chunk_at(chunk.end).filter(|next| next.start < span.end);
            chunks.extend(std::iter::successors(self.job.calendar.chunk_at(span.start), next).take(MAX_CHUNKS + 1));
            if chunks.len() > MAX_CHUNKS {
                return Err(Error::usage(format!(
                    "Druid's segments span more than {MAX_CHUNKS} chunks: use a coarser granularity"
                )));
            }
        }
        let fields = self.job.schema.fields();
        let export = self.target.export(&chunks.into_iter().collect::<Vec<_>>(), fields).await?;
        let staged = block_in_place(|| {
            self.stage(&export.chunks(), 1, |stager| {
                stager.collect(|sink| {
                    export.read(&mut |stored| {
                        (self.progress)(Event::Rows(stored.rows()));
                        sink(stored)
                    })
                })
            })
        })?;
        self.uploads.flush().await?;
        let feed = match feed {
            Some(feed) => Some(self.reindex(ledger, feed, &staged).await?),
            None => None,
        };
        Ok((export.confirm(staged).await?, feed))
    }
}
