//! Turns frames into sorted files on the store, with their figures and digest.

mod cutter;
mod json;
mod parquet;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};
use std::thread;

use polars_core::frame::DataFrame;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::figures::{Digest, Figures};
use crate::interval::Interval;
use crate::job::Job;
use crate::part::Part;
use crate::store::{Store, Uploads};
use crate::transform::PartBuilder;
use crate::version::{Format, Staged, StagedFile};
use cutter::{Cutter, Limits};

/// A reader's last rows of a chunk wait for the other readers' if they are fewer, so small chunks get one file.
const LEAST_ROWS_ALONE: usize = 250_000;

/// Called with each part after it is staged, while its rows are still in memory.
pub type OnPart<'a> = &'a (dyn Fn(Interval, Part) -> Result<()> + Sync);

pub struct Settings<'a> {
    pub run: &'a str,
    pub memory: usize,
    pub readers: usize,
    /// The most rows in a file.
    pub file_rows: usize,
}

/// Stages the chunks of one run, from several readers at once. Its calls block.
pub struct Stager<'a> {
    job: &'a Job,
    chunks: &'a [Interval],
    settings: Settings<'a>,
    uploads: &'a Uploads,
    on_part: OnPart<'a>,
    files_begun: AtomicUsize,
    staged: Mutex<Vec<Staged>>,
    leftovers: Mutex<BTreeMap<usize, Vec<PartBuilder<'a>>>>,
}

impl<'a> Stager<'a> {
    pub fn new(
        job: &'a Job,
        chunks: &'a [Interval],
        settings: Settings<'a>,
        uploads: &'a Uploads,
        on_part: OnPart<'a>,
    ) -> Self {
        let staged = Mutex::new(
            chunks.iter().map(|&chunk| Staged::empty(chunk, job.schema.fields().to_vec(), job.format)).collect(),
        );
        Self { job, chunks, settings, uploads, on_part, files_begun: 0.into(), staged, leftovers: Mutex::default() }
    }

    /// Stages one reader's frames. A full part is encoded on another thread while the next one fills.
    pub fn collect(&self, feed: impl FnOnce(&mut dyn FnMut(DataFrame) -> Result<()>) -> Result<()>) -> Result<()> {
        let mut cutter = Cutter::new(&self.job.schema, self.chunks, self.limits());
        let (full, to_encode) = mpsc::sync_channel(0);
        thread::scope(|scope| {
            let encoder = scope.spawn(|| to_encode.into_iter().try_for_each(|(chunk, rows)| self.write(chunk, rows)));
            let encode = move |chunk, rows| full.send((chunk, rows)).map_err(|_| Error::bug("the encoder stopped"));
            let read = feed(&mut |frame| cutter.push(&frame, &encode)).and_then(|()| {
                for (chunk, rows) in cutter.into_rest() {
                    if rows.rows() < LEAST_ROWS_ALONE {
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

    /// Writes what the readers left over. The files are on the store after [`Uploads::flush`].
    pub fn finish(self) -> Result<Vec<Staged>> {
        let next = || self.leftovers.lock().expect("no holder panics").pop_first();
        let write_leftovers = || {
            while let Some((chunk, builders)) = next() {
                let mut joined = PartBuilder::new(self.job.schema.fields());
                for builder in builders {
                    if joined.rows() > 0 && self.limits().exceeded_by(&[&joined, &builder]) {
                        self.write(chunk, std::mem::replace(&mut joined, PartBuilder::new(self.job.schema.fields())))?;
                    }
                    joined.absorb(builder);
                }
                self.write(chunk, joined)?;
            }
            Ok::<_, Error>(())
        };
        thread::scope(|scope| {
            let writers: Vec<_> = (0..self.settings.readers).map(|_| scope.spawn(write_leftovers)).collect();
            writers.into_iter().try_for_each(|writer| writer.join().expect("a writer panicked"))
        })?;
        Ok(self.staged.into_inner().expect("no holder panics"))
    }

    fn limits(&self) -> Limits {
        Limits::new(self.settings.memory / self.settings.readers, self.settings.file_rows)
    }

    fn write(&self, chunk: usize, rows: PartBuilder) -> Result<()> {
        let part = rows.finish();
        let number = self.files_begun.fetch_add(1, Ordering::Relaxed);
        let key = file_key(self.job, self.chunks[chunk], self.settings.run, number);

        let mut upload = self.uploads.begin(&key);
        let written = match self.job.format {
            Format::Parquet => parquet::write(&part, &mut upload),
            Format::Json => json::write(&part, &mut upload),
            Format::JsonGzip => json::write_gzip(&part, &mut upload),
        };
        written.map_err(|error| upload.explain(error))?;
        let (bytes, checksum) = upload.finish()?;

        let file = StagedFile { key, rows: part.rows() as u64, bytes, checksum: format!("{checksum:016x}") };
        let (figures, digest) = (Figures::of(&part), Digest::of(&part));
        self.staged.lock().expect("no holder panics")[chunk].add(file, figures, digest);
        (self.on_part)(self.chunks[chunk], part)
    }
}

/// Where one run keeps one chunk's files.
pub fn folder(job: &Job, chunk: Interval, run: &str) -> String {
    format!("{}/data/{}/{run}/", job.datasource, chunk.slug())
}

pub fn file_key(job: &Job, chunk: Interval, run: &str, number: usize) -> String {
    format!("{}{number:05}.{}", folder(job, chunk, run), job.format.extension())
}

/// Reads a staged file back, and checks that it is the one that was written.
pub async fn read(store: &Store, staged: &Staged, file: &StagedFile) -> Result<Part> {
    let damaged = |why: &str| Error::data(format!("the staged file {} {why}", store.address(&file.key)));
    let bytes = store.get(&file.key).await?.ok_or_else(|| damaged("is gone"))?;
    if format!("{:016x}", xxh3_64(&bytes)) != file.checksum {
        return Err(damaged("has changed since it was written"));
    }
    tokio::task::block_in_place(|| {
        let mut rows = PartBuilder::new(&staged.fields);
        let sink = &mut |stored| rows.append(&stored, None);
        match staged.format {
            Format::Parquet => parquet::read(bytes, &staged.fields, sink),
            Format::Json => json::read(&bytes[..], &staged.fields, sink),
            Format::JsonGzip => json::read(flate2::read::GzDecoder::new(&bytes[..]), &staged.fields, sink),
        }?;
        Ok(rows.finish())
    })
}
