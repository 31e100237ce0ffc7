//! `partition_by`.

use serde_json::json;

use crate::support::{ENGINES, HOUR, Scene, druid, lines};

#[test]
#[ignore = "needs scripts/stack"]
fn one_sku_is_read_from_one_segment_and_no_filter_answers_differently() {
    let mut plain = Scene::sample("quotes_by_sku").with_postgres();
    plain.pg_sample("quotes.sql", &[(":rows", "6000")]);
    // The last two sort one way in UTF-8 and the other way in Java.
    plain.pg(
        "ALTER TABLE quotes ALTER sku DROP NOT NULL;
         UPDATE quotes SET sku = CASE quote_id % 20 WHEN 0 THEN NULL WHEN 1 THEN '' WHEN 2 THEN '\u{ff21}' WHEN 3 THEN '\u{1f600}'
                                 ELSE 'S' || 100 + quote_id % 397 END",
    );
    let job = plain.job.clone();
    plain.job = job.replace("partition_by", "# partition_by");
    plain.ingest(HOUR, &["--engine", "direct"]).ends(&["loaded"]);

    for (engine, columns) in
        ENGINES.map(|engine| (engine, "\"sku\"")).into_iter().chain([("direct", "\"member_tier\", \"sku\"")])
    {
        let job = format!("segment_rows = 500\n{}", job.replace("[\"sku\"]", &format!("[{columns}]")));
        let scene = Scene { postgres: plain.postgres.clone(), ..Scene::new(&job) };
        let digest = |scene: &Scene| scene.ingest(HOUR, &["--engine", engine]).each("digest");
        assert_eq!(digest(&scene), digest(&plain));
        assert!(druid::segments(&scene.name).len() >= 8);

        let mut filters = [
            "sku IS NULL",
            "sku IS NOT NULL",
            "sku = ''",
            "sku <> 'S200'",
            "sku > 'S300'",
            "sku <= 'S150'",
            "sku LIKE 'S2%'",
            "sku IN ('S101', 'S496', '')",
            "sku = U&'\\ff21'",
            "sku >= U&'\\d83d\\de00'",
            "sku < U&'\\ff21'",
            "NOT (sku > 'S200')",
            "member_tier IS NULL",
            "member_tier IS NULL AND sku = 'S333'",
            "member_tier = 'gold' AND sku IS NULL",
            "member_tier = 'gold' AND sku > 'S4'",
        ]
        .map(str::to_owned)
        .to_vec();
        let segments = druid::segments(&scene.name);
        let bounds =
            segments.iter().flat_map(|segment| [&segment["shardSpec"]["start"][0], &segment["shardSpec"]["end"][0]]);
        filters.extend(
            bounds
                .filter_map(|bound| Some(format!("sku = '{}'", bound.as_str()?.trim_end_matches('\u{1}'))))
                .filter(|filter| filter.is_ascii()),
        );
        for filter in filters {
            let answer = |scene: &Scene| {
                lines(druid::sql(&format!("SELECT COUNT(*), SUM(list_price_e2) FROM {} WHERE {filter}", scene.name)))
            };
            assert_eq!(answer(&scene), answer(&plain), "{engine} by {columns}: {filter}");
        }

        let read = |sku: u32| {
            let filter = json!({"type": "selector", "dimension": "sku", "value": format!("S{sku}")});
            let query = json!({"queryType": "timeseries", "granularity": "all", "filter": filter, "context": {"bySegment": true}});
            druid::query(&scene.name, query).len()
        };
        if columns == "\"sku\"" {
            // Druid's own ranges meet in a value, which is then looked for on both sides.
            let shared = if engine == "indexer" { segments.len() } else { 0 };
            assert!((100..497).step_by(3).filter(|&sku| read(sku) != 1).count() <= shared, "{engine}");
        }
    }
}
