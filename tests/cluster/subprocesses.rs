//! The programs that an actor starts end with its process.

use std::process::Command;

use rustix::process::Signal;

use crate::harness::{Cluster, Machine, Process, hear, program_line, until};
use crate::support::{is_running, skip};

#[derive(Default)]
struct Parent;

#[stayput::actor]
impl Parent {
    /// Leaves a grandchild that ignores what it can, and gives its pid.
    fn leave(&self, seconds: u32) -> u32 {
        let script = format!("trap '' TERM HUP INT; sleep {seconds} >/dev/null 2>&1 & echo $!");
        let output = Command::new("sh").args(["-c", &script]).output().unwrap();
        String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
    }

    fn crash(&self) {
        std::process::abort();
    }
}

program! {
    async fn leaves() {
        let parent = Parent::spawn().await.unwrap();
        println!("left: {}", parent.leave(600).await.unwrap());
        match &*hear().await {
            "kill" => stayput::kill(&parent).await,
            "crash" => drop(parent.crash().await),
            _ => return,
        }
        hear().await;
    }
}

fn ends_after(driver: &mut Process, act: impl FnOnce(&mut Process)) {
    let left = driver.value_of("left:").parse().unwrap();
    assert!(is_running(left));
    act(driver);
    until("the grandchild is gone", || (!is_running(left)).then_some(()));
}

#[test]
fn they_end_with_a_kill_a_crash_the_job_and_the_node() {
    let mut cluster = Cluster::start(&[]);
    for how in ["kill", "crash", "return"] {
        ends_after(&mut cluster.run(&[], "subprocesses::leaves"), |driver| driver.send(how));
    }
    ends_after(&mut cluster.run(&[], "subprocesses::leaves"), |_| cluster.kill_head());
    let cluster = Cluster::start(&[]);
    ends_after(&mut cluster.run(&[], "subprocesses::leaves"), |_| drop(cluster.ok(&["stop"])));
}

#[test]
fn they_end_when_a_program_that_runs_alone_is_killed() {
    let machine = Machine::new();
    let mut driver = Process::start(&mut machine.alone("subprocesses::leaves"));
    ends_after(&mut driver, |driver| driver.signal(Signal::KILL));
}

program! {
    async fn orphans() {
        let left = Parent::spawn().await.unwrap().leave(0).await.unwrap();
        // A process that has ended has this folder until it is reaped.
        until("it is reaped", || (!std::fs::exists(format!("/proc/{left}")).unwrap()).then_some(()));
    }
}

#[test]
fn as_process_1_a_node_reaps_orphans() {
    let unshare = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"];
    if !Command::new(unshare[0])
        .args(&unshare[1..])
        .arg("true")
        .status()
        .is_ok_and(|it| it.success())
    {
        return skip("no PID namespace can be made");
    }
    let machine = Machine::new();
    let mut start = machine.wrapped(&unshare, &["start", "--head", "--"]);
    Process::start(start.args(program_line("subprocesses::orphans"))).succeeds();
}
