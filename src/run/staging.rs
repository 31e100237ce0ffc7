//! Reading the source into staged files.

use std::collections::HashSet;

use super::Run;
use crate::error::Result;
use crate::interval::Interval;
use crate::progress::Event;
use crate::source::Reading;
use crate::stage::{self, Settings, Stager};
use crate::transform::Tally;
use crate::version::Staged;

impl Run<'_> {
    /// One version for each chunk, empty ones too.
    pub(super) async fn stage(&self, chunks: &[Interval]) -> Result<Vec<Staged>> {
        let (staged, tally) = tokio::task::block_in_place(|| self.read_and_write(chunks))?;
        self.uploads.flush().await?;
        if tally.without_time > 0 {
            let (rows, time) = (tally.without_time, &self.job.schema.time().name);
            self.warn(&format!("{rows} rows of the source have a null `{time}`, and so belong to no chunk"));
        }
        for (column, values) in tally.nulled {
            self.warn(&format!("{values} invalid values of `{column}` became null"));
        }
        Ok(staged)
    }

    fn read_and_write(&self, chunks: &[Interval]) -> Result<(Vec<Staged>, Tally)> {
        let reading = Reading::open(self.job, chunks)?;
        let file_rows = self.target.file_rows();
        let settings = Settings { run: &self.id, memory: self.options.memory, readers: reading.readers(), file_rows };
        let on_part = |chunk, part| self.target.take(chunk, part);
        let stager = Stager::new(self.job, chunks, settings, &self.uploads, &on_part);
        let tally = reading.read(&self.job.schema, |feed| {
            stager.collect(|sink| {
                feed(&mut |frame| {
                    (self.progress)(Event::Rows(frame.height()));
                    sink(frame)
                })
            })
        })?;
        Ok((stager.finish()?, tally))
    }

    /// Gets a version that an earlier run staged ready to be published again.
    pub(super) async fn restage(&self, staged: &Staged) -> Result<()> {
        for file in staged.files.iter().filter(|_| self.target.needs_rows()) {
            let part = stage::read(&self.store, staged, file).await?;
            tokio::task::block_in_place(|| self.target.take(staged.chunk, part))?;
        }
        Ok(())
    }

    /// Deletes what this run staged for these chunks.
    pub(super) async fn discard_files(&self, chunks: impl Iterator<Item = Interval>) {
        let folders: HashSet<String> = chunks.map(|chunk| stage::folder(self.job, chunk, &self.id)).collect();
        self.uploads.discard(|key| key.rfind('/').is_some_and(|slash| folders.contains(&key[..=slash]))).await;
    }

    pub(super) fn warn(&self, message: &str) {
        (self.progress)(Event::Warning(message));
    }
}
