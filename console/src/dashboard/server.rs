//! Connections, their limits, and the routes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::access::Access;
use super::gather::{Gatherer, Subject};

type Response = hyper::Response<Full<Bytes>>;

/// Further ones wait in the listener's backlog, so that they take no descriptor from the head.
const CONNECTION_LIMIT: usize = 64;
/// For a request's line and headers. No body is read.
const REQUEST_LIMIT_BYTES: usize = 32 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection carries one request, and lasts no longer than this.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const HTML: &str = "text/html; charset=utf-8";
/// A browser asks for these with no token. They are the same for every cluster.
const FILES: [(&str, &str, &str); 7] = [
    ("/style.css", "text/css; charset=utf-8", include_str!("page/style.css")),
    ("/main.js", SCRIPT, include_str!("page/main.js")),
    ("/charts.js", SCRIPT, include_str!("page/charts.js")),
    ("/output.js", SCRIPT, include_str!("page/output.js")),
    ("/table.js", SCRIPT, include_str!("page/table.js")),
    ("/picture.js", SCRIPT, include_str!("page/picture.js")),
    ("/text.js", SCRIPT, include_str!("page/text.js")),
];
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub async fn run(listener: TcpListener, access: Access, gatherer: Gatherer) {
    let (shared, room) = (Arc::new((access, gatherer)), Arc::new(Semaphore::new(CONNECTION_LIMIT)));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT);
    http.max_buf_size(REQUEST_LIMIT_BYTES).keep_alive(false).half_close(true);
    while let Ok(place) = room.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // The process may be out of descriptors.
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let shared = shared.clone();
        let service = service_fn(move |request| {
            let shared = shared.clone();
            async move { Ok::<_, Infallible>(route(&request, &shared.0, &shared.1).await) }
        });
        let connection = http.serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            let _ = timeout(CONNECTION_TIMEOUT, connection).await;
            drop(place);
        });
    }
}

async fn route(request: &Request<Incoming>, access: &Access, gatherer: &Gatherer) -> Response {
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        let refused = response(StatusCode::METHOD_NOT_ALLOWED, TEXT, "this server only reads\n");
        return with(refused, header::ALLOW, "GET, HEAD");
    }
    let path = request.uri().path();
    if let Some(&(_, kind, body)) = FILES.iter().find(|(name, ..)| *name == path) {
        return response(StatusCode::OK, kind, body);
    }
    if !access.admits(request) {
        let text = "open the URL that `stayput start` printed, or give what \
            `stayput dashboard-token` prints as a password or bearer token\n";
        let refused = response(StatusCode::UNAUTHORIZED, TEXT, text);
        return with(refused, header::WWW_AUTHENTICATE, "Basic realm=\"Stayput\"");
    }
    let missing = |text| response(StatusCode::NOT_FOUND, TEXT, text);
    let (subject, kind) = match (path, path.strip_prefix("/api/log/")) {
        ("/", _) => return response(StatusCode::OK, HTML, include_str!("page/index.html")),
        ("/api/state", _) => (Subject::State, JSON),
        ("/metrics", _) => (Subject::Metrics, METRICS),
        (_, Some(process)) => (Subject::Log(process.into()), JSON),
        _ => return missing("there is no such page; try /, /api/state or /metrics\n"),
    };
    match gatherer.get(subject).await {
        Ok(Some(body)) => response(StatusCode::OK, kind, body),
        Ok(None) => missing("the head knows no such process\n"),
        Err(cause) => response(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{cause:#}\n")),
    }
}

fn response(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response {
    (hyper::Response::builder().status(status))
        .header(header::CONTENT_TYPE, kind)
        .header(header::CONTENT_SECURITY_POLICY, POLICY)
        .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(header::CACHE_CONTROL, "no-store")
        .header(header::REFERRER_POLICY, "no-referrer")
        .header("cross-origin-resource-policy", "same-origin")
        .body(Full::new(body.into()))
        .expect("its headers are valid")
}

fn with(mut response: Response, name: header::HeaderName, value: &'static str) -> Response {
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}
