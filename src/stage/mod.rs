//! Turns frames into sorted files on the store, with their figures and digest.

mod buckets;
mod cutter;
mod files;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};
use std::thread;

use crate::error::{Error, Result};
use crate::figures::{Digest, Figures};
use crate::format;
use crate::interval::{Interval, MAX_CHUNKS, too_many_chunks};
use crate::job::Job;
use crate::part::Part;
use crate::spill::Piece;
use crate::store::Uploads;
use crate::threads::{self, Queue};
use crate::transform::{Flow, PartBuilder, Pour};
use crate::version::{Staged, StagedFile};
use buckets::Buckets;
use cutter::Cutter;
pub use cutter::Limits;
pub use files::{chunk_folder, fetch, file_key, folder, read, read_part};

/// A reader's last rows of a chunk wait for the other readers' if they are fewer, so small chunks get one file.
const LEAST_ROWS_ALONE: usize = 250_000;

/// Called with each part after it is staged, while its rows are still in memory.
pub type OnPart<'a> = &'a (dyn Fn(Interval, Part) -> Result<()> + Sync);

pub struct Settings<'a> {
    pub run: &'a str,
    pub memory: usize,
    pub readers: usize,
    /// About the most rows in a file. A part that is cut into several is not in order of time as a whole.
    pub file_rows: usize,
}

/// Stages the chunks of one run, from several readers at once. Its calls block.
pub struct Stager<'a> {
    job: &'a Job,
    settings: Settings<'a>,
    uploads: &'a Uploads,
    on_part: OnPart<'a>,
    files_begun: AtomicUsize,
    staged: Mutex<BTreeMap<Interval, Staged>>,
    leftovers: Mutex<BTreeMap<Interval, Vec<PartBuilder<'a>>>>,
    buckets: Buckets<'a>,
}

impl<'a> Stager<'a> {
    /// Each of `chunks` gets a version even if it gets no rows.
    pub fn new(
        job: &'a Job,
        chunks: &[Interval],
        settings: Settings<'a>,
        uploads: &'a Uploads,
        on_part: OnPart<'a>,
    ) -> Self {
        let staged = Mutex::new(chunks.iter().map(|&chunk| (chunk, empty(job, chunk))).collect());
        let buckets = Buckets::new(job.schema.fields(), settings.memory / 4);
        Self { buckets, job, settings, uploads, on_part, files_begun: 0.into(), staged, leftovers: Mutex::default() }
    }

    pub fn take(&self, flow: Flow) -> Result<()> {
        let least_rows_alone = if flow.is_cut { 0 } else { LEAST_ROWS_ALONE };
        let flow = if flow.threads < threads::count() { flow.working_ahead() } else { flow };
        flow.drain(|pour| self.collect(pour, least_rows_alone))
    }

    /// Stages one reader's rows. A full part is encoded on another thread while the next one fills.
    fn collect(&self, pour: Pour, least_rows_alone: usize) -> Result<()> {
        let mut cutter = Cutter::new(self.job, self.limits(), self.buckets.dealer(0));
        let (full, to_encode) = mpsc::sync_channel(0);
        thread::scope(|scope| {
            let encoder = scope.spawn(|| to_encode.into_iter().try_for_each(|(chunk, rows)| self.write(chunk, rows)));
            let encode = move |chunk, rows| full.send((chunk, rows)).map_err(|_| Error::bug("the encoder stopped"));
            let read = pour(&mut |stored| cutter.push(&stored, &encode)).and_then(|()| {
                for (chunk, rows) in cutter.finish()? {
                    if rows.rows() < least_rows_alone {
                        self.leftovers.lock().expect("no holder panics").entry(chunk).or_default().push(rows);
                    } else {
                        encode(chunk, rows)?;
                    }
                }
                Ok(())
            });
            drop(encode);
            encoder.join().expect("the encoder panicked").and(read)
        })
    }

    /// Writes what the readers put aside or left over. The files are on the store after [`Uploads::flush`].
    pub fn finish(self) -> Result<Vec<Staged>> {
        for round in 1.. {
            let Some(buckets) = Some(self.buckets.take()).filter(|buckets| !buckets.is_empty()).map(Queue::new) else {
                break;
            };
            threads::on_each(self.settings.readers, || {
                std::iter::from_fn(|| buckets.next()).try_for_each(|bucket| self.write_bucket(bucket, round))
            })?;
        }
        let next = || self.leftovers.lock().expect("no holder panics").pop_first();
        threads::on_each(self.settings.readers, || {
            std::iter::from_fn(next).try_for_each(|(chunk, builders)| self.write_joined(chunk, builders))
        })?;
        let staged = self.staged.into_inner().expect("no holder panics");
        if staged.len() > MAX_CHUNKS { Err(too_many_chunks()) } else { Ok(staged.into_values().collect()) }
    }

    fn write_bucket(&self, bucket: Vec<Piece>, round: u32) -> Result<()> {
        let mut cutter = Cutter::new(self.job, self.limits(), self.buckets.dealer(round));
        self.buckets.read(bucket, &mut |stored| cutter.push(&stored, &|chunk, rows| self.write(chunk, rows)))?;
        cutter.finish()?.into_iter().try_for_each(|(chunk, rows)| {
            let others = self.leftovers.lock().expect("no holder panics").remove(&chunk);
            self.write_joined(chunk, others.into_iter().flatten().chain([rows]).collect())
        })
    }

    /// In as few parts as the limits allow.
    fn write_joined(&self, chunk: Interval, builders: Vec<PartBuilder<'a>>) -> Result<()> {
        let mut builders = builders.into_iter();
        let Some(mut joined) = builders.next() else { return Ok(()) };
        for builder in builders {
            match self.limits().exceeded_by(&[&joined, &builder]) {
                true => self.write(chunk, std::mem::replace(&mut joined, builder))?,
                false => joined.absorb(builder),
            }
        }
        self.write(chunk, joined)
    }

    fn limits(&self) -> Limits {
        Limits::new(self.settings.memory / self.settings.readers)
    }

    fn write(&self, chunk: Interval, rows: PartBuilder) -> Result<()> {
        // A lone reader's last part would otherwise leave the other cores idle.
        let threads = if rows.rows() < LEAST_ROWS_ALONE { 1 } else { threads::count() / self.settings.readers };
        let (part, slices) = rows.finish_in_files(self.settings.file_rows, threads);
        let (figures, digest) = (Figures::of(&part), Digest::of(&part, threads));
        let files = threads::map(threads, slices, |rows| self.write_file(chunk, &part, rows))
            .into_iter()
            .collect::<Result<_>>()?;
        self.staged
            .lock()
            .expect("no holder panics")
            .entry(chunk)
            .or_insert_with(|| empty(self.job, chunk))
            .add(files, figures, digest);
        (self.on_part)(chunk, part)
    }

    fn write_file(&self, chunk: Interval, part: &Part, rows: Range<usize>) -> Result<StagedFile> {
        let key = file_key(self.job, chunk, self.settings.run, self.files_begun.fetch_add(1, Ordering::Relaxed));
        let mut upload = self.uploads.begin(&key);
        format::write(self.job.format, part, rows.clone(), &mut upload).map_err(|error| upload.explain(error))?;
        let (bytes, checksum) = upload.finish()?;
        Ok(StagedFile { key, rows: rows.len() as u64, bytes, checksum: format!("{checksum:016x}") })
    }
}

/// The version that has no rows.
pub fn empty(job: &Job, chunk: Interval) -> Staged {
    Staged::empty(chunk, job.schema.fields().to_vec(), job.format)
}
