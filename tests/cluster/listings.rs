//! `list`, `status`, `logs`, `kill` and `drain` on a cluster with jobs.

use rustix::process::Signal;
use serde_json::json;
use stayput::{Needs, Packing, PlacementGroup};

use crate::harness::{Cluster, assert_has, column, hear, row, until};
use crate::support::{is_running, signal};

const HOSTILE_NAME: &str = "<b>\"x\" & 'y'</b> \u{202e}漢字";
const HOSTILE_TEXT: &str = "\x1b[31mred\x1b[2J\x1b]0;title\x07\rover";

#[derive(Default)]
struct Talker;

#[stayput::actor]
impl Talker {
    fn say(&self, lines: Vec<String>) {
        lines.iter().for_each(|line| println!("{line}"));
    }

    fn crash(&self) {
        panic!("{HOSTILE_TEXT}\nsecond line");
    }
}

#[stayput::task]
fn nothing() {}

program! {
    async fn talkers() {
        let talker = Talker::spawn().cpus(1.0).on_node("head").name(HOSTILE_NAME).await.unwrap();
        let guest = Talker::spawn().beside(&talker).name("guest").await.unwrap();
        let _keeper = Talker::spawn().name("keeper").detached().await.unwrap();
        Talker::spawn().await.unwrap().crash().await.unwrap_err();
        talker.say(vec!["one".to_owned(), HOSTILE_TEXT.to_owned()]).await.unwrap();

        let _actor = tokio::spawn(Talker::spawn().cpus(1.0).into_future());
        let _group = tokio::spawn(PlacementGroup::reserve([Needs::new().cpus(1.0)], Packing::Pack));
        // More than the head is asked for at once.
        let _tasks = [(); 100].map(|()| nothing::call());
        println!("ready");
        while let line @ [_, ..] = hear().await.as_bytes() {
            let said = talker.say(vec![String::from_utf8_lossy(line).into_owned()]).await;
            println!("talker lives: {}, guest lives: {}", said.is_ok(), guest.say(Vec::new()).await.is_ok());
        }
    }
}

program! {
    async fn one_talker() {
        let _talker = Talker::spawn().await.unwrap();
        println!("ready");
        while !hear().await.is_empty() {
            let another = Talker::spawn().spread().await.unwrap();
            println!("another on {}", stayput::store_stats(&another).await.unwrap().node.unwrap());
        }
    }
}

#[track_caller]
fn assert_plain(text: &str) {
    assert!(!text.contains(|c: char| c.is_control() && c != '\n' || c == '\u{202e}'), "{text:?}");
}

