//! Streams files to a store from ordinary threads, while those threads go on working.

use std::io;
use std::mem::take;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinHandle;
use xxhash_rust::xxh3::Xxh3;

use super::Store;
use crate::error::{Error, Result};

/// Every part but the last has this size, as some stores demand. S3's 10,000 parts then allow 78 GiB.
pub const PIECE_BYTES: usize = 8 << 20;
/// A small file counts as this much, which bounds the number of requests too.
const LEAST_CHARGE: usize = 1 << 20;

/// The files that one run writes to a store.
pub struct Uploads {
    store: Store,
    runtime: Handle,
    /// Bytes that may be under way.
    room: Arc<Semaphore>,
    begun: Mutex<(Vec<String>, Vec<JoinHandle<()>>)>,
    failure: Arc<OnceLock<Error>>,
}

pub struct Piece {
    pub bytes: Bytes,
    pub is_last: bool,
    /// Whether the file has a checksum of its own that its reader checks, so that the store need not hash it too.
    pub checks_itself: bool,
    _room: OwnedSemaphorePermit,
}

/// One file. Dropped unfinished, it leaves nothing on the store.
pub struct Upload<'a> {
    uploads: &'a Uploads,
    pieces: mpsc::UnboundedSender<Piece>,
    buffer: Vec<u8>,
    length: u64,
    checksum: Xxh3,
}

impl Uploads {
    /// Takes a small share of the run's `memory`.
    pub fn new(store: &Store, memory: usize) -> Self {
        let room = Arc::new(Semaphore::new((memory / 32).clamp(2 * PIECE_BYTES, 8 * PIECE_BYTES)));
        Self {
            store: store.clone(),
            runtime: Handle::current(),
            room,
            begun: Mutex::default(),
            failure: Arc::default(),
        }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Reads from the store. It blocks.
    pub fn get(&self, key: &str) -> Result<Option<Bytes>> {
        self.runtime.block_on(self.store.get(key))
    }

    pub fn begin(&self, key: &str) -> Upload<'_> {
        let (pieces, receiver) = mpsc::unbounded_channel();
        let (store, failure, own_key) = (self.store.clone(), self.failure.clone(), key.to_owned());
        let task = self.runtime.spawn(async move {
            let uploaded = match store {
                Store::Folder(folder) => folder.upload(&own_key, receiver).await,
                Store::S3(s3) => s3.upload(&own_key, receiver).await,
            };
            uploaded.unwrap_or_else(|error| drop(failure.set(error)));
        });
        let (keys, tasks) = &mut *self.begun.lock().expect("no holder panics");
        keys.push(key.to_owned());
        tasks.push(task);
        Upload { uploads: self, pieces, buffer: Vec::new(), length: 0, checksum: Xxh3::new() }
    }

    /// Writes a zip that is in memory already, cut into pieces of [`PIECE_BYTES`].
    pub fn put_zip(&self, key: &str, pieces: Vec<Vec<u8>>) -> Result<()> {
        let (upload, count) = (self.begin(key), pieces.len());
        pieces.into_iter().zip(1..).try_for_each(|(piece, number)| upload.send(piece.into(), number == count, true))
    }

    /// Waits until every finished file is on the store.
    pub async fn flush(&self) -> Result<()> {
        let tasks = take(&mut self.begun.lock().expect("no holder panics").1);
        futures::future::try_join_all(tasks).await?;
        self.check()
    }

    /// Puts the files so far out of reach of [`Self::discard`], because a record names them.
    pub fn keep(&self) {
        self.begun.lock().expect("no holder panics").0.clear();
    }

    /// Deletes the chosen files, and says whether it could. A failure leaves an orphan for `gc`, and no more.
    pub async fn discard(&self, chosen: impl Fn(&str) -> bool) -> bool {
        self.flush().await.ok();
        let keys: Vec<String> =
            self.begun.lock().expect("no holder panics").0.extract_if(.., |key| chosen(key)).collect();
        self.store.delete(&keys).await.is_ok()
    }

    fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl Upload<'_> {
    /// Gives the file's length and checksum. It is on the store after [`Uploads::flush`].
    pub fn finish(mut self) -> Result<(u64, u64)> {
        let last = take(&mut self.buffer);
        self.send(last.into(), true, false)?;
        Ok((self.length, self.checksum.digest()))
    }

    /// The store's own error, which an encoder only passes on as text.
    pub fn explain(&self, error: Error) -> Error {
        self.uploads.check().err().unwrap_or(error)
    }

    fn send(&self, bytes: Bytes, is_last: bool, checks_itself: bool) -> Result<()> {
        let room = self.uploads.room.clone().acquire_many_owned(bytes.len().max(LEAST_CHARGE) as u32);
        let _room = futures::executor::block_on(room).map_err(Error::bug)?;
        // The receiver goes only when its upload has failed, and `flush` reports that.
        self.pieces.send(Piece { bytes, is_last, checks_itself, _room }).ok();
        self.uploads.check()
    }
}

impl io::Write for Upload<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.buffer.len() == PIECE_BYTES && !bytes.is_empty() {
            let full = std::mem::replace(&mut self.buffer, Vec::with_capacity(PIECE_BYTES));
            self.send(full.into(), false, false).map_err(io::Error::other)?;
        }
        let bytes = &bytes[..bytes.len().min(PIECE_BYTES - self.buffer.len())];
        self.buffer.extend_from_slice(bytes);
        self.checksum.update(bytes);
        self.length += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
