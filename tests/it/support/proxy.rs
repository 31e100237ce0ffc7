//! An HTTP proxy that stands before a real service and injects faults.

use std::sync::{Arc, Mutex, mpsc};

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::response::Response;

use super::druid::HTTP;
use super::{RUNTIME, url};

#[derive(Debug, Clone)]
pub struct Seen {
    /// The method and the path, with its query.
    pub line: String,
    pub body: bytes::Bytes,
    pub authorization: Option<String>,
    /// The name of its conditional header.
    pub condition: Option<&'static str>,
}

impl Seen {
    pub fn has(&self, text: &str) -> bool {
        self.line.contains(text) || self.text().contains(text)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }
}

pub enum Fault {
    None,
    /// The service never sees the request.
    Refuse(u16),
    Redirect(String),
    /// The service never sees the request, which gets this reply.
    Answer(serde_json::Value),
    /// The service acts, and its reply is lost.
    LoseReply,
    /// The service gets this body instead.
    Rewrite(String),
}

pub struct Proxy {
    pub url: String,
    seen: Arc<Mutex<Vec<Seen>>>,
    server: tokio::task::JoinHandle<()>,
}

impl Proxy {
    /// `decide` may block, and so hold a request back.
    pub fn before(service_port: u16, decide: impl FnMut(&Seen) -> Fault + Send + 'static) -> Self {
        let (decide, seen) = (Arc::new(Mutex::new(decide)), Arc::<Mutex<Vec<Seen>>>::default());
        let log = seen.clone();
        let forward = async move |request: Request| {
            let (mut head, body) = request.into_parts();
            let Ok(body) = to_bytes(body, usize::MAX).await else { return Response::default() };
            let request = Seen {
                line: format!("{} {}", head.method, head.uri),
                body,
                authorization: head.headers.get("authorization").map(|value| value.to_str().unwrap().to_owned()),
                condition: ["if-match", "if-none-match"].into_iter().find(|&name| head.headers.contains_key(name)),
            };
            log.lock().unwrap().push(request.clone());
            let mut body = request.body.clone();
            let fault = tokio::task::spawn_blocking(move || decide.lock().unwrap()(&request)).await.unwrap();
            let bare = |status: u16| Response::builder().status(status).body(Body::empty()).unwrap();
            match &fault {
                Fault::Redirect(to) => {
                    return Response::builder().status(307).header("location", to).body(Body::empty()).unwrap();
                }
                Fault::Answer(reply) => return Response::new(reply.to_string().into()),
                Fault::Refuse(status) => return bare(*status),
                Fault::Rewrite(text) => (body, _) = (text.clone().into(), head.headers.remove("content-length")),
                _ => {}
            }
            let upstream = HTTP.request(head.method, format!("{}{}", url(service_port), head.uri));
            let Ok(reply) = upstream.headers(head.headers).body(body).send().await else { return bare(502) };
            let mut response = bare(reply.status().as_u16());
            *response.headers_mut() = reply.headers().clone();
            response.headers_mut().remove("transfer-encoding");
            *response.body_mut() = reply.bytes().await.unwrap().into();
            if let Fault::LoseReply = fault { bare(504) } else { response }
        };
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server =
            RUNTIME.spawn(async { axum::serve(listener, axum::Router::new().fallback(forward)).await.unwrap() });
        Self { url, seen, server }
    }

    /// Puts itself between the scene and Druid's Router.
    pub fn before_druid(scene: &mut super::Scene, decide: impl FnMut(&Seen) -> Fault + Send + 'static) -> Self {
        let proxy = Self::before(18888, decide);
        scene.druid = scene.druid.replace(&url(18888), &proxy.url);
        proxy
    }

    pub fn remove_from(self, scene: &mut super::Scene) {
        scene.druid = scene.druid.replace(&self.url, &url(18888));
    }

    pub fn seen(&self, text: &str) -> Vec<Seen> {
        self.seen.lock().unwrap().iter().filter(|seen| seen.has(text)).cloned().collect()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.server.abort();
    }
}

/// Holds back the first request that has this text. The receiver hears of it, and dropping the sender lets it go on.
pub fn stall(text: &'static str) -> (impl FnMut(&Seen) -> Fault + Send, Stalled, mpsc::Sender<()>) {
    let ((stalled, has_stalled), (go_on, may_go_on)) = (mpsc::channel(), mpsc::channel());
    let wait = move |_: &Seen| {
        stalled.send(()).unwrap();
        may_go_on.recv().ok();
        Fault::None
    };
    (once(text, wait), Stalled(has_stalled), go_on)
}

pub struct Stalled(mpsc::Receiver<()>);

impl Stalled {
    #[track_caller]
    pub fn wait(&self) {
        self.0.recv_timeout(std::time::Duration::from_mins(3)).expect("the request came");
    }
}

/// Applies a fault to the first request that has this text.
pub fn once(
    text: &'static str,
    fault: impl FnOnce(&Seen) -> Fault + Send + 'static,
) -> impl FnMut(&Seen) -> Fault + Send {
    let mut fault = Some(fault);
    move |seen| fault.take_if(|_| seen.has(text)).map_or(Fault::None, |fault| fault(seen))
}
