//! What Prometheus is told.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::run::{Outcome, Report, word};

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub struct Metrics {
    registry: Registry,
    fresh_until: Family<Labels, Gauge>,
    stale: Family<Labels, Gauge>,
    rows: Family<Labels, Counter>,
    chunks: Family<Labels, Counter>,
    seconds: Family<Labels, Counter<f64, AtomicU64>>,
    failures: Family<Labels, Counter>,
}

impl Metrics {
    pub fn new() -> Self {
        let mut all = Self { registry: Registry::with_prefix("segmill"), ..Self::default() };
        all.registry.register(
            "fresh_until_seconds",
            "The time up to which the data is loaded",
            all.fresh_until.clone(),
        );
        all.registry.register("stale", "Whether that is more than stale_after ago", all.stale.clone());
        all.registry.register("rows", "Rows published", all.rows.clone());
        all.registry.register("chunks", "Chunks dealt with", all.chunks.clone());
        all.registry.register("step_seconds", "Time spent in each step", all.seconds.clone());
        all.registry.register("failures", "Runs that failed", all.failures.clone());
        all
    }

    pub fn count(&self, datasource: &str, report: &Report, has_failed: bool) {
        let with = |name, value: &str| [labels(datasource), vec![(name, value.to_owned())]].concat();
        for chunk in &report.chunks {
            self.chunks.get_or_create(&with("outcome", &word(chunk.outcome))).inc();
        }
        for (step, seconds) in &report.seconds {
            self.seconds.get_or_create(&with("step", step)).inc_by(*seconds);
        }
        let loaded = report.chunks.iter().filter(|chunk| chunk.outcome == Outcome::Loaded);
        self.rows.get_or_create(&labels(datasource)).inc_by(loaded.map(|chunk| chunk.rows).sum());
        self.failures.get_or_create(&labels(datasource)).inc_by(has_failed.into());
    }

    pub fn set_freshness(&self, datasource: &str, until_millis: i64, is_stale: bool) {
        self.fresh_until.get_or_create(&labels(datasource)).set(until_millis / 1000);
        self.stale.get_or_create(&labels(datasource)).set(is_stale.into());
    }

    pub fn forget_freshness(&self, datasource: &str) {
        self.fresh_until.remove(&labels(datasource));
        self.stale.remove(&labels(datasource));
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }
}

/// A datasource's name has no character that a label would have to escape.
fn labels(datasource: &str) -> Labels {
    vec![("datasource", datasource.to_owned())]
}
