//! The HTTP client that every service is called with.

use std::path::Path;
use std::time::Duration;

use reqwest::{Certificate, Client, redirect};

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
