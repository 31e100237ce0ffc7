//! Moving rows from the sources, and from earlier versions, into staged files.

use std::collections::HashSet;

use tokio::runtime::Handle;
use tokio::task::block_in_place;

use super::Run;
use super::decide::Decisions;
use crate::error::Result;
use crate::interval::Interval;
use crate::job::{Job, Mode};
use crate::merge::{Merge, Origin, Provenance, Unsettled};
use crate::progress::Event;
use crate::shape;
use crate::source::{Batch, Reading, Scope};
use crate::stage::{self, Limits, Settings, Stager};
use crate::stop;
use crate::target::{Datasource, Target};
use crate::threads::{self, Queue};
use crate::transform::{Flow, Stored, Tally};
use crate::version::Staged;

impl<'a> Run<'a> {
    /// Makes a version of each of these chunks, and of any other that gets rows. It blocks.
    pub(super) fn stage(&self, chunks: &[Interval], rows: Flow) -> Result<Vec<Staged>> {
        let (memory, druid) = (self.shares().staging, self.target.druid());
        let rows = match self.job.partition_by.is_empty() || !druid.is_some_and(Datasource::builds_segments) {
            true => rows,
            false => {
                let limits = Limits::new(memory / threads::count());
                shape::partition(self.job, rows, self.shares().each, |row_bytes| limits.rows_that_fit(row_bytes))?
            }
        };
        let file_rows = druid.map_or(usize::MAX, Datasource::file_rows);
        let settings = Settings { run: &self.id, memory, readers: rows.threads, file_rows };
        // Most chunks of a snapshot turn out unchanged, and a shard publishes nothing.
        let is_wanted = self.job.mode != Mode::Snapshot && self.job.share.is_none();
        let on_part = |chunk, part| druid.filter(|_| is_wanted).map_or(Ok(()), |druid| druid.take(chunk, part));
        let stager = Stager::new(self.job, chunks, settings, &self.uploads, &on_part);
        stager.take(rows)?;
        stager.finish()
    }

    /// A step that holds rows back keeps them while the next one works, so at most two need their memory at once.
    pub(super) fn shares(&self) -> Shares {
        let (job, memory) = (self.job, self.options.memory);
        let holds = [
            job.transform.is_some(),
            !job.key.is_empty(),
            job.group.is_some(),
            job.cluster.is_some(),
            !job.partition_by.is_empty(),
        ];
        match holds.into_iter().filter(|&holds| holds).count() {
            // An upsert is still taking rows into its merge, and reading staged files back, while it stages.
            _ if job.mode == Mode::Upsert => Shares { each: memory / 4, staging: memory / 16 * 7 },
            0 => Shares { each: memory, staging: memory },
            1 => Shares { each: memory / 2, staging: memory / 4 * 3 },
            _ => Shares { each: memory / 3, staging: memory / 3 * 2 },
        }
    }

    pub(super) fn open<'r>(&'r self, scope: Scope<'r>) -> Result<Reading<'r>> {
        let reading = Reading::open(self.job, scope, self.shares().each * 2)?;
        if let Target::Table(table) = &self.target {
            Handle::current().block_on(table.refuse_among(&reading.tables()))?;
        }
        Ok(reading)
    }

    pub(super) fn new_merge(&self) -> Merge<'a> {
        Merge::new(self.job, self.named.len(), self.shares().each)
    }

    pub(super) fn read<'r>(&'r self, job: &'r Job, reading: Reading<'r>) -> Flow<'r> {
        Flow::new(reading.readers(), move |drain| {
            let tally = reading.read(&|pour| drain(&mut |sink| pour(&mut |batch| sink(self.stored(job, &batch)?))))?;
            self.warn_of(tally);
            Ok(())
        })
    }

    /// Reads the source's rows, or only those with certain keys, into a merge. It blocks.
    pub(super) fn read_into(
        &self,
        merge: &Merge,
        reading: Reading,
        origin: Origin,
        only: Option<&Unsettled>,
    ) -> Result<()> {
        let tally = reading.read(&|pour| {
            merge.write(|writer| {
                pour(&mut |batch| {
                    let stored = self.stored(self.job, &batch)?;
                    let provenance = Provenance::of(&batch.frame, self.job.pinned.columns.len(), batch.file)?;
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

    /// The rows of these versions, as the job's fields.
    pub(super) fn read_back<'r>(&'r self, versions: impl IntoIterator<Item = &'r Staged>) -> Flow<'r> {
        let files = versions.into_iter().flat_map(|staged| staged.files.iter().map(move |file| (staged, file)));
        let files = Queue::new(files.collect());
        Flow::shared(move |sink| {
            while let Some((staged, file)) = files.next() {
                stage::read(&self.uploads, staged, file, self.job.schema.fields(), sink)?;
            }
            Ok(())
        })
    }

    /// Gives the engine the rows of any of these versions that it has not seen being staged.
    pub(super) fn restage(&self, druid: &Datasource, versions: &[&Staged]) -> Result<()> {
        let unseen = versions.iter().filter(|staged| druid.needs_rows(staged.chunk));
        let files = Queue::new(unseen.flat_map(|staged| staged.files.iter().map(move |file| (staged, file))).collect());
        block_in_place(|| {
            threads::on_each(threads::count(), || {
                while let Some((staged, file)) = files.next() {
                    druid.take(staged.chunk, stage::read_part(&self.uploads, staged, file)?)?;
                }
                Ok(())
            })
        })
    }

    /// Druid would read a file that another run staged without comparing its checksum.
    pub(super) fn check_files(&self, decisions: &Decisions) -> Result<()> {
        let unread = decisions
            .changes
            .iter()
            .map(|change| &change.version.staged)
            .filter(|staged| self.target.druid().is_some_and(|druid| !druid.needs_rows(staged.chunk)));
        block_in_place(|| {
            unread.flat_map(|staged| &staged.files).try_for_each(|file| stage::fetch(&self.uploads, file).map(drop))
        })
    }

    /// Deletes what this run staged for these chunks.
    pub(super) async fn discard_files(&self, chunks: impl Iterator<Item = Interval>) {
        let folders: HashSet<String> = chunks.map(|chunk| stage::folder(self.job, chunk, &self.id)).collect();
        self.uploads.discard(|key| key.rfind('/').is_some_and(|slash| folders.contains(&key[..=slash]))).await;
    }

    fn stored(&self, job: &Job, batch: &Batch) -> Result<Stored> {
        stop::check()?;
        (self.progress)(Event::Rows(batch.frame.height()));
        Stored::new(&job.pinned, &batch.frame, batch.file.map(|(name, _)| name))
    }

    fn warn_of(&self, tally: Tally) {
        if let Some(time) = self.job.pinned.time().filter(|_| tally.without_time > 0) {
            self.warn(&format!(
                "{} rows of the source have a null `{}`, and so belong to no chunk",
                tally.without_time, time.name
            ));
        }
        for (column, values) in tally.nulled {
            self.warn(&format!("{values} invalid values of `{column}` became null"));
        }
    }
}

/// Of `--memory`.
pub struct Shares {
    /// For each step that holds rows back.
    pub each: usize,
    pub staging: usize,
}
