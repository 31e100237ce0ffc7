//! Takes over rows that something else loaded. The target is only read.

use tokio::task::block_in_place;

use super::report::{Done, Ending, Report};
use super::session::Session;
use super::{Options, Run};
use crate::error::Result;
use crate::interval::Interval;
use crate::job::{Job, Mode};
use crate::ledger::{Entry, Ledger, Terms};
use crate::progress::{Event, Progress};
use crate::source::{Reading, Scope};
use crate::target::{Datasource, Survey};
use crate::transform::{Flow, Sink};
use crate::version::{Feed, Version};

/// Also rebuilds an upsert's key index.
pub async fn adopt(job: &Job, options: Options, progress: Progress<'_>) -> Result<Report> {
    let adopt = async |run: &mut Run, Session { ledger, .. }: &mut Session| {
        run.step("staging");
        let (versions, feed) = run.read_target(ledger).await?;
        run.step("recording");
        let done =
            versions.into_iter().map(|version| Done { chunk: version.chunk(), ending: Ending::Adopted(version) });
        Ok(run.record(ledger, done.collect(), Vec::from_iter(feed.map(Entry::Feed))).await)
    };
    Run::new(job, &[], options, progress).await?.exclusively(&[], Terms::default(), adopt).await
}

impl Run<'_> {
    async fn read_target(&self, ledger: &Ledger) -> Result<(Vec<Version>, Option<Feed>)> {
        let feed = (self.job.mode == Mode::Upsert).then(|| self.stored_feed(ledger)).transpose()?;
        let mut chunks = self.foreign_chunks(ledger).await?;
        let before = self.target.before_adoption(self.job, &chunks).await?;
        chunks.retain(|&chunk| before.has_rows(chunk));
        let staged = block_in_place(|| match (self.target.druid(), self.job.reading_own_table()) {
            _ if chunks.is_empty() => Ok(Vec::new()),
            (Some(druid), _) => self.stage(&chunks, self.exported(druid, &chunks, &before)),
            (_, reader) => {
                let (reader, spans) = (reader.expect("the target is a table"), Interval::union(chunks.iter().copied()));
                let rows = self.read(&reader, Reading::open(&reader, Scope::Chunks(&chunks), self.options.memory)?);
                self.stage(&chunks, rows.map(|stored| stored.during(|time| Interval::holding(&spans, time).is_some())))
            }
        })?;
        self.uploads.flush().await?;
        let feed = match feed {
            Some(feed) => Some(self.reindex(ledger, feed, &staged).await?),
            None => None,
        };
        Ok((self.target.adopted(&before, staged, |chunk| ledger.next_number(chunk)).await?, feed))
    }

    fn exported<'r>(&'r self, druid: &'r Datasource, chunks: &'r [Interval], before: &'r Survey) -> Flow<'r> {
        let export = move |sink: Sink| {
            let (fields, rows) = (self.job.schema.fields(), |chunk| before.rows(chunk).unwrap_or_default());
            chunks.iter().try_for_each(|&chunk| druid.export(chunk, rows(chunk), fields, sink))
        };
        Flow::new(1, move |drain| drain(&mut |sink| export(sink))).map(|stored| {
            (self.progress)(Event::Rows(stored.rows()));
            Ok(stored)
        })
    }
}
