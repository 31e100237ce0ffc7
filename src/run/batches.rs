//! Loads many chunks, a batch at a time and the newest first. Chunks fail one by one.

use std::cell::Cell;
use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::time::Duration;

use chrono::Utc;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use super::record::UNTOUCHED;
use super::report::{Done, Report};
use super::session::Session;
use super::{Options, Run};
use crate::error::{Error, Kind, Result};
use crate::interval::Interval;
use crate::job::Job;
use crate::ledger::{self, Ledger, Terms};
use crate::progress::{Event, Progress};
use crate::source::{self, Scope};
use crate::stage;
use crate::stop;
use crate::store::Store;
use crate::version::{Cause, Version};

/// A batch grows until it has about this many rows: enough to repay a task, and few enough to lose little in a crash.
const BATCH_ROWS: u64 = 10_000_000;
const FIRST_BATCH: usize = 4;
const MOST_GROWTH: usize = 256;

/// How a long piece of work shares the process with others.
#[derive(Clone, Copy)]
pub struct Pace<'a> {
    /// The most chunks under way at once.
    pub chunks: NonZeroUsize,
    /// Each batch waits for a turn. Once it is closed, no other begins.
    pub turns: &'a Semaphore,
}

impl Pace<'_> {
    /// A month of hours, and what one of Druid's tasks takes.
    pub const CHUNKS: NonZeroUsize = NonZeroUsize::new(750).unwrap();
}

/// Says which chunks want loading at a given time, in order.
pub type Wanted<'a> = &'a dyn Fn(&Ledger, i64) -> Vec<Interval>;

pub struct Batches<'a> {
    pub job: &'a Job,
    pub wanted: Wanted<'a>,
    pub pace: Pace<'a>,
    pub options: Options,
    pub progress: Progress<'a>,
}

