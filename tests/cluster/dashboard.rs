//! The dashboard and the metrics, over sockets and in Chromium.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::Signal;
use serde_json::{Value, json};
use stayput::prelude::*;

use crate::harness::{Cluster, Machine, Process, assert_has, hear, row, until};
use crate::support::{PATIENCE, signal};

const NODE: &str = r#"<img src=x>"}\n"#;
const NAME: &str = "<img src=y onerror=alert(1)>'\u{202e}";
const LINE: &str = "</pre><img src=z>\x1b[31m red\x1b[2J";

struct Pump;

#[stayput::actor]
impl Pump {
    fn new() -> Self {
        Self
    }

    fn make(&self) -> Tensor {
        Tensor::full(&[1 << 20], 1u8).unwrap()
    }

    fn measure(&self, tensor: Tensor) -> usize {
        tensor.len_bytes()
    }

    fn fail(&self) -> Result<(), std::fmt::Error> {
        println!("{LINE}");
        Err(std::fmt::Error)
    }
}

program! {
    async fn pumps() {
        let maker = Pump::spawn().on_node("head").cpus(1.0).name(NAME).await.unwrap();
        let reader = Pump::spawn().on_node(NODE).transport("stream").await.unwrap();
        let _waits = tokio::spawn(Pump::spawn().on_node("head").cpus(1.0).into_future());
        let kept = maker.make();
        reader.measure(&kept).await.unwrap();
        maker.fail().await.unwrap_err();
        println!("ready");
        while hear().await == "more" {
            reader.measure(maker.make()).await.unwrap();
        }
    }
}

/// A dashboard's `HOST:PORT`, and the URL that signs in.
struct Site(String, String);

impl Site {
    fn of(report: &Value) -> Self {
        let url = report["dashboard"].as_str().unwrap();
        Self(
            url.strip_prefix("http://").unwrap().strip_suffix('/').unwrap().into(),
            report["dashboard_sign_in"].as_str().unwrap().into(),
        )
    }

    fn bearer(&self) -> String {
        format!("Authorization: Bearer {}", self.1.split_once("/?token=").unwrap().1)
    }

    /// All that comes back. A server that refuses a request may close before it has read it all.
    fn send(&self, request: &[u8]) -> String {
        let (mut stream, mut response) = (TcpStream::connect(&self.0).unwrap(), Vec::new());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let _ = stream.write_all(request).and_then(|()| stream.shutdown(Shutdown::Write));
        let _ = stream.read_to_end(&mut response);
        String::from_utf8(response).unwrap()
    }

