//! Ctrl-C and SIGTERM.

use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::exit_code;
use crate::error::{Error, Kind, Result};
use crate::stop;

/// A run that waits on a database or a terminal does not see that it should stop.
const PATIENCE: Duration = Duration::from_secs(8);

pub struct Signals([Signal; 2]);

impl Signals {
    pub fn catch() -> Result<Self> {
        let catch = |kind| signal(kind).map_err(Error::unavailable);
        Ok(Self([catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }

    /// Asks every run to stop at the next signal, and ends the process at the one after, or if they do not.
    pub async fn stop_on_next(mut self) {
        self.next().await;
        stop::request();
        tokio::time::timeout(PATIENCE, self.next()).await.ok();
        eprintln!(
            "error: stopped by a signal, without tidying up\n  Nothing is lost: the next run finishes or undoes this one."
        );
        std::process::exit(exit_code(Kind::Unavailable).into());
    }
}
