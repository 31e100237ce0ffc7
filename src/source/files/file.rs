//! Finding a source's files, and opening one. The content tells what it is, not the name.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::sync::{Arc, Mutex};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use tokio::runtime::Handle;
use xxhash_rust::xxh3::Xxh3;

use crate::error::{Error, Result};
use crate::job::Files;
use crate::store::{Object, Store};

const BUFFER_BYTES: usize = 256 << 10;

pub type Text = Box<dyn BufRead + Send>;

pub enum Content {
    Parquet(File),
    /// In UTF-8, with a copy of its first bytes.
    Text {
        head: Vec<u8>,
        whole: Text,
    },
}

#[derive(Clone)]
pub struct SourceFile {
    pub object: Object,
    store: Store,
    runtime: Handle,
    /// Set once an upsert has opened the file.
    content_hash: Arc<Mutex<Option<u128>>>,
}

/// The files that match, in order of name. It blocks.
pub fn list_files(files: &Files) -> Result<Vec<SourceFile>> {
    let (runtime, pattern) = (Handle::current(), files.pattern.as_str());
    let store = runtime.block_on(Store::open(&files.base));
    let mut objects =
        runtime.block_on(store.objects(&pattern[..pattern.find(['*', '?', '[']).unwrap_or(pattern.len())]))?;
    let options = glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
    // Writers mark their unfinished work, and their own bookkeeping, with such names.
    let is_hidden = |key: &str| key.split('/').any(|name| name.starts_with(['.', '_']) || name.starts_with("~$"));
    objects
        .retain(|Object { key, .. }| key == pattern || (files.pattern.matches_with(key, options) && !is_hidden(key)));
    objects.sort_by(|a, b| a.key.cmp(&b.key));
    let file =
        |object| SourceFile { object, store: store.clone(), runtime: runtime.clone(), content_hash: Arc::default() };
    Ok(objects.into_iter().map(file).collect())
}

pub fn no_match(options: &Files) -> Error {
    Error::usage(format!("no file matches `{}`; a relative path starts at the job's folder", options.written))
}

impl SourceFile {
    pub fn address(&self) -> String {
        self.store.address(&self.object.key).to_string()
    }

    /// Of the bytes that were read, or else of the file as it is now.
    pub fn content_hash(&self) -> Result<u128> {
        let known = *self.content_hash.lock().expect("no holder panics");
        known.map_or_else(|| self.open(true).and_then(|_| self.content_hash()), Ok)
    }

    fn open(&self, is_hashed: bool) -> Result<File> {
        let mut file = self.runtime.block_on(self.store.open_file(&self.object))?;
        if is_hashed {
            let mut hash = Xxh3::new();
            io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, &file), &mut hash)
                .and_then(|_| file.rewind())
                .map_err(|error| self.unreadable(error))?;
            *self.content_hash.lock().expect("no holder panics") = Some(hash.digest128());
        }
        Ok(file)
    }

    pub(super) fn content(&self, options: &Files, is_hashed: bool) -> Result<Content> {
        let failed = |error| self.unreadable(error);
        let mut plain = BufReader::new(self.open(is_hashed)?);
        let mut content: Text = match plain.fill_buf().map_err(failed)? {
            [b'P', b'A', b'R', b'1', ..] => return Ok(Content::Parquet(plain.into_inner())),
            [0x1f, 0x8b, ..] => Box::new(BufReader::new(MultiGzDecoder::new(plain))),
            _ => Box::new(plain),
        };
        match content.fill_buf().map_err(failed)? {
            [b'P', b'A', b'R', b'1', ..] => {
                let mut copy = tempfile::tempfile().map_err(Error::unavailable)?;
                io::copy(&mut content, &mut copy).map_err(failed)?;
                Ok(Content::Parquet(copy))
            }
            [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
                Err(self.unreadable("it is a workbook or a zip; save it as CSV, or unzip it"))
            }
            _ => {
                let mut decoder = DecodeReaderBytesBuilder::new();
                decoder.encoding(options.encoding).bom_override(true).utf8_passthru(true).strip_bom(true);
                let (mut text, mut head) = (decoder.build(content), Vec::new());
                text.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut head).map_err(failed)?;
                let whole = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(head.clone()).chain(text));
                Ok(Content::Text { head, whole: Box::new(whole) })
            }
        }
    }

    pub(super) fn unreadable(&self, error: impl std::fmt::Display) -> Error {
        Error::data(format!("cannot read {}: {error}", self.address()))
    }
}
