//! One `stayput start` on each node, under Slurm and torchrun, and under the variables that they set.

use std::net::SocketAddr;
use std::process::Command;

use rustix::process::Signal;

use crate::harness::{Machine, Process, assert_has, program_line, vacant_address};
use crate::support::{skip, skip_on_this_machine};

const STAYPUT: &str = env!("CARGO_BIN_EXE_stayput");

fn launch(
    machine: &Machine,
    head: SocketAddr,
    variables: &[(&str, &str)],
    args: &[&str],
) -> Process {
    let mut command = machine.command(&[&["start"], args].concat());
    Process::start(
        command.env("STAYPUT_PORT", head.port().to_string()).envs(variables.iter().copied()),
    )
}

#[test]
fn under_slurm_the_first_node_runs_the_program_once_all_have_come() {
    let (machine, head) = (Machine::new(), vacant_address());
    let list = format!("{},gpu[1-2]", head.ip());
    let script = format!("{STAYPUT} list nodes --json; exit 7");
    let start = |node, task| {
        let variables =
            [("SLURM_JOB_NODELIST", &*list), ("SLURM_NODEID", node), ("SLURM_LOCALID", task)];
        launch(&machine, head, &variables, &["--", "sh", "-c", &script])
    };
    let mut early = start("1", "0");
    early.line_with("waiting for the head to make the secret");
    let mut first = start("0", "0");
    first.line_with("2 of 3 nodes");
    assert_eq!(start("0", "1").succeeds(), "");
    let mut late = start("2", "0");

    assert_eq!(first.wait().code(), Some(7));
    assert_eq!(serde_json::from_str::<Vec<serde_json::Value>>(&first.stdout()).unwrap().len(), 3);
    assert!(!early.succeeds().contains('[') && !late.succeeds().contains('['));
}

#[test]
fn under_torchrun_the_cluster_stays_until_it_is_stopped() {
    let (machine, head) = (Machine::new(), vacant_address());
    let master = head.ip().to_string();
    let start = |rank, local_rank| {
        let job = [("MASTER_ADDR", &*master), ("WORLD_SIZE", "4"), ("LOCAL_WORLD_SIZE", "2")];
        let own = [("GROUP_RANK", rank), ("LOCAL_RANK", local_rank)];
        launch(&machine, head, &[&job[..], &own].concat(), &["--json"])
    };
    let mut ranks = [start("0", "0"), start("1", "0")];
    start("1", "1").succeeds();
    for rank in &mut ranks {
        assert_eq!(rank.joined()["address"], head.to_string());
    }
    assert_eq!(machine.list(&["nodes"]).len(), 2);
    machine.ok(&["stop"]);
    ranks.iter_mut().for_each(|rank| drop(rank.succeeds()));
}

#[test]
fn a_launch_that_cannot_work_is_an_error() {
    let (machine, head) = (Machine::new(), vacant_address());
    let list = format!("{},gpu1", head.ip());
    let fails = |node, args: &[&str]| {
        launch(&machine, head, &[("SLURM_JOB_NODELIST", &list), ("SLURM_NODEID", node)], args)
            .fails()
    };
    assert_has(&fails("1", &["--timeout", "0.1"]), "no secret has come");
    assert_has(&fails("2", &[]), "ranks count from 0");
    assert_has(&fails("0", &["--port", "0"]), "must know the head's port");
    assert_has(&fails("0", &["--timeout", "0.1", "--", "true"]), "of 2 nodes");
    assert_has(&fails("0", &["--nodes", "1", "--", "./missing"]), "cannot run");
}

#[test]
fn a_signal_reaches_the_program_and_its_status_is_the_heads() {
    let machine = Machine::new();
    let mut head = machine.spawn(&["start", "--head", "--", "sh", "-c", "echo running; exec cat"]);
    head.line_with("running");
    head.signal(Signal::TERM);
    crate::harness::until("it ends", || (!head.is_running()).then_some(()));
    assert_eq!(head.wait().code(), Some(128 + 15));
}

#[test]
fn two_jobs_that_share_a_first_node_never_meet() {
    let (machine, head) = (Machine::new(), vacant_address());
    let start = |job: u16, node: &str, args: &[&str]| {
        let mut command = machine.command(&[&["start", "--json"], args].concat());
        command.env_remove("STAYPUT_PORT").env("SLURM_JOB_ID", job.to_string());
        command.env("SLURM_JOB_NODELIST", format!("{},b", head.ip())).env("SLURM_NODEID", node);
        Process::start(&mut command)
    };
    // Their ports are past those that `vacant_address` gives.
    let mut jobs = [7000, 7001].map(|job| ["0", "1"].map(|node| start(job, node, &[])));
    let addresses = jobs.each_mut().map(|[head, node]| {
        assert_eq!(head.joined()["address"], node.joined()["address"]);
        head.joined()["address"].as_str().unwrap().to_owned()
    });
    assert_ne!(addresses[0], addresses[1]);
    let port = addresses[0].rsplit_once(':').unwrap().1;
    assert_has(&start(7002, "1", &["--port", port]).fails(), "is not that of Slurm's job 7002");
}

/// What the script `two-hosts` prints.
fn on_two_hosts(launcher: &str, args: &[String]) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/two-hosts");
    let machine = Machine::new();
    // It is many steps, and so has longer than one wait.
    let mut command =
        machine.program(&["timeout", "--signal=KILL", "600", script, launcher, STAYPUT]);
    let output = command.args(args).output().unwrap();
    let [said, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    eprintln!("{said}{errors}");
    assert!(output.status.success(), "{}", output.status);
    said.into_owned()
}

#[test]
fn under_a_real_slurm_jobs_keep_apart_have_all_their_gpus_and_outlast_a_warning() {
    if !rustix::process::geteuid().is_root() {
        return skip_on_this_machine("Slurm's daemons need root");
    } else if Command::new("srun").arg("--usage").env("SLURM_CONF", "/dev/null").output().is_err() {
        return skip("it needs Debian's slurmctld, slurmd, slurm-client and munge");
    }
    let said = on_two_hosts("slurm", &program_line("preemption::saves"));
    for job in [1, 2] {
        assert_eq!(said.matches(&format!("job {job}: node ")).count(), 2);
        assert_has(&said, &format!("job {job}: b to a: stream"));
    }
    let nodes = said.lines().find_map(|line| line.strip_prefix("with a GPU each: ["));
    assert_eq!(nodes.unwrap().matches(r#""state":"ready""#).count(), 4);
    assert_has(&said, "USR1: saved: true");
    assert_has(&said, "TERM: saved: true");
}

#[test]
fn under_a_real_torchrun_two_hosts_make_one_cluster() {
    let python = std::env::var("STAYPUT_TEST_PYTHON").unwrap_or("python3".into());
    let imported = Machine::new().program(&[&python, "-c", "import torch"]).output();
    if !imported.is_ok_and(|it| it.status.success()) {
        return skip("it needs PyTorch, in python3 or in STAYPUT_TEST_PYTHON");
    }
    let said = on_two_hosts("torchrun", &[python]);
    assert_eq!(said.lines().filter(|line| line.starts_with("node ")).count(), 2);
    assert_has(&said, "b to a: stream");
}
