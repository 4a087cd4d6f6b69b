//! A program that runs alone and hangs: finding it, and what it waits for.

use std::os::unix::process::CommandExt;

use crate::harness::{Machine, Process, assert_has, hear, row, until};
use crate::support::skip_on_this_machine;

#[derive(Default)]
struct Stage(Vec<u8>);

#[inline(never)]
fn never_returns() {
    loop {
        std::thread::park();
    }
}

#[stayput::actor]
impl Stage {
    fn stick(&mut self) {
        self.0 = vec![1; 200 << 20];
        never_returns();
    }

    async fn ask(&mut self, other: StageHandle) -> stayput::Result<()> {
        other.ask_back(stayput::this::<StageHandle>()?).await
    }

    async fn ask_back(&mut self, other: StageHandle) -> stayput::Result<()> {
        other.answer().await
    }

    fn answer(&mut self) {}
}

program! {
    async fn sticks() {
        let stage = Stage::spawn().await.unwrap();
        let _stuck = stage.stick();
        println!("ready");
        hear().await;
    }
}

fn stuck_program(machine: &Machine) -> Process {
    let mut program = Process::start(&mut machine.alone("hangs::sticks"));
    program.line_with("ready");
    program
}

#[test]
fn the_commands_find_it_and_show_its_memory_and_a_stuck_methods_stack() {
    let machine = Machine::new();
    // No head is there, and the commands look for one on this port.
    let nowhere = crate::harness::vacant_address().port().to_string();
    let command =
        |args: &[&str]| Process::start(machine.command(args).env("STAYPUT_PORT", &nowhere));
    let program = stuck_program(&machine);
    for args in [&["why", "--timeout", "60"][..], &["why", "Stage#0", "--timeout", "60"]] {
        let said = until("it shows a stack", || {
            Some(command(args).succeeds()).filter(|said| said.contains("hangs::never_returns"))
        });
        assert_has(
            &said,
            "(Stage#0.stick, called by driver): its method is running; it has run for ",
        );
    }

    let _other = stuck_program(&machine);
    let pid = program.pid().to_string();
    assert_has(&command(&["status"]).fails(), &pid);
    let memory = machine.json(&["memory", "--timeout", "60", "--pid", &pid]);
    let stage = row(memory["processes"].as_array().unwrap(), "name", "Stage#0");
    assert!(stage["resident_bytes"].as_u64() > Some(200 << 20), "{stage}");
    assert_has(&machine.error(&["status", "--pid", "1"]), "no program of yours");
}

#[test]
fn another_user_is_told_nothing() {
    if !rustix::process::geteuid().is_root() {
        return skip_on_this_machine("only root can become another user");
    }
    let machine = Machine::new();
    let program = stuck_program(&machine);
    let sockets = std::fs::read_to_string("/proc/net/unix").unwrap();
    let is_its = |name: &&str| {
        name.contains("stayput-alone") && name.contains(&format!("/{}/", program.pid()))
    };
    let name = sockets.split_whitespace().find(is_its).unwrap();
    let script = "import socket, sys; s = socket.socket(socket.AF_UNIX); \
        s.connect('\\0' + sys.argv[1][1:]); print(len(s.recv(4)))";
    for (user, len_bytes) in [(0, "4\n"), (65534, "0\n")] {
        let mut reader = std::process::Command::new("python3");
        reader.args(["-c", script, name]).env("PATH", "/usr/local/bin:/usr/bin:/bin");
        assert_eq!(Process::start(reader.uid(user).current_dir("/")).succeeds(), len_bytes);
    }
}

program! {
    async fn circles() {
        let (one, other) = (Stage::spawn().await.unwrap(), Stage::spawn().await.unwrap());
        let _stuck = one.ask(&other);
        hear().await;
    }
}

#[test]
fn actors_that_await_each_other_say_so() {
    let machine = Machine::new();
    let mut program = machine.alone("hangs::circles");
    let said =
        Process::start(program.env("STAYPUT_DETECTION_MS", "3000")).line_with("a circle of waits");
    for call in ["Stage#0.ask,", "Stage#1.ask_back,", "Stage#0.answer,"] {
        assert_has(&said, call);
    }
}
