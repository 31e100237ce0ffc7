//! Submitting tasks, following them, and finding out why one failed.

use std::time::{Duration, Instant};

use backon::{ExponentialBuilder, Retryable};
use serde_json::{Value, json};

use super::http::{Druid, Service};
use super::pause;
use crate::error::{Error, Result, excerpt};
use crate::interval::{Interval, parse_iso};

const TASKS: &str = "/druid/indexer/v1/task";
const BETWEEN_LOOKS_AT_SUBTASKS: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TaskState {
    Unknown,
    Running,
    Succeeded,
    Failed(String),
}

/// A task that only sleeps. Priority 50 is a batch load's: it outranks compaction and yields to streaming.
pub fn noop_task(id: &str, datasource: &str, run_time: Duration) -> Value {
    json!({
        "type": "noop",
        "id": id,
        "groupId": id,
        "dataSource": datasource,
        "runTime": run_time.as_millis() as u64,
        "context": {"priority": 50},
    })
}

impl Druid {
    /// Safe to repeat: the id is ours, and Druid takes an id only once.
    pub async fn submit(&self, task: &Value) -> Result<()> {
        let id = task["id"].as_str().ok_or_else(|| Error::bug("a task has no id"))?;
        let attempt = async || {
            let refusal = match self.call_once(Service::Overlord, TASKS, Some(task)).await {
                Ok(reply) if reply.status.is_success() => return Ok(()),
                Ok(reply) if matches!(reply.status.as_u16(), 401 | 403) => return Err(reply.error()),
                Ok(reply) => reply.error(),
                Err(lost) => lost,
            };
            if self.task_state(id).await? == TaskState::Unknown { Err(refusal) } else { Ok(()) }
        };
        attempt.retry(ExponentialBuilder::new().with_jitter()).when(Error::is_passing).await
    }

    pub async fn task_state(&self, id: &str) -> Result<TaskState> {
        let reply = self.call(Service::Overlord, &format!("{TASKS}/{id}/status"), None).await?;
        if reply.status == 404 || (reply.status == 400 && reply.text().contains("Cannot find any task")) {
            return Ok(TaskState::Unknown);
        }
        let status = &reply.json::<Value>()?["status"];
        Ok(match status["statusCode"].as_str() {
            Some("SUCCESS") => TaskState::Succeeded,
            Some("FAILED") => TaskState::Failed(status["errorMsg"].as_str().unwrap_or("no reason given").to_owned()),
            _ => TaskState::Running,
        })
    }

    /// For a task that builds segments and has succeeded: the time in which it took its locks.
    pub async fn successful_load(&self, id: &str) -> Result<Option<Interval>> {
        let reply: Value = self.call(Service::Overlord, &format!("{TASKS}/{id}/status"), None).await?.json()?;
        let status = &reply["status"];
        let start = status["createdTime"]
            .as_str()
            .and_then(parse_iso)
            .filter(|_| status["statusCode"] == "SUCCESS" && status["type"] != "noop");
        Ok(start
            .zip(status["duration"].as_i64())
            .map(|(start, duration)| Interval { start, end: start + duration + 1 }))
    }

    /// Submits a task, and waits until it has succeeded.
    pub async fn run(&self, id: &str, task: &Value) -> Result<()> {
        self.submit(task).await?;
        self.await_start(id).await?;
        match self.await_task(id).await? {
            TaskState::Succeeded => Ok(()),
            TaskState::Failed(summary) => Err(self.task_failure(id, &summary).await),
            _ => Err(Error::unavailable(format!("Druid has forgotten its task {id}"))),
        }
    }

    /// Stops a task that finds no slot or no lock within `lock_timeout`.
    pub async fn await_start(&self, id: &str) -> Result<()> {
        let started = Instant::now();
        loop {
            let reply: Value = self.call(Service::Overlord, &format!("{TASKS}/{id}/status"), None).await?.json()?;
            if reply["status"]["statusCode"] != "RUNNING" || reply["status"]["runnerStatusCode"] == "RUNNING" {
                return Ok(());
            }
            if started.elapsed() >= self.config.lock_timeout {
                return Err(self.give_up(id).await?);
            }
            tokio::time::sleep(pause(started)).await;
        }
    }

