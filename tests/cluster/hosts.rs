//! Three nodes that only a network joins: each in a network namespace of its own, or, where this
//! user may make none, on a loopback address and in a memory domain of its own.

#[path = "../support/model.rs"]
mod model;

use std::process::Command;
use std::time::Duration;

use model::Model;
use stayput::collective::{Group, ReduceOp};
use stayput::prelude::*;
use stayput::{Gang, Packing};

use crate::harness::{Machine, Process, assert_has, hear, program_line};
use crate::support::{has_nixl, skip};

const NAMES: [&str; 3] = ["a", "b", "c"];
const PORTS: std::ops::RangeInclusive<u16> = 22000..=22999;

/// The processes that hold the namespaces: one for each host, then the switch.
struct Network(Vec<Process>);

fn in_namespace_of(holder: &Process) -> Command {
    let mut command = Command::new("nsenter");
    command.args([
        "--user",
        "--net",
        "--mount",
        "--wd=.",
        "--preserve-credentials",
        "--target",
        &holder.pid().to_string(),
    ]);
    command
}

/// Runs lines of `ip` commands.
fn ip(holder: &Process, lines: &str) -> bool {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; echo '{lines}' | ip -batch -");
    in_namespace_of(holder)
        .args(["sh", "-c", &script])
        .status()
        .is_ok_and(|status| status.success())
}

impl Network {
    /// Each host has an IPv4 and an IPv6 address on the switch, and another that leads nowhere.
    fn make() -> Option<Self> {
        // UCX looks for interfaces in /sys, which shows the namespace of whoever mounted it.
        let hold = "mount -t sysfs sysfs /sys && echo held && exec cat";
        let unshare = ["unshare", "--net", "--mount", "sh", "-c", hold];
        let can = Command::new("unshare").arg("--map-root-user").args(&unshare[1..]).output();
        can.ok().filter(|output| output.status.success())?;
        let mut switch =
            Process::start(Command::new("unshare").arg("--map-root-user").args(&unshare[1..]));
        switch.line_with("held");
        ip(&switch, "link add switch type bridge\nlink set switch up").then_some(())?;
        let mut holders = Vec::new();
        for n in 1..=NAMES.len() {
            let mut host = Process::start(in_namespace_of(&switch).args(unshare));
            host.line_with("held");
            let cable = format!(
                "link add port{n} type veth peer name wire netns {}\nlink set port{n} master switch up",
                host.pid()
            );
            let addresses = format!(
                "link set lo up\nlink add spare type veth peer name loose\naddr add 10.9.{n}.1/24 dev spare\n\
                 link set spare up\nlink set loose up\naddr add 10.7.0.{n}/24 dev wire\n\
                 addr add fd07::{n}/64 dev wire nodad\nlink set wire up"
            );
            (ip(&switch, &cable) && ip(&host, &addresses)).then_some(())?;
            holders.push(host);
        }
        holders.push(switch);
        Some(Self(holders))
    }
}

pub struct Hosts {
    nodes: Vec<Process>,
    machines: Vec<Machine>,
    network: Option<Network>,
    pub address: String,
}

fn machines() -> Vec<Machine> {
    NAMES.map(|_| Machine::new().with_secret("a secret for three hosts")).into()
}

impl Hosts {
    pub const SWITCH: usize = NAMES.len();

    /// Namespaces on which nothing runs yet, or else the test is said to be skipped.
    pub fn idle() -> Option<Self> {
        let Some(network) = Network::make() else {
            skip("no network namespace can be made");
            return None;
        };
        let (nodes, address) = Default::default();
        Some(Self { nodes, machines: machines(), network: Some(network), address })
    }

    pub fn start_head(&mut self, host: usize, flags: &[&str]) -> Process {
        let args = ["start", "--head", "--block", "--json", "--host", "wire", "--port", "7463"];
        let mut head = Process::start(&mut self.command(host, &[&args, flags].concat()));
        self.address = head.joined()["address"].as_str().unwrap().to_owned();
        head
    }

    /// Runs a script in the namespaces of a host, or of the switch.
    pub fn shell(&self, host: usize, script: &str) {
        let Network(holders) = self.network.as_ref().expect("they are namespaces");
        let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
        Process::start(in_namespace_of(&holders[host]).args(["sh", "-c", &script])).succeeds();
    }