#[test]
fn actors_are_listed_read_and_killed_and_their_text_stays_text() {
    let mut cluster = Cluster::start(&["--cpus", "1"]);
    cluster.add_node(&["--cpus", "0", "--node-name", HOSTILE_NAME, "--labels", "<i>=\"a\""]);
    let mut driver = cluster.run(&[], "listings::talkers");
    driver.line_with("ready");

    let waiting = until("all wait", || {
        let status = cluster.json(&["status"]);
        let waiting = status["waiting"].as_array().unwrap().clone();
        let count: u64 = waiting.iter().map(|each| each["count"].as_u64().unwrap()).sum();
        (count == 102 && status["actor_processes"] == 2).then_some(waiting)
    });
    for kind in ["actor", "placement_group", "task"] {
        assert_has(row(&waiting, "kind", kind)["reason"].as_str().unwrap(), "cpu");
    }
    assert_has(&cluster.ok(&["status"]), "1/1 cpu");

    let actors = cluster.list(&["actors"]);
    assert_eq!(column(&actors, "state"), ["running", "running", "running", "waiting"]);
    let (talker, guest) = (&actors[0], row(&actors, "registered_name", "guest"));
    assert_eq!([&talker["name"], &talker["registered_name"]], ["Talker#0", HOSTILE_NAME]);
    assert_eq!([&guest["packed_into"], &guest["pid"]], [&talker["name"], &talker["pid"]]);
    assert_eq!(row(&actors, "registered_name", "keeper")["is_detached"], true);
    let all = cluster.list(&["actors", "--all"]);
    assert_has(row(&all, "state", "dead")["reason"].as_str().unwrap(), "\nsecond line");

    let table = cluster.ok(&["list", "actors", "--all", "--timeout", "60"]);
    assert_eq!(table.lines().count(), 1 + all.len(), "{table}");
    assert_has(&table, r#"default/<b>"x" & 'y'</b> \u{202e}漢字"#);
    assert_plain(&table);
    for args in [&["status"][..], &["list", "nodes"], &["memory"], &["logs", "Talker#2"]] {
        assert_plain(&cluster.ok(args));
    }
    assert_plain(&cluster.error(&["logs", HOSTILE_TEXT]));

    let mut follower = cluster.spawn(&["logs", HOSTILE_NAME, "--follow", "--timeout", "60"]);
    let hostile = follower.line_with("red");
    assert_eq!(hostile, r"red\u{1b}[2J\u{1b}]0;title\u{7}\rover");
    let last = cluster.json(&["logs", talker["id"].as_str().unwrap(), "--tail", "1"]);
    assert_eq!(last, json!({ "channel": "stdout", "text": hostile }));

    cluster.ok(&["kill", "default/guest", "--timeout", "60"]);
    driver.send("three");
    driver.line_with("talker lives: true, guest lives: false");
    follower.line_with("three");

    // A frozen process holds up no command, and can still be killed.
    let pid = talker["pid"].as_u64().unwrap() as u32;
    signal(pid, Signal::STOP);
    until("it is frozen", || {
        (cluster.json(&["list", "actors", "--timeout", "0.2"])[0]["state"] == "no_answer")
            .then_some(())
    });
    let memory = cluster.json(&["memory", "--timeout", "0.2"]);
    row(memory["no_answer"].as_array().unwrap(), "name", "Talker#0");
    assert_has(&cluster.error(&["kill", HOSTILE_NAME, "--timeout", "0.2"]), "gave no answer");
    assert_eq!(cluster.ok(&["kill", "Talker#0"]), "Killed Talker#0 of job 1.\n");
    assert!(!is_running(pid));
    assert_eq!(follower.succeeds(), format!("one\n{hostile}\nthree\n"));
    assert_has(&cluster.ok(&["kill", "Talker#0"]), "has already ended");

    driver.succeeds();
    until("only the detached one is left", || {
        (cluster.list(&["jobs"])[0]["state"] == "detached").then_some(())
    });
    assert_eq!(column(&cluster.list(&["actors"]), "registered_name"), ["keeper"]);
    cluster.ok(&["kill", "--job", "1"]);
    assert!(cluster.list(&["jobs"]).is_empty() && cluster.list(&["actors"]).is_empty());
    assert_eq!(column(&cluster.list(&["jobs", "--all"]), "state"), ["ended"]);
    assert_has(&cluster.error(&["kill", "--job", "1"]), "job 1 does not run");
}

#[test]
fn a_name_in_two_jobs_is_ambiguous_and_nothing_new_lands_on_a_drained_node() {
    let mut cluster = Cluster::start(&[]);
    let [mut first, _second] = ["a", "b"].map(|namespace| {
        let mut driver = cluster.run(&["--namespace", namespace], "listings::one_talker");
        driver.line_with("ready");
        driver
    });
    assert_eq!(column(&cluster.list(&["jobs"]), "namespace"), ["a", "b"]);
    let error = cluster.error(&["kill", "Talker#0"]);
    for actor in cluster.list(&["actors"]) {
        assert_has(
            &error,
            &format!("of job {} (id {})", actor["job"], actor["id"].as_str().unwrap()),
        );
    }
    cluster.ok(&["kill", "Talker#0", "--job", "2"]);
    assert_eq!(column(&cluster.list(&["actors"]), "job"), ["1"]);
    assert!(cluster.list(&["actors", "--job", "2"]).is_empty());
    assert_has(&cluster.error(&["list", "actors", "--job", "3"]), "there is no job 3");

    // The empty node is the one that a spread actor would get.
    cluster.add_node(&["--node-name", "empty"]);
    assert_has(&cluster.error(&["drain", "emtpy"]), "\"empty\"");
    cluster.ok(&["drain", "empty"]);
    assert_eq!(column(&cluster.list(&["nodes"]), "state"), ["ready", "draining"]);
    first.send("spawn");
    assert_eq!(first.value_of("another on"), "head");

    let mut killed = cluster.run(&[], "listings::one_talker");
    killed.line_with("ready");
    cluster.ok(&["kill", "--job", "3"]);
    killed.line_with("this job was killed");
    assert_eq!(killed.wait().code(), Some(137));
}
