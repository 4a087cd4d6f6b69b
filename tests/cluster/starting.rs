//! `start`, `run`, `status` and `stop`, and each way in which a start can fail.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};
use stayput_transports::link::Secret;
use tokio_rustls::rustls::{ServerConnection, StreamOwned};

use crate::harness::{Cluster, Machine, Process, assert_has, column, until, vacant_address};
use crate::support::is_running;

const SECRET: &str = "sixteen characters or more";

fn pid(report: &Value) -> u32 {
    report["pid"].as_u64().unwrap() as u32
}

#[test]
fn a_cluster_starts_in_the_background_is_found_with_no_address_and_stops() {
    let machine = Machine::new();
    let head = machine.json(&["start", "--head", "--cpus", "2", "--secret-file", "elsewhere"]);
    let address = head["address"].as_str().unwrap();
    let flags =
        ["--cpus", "0.5", "--resources", "licence=3", "--labels", "rack=a", "--labels", "row=b"];
    let said =
        machine
            .ok(&[&["start", "--address", address, "--secret-file", "elsewhere"], &flags[..]]
                .concat());

    // Both have this machine's name.
    let second = format!("{}-2", head["node"].as_str().unwrap());
    assert_has(&said, &format!("stayput stop --node {second}"));
    let status = machine.json(&["status"]);
    assert_eq!(status["nodes"][1]["name"], *second);
    assert_eq!(status["nodes"][1]["labels"], json!({ "rack": "a", "row": "b" }));
    assert_eq!(status["resources"]["cpu"], json!({ "used": 0.0, "total": 2.5 }));
    assert_has(&machine.ok(&["status"]), "0/2.5 cpu, 0/3 licence");
    assert_has(&fs::read_to_string(head["log_file"].as_str().unwrap()).unwrap(), "has joined");

    assert_has(&machine.error(&["stop", "--node", "nobody"]), "there is no node \"nobody\"");
    machine.ok(&["stop", "--node", &second]);
    assert_eq!(machine.list(&["nodes"]).len(), 1);
    let third = machine.json(&["start", "--address", address, "--secret-file", "elsewhere"]);
    assert_has(&machine.ok(&["stop"]), "Stopped the cluster");
    assert!(!is_running(pid(&head)) && !is_running(pid(&third)));
}

#[test]
fn a_head_says_how_to_join_and_stop_and_outlives_its_own_node() {
    let (machine, address) = (Machine::new(), vacant_address());
    let (host, port) = (address.ip().to_string(), address.port().to_string());
    let start = ["start", "--head", "--host", &host, "--port", &port, "--node-name", "own"];
    let said = machine.ok(&start);
    assert_has(&said, &format!("stayput start --address {address}"));
    assert_has(&said, machine.secret_file().to_str().unwrap());
    assert!(!said.contains(fs::read_to_string(machine.secret_file()).unwrap().trim()));

    machine.ok(&["stop", "--node", "own"]);
    assert_has(&machine.ok(&["status"]), "0 nodes");
    machine.ok(&["stop"]);
    assert_has(&machine.error(&["status"]), &format!("no head answers at {address}"));
    assert_has(&machine.error(&["stop"]), "no head answers");
    // Its port is free at once.
    machine.ok(&start);
}

#[test]
fn a_node_that_starts_before_the_head_waits_and_joins() {
    let (machine, address) = (Machine::new().with_secret(SECRET), vacant_address());
    let node = machine.json(&["start", "--address", &address.to_string(), "--node-name", "early"]);
    assert_eq!(node["state"], "waiting");
    assert_has(node["reason"].as_str().unwrap(), "no head answers");

    let (host, port) = (address.ip().to_string(), address.port().to_string());
    machine.ok(&["start", "--head", "--host", &host, "--port", &port]);
    machine.ok(&["run", "--nodes", "2", "true"]);
    assert!(column(&machine.list(&["nodes"]), "name").contains(&"early".into()));
}

