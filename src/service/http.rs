//! The service's addresses. Every one only reads.

use std::sync::Arc;

use axum::extract::{Query, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::runtime::Handle;

use super::page::{self, Shown};
use super::{Condition, Service};
use crate::error::{Error, Result};
use crate::run::{self, Status};

/// Nothing on a page may run or be fetched, whatever text it shows.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'";

pub fn routes(service: Arc<Service>) -> Router {
    Router::new()
        .route("/", get(overview))
        .route("/chunk", get(chunk))
        .route("/status", get(status))
        .route("/metrics", get(metrics))
        .layer(from_fn_with_state(service.clone(), guard))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .with_state(service)
}

async fn guard(State(service): State<Arc<Service>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    match &service.settings.token {
        Some(token) if !bool::from(offered(text(header::AUTHORIZATION)).ct_eq(token.expose_secret().as_bytes())) => {
            return (
                StatusCode::UNAUTHORIZED,
                [(header::WWW_AUTHENTICATE, "Basic realm=\"segmill\"")],
                "give the token\n",
            )
                .into_response();
        }
        // A web page elsewhere could otherwise reach loopback by pointing its own name there.
        None if !is_loopback(text(header::HOST)) => {
            return (StatusCode::FORBIDDEN, "under any name but localhost, the service needs a token\n")
                .into_response();
        }
        _ => {}
    }
    ([(header::CONTENT_SECURITY_POLICY, POLICY), (header::CACHE_CONTROL, "no-store")], next.run(request).await)
        .into_response()
}

/// A bearer token, or the password that a browser sends.
fn offered(authorization: &str) -> Vec<u8> {
    match authorization.split_once(' ') {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token.into(),
        Some((_, pair)) => BASE64_STANDARD
            .decode(pair)
            .unwrap_or_default()
            .splitn(2, |&byte| byte == b':')
            .nth(1)
            .unwrap_or_default()
            .into(),
        None => Vec::new(),
    }
}

fn is_loopback(host: &str) -> bool {
    url::Url::parse(&format!("http://{host}")).is_ok_and(|url| match url.host() {
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(url::Host::Domain("localhost")),
    })
}

/// Ready once every job file has been tried, and until it drains.
async fn ready(State(service): State<Arc<Service>>) -> Response {
    let has_read =
        service.conditions().values().all(|condition| condition.job.is_some() || condition.file_error.is_some());
    if has_read && !service.turns.is_closed() {
        "ready\n".into_response()
    } else {
        StatusCode::SERVICE_UNAVAILABLE.into_response()
    }
}

async fn metrics(State(service): State<Arc<Service>>) -> Response {
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], service.metrics.text())
        .into_response()
}

async fn status(State(service): State<Arc<Service>>) -> Json<Value> {
    let job = |Shown { name, condition, status }: Shown| {
        let (status, error) = status.map_or_else(|error| (None, Some(error.message)), |status| (status, None));
        json!({"job": name, "service": condition, "status": status, "status_error": error})
    };
    Json(json!({"jobs": Vec::from_iter(all_jobs(service).await.into_iter().map(job))}))
}

#[derive(Deserialize)]
struct Overview {
    days: Option<u16>,
}

async fn overview(State(service): State<Arc<Service>>, Query(Overview { days }): Query<Overview>) -> Html<String> {
    Html(page::overview(&all_jobs(service).await, days.unwrap_or(14).into()).into_string())
}

#[derive(Deserialize)]
struct Chunk {
    job: String,
    interval: String,
}

async fn chunk(State(service): State<Arc<Service>>, Query(Chunk { job: name, interval }): Query<Chunk>) -> Response {
    /// A cell of the grid has an hour of minutes.
    const MOST_CHUNKS: usize = 120;
    let Some(Condition { job: Some(job), path, .. }) = service.conditions().remove(&name) else {
        return (StatusCode::NOT_FOUND, "there is no such job\n").into_response();
    };
    let page = off_the_runtime(async move || {
        let named = Some(job.calendar.chunks(&interval)?).filter(|named| named.len() <= MOST_CHUNKS);
        let named = named.ok_or_else(|| Error::usage(format!("a page shows up to {MOST_CHUNKS} chunks")))?;
        let (status, history) = tokio::try_join!(
            run::status(&job, Some(&named), service.settings.options.now()),
            run::history(&job, &named)
        )?;
        Ok::<_, Error>(page::chunks(&name, &path, &job, &status.chunks, &history))
    });
    match page.await {
        Ok(page) => Html(page.into_string()).into_response(),
        Err(error) if error.is_passing() => (StatusCode::BAD_GATEWAY, error.message).into_response(),
        Err(error) => (StatusCode::BAD_REQUEST, error.message).into_response(),
    }
}

async fn all_jobs(service: Arc<Service>) -> Vec<Shown> {
    off_the_runtime(async move || {
        let status = async |condition: &Condition| -> Result<Option<Status>> {
            let Some(job) = &condition.job else { return Ok(None) };
            run::status(job, None, service.settings.options.now()).await.map(Some)
        };
        let show = async |(name, condition)| Shown { status: status(&condition).await, name, condition };
        futures::future::join_all(service.conditions().into_iter().map(show)).await
    })
    .await
}

/// Reading a long ledger would hold up the leases' renewals.
async fn off_the_runtime<T: Send + 'static>(work: impl AsyncFnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(|| Handle::current().block_on(work())).await.expect("a panic ends the process")
}
