//! A batch system warns a job by a signal, and its driver then asks an actor to save.

use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;
use signal_hook::consts::{SIGHUP, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use stayput::{DeathCause, Error};

use crate::harness::{Cluster, Machine, Process, hear, program_line, until, vacant_address};
use crate::support::{is_running, signal};

#[derive(Default)]
struct Saver;

#[stayput::actor]
impl Saver {
    fn pid(&self) -> u32 {
        std::process::id()
    }
}

program! {
    async fn saves() {
        let mut signals = Signals::new([SIGTERM, SIGUSR1, SIGHUP]).unwrap();
        let saver = Saver::spawn().on_node("b").await.unwrap();
        println!("worker: {}", saver.pid().await.unwrap());
        let caught = tokio::task::spawn_blocking(move || signals.forever().next()).await;
        println!("caught: {}", caught.unwrap().unwrap());
        hear().await;
        println!("saved: {}", saver.pid().await.is_ok());
    }
}

fn worker_of(driver: &mut Process) -> u32 {
    driver.value_of("worker:").parse().unwrap()
}

#[test]
fn a_warning_to_every_process_reaches_the_program_whose_actors_serve_on() {
    for warning in [Signal::TERM, Signal::USR1, Signal::HUP] {
        let (machine, address) = (Machine::new(), vacant_address());
        let start = |node, name| {
            let mut command = machine.command(&["start", "--node-name", name, "--"]);
            command.args(program_line("preemption::saves")).env("STAYPUT_GRACE_MS", "600000");
            command.env("STAYPUT_PORT", address.port().to_string()).env("SLURM_NODEID", node);
            Process::start(command.env("SLURM_JOB_NODELIST", format!("{},b", address.ip())))
        };
        let (mut head, mut node) = (start("0", "a"), start("1", "b"));
        let worker = worker_of(&mut head);
        if warning == Signal::HUP && !stayput_scheduler::signals::is_default(SIGHUP) {
            return crate::support::skip_on_this_machine("this process ignores hang-ups");
        }
        // A hang-up goes to a terminal's processes, and a worker is none of those.
        if warning != Signal::HUP {
            signal(worker, warning);
        }
        node.signal(warning);
        head.signal(warning);
        assert_eq!(head.value_of("caught:"), warning.as_raw().to_string());
        if warning != Signal::USR1 {
            node.line_with("serving on");
        }
        head.send("save");
        assert_eq!(head.value_of("saved:"), "true");
        head.succeeds();
        node.succeeds();
    }
}

#[test]
fn a_head_and_a_node_serve_until_the_job_ends_or_a_second_signal_comes() {
    for is_repeated in [false, true] {
        let mut cluster = Cluster::start(&["--grace-ms", "600000"]);
        cluster.add_node(&["--node-name", "b", "--grace-ms", "600000"]);
        let mut driver = cluster.run(&[], "preemption::saves");
        let worker = worker_of(&mut driver);
        driver.signal(Signal::TERM);
        for part in [&mut cluster.head, &mut cluster.nodes[0]] {
            part.signal(Signal::TERM);
            part.line_with("serving on");
        }
        if is_repeated {
            cluster.nodes[0].signal(Signal::TERM);
            until("the worker is gone", || (!is_running(worker)).then_some(()));
        }
        driver.send("save");
        assert_eq!(driver.value_of("saved:"), (!is_repeated).to_string());
        driver.succeeds();
        cluster.nodes[0].succeeds();
        cluster.head.succeeds();
    }
}

#[derive(Default)]
struct Parent;

#[stayput::actor]
impl Parent {
    /// The signal that ends a program of its which gets SIGTERM.
    fn child_ends_by(&self) -> Option<i32> {
        let mut child = std::process::Command::new("sleep").arg("600").spawn().unwrap();
        signal(child.id(), Signal::TERM);
        child.wait().unwrap().signal()
    }

    fn pid(&self) -> u32 {
        std::process::id()
    }
}

#[stayput::test]
async fn a_worker_ends_by_sigterm_once_its_grace_is_over_and_its_children_have_none() {
    let parent = Parent::spawn().env("STAYPUT_GRACE_MS", "50").await.unwrap();
    assert_eq!(parent.child_ends_by().await, Ok(Some(SIGTERM)));
    signal(parent.pid().await.unwrap(), Signal::TERM);
    let end = crate::support::promptly(stayput::watch(&parent)).await;
    assert!(matches!(end, Error::Died { cause: DeathCause::Signal(SIGTERM), .. }), "{end}");
}