#[test]
fn nodes_stop_with_no_head_and_a_stale_record_harms_no_other_process() {
    let machine = Machine::new().with_secret(SECRET);
    let (here, there) = (vacant_address().to_string(), vacant_address().to_string());
    let [first, second, other] =
        [&here, &here, &there].map(|at| machine.json(&["start", "--address", at]));
    assert_has(
        &machine.error(&["start", "--address", &here, "--block", "--timeout", "0.1"]),
        "no head has answered",
    );

    // As if the second had died, and its pid had gone to another process.
    let mut bystander = Process::start(&mut Command::new("cat"));
    let folder =
        machine.state_dir().join("machines-v1").read_dir().unwrap().next().unwrap().unwrap().path();
    let records = folder.join("daemons").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let read = |path: &Path| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
    let mut stale =
        records.map(|path| read(&path)).find(|it| it["identity"]["pid"] == second["pid"]).unwrap();
    stale["identity"]["pid"] = bystander.pid().into();
    stale["identity"]["started_at"] = 1.into();
    fs::write(folder.join("daemons/stale.json"), stale.to_string()).unwrap();
    fs::write(folder.join("daemons/garbage.json"), "{").unwrap();

    assert_has(&machine.ok(&["stop"]), "2 nodes on this machine");
    assert_eq!([&first, &second, &other].map(|node| is_running(pid(node))), [false, false, true]);
    assert_has(&machine.error(&["stop"]), "stop --local");
    fs::write(folder.join("last-head.json"), "[").unwrap();
    machine.ok(&["stop", "--local"]);
    assert!(!is_running(pid(&other)) && bystander.is_running());
}

#[test]
fn a_signal_stops_a_node_or_a_whole_cluster_with_no_store_cleanly() {
    let mut cluster = Cluster::start(&["--store", "false"]);
    cluster.add_node(&["--node-name", "a"]);
    cluster.add_node(&["--node-name", "b"]);
    cluster.nodes[0].signal(Signal::INT);
    cluster.nodes[0].succeeds();
    until("it has left", || {
        (column(&cluster.list(&["nodes"]), "name") == ["head", "b"]).then_some(())
    });
    cluster.head.signal(Signal::TERM);
    cluster.head.succeeds();
    cluster.nodes[1].succeeds();
}

#[test]
fn a_wrong_secret_is_refused_and_logged() {
    let (mut cluster, stranger) = (Cluster::start(&[]), Machine::new());
    let join = ["start", "--address", &cluster.address];
    assert_has(&stranger.error(&join), "cannot read the cluster's secret");
    let stranger = stranger.with_secret(SECRET);
    assert_has(&stranger.error(&join), "has another secret");
    assert_has(&stranger.error(&["stop", "--address", &cluster.address]), "has another secret");
    assert_has(&cluster.head.line_with("refused"), "did not prove the cluster's secret");
    assert_eq!(cluster.list(&["nodes"]).len(), 1);
}

#[test]
fn a_port_in_use_is_an_error_that_says_so() {
    let (machine, [tcp, udp]) = (Machine::new(), [vacant_address(), vacant_address()]);
    let _taken = (TcpListener::bind(tcp).unwrap(), UdpSocket::bind(udp).unwrap());
    for address in [tcp, udp] {
        let (host, port) = (address.ip().to_string(), address.port().to_string());
        let error = machine.error(&["start", "--head", "--host", &host, "--port", &port]);
        assert_has(&error, &format!("port {port} of {host} is in use"));
    }
}

#[test]
fn a_head_that_only_tcp_reaches_is_an_error_that_says_so() {
    let (cluster, address) = (Cluster::start(&[]), vacant_address());
    let (relay, _deaf) = (TcpListener::bind(address).unwrap(), UdpSocket::bind(address).unwrap());
    let head = TcpStream::connect(&cluster.address).unwrap();
    std::thread::spawn(move || {
        let (node, _) = relay.accept().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &node, &mut &head));
            scope.spawn(|| std::io::copy(&mut &head, &mut &node));
        });
    });
    assert_has(&cluster.error(&["start", "--address", &address.to_string()]), "not over UDP");
}

