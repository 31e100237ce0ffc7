//! CSV, newline-JSON and Parquet files, plain or gzip, in a folder or on S3. The content tells which, not the name.

mod csv;
mod describe;
mod dialect;
mod json;
mod parquet;
mod records;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::sync::{Arc, Mutex};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use tokio::runtime::Handle;
use xxhash_rust::xxh3::Xxh3;

use super::{Batch, Request, Scope, Sink};
use crate::error::{Error, Result, excerpt, nearest};
use crate::job::{Files, Job};
use crate::schema::{Column, Schema, Type};
use crate::store::{Object, Store};
use crate::transform::{Pinner, Tally, Window};

pub use describe::describe;

const BUFFER_BYTES: usize = 256 << 10;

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

fn no_match(options: &Files) -> Error {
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

    fn unreadable(&self, error: impl std::fmt::Display) -> Error {
        Error::data(format!("cannot read {}: {error}", self.address()))
    }
}

/// The files of one read. Threads take a file each, and share the row groups of a Parquet file.
pub struct Queue {
    options: Files,
    window: Window,
    /// Positions of the columns that even a delete must have.
    key: Vec<usize>,
    /// Whether the files are remembered as applied.
    is_hashed: bool,
    waiting: Mutex<Vec<Task>>,
}

enum Task {
    File(SourceFile),
    RowGroup(SourceFile, Arc<parquet::Opened>, usize),
}

/// One file, or part of one, on its way to a sink.
struct Rows<'a, 'p> {
    file: &'a SourceFile,
    queue: &'a Queue,
    pinner: Pinner<'p>,
    sink: Sink<'a>,
    bytes: usize,
}

impl Queue {
    pub(super) fn open(options: &Files, job: &Job, request: &Request) -> Result<Self> {
        let files = match request.scope {
            Scope::Files(files) => files.to_vec(),
            _ => Some(list_files(options)?).filter(|files| !files.is_empty()).ok_or_else(|| no_match(options))?,
        };
        let waiting = Mutex::new(files.into_iter().rev().map(Task::File).collect());
        Ok(Self {
            options: options.clone(),
            window: request.window(),
            key: job.key.clone(),
            is_hashed: matches!(request.scope, Scope::Files(_)),
            waiting,
        })
    }

    pub fn addresses(&self) -> Vec<String> {
        let address = |task: &Task| match task {
            Task::File(file) | Task::RowGroup(file, ..) => file.address(),
        };
        self.waiting.lock().expect("no holder panics").iter().rev().map(address).collect()
    }

    pub fn read(&self, schema: &Schema, sink: Sink) -> Result<Tally> {
        let mut tally = Tally::default();
        loop {
            let mut waiting = self.waiting.lock().expect("no holder panics");
            let Some(task) = waiting.pop() else { return Ok(tally) };
            // While the last file is opened the other threads wait here, since it may have row groups for them.
            let mut waiting = waiting.is_empty().then_some(waiting);
            let (Task::File(file) | Task::RowGroup(file, ..)) = &task;
            let mut rows =
                Rows { file, queue: self, pinner: Pinner::new(schema, self.window), sink: &mut *sink, bytes: 0 };
            match &task {
                Task::RowGroup(_, opened, group) => {
                    drop(waiting);
                    opened.read(*group, &mut rows)?;
                }
                Task::File(_) => match sniff(file, &self.options, self.is_hashed)? {
                    Content::Text(text) => {
                        drop(waiting);
                        rows.read_text(text)?;
                    }
                    Content::Parquet(handle) => {
                        let opened = Arc::new(parquet::Opened::new(handle, &rows)?);
                        let groups =
                            (0..opened.groups()).rev().map(|group| Task::RowGroup(file.clone(), opened.clone(), group));
                        waiting.get_or_insert_with(|| self.waiting.lock().expect("no holder panics")).extend(groups);
                    }
                },
            }
            tally.add(rows.pinner.into_tally());
        }
    }
}

