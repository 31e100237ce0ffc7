//! Input past each limit of docs/limits.md is refused by name, within a cap on memory and processor time.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use polars_parquet::parquet::write::write_metadata_sidecar;
use polars_parquet::write::CompressionOptions;

use crate::files::parquet;
use crate::support::{ENVIRONMENT, HOUR, PRICES_JOB, Ran, Scene};

fn capped(scene: &Scene, command: &str, arguments: &[&str]) -> Ran {
    let (segmill, mut shell) = (scene.command(command, arguments), Command::new("sh"));
    shell
        .args(["-c", "ulimit -d 1500000; ulimit -t 60; exec \"$@\"", "sh"])
        .arg(segmill.get_program())
        .args(segmill.get_args());
    shell.envs(ENVIRONMENT).output().unwrap().into()
}

fn stage(scene: &Scene, interval: &str) -> Ran {
    capped(scene, "stage", &["--interval", interval, "--run", "a"])
}

#[test]
fn a_job_that_is_too_large_or_too_deep_is_refused() {
    let metric = |sql: String| format!("[group.metrics]\nm = 'sum({sql})'");
    for (more, saying) in [
        ((0..2000).map(|number| format!("c{number} = 'long'\n")).collect(), "2000 columns"),
        ("#".repeat(5 << 20), "over 4 MiB"),
        (format!("deep = {}", "[".repeat(100_000)), "recurs"),
        (metric(format!("{}price{}", "(".repeat(500), ")".repeat(500))), "recursion limit"),
        (metric(vec!["price"; 5000].join("+")), "too deeply"),
        (metric(vec!["price"; 500_000].join("+")), "longer than"),
    ] {
        let ran = stage(&Scene::new(&format!("{PRICES_JOB}{more}")), HOUR).fails(2, &[saying]);
        assert!(ran.stderr.len() < 2000, "{saying}");
    }
    stage(&Scene::new(PRICES_JOB), "2000/2026").fails(2, &["20000"]);
}

#[test]
fn a_value_or_a_row_that_is_too_large_is_refused() {
    let mut scene = Scene::new(PRICES_JOB);
    scene.sqlite("INSERT INTO prices VALUES ('2026-03-01 10:00', printf('%.*c', 70000000, 'x'), 1)");
    stage(&scene, HOUR).fails(3, &["`sku`", "over 64 MiB"]);

    scene.job = scene.job.replace("database = \"lite\"\ntable = \"prices\"", "files = 'in'");
    for head in ["at,sku,price\n2026-03-01 10:00,\"", "{\"sku\": "] {
        scene.write("in", head.to_owned() + &"[".repeat(70_000_000));
        stage(&scene, HOUR).fails(3, &["over 64 MiB"]);
    }

    let ((_, mut footer), mut file) = (parquet(CompressionOptions::Snappy).into_inner_and_metadata(), Vec::new());
    footer.row_groups[0].columns[0].meta_data.as_mut().unwrap().total_compressed_size = 3 << 30;
    write_metadata_sidecar(&mut file, &footer).unwrap();
    scene.write("in", file);
    stage(&scene, HOUR).fails(3, &["over 2 GiB"]);
}

#[test]
fn a_reply_that_is_too_large_is_refused() {
    let (listener, mut scene) = (TcpListener::bind("127.0.0.1:0").unwrap(), Scene::new(PRICES_JOB));
    scene.druid = format!("url = 'http://{}'", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let answer = |mut client: std::net::TcpStream| {
            client
                .read_exact(&mut [0; 4])
                .and_then(|()| client.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 9000000000\r\n\r\n["))
                .ok();
            client
        };
        listener.incoming().flatten().map(answer).collect::<Vec<_>>()
    });
    capped(&scene, "ingest", &["--interval", HOUR]).fails(2, &["over 512 MiB"]);
}
