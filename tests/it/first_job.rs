//! `init`, `check`, and what helps in a shell or an editor.

use serde_json::Value;

use crate::support::{HOUR, Ran, Scene, druid, files_under, lines, s3_keys, url};

fn printed(scene: &Scene, arguments: &[&str]) -> String {
    let output = scene.bare(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_drafted_job_loads_as_it_is_and_passes_its_check() {
    let mut scene = Scene::new("").with_postgres().on_s3(&url(18333));
    scene.pg(r#"CREATE TABLE t (id int, at timestamptz, "Unit Price" numeric(12,2), free numeric, tag uuid, sold bool,
                                PRIMARY KEY (id) INCLUDE (sold));
                INSERT INTO t VALUES (1, '2026-03-01 10:00', 4.5, 0.125, NULL, true)"#);
    scene.job =
        printed(&scene, &["init", "--database", "pg", "--table", "t", "--time", "at", "--datasource", &scene.name]);
    assert!(scene.job.contains("key = [\"id\"]"), "{}", scene.job);
    let checked = scene.run("check", &[]);
    assert_eq!((checked.code, checked.json["checks"].as_array().unwrap().len()), (Some(0), 5), "{checked:?}");
    assert!(s3_keys("stage", &format!("tests/{}/", scene.name)).is_empty() && druid::tasks(&scene.name).is_empty());
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(lines(druid::scan(&scene.name, &["Unit Price_e2", "free_e3", "sold"])), ["450|125|1"]);

    scene.pg("UPDATE t SET free = 0.0001");
    scene.store = scene.store.replace("stage", "nowhere");
    scene.druid = scene.druid.replace(&url(18888), &url(18333));
    let checks = scene.run("check", &[]).fails(3, &["of 5 checks failed"]).json["checks"].take();
    let failed =
        |name: &str, fix: &str| {
            checks.as_array().unwrap().iter().any(|check| {
                check["check"] == name && check["ok"] == false && check["message"].to_string().contains(fix)
            })
        };
    assert!(failed("types", "widen the scale") && failed("druid", "Druid"), "{checks}");
}

#[test]
fn files_are_drafted_from_their_values() {
    let scene = Scene::new("");
    scene.write("in/a.csv", "Sales\n\nsold;zip;n;price;ratio;ok;day\n1772359200;01234;7;4.5;0.1234567;true;2026-03-01\n1772359201;99999;;19.99;1;false;\n");
    scene.write("b.json", "{\"at\": \"2026-03-01T10:00Z\"}\n{\"at\": \"2026-03-01T10:00Z\", \"late\": 1}\n");
    let types = |arguments: &[&str]| {
        let job: toml::Table = printed(&scene, &[&["init"], arguments].concat()).parse().unwrap();
        job["columns"]
            .as_table()
            .unwrap()
            .values()
            .map(|pinned| pinned.get("format").unwrap_or(pinned).as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        types(&["--files", "in/*.csv", "--time", "sold"]),
        "epoch_s string long decimal(18,2) double boolean date"
    );
    assert_eq!(types(&["--files", "b.json"]), "timestamp long");
    scene.write("c.csv", "delay,tail\n3,NA\nNA,N14228\n");
    assert_eq!(types(&["--files", "c.csv"]), "long string");
    assert!(printed(&scene, &["init", "--files", "c.csv"]).contains("# \"NA\" loads as that text"));
    Ran::from(scene.bare(&["init", "--files", "b.json", "--time", "att"]).output().unwrap())
        .fails(2, &["did you mean `at`"]);
}

#[test]
fn the_starter_is_valid_and_overwrites_nothing() {
    let scene = Scene::prices("indexer");
    let (mut first, mut second, mut status) =
        (scene.bare(&["init"]), scene.bare(&["init"]), scene.bare(&["status", "job.toml"]));
    Ran::from(first.output().unwrap()).fails(2, &["cannot create segmill.toml"]);
    std::fs::remove_file(scene.path("segmill.toml")).unwrap();
    assert!(second.output().unwrap().status.success());
    scene.write("job.toml", scene.job.replace("{name}", "x").replace("lite", "shop"));
    assert!(status.env("SHOP_URL", "sqlite:source.db").output().unwrap().status.success());
}

#[test]
fn the_schema_knows_every_key_of_the_sample_jobs_and_completions_every_command() {
    let scene = Scene::new("");
    let schema: Value = serde_json::from_str(&printed(&scene, &["schema"])).unwrap();
    assert_eq!(schema["required"], serde_json::json!(["datasource", "columns"]));
    for path in files_under(concat!(env!("CARGO_MANIFEST_DIR"), "/specs").as_ref())
        .iter()
        .filter(|path| !path.ends_with("segmill.toml"))
    {
        let job: toml::Table = std::fs::read_to_string(path).unwrap().parse().unwrap();
        assert!(job.keys().all(|key| schema["properties"].get(key).is_some()), "{}", path.display());
    }
    assert!(printed(&scene, &["completions", "bash"]).contains("--allow-schema-change"));
}
