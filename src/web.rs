//! The HTTP client that every service is called with.

use std::path::Path;
use std::time::Duration;

use reqwest::{Certificate, Client, Response, redirect};

use crate::error::{Error, Result, with_causes};

/// It follows no redirect by itself, since that could take credentials elsewhere.
pub fn client(ca_file: Option<&Path>, timeout: Duration) -> Result<Client> {
    let mut client = Client::builder()
        .redirect(redirect::Policy::none())
        .cookie_store(true)
        .connect_timeout(Duration::from_secs(5))
        .timeout(timeout);
    if let Some(path) = ca_file {
        let unusable = |error: &dyn std::error::Error| Error::usage(format!("ca_file {}: {error}", path.display()));
        let pem = std::fs::read(path).map_err(|error| unusable(&error))?;
        client = client.tls_certs_merge(Certificate::from_pem_bundle(&pem).map_err(|error| unusable(&error))?);
    }
    client.build().map_err(|error| Error::usage(with_causes(&error)))
}

/// A reply's body, unless it is larger than any that a service should send.
pub async fn body(mut response: Response) -> reqwest::Result<Result<Vec<u8>>> {
    const MOST_BYTES: usize = 512 << 20;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        if (body.len() + chunk.len()).max(response.content_length().unwrap_or_default() as usize) > MOST_BYTES {
            let error = Error::usage(format!("the reply from {} is over 512 MiB", response.url()));
            return Ok(Err(
                error.note("Check that address. If it is Druid's, use a shorter interval or compact the datasource.")
            ));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(Ok(body))
}
