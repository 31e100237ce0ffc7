//! Takes over rows that something else loaded. The target is only read.

use tokio::runtime::Handle;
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
use crate::threads::Queue;
use crate::transform::Flow;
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
            (Some(druid), _) => self.stage(&chunks, self.exported(druid, &chunks, &before)?),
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

    /// It blocks.
    fn exported<'r>(&'r self, druid: &'r Datasource, chunks: &[Interval], before: &Survey) -> Result<Flow<'r>> {
        let (runtime, mut pages) = (Handle::current(), Vec::new());
        for &chunk in chunks {
            pages.extend(runtime.block_on(druid.pages(chunk, before.rows(chunk).unwrap_or_default()))?);
        }
        let (pages, fields) = (Queue::new(pages), self.job.schema.fields());
        let rows = Flow::shared(move |sink| {
            std::iter::from_fn(|| pages.next()).try_for_each(|page| druid.export(&runtime, page, fields, sink))
        });
        Ok(rows.map(|stored| {
            (self.progress)(Event::Rows(stored.rows()));
            Ok(stored)
        }))
    }
}
