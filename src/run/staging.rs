//! Moving rows from the source, and from earlier versions, into staged files.

use std::collections::HashSet;

use tokio::task::block_in_place;

use super::Run;
use crate::error::Result;
use crate::format::Sink;
use crate::interval::Interval;
use crate::merge::{Merge, Origin, Provenance, Unsettled};
use crate::progress::Event;
use crate::source::{Batch, Reading, Scope};
use crate::stage::{self, Settings, Stager};
use crate::threads::{self, Queue};
use crate::transform::{Stored, Tally};
use crate::version::{Staged, StagedFile};

/// Staged files that threads take in turn.
pub type Files<'a> = Queue<(&'a Staged, &'a StagedFile)>;

pub fn files<'a>(versions: impl Iterator<Item = &'a Staged>) -> Files<'a> {
    Queue::new(versions.flat_map(|staged| staged.files.iter().map(move |file| (staged, file))).collect())
}

impl Run<'_> {
    /// One version for each named chunk, empty ones too.
    pub(super) async fn stage_replacement(&self) -> Result<Vec<Staged>> {
        let staged = block_in_place(|| {
            let reading = Reading::open(self.job, Scope::Chunks(self.named))?;
            if self.job.key.is_empty() {
                return self.stage(self.named, reading.readers(), |stager| {
                    let tally =
                        reading.read(|feed| stager.collect(|sink| feed(&mut |batch| sink(self.stored(&batch)?))))?;
                    self.warn_of(tally);
                    Ok(())
                });
            }
            let merge = self.new_merge();
            self.read_into(&merge, reading, Origin::Change, None)?;
            let winners = merge.settle(None)?;
            if winners.superseded > 0 && self.job.latest_by.is_empty() {
                self.warn(&format!(
                    "{} rows were left out for repeating a key; `latest_by` would say which to keep",
                    winners.superseded
                ));
            }
            self.stage(self.named, threads::count(), |stager| {
                threads::on_each(threads::count(), || stager.collect(|sink| winners.feed(sink)))
            })
        })?;
        self.uploads.flush().await.map(|()| staged)
    }

    /// Makes a version of each chunk from the rows that `fill` collects on so many threads. It blocks.
    pub(super) fn stage(
        &self,
        chunks: &[Interval],
        readers: usize,
        fill: impl FnOnce(&Stager) -> Result<()>,
    ) -> Result<Vec<Staged>> {
        // A merge keeps its rows while they are staged.
        let memory = self.options.memory / 4 * if self.job.key.is_empty() { 4 } else { 3 };
        let settings = Settings { run: &self.id, memory, readers, file_rows: self.target.file_rows() };
        let on_part = |chunk, part| self.target.take(chunk, part);
        let stager = Stager::new(self.job, chunks, settings, &self.uploads, &on_part);
        fill(&stager)?;
        stager.finish()
    }

    pub(super) fn new_merge(&self) -> Merge<'_> {
        Merge::new(self.job, self.named.len(), self.options.memory / 2)
    }

    /// Reads the source's rows, or only those with certain keys, into a merge. It blocks.
    pub(super) fn read_into(
        &self,
        merge: &Merge,
        reading: Reading,
        origin: Origin,
        only: Option<&Unsettled>,
    ) -> Result<()> {
        let tally = reading.read(|feed| {
            merge.write(|writer| {
                feed(&mut |batch| {
                    let stored = self.stored(&batch)?;
                    let provenance = Provenance::of(&batch.frame, self.job.schema.columns.len(), batch.file)?;
                    match only.map(|keys| keys.among(&stored)) {
                        Some(wanted) => writer.push(&stored.filter(&wanted)?, origin, &provenance.filter(&wanted)),
                        None => writer.push(&stored, origin, &provenance),
                    }
                })
            })
        })?;
        self.warn_of(tally);
        Ok(())
    }

    /// Reads staged files back as the job's fields, until none is left. It blocks.
    pub(super) fn read_back(&self, files: &Files, sink: Sink) -> Result<()> {
        while let Some((staged, file)) = files.next() {
            stage::read(&self.uploads, staged, file, self.job.schema.fields(), sink)?;
        }
        Ok(())
    }

    /// Reads staged files back into a merge. It blocks.
    pub(super) fn read_back_into(&self, merge: &Merge, files: &Files, origin: Origin) -> Result<()> {
        threads::on_each(threads::count(), || {
            merge.write(|writer| {
                self.read_back(files, &mut |stored| writer.push(&stored, origin, &Provenance::default()))
            })
        })
    }

    /// Gets a version that an earlier run staged ready to be published again.
    pub(super) fn restage(&self, staged: &Staged) -> Result<()> {
        let mut files = staged.files.iter().filter(|_| self.target.needs_rows());
        block_in_place(|| {
            files.try_for_each(|file| self.target.take(staged.chunk, stage::read_part(&self.uploads, staged, file)?))
        })
    }

    /// Deletes what this run staged for these chunks.
    pub(super) async fn discard_files(&self, chunks: impl Iterator<Item = Interval>) {
        let folders: HashSet<String> = chunks.map(|chunk| stage::folder(self.job, chunk, &self.id)).collect();
        self.uploads.discard(|key| key.rfind('/').is_some_and(|slash| folders.contains(&key[..=slash]))).await;
    }

    fn stored(&self, batch: &Batch) -> Result<Stored> {
        (self.progress)(Event::Rows(batch.frame.height()));
        Stored::new(&self.job.schema, &batch.frame, batch.file.map(|(name, _)| name))
    }

    fn warn_of(&self, tally: Tally) {
        if tally.without_time > 0 {
            let (rows, time) = (tally.without_time, &self.job.schema.time().name);
            self.warn(&format!("{rows} rows of the source have a null `{time}`, and so belong to no chunk"));
        }
        for (column, values) in tally.nulled {
            self.warn(&format!("{values} invalid values of `{column}` became null"));
        }
    }

    pub(super) fn warn(&self, message: &str) {
        (self.progress)(Event::Warning(message));
    }
}