fn sniff(file: &SourceFile, options: &Files, is_hashed: bool) -> Result<Content> {
    let failed = |error| file.unreadable(error);
    let mut plain = BufReader::new(file.open(is_hashed)?);
    let mut content: Box<dyn BufRead> = match plain.fill_buf().map_err(failed)? {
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
            Err(file.unreadable("it is a workbook or a zip; save it as CSV"))
        }
        _ => {
            let mut decoder = DecodeReaderBytesBuilder::new();
            decoder.encoding(options.encoding).bom_override(true).utf8_passthru(true).strip_bom(true);
            Ok(Content::Text(Box::new(decoder.build(content))))
        }
    }
}

enum Content {
    Parquet(File),
    Text(Box<dyn Read>),
}

impl<'p> Rows<'_, 'p> {
    fn read_text(&mut self, mut text: Box<dyn Read>) -> Result<()> {
        let mut head = Vec::new();
        text.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut head).map_err(|error| self.file.unreadable(error))?;
        let whole = BufReader::with_capacity(BUFFER_BYTES, head.as_slice().chain(text));
        self.pinner.describe_rows(format!("line # of {}", self.file.address()));
        match head.trim_ascii_start() {
            [b'{', ..] => json::read(whole, self)?,
            [b'[', rest @ ..] if rest.trim_ascii_start().starts_with(b"{") => {
                return Err(self
                    .file
                    .unreadable("it is one JSON array; write one object on each line, as `jq -c '.[]'` does"));
            }
            _ => csv::read(&head, whole, self)?,
        }
        self.flush()
    }

    fn columns(&self) -> &'p [Column] {
        &self.pinner.schema().columns
    }

    fn options(&self) -> &Files {
        &self.queue.options
    }

    fn is_full_load(&self) -> bool {
        self.options().layout.is_full_load(&self.file.object.key)
    }

    /// Notes that a row of this many bytes was added, and passes the frame on if it is full.
    fn added(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        if self.pinner.rows() >= Pinner::FRAME_ROWS || self.bytes >= Pinner::FRAME_BYTES {
            self.flush()
        } else {
            Ok(())
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.bytes = 0;
        let file = Some((self.file.object.key.as_str(), self.pinner.first_number()));
        (self.sink)(Batch { frame: self.pinner.take_frame()?, file })
    }

    /// The position of each column among a file's names, which may differ in case, spaces and punctuation.
    fn find_columns(&self, names: &[&str]) -> Result<Vec<Option<usize>>> {
        let find = |column: &Column| {
            let matching =
                |same: &dyn Fn(&str) -> bool| (0..names.len()).filter(|&at| same(names[at])).collect::<Vec<_>>();
            let exact = matching(&|name| name == column.name);
            // A name that is exactly another column's is that column's.
            let is_free = |name: &str| self.columns().iter().all(|other| other.name != name);
            let alike = || matching(&|name| is_free(name) && plain_name(name) == plain_name(&column.name));
            match (if exact.is_empty() { alike() } else { exact })[..] {
                [] => Ok(None),
                [position] => Ok(Some(position)),
                _ => Err(Error::data(format!(
                    "{} has more than one column named `{}`",
                    self.file.address(),
                    column.name
                ))),
            }
        };
        self.columns().iter().map(find).collect()
    }

    /// Fails if the file lacks a column that it needs. One that only deletes needs only the key.
    fn require(&self, has: impl Fn(usize) -> bool, names: &[&str], only_deletes: bool) -> Result<()> {
        let is_needed = |(position, column): &(usize, &Column)| match column.pinned {
            Type::Op => self.options().needs_op && !self.is_full_load(),
            _ => !column.keep && (!only_deletes || self.queue.key.contains(position)),
        };
        match self.columns().iter().enumerate().filter(is_needed).find(|&(position, _)| !has(position)) {
            None => Ok(()),
            Some((_, Column { name, .. })) => Err(Error::data(format!(
                "{} has no column `{name}`; did you mean `{}`? It has {}",
                self.file.address(),
                nearest(name, names.iter().copied()).unwrap_or_default(),
                excerpt(&names.join(", "), 300)
            ))),
        }
    }

    fn fault(&self, line: u64, why: impl std::fmt::Display) -> Error {
        Error::data(format!("line {line} of {}: {why}", self.file.address()))
    }
}

fn plain_name(name: &str) -> String {
    name.chars().filter(|c| !c.is_whitespace() && !"_-".contains(*c)).flat_map(char::to_lowercase).collect()
}
