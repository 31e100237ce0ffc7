//! Where staged files lie on the store, and reading them back.

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::format;
use crate::interval::Interval;
use crate::job::Job;
use crate::part::Part;
use crate::schema::Field;
use crate::store::Uploads;
use crate::transform::{PartBuilder, Sink};
use crate::version::{Staged, StagedFile};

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
