//! Credentials: where they go, and where they never do.

use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use crate::support::proxy::{Fault, Proxy};
use crate::support::{HOUR, RUNTIME, Scene, druid, files_under, port, stack, url};

const SECRET: &str = "hunter7531902";

#[test]
#[ignore = "needs scripts/stack"]
fn no_password_is_in_any_output_record_or_task() {
    let mut scene = Scene::prices("indexer");
    let good = format!("url = '{}'\nusername = 'u'\npassword = '{SECRET}'\n", url(18888));
    let superset = |url: String| format!("[superset]\nurl = '{url}'\nusername = 'admin'\npassword = '{SECRET}'");
    let databases = |postgres: u16, mysql: u16, tail: &str| {
        format!(
            "url = 'postgres://u:{SECRET}@127.0.0.1:{postgres}/x{tail}'\n[databases.my]\nurl = 'mysql://u:{SECRET}@127.0.0.1:{mysql}/x{tail}'\n"
        )
    };
    // Nothing listens on the port of a proxy that has stopped.
    let closed = Proxy::before(0, |_| Fault::None).url.clone();
    let closed_port: u16 = closed.rsplit(':').next().unwrap().parse().unwrap();
    let bucket = |endpoint: &str| {
        format!(
            "url = 's3://stage/tests', endpoint = '{endpoint}', access_key_id = 'devkey', secret_access_key = '{SECRET}'"
        )
    };
    let (job, mut seen) = (format!("superset = {{}}\n{}", scene.job), String::new());
    let mut try_everything = |scene: &Scene| {
        for command in
            [&["ingest", "--interval", HOUR][..], &["ingest", "--interval", HOUR, "--dry-run"], &["check"], &["status"]]
        {
            let ran = scene.run(command[0], &command[1..]);
            seen += &format!("{ran:?}");
        }
    };

    (scene.druid, scene.job) = (good.clone(), job.clone());
    for (tail, postgres, mysql) in
        [("", port(15432), port(13306)), ("?nonsense=1", closed_port, closed_port), ("@/:%", 0, 0)]
    {
        scene.postgres = databases(postgres, mysql, tail) + &superset(url(18088));
        for database in ["pg", "my"] {
            scene.job = job.replace("lite", database);
            try_everything(&scene);
        }
    }
    scene.job = job.clone();
    try_everything(&scene);
    for druid in [
        good.replace("username = 'u'\npassword", "token").replace(&url(18888), &url(18333)),
        good.replace("'\npassword = '", "'\npassword = "),
        good.replace("//", &format!("//u:{SECRET}@")),
    ] {
        scene.druid = druid;
        try_everything(&scene);
    }
    (scene.druid, scene.job) =
        (format!("{good}deep_storage = {{ {} }}", bucket(&url(18333))), job.replace("indexer", "direct"));
    try_everything(&scene);
    scene.store = bucket(&url(18333)).replace(", ", "\n");
    try_everything(&scene);

    assert!(
        ["PostgreSQL", "MySQL", "Superset answered 401", "SignatureDoesNotMatch", "loaded"]
            .iter()
            .all(|failure| seen.contains(failure)),
        "{seen}"
    );
    let tasks = druid::tasks(&scene.name)
        .into_iter()
        .map(|task| druid::call(&format!("/druid/indexer/v1/task/{}", task["id"].as_str().unwrap()), None));
    seen.extend(tasks.map(|task| task.to_string()));
    seen.extend(
        files_under(&scene.path("store"))
            .iter()
            .map(|file| String::from_utf8_lossy(&std::fs::read(file).unwrap()).into_owned()),
    );
    assert!(seen.contains("index_parallel") && seen.contains("\"failed\""));
    assert_eq!(seen.find(SECRET).map(|at| &seen[at.saturating_sub(200)..at]), None);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_token_goes_over_a_private_ca_and_follows_a_redirect_only_to_a_configured_host() {
    let elsewhere = Proxy::before(18888, |_| Fault::None);
    let to = elsewhere.url.replace("127.0.0.1", "localhost");
    let front = Proxy::before(18888, move |seen| match seen.line.split_once(" /druid/indexer") {
        Some((_, path)) => Fault::Redirect(format!("{to}/druid/indexer{path}")),
        None => Fault::None,
    });
    let certificate = CertificateDer::from_pem_file(stack(&["path", "postgres/server.crt"])).unwrap();
    let key = PrivateKeyDer::from_pem_file(stack(&["path", "postgres/server.key"])).unwrap();
    let tls = tokio_rustls::TlsAcceptor::from(Arc::new(
        rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)
            .unwrap(),
    ));
    let (listener, plain) =
        (RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap(), front.url.replace("http://", ""));
    let secured = format!("https://{}", listener.local_addr().unwrap());
    RUNTIME.spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (tls, plain) = (tls.clone(), plain.clone());
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut tls.accept(socket).await?, &mut TcpStream::connect(plain).await?)
                    .await
            });
        }
    });

    let mut scene = Scene::prices("indexer");
    scene.druid =
        format!("overlord = '{secured}'\ncoordinator = '{secured}'\nbroker = '{secured}'\ntoken = '{SECRET}'\n");
    scene.ingest(HOUR, &[]).fails(2, &["certificate", "ca_file"]);
    scene.druid += &format!("ca_file = '{}'", stack(&["path", "postgres-ca.pem"]));
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert!(front.seen("").iter().all(|seen| seen.authorization == Some(format!("Bearer {SECRET}"))));
    assert!(!elsewhere.seen("").is_empty() && elsewhere.seen("").iter().all(|seen| seen.authorization.is_none()));
}

#[test]
fn druid_is_given_a_role_or_the_names_of_its_variables() {
    let mut scene = Scene::prices("indexer").on_s3(&url(18333));
    scene.druid += "store_role = 'arn:aws:iam::1:role/stage'\nstore_key_variables = ['STAGE_ID', 'STAGE_SECRET']";
    let variable = |name: &str| json!({"type": "environment", "variable": name});
    assert_eq!(
        scene.ingest(HOUR, &["--dry-run"]).json["spec"]["spec"]["ioConfig"]["inputSource"]["properties"],
        json!({"assumeRoleArn": "arn:aws:iam::1:role/stage", "accessKeyId": variable("STAGE_ID"), "secretAccessKey": variable("STAGE_SECRET")})
    );
}
