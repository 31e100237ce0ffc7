//! Takes over rows that something else loaded. Druid is only read.

use tokio::task::block_in_place;

use super::report::{Done, Ending, Report};
use super::session::Session;
use super::{Options, Run};
use crate::error::Result;
use crate::job::{Job, Mode};
use crate::ledger::{Entry, Ledger, Terms};
use crate::progress::{Event, Progress};
use crate::transform::Flow;
use crate::version::{Feed, Version};

/// Also rebuilds an upsert's key index.
pub async fn adopt(job: &Job, options: Options, progress: Progress<'_>) -> Result<Report> {
    let adopt = async |run: &mut Run, Session { ledger, .. }: &mut Session| {
        run.step("staging");
        let (versions, feed) = run.read_druid(ledger).await?;
        run.step("recording");
        let done =
            versions.into_iter().map(|version| Done { chunk: version.chunk(), ending: Ending::Adopted(version) });
        Ok(run.record(ledger, done.collect(), Vec::from_iter(feed.map(Entry::Feed))).await)
    };
    Run::new(job, &[], options, progress).await?.exclusively(&[], Terms::default(), adopt).await
}

impl Run<'_> {
    async fn read_druid(&self, ledger: &Ledger) -> Result<(Vec<Version>, Option<Feed>)> {
        let feed = (self.job.mode == Mode::Upsert).then(|| self.stored_feed(ledger)).transpose()?;
        let export = self.target.export(&self.foreign_chunks(ledger).await?, self.job.schema.fields()).await?;
        let rows = Flow::new(1, |drain| drain(&mut |sink| export.read(sink))).map(|stored| {
            (self.progress)(Event::Rows(stored.rows()));
            Ok(stored)
        });
        let staged = block_in_place(|| self.stage(&export.chunks(), rows))?;
        self.uploads.flush().await?;
        let feed = match feed {
            Some(feed) => Some(self.reindex(ledger, feed, &staged).await?),
            None => None,
        };
        Ok((export.confirm(staged, |chunk| ledger.next_number(chunk)).await?, feed))
    }
}
