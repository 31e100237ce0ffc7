//! A request, such as Ctrl-C, that every run in this process stop as soon as it safely can.

use std::sync::LazyLock;

use tokio::sync::watch::Sender;

use crate::error::{Error, Result};

static IS_REQUESTED: LazyLock<Sender<bool>> = LazyLock::new(|| Sender::new(false));

pub fn request() {
    IS_REQUESTED.send_replace(true);
}

/// For work that blocks, to call now and then.
pub fn check() -> Result<()> {
    if *IS_REQUESTED.borrow() { Err(Error::unavailable("stopped by a signal")) } else { Ok(()) }
}

/// Drops the work if a stop is requested. That is no worse than a crash, which every run survives.
pub async fn unless_stopped<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let mut is_requested = IS_REQUESTED.subscribe();
    tokio::select! {
        biased;
        _ = is_requested.wait_for(|&is_requested| is_requested) => Err(check().expect_err("it stays requested")),
        done = work => done,
    }
}
