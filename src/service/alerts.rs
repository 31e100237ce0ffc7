//! The log, and the webhook.

use std::io::Write;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use chrono::{SecondsFormat, Utc};
use reqwest::Client;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use url::Url;

use crate::error::{Error, Result, with_causes};
use crate::web;

/// One line of JSON on standard error. `details` is an object.
pub fn log(level: &str, event: &str, details: Value) {
    let mut line =
        json!({"time": Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true), "level": level, "event": event});
    for (key, value) in details.as_object().into_iter().flatten() {
        line[key] = value.clone();
    }
    // A closed log must not stop the loads.
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).ok();
}

/// Its URL is often its secret, and so appears in no message.
pub struct Webhook(Option<(Client, Url)>);

impl Webhook {
    pub fn new(url: Option<&SecretString>) -> Result<Self> {
        let Some(url) = url else { return Ok(Self(None)) };
        let url = Url::parse(url.expose_secret()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.ok_or_else(|| Error::usage("the webhook must be a URL that starts with http:// or https://"))?;
        Ok(Self(Some((web::client(None, Duration::from_secs(10))?, url))))
    }

    /// Says whether it was taken.
    pub async fn send(&self, event: &str, job: &str, message: &str) -> bool {
        let Some((client, url)) = &self.0 else { return true };
        // Chat tools show `text`, and would read angle brackets in it as mentions and links.
        let text = format!("segmill: {job} {event}: {message}")
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;");
        let body = json!({"event": event, "job": job, "message": message, "text": text});
        let post = async || client.post(url.clone()).json(&body).send().await?.error_for_status();
        let sent = post.retry(ExponentialBuilder::new().with_max_times(2)).await;
        sent.map_err(|error| {
            log("warning", "webhook_failed", json!({"job": job, "error": with_causes(&error.without_url())}))
        })
        .is_ok()
    }
}
