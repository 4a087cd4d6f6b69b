//! Short runs of the `chaos` example, which checks the promises itself.

use std::process::Command;
use std::sync::{Mutex, PoisonError};

use crate::support::{has_nixl, skip, skip_on_this_machine};

const CHAOS: &str = env!("CARGO_BIN_EXE_chaos-example");

fn keeps_its_promises(command: &mut Command) -> String {
    // Several at once would keep each other's processes silent.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let mut command = tokio::process::Command::from(std::mem::replace(command, Command::new("")));
    let output = crate::example::run_to_its_end(&mut command);
    let output = tokio::runtime::Runtime::new().unwrap().block_on(output);
    let (report, errors) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && report.contains("no promise was broken"), "{errors}");
    assert!(!report.contains("restarts: 0\n") && report.contains(r#""done""#), "{report}");
    report.into_owned()
}

fn chaos(arguments: &str) -> Command {
    let mut command = Command::new(CHAOS);
    command.args(arguments.split(' '));
    command
}

#[test]
fn the_promises_hold_over_shared_memory_and_streams() {
    let mut command = chaos("--seed 1 --seconds 0 --detection-ms 500");
    keeps_its_promises(command.env("STAYPUT_NIXL_LIBRARY", "/nonexistent"));
}

#[test]
fn the_promises_hold_over_nixl_and_quic() {
    if !has_nixl() {
        return;
    }
    let mut command = chaos("--seed 2 --seconds 0 --detection-ms 500 --transport nixl");
    keeps_its_promises(command.env("STAYPUT_LINK", "quic"));
}

/// The loopback device of a namespace of the test's own gets a queue that overflows.
#[test]
fn the_promises_hold_while_the_kernel_drops_packets() {
    const SETUP: &str = "ip link set lo up mtu 1500 && \
        tc qdisc add dev lo root tbf rate 2gbit burst 32k limit 32k";
    let inside = |script: String| {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net", "sh", "-c", &script, CHAOS]);
        command
    };
    if !inside(SETUP.into()).output().is_ok_and(|output| output.status.success()) {
        return skip("it takes a network namespace, and `tc` with tbf");
    }
    let run = "\"$0\" --seed 3 --seconds 0 --detection-ms 500 --transport stream";
    let mut command = inside(format!("{SETUP} && {run} && tc -s qdisc show dev lo"));
    let report = keeps_its_promises(command.env("STAYPUT_LINK", "quic"));
    assert!(report.contains("dropped ") && !report.contains("dropped 0,"), "{report}");
}

#[test]
fn the_promises_hold_on_hosts_whose_cables_connections_and_head_fail() {
    let mut probe = Command::new("unshare");
    probe.args(["--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "sh", "-c"]);
    probe.arg("PATH=$PATH:/usr/sbin:/sbin; ip link add switch type bridge && ss --version");
    if !probe.output().is_ok_and(|output| output.status.success()) {
        return skip("it takes namespaces, a bridge and iproute2");
    }
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/chaos/on-hosts");
    let mut command = Command::new(script);
    command.args([env!("CARGO_BIN_EXE_stayput-command"), CHAOS, "5000"]);
    let report = keeps_its_promises(command.args(["--seed", "4", "--seconds", "0"]));
    assert!(report.contains("CableOut") && report.contains("HeadRestart"), "{report}");
    if !report.contains("NodeReset") {
        skip_on_this_machine("this kernel cannot destroy a socket, so no connection was reset");
    }
}

#[test]
fn no_generator_shows_a_mix_of_versions() {
    let report = keeps_its_promises(&mut chaos("--seed 5 --syncs 100 --detection-ms 500"));
    assert!(report.contains("Kill") && report.contains("Freeze"), "{report}");
}

#[test]
fn a_run_that_cannot_keep_them_exits_with_an_error() {
    let output = chaos("--seconds 0 --transport shm").output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && errors.contains("with no fault"), "{errors}");
}
