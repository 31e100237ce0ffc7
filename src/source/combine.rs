//! Reads all of a job's sources: one after another, or through its transform.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use polars_core::frame::DataFrame;

use super::input::Input;
use super::sql::Template;
use super::{Batch, Consume, Scope, Settled, Sink};
use crate::error::{Error, Result};
use crate::job::{Hooks, Job, Origin, Relation, Source, Sql};
use crate::query::{self, Query};
use crate::transform::{Pinner, Tally, Window, pin_frame};

/// Enough rows to repay planning the query.
const LEAST_BATCH_ROWS: usize = 100_000;

/// A read that is ready to start. Its calls block.
pub struct Reading<'a> {
    job: &'a Job,
    scope: Scope<'a>,
    memory: usize,
    /// For a transform that runs once for each chunk, those of the first.
    inputs: Vec<Input>,
}

impl<'a> Reading<'a> {
    /// Reads no rows yet. For each database, it takes the snapshot and checks the columns.
    pub fn open(job: &'a Job, scope: Scope<'a>, memory: usize) -> Result<Self> {
        Ok(Self { job, scope, memory, inputs: open_all(job, passes(job, scope)[0].0)? })
    }

    pub fn readers(&self) -> usize {
        self.inputs.iter().map(Input::readers).max().unwrap_or(1)
    }

    pub fn settled(&self) -> Option<&Settled> {
        self.inputs.first()?.settled()
    }

    /// What [`super::tables_read`] cannot see before the hooks have run.
    pub fn tables(&self) -> Vec<String> {
        self.inputs.iter().flat_map(Input::tables).cloned().collect()
    }

    pub fn read(mut self, consume: Consume) -> Result<Tally> {
        let (job, total) = (self.job, Mutex::new(Tally::default()));
        for (scope, window) in passes(job, self.scope) {
            let inputs = if self.inputs.is_empty() { open_all(job, scope)? } else { std::mem::take(&mut self.inputs) };
            let pass = Pass { job, window, memory: self.memory, total: &total };
            match &job.transform {
                Some(query) => pass.transform(query, inputs, consume)?,
                None => {
                    inputs.into_iter().enumerate().try_for_each(|(number, input)| pass.read(number, input, consume))?
                }
            }
        }
        Ok(total.into_inner().expect("no holder panics"))
    }
}

/// The SQL that a read would run and the files that it would open. No hook is run. It blocks.
pub fn plan(job: &Job, scope: Scope) -> Result<(Vec<String>, Vec<String>)> {
    let (mut statements, mut files, scope) = (Vec::new(), Vec::new(), passes(job, scope)[0].0);
    for source in &job.sources {
        let mut bare = source.clone();
        let Origin::Sql(sql) = &mut bare.origin else {
            files.extend(Input::open(job, source, scope)?.plan());
            continue;
        };
        let Hooks { before, after, on_change } = std::mem::take(&mut sql.hooks);
        // What `before` would make is not there, so such a query cannot be checked.
        let reads = match &sql.relation {
            _ if before.is_empty() => Input::open(job, &bare, scope)?.plan(),
            Relation::Table(table) => vec![format!("SELECT * FROM {table}")],
            Relation::Query(query) => vec![query.trim().to_owned()],
        };
        let label = |name: &'static str| move |sql: String| format!("-- {name}\n{}", sql.trim().trim_end_matches(';'));
        statements.extend(before.into_iter().map(label("before")).chain(reads));
        statements.extend(after.into_iter().map(label("after")).chain(on_change.into_iter().map(label("on_change"))));
    }
    Ok((statements, files))
}

/// What to read, and what then to do with a transform's rows of other times.
fn passes<'a>(job: &Job, scope: Scope<'a>) -> Vec<(Scope<'a>, Window)> {
    let has_bounds = |sql: &Sql| {
        let query = if let Relation::Query(query) = &sql.relation { Some(query) } else { None };
        query.into_iter().chain(&sql.hooks.before).any(|sql| Template::new(sql).has_bounds())
    };
    let is_filtered = job.sources.iter().any(|source| source.schema.has_time || source.sql().is_some_and(has_bounds));
    match scope {
        // One chunk at a time, so that its rows do not depend on which others were loaded with it.
        Scope::Chunks(chunks) if job.transform.is_some() && is_filtered => {
            chunks.chunks(1).map(|chunk| (Scope::Chunks(chunk), Window::Promised(chunk[0]))).collect()
        }
        Scope::Chunks(_) if job.pinned.has_time => vec![(scope, Window::Filter(scope.span()))],
        _ => vec![(scope, Window::All)],
    }
}

