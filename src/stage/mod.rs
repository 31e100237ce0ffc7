//! Turns frames into sorted files on the store, with their figures and digest.

mod cutter;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, mpsc};
use std::thread;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::figures::{Digest, Figures};
use crate::format;
use crate::interval::{Interval, MAX_CHUNKS, too_many_chunks};
use crate::job::Job;
use crate::part::Part;
use crate::schema::Field;
use crate::store::Uploads;
use crate::threads;
use crate::transform::{Flow, PartBuilder, Pour, Sink};
use crate::version::{Staged, StagedFile};
use cutter::Cutter;
pub use cutter::Limits;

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
        Self { job, settings, uploads, on_part, files_begun: 0.into(), staged, leftovers: Mutex::default() }
    }

    pub fn take(&self, flow: Flow) -> Result<()> {
        let least_rows_alone = if flow.is_cut { 0 } else { LEAST_ROWS_ALONE };
        let flow = if flow.threads < threads::count() { flow.working_ahead() } else { flow };
        flow.drain(|pour| self.collect(pour, least_rows_alone))
    }

    /// Stages one reader's rows. A full part is encoded on another thread while the next one fills.
    fn collect(&self, pour: Pour, least_rows_alone: usize) -> Result<()> {
        let mut cutter = Cutter::new(&self.job.schema, self.job.calendar, self.limits());
        let (full, to_encode) = mpsc::sync_channel(0);
        thread::scope(|scope| {
            let encoder = scope.spawn(|| to_encode.into_iter().try_for_each(|(chunk, rows)| self.write(chunk, rows)));
            let encode = move |chunk, rows| full.send((chunk, rows)).map_err(|_| Error::bug("the encoder stopped"));
            let read = pour(&mut |stored| cutter.push(&stored, &encode)).and_then(|()| {
                for (chunk, rows) in cutter.into_rest() {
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
        threads::on_each(self.settings.readers, write_leftovers)?;
        let staged = self.staged.into_inner().expect("no holder panics");
        if staged.len() > MAX_CHUNKS { Err(too_many_chunks()) } else { Ok(staged.into_values().collect()) }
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

pub fn chunk_folder(job: &Job, chunk: Interval) -> String {
    format!("{}/data/{}/", job.home(), chunk.slug())
}

/// Where one run keeps one chunk's files.
pub fn folder(job: &Job, chunk: Interval, run: &str) -> String {
    format!("{}{run}/", chunk_folder(job, chunk))
}

pub fn file_key(job: &Job, chunk: Interval, run: &str, number: usize) -> String {
    format!("{}{number:05}.{}", folder(job, chunk, run), job.format.extension())
}

/// A staged file's bytes, having checked that they are the ones that were written. It blocks.
pub fn fetch(uploads: &Uploads, file: &StagedFile) -> Result<Bytes> {
    let damaged = |why: &str| {
        Error::data(format!("the staged file {} {why}", uploads.store().address(&file.key)))
            .note("Restore it from a backup, or give the chunk up with `delete` and load it again.")
    };
    let bytes = uploads.get(&file.key)?.ok_or_else(|| damaged("is gone"))?;
    if format!("{:016x}", xxh3_64(&bytes)) == file.checksum {
        Ok(bytes)
    } else {
        Err(damaged("has changed since it was written"))
    }
}

/// Reads a staged file back as these fields. It blocks.
pub fn read(uploads: &Uploads, staged: &Staged, file: &StagedFile, fields: &[Field], sink: Sink) -> Result<()> {
    // Under a name that no file has, a field that the file holds as another kind reads as null.
    let is_retyped = |field: &Field| staged.fields.iter().any(|own| own.name == field.name && own.kind != field.kind);
    let readable = |field: &Field| Field {
        name: if is_retyped(field) { format!(",{}", field.name) } else { field.name.clone() },
        ..field.clone()
    };
    format::read(staged.format, fetch(uploads, file)?, &Vec::from_iter(fields.iter().map(readable)), sink)
}

/// A staged file as the part that it was made from. It blocks.
pub fn read_part(uploads: &Uploads, staged: &Staged, file: &StagedFile) -> Result<Part> {
    let mut rows = PartBuilder::new(&staged.fields);
    read(uploads, staged, file, &staged.fields, &mut |stored| {
        rows.append(&stored, None);
        Ok(())
    })?;
    Ok(rows.finish())
}
