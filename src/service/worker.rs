//! Looks after one job file: reads it again, loads what is due, and collects garbage.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::DateTime;
use serde_json::json;
use tokio::sync::watch;

use super::alerts::log;
use super::watch::Watch;
use super::{BETWEEN_LOOKS, Condition, Service};
use crate::error::{Error, Kind};
use crate::job::{Job, Rhythm, Schedule};
use crate::progress::Event;
use crate::run::{self, Options, Pace, Report};

const FIRST_BACKOFF: Duration = Duration::from_secs(5);
const LONGEST_BACKOFF: Duration = Duration::from_mins(15);
const BETWEEN_COLLECTIONS: Duration = Duration::from_hours(6);

pub struct Worker {
    service: Arc<Service>,
    name: String,
    condition: Condition,
    /// When to look next at what is due.
    wake: Instant,
    failures: u32,
    collected: Option<Instant>,
}

impl Worker {
    pub fn new(service: Arc<Service>, path: PathBuf) -> Self {
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let condition = Condition { path, ..Condition::default() };
        service.jobs.lock().expect("no holder panics").insert(name.clone(), condition.clone());
        Self { service, name, condition, wake: Instant::now(), failures: 0, collected: None }
    }

    pub async fn run(mut self) {
        let (shown, watched) = watch::channel(self.condition.clone());
        let watch = tokio::spawn(Watch::new(self.service.clone(), self.name.clone()).run(watched));
        while !self.service.turns.is_closed() && self.condition.path.exists() {
            self.read_file();
            shown.send_replace(self.condition.clone());
            if let Some(job) = self.condition.job.clone()
                && let Some(schedule) = &job.schedule
                && Instant::now() >= self.wake
            {
                self.load(&job, schedule).await;
                shown.send_replace(self.condition.clone());
                self.collect(&job).await;
            }
            let until_wake =
                self.wake.checked_duration_since(Instant::now()).or(self.condition.next_run.map(|_| Duration::ZERO));
            tokio::time::sleep(until_wake.unwrap_or(BETWEEN_LOOKS).min(BETWEEN_LOOKS)).await;
        }
        drop(shown);
        watch.await.expect("the watch does not panic");
    }

    /// A broken edit leaves the job as it was.
    fn read_file(&mut self) {
        match Job::load(&self.condition.path, self.service.settings.config.as_deref()) {
            Ok(job) => {
                if self.condition.job.as_ref().is_none_or(|old| old.fingerprint != job.fingerprint) {
                    log("info", "job_read", json!({"job": self.name, "is_scheduled": job.schedule.is_some()}));
                    (self.wake, self.failures, self.condition.next_run) = (Instant::now(), 0, None);
                    self.condition.error.take_if(|_| job.schedule.is_none());
                }
                (self.condition.job, self.condition.file_error) = (Some(Arc::new(job)), None);
            }
            Err(Error { message, .. }) if self.condition.file_error.as_ref() != Some(&message) => {
                log("error", "job_broken", json!({"job": self.name, "error": message}));
                self.condition.file_error = Some(message);
            }
            Err(_) => {}
        }
    }

    async fn load(&mut self, job: &Job, schedule: &Schedule) {
        let (options, name) = (self.options(), &self.name);
        let progress = |event: Event| {
            if let Event::Warning(warning) = event {
                log("warning", "warning", json!({"job": name, "warning": warning}));
            }
        };
        let began = options.now().timestamp_millis();
        let report =
            run::load_due(job, schedule, Pace { chunks: Pace::CHUNKS, turns: &self.service.turns }, options, &progress)
                .await;
        let report = report.unwrap_or_else(|error| Report { afterwards: Some(error), ..Report::default() });
        // Another instance is at it, which is no failure; but it may crash, so look again soon.
        let (is_busy, error) = match report.error() {
            Some(error) if error.kind == Kind::Busy => (true, None),
            error => (false, error),
        };
        self.service.metrics.count(&job.datasource, &report, error.is_some());
        if !report.chunks.is_empty() || error.is_some() {
            let (level, event) = if error.is_some() { ("error", "failed") } else { ("info", "loaded") };
            let error = error.as_ref().map(|error| &error.message);
            log(level, event, json!({"job": name, "chunks": report.chunks, "seconds": report.seconds, "error": error}));
        }

        self.failures = if error.is_some() { self.failures + 1 } else { 0 };
        let now = options.now().timestamp_millis();
        let until_due = Duration::from_millis((schedule.next(began) - now).max(0) as u64);
        let backoff = (FIRST_BACKOFF * 2u32.pow(self.failures.clamp(1, 16) - 1)).min(LONGEST_BACKOFF);
        let pause = match schedule.rhythm {
            _ if error.is_none() && !is_busy => until_due,
            // A chunk that keeps failing must not hold up the next one.
            Rhythm::Chunks(_) => backoff.min(until_due),
            Rhythm::Every(_) => backoff,
        };
        (self.wake, self.condition.next_run) =
            (Instant::now() + pause, DateTime::from_timestamp_millis(now + pause.as_millis() as i64));

        if error.is_none() {
            self.condition.last_success = Some(began);
        }
        self.condition.error = error.map(|error| error.message);
    }

    async fn collect(&mut self, job: &Job) {
        if self.collected.is_some_and(|at| at.elapsed() < BETWEEN_COLLECTIONS) {
            return;
        }
        let Ok(_turn) = self.service.turns.acquire().await else { return };
        self.collected = Some(Instant::now());
        match run::gc(job, self.options(), &|_| {}).await {
            Ok(collected) => log("info", "collected", json!({"job": self.name, "collected": collected})),
            Err(error) => log("warning", "collection_failed", json!({"job": self.name, "error": error.message})),
        }
    }

    fn options(&self) -> Options {
        let settings = &self.service.settings;
        Options { memory: settings.options.memory / settings.parallel.get(), ..settings.options }
    }
}