    /// With `six` it is over IPv6. The head binds every interface, and advertises one. In a
    /// variable, `{host}` stands for the number of the host.
    pub fn start(six: bool, variables: &[(&str, &str)]) -> Self {
        let network = Network::make();
        if network.is_none() {
            skip("no network namespace can be made, so neither ports nor IPv6 are checked");
        }
        let machines = machines();
        let mut hosts = Self { nodes: Vec::new(), machines, network, address: String::new() };
        let ports = format!("{}-{}", PORTS.start(), PORTS.end());
        for (n, name) in NAMES.into_iter().enumerate() {
            let loopback = format!("127.0.0.{}", n + 1);
            let mut args =
                vec!["start", "--block", "--json", "--node-name", name, "--ports", &ports];
            args.extend(if n == 0 { vec!["--head"] } else { vec!["--address", &hosts.address] });
            args.extend(match (&hosts.network, n, six) {
                (None, ..) => vec!["--host", &loopback, "--memory-domain", name],
                (_, 0, false) => vec!["--host", "0.0.0.0", "--advertise", "10.7.0.1"],
                (_, 0, true) => vec!["--host", "::", "--advertise", "fd07::1"],
                (_, 1, false) => vec!["--host", "wire"],
                _ => vec![],
            });
            let own =
                variables.iter().map(|(name, it)| (name, it.replace("{host}", &n.to_string())));
            let mut node = Process::start(hosts.command(n, &args).envs(own));
            let report = node.joined();
            if n == 0 {
                hosts.address = report["address"].as_str().unwrap().to_owned();
            }
            hosts.nodes.push(node);
        }
        hosts
    }

    pub fn command(&self, host: usize, args: &[&str]) -> Command {
        let plain = self.machines[host].command(args);
        let Some(Network(holders)) = &self.network else { return plain };
        let mut command = in_namespace_of(&holders[host]);
        command
            .arg(plain.get_program())
            .args(plain.get_args())
            .current_dir(plain.get_current_dir().unwrap());
        command.env_clear().envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command
    }

    /// Whether the hosts are namespaces. If not, the test has been said to be skipped.
    pub fn has_network(&self) -> bool {
        self.network.is_some()
    }

    pub fn head(&self) -> &Process {
        &self.nodes[0]
    }

    /// After `delay`, takes a host's port on the switch down for `time`.
    pub fn pull_cable(&self, host: usize, delay: Duration, time: Duration) {
        let Network(holders) = self.network.as_ref().expect("only namespaces have cables");
        let (port, delay, time) = (host + 1, delay.as_secs_f64(), time.as_secs_f64());
        // One `ip` does both, so that a busy machine does not lengthen the outage by starting another.
        let script = format!(
            "PATH=$PATH:/usr/sbin:/sbin; (sleep {delay}; echo link set port{port} down; \
             sleep {time}; echo link set port{port} up) | ip -batch -"
        );
        let switch = holders.last().unwrap();
        assert!(in_namespace_of(switch).args(["sh", "-c", &script]).status().unwrap().success());
    }

    /// Starts a [`program!`] on the last host, with these flags of `stayput run`.
    pub fn run(&self, flags: &[&str], path: &str) -> Process {
        let mut run = self.command(2, &[&["run", "--address", &self.address], flags].concat());
        Process::start(run.args(program_line(path)))
    }

    /// Runs the main job, and returns its driver once the weights are there.
    fn sync(&self, transport: &str) -> Process {
        let mut driver = self.run(&[], "hosts::main_job");
        driver.send(transport);
        driver.line_with("synced");
        driver
    }
}

#[derive(Default)]
struct Inspector;

#[stayput::actor]
impl Inspector {
    fn sum_of_ones(&self) -> stayput::Result<Tensor> {
        Ok(Group::current()?.all_reduce(&Tensor::full(&[100_000], 1f32)?, ReduceOp::Sum).wait()?)
    }

    /// Checks a broadcast and a reduce, and gives how many copies of a tensor it sent or got in each.
    async fn copies_moved(&self) -> stayput::Result<[f64; 2]> {
        let group = Group::current()?;
        let ramp = |factor| Tensor::from_fn(&[7, 50_001], |i| (i * factor) as f32);
        let (rank, own) = (group.rank()?, ramp(group.rank()? + 1)?);
        let moved = async || {
            group.barrier().await?;
            let moved = stayput::local_store_stats().await?.moved.into_values();
            let both =
                moved.fold((0, 0), |sum, it| (sum.0 + it.sent_bytes, sum.1 + it.received_bytes));
            group.barrier().await?;
            stayput::Result::<_>::Ok(both)
        };
        let small = Tensor::full(&[3, 5], rank as f32 + 1.0)?;
        assert_eq!(group.all_reduce(&small, ReduceOp::Sum).await?, Tensor::full(&[3, 5], 6f32)?);
        let before = moved().await?;
        assert!(group.broadcast(&own, 1).await? == ramp(2)?);
        let between = moved().await?;
        let sum = group.reduce(&own, ReduceOp::Sum, 2).await?;
        assert!(sum == (rank == 2).then_some(ramp(6)?));
        let bytes = [between.0 - before.0, moved().await?.1 - between.1];
        Ok(bytes.map(|bytes| bytes as f64 / own.len_bytes() as f64))
    }
}

