//! CSV, newline-JSON and Parquet files, plain or gzip, in a folder or on S3.

mod csv;
mod describe;
mod dialect;
mod file;
mod json;
mod parquet;
mod records;
mod rows;

use std::sync::{Arc, Mutex};

use super::{Request, Scope, Sink};
use crate::error::Result;
use crate::job::{Files, Job};
use crate::schema::Schema;
use crate::threads;
use crate::transform::{Pinner, Tally, Window};
pub use csv::NULL_WORDS;
pub use describe::describe;
use file::{Content, no_match};
pub use file::{SourceFile, list_files};
use rows::Rows;

/// The files of one read. Threads take a file each, and share the row groups of a Parquet file and the last text files.
pub struct Queue {
    options: Files,
    window: Window,
    /// Positions of the columns that even a delete must have.
    key: Vec<usize>,
    /// Whether the files are remembered as applied.
    is_hashed: bool,
    waiting: Mutex<Vec<(SourceFile, Task)>>,
}

#[derive(Clone)]
enum Task {
    Open,
    RowGroup(Arc<parquet::Opened>, usize),
    /// Threads take turns to read some rows, which each then pins.
    Csv(Arc<csv::Opened>),
    Json(Arc<json::Opened>),
}

impl Queue {
    pub(super) fn open(options: &Files, job: &Job, request: &Request) -> Result<Self> {
        let files = match request.scope {
            Scope::Files(files) => files.to_vec(),
            _ => Some(list_files(options)?).filter(|files| !files.is_empty()).ok_or_else(|| no_match(options))?,
        };
        let waiting = Mutex::new(files.into_iter().rev().map(|file| (file, Task::Open)).collect());
        Ok(Self {
            options: options.clone(),
            window: request.window(),
            key: job.key.clone(),
            is_hashed: matches!(request.scope, Scope::Files(_)),
            waiting,
        })
    }

    pub fn addresses(&self) -> Vec<String> {
        self.waiting.lock().expect("no holder panics").iter().rev().map(|(file, _)| file.address()).collect()
    }

    pub fn read(&self, schema: &Schema, sink: Sink) -> Result<Tally> {
        let (mut tally, threads) = (Tally::default(), threads::count());
        loop {
            let mut waiting = self.waiting.lock().expect("no holder panics");
            let Some((file, task)) = waiting.pop() else { return Ok(tally) };
            let sharers = threads.saturating_sub(waiting.len()).max(1);
            // While the last file is opened the other threads wait here, since it will have work for them.
            let waiting = (waiting.is_empty() && matches!(task, Task::Open)).then_some(waiting);
            let mut rows =
                Rows { file: &file, queue: self, pinner: Pinner::new(schema, self.window), sink: &mut *sink };
            rows.pinner.describe_rows(format!("line # of {}", file.address()));
            match task {
                Task::Open => {
                    let tasks = self.tasks_of(&rows, sharers)?.into_iter().rev().map(|task| (file.clone(), task));
                    waiting.unwrap_or_else(|| self.waiting.lock().expect("no holder panics")).extend(tasks);
                }
                Task::RowGroup(opened, group) => opened.read(group, &mut rows)?,
                Task::Csv(opened) => opened.read(&mut rows)?,
                Task::Json(opened) => opened.read(&mut rows)?,
            }
            tally.add(rows.pinner.into_tally());
        }
    }

    fn tasks_of(&self, rows: &Rows, sharers: usize) -> Result<Vec<Task>> {
        let (head, whole) = match rows.file.content(&self.options, self.is_hashed)? {
            Content::Text { head, whole } => (head, whole),
            Content::Parquet(handle) => {
                let opened = Arc::new(parquet::Opened::new(handle, rows)?);
                return Ok((0..opened.groups()).map(|group| Task::RowGroup(opened.clone(), group)).collect());
            }
        };
        let task = match head.trim_ascii_start() {
            [b'{', ..] => Some(Task::Json(Arc::new(json::Opened::new(whole, rows)))),
            [b'[', rest @ ..] if rest.trim_ascii_start().starts_with(b"{") => {
                let why = "it is one JSON array; write one object on each line, as `jq -c '.[]'` does";
                return Err(rows.file.unreadable(why));
            }
            _ => csv::Opened::new(&head, whole, rows)?.map(|opened| Task::Csv(Arc::new(opened))),
        };
        Ok(task.map_or_else(Vec::new, |task| vec![task; sharers]))
    }
}
