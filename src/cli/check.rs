use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::{Global, Output};
use crate::error::{Error, Result};
use crate::run;

#[derive(Args)]
#[command(after_help = "Example: segmill check specs/quotes.toml")]
pub struct Check {
    /// The job file
    job: PathBuf,
}

impl Check {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let checks = run::check(&global.job(&self.job)?, global.options()).await?;
        let said = |check: &run::Check| check.outcome.clone().unwrap_or_else(|error| error.message);
        let line = |check: &run::Check| {
            format!(
                "{:<7}{:<10}{}\n",
                if check.outcome.is_ok() { "ok" } else { "FAILED" },
                check.name,
                said(check).replace('\n', &format!("\n{:17}", ""))
            )
        };
        let json: Vec<_> = checks
            .iter()
            .map(|check| json!({"check": check.name, "ok": check.outcome.is_ok(), "message": said(check)}))
            .collect();
        let failures: Vec<&Error> = checks.iter().filter_map(|check| check.outcome.as_ref().err()).collect();
        let error = failures
            .first()
            .map(|first| Error::new(first.kind, format!("{} of {} checks failed", failures.len(), checks.len())));
        Ok(Output { error, ..Output::new(checks.iter().map(line).collect(), json!({"checks": json}))? })
    }
}