fn open_all(job: &Job, scope: Scope) -> Result<Vec<Input>> {
    job.sources.iter().map(|source| Input::open(job, source, scope).map_err(naming(job, source))).collect()
}

fn naming<'a>(job: &'a Job, source: &'a Source) -> impl Fn(Error) -> Error + 'a {
    |error| if job.sources.len() > 1 { error.context(format!("input `{}`", source.name)) } else { error }
}

/// One reading of every source.
struct Pass<'a> {
    job: &'a Job,
    window: Window,
    memory: usize,
    total: &'a Mutex<Tally>,
}

impl Pass<'_> {
    fn read(&self, number: usize, input: Input, consume: Consume) -> Result<()> {
        let tally = input.read(consume).map_err(naming(self.job, &self.job.sources[number]))?;
        self.total.lock().expect("no holder panics").add(tally);
        Ok(())
    }

    /// Streams one input past the others, if the query allows it. One with a time is likely to be the largest.
    fn transform(&self, query: &Query, inputs: Vec<Input>, consume: Consume) -> Result<()> {
        let sources = &self.job.sources;
        let streamed = query.splittable.iter().copied().min_by_key(|&table| !sources[table].schema.has_time);
        let mut frames: Vec<DataFrame> = sources.iter().map(|source| query::blank(&source.schema.columns, 0)).collect();
        let (held_bytes, mut stream) = (AtomicUsize::new(0), None);
        for (number, input) in inputs.into_iter().enumerate() {
            if Some(number) == streamed {
                stream = Some((number, input));
            } else {
                self.hold(number, input, &mut frames[number], &held_bytes)?;
            }
        }
        let Some((number, input)) = stream else {
            return consume(&mut |sink| self.emit(query.run(frames.clone())?, sink));
        };
        // A join hashes the other tables anew for each batch.
        let batch_rows = frames.iter().map(DataFrame::height).fold(LEAST_BATCH_ROWS, usize::max);
        let batch_bytes = self.memory / 8 / input.readers();
        self.read(number, input, &|pour| {
            consume(&mut |sink| {
                let (mut waiting, mut bytes) = (frames[number].clone(), 0);
                let mut run = |waiting: &mut DataFrame| {
                    let mut frames = frames.clone();
                    std::mem::swap(&mut frames[number], waiting.rechunk_mut());
                    self.emit(query.run(frames)?, sink)
                };
                pour(&mut |batch| {
                    bytes += bytes_of(&batch.frame);
                    if waiting.vstack_mut(&batch.frame)?.height() >= batch_rows || bytes >= batch_bytes {
                        bytes = 0;
                        run(&mut waiting)?;
                    }
                    Ok(())
                })?;
                run(&mut waiting)
            })
        })
    }

    fn hold(&self, number: usize, input: Input, frame: &mut DataFrame, held_bytes: &AtomicUsize) -> Result<()> {
        let (frame, room) = (Mutex::new(frame), self.memory / 4);
        self.read(number, input, &|pour| {
            pour(&mut |batch| {
                if held_bytes.fetch_add(bytes_of(&batch.frame), Ordering::Relaxed) > room {
                    return Err(Error::usage("the transform needs this input whole, and it takes more than a quarter of --memory")
                        .note("Raise --memory. The first input with a time is streamed if the transform only filters, derives and joins it."));
                }
                frame.lock().expect("no holder panics").vstack_mut(&batch.frame)?;
                Ok(())
            })
        })?;
        frame.into_inner().expect("no holder panics").rechunk_mut();
        Ok(())
    }

    fn emit(&self, result: DataFrame, sink: Sink) -> Result<()> {
        let mut pinner = Pinner::new(&self.job.pinned, self.window);
        pinner.describe_rows("a row of the transform's result".to_owned());
        let result = result.select(self.job.pinned.columns.iter().map(|column| column.name.as_str()))?;
        pin_frame(&result, &mut pinner, |frame| sink(Batch { frame, file: None }))?;
        self.total.lock().expect("no holder panics").add(pinner.into_tally());
        Ok(())
    }
}

/// Polars leaves out the 16 bytes that each string takes beside its text.
fn bytes_of(frame: &DataFrame) -> usize {
    frame.estimated_size()
        + 16 * frame.height() * frame.columns().iter().filter(|column| column.dtype().is_string()).count()
}
