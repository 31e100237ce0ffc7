//! The command line: arguments, printing and exit codes.

mod adopt;
mod backfill;
mod check;
mod cluster;
mod delete;
mod diff;
mod gc;
mod history;
mod ingest;
mod init;
mod output;
mod progress;
mod publish;
mod rollback;
mod serve;
mod signals;
mod stage;
mod status;
mod superset;
mod verify;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bytesize::ByteSize;
use chrono::{DateTime, Utc};
use clap::{Args, CommandFactory, Parser, Subcommand};
use serde_json::json;

use crate::error::{Error, Kind, Result};
use crate::interval::{Granularity, Interval, Written};
use crate::job::{Engine, Job};
use crate::run::{Options, word};
use output::{Output, chunk_line, table};

/// Below this, buffers of a fixed size would take most of it.
const LEAST_MEMORY: ByteSize = ByteSize::mib(32);

/// Loads SQL results into Apache Druid: exact, verified and fast
#[derive(Parser)]
#[command(version, after_help = "Exit codes: 0 done, 2 fix the job, 3 look at the data, 4 run again, 5 wait, 1 a bug")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Subcommand)]
enum Command {
    /// Draft a job from a source, or write a starter segmill.toml
    Init(init::Init),
    /// Try a job's source, store, Druid and Superset, and change no data
    Check(check::Check),
    /// Make chunks of a datasource equal to the source
    Ingest(ingest::Ingest),
    /// Load the complete chunks that were never loaded
    Backfill(backfill::Backfill),
    /// Run every job of a folder on its schedule, with a status page
    Serve(serve::Serve),
    /// Read one shard of some chunks onto the store, for `publish`
    Stage(stage::Stage),
    /// Publish what the shards of a run have staged
    Publish(publish::Publish),
    /// Show what is loaded, missing, failed or running
    Status(status::Status),
    /// List the versions that are kept
    History(history::History),
    /// Compare what is served with the ledger, and with --source the source too
    Verify(verify::Verify),
    /// Show which rows a reload would add, remove and change
    Diff(diff::Diff),
    /// Serve an earlier version again, and hold it
    Rollback(rollback::Rollback),
    /// Empty some chunks, and hold them
    Delete(delete::Delete),
    /// Expire superseded versions, and delete the files that nothing uses
    Gc(gc::Gc),
    /// Take over rows that something else loaded, and rebuild the key index
    Adopt(adopt::Adopt),
    /// Rank ways to cluster dimensions, without loading anything
    Cluster(cluster::Cluster),
    /// Keep Superset in step
    #[command(subcommand)]
    Superset(superset::Superset),
    /// Print completions for a shell
    #[command(after_help = "Example: segmill completions bash > ~/.local/share/bash-completion/completions/segmill")]
    Completions { shell: clap_complete::Shell },
    /// Print the JSON Schema of job files, for editors
    #[command(after_help = "Example: segmill schema > job.schema.json")]
    Schema,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
struct Global {
    /// The connections file [default: the nearest segmill.toml]
    #[arg(long, global = true, env = "SEGMILL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// The memory to work within, such as 512MiB
    #[arg(long, global = true, default_value = "2GiB", value_name = "SIZE", value_parser = memory)]
    memory: usize,
    /// Act as if it were this time, in UTC unless it has an offset
    #[arg(long, global = true, value_name = "TIME", value_parser = now)]
    now: Option<DateTime<Utc>>,
}

#[derive(Args)]
struct Allowances {
    /// Allow a chunk to lose more than max_shrink of its rows, or all of them
    #[arg(long)]
    allow_shrink: bool,
    /// Allow a column to be dropped, retyped or rescaled
    #[arg(long)]
    allow_schema_change: bool,
}

impl Allowances {
    fn options(&self, global: &Global) -> Options {
        Options { allow_shrink: self.allow_shrink, allow_schema_change: self.allow_schema_change, ..global.options() }
    }
}

impl Global {
    fn options(&self) -> Options {
        Options { memory: self.memory, now: self.now, force: false, allow_shrink: false, allow_schema_change: false }
    }

    fn job(&self, path: &Path) -> Result<Job> {
        Job::load(path, self.config.as_deref())
    }

