//! The Overlord's task actions, through which a task locks time and publishes segments.

use serde_json::{Value, json};

use super::http::{Druid, Reply, Service};
use crate::error::{Error, Result};
use crate::interval::Interval;

const ACTION: &str = "/druid/indexer/v1/action";

/// A task in whose name segmill acts. Its locks end when it does, so a crash leaves none behind.
pub struct Holder<'a> {
    pub druid: &'a Druid,
    pub task: Value,
}

pub enum Commit {
    Done,
    /// Nothing was published.
    Refused(String),
    /// Everything may have been.
    Unknown(Error),
}

impl Holder<'_> {
    /// Fails unless this user may act. Listing locks changes nothing, and the task need not exist.
    pub async fn check_permission(&self) -> Result<()> {
        let reply = self.act_once(json!({"type": "lockList"})).await?;
        match reply.status.as_u16() {
            403 => Err(Error::usage("Druid refused the direct engine's calls to the Overlord (403 Forbidden)")
                .note("Grant this user WRITE on the resource STATE of type STATE, or use --engine indexer.")),
            401 | 404 | 405 => Err(reply.error()),
            _ => Ok(()),
        }
    }

    /// The lock's version, if it was granted. Asking again for a lock that is held gives the same one.
    pub async fn try_lock(&self, interval: Interval) -> Result<Option<String>> {
        let action = json!({"type": "lockTryAcquire", "lockType": "EXCLUSIVE", "interval": interval});
        let reply = self.act_once(action).await?;
        // Druid answers 500 when the holder has ended.
        if reply.status == 500 {
            return Ok(None);
        }
        let lock = &reply.json::<Value>()?["result"];
        Ok(lock["version"].as_str().filter(|_| lock["revoked"] != true).map(str::to_owned))
    }

    /// A failure only leaves the lock until the holder ends.
    pub async fn release(&self, interval: Interval) {
        self.act_once(json!({"type": "lockRelease", "interval": interval})).await.ok();
    }

    /// Publishes all the segments or none. Repeating it is safe, because Druid skips ids that it has.
    pub async fn commit(&self, segments: &[Value]) -> Commit {
        let reply = match self.act_once(json!({"type": "segmentTransactionalInsert", "segments": segments})).await {
            Ok(reply) => reply,
            Err(lost) => return Commit::Unknown(lost),
        };
        if reply.text().contains("not covered by locks") {
            return Commit::Refused(reply.reason());
        }
        match reply.json::<Value>() {
            Ok(reply) if reply["result"]["success"] == true => Commit::Done,
            Ok(reply) => Commit::Refused(reply["result"]["errorMsg"].to_string()),
            Err(error) => Commit::Unknown(error),
        }
    }

    async fn act_once(&self, action: Value) -> Result<Reply> {
        self.druid.call_once(Service::Overlord, ACTION, Some(&json!({"task": self.task, "action": action}))).await
    }
}
