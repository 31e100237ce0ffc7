//! Services that die during a load. These must run alone.

use crate::support::proxy::{Proxy, stall};
use crate::support::{ENGINES, FIRST_PRICES, HOUR, Ran, Scene, stack, url, wait_until};

/// Both engines are let go just as the service is killed.
fn restart_during(service: &str, moments: [&'static str; 2]) {
    let loads = [0, 1].map(|which| {
        let mut scene = Scene::prices(ENGINES[which]).on_s3(&url(18333));
        scene.ingest(HOUR, &[]).ends(&["loaded"]);
        scene.sqlite("UPDATE prices SET price = 9");
        let (decide, has_stalled, go_on) = stall(moments[which]);
        let proxy = Proxy::before_druid(&mut scene, decide);
        let run = scene.start("ingest", &["--interval", HOUR]);
        has_stalled.wait();
        (scene, proxy, run, go_on)
    });
    let loads = std::thread::scope(|scope| {
        scope.spawn(|| stack(&["restart", service]));
        std::thread::sleep(std::time::Duration::from_millis(300));
        loads.map(|(scene, proxy, run, _)| (scene, proxy, run))
    });
    for (scene, _proxy, run) in loads {
        let (ran, new) = (Ran::of(run), "tea=900 rice=900 milk=900 null=900");
        let served = scene.served_prices();
        assert!(
            if ran.code == Some(0) {
                served == new
            } else {
                ran.code == Some(4) && [new, FIRST_PRICES].contains(&&*served)
            },
            "{served} {ran:?}"
        );
        wait_until("the next run succeeds", || scene.ingest(HOUR, &[]).code == Some(0));
        assert_eq!(scene.served_prices(), new);
        assert_eq!(scene.run("verify", &["--source"]).each("outcome"), ["agrees"]);
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn loads_survive_a_restart_of_the_overlord() {
    restart_during("druid-coordinator", ["GET /druid/indexer/v1/task/", "segmentTransactionalInsert"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn loads_survive_a_restart_of_s3() {
    restart_during("s3", ["POST /druid/indexer/v1/task", "segments?full"]);
}
