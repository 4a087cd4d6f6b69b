//! Machines as operators have them: their limits, mounts, variables and networks.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use stayput::prelude::*;

use crate::harness::{Cluster, Machine, Process, assert_has, program_line};
use crate::support::{skip, skip_on_this_machine};

#[derive(Default)]
struct Echo;

#[stayput::actor]
impl Echo {
    fn make(&self, len_bytes: usize) -> stayput::Result<Tensor> {
        Ok(Tensor::full(&[len_bytes], 7u8)?)
    }
}

program! {
    async fn exchanges() {
        let exchange = async { Echo::spawn().await?.make(100_000).await };
        println!("exchanged: {:?}", exchange.await.map(|it| it.numel()).map_err(|it| it.to_string()));
    }
}

fn assert_exchanges(driver: &mut Process) {
    assert_eq!(driver.value_of("exchanged:"), "Ok(100000)");
    driver.succeeds();
}

/// The words that run a command after a shell script.
fn after(script: &str) -> Vec<String> {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; set -e; {script}; exec \"$@\"");
    ["sh", "-c", &script, "sh"].map(String::from).into()
}

/// The same in namespaces of its own, if those can be made.
fn unshared(script: &str) -> Option<Vec<String>> {
    let unshare = ["unshare", "--map-root-user", "--net", "--mount"].map(String::from);
    let words = [&unshare[..], &after(&format!("ip link set lo up; {script}"))].concat();
    let works = Command::new(&words[0]).args(&words[1..]).arg("true").status();
    if !works.is_ok_and(|status| status.success()) {
        skip("it needs network and mount namespaces, and ip");
        return None;
    }
    Some(words)
}

program! {
    async fn exchanges_much() {
        let echo = Echo::spawn().await.unwrap();
        let kept = stayput::try_join_all([20 << 20; 3].map(|len: usize| echo.make(len))).await;
        assert_eq!(kept.unwrap().len(), 3);
        println!("refused: {}", echo.make(40 << 20).await.unwrap_err());
    }
}

#[test]
fn under_a_limit_on_file_sizes_only_a_larger_tensor_is_refused() {
    let machine = Machine::new();
    let words = ["prlimit", "--fsize=33554432"].map(String::from);
    let words = [&words[..], &program_line("machines::exchanges_much")].concat();
    assert_has(&Process::start(&mut machine.program(&words)).succeeds(), "ulimit -f");
}

program! {
    async fn meets_many() {
        let mut kept = Vec::new();
        for _ in 0..20 {
            let echo = Echo::spawn().await.unwrap();
            kept.push((echo.make(100_000).fetch().transport("shm").await.unwrap(), echo));
        }
    }
}

#[test]
fn a_low_soft_limit_on_open_files_does_not_stop_a_driver() {
    let cluster = Cluster::start(&[]);
    let mut run = cluster.wrapped(&after("ulimit -S -n 64"), &["run"]);
    Process::start(run.args(program_line("machines::meets_many"))).succeeds();
}

#[test]
fn a_state_folder_that_runs_nothing_is_named() {
    let machine = Machine::new();
    let folder = machine.state_dir();
    fs::create_dir_all(&folder).unwrap();
    let Some(words) = unshared(&format!("mount -t tmpfs -o noexec tmpfs {folder:?}")) else {
        return;
    };
    let mut start = machine.wrapped(&words, &["start", "--head", "--"]);
    let said = Process::start(start.args(program_line("machines::exchanges"))).succeeds();
    assert_has(&said, folder.to_str().unwrap());
    assert_has(&said, "noexec");
}

#[test]
fn a_damaged_binary_is_fetched_again() {
    let cluster = Cluster::start(&[]);
    assert_exchanges(&mut cluster.run(&[], "machines::exchanges"));
    for part in ["head", "node"] {
        let folder = cluster.state_dir().join(part).join("programs-v1");
        let path = folder.read_dir().unwrap().next().unwrap().unwrap().path();
        let file = crate::harness::until("nothing runs it", || {
            fs::File::options().write(true).open(&path).ok()
        });
        file.write_all_at(b"damaged", 0).unwrap();
    }
    assert_exchanges(&mut cluster.run(&[], "machines::exchanges"));
}

#[test]
fn start_refuses_settings_that_no_worker_could_use() {
    let machine = Machine::new();
    for (flag, value) in
        [("--transport", "pigeon"), ("--net-devices", "wire9"), ("--spill-dir", "nowhere")]
    {
        assert_has(&machine.error(&["start", "--head", flag, value]), value);
    }
}

#[test]
fn the_variables_of_a_kubernetes_service_are_no_settings() {
    let machine = Machine::new();
    let mut program = machine.alone("machines::exchanges");
    program.env("STAYPUT_PORT", "tcp://10.96.0.7:7463").env("STAYPUT_SERVICE_PORT", "7463");
    assert_exchanges(&mut Process::start(&mut program));
}

#[test]
fn a_program_runs_alone_where_there_is_no_ipv4() {
    let Some(words) = unshared("ip addr del 127.0.0.1/8 dev lo") else { return };
    let (machine, line) = (Machine::new(), program_line("machines::exchanges"));
    assert_exchanges(&mut Process::start(&mut machine.program(&[&words[..], &line].concat())));
}

#[test]
fn a_head_on_every_interface_is_known_by_that_of_the_default_route() {
    let script = "ip link add docker0 type veth peer name wire; \
        ip addr add 172.17.0.1/16 dev docker0; ip addr add 10.7.0.5/24 dev wire; \
        ip link set docker0 up; ip link set wire up; ip route add default via 10.7.0.1; \
        until ip link show wire | grep -q 'state UP'; do :; done";
    let Some(words) = unshared(script) else { return };
    let machine = Machine::new();
    let args = ["start", "--head", "--block", "--json", "--host", "0.0.0.0"];
    let mut head = Process::start(&mut machine.wrapped(&words, &args));
    assert_has(head.joined()["address"].as_str().unwrap(), "10.7.0.5:");
}

#[test]
fn under_any_limit_on_threads_it_works_or_names_the_limit() {
    if !rustix::process::geteuid().is_root() {
        return skip_on_this_machine("only root can become a user who has no other processes");
    }
    let (machine, mut line) = (Machine::new(), program_line("machines::exchanges"));
    let copy = machine.path("program");
    assert!(Command::new("cp").arg(&line[0]).arg(&copy).status().unwrap().success());
    fs::set_permissions(machine.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    line[0] = copy.to_str().unwrap().into();
    let works_under = |limit: &u32| {
        let words = [&["prlimit".into(), format!("--nproc={limit}")][..], &line].concat();
        let mut program = machine.program(&words);
        program.env("STAYPUT_TRANSPORT", "stream").env("TOKIO_WORKER_THREADS", "2");
        // A user for each, since the last one's processes may not have been reaped.
        let mut program =
            Process::start(program.uid((1 << 30) + (std::process::id() << 7) + limit));
        program.wait();
        let said = program.stdout() + &program.stderr();
        // The harness's way to say that it cannot start is a panic.
        assert_eq!(said.matches("panicked").count(), said.matches("stayput: cannot start").count());
        assert!(said.contains("Ok(100000)") || said.contains("ulimit -u"), "under {limit}");
        said.contains("Ok(100000)")
    };
    assert!((3..100).find(works_under) > Some(3));
}
