use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::signals::Signals;
use super::{Global, Output};
use crate::error::Result;
use crate::service::{self, Settings};

#[derive(Args)]
#[command(after_help = "Example: segmill serve specs/ --webhook https://hooks.example.com/segmill")]
pub struct Serve {
    /// The folder of job files
    folder: PathBuf,
    /// Where to serve the status page and the metrics. Anything but loopback needs a token
    #[arg(long, default_value = "127.0.0.1:8470", value_name = "ADDRESS")]
    listen: SocketAddr,
    /// Asked of every request, as a bearer token or a password
    #[arg(long, env = "SEGMILL_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Is sent JSON when a job fails, goes stale or recovers
    #[arg(long, env = "SEGMILL_WEBHOOK", hide_env_values = true, value_name = "URL")]
    webhook: Option<String>,
    /// The most loads at once. They share --memory equally
    #[arg(long, default_value = "2", value_name = "LOADS")]
    parallel: NonZeroUsize,
}

impl Serve {
    pub(super) async fn run(self, global: &Global, mut signals: Signals) -> Result<Output> {
        let Self { folder, listen, token, webhook, parallel } = self;
        let (token, webhook) = (token.filter(|token| !token.is_empty()).map(Into::into), webhook.map(Into::into));
        let settings = Settings {
            folder,
            config: global.config.clone(),
            listen,
            token,
            webhook,
            parallel,
            options: global.options(),
        };
        // The first signal lets the loads that are under way finish, and the second stops them.
        let drain = async {
            signals.next().await;
            tokio::spawn(signals.stop_on_next());
        };
        service::serve(settings, drain).await?;
        Output::new(String::new(), json!({}))
    }
}