/// Whether a process has mapped host arenas of another's, which are read-only.
fn has_views(pid: u32) -> bool {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    maps.lines().any(|line| line.contains("stayput-arena") && line.contains("r--s"))
}

program! {
    async fn main_job() {
        let transport = hear().await;
        let trainer = Model::spawn().on_node("a").await.unwrap();
        let mut generators = Vec::new();
        for node in ["b", "c"] {
            let generator = Model::spawn().on_node(node).transport(&transport).await.unwrap();
            assert_eq!(generator.load(trainer.weights(0usize), 0usize).await, Ok(true));
            generators.push(generator);
        }
        for generator in &generators {
            assert_eq!(generator.load(trainer.weights(1usize), 1usize).await, Ok(true));
            let stats = stayput::store_stats(generator).await.unwrap();
            assert!(!has_views(stats.pid) && stats.link_quic_bytes >= stats.link_sent_bytes / 4);
            println!("{} by {:?}", stats.node.unwrap(), Vec::from_iter(stats.moved.into_keys()));
        }
        let gang = Gang::spawn(3, |_| Inspector::spawn().transport(&transport));
        let gang = gang.packing(Packing::StrictSpread).await.unwrap();
        // A root that dealt with each rank whole would move two.
        let copies = gang.all(InspectorHandle::copies_moved).await.unwrap();
        assert!(copies.as_flattened().iter().all(|&it| it < 1.5), "{copies:?}");
        let sums = gang.all(InspectorHandle::sum_of_ones).await;
        assert_eq!(sums.unwrap(), vec![Tensor::full(&[100_000], 3f32).unwrap(); 3]);
        println!("synced");
        hear().await;
    }
}

#[test]
fn the_main_job_runs_across_three_hosts_by_stream_within_their_ports() {
    let library = std::env::var("STAYPUT_NIXL_LIBRARY").unwrap_or_default();
    let hosts = Hosts::start(false, &[("STAYPUT_NIXL_LIBRARY", &library)]);
    let mut driver = hosts.sync("auto");
    if let Some(Network(holders)) = &hosts.network {
        // Host b has a node, whose connections are outgoing, and workers.
        let listening = |table: &str, state: &str| -> Vec<u16> {
            let rows =
                std::fs::read_to_string(format!("/proc/{}/net/{table}", holders[1].pid())).unwrap();
            let rows = rows.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
            let port = |row: Vec<&str>| {
                u16::from_str_radix(row[1].split_once(':').unwrap().1, 16).unwrap()
            };
            rows.filter(|row| row[3] == state).map(port).collect()
        };
        for ports in [listening("tcp", "0A"), listening("udp", "07")] {
            assert!(
                !ports.is_empty() && ports.iter().all(|port| PORTS.contains(port)),
                "{ports:?}"
            );
        }
    }
    assert_has(&driver.succeeds(), "b by [\"stream\"]\nc by [\"stream\"]");
}

#[test]
fn it_runs_over_ipv6_with_encryption_off() {
    let hosts =
        Hosts::start(true, &[("STAYPUT_ENCRYPT", "false"), ("STAYPUT_NIXL_LIBRARY", "/nowhere")]);
    assert_has(&hosts.sync("stream").succeeds(), "b by [\"stream\"]\nc by [\"stream\"]");
}

#[test]
fn it_runs_by_nixl() {
    if !has_nixl() {
        return;
    }
    // UCX would find that the hosts are one machine, and share memory.
    let library = std::env::var("STAYPUT_NIXL_LIBRARY").unwrap_or_default();
    let hosts = Hosts::start(false, &[("UCX_TLS", "tcp"), ("STAYPUT_NIXL_LIBRARY", &library)]);
    assert_has(&hosts.sync("nixl").succeeds(), "b by [\"nixl\"]\nc by [\"nixl\"]");
}
