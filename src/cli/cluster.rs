use std::path::PathBuf;

use clap::Args;
use indicatif::HumanCount;
use serde_json::json;

use super::progress::Display;
use super::{Global, Output, table};
use crate::error::{Error, Result};
use crate::job::Mode;
use crate::run::{self, Candidates, Trial};

#[derive(Args)]
#[command(after_help = "Example: segmill cluster specs/price_list.toml --interval 2026-03-01T10 --tolerances 0,0.01")]
pub struct Cluster {
    /// The job file
    job: PathBuf,
    /// The chunks to try it on
    #[arg(long)]
    interval: String,
    /// Every combination of these is tried [default: the job's]
    #[arg(long, value_delimiter = ',', value_name = "COLUMNS")]
    dimensions: Vec<String>,
    /// The values that must agree [default: the job's]
    #[arg(long, value_delimiter = ',', value_name = "COLUMNS")]
    metrics: Vec<String>,
    /// Relative errors to try [default: 0, 0.001, 0.005, 0.01 and the job's]
    #[arg(long, value_delimiter = ',', value_name = "SHARES")]
    tolerances: Vec<f64>,
}

impl Cluster {
    pub(super) async fn run(mut self, global: &Global) -> Result<Output> {
        let job = global.job_to_read(&self.job)?;
        if job.mode == Mode::Upsert {
            return Err(Error::usage("an upsert sees only the changes, so it cannot be clustered"));
        }
        if self.tolerances.is_empty() {
            self.tolerances
                .extend([0.0, 0.001, 0.005, 0.01].into_iter().chain(job.cluster.as_ref().map(|own| own.tolerance)));
        }
        self.tolerances.sort_by(f64::total_cmp);
        self.tolerances.dedup();
        if let Some(own) = &job.cluster {
            for (given, positions) in [(&mut self.dimensions, &own.dimensions), (&mut self.metrics, &own.metrics)] {
                if given.is_empty() {
                    given.extend(positions.iter().map(|&position| own.input.columns[position].name.clone()));
                }
            }
        }
        let candidates = Candidates { dimensions: self.dimensions, metrics: self.metrics, tolerances: self.tolerances };
        let (named, display) = (job.calendar.chunks(&self.interval)?, Display::new());
        let trials =
            run::try_clusters(&job, &named, candidates, global.options(), &|event| display.show(event)).await?;

        let row = |Trial { dimensions, tolerance, summary }: &Trial| {
            let counts =
                [summary.rows_out, summary.groups, summary.mapping_rows].map(|count| HumanCount(count).to_string());
            [
                &[dimensions.join(", "), tolerance.to_string()][..],
                &counts,
                &[format!("{:.3}%", 100.0 * summary.worst_error)],
            ]
            .concat()
        };
        let header = ["dimensions", "tolerance", "rows after", "groups", "mapping rows", "worst error"];
        let rows_in = HumanCount(trials.first().map_or(0, |trial| trial.summary.rows_in));
        Output::new(
            format!("{rows_in} rows before\n{}", table(&header, trials.iter().map(row))),
            json!({"trials": trials}),
        )
    }
}
