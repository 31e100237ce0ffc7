//! Retention rules, which decide whether Druid would keep a chunk at all.

use chrono::{DateTime, Utc};
use serde_json::Value;

use super::http::{Druid, Service};
use crate::error::Result;
use crate::interval::{Interval, Period, Written, parse_iso};

/// The datasource's rules, then the defaults. The first that applies decides.
#[derive(Default)]
pub struct Rules(Vec<Value>);

impl Druid {
    pub async fn rules(&self) -> Result<Rules> {
        let path = format!("/druid/coordinator/v1/rules/{}?full", self.datasource);
        self.call(Service::Coordinator, &path, None).await?.json().map(Rules)
    }
}

impl Rules {
    /// The rule under which Druid would drop the chunk, or keep it without ever serving it.
    pub fn discarding(&self, chunk: Interval, now: DateTime<Utc>) -> Option<&Value> {
        let rule = self.0.iter().find(|rule| applies(rule, chunk, now) == Some(true))?;
        let kind = rule["type"].as_str()?;
        let replicas =
            rule["tieredReplicants"].as_object().map(|tiers| tiers.values().filter_map(Value::as_u64).sum::<u64>());
        (kind.starts_with("drop") || (kind.starts_with("load") && replicas == Some(0))).then_some(rule)
    }
}

/// A load or broadcast rule applies to what it overlaps, and a drop rule to what it covers.
fn applies(rule: &Value, chunk: Interval, now: DateTime<Utc>) -> Option<bool> {
    let kind = rule["type"].as_str()?;
    let period_start =
        || Some(Period::parse(rule["period"].as_str()?)?.shift(now.naive_utc(), -1)?.and_utc().timestamp_millis());
    let span = if kind.ends_with("Forever") {
        return Some(true);
    } else if kind == "dropBeforeByPeriod" {
        Interval { start: i64::MIN, end: period_start()? }
    } else if kind.ends_with("ByPeriod") {
        let end = if rule["includeFuture"] == false { now.timestamp_millis() } else { i64::MAX };
        Interval { start: period_start()?, end }
    } else {
        let instant = |text| parse_iso(text).or_else(|| Some(Written::parse(text)?.local.and_utc().timestamp_millis()));
        let (start, end) = rule["interval"].as_str()?.split_once('/')?;
        Interval { start: instant(start)?, end: instant(end)? }
    };
    Some(if kind.starts_with("drop") { span.covers(chunk) } else { span.overlaps(chunk) })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_first_rule_that_applies_decides() {
        let now = "2026-04-01T10:30:00Z".parse().unwrap();
        let discards = |rules: &Value, hour: &str| {
            let start = parse_iso(&format!("{hour}:00:00Z")).unwrap();
            Rules(rules.as_array().unwrap().clone())
                .discarding(Interval { start, end: start + 3_600_000 }, now)
                .is_some()
        };
        let month =
            json!([{"type": "loadByPeriod", "period": "P1M", "tieredReplicants": {"hot": 1}}, {"type": "dropForever"}]);
        assert!(discards(&month, "2026-03-01T09"));
        assert!(!discards(&month, "2026-03-01T10"));
        assert!(!discards(&month, "2027-01-01T00"));

        let before = json!([{"type": "dropBeforeByPeriod", "period": "P1W"}, {"type": "broadcastForever"}]);
        assert!(discards(&before, "2026-03-25T09"));
        assert!(!discards(&before, "2026-03-25T10"));

        let cold = json!([{"type": "loadByInterval", "interval": "2026-01-01/2026-02-01", "tieredReplicants": {}}]);
        assert!(discards(&cold, "2026-01-31T23"));
        assert!(!discards(&cold, "2026-02-01T00"));
    }
}
