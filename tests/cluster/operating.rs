//! The dashboard, used in a browser as an operator would.

use rustix::process::Signal;
use serde_json::json;
use stayput::prelude::*;

use crate::browser::{Browser, chromium};
use crate::harness::{Cluster, Process, hear, row};
use crate::support::{signal, skip};

struct Generator(Tensor);

#[stayput::actor]
impl Generator {
    fn new(len_bytes: usize) -> Result<Self, String> {
        let tensor = Tensor::full(&[len_bytes], 1u8).and_then(|it| it.to_device(Device::current()));
        (len_bytes > 0).then(|| Self(tensor.unwrap())).ok_or("no weights were given".into())
    }

    fn take(&self, other: Tensor) -> usize {
        other.numel()
    }

    fn weights(&self) -> Tensor {
        self.0.clone()
    }

    fn chatter(&self) {
        std::thread::spawn(|| {
            for number in 0.. {
                println!("line {number}");
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        });
    }

    fn crash(&self) {
        panic!("the kernel gave NaN");
    }
}

program! {
    async fn generates() {
        let mib: usize = hear().await.parse().unwrap();
        let first = Generator::spawn(mib << 20).on_node("head").max_restarts(1).await.unwrap();
        let second = Generator::spawn(1usize).on_node("head").await.unwrap();
        second.take(first.weights()).await.unwrap();
        second.chatter().await.unwrap();
        println!("ready");
        let mut on_gpu = Vec::new();
        loop {
            match &*hear().await {
                "fail" => drop((first.crash().await, Generator::spawn(0usize).on_node("head").await)),
                "gpu" => on_gpu.push(Generator::spawn(3usize << 20).gpus(1.0).await.unwrap()),
                _ => break,
            }
        }
    }
}

/// Two jobs, of which the second holds more, and a browser that has signed in.
fn two_jobs() -> Option<(Browser, [Process; 2], Cluster)> {
    let mut cluster = Cluster::start(&["--dashboard", "127.0.0.1:0"]);
    let mut browser = Browser::start(chromium(&cluster.path(""))?);
    let jobs = ["1", "64"].map(|mib| {
        let mut driver = cluster.run(&[], "operating::generates");
        driver.send(mib);
        driver.line_with("ready");
        driver
    });
    // As a password, which is what a browser asks for.
    let (url, token) =
        (cluster.head.joined()["dashboard"].take(), cluster.ok(&["dashboard-token"]));
    let url = url.as_str().unwrap().replace("//", &format!("//me:{}@", token.trim()));
    browser.ask("Page.navigate", json!({ "url": url }));
    browser.until_text("#summary", "2 jobs · 4 actors");
    Some((browser, jobs, cluster))
}

fn filter(browser: &mut Browser, text: &str) {
    browser.value(&format!(
        "(at('#filter').value = {text:?}, at('#filter').dispatchEvent(new Event('input')))"
    ));
}

#[test]
fn jobs_are_told_apart_and_what_has_failed_comes_first() {
    let Some((mut browser, mut jobs, mut cluster)) = two_jobs() else { return };
    browser.until("at('#picture').textContent.includes('Generator#0, job 2')");
    let gauge = |job| format!("at('#memory [data-key=\"{job} Generator#0\"] progress').position");
    browser.until(&format!("{} === 1 && {} < 0.8", gauge(2), gauge(1)));
    browser.until("at('#chart-resident polyline').points.length > 1");

    for width in [1400, 900, 400] {
        browser.resize(width);
        browser.until("[...document.querySelectorAll('html, section > div')].every(it => it.scrollWidth <= it.clientWidth)");
        browser.until("!at('#picture').textContent.includes('…')");
    }

    browser.until_text("#failures", "Nothing has failed.");
    jobs[0].send("fail");
    cluster.add_node(&["--node-name", "doomed", "--cpus", "0"]);
    cluster.nodes[0].signal(Signal::KILL);
    for failure in ["the kernel gave NaN", "no weights were given", "node doomed"] {
        browser.until_text("#failures", failure);
    }
    browser.until("at('#actors tr:nth-child(2) .failed') !== null");
    browser.until("[...document.querySelectorAll('#actors td[data-title=Restarts]')].some(it => it.textContent === '1')");
    filter(&mut browser, "gave nan");
    browser.until("at('#actors table').rows.length === 2");
    filter(&mut browser, "job 2");
    browser.until("at('#actors table').rows.length === 3");
    filter(&mut browser, "no answer");
    browser.until_text("#actors", "matches the filter");
    let pid = row(&cluster.list(&["actors", "--job", "2"]), "name", "Generator#0")["pid"].as_u64();
    signal(pid.unwrap() as u32, Signal::STOP);
    browser.until_text("#actors", "Generator#0");
    browser.until_text("#memory", "64.0 MiB");
}

#[test]
fn the_focus_and_the_readers_place_outlast_updates() {
    let Some((mut browser, mut jobs, _cluster)) = two_jobs() else { return };
    let links = "[...document.querySelectorAll('#actors a')]";
    browser
        .value(&format!("(window.held = {links}.find(it => it.text === 'Generator#1')).focus()"));
    // Rows come in above it.
    jobs[1].send("fail");
    browser.until_text("#actors", "no weights were given");
    assert_eq!(browser.value("document.activeElement === held"), true);

    browser.press("Enter", 13);
    browser.until(
        "document.activeElement === at('#log-lines') && at('#log-lines').children.length > 100",
    );
    browser
        .value("(at('#log-lines').scrollTop = 100, window.seen = at('#log-lines').children[20])");
    let place = "[seen.isConnected, seen.getBoundingClientRect().top - at('#log-lines').getBoundingClientRect().top]";
    let (before, lines) = (browser.value(place), browser.value("at('#log-lines').children.length"));
    browser.until(&format!("at('#log-lines').children.length > {lines} + 200"));
    assert_eq!(browser.value(place), before);

    browser.press("Escape", 27);
    browser.until("at('#log').hidden && document.activeElement === held");
}

#[test]
fn a_gpus_memory_has_its_rows() {
    if std::env::var_os("STAYPUT_DOUBLE_DEVICES").is_none() {
        return skip("it needs the CUDA driver's test double");
    }
    let Some((mut browser, mut jobs, cluster)) = two_jobs() else { return };
    let mut node = cluster.command(&["start", "--block", "--json", "--address", &cluster.address]);
    node.env_remove("CUDA_VISIBLE_DEVICES");
    let mut node =
        Process::start(node.envs(std::env::vars().filter(|it| it.0.starts_with("STAYPUT_DOUBLE"))));
    node.joined();
    jobs[0].send("gpu");
    browser.until_text("#nodes", "cuda");
    filter(&mut browser, "cuda:0");
    browser.until_text("#memory", "3.0 MiB / ");
}
