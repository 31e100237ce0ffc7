//! Real Superset over real Druid, and changes to a job's columns.

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{HOUR, RUNTIME, Scene, druid, lines, port, url};

struct Analyst {
    http: reqwest::Client,
    headers: Vec<(&'static str, String)>,
}

impl Analyst {
    fn log_in() -> Self {
        let mut analyst =
            Self { http: reqwest::Client::builder().cookie_store(true).build().unwrap(), headers: Vec::new() };
        let login = analyst.call(
            Method::POST,
            "security/login",
            json!({"username": "admin", "password": "devsecret", "provider": "db"}),
        );
        analyst.headers.push(("authorization", format!("Bearer {}", login["access_token"].as_str().unwrap())));
        let csrf = analyst.call(Method::GET, "security/csrf_token/", Value::Null);
        analyst.headers.push(("x-csrftoken", csrf["result"].as_str().unwrap().to_owned()));
        analyst
    }

    fn call(&self, method: Method, path: &str, body: Value) -> Value {
        let request = self.http.request(method, format!("{}/api/v1/{path}", url(18088)));
        let request = self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        RUNTIME.block_on(async {
            let reply = if body.is_null() { request } else { request.json(&body) }.send().await.unwrap();
            assert!(reply.status().is_success(), "{path}: {}", reply.text().await.unwrap());
            reply.json().await.unwrap()
        })
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_cached_chart_shows_a_repaired_price_and_an_analysts_settings_stay() {
    let (analyst, mut scene) = (Analyst::log_in(), Scene::prices("direct"));
    let uri = format!("druid://127.0.0.1:{}/druid/v2/sql/", port(18888));
    let database = analyst.call(Method::POST, "database/", json!({"database_name": scene.name, "sqlalchemy_uri": uri}))
        ["id"]
        .take();
    scene.postgres += &format!("\n[superset]\nurl = '{}'\nusername = 'admin'\npassword = 'devsecret'", url(18088));
    scene.job = format!("superset = {{ database = '{{name}}' }}\n{}", scene.job);
    let load = |scene: &Scene, outcome| scene.ingest(HOUR, &[]).ends(&[outcome]).json["superset_error"].take();
    assert_eq!(load(&scene, "loaded"), Value::Null);

    let id = analyst.call(
        Method::POST,
        "dataset/get_or_create/",
        json!({"database_id": database, "table_name": scene.name}),
    )["result"]["table_id"]
        .take();
    let read = || analyst.call(Method::GET, &format!("dataset/{id}"), Value::Null)["result"].take();
    let column = |name: &str| {
        read()["columns"]
            .as_array()
            .unwrap()
            .iter()
            .find(|column| column["column_name"] == name)
            .cloned()
            .unwrap_or_default()
    };
    let mut columns = Vec::from_iter(
        ["__time", "price", "price_e2"].map(|name| json!({"id": column(name)["id"], "column_name": name})),
    );
    columns.push(json!({"id": column("sku")["id"], "column_name": "sku", "verbose_name": "Article", "groupby": false}));
    columns.push(json!({"column_name": "margin", "expression": "price_e2 / 1000.0"}));
    analyst.call(Method::PUT, &format!("dataset/{id}"), json!({"columns": columns, "always_filter_main_dttm": true}));
    let params = json!({"metrics": ["sum_price"]}).to_string();
    analyst.call(Method::POST, "chart/", json!({"slice_name": "Revenue", "datasource_id": id, "datasource_type": "table", "viz_type": "table", "params": params}));
    let chart = || {
        let query = json!({"datasource": {"id": id, "type": "table"}, "queries": [{"metrics": ["sum_price"]}]});
        let answer = analyst.call(Method::POST, "chart/data", query)["result"][0].take();
        (answer["data"][0]["sum_price"].as_f64().unwrap(), answer["is_cached"] == true)
    };
    assert_eq!([chart(), chart()], [(7.74, false), (7.74, true)]);

    // Superset's failure is told apart, and the next run makes it good.
    scene.sqlite("ALTER TABLE prices ADD store; ALTER TABLE prices ADD margin; UPDATE prices SET price = 5, store = 7 WHERE sku = 'tea'");
    scene.job += "store = 'long'\n";
    let right = scene.postgres.clone();
    scene.postgres = right.replace("devsecret", "wrong");
    assert!(load(&scene, "loaded").to_string().contains("401"));
    assert_eq!(chart(), (7.74, true));
    scene.postgres = right;
    assert_eq!(load(&scene, "unchanged"), Value::Null);
    assert_eq!(chart(), (8.24, false));
    assert_eq!(
        (&column("store")["type"], &column("sku")["verbose_name"], &column("sku")["groupby"]),
        (&"LONG".into(), &"Article".into(), &false.into())
    );
    assert_eq!(
        (&read()["always_filter_main_dttm"], &column("margin")["expression"]),
        (&true.into(), &"price_e2 / 1000.0".into())
    );
    assert_eq!(
        scene.bare(&["superset", "sync", "job.toml"]).output().unwrap().stdout,
        b"the dataset is in step, and its charts are fresh\n"
    );

    let job = scene.job.clone();
    scene.job = job.replace("decimal(8,2)", "decimal(9,3)");
    scene.ingest(HOUR, &[]).fails(
        2,
        &[
            "`price` was a decimal of scale 2",
            "numbers: Revenue.",
            "2026-03-01T10:00Z/2026-03-01T11:00Z",
            "--allow-schema-change",
        ],
    );
    // The total takes in the hour that keeps the old scale.
    scene.sqlite("INSERT INTO prices (at, sku, price) VALUES ('2026-03-01 12:00', 'jam', 1.001)");
    scene.ingest("2026-03-01T12", &["--allow-schema-change"]).ends(&["loaded"]);
    assert_eq!(chart(), (9.241, false));
    scene.job = job.replace("\"decimal(8,2)\"", "{ type = 'decimal(9,3)', as = 'double' }");
    for hour in [HOUR, "2026-03-01T12"] {
        assert_eq!(
            scene.ingest(hour, &["--allow-schema-change"]).ends(&["loaded"]).json["superset_error"],
            Value::Null
        );
    }
    assert!((chart().0 - 9.241).abs() < 1e-9 && column("price")["expression"] == "");
    scene.job += "margin = 'long'\n";
    assert!(load(&scene, "loaded").to_string().contains("`margin` is hidden"));
    assert_eq!(column("margin")["expression"], "price_e2 / 1000.0");
}

#[test]
#[ignore = "needs scripts/stack"]
fn an_upsert_gains_a_column_freely_and_loses_or_retypes_one_only_when_allowed() {
    let mut scene = Scene::prices("direct");
    scene.job = format!(
        "mode = 'upsert'\nkey = 'sku'\n{}",
        scene.job.replace("[columns]", "changed_at = 'changed'\n[columns]")
    );
    scene.sqlite("ALTER TABLE prices ADD changed DEFAULT '2026-01-01'; ALTER TABLE prices ADD store");
    let change = |scene: &Scene, store: u32| {
        scene.sqlite(&format!("UPDATE prices SET store = {store}, changed = datetime('now') WHERE sku = 'tea'"))
    };
    scene.upsert().ends(&["loaded"]);
    scene.job += "store = 'long'\n";
    change(&scene, 7);
    scene.upsert().ends(&["loaded"]);
    assert_eq!(lines(druid::scan(&scene.name, &["sku", "store"])), ["milk|null", "null|null", "rice|null", "tea|7"]);

    scene.job = scene.job.replace("price = \"decimal(8,2)\"", "");
    scene.upsert().fails(2, &["`price` is dropped"]);
    scene.run("ingest", &["--allow-schema-change"]).ends(&["loaded"]);
    scene.job = scene.job.replace("'long'", "'string'");
    scene.run("ingest", &["--allow-schema-change"]).fails(2, &["retyped", "ingest --interval"]);
    scene.ingest(HOUR, &["--allow-schema-change"]).ends(&["loaded"]);
    change(&scene, 8);
    scene.upsert().ends(&["loaded"]);
    assert!(scene.served(&["store"]).contains(&"10h \"8\"".to_owned()));

    scene.job =
        format!("granularity = 'day'\n{}", scene.job.replace("mode = 'upsert'", "").replace("changed_at", "# "));
    scene.ingest("2026-03-01", &["--allow-schema-change"]).fails(2, &["not one of this job's", "new datasource"]);
    scene.job = scene.job.replace("granularity", "# ").replace("key = 'sku'", "key = 'store'");
    scene.ingest(HOUR, &["--allow-schema-change"]).fails(2, &["was built with key", "new datasource"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_clustered_table_and_its_view_get_datasets_whose_totals_are_the_sources() {
    let (analyst, mut scene) = (Analyst::log_in(), Scene::sample("price_list").with_postgres().into_table());
    scene.pg_sample("price_list.sql", &[(":skus", "3"), (":noise", "0")]);
    let uri = format!("postgresql://postgres@127.0.0.1:{}/postgres", port(15432));
    let database = analyst.call(Method::POST, "database/", json!({"database_name": scene.name, "sqlalchemy_uri": uri}))
        ["id"]
        .take();
    scene.postgres += &format!("\n[superset]\nurl = '{}'\nusername = 'admin'\npassword = 'devsecret'", url(18088));
    scene.job += "[superset]\ndatabase = '{name}'";
    for (change, by) in [
        ("", "sku"),
        (
            "UPDATE price_list SET list_price = 1 WHERE store_id = 7; ALTER TABLE price_list ADD day date DEFAULT '2026-03-01'",
            "day",
        ),
    ] {
        scene.pg(change);
        if by == "day" {
            scene.job = scene.job.replace("[cluster]", "day = 'date'\n[cluster]");
        }
        assert_eq!(scene.ingest(HOUR, &[]).ends(&["loaded"]).json["superset_error"], Value::Null);
        for table in [scene.name.clone(), format!("{}_joined", scene.name)] {
            let dataset = json!({"database_id": database, "schema": scene.name, "table_name": table});
            let id = analyst.call(Method::POST, "dataset/get_or_create/", dataset)["result"]["table_id"].take();
            let total = |columns: &[&str]| {
                let query = json!({"datasource": {"id": id, "type": "table"}, "queries": [{"metrics": ["sum_list_price"], "columns": columns}]});
                let rows = analyst.call(Method::POST, "chart/data", query)["result"][0]["data"].take();
                format!(
                    "{:.2}",
                    rows.as_array().unwrap().iter().map(|row| row["sum_list_price"].as_f64().unwrap()).sum::<f64>()
                )
            };
            assert_eq!(
                [total(&[]), total(&[by])].map(|total| vec![total]),
                [(); 2].map(|()| scene.pg_lines("SELECT sum(list_price) FROM price_list"))
            );
        }
    }
}
