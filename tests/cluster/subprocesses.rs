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
    fn leave(&self, command: String) -> u32 {
        let script = format!("trap '' TERM HUP INT; {command} >/dev/null 2>&1 & echo $!");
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
        println!("left: {}", parent.leave(hear().await).await.unwrap());
        match &*hear().await {
            "kill" => stayput::kill(&parent).await,
            "crash" => drop(parent.crash().await),
            _ => return,
        }
        hear().await;
    }
}

const LEAVES: &str = "subprocesses::leaves";
const IN_THE_GROUP: &str = "sleep 600";
const AS_A_DAEMON: &str = "env -i setsid sleep 600";

fn ends_after(command: &str, driver: &mut Process, act: impl FnOnce(&mut Process)) {
    driver.send(command);
    let left = driver.value_of("left:").parse().unwrap();
    let name = format!("/proc/{left}/comm");
    until("it sleeps", || (std::fs::read_to_string(&name).unwrap() == "sleep\n").then_some(()));
    act(driver);
    until("the grandchild is gone", || (!is_running(left)).then_some(()));
}

#[test]
fn they_end_with_a_kill_a_crash_the_job_and_the_node() {
    for command in [IN_THE_GROUP, AS_A_DAEMON] {
        let cluster = Cluster::start(&[]);
        for how in ["kill", "crash", "return"] {
            ends_after(command, &mut cluster.run(&[], LEAVES), |driver| driver.send(how));
        }
        ends_after(command, &mut cluster.run(&[], LEAVES), |_| drop(cluster.ok(&["stop"])));
    }
    let mut cluster = Cluster::start(&[]);
    ends_after(IN_THE_GROUP, &mut cluster.run(&[], LEAVES), |_| cluster.kill_head());
}

#[test]
fn they_end_when_a_program_that_runs_alone_returns_or_is_killed() {
    let machine = Machine::new();
    let alone = || Process::start(&mut machine.alone(LEAVES));
    ends_after(AS_A_DAEMON, &mut alone(), |driver| driver.send("return"));
    ends_after(IN_THE_GROUP, &mut alone(), |driver| driver.signal(Signal::KILL));
}

#[stayput::test]
async fn those_of_another_actor_stay() {
    let [ended, other] = [Parent::spawn().await.unwrap(), Parent::spawn().await.unwrap()];
    let gone = ended.leave(AS_A_DAEMON).await.unwrap();
    let stays = other.leave(AS_A_DAEMON).await.unwrap();
    stayput::kill(&ended).await;
    until("the first is gone", || (!is_running(gone)).then_some(()));
    assert!(is_running(stays));
}

program! {
    async fn orphans() {
        let left = Parent::spawn().await.unwrap().leave("true").await.unwrap();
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
