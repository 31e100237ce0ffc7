//! Requests to Druid: credentials, redirects to the leader, retries and error bodies.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use reqwest::header::{ACCEPT, LOCATION};
use reqwest::{Client, Method, Response, StatusCode};
use secrecy::ExposeSecret;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use crate::error::{Error, Result, excerpt, with_causes};
use crate::job::{Auth, DruidConfig};
use crate::web;

const MAX_REDIRECTS: usize = 5;

/// A client for one datasource.
pub struct Druid {
    http: Client,
    pub config: DruidConfig,
    pub datasource: String,
}

#[derive(Clone, Copy)]
pub(super) enum Service {
    Overlord,
    Coordinator,
    Broker,
}

pub(super) struct Reply {
    pub status: StatusCode,
    url: Url,
    body: Vec<u8>,
}

impl Druid {
    pub fn new(config: &DruidConfig, datasource: &str) -> Result<Self> {
        // A query may take five minutes by Druid's defaults.
        let http = web::client(config.ca_file.as_deref(), Duration::from_secs(330))?;
        Ok(Self { http, config: config.clone(), datasource: datasource.to_owned() })
    }

    /// For a request that is safe to repeat. A body makes it a POST.
    pub(super) async fn call(&self, service: Service, path: &str, body: Option<&Value>) -> Result<Reply> {
        let attempt = async || {
            let reply = self.call_once(service, path, body).await?;
            if reply.is_passing_failure() { Err(reply.error()) } else { Ok(reply) }
        };
        let backoff =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_jitter().with_max_times(5);
        attempt.retry(backoff).when(Error::is_passing).await
    }

    /// An error means that no reply came, so the request may or may not have taken effect.
    pub(super) async fn call_once(&self, service: Service, path: &str, body: Option<&Value>) -> Result<Reply> {
        let method = if body.is_some() { Method::POST } else { Method::GET };
        Reply::read(self.send(method, service, path, body).await?).await
    }

    /// For a reply that may not fit in memory.
    pub(super) async fn stream(&self, service: Service, path: &str, body: &Value) -> Result<Response> {
        let response = self.send(Method::POST, service, path, Some(body)).await?;
        if response.status().is_success() { Ok(response) } else { Err(Reply::read(response).await?.error()) }
    }

    pub(super) async fn send(
        &self,
        method: Method,
        service: Service,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Response> {
        let base = match service {
            Service::Overlord => &self.config.overlord,
            Service::Coordinator => &self.config.coordinator,
            Service::Broker => &self.config.broker,
        };
        let mut url = Url::parse(&format!("{}{path}", base.as_str().trim_end_matches('/'))).map_err(Error::bug)?;
        for _ in 0..=MAX_REDIRECTS {
            let response = self.request(method.clone(), &url, body).send().await.map_err(|error| lost(&url, error))?;
            let status = response.status();
            let leader = response.headers().get(LOCATION).and_then(|to| url.join(to.to_str().ok()?).ok());
            match leader.filter(|_| status == StatusCode::TEMPORARY_REDIRECT) {
                Some(leader) => url = leader,
                None if status == StatusCode::UNAUTHORIZED && !self.trusts(&url) => {
                    let leader = url.origin().ascii_serialization();
                    return Err(Error::usage(format!(
                        "Druid's leader is {leader}, a host that is not under [druid], so it got no credentials"
                    ))
                    .note("Give the Router's `url`, which follows the leader itself."));
                }
                None => return Ok(response),
            }
        }
        Err(Error::unavailable(format!(
            "Druid redirected {path} more than {MAX_REDIRECTS} times; it may have no leader"
        )))
    }

    /// Credentials follow a redirect only to a host that the user named, and never down to plain HTTP.
    fn trusts(&self, url: &Url) -> bool {
        let trusted = |own: &Url| own.host() == url.host() && (url.scheme() == "https" || own.scheme() == "http");
        [&self.config.overlord, &self.config.coordinator, &self.config.broker].into_iter().any(trusted)
    }

    fn request(&self, method: Method, url: &Url, body: Option<&Value>) -> reqwest::RequestBuilder {
        let mut request = self.http.request(method, url.clone()).header(ACCEPT, "application/json");
        if let Some(body) = body {
            request = request.json(body);
        }
        match self.config.auth.as_ref().filter(|_| self.trusts(url)) {
            Some(Auth::Basic { username, password }) => {
                request.basic_auth(username, password.as_ref().map(|p| p.expose_secret()))
            }
            Some(Auth::Bearer(token)) => request.bearer_auth(token.expose_secret()),
            None => request,
        }
    }
}

fn lost(url: &Url, error: reqwest::Error) -> Error {
    let message =
        format!("cannot reach Druid at {}: {}", url.origin().ascii_serialization(), with_causes(&error.without_url()));
    match message.contains("certificate") {
        true => Error::usage(message).note("If Druid's certificate is from a private CA, set `ca_file` under [druid]."),
        false => Error::unavailable(message),
    }
}

impl Reply {
    async fn read(response: Response) -> Result<Self> {
        let (status, url) = (response.status(), response.url().clone());
        Ok(Self { status, body: web::body(response).await.map_err(|error| lost(&url, error))??, url })
    }

    pub fn json<T: DeserializeOwned>(self) -> Result<T> {
        if !self.status.is_success() {
            return Err(self.error());
        }
        serde_json::from_slice(&self.body).map_err(|error| {
            Error::unavailable(format!("the reply from {} is cut short, or not Druid's: {error}", self.url))
        })
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// Druid's own words, from whichever of its error shapes the body has.
    pub fn reason(&self) -> String {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let reason = ["errorMessage", "message", "error"].iter().find_map(|key| body[key].as_str().map(str::to_owned));
        let is_html = self.body.trim_ascii_start().starts_with(b"<");
        excerpt(reason.unwrap_or_else(|| if is_html { String::new() } else { self.text() }).trim(), 600)
    }

    fn is_passing_failure(&self) -> bool {
        self.status.is_server_error() || matches!(self.status.as_u16(), 408 | 429)
    }

    pub fn error(&self) -> Error {
        let message = format!("Druid answered {} at {} {}", self.status, self.url, self.reason());
        let message = message.trim_end();
        match self.status.as_u16() {
            _ if self.is_passing_failure() => Error::unavailable(message),
            401 => Error::usage(message).note("Check `username` and `password`, or `token`, under [druid]."),
            403 => Error::usage(message).note("Grant this user READ and WRITE on the datasource."),
            404 | 405 => Error::usage(message)
                .note("Check the addresses under [druid]. A Router needs druid.router.managementProxy.enabled=true."),
            _ => Error::usage(message),
        }
    }
}