impl Batches<'_> {
    pub async fn load(&self, store: &Store, ledger: &mut Ledger) -> Report {
        let (mut report, mut tried) = (Report::default(), HashSet::new());
        if let Err(error) = self.load_into(&mut report, &mut tried, store, ledger).await {
            report.afterwards = Some(error);
        }
        report.chunks.iter().for_each(|chunk| _ = tried.remove(&chunk.interval));
        let held = (self.wanted)(ledger, self.now()).into_iter().filter(|chunk| tried.contains(chunk)).count();
        if report.error().is_none() && held > 0 {
            report.afterwards = Some(Error::busy(format!("{held} chunks were left to other runs that hold them")));
        }
        report.chunks.sort_by_key(|chunk| chunk.interval);
        if report.chunks.iter().any(|chunk| chunk.error.is_none()) {
            for chunk in &mut report.chunks {
                let Some(error) = &mut chunk.error else { continue };
                error.message = error.message.replace(UNTOUCHED, &format!("{} is as it was.", chunk.interval.brief()));
            }
        }
        report
    }

    async fn load_into(
        &self,
        report: &mut Report,
        tried: &mut HashSet<Interval>,
        store: &Store,
        ledger: &mut Ledger,
    ) -> Result<()> {
        let (mut size, mut halves) = (FIRST_BATCH, Vec::<Vec<Interval>>::new());
        loop {
            let mut wanted = (self.wanted)(ledger, self.now());
            wanted.retain(|chunk| !tried.contains(chunk));
            (self.progress)(Event::Chunks(tried.len(), tried.len() + wanted.len()));
            let Some(&newest) = wanted.last() else { return Ok(()) };
            let batch = match self.current_chunk() {
                Some(current) if current == newest => vec![current],
                current => {
                    self.wait_for(store, current).await?;
                    let adjoining = wanted.chunk_by(|a, b| a.end == b.start).next_back().unwrap_or_default();
                    halves.pop().unwrap_or_else(|| {
                        adjoining[adjoining.len().saturating_sub(size.min(self.pace.chunks.get()))..].to_vec()
                    })
                }
            };
            let Ok(_turn) = self.pace.turns.acquire().await else { return Ok(()) };
            let is_read_at_fault = Cell::new(false);
            match self.load_batch(&batch, &is_read_at_fault).await {
                // Halving finds the chunk at fault, or a size that the source's time limit allows.
                Err(_) if is_read_at_fault.get() => {
                    halves.extend(batch.chunks(batch.len().div_ceil(2)).map(<[_]>::to_vec))
                }
                loaded => {
                    let loaded = loaded?;
                    let rows: u64 = loaded.chunks.iter().map(|chunk| chunk.rows_in.unwrap_or(chunk.rows)).sum();
                    size =
                        ((BATCH_ROWS * batch.len() as u64 / rows.max(1)) as usize).clamp(1, MOST_GROWTH * batch.len());
                    tried.extend(batch);
                    // The next batch would fare no better.
                    let is_general = loaded
                        .chunks
                        .iter()
                        .filter_map(|chunk| chunk.error.as_ref())
                        .any(|error| error.kind == Kind::Usage);
                    report.absorb(loaded);
                    if is_general {
                        return Ok(());
                    }
                }
            }
            stop::check()?;
            ledger.catch_up().await?;
        }
    }

    /// Takes those of the chunks that are free, and that still want loading once they are held.
    async fn load_batch(&self, batch: &[Interval], is_read_at_fault: &Cell<bool>) -> Result<Report> {
        let load = async |run: &mut Run, session: &mut Session| {
            run.named = (self.wanted)(&session.ledger, self.now());
            run.named.retain(|chunk| session.held.binary_search(chunk).is_ok());
            let mut report = run.skip_expired(session).await?;
            if !run.named.is_empty() {
                report.absorb(match run.load(session).await {
                    Err(error) if batch.len() == 1 => run.record_failure(&mut session.ledger, error).await,
                    loaded => loaded.inspect_err(|error| is_read_at_fault.set(self.may_spare_some(error)))?,
                });
            }
            Ok(report)
        };
        let terms = Terms { takes_any: true, ..Terms::default() };
        Run::new(self.job, batch, self.options, self.progress).await?.exclusively(&[], terms, load).await
    }

    /// Whether some of a batch might load. A statement can time out while its database is up.
    fn may_spare_some(&self, error: &Error) -> bool {
        let is_down = || block_in_place(|| source::plan(self.job, Scope::All)).is_err_and(|error| error.is_passing());
        error.kind == Kind::Data || (error.is_passing() && stop::check().is_ok() && !is_down())
    }

    /// The newest complete chunk of the schedule, which people are waiting for.
    fn current_chunk(&self) -> Option<Interval> {
        let timetable = self.job.schedule.as_ref()?.timetable()?;
        self.job.calendar.chunk_at(timetable.horizon(self.now()) - 1)
    }

    /// Leaves the source and Druid's task slots to a run that is loading this chunk.
    async fn wait_for(&self, store: &Store, chunk: Option<Interval>) -> Result<()> {
        let Some(chunk) = chunk else { return Ok(()) };
        while !self.pace.turns.is_closed()
            && ledger::holders(store, &self.job.home())
                .await?
                .iter()
                .any(|holder| holder.is_live() && holder.holds(chunk))
        {
            stop::check()?;
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }

    fn now(&self) -> i64 {
        self.options.now().timestamp_millis()
    }
}

impl Run<'_> {
    /// Takes the chunks behind a drop rule out of the run, unread.
    async fn skip_expired(&mut self, Session { ledger, rules, .. }: &mut Session) -> Result<Report> {
        let expired: Vec<Interval> =
            self.named.extract_if(.., |chunk| rules.discarding(*chunk, Utc::now()).is_some()).collect();
        let mut current = ledger.current(&expired).await?;
        let done = |chunk: Interval| {
            let version = Version::new(ledger.next_number(chunk), Cause::Load, stage::empty(self.job, chunk));
            Done { chunk, ending: self.expire(version, current.remove(&chunk)) }
        };
        let done = expired.into_iter().map(done).collect();
        Ok(self.record(ledger, done, Vec::new()).await)
    }
}