    fn job_on(&self, path: &Path, engine: Option<Engine>) -> Result<Job> {
        match self.job(path)? {
            job if engine.is_some() && job.table().is_some() => {
                Err(Error::usage("--engine is only for Druid, and the job has a [target]"))
            }
            job => Ok(Job { engine: engine.unwrap_or(job.engine), ..job }),
        }
    }

    /// For a command that publishes nothing, and so needs none of the direct engine's permissions.
    fn job_to_read(&self, path: &Path) -> Result<Job> {
        self.job(path).map(|job| Job { engine: Engine::Indexer, ..job })
    }
}

/// A job that has only one chunk needs no interval.
fn chunks_of(job: &Job, interval: Option<&str>) -> Result<Vec<Interval>> {
    let only = (job.calendar.granularity == Granularity::All).then_some("all");
    job.calendar
        .chunks(interval.or(only).ok_or_else(|| Error::usage("say which chunks, as in --interval 2026-03-01T10"))?)
}

pub fn main() -> ExitCode {
    let Cli { command, global } = Cli::parse();
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("error: segmill has a bug; please report it. Running the command again is safe.\n{panic}");
        std::process::exit(exit_code(Kind::Bug).into());
    }));
    let run = async {
        let signals = signals::Signals::catch()?;
        if let Command::Serve(serve) = command {
            return serve.run(&global, signals).await;
        }
        tokio::spawn(signals.stop_on_next());
        match command {
            Command::Serve(_) => unreachable!("it has returned"),
            Command::Init(init) => init.run(&global),
            Command::Check(check) => check.run(&global).await,
            Command::Superset(superset) => superset.run(&global).await,
            Command::Schema => Output::new(format!("{:#}\n", Job::json_schema()), Job::json_schema()),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "segmill", &mut script);
                let script = String::from_utf8_lossy(&script).into_owned();
                Output::new(script.clone(), json!({"script": script}))
            }
            Command::Backfill(backfill) => backfill.run(&global).await,
            Command::Stage(stage) => stage.run(&global).await,
            Command::Publish(publish) => publish.run(&global).await,
            Command::Ingest(ingest) => ingest.run(&global).await,
            Command::Adopt(adopt) => adopt.run(&global).await,
            Command::Cluster(cluster) => cluster.run(&global).await,
            Command::History(history) => history.run(&global).await,
            Command::Verify(verify) => verify.run(&global).await,
            Command::Diff(diff) => diff.run(&global).await,
            Command::Rollback(rollback) => rollback.run(&global).await,
            Command::Delete(delete) => delete.run(&global).await,
            Command::Gc(gc) => gc.run(&global).await,
            Command::Status(status) => status.run(&global).await,
        }
    };
    // The service's loads run on the runtime's threads, and need as much stack as they have on the main one.
    let runtime = tokio::runtime::Builder::new_multi_thread().thread_stack_size(16 << 20).enable_all().build();
    let result = runtime.map_err(Error::unavailable).and_then(|runtime| runtime.block_on(run));
    let Output { text, mut json, error } =
        result.unwrap_or_else(|error| Output { text: String::new(), json: json!({"chunks": []}), error: Some(error) });
    if let Some(error) = &error {
        json["error"] = error.message.as_str().into();
    }
    // A reader that has gone, such as `head`, does not change how the command ended.
    let shown = if global.json { format!("{json}\n") } else { text };
    std::io::stdout().write_all(shown.as_bytes()).ok();
    error.map_or(ExitCode::SUCCESS, |error| {
        eprintln!("error: {}", error.message.replace('\n', "\n  "));
        exit_code(error.kind).into()
    })
}

fn exit_code(kind: Kind) -> u8 {
    match kind {
        Kind::Bug => 1,
        Kind::Usage => 2,
        Kind::Data => 3,
        Kind::Unavailable => 4,
        Kind::Busy => 5,
    }
}

fn memory(text: &str) -> Result<usize, String> {
    match text.parse::<ByteSize>() {
        Ok(size) if size >= LEAST_MEMORY => usize::try_from(size.0).map_err(|error| error.to_string()),
        _ => Err(format!("give a size of at least {LEAST_MEMORY}, such as 512MiB")),
    }
}

fn now(text: &str) -> Result<DateTime<Utc>, &'static str> {
    let Written { local, offset, .. } = Written::parse(text).ok_or("give a time such as 2026-03-01T10:30Z")?;
    Ok(offset.map_or(local, |offset| local - offset).and_utc())
}
