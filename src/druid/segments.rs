//! The segments that Druid's metadata store calls used, and marking them by id.

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::http::{Druid, Service};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::version::SegmentName;

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Segment {
    #[serde(rename = "identifier")]
    pub id: String,
    pub interval: Interval,
    /// Compared as text. The greatest hides the others where they overlap.
    pub version: String,
    #[serde(default)]
    pub load_spec: Value,
    #[serde(default)]
    last_compaction_state: Value,
    /// From Druid 37 on, a cluster may keep only this of a compaction.
    #[serde(default)]
    indexing_state_fingerprint: Value,
    #[serde(default)]
    pub size: u64,
}

impl Segment {
    pub fn name(&self) -> SegmentName {
        SegmentName { id: self.id.clone(), interval: self.interval }
    }

    pub fn is_tombstone(&self) -> bool {
        self.load_spec["type"] == "tombstone"
    }

    pub fn is_compacted(&self) -> bool {
        !self.last_compaction_state.is_null() || !self.indexing_state_fingerprint.is_null()
    }
}

/// The used segments that overlap some interval, hidden ones included.
#[derive(Clone, Default)]
pub struct Timeline {
    pub segments: Vec<Segment>,
}

impl Timeline {
    pub fn overlapping(&self, chunk: Interval) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(move |segment| segment.interval.overlaps(chunk))
    }

    pub fn newest_version(&self, chunk: Interval) -> Option<&str> {
        self.overlapping(chunk).map(|segment| segment.version.as_str()).max()
    }

    /// The segments that a query of the chunk reads once everything is loaded.
    pub fn visible(&self, chunk: Interval) -> Vec<&Segment> {
        let mut newest_first: Vec<&Segment> = self.overlapping(chunk).collect();
        newest_first.sort_by(|a, b| b.version.cmp(&a.version));
        let (mut visible, mut hidden) = (Vec::new(), Vec::<Interval>::new());
        for version in newest_first.chunk_by(|a, b| a.version == b.version) {
            let shows = |segment: &&&Segment| !hidden.iter().any(|span| span.covers(segment.interval.within(chunk)));
            visible.extend(version.iter().filter(shows));
            hidden = Interval::union(hidden.into_iter().chain(version.iter().map(|segment| segment.interval)));
        }
        visible
    }
}

impl Druid {
    pub async fn timeline(&self, span: Interval) -> Result<Timeline> {
        let path = format!("/druid/coordinator/v1/metadata/datasources/{}/segments?full", self.datasource);
        let segments = self.call(Service::Coordinator, &path, Some(&json!([span]))).await?.json()?;
        Ok(Timeline { segments })
    }

    /// The unused segments with rows, unless Druid is older than 29 and does not list them. Asking by interval would
    /// leave out those that reach beyond it.
    pub async fn unused(&self) -> Result<Option<Vec<SegmentName>>> {
        let path = format!("/druid/coordinator/v1/metadata/datasources/{}/unusedSegments", self.datasource);
        let reply = self.call(Service::Coordinator, &path, None).await?;
        if matches!(reply.status.as_u16(), 404 | 405) {
            return Ok(None);
        }
        let mut names = Vec::new();
        for listed in reply.json::<Vec<Value>>()? {
            let segment = Segment::deserialize(listed.get("dataSegment").unwrap_or(&listed)).map_err(Error::bug)?;
            names.extend((!segment.is_tombstone()).then(|| segment.name()));
        }
        Ok(Some(names))
    }

    /// Whether a server has each visible segment. `refresh` makes the Coordinator read its metadata now and not at its
    /// next poll, a minute away by default; that is costly, so ask it once after publishing.
    pub async fn is_loaded(&self, span: Interval, refresh: bool) -> Result<bool> {
        let interval = span.to_string().replace('/', "_");
        let query = format!("forceMetadataRefresh={refresh}&interval={interval}");
        let path = format!("/druid/coordinator/v1/datasources/{}/loadstatus?{query}", self.datasource);
        let reply = self.call(Service::Coordinator, &path, None).await?;
        // 204 means that the Coordinator knows of no segment yet.
        Ok(reply.status != 204 && reply.json::<Value>()?[&self.datasource].as_f64() == Some(100.0))
    }

    /// Marks segments used or unused, by id. By interval, it would hit the new segments too.
    pub async fn mark(&self, segments: &[SegmentName], used: bool) -> Result<()> {
        let Some(span) = Interval::span(segments.iter().map(|segment| segment.interval)) else { return Ok(()) };
        let body = json!({"segmentIds": segments.iter().map(|segment| &segment.id).collect::<Vec<_>>()});
        let path = format!("v1/datasources/{}/{}", self.datasource, if used { "markUsed" } else { "markUnused" });
        // The call moved to the Overlord in Druid 32.
        let mut reply = self.call(Service::Overlord, &format!("/druid/indexer/{path}"), Some(&body)).await;
        if reply.as_ref().is_ok_and(|reply| matches!(reply.status.as_u16(), 404 | 405)) {
            reply = self.call(Service::Coordinator, &format!("/druid/coordinator/{path}"), Some(&body)).await;
        }
        // Before Druid 30, that does nothing while no server has a segment of the datasource.
        if reply.as_ref().is_ok_and(|reply| reply.status == 204) {
            for SegmentName { id, .. } in segments {
                let path = format!("/druid/coordinator/v1/datasources/{}/segments/{id}", self.datasource);
                let method = if used { Method::POST } else { Method::DELETE };
                self.send(method, Service::Coordinator, &path, Some(&json!({}))).await?;
            }
        }
        // The reply proves nothing: some releases fail after doing it, and others skip ids silently.
        let now = self.timeline(span).await?;
        let used_ids: std::collections::HashSet<&str> =
            now.segments.iter().map(|segment| segment.id.as_str()).collect();
        match segments.iter().find(|segment| used_ids.contains(segment.id.as_str()) != used) {
            None => Ok(()),
            Some(segment) => {
                reply?.json::<Value>()?;
                Err(Error::unavailable(format!(
                    "Druid did not mark {} {}",
                    segment.id,
                    if used { "used" } else { "unused" }
                )))
            }
        }
    }
}