#[test]
fn a_head_of_another_protocol_version_is_an_error_that_says_so() {
    let (machine, address) = (Machine::new().with_secret(SECRET), vacant_address());
    let listener = TcpListener::bind(address).unwrap();
    let (tls, _) = Secret::from_text(SECRET.as_bytes()).tls(b"stayput-head").unwrap();
    std::thread::spawn(move || {
        let server = ServerConnection::new(tls.into()).unwrap();
        let mut stream = StreamOwned::new(server, listener.accept().unwrap().0);
        // The frame's length, version 99, and the release's name after its length.
        stream.write_all(b"\0\0\0\x07\x63\x059.9.9").unwrap();
        let _ = stream.read_to_end(&mut Vec::new());
    });
    let error = machine.error(&["start", "--address", &address.to_string()]);
    assert_has(&error, "it speaks protocol version 99 (Stayput 9.9.9)");
}

#[test]
fn run_becomes_the_program_with_the_way_to_the_cluster() {
    let mut cluster = Cluster::start(&[]);
    let script =
        "echo $$ $STAYPUT_ADDRESS $STAYPUT_SECRET_FILE $STAYPUT_NAMESPACE $STAYPUT_LINK $1; exit 7";
    let flags = ["run", "--nodes", "2", "--namespace", "mine", "--link", "quic"];
    let mut run = cluster.spawn(&[&flags[..], &["sh", "-c", script, "sh", "--nodes"]].concat());
    run.line_with("1 of 2 nodes");
    assert_has(
        &cluster.error(&["run", "--nodes", "2", "--timeout", "0.1", "true"]),
        "only 1 of 2 nodes: head",
    );
    cluster.add_node(&[]);
    assert_eq!(run.wait().code(), Some(7));
    let secret = cluster.secret_file();
    let expected =
        format!("{} {} {} mine quic --nodes\n", run.pid(), cluster.address, secret.display());
    assert_eq!(run.stdout(), expected);

    fs::write(cluster.path("my-app"), "").unwrap();
    assert_has(&cluster.error(&["run", "my-app"]), "write ./my-app");
    assert_has(&cluster.error(&["run", "./my-app"]), "cannot run \"./my-app\"");
}

#[test]
fn a_mistake_names_its_fix() {
    let machine = Machine::new();
    for (args, fix) in [
        (&["staus"][..], "status"),
        (&["list", "actor"], "actors"),
        (&["start", "--head", "--node-nmae", "a"], "--node-name"),
        (&["start", "--head", "--cpus", "-1"], "--cpus is \"-1\"; set it to"),
        (&["start", "--head", "--address", "127.0.0.1:1"], "cannot be used with"),
        (&["start", "--address", "127.0.0.1:1", "--", "true"], "only a head runs a program"),
        (&["start"], "give --head"),
        (&["status", "--cpus", "1"], "unexpected argument"),
        (&["memory", "--timeout", "NaN"], "give seconds"),
        (&["why", "ObjectRef(weights)"], "no object's id"),
        (&["kill"], "<ACTOR>"),
    ] {
        assert_has(&machine.error(args), fix);
    }
    let mut mistyped = Process::start(machine.command(&["run", "true"]).env("STAYPUT_ADRESS", "a"));
    mistyped.succeeds();
    assert_has(&mistyped.stderr(), "the nearest is STAYPUT_ADDRESS");
    assert_has(&machine.ok(&["--help"]), "doctor");
}

#[test]
fn a_closed_pipe_is_no_error() {
    let cluster = Cluster::start(&[]);
    for args in
        [&["status"][..], &["list", "nodes", "--json"], &["memory"], &["timeline", "-o", "-"]]
    {
        let (_, closed) = std::io::pipe().unwrap();
        let output = cluster.command(args).stdout(closed).stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}
