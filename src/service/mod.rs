//! Runs every job of a folder on its schedule, and says over HTTP how they are.

mod alerts;
mod http;
mod metrics;
mod page;
mod watch;
mod worker;

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use chrono::{DateTime, Utc};
use secrecy::SecretString;
use serde::Serialize;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::error::{Error, Result};
use crate::job::Job;
use crate::run::Options;
use alerts::{Webhook, log};
use metrics::Metrics;
use worker::Worker;

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

pub struct Settings {
    pub folder: PathBuf,
    pub config: Option<PathBuf>,
    pub listen: SocketAddr,
    pub token: Option<SecretString>,
    pub webhook: Option<SecretString>,
    pub parallel: NonZeroUsize,
    pub options: Options,
}

/// What the workers and the HTTP side share.
struct Service {
    settings: Settings,
    /// One for each load that may be under way. It is closed to drain.
    turns: Semaphore,
    /// By the name of the job's file.
    jobs: Mutex<BTreeMap<String, Condition>>,
    metrics: Metrics,
    webhook: Webhook,
}

/// How one job is doing.
#[derive(Clone, Default, Serialize)]
struct Condition {
    /// The last that could be read.
    #[serde(skip)]
    job: Option<Arc<Job>>,
    #[serde(skip)]
    path: PathBuf,
    /// Why its file cannot be read as it is now.
    file_error: Option<String>,
    /// Why its last run failed.
    error: Option<String>,
    /// When the last run that succeeded began, in epoch milliseconds.
    #[serde(skip)]
    last_success: Option<i64>,
    is_stale: bool,
    next_run: Option<DateTime<Utc>>,
}

/// Returns once `drain` has come, and the loads that were under way have ended.
pub async fn serve(settings: Settings, drain: impl Future<Output = ()>) -> Result<()> {
    if !settings.listen.ip().is_loopback() && settings.token.is_none() {
        return Err(Error::usage(format!(
            "{} is not loopback, so it needs a token: set SEGMILL_TOKEN",
            settings.listen
        )));
    }
    job_files(&settings)?;
    let unusable = |error| Error::usage(format!("cannot listen on {}: {error}", settings.listen));
    let listener = tokio::net::TcpListener::bind(settings.listen).await.map_err(unusable)?;
    log("info", "listening", json!({"address": listener.local_addr().map_err(unusable)?}));
    let service = Arc::new(Service {
        turns: Semaphore::new(settings.parallel.get()),
        jobs: Mutex::default(),
        metrics: Metrics::new(),
        webhook: Webhook::new(settings.webhook.as_ref())?,
        settings,
    });
    tokio::spawn(axum::serve(listener, http::routes(service.clone())).into_future());

    let (mut workers, mut drain) = (HashMap::<PathBuf, JoinHandle<()>>::new(), std::pin::pin!(drain));
    loop {
        // A worker ends when its file goes.
        workers.retain(|_, worker| !worker.is_finished());
        for path in job_files(&service.settings).unwrap_or_default() {
            workers.entry(path.clone()).or_insert_with(|| {
                let worker = Worker::new(service.clone(), path);
                // A load blocks its thread.
                spawn_blocking(|| Handle::current().block_on(worker.run()))
            });
        }
        if tokio::time::timeout(BETWEEN_LOOKS, &mut drain).await.is_ok() {
            break;
        }
    }
    service.turns.close();
    log("info", "draining", json!({}));
    futures::future::try_join_all(workers.into_values()).await?;
    log("info", "stopped", json!({}));
    Ok(())
}

fn job_files(Settings { folder, config, .. }: &Settings) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(folder)
        .map_err(|error| Error::usage(format!("cannot read the folder {}: {error}", folder.display())))?;
    let config = config.as_ref().and_then(|config| config.canonicalize().ok());
    let is_job = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.ends_with(".toml")
            && !name.starts_with('.')
            && name != "segmill.toml"
            && path.is_file()
            && path.canonicalize().ok() != config
    };
    Ok(entries.flatten().map(|entry| entry.path()).filter(is_job).collect())
}

impl Service {
    fn conditions(&self) -> BTreeMap<String, Condition> {
        self.jobs.lock().expect("no holder panics").clone()
    }
}
