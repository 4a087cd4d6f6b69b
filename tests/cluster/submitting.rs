//! Programs that a node runs, and how any job has ended.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, assert_has, hear, program_line, until};

#[derive(Default)]
struct Talker;

#[stayput::actor]
impl Talker {
    fn talk(&self) {
        println!("from the actor");
    }
}

program! {
    async fn waits_for_a_file() {
        let talker = Talker::spawn().on_node("b").await.unwrap();
        talker.talk().await.unwrap();
        eprintln!("from the driver");
        let file = std::env::var("FILE").unwrap();
        until("the file is there", || Path::new(&file).exists().then_some(()));
    }
}

fn job(cluster: &Cluster, number: &str) -> Value {
    cluster.list(&["jobs", "--job", number]).remove(0)
}

fn submit(cluster: &Cluster, words: &[&str]) -> String {
    cluster.ok(&[&["submit"], words].concat()).trim().into()
}

#[test]
fn a_submitted_program_is_one_job_which_outlasts_its_head() {
    let mut cluster = Cluster::start_at_a_fixed_address(&[]);
    cluster.add_node(&["--node-name", "b"]);
    let (file, line) = (cluster.path("file"), program_line("submitting::waits_for_a_file"));
    let flags = ["--node", "b", "--env", "STAYPUT_TEST_PROGRAM=1", "--env"];
    let variable = format!("FILE={}", file.display());
    let number =
        submit(&cluster, &[&flags[..], &[&variable], &line.each_ref().map(|it| &**it)].concat());
    let mut logs = cluster.spawn(&["logs", "--job", &number, "--follow"]);
    logs.line_with("(Talker#0) from the actor");
    logs.line_with("from the driver");
    assert_eq!(cluster.list(&["jobs", "--all"]).len(), 1);
    assert_eq!(cluster.list(&["actors"]).len(), 1);
    assert_eq!(cluster.spawn(&["wait", &number, "--timeout", "0.1"]).wait().code(), Some(124));
    let running = job(&cluster, &number);
    assert_eq!([&running["state"], &running["status"]], [&json!("running"), &Value::Null]);

    for is_over in [false, true] {
        cluster.kill_head();
        cluster.restart_head();
        if !is_over {
            std::fs::write(&file, "").unwrap();
        }
        cluster.ok(&["wait", &number]);
    }
    let ended = job(&cluster, &number);
    assert_eq!(
        [&ended["status"], &ended["started_at"]],
        [&json!("succeeded"), &running["started_at"]]
    );
    assert!(ended["ended_at"].as_u64() >= running["started_at"].as_u64().max(Some(1)));
}

#[test]
fn wait_exits_as_the_program_has() {
    let cluster = Cluster::start(&[]);
    let script = cluster.path("script");
    std::fs::write(&script, "#!/bin/sh\necho \"got $1\"; exit 3").unwrap();
    std::fs::set_permissions(&script, std::fs::Permissions::from_mode(0o755)).unwrap();
    for (words, code, reason) in [
        (&["./script", "a b"][..], 3, "exited with code 3"),
        (&["sh", "-c", "kill -9 $$"], 137, "signal 9"),
        (&["no-such-command"], 1, "no-such-command"),
    ] {
        let number = submit(&cluster, words);
        let mut wait = cluster.spawn(&["wait", &number]);
        assert_eq!(wait.wait().code(), Some(code));
        assert_has(&wait.stderr(), reason);
        assert_eq!(job(&cluster, &number)["status"], "failed");
    }
    assert_eq!(cluster.ok(&["logs", "--job", "1", "--follow"]), "got a b\n");
    assert_has(&cluster.ok(&["list", "jobs", "--all"]), "failed: its process exited with code 3");

    let number = submit(&cluster, &["sleep", "600"]);
    cluster.ok(&["kill", "--job", &number]);
    assert_eq!(cluster.spawn(&["wait", &number]).wait().code(), Some(137));
    assert_has(&cluster.error(&["submit", "./missing"]), "cannot read the program");
    assert_has(&cluster.error(&["submit", "--node", "c", "true"]), "there is no node");
    assert_has(&cluster.error(&["wait", "99"]), "there is no job 99");
    submit(&cluster, &["sleep", "600"]);
    cluster.ok(&["stop"]);
}

#[test]
fn a_warning_to_its_node_reaches_the_program() {
    let mut cluster = Cluster::start(&[]);
    let script = "trap 'exit 7' USR1; echo ready; sleep 600 & wait";
    let number = submit(&cluster, &["sh", "-c", script]);
    let is_ready = || cluster.ok(&["logs", "--job", &number]).contains("ready");
    until("it is ready", || is_ready().then_some(()));
    cluster.head.signal(Signal::USR1);
    assert_eq!(cluster.spawn(&["wait", &number]).wait().code(), Some(7));
}

program! {
    async fn obeys() {
        println!("ready");
        assert_eq!(hear().await, "succeed");
    }
}

#[test]
fn a_job_that_was_run_has_a_status_too() {
    let cluster = Cluster::start(&[]);
    for (number, order, status) in
        [("1", "succeed", "succeeded"), ("2", "panic", "failed"), ("3", "", "failed")]
    {
        let mut driver = cluster.run(&[], "submitting::obeys");
        driver.line_with("ready");
        match order {
            "" => driver.signal(rustix::process::Signal::KILL),
            order => driver.send(order),
        }
        assert_eq!(cluster.spawn(&["wait", number]).wait().success(), status == "succeeded");
        assert_eq!(job(&cluster, number)["status"], status);
    }
    assert_eq!(job(&cluster, "2")["exit_code"], 101);
    assert_has(&cluster.error(&["logs", "--job", "1"]), "was not submitted");
}
