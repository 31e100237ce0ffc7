//! A session with Superset's API.

use std::time::Duration;

use reqwest::header::REFERER;
use reqwest::{Client, Method};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use url::form_urlencoded::byte_serialize;

use crate::error::{Error, Result, excerpt, with_causes};
use crate::job::SupersetConfig;
use crate::web;

const PAGE: usize = 100;

pub struct Superset {
    http: Client,
    base: String,
    token: Option<SecretString>,
    csrf: Option<SecretString>,
    /// The id of Druid among its databases.
    pub(super) database: Value,
}

impl Superset {
    pub async fn log_in(config: &SupersetConfig) -> Result<Self> {
        let (http, base) = (
            web::client(config.ca_file.as_deref(), Duration::from_mins(1))?,
            config.url.as_str().trim_end_matches('/').to_owned(),
        );
        let mut superset = Self { http, base, token: None, csrf: None, database: Value::Null };
        let user = json!({"username": config.username, "password": config.password.expose_secret(), "provider": config.provider});
        superset.token =
            superset.call(Method::POST, "security/login", Some(&user)).await?["access_token"].as_str().map(Into::into);
        superset.csrf =
            superset.call(Method::GET, "security/csrf_token/", None).await?["result"].as_str().map(Into::into);
        let named = json!([{"col": "database_name", "opr": "eq", "value": config.database}]);
        superset.database =
            superset.list("database", named, &["id"]).await?.first().map(|found| found["id"].clone()).ok_or_else(
                || {
                    Error::usage(format!("Superset shows this user no database named `{}`", config.database))
                        .note("Set `database` under [superset] to its name for Druid, and give the user access to it.")
                },
            )?;
        Ok(superset)
    }

    /// Every page of a listing.
    pub(super) async fn list(&self, kind: &str, filters: Value, columns: &[&str]) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        for page in 0.. {
            let query = json!({"filters": filters, "columns": columns, "page": page, "page_size": PAGE}).to_string();
            let mut reply = self
                .call(Method::GET, &format!("{kind}/?q={}", String::from_iter(byte_serialize(query.as_bytes()))), None)
                .await?;
            let Value::Array(found) = reply["result"].take() else { break };
            let is_last =
                found.is_empty() || (all.len() + found.len()) as u64 >= reply["count"].as_u64().unwrap_or_default();
            all.extend(found);
            if is_last {
                break;
            }
        }
        Ok(all)
    }

    pub(super) async fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        // Over HTTPS, the check against forged requests wants a referrer too.
        let mut request = self.http.request(method, format!("{}/api/v1/{path}", self.base)).header(REFERER, &self.base);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.expose_secret());
        }
        if let Some(csrf) = &self.csrf {
            request = request.header("X-CSRFToken", csrf.expose_secret());
        }
        if let Some(body) = body {
            request = request.json(body);
        }
        let lost = |error: reqwest::Error| {
            Error::unavailable(format!("cannot reach Superset at {}: {}", self.base, with_causes(&error.without_url())))
        };
        let response = request.send().await.map_err(lost)?;
        let (status, reply) =
            (response.status(), serde_json::from_slice::<Value>(&web::body(response).await.map_err(lost)??));
        // A refused login may be sent back whole.
        let reason = reply
            .as_ref()
            .ok()
            .filter(|_| self.token.is_some())
            .map(|reply| excerpt(&reply["message"].to_string(), 300));
        let message = format!(
            "Superset answered {status} at {} {}",
            path.split('?').next().unwrap_or(path),
            reason.unwrap_or_default()
        );
        match (status.as_u16(), reply) {
            (200..300, Ok(reply)) => Ok(reply),
            (400, _) if self.token.is_none() => Err(Error::usage(message).note(
                "With LDAP, set `provider = \"ldap\"` under [superset]. With OAuth, Superset needs AUTH_API_LOGIN_ALLOW_MULTIPLE_PROVIDERS.",
            )),
            (401, _) => Err(Error::usage(message).note("Check `username` and `password` under [superset].")),
            (403, _) => {
                Err(Error::usage(message).note("The user must own the dataset, and be allowed to write datasets."))
            }
            (408 | 429 | 500.., _) => Err(Error::unavailable(message)),
            _ => Err(Error::usage(message).note("Check `url` under [superset].")),
        }
    }
}
