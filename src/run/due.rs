//! Loads what a schedule has made due, and what was never loaded.

use super::batches::{Batches, Pace};
use super::report::Report;
use super::session::Session;
use super::{Options, Run};
use crate::error::{Error, Result};
use crate::interval::{Interval, MAX_CHUNKS};
use crate::job::{Job, Mode, Rhythm, Schedule, Timetable};
use crate::ledger::{Event, Ledger, Quiet, Terms};
use crate::progress::Progress;
use crate::store::Store;

/// With nothing due, it reads one record however long the history is.
pub async fn load_due(
    job: &Job,
    schedule: &Schedule,
    pace: Pace<'_>,
    options: Options,
    progress: Progress<'_>,
) -> Result<Report> {
    let run = Run::new(job, &[], options, progress).await?;
    if run.is_quiet(Ledger::peek_quiet(&run.store, &job.home()).await?.as_ref()) {
        return Ok(Report::default());
    }
    let Rhythm::Chunks(timetable) = schedule.rhythm else {
        let Ok(_turn) = pace.turns.acquire().await else { return Ok(Report::default()) };
        return run
            .exclusively(&[], Terms::default(), async |run, session| run.load_whole(schedule, session).await)
            .await;
    };
    let (mut ledger, wanted) = (run.open_ledger().await?, |ledger: &Ledger, now| due(timetable, ledger, now));
    let mut report = Batches { job, wanted: &wanted, pace, options, progress }.load(&run.store, &mut ledger).await;
    let now = options.now().timestamp_millis();
    if report.error().is_none() && wanted(&ledger, now).is_empty() {
        run.rest(&mut ledger, &mut report, schedule.next(now)).await;
    }
    Ok(report)
}

/// The newest of the chunks that [`load_due`] would load.
pub async fn due_chunks(job: &Job, schedule: &Schedule, options: Options) -> Result<Vec<Interval>> {
    let ledger = Ledger::open(&Store::open(&job.store).await, &job.home()).await?;
    let mut chunks = schedule
        .timetable()
        .map_or_else(Vec::new, |timetable| due(timetable, &ledger, options.now().timestamp_millis()));
    Ok(chunks.split_off(chunks.len().saturating_sub(MAX_CHUNKS)))
}

fn due(timetable: Timetable, ledger: &Ledger, now: i64) -> Vec<Interval> {
    timetable.due(now, |chunk| match ledger.chunk(chunk)? {
        state if state.is_held => Some(i64::MAX),
        state if state.is_sound() => state.read_at.map(|at| at.timestamp_millis()),
        _ => Some(i64::MIN),
    })
}

/// Loads the complete chunks that have no version, or no sound and whole one: those `named`, or else the schedule's.
pub async fn backfill(
    job: &Job,
    named: &[Interval],
    pace: Pace<'_>,
    options: Options,
    progress: Progress<'_>,
) -> Result<Report> {
    if job.mode != Mode::Replace {
        return Err(Error::usage(
            "an upsert and a snapshot take all their history in their first `ingest`, so they have no backfill",
        ));
    }
    let timetable = job.schedule.as_ref().and_then(Schedule::timetable);
    let span = Interval::span(named.iter().copied()).or(timetable.map(|timetable| timetable.span));
    let span =
        span.ok_or_else(|| Error::usage("the job has no [schedule], so say which chunks, as in --interval 2026-03"))?;
    let wanted = |ledger: &Ledger, now: i64| {
        let horizon = now - timetable.map_or(0, |timetable| timetable.delay);
        let is_missing = |chunk: &Interval| {
            ledger.chunk(*chunk).is_none_or(|state| {
                let is_partial = state.read_at.is_some_and(|at| at.timestamp_millis() < chunk.end);
                !state.is_held && (state.current.is_none() || is_partial || !state.is_sound())
            })
        };
        job.calendar.within(span).take_while(|chunk| chunk.end <= horizon).filter(is_missing).collect()
    };
    let run = Run::new(job, &[], options, progress).await?;
    Ok(Batches { job, wanted: &wanted, pace, options, progress }.load(&run.store, &mut run.open_ledger().await?).await)
}

impl Run<'_> {
    async fn load_whole(&mut self, schedule: &Schedule, session: &mut Session) -> Result<Report> {
        // Another instance may have had its turn meanwhile.
        if self.is_quiet(session.ledger.quiet()) || session.ledger.is_paused() {
            return Ok(Report::default());
        }
        let mut report = self.load(session).await?;
        if report.error().is_none() {
            self.rest(&mut session.ledger, &mut report, schedule.next(self.began.timestamp_millis())).await;
        }
        Ok(report)
    }

    fn is_quiet(&self, quiet: Option<&Quiet>) -> bool {
        quiet.is_some_and(|quiet| quiet.job == self.job.fingerprint && self.began.timestamp_millis() < quiet.until)
    }

    /// Does what is owed, and then records that nothing is due before this time.
    async fn rest(&self, ledger: &mut Ledger, report: &mut Report, until: i64) {
        self.do_duties(ledger, report).await;
        if !ledger.owes() {
            let quiet = Quiet { after: ledger.records(), until, job: self.job.fingerprint.clone() };
            report.afterwards = self.append(ledger, Event::Quiet(quiet)).await.err();
        }
    }
}
