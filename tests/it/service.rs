//! `segmill serve`, its HTTP side and its page.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::schedules::{fill_hours, scheduled};
use crate::support::druid::{self, HTTP};
use crate::support::proxy::{Fault, Proxy, stall};
use crate::support::{RUNTIME, Ran, Scene, signal, wait_until};

struct Served {
    process: Child,
    url: String,
    log: Arc<Mutex<Vec<Value>>>,
}

fn command(scene: &Scene, flags: &[&str]) -> Command {
    scene.bare(&[&["serve", "."], flags].concat())
}

impl Served {
    fn start(scene: &Scene, flags: &[&str]) -> Self {
        let mut process =
            command(scene, flags).args(["--listen", "127.0.0.1:0"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap())
            .lines()
            .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        let (url, log) = (
            format!("http://{}", lines.next().unwrap()["address"].as_str().unwrap()),
            Arc::<Mutex<Vec<Value>>>::default(),
        );
        let shared = log.clone();
        std::thread::spawn(move || lines.for_each(|line| shared.lock().unwrap().push(line)));
        Self { process, url, log }
    }

    fn events(&self, event: &str) -> Vec<Value> {
        self.log.lock().unwrap().iter().filter(|line| line["event"] == event).cloned().collect()
    }

    fn get(&self, path: &str, header: (&str, &str)) -> (u16, String) {
        RUNTIME.block_on(async {
            let reply = HTTP.get(format!("{}{path}", self.url)).header(header.0, header.1).send().await.unwrap();
            (reply.status().as_u16(), reply.text().await.unwrap())
        })
    }

    /// The page as Chromium has it once it has loaded.
    fn browse(&self, path: &str) -> String {
        let profile = tempfile::tempdir().unwrap();
        let quiet = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
        ];
        let mut chromium = Command::new("chromium");
        chromium
            .args(quiet)
            .arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
            .arg(format!("--user-data-dir={}", profile.path().display()));
        String::from_utf8(chromium.args(["--dump-dom", &format!("{}/{path}", self.url)]).output().unwrap().stdout)
            .unwrap()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

const ANYONE: (&str, &str) = ("accept", "*/*");

#[test]
fn it_needs_a_token_off_loopback_and_only_reads() {
    let scene = Scene::prices("indexer");
    Ran::from(command(&scene, &["--listen", "0.0.0.0:0"]).output().unwrap()).fails(2, &["needs a token"]);
    let open = Served::start(&scene, &[]);
    assert_eq!([ANYONE, ("host", "elsewhere.example")].map(|header| open.get("/status", header).0), [200, 403]);
    assert_eq!(RUNTIME.block_on(HTTP.post(format!("{}/status", open.url)).send()).unwrap().status(), 405);

    let guarded = Served::start(&scene, &["--token", "sesame"]);
    for path in ["/", "/status", "/metrics", "/chunk?job=job&interval=2026-03-01T10"] {
        wait_until("it is ready", || guarded.get("/readyz", ANYONE).0 == 200);
        let codes = ["", "Bearer wrong", "Bearer sesame", "Basic OnNlc2FtZQ=="]
            .map(|given| guarded.get(path, ("authorization", given)).0);
        assert_eq!(codes, [401, 401, 200, 200], "{path}");
    }
    assert_eq!(guarded.get("/healthz", ANYONE).0, 200);
}

#[test]
#[ignore = "needs scripts/stack"]
fn two_instances_load_each_chunk_once_and_show_trouble_as_text() {
    const HTML: &str = "<img src=x onerror=document.write(1)>";
    let scene = scheduled("", "start = '2026-03-01'");
    fill_hours(&scene, 6);
    scene.sqlite(&format!("UPDATE prices SET price = '{HTML}' WHERE price = 2"));
    let webhook = Proxy::before(0, |_| Fault::Refuse(200));
    let flags = ["--now", "2026-03-01T09:30", "--webhook", &webhook.url];
    let both = [Served::start(&scene, &flags), Served::start(&scene, &flags)];
    wait_until("the webhook has heard", || {
        !webhook.seen("\"failed\"").is_empty() && !webhook.seen("\"stale\"").is_empty()
    });
    wait_until("five hours are loaded", || scene.states().iter().filter(|state| *state == "loaded").count() == 5);

    let page = both[0].browse("");
    assert_eq!(
        ["cell loaded s3\" href", "cell empty s0\" href"].map(|class| page.matches(class).count()),
        [5, 3],
        "{page}"
    );
    let link = page
        .split("href=\"")
        .find(|link| link.contains("interval=2026-03-01T02"))
        .unwrap()
        .split('"')
        .next()
        .unwrap()
        .replace("&amp;", "&");
    wait_until("the chunk's page has the error", || {
        let chunk = both[0].browse(&link);
        assert!(
            !chunk.contains("<img") && chunk.contains("job.toml --interval 2026-03-01T02:00Z/2026-03-01T03:00Z"),
            "{chunk}"
        );
        chunk.contains("&lt;img src=x onerror")
    });

    scene.write("job.toml", "datasource = ");
    wait_until("the broken edit is reported", || both.iter().all(|served| !served.events("job_broken").is_empty()));
    scene.sqlite("UPDATE prices SET price = 2 WHERE typeof(price) = 'text'");
    let loaded = || {
        let lines = both.iter().flat_map(|served| [served.events("loaded"), served.events("failed")].concat());
        lines.map(|line| line["chunks"].to_string().matches("\"outcome\":\"loaded\"").count()).sum::<usize>()
    };
    wait_until("the old job has retried", || loaded() >= 6);
    assert_eq!((loaded(), druid::scan(&scene.name, &["sku"]).len()), (6, 6));
    let metrics = both.each_ref().map(|served| served.get("/metrics", ANYONE).1).concat();
    let rows = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("segmill_rows_total")?.rsplit(' ').next()?.parse::<u64>().ok());
    assert_eq!(rows.sum::<u64>(), 6);
    assert!(
        ["segmill_failures_total", "segmill_fresh_until_seconds", "step=\"staging\""]
            .iter()
            .all(|name| metrics.contains(name))
    );
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_whole_job_runs_every_so_often_and_sigterm_lets_its_load_finish() {
    let mut scene = scheduled("mode = 'snapshot'", "every = '1h'");
    fill_hours(&scene, 1);
    let (decide, has_stalled, go_on) = stall("lockTryAcquire");
    let _proxy = Proxy::before_druid(&mut scene, decide);
    let mut served = Served::start(&scene, &["--now", "2026-03-02T00:10"]);
    has_stalled.wait();
    signal(served.process.id(), "TERM");
    wait_until("it is not ready", || served.get("/readyz", ANYONE).0 == 503);
    drop(go_on);
    assert!(served.process.wait().unwrap().success());
    assert_eq!(scene.states(), ["loaded"]);

    scene.sqlite("UPDATE prices SET price = 7");
    for (now, price) in [("2026-03-02T00:59", "tea=0"), ("2026-03-02T01:00", "tea=700")] {
        let served = Served::start(&scene, &["--now", now]);
        wait_until("it has had its tick", || !served.events("collected").is_empty());
        assert_eq!(scene.served_prices(), price);
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_hung_load_goes_stale_whatever_lies_in_the_future_and_a_finished_schedule_does_not() {
    let mut scene = scheduled("", "start = '2026-03-01'\nend = '2026-03-01T02:00'\nstale_after = '1s'");
    fill_hours(&scene, 1);
    scene.sqlite("INSERT INTO prices VALUES ('2030-01-01', 'tea', 1)");
    scene.ingest("2030-01-01T00", &[]).ends(&["loaded"]);
    let (decide, has_stalled, go_on) = stall("lockTryAcquire");
    let _proxy = Proxy::before_druid(&mut scene, decide);
    let served = Served::start(&scene, &["--now", "2026-03-02T00:10"]);
    let gauge = || {
        let metrics = served.get("/metrics", ANYONE).1;
        metrics.lines().find(|line| line.starts_with("segmill_stale{")).and_then(|line| line.chars().last())
    };
    has_stalled.wait();
    wait_until("it is stale", || gauge() == Some('1'));
    drop(go_on);
    wait_until("it has finished", || gauge() == Some('0'));
    std::fs::remove_file(scene.path("job.toml")).unwrap();
    wait_until("it is forgotten", || gauge().is_none());
}
