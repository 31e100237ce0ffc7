//! Judges one job's freshness, and says what changed. It runs beside the job's loads, since one of them may hang.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::DateTime;
use serde_json::json;
use tokio::sync::watch::Receiver;
use tokio::time::timeout;

use super::alerts::log;
use super::{BETWEEN_LOOKS, Condition, Service};
use crate::interval::iso;
use crate::job::{Job, Rhythm, Schedule};
use crate::run;

/// How long a job's first load may take to make it fresh.
const GRACE: Duration = Duration::from_mins(1);
const BETWEEN_READINGS: Duration = Duration::from_secs(10);

pub struct Watch {
    service: Arc<Service>,
    name: String,
    condition: Condition,
    began: Instant,
    /// In epoch milliseconds.
    fresh_until: Option<i64>,
    /// When the ledger was last asked for that.
    read: Option<Instant>,
    /// The datasource whose freshness Prometheus is told.
    gauged: Option<String>,
    /// The troubles that the webhook has heard of.
    told: [bool; 3],
    /// After the webhook has failed, it is left alone until this time.
    retell: Instant,
}

impl Watch {
    pub fn new(service: Arc<Service>, name: String) -> Self {
        let (condition, now) = (Condition::default(), Instant::now());
        Self {
            service,
            name,
            condition,
            began: now,
            fresh_until: None,
            read: None,
            gauged: None,
            told: [false; 3],
            retell: now,
        }
    }

    /// Ends when the worker does.
    pub async fn run(mut self, mut worker: Receiver<Condition>) {
        loop {
            let told = worker.borrow_and_update().clone();
            self.read = self.read.filter(|_| told.next_run == self.condition.next_run);
            self.condition = Condition { is_stale: self.condition.is_stale, ..told };
            self.judge().await;
            self.service.jobs.lock().expect("no holder panics").insert(self.name.clone(), self.condition.clone());
            self.tell().await;
            if let Ok(Err(_)) = timeout(BETWEEN_LOOKS, worker.changed()).await {
                break;
            }
        }
        // A job that was taken away is in no trouble.
        if !self.service.turns.is_closed() {
            self.condition = Condition::default();
            self.judge().await;
            self.tell().await;
        }
        self.service.jobs.lock().expect("no holder panics").remove(&self.name);
    }

    async fn judge(&mut self) {
        let job = self.condition.job.clone();
        let scheduled = job.as_deref().and_then(|job| Some((job, job.schedule.as_ref()?)));
        if let Some(gone) = self.gauged.take_if(|gauged| scheduled.is_none_or(|(job, _)| job.datasource != *gauged)) {
            self.service.metrics.forget_freshness(&gone);
            (self.fresh_until, self.read, self.began, self.condition.is_stale) = (None, None, Instant::now(), false);
        }
        let Some((job, schedule)) = scheduled else { return };
        // A long catch-up makes the job fresh well before it ends.
        if self.read.is_none_or(|at| self.is_stale(schedule) && at.elapsed() > BETWEEN_READINGS) {
            self.read_freshness(job, schedule).await;
        }
        let (is_stale, until) = (self.is_stale(schedule), self.fresh_until.unwrap_or_default());
        if is_stale && !self.condition.is_stale {
            log("warning", "stale", json!({"job": self.name, "fresh_until": DateTime::from_timestamp_millis(until)}));
        }
        (self.condition.is_stale, self.gauged) = (is_stale, Some(job.datasource.clone()));
        self.service.metrics.set_freshness(&job.datasource, until, is_stale);
    }

    async fn read_freshness(&mut self, job: &Job, schedule: &Schedule) {
        let now = self.service.settings.options.now();
        if let Ok(Ok(status)) = timeout(BETWEEN_READINGS, run::status(job, Some(&[]), now)).await {
            let until = match schedule.rhythm {
                Rhythm::Chunks(_) => status.loaded_until.map(|until| until.timestamp_millis()),
                Rhythm::Every(_) => self.condition.last_success.filter(|_| !status.is_paused),
            };
            self.fresh_until = until.or(self.fresh_until);
        }
        // A job that has never loaded is counted from its first try.
        self.fresh_until.get_or_insert(schedule.timetable().map_or(now.timestamp_millis(), |table| table.span.start));
        self.read = Some(Instant::now());
    }

    fn is_stale(&self, schedule: &Schedule) -> bool {
        let (now, has_run) =
            (self.service.settings.options.now().timestamp_millis(), self.condition.next_run.is_some());
        let until = self.fresh_until.unwrap_or(now);
        // The last chunks of a schedule may have had no rows.
        let is_complete = schedule.timetable().is_some_and(|timetable| {
            until >= timetable.span.end
                || self.condition.last_success.is_some_and(|at| timetable.horizon(at) >= timetable.span.end)
        });
        let is_new = !has_run && self.began.elapsed() < GRACE.min(schedule.stale_after);
        !is_complete && !is_new && now - until > schedule.stale_after.as_millis() as i64
    }

    /// Tells the webhook of each trouble once, and of its end.
    async fn tell(&mut self) {
        let Condition { file_error, error, is_stale, .. } = &self.condition;
        let stale = self.fresh_until.filter(|_| *is_stale).map(|until| format!("it has no data after {}", iso(until)));
        for ((event, trouble), told) in
            [("broken", file_error), ("failed", error), ("stale", &stale)].into_iter().zip(&mut self.told)
        {
            if trouble.is_some() == *told || Instant::now() < self.retell {
                continue;
            }
            let is_taken = match trouble {
                Some(message) => self.service.webhook.send(event, &self.name, message).await,
                None => self.service.webhook.send("recovered", &self.name, &format!("it is no longer {event}")).await,
            };
            if is_taken { *told = trouble.is_some() } else { self.retell = Instant::now() + Duration::from_mins(1) }
        }
    }
}
