//! Working data, in memory while there is room and then in a temporary file that has no name.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use bytes::Bytes;

use crate::error::{Error, Result};

pub struct Spill {
    room: AtomicUsize,
    file: OnceLock<std::io::Result<File>>,
    length: AtomicU64,
}

/// Bytes that are in memory or in the file.
#[derive(Clone)]
pub enum Held {
    Memory(Bytes),
    Spilled(Range<u64>),
}

impl Held {
    pub fn length(&self) -> usize {
        match self {
            Self::Memory(bytes) => bytes.len(),
            Self::Spilled(range) => (range.end - range.start) as usize,
        }
    }
}

impl Spill {
    pub fn new(room: usize) -> Self {
        Self { room: room.into(), file: OnceLock::new(), length: 0.into() }
    }

    /// Whether so many more bytes may stay in memory.
    pub fn admits(&self, bytes: usize) -> bool {
        self.room.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |room| room.checked_sub(bytes)).is_ok()
    }

    pub fn hold(&self, bytes: Vec<u8>) -> Result<Held> {
        if self.admits(bytes.capacity()) {
            Ok(Held::Memory(bytes.into()))
        } else {
            self.write(&bytes).map(Held::Spilled)
        }
    }

    pub fn fetch(&self, held: &Held) -> Result<Bytes> {
        match held {
            Held::Memory(bytes) => Ok(bytes.clone()),
            Held::Spilled(range) => self.read(range.clone()),
        }
    }

    pub fn write(&self, bytes: &[u8]) -> Result<Range<u64>> {
        let start = self.length.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        self.file()?.write_all_at(bytes, start).map_err(|error| failure(&error))?;
        Ok(start..start + bytes.len() as u64)
    }

    pub fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.file()?.read_exact_at(&mut bytes, range.start).map_err(|error| failure(&error))?;
        Ok(bytes.into())
    }

    fn file(&self) -> Result<&File> {
        self.file.get_or_init(tempfile::tempfile).as_ref().map_err(failure)
    }
}

fn failure(error: &std::io::Error) -> Error {
    Error::unavailable(format!("cannot spill to {}: {error}", std::env::temp_dir().display()))
        .note("Free some space there, set TMPDIR to a larger disk, or raise --memory.")
}
