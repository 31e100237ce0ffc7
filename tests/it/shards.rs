//! `stage` and `publish`, by hand and under Airflow.

use std::process::Command;

use crate::support::{ENVIRONMENT, HOUR, Ran, Scene, stack, url};

fn half(scene: &Scene, command: &str, run: &str, more: &[&str]) -> Ran {
    scene.run(command, &[&["--interval", HOUR, "--run", run], more].concat())
}

#[test]
#[ignore = "needs scripts/stack"]
fn only_a_complete_set_of_one_job_is_published_over_the_chunk_it_began_with() {
    let mut scene = Scene::prices("direct");
    half(&scene, "publish", "a", &[]).fails(3, &["nothing is staged"]);
    half(&scene, "stage", "a", &["--shard", "1/2"]).ends(&["staged"]);
    half(&scene, "publish", "a", &[]).fails(3, &["shard 2/2 is not staged"]);
    scene.job += "# edited";
    half(&scene, "stage", "a", &["--shard", "2/2"]).ends(&["staged"]);
    half(&scene, "publish", "a", &[]).fails(3, &["shard 1/2 was staged from another job file"]);
    half(&scene, "stage", "a", &["--shard", "1/2"]).ends(&["staged"]);
    scene.run("gc", &[]);
    assert_eq!(half(&scene, "publish", "a", &[]).ends(&["loaded"]).each("rows"), ["4"]);
    half(&scene, "publish", "a", &[]).ends(&["unchanged"]);

    scene.sqlite("UPDATE prices SET price = 1");
    half(&scene, "stage", "b", &[]).ends(&["staged"]);
    scene.sqlite("UPDATE prices SET price = 2");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    half(&scene, "publish", "b", &[]).fails(3, &["has changed since"]);
    scene.job += "\n[group]\nmetrics = { rows = 'count(*)' }";
    half(&scene, "stage", "c", &["--shard", "1/2"]).fails(2, &["a group would be cut"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn airflow_gives_the_digest_of_a_single_run_and_does_not_retry_bad_data() {
    let scene = Scene::sample("revenue").with_postgres().on_s3(&url(18333));
    scene.pg_sample("quotes.sql", &[(":rows", "5000")]);
    let (programs, segmill) = (stack(&["airflow"]), scene.command("ingest", &[]));
    let binaries = std::path::Path::new(segmill.get_program()).parent().unwrap().display().to_string();
    let airflow = |arguments: &[&str]| {
        let output = Command::new(format!("{programs}/airflow"))
            .args(arguments)
            .envs(ENVIRONMENT)
            .envs([("AIRFLOW_HOME", scene.path("airflow")), ("SEGMILL_JOB", scene.path("job.toml"))])
            .env("AIRFLOW__CORE__DAGS_FOLDER", concat!(env!("CARGO_MANIFEST_DIR"), "/examples/airflow"))
            .envs([
                ("AIRFLOW__CORE__LOAD_EXAMPLES", "False"),
                ("PYTHONDONTWRITEBYTECODE", "1"),
                ("SCARF_ANALYTICS", "false"),
            ])
            .env("PATH", format!("{binaries}:{programs}:{}", std::env::var("PATH").unwrap()))
            .output()
            .unwrap();
        (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
    };
    let run_dag = || airflow(&["dags", "test", "segmill_hourly", "2026-03-01T11:00:00+00:00"]);
    assert!(airflow(&["db", "migrate"]).0);
    let (succeeded, log) = run_dag();
    assert!(succeeded && log.matches("staged ").count() >= 3, "{log}");
    assert_eq!(scene.ingest(HOUR, &[]).ends(&["unchanged"]).each("version"), ["1"]);

    scene.pg("ALTER TABLE quotes ALTER quantity TYPE numeric; UPDATE quotes SET quantity = 0.5");
    let (succeeded, log) = run_dag();
    assert!(!succeeded && log.contains("it has a fraction") && !log.to_lowercase().contains("up_for_retry"), "{log}");
}
