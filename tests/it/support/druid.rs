//! Asks Druid directly, with none of segmill's code.

use std::sync::LazyLock;

use serde_json::{Value, json};

use super::{RUNTIME, url, wait_until};

pub const ALL_TIME: &str = "0001-01-01/9999-01-01";

pub static HTTP: LazyLock<reqwest::Client> = LazyLock::new(reqwest::Client::new);

/// A body makes it a POST.
pub fn call(path: &str, body: Option<&Value>) -> Value {
    let url = format!("{}{path}", url(18888));
    let request = body.map_or_else(|| HTTP.get(&url), |body| HTTP.post(&url).json(body));
    RUNTIME.block_on(async {
        let reply =
            request.basic_auth("admin", Some("devsecret")).header("accept", "application/json").send().await.unwrap();
        let (status, text) = (reply.status(), reply.text().await.unwrap());
        assert!(status.is_success(), "{status} from {path} {}: {text}", json!(body));
        serde_json::from_str(&text).unwrap_or_default()
    })
}

pub fn query(datasource: &str, mut query: Value) -> Vec<Value> {
    query["dataSource"] = datasource.into();
    query["context"]["useCache"] = false.into();
    if query["intervals"].is_null() {
        query["intervals"] = json!([ALL_TIME]);
    }
    let Value::Array(rows) = call("/druid/v2", Some(&query)) else { panic!("no rows from {query}") };
    rows
}

/// Waits until SQL, which lags behind native queries, knows the tables and columns.
pub fn sql(query: &str) -> Vec<Vec<Value>> {
    let body = json!({"query": query, "resultFormat": "array", "context": {"useCache": false}});
    let ask =
        || HTTP.post(format!("{}/druid/v2/sql", url(18888))).basic_auth("admin", Some("devsecret")).json(&body).send();
    wait_until(query, || !RUNTIME.block_on(async { ask().await.unwrap().text().await.unwrap() }).contains("not found"));
    serde_json::from_value(call("/druid/v2/sql", Some(&body))).unwrap()
}

/// Every row, in order of time.
pub fn scan(datasource: &str, columns: &[&str]) -> Vec<Vec<Value>> {
    let mut asked = vec!["__time"];
    asked.extend(columns.iter().filter(|&&column| column != "__time"));
    let batches = query(datasource, json!({"queryType": "scan", "columns": asked, "resultFormat": "compactedList"}));
    let events = batches
        .into_iter()
        .flat_map(|mut batch| serde_json::from_value::<Vec<Vec<Value>>>(batch["events"].take()).unwrap());
    let mut rows: Vec<Vec<Value>> = events.collect();
    rows.sort_by_key(|row| row[0].as_i64());
    let positions: Vec<usize> =
        columns.iter().map(|column| asked.iter().position(|asked| asked == column).unwrap()).collect();
    rows.into_iter().map(|mut row| positions.iter().map(|&position| row[position].take()).collect()).collect()
}

/// The segments that are marked used.
pub fn segments(datasource: &str) -> Vec<Value> {
    let path = format!("/druid/coordinator/v1/metadata/datasources/{datasource}/segments?full");
    serde_json::from_value(call(&path, Some(&json!([ALL_TIME])))).unwrap()
}

pub fn tasks(datasource: &str) -> Vec<Value> {
    serde_json::from_value(call(&format!("/druid/indexer/v1/tasks?datasource={datasource}"), None)).unwrap()
}

pub fn submit(task: &Value) -> String {
    call("/druid/indexer/v1/task", Some(task))["task"].as_str().unwrap().to_owned()
}

/// SUCCESS or FAILED.
pub fn outcome(task: &str) -> String {
    let status = || call(&format!("/druid/indexer/v1/task/{task}/status"), None)["status"]["statusCode"].clone();
    wait_until("the task ends", || status() != "RUNNING");
    status().as_str().unwrap().to_owned()
}

/// Loads `at,sku,price_e2` lines as another loader would, and waits until they are served.
pub fn load_foreign(datasource: &str, granularity: &str, csv: &str) {
    let dimensions = json!(["sku", {"type": "long", "name": "price_e2"}]);
    let task = submit(&json!({"type": "index_parallel", "spec": {
        "dataSchema": {
            "dataSource": datasource,
            "timestampSpec": {"column": "at", "format": "iso"},
            "dimensionsSpec": {"dimensions": dimensions},
            "granularitySpec": {"segmentGranularity": granularity, "rollup": false},
        },
        "ioConfig": {
            "type": "index_parallel",
            "inputSource": {"type": "inline", "data": csv},
            "inputFormat": {"type": "csv", "columns": ["at", "sku", "price_e2"]},
        },
    }}));
    assert_eq!(outcome(&task), "SUCCESS");
    await_newest(datasource);
}

/// Waits until the Broker answers from the newest version.
pub fn await_newest(datasource: &str) {
    let segments = segments(datasource);
    let newest = segments.iter().filter_map(|segment| segment["version"].as_str()).max();
    wait_until("the newest version is served", || {
        let served = query(datasource, json!({"queryType": "segmentMetadata", "analysisTypes": []}));
        let mut wanted = segments.iter().filter(|segment| segment["version"].as_str() == newest);
        wanted.all(|segment| served.iter().any(|served| served["id"] == segment["identifier"]))
    });
}

pub fn compaction(datasource: &str, granularity: &str) -> Value {
    json!({
        "type": "compact",
        "dataSource": datasource,
        "ioConfig": {"type": "compact", "inputSpec": {"type": "interval", "interval": "2026-03-01/2026-03-02"}},
        "granularitySpec": {"segmentGranularity": granularity},
    })
}