    /// Polls until the task is not running. It holds a slot while its subtasks wait for theirs, so that has a limit too.
    pub async fn await_task(&self, id: &str) -> Result<TaskState> {
        let started = Instant::now();
        let (mut looked, mut worked) = (started, started);
        loop {
            let state = self.task_state(id).await?;
            if state != TaskState::Running {
                return Ok(state);
            }
            if looked.elapsed() >= BETWEEN_LOOKS_AT_SUBTASKS {
                looked = Instant::now();
                if !self.has_only_waiting_subtasks(id).await {
                    worked = looked;
                } else if worked.elapsed() >= self.config.lock_timeout + BETWEEN_LOOKS_AT_SUBTASKS {
                    return Err(self.give_up(id).await?.note("With subtasks, it needs at least two slots."));
                }
            }
            tokio::time::sleep(pause(started)).await;
        }
    }

    async fn has_only_waiting_subtasks(&self, parent: &str) -> bool {
        let mut unfinished = self.subtasks(parent, "max=1").await;
        unfinished.retain(|task| task["statusCode"] == "RUNNING");
        !unfinished.is_empty() && unfinished.iter().all(|task| task["runnerStatusCode"] != "RUNNING")
    }

    /// Stops a task, and says why.
    async fn give_up(&self, id: &str) -> Result<Error> {
        self.call(Service::Overlord, &format!("{TASKS}/{id}/shutdown"), Some(&json!({}))).await?;
        Ok(Error::busy(format!("Druid's task {id} got no slot or no lock within `lock_timeout`, and was stopped"))
            .note("Run again when Druid's other tasks have ended."))
    }

    /// Why a task failed. A parent says only which phase did, so this also asks a subtask, as far as Druid allows.
    async fn task_failure(&self, id: &str, summary: &str) -> Error {
        let subtask = self.failed_subtask(id).await;
        let (culprit, summary) =
            subtask.as_ref().map_or((id, summary), |(id, summary)| (id.as_str(), summary.as_str()));
        let report = self.optional(Service::Overlord, &format!("{TASKS}/{culprit}/reports")).await.unwrap_or_default();
        let report = &report["ingestionStatsAndErrors"]["payload"];
        let bad_row =
            report["unparseableEvents"].as_object().and_then(|phases| phases.values().find_map(|rows| rows.get(0)));
        let failed = format!("Druid's task {culprit} failed");
        match bad_row {
            Some(row) => Error::data(format!("{failed} on a row: {}", excerpt(&row["details"].to_string(), 600))),
            None => {
                Error::unavailable(format!("{failed}: {}", root_cause(report["errorMsg"].as_str().unwrap_or(summary))))
            }
        }
    }

    /// In the query, `max` limits only those that have ended.
    async fn subtasks(&self, parent: &str, query: &str) -> Vec<Value> {
        let path = format!("/druid/indexer/v1/tasks?datasource={}&{query}", self.datasource);
        let Some(Value::Array(mut tasks)) = self.optional(Service::Overlord, &path).await else { return Vec::new() };
        tasks.retain(|task| task["groupId"] == parent && task["id"] != parent);
        tasks
    }

    async fn failed_subtask(&self, parent: &str) -> Option<(String, String)> {
        let tasks = self.subtasks(parent, "state=complete&max=1000").await;
        let failed = tasks.iter().filter(|task| task["statusCode"] == "FAILED");
        // The others are stopped once one has failed, so the earliest holds the cause.
        let task = failed.min_by_key(|task| task["createdTime"].as_str())?;
        Some((task["id"].as_str()?.to_owned(), task["errorMsg"].as_str().unwrap_or_default().to_owned()))
    }

    /// The cluster's task slots, if this user may know.
    pub async fn task_slots(&self) -> Option<usize> {
        let capacity = self.optional(Service::Overlord, "/druid/indexer/v1/totalWorkerCapacity").await?;
        capacity["currentClusterCapacity"].as_u64().map(|slots| slots as usize).filter(|&slots| slots > 0)
    }

    /// The Coordinator's settings, if this user may know.
    pub async fn properties(&self) -> Option<Value> {
        self.optional(Service::Coordinator, "/status/properties").await
    }

    pub(super) async fn optional(&self, service: Service, path: &str) -> Option<Value> {
        self.call_once(service, path, None).await.ok()?.json().ok()
    }
}

/// The first line of a Java stack trace, and its innermost cause.
fn root_cause(trace: &str) -> String {
    let first = excerpt(trace.lines().next().unwrap_or_default(), 600);
    match trace.lines().rev().find_map(|line| line.strip_prefix("Caused by: ")) {
        Some(cause) if !first.contains(cause) => format!("{first}, caused by {}", excerpt(cause, 600)),
        _ => first,
    }
}