    fn status(&self, line: &str, headers: &str) -> u16 {
        self.send(format!("{line} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())[9..12]
            .parse()
            .unwrap()
    }

    /// The headers and the body.
    fn get(&self, path: &str) -> (String, String) {
        let response =
            self.send(format!("GET {path} HTTP/1.1\r\n{}\r\n\r\n", self.bearer()).as_bytes());
        assert!(response.starts_with("HTTP/1.1 200"), "{response}");
        response.split_once("\r\n\r\n").map(|(head, body)| (head.into(), body.into())).unwrap()
    }

    fn json(&self, path: &str) -> Value {
        serde_json::from_str(&self.get(path).1).unwrap()
    }

    /// Waits for metrics that have all of these lines.
    fn metrics_with(&self, lines: &[&str]) -> String {
        until(&format!("the metrics have {lines:#?}"), || {
            let text = self.get("/metrics").1;
            lines.iter().all(|line| text.lines().any(|each| each == *line)).then_some(text)
        })
    }
}

/// Two nodes that run [`pumps`], and the id of the process that has printed [`LINE`].
fn busy_cluster() -> (Cluster, Process, Site, String) {
    let mut cluster = Cluster::start(&["--cpus", "1", "--dashboard", "127.0.0.1:0"]);
    let site = Site::of(&cluster.head.joined());
    cluster.add_node(&["--node-name", NODE, "--cpus", "2"]);
    let mut driver = cluster.run(&[], "dashboard::pumps");
    driver.line_with("ready");
    site.metrics_with(&[
        r#"stayput_actors{state="running"} 2"#,
        r#"stayput_actors{state="waiting"} 1"#,
        r#"stayput_transferred_bytes_total{transport="stream"} 1048576"#,
        "stayput_failed_calls_total 1",
    ]);
    let maker =
        row(&cluster.list(&["actors"]), "name", "Pump#0")["id"].as_str().unwrap().to_owned();
    until("its line has come", || site.get(&format!("/api/log/{maker}")).1.find("red"));
    (cluster, driver, site, maker)
}

#[test]
fn the_state_and_the_metrics_follow_a_cluster_and_outlast_a_frozen_worker() {
    let (mut cluster, mut driver, site, maker) = busy_cluster();
    let metrics = site.metrics_with(&[
        r#"stayput_nodes{state="ready"} 2"#,
        r#"stayput_resource_capacity{node="<img src=x>\"}\\n",resource="cpu"} 2"#,
        r#"stayput_resource_used{node="head",resource="cpu"} 1"#,
        r#"stayput_pinned_bytes{node="head"} 1048576"#,
        r#"stayput_memory_used_bytes{node="head",device="cpu"} 1048576"#,
        "stayput_jobs 1",
        "# TYPE stayput_calls_total counter",
    ]);
    assert!(!metrics.contains("Pump"), "a label names an actor: {metrics}");
    for sample in metrics.lines().filter(|line| !line.starts_with('#')) {
        let name = sample.split(['{', ' ']).next().unwrap();
        assert_has(&metrics, &format!("# HELP {name} "));
        assert_has(include_str!("../../docs/reference/commands.md"), &format!("`{name}`"));
    }
    let log = site.json(&format!("/api/log/{maker}"));
    let line =
        json!({ "number": 0, "channel": "stdout", "text": r"</pre><img src=z> red\u{1b}[2J" });
    assert_eq!(log.as_array().unwrap().last(), Some(&line));

    let state = until("a flow has a rate", || {
        driver.send("more");
        let state = site.json("/api/state");
        (state["node_flows"]["busiest"][0]["bytes_per_second"].as_f64() > Some(0.0))
            .then_some(state)
    });
    let flow = &state["process_flows"]["busiest"][0];
    assert_eq!([&flow["from"]["name"], &flow["to"]["node"]], ["Pump#0", NODE]);
    let waiting = row(state["actors"].as_array().unwrap(), "state", "waiting");
    assert_has(waiting["reason"].as_str().unwrap(), "cpu");

    let pid = row(&cluster.list(&["actors"]), "name", "Pump#1")["pid"].as_u64().unwrap() as u32;
    signal(pid, Signal::STOP);
    site.metrics_with(&[r#"stayput_actors{state="no_answer"} 1"#, "stayput_silent_processes 1"]);
    signal(pid, Signal::CONT);
    driver.succeeds();
    site.metrics_with(&["stayput_jobs 0", r#"stayput_actors{state="running"} 0"#]);
    let counts = &site.json("/api/state")["counts"];
    assert_eq!(counts["failed_calls"], 1, "a counter fell, or counted twice");
    assert!(counts["calls"].as_u64() >= state["counts"]["calls"].as_u64());

    cluster.ok(&["stop"]);
    cluster.head.succeeds();
}

#[test]
fn on_loopback_only_the_metrics_are_open_and_it_only_reads_and_survives_garbage() {
    let mut cluster = Cluster::start(&["--dashboard", "127.0.0.1:0"]);
    let site = Site::of(&cluster.head.joined());
    assert_has(&site.get("/").0, "content-security-policy: default-src 'none'; script-src 'self';");
    for host in ["localhost:1", "LOCALHOST", "127.0.0.2", "[::1]:8463", &site.0] {
        assert_eq!(site.status("GET /metrics", &format!("Host: {host}")), 200, "{host}");
    }
    for host in ["example.com", "localhost.example.com", "127.0.0.1.example.com", "0.0.0.0", ""] {
        assert_eq!(site.status("GET /metrics", &format!("Host: {host}")), 401, "{host}");
    }
    assert_eq!(site.status("GET /metrics", "Accept: */*"), 401);
    for path in ["/", "/api/state", "/api/log/00c0ffee00c0ffee", "/api/state?/metrics", "/?token="]
    {
        assert_eq!(site.status(&format!("GET {path}"), "Host: localhost"), 401, "{path}");
    }
    for (line, status) in [
        ("HEAD /metrics?x=1", 200),
        ("POST /api/state", 405),
        ("DELETE /", 405),
        ("GET /../Cargo.toml", 404),
        ("GET /api/log/", 404),
        ("GET /api/log/00c0ffee00c0ffee", 404),
        ("GET / /", 400),
    ] {
        assert_eq!(site.status(line, &site.bearer()), status, "{line}");
    }
    let huge =
        format!("GET /metrics HTTP/1.1\r\nHost: localhost\r\nX: {}\r\n\r\n", "x".repeat(1 << 20));
    for garbage in [huge.as_bytes(), b"\x16\x03\x01\xff\0", b"GET / HT", b""] {
        assert!(!site.send(garbage).contains("200 OK"));
    }
    // Connections that say nothing take every place, until their time is up.
    let _silent: Vec<_> = (0..70).map(|_| TcpStream::connect(&site.0).unwrap()).collect();
    assert_eq!(site.json("/api/state")["nodes"][0]["name"], "head");
}

#[test]
fn on_another_address_all_that_tells_of_the_cluster_needs_the_token() {
    let secret = "a secret that is long enough for a cluster";
    let machine = Machine::new().with_secret(secret);
    let report = machine.json(&["start", "--head", "--dashboard", "0.0.0.0:0"]);
    let (site, token) = (Site::of(&report), machine.ok(&["dashboard-token"]).trim().to_owned());
    assert_eq!(report["dashboard_needs_token"], true);
    let other = Machine::new().with_secret(&secret.to_uppercase()).ok(&["dashboard-token"]);
    let basic = |pair: String| format!("Basic {}", BASE64_STANDARD.encode(pair));
    for path in ["/", "/metrics", "/api/state"] {
        let status = |offer: &str| {
            site.status(&format!("GET {path}"), &format!("Host: gpu01\r\nAuthorization: {offer}"))
        };
        assert_eq!(site.status(&format!("GET {path}"), "Host: localhost"), 401);
        for wrong in [other.trim(), secret, &token[..8], ""] {
            let offers =
                [format!("Bearer {wrong}"), format!("Basic {wrong}"), basic(format!(":{wrong}"))];
            assert_eq!(offers.map(|offer| status(&offer)), [401; 3], "{wrong}");
            let in_url = format!("GET {path}?token={}", wrong.replace(' ', "+"));
            assert_eq!(site.status(&in_url, "Host: gpu01"), 401, "{wrong}");
        }
        let offers = [format!("bearer {token}"), basic(format!("anyone:{token}"))];
        assert_eq!(offers.map(|offer| status(&offer)), [200; 2]);
        assert_eq!(site.status(&format!("GET {path}?a=b&token={token}"), "Host: gpu01"), 200);
    }
    assert_has(&site.send(b"GET / HTTP/1.0\r\n\r\n"), "www-authenticate: Basic");
    let log = std::fs::read_to_string(report["log_file"].as_str().unwrap()).unwrap();
    assert!(!log.contains(&token));
}

#[test]
fn the_output_of_a_job_lacks_the_token() {
    let machine = Machine::new();
    let mut start = machine.spawn(&["start", "--head", "--dashboard", "127.0.0.1:0", "--", "true"]);
    let said = start.succeeds() + &start.stderr();
    assert_has(&said, "its dashboard is at http://127.0.0.1:");
    assert!(!said.contains(machine.ok(&["dashboard-token"]).trim()), "{said}");
}

#[test]
fn start_prints_the_url_or_warns_that_the_port_is_taken() {
    let machine = Machine::new();
    let said = machine.ok(&["start", "--head", "--dashboard", "127.0.0.1:0"]);
    assert_has(&said, "Dashboard     http://127.0.0.1:");
    assert_has(&said, &format!("/?token={}", machine.ok(&["dashboard-token"])));

    let (machine, taken) = (Machine::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = taken.local_addr().unwrap().to_string();
    let mut start = machine.spawn(&["start", "--head", "--json", "--dashboard", &address]);
    start.succeeds();
    assert_eq!(start.joined()["dashboard"], Value::Null);
    assert_has(&start.stderr(), &format!("cannot listen at {address}"));
    assert_eq!(machine.list(&["nodes"]).len(), 1);
}

#[test]
fn chromium_shows_the_cluster_and_hostile_text_stays_text() {
    let (cluster, _driver, site, maker) = busy_cluster();
    let Some(mut command) = crate::browser::chromium(&cluster.path("")) else { return };
    command.args(["--virtual-time-budget=3500", "--dump-dom"]);
    command.arg(format!("{}#{maker}", site.1));
    // On a busy machine, a worker may be late for the sample that the page ends on.
    let page = until("the page has heard from every process", || {
        Some(Process::start(&mut command).succeeds()).filter(|page| !page.contains("no answer"))
    });
    for part in [
        "2 nodes · 1 job · 3 actors",
        r#"<p id="lost" role="alert" hidden="">"#,
        r#"<span>&lt;img src=x&gt;"}\n</span>"#,
        &format!(r##"<a href="#{maker}">Pump#0</a>"##),
        r"&lt;img src=y onerror=alert(1)&gt;'\u{202e}</small>",
        r#"<span class="waiting">waiting</span><small>"#,
        "<title>Pump#0 to Pump#1 by stream: idle, 1.0 MiB in all</title></path>",
        "<span>1.0 MiB / ",
        r#"<div class="stdout">&lt;/pre&gt;&lt;img src=z&gt; red\u{1b}[2J</div>"#,
    ] {
        assert_has(&page, part);
    }
    assert!(!page.contains("<img"), "{page}");
}
