//! What only the stack's Druid 27 has: real authentication, and a Broker in legacy null mode.

use serde_json::json;

use crate::support::{FIRST_PRICES, HOUR, Scene, druid, url, wait_until};

/// Makes the scene's user one who may only read and write its datasource, and has these further permissions.
fn limit_user(scene: &mut Scene, more: &[(&str, &str, &str)]) {
    let name = scene.name.clone();
    let post =
        |path: String, body| druid::call(&format!("/proxy/coordinator/druid-ext/basic-security/{path}"), Some(&body));
    post(format!("authentication/db/basic/users/{name}"), json!({}));
    post(format!("authentication/db/basic/users/{name}/credentials"), json!({"password": "pass-7531902"}));
    for path in [format!("users/{name}"), format!("roles/{name}"), format!("users/{name}/roles/{name}")] {
        post(format!("authorization/db/basic/{path}"), json!({}));
    }
    let own = [("DATASOURCE", name.as_str(), "READ"), ("DATASOURCE", name.as_str(), "WRITE")];
    let permissions = own
        .iter()
        .chain(more)
        .map(|(kind, name, action)| json!({"resource": {"type": kind, "name": name}, "action": action}));
    post(format!("authorization/db/basic/roles/{name}/permissions"), permissions.collect());
    scene.druid = scene.druid.replace("admin", &name).replace("devsecret", "pass-7531902");
    // Each service learns of users in its own time.
    wait_until("the user is known", || scene.ingest("2020-01-01T00", &["--engine", "indexer"]).code == Some(0));
}

#[test]
#[ignore = "needs scripts/stack up druid27"]
fn the_direct_engine_names_the_permission_that_the_indexer_engine_does_without() {
    let mut scene = Scene::prices("indexer");
    limit_user(&mut scene, &[]);
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    scene.ingest(HOUR, &["--force"]).ends(&["loaded"]);
    assert_eq!(druid::segments(&scene.name).len(), 1);

    scene.sqlite("UPDATE prices SET price = 9");
    scene.ingest(HOUR, &["--engine", "direct"]).fails(2, &["WRITE on the resource STATE", "--engine indexer"]);
    assert_eq!((scene.served_prices().as_str(), scene.staged_files().len()), (FIRST_PRICES, 2));
}

#[test]
#[ignore = "needs scripts/stack up druid27"]
fn that_permission_is_enough_for_the_direct_engine() {
    let mut scene = Scene::prices("direct");
    limit_user(&mut scene, &[("STATE", "STATE", "WRITE")]);
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(scene.served_prices(), FIRST_PRICES);
}

#[test]
#[ignore = "needs scripts/stack up druid27"]
fn a_wrong_password_is_named_and_not_shown() {
    let mut scene = Scene::prices("indexer");
    scene.druid = scene.druid.replace("devsecret", "7531902");
    assert!(!format!("{:?}", scene.ingest(HOUR, &[]).fails(2, &["401", "`password`"])).contains("7531902"));
}

#[test]
#[ignore = "needs scripts/stack up druid27"]
fn legacy_null_mode_is_refused() {
    let mut scene = Scene::prices("indexer");
    scene.druid += &format!("broker = '{}'", url(18084));
    scene.ingest(HOUR, &[]).fails(3, &["legacy null mode", "useDefaultValueForNull=false"]);
    assert_eq!(druid::tasks(&scene.name).len(), 0);
}

#[test]
#[ignore = "needs scripts/stack up druid27"]
fn a_first_load_that_no_server_takes_is_withdrawn() {
    let mut scene = Scene::prices("direct");
    let rules = json!([{"type": "loadForever", "tieredReplicants": {"nowhere": 1}}]);
    druid::call(&format!("/druid/coordinator/v1/rules/{}", scene.name), Some(&rules));
    scene.druid += "load_timeout = '3s'";
    scene.ingest(HOUR, &[]).fails(4, &["no Historical loaded", "were withdrawn"]);
    assert_eq!(druid::segments(&scene.name).len(), 0);
}
