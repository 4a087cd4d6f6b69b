//! Real heads, nodes and drivers, on loopback and in temporary folders. All are killed on drop.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{PATIENCE, signal};

/// Defines a driver's `main`, which [`Machine::run`] runs by its path, as in `"jobs::trains"`.
///
/// The driver is this test binary. It talks to its test by printing, and by [`hear`].
macro_rules! program {
    (async fn $name:ident() $body:block) => {
        #[test]
        #[ignore = "a program that other tests run"]
        fn $name() {
            if std::env::var_os("STAYPUT_TEST_PROGRAM").is_some() {
                let path = concat!(module_path!(), "::", stringify!($name));
                stayput::__generated::run_test_as_main(path, async || $body);
            }
        }
    };
}

/// In a program: the next line that its test [sends](Process::send), or nothing once that is over.
pub async fn hear() -> String {
    let read = || std::io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    tokio::task::spawn_blocking(read).await.unwrap()
}

/// The command line that runs a [`program!`].
pub fn program_line(path: &str) -> [String; 6] {
    let binary = std::env::current_exe().unwrap();
    [binary.to_str().unwrap(), path, "--exact", "--ignored", "--nocapture", "--quiet"]
        .map(String::from)
}

/// Waits until `find` finds something.
#[track_caller]
pub fn until<T>(what: &str, mut find: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = find() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// An address that nothing listens at, for a head whose address must be known beforehand. Its port
/// is below those that the system hands out, and its loopback address is this process's own.
pub fn vacant_address() -> SocketAddr {
    static PORT: AtomicU16 = AtomicU16::new(21000);
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    until("a port is free", || {
        let port = PORT.fetch_add(1, Ordering::Relaxed);
        // A process that another test is starting holds the probe for a moment, so it lies elsewhere.
        let probe = (Ipv4Addr::new(127, 63, 0, 1), port);
        let is_free = TcpListener::bind(probe).is_ok() && UdpSocket::bind(probe).is_ok();
        is_free.then(|| (Ipv4Addr::new(127, 64 + high, middle, low), port).into())
    })
}

/// One process of a test, with its output in files. A test that fails shows them.
pub struct Process {
    child: Child,
    line: String,
    folder: TempDir,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let folder = TempDir::new().unwrap();
        let file = |name| File::create(folder.path().join(name)).unwrap();
        let child =
            command.stdin(Stdio::piped()).stdout(file("stdout")).stderr(file("stderr")).spawn();
        Self { child: child.unwrap(), line: format!("{:?}", command.get_args()), folder }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.path().join(name)).unwrap()).into_owned()
    }

    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    /// Waits for a whole line, of either output, that has `text`.
    #[track_caller]
    pub fn line_with(&mut self, text: &str) -> String {
        let found = until(&format!("it prints {text:?}"), || {
            let has_ended = self.child.try_wait().unwrap().is_some();
            let has_it = |line: &&str| line.contains(text) && line.ends_with('\n');
            let find = |output: String| output.split_inclusive('\n').find(has_it).map(String::from);
            let line = find(self.stdout()).or_else(|| find(self.stderr()));
            (line.is_some() || has_ended).then_some(line)
        });
        found.unwrap_or_else(|| panic!("it ended before it printed {text:?}")).trim_end().into()
    }

    /// Waits for a line that has `key`, and returns what follows that.
    #[track_caller]
    pub fn value_of(&mut self, key: &str) -> String {
        self.line_with(key).split_once(key).unwrap().1.trim().into()
    }

    /// For a `start --json`: waits until it has joined, and returns its report.
    #[track_caller]
    pub fn joined(&mut self) -> Value {
        serde_json::from_str(&self.line_with(r#""state":"joined""#)).unwrap()
    }

    pub fn send(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    pub fn signal(&mut self, which: Signal) {
        assert!(self.is_running());
        signal(self.pid(), which);
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Closes its input, and waits for its end.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        self.child.stdin = None;
        until("it ends", || self.child.try_wait().unwrap())
    }

    /// Waits for it to succeed, and returns its standard output.
    #[track_caller]
    pub fn succeeds(&mut self) -> String {
        assert_eq!(self.wait().code(), Some(0));
        self.stdout()
    }

    /// Waits for it to fail with an error of its own, and returns its standard error.
    #[track_caller]
    pub fn fails(&mut self) -> String {
        assert!(matches!(self.wait().code(), Some(1 | 2)), "it ended with {}", self.wait());
        self.stderr()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("---- {}\n{}{}", self.line, self.stdout(), self.stderr());
        }
    }
}

/// A home folder, and so a secret and a `state_dir`, for commands to run with.
pub struct Machine {
    home: TempDir,
    has_daemons: Cell<bool>,
}

impl Machine {
    pub fn new() -> Self {
        Self { home: TempDir::new().unwrap(), has_daemons: Cell::new(false) }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    pub fn secret_file(&self) -> PathBuf {
        self.path(".config/stayput/secret")
    }

    pub fn state_dir(&self) -> PathBuf {
        self.path(".local/state/stayput")
    }

    pub fn with_secret(self, text: &str) -> Self {
        fs::create_dir_all(self.secret_file().parent().unwrap()).unwrap();
        fs::write(self.secret_file(), text).unwrap();
        self
    }

    /// `stayput` with these arguments. Its port is 0 and its dashboard off, unless flags say else.
    pub fn command(&self, args: &[&str]) -> Command {
        self.wrapped::<&str>(&[], args)
    }

    /// The same, behind the words of a command that runs another.
    pub fn wrapped<W: AsRef<str>>(&self, wrapper: &[W], args: &[&str]) -> Command {
        let is_start = args.first() == Some(&"start");
        self.has_daemons.set(self.has_daemons.get() || is_start);
        let words = wrapper.iter().map(W::as_ref).chain([env!("CARGO_BIN_EXE_stayput")]);
        let mut command = self.program(&Vec::from_iter(words.chain(args.iter().copied())));
        // The tests of the grace time set their own.
        command.envs(is_start.then_some(("STAYPUT_GRACE_MS", "1")));
        command
    }

    /// A [`program!`] with a cluster of its own.
    pub fn alone(&self, path: &str) -> Command {
        self.program(&program_line(path))
    }

    /// Any program, with this machine's home and variables.
    pub fn program(&self, words: &[impl AsRef<std::ffi::OsStr>]) -> Command {
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .current_dir(self.home.path())
            .env_clear()
            .env("HOME", self.home.path());
        let inherited = |name| Some((name, std::env::var_os(name)?));
        command
            .envs(["PATH", "LD_LIBRARY_PATH", "RUST_BACKTRACE"].into_iter().filter_map(inherited));
        command.envs([
            ("STAYPUT_PORT", "0"),
            ("STAYPUT_DASHBOARD", "off"),
            ("STAYPUT_TEST_PROGRAM", "1"),
        ]);
        // A busy machine must not lose a node, and its GPUs are not the test's.
        command.envs([("STAYPUT_DETECTION_MS", "60000"), ("CUDA_VISIBLE_DEVICES", "")]);
        command
    }

    pub fn spawn(&self, args: &[&str]) -> Process {
        Process::start(&mut self.command(args))
    }

    /// The standard output of a command that must succeed.
    #[track_caller]
    pub fn ok(&self, args: &[&str]) -> String {
        self.spawn(args).succeeds()
    }

    /// The standard error of a command that must fail.
    #[track_caller]
    pub fn error(&self, args: &[&str]) -> String {
        self.spawn(args).fails()
    }

    /// What a command prints with `--json`.
    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[args, &["--json"]].concat())).unwrap()
    }

    /// The rows of `stayput list`, with these arguments, from processes that have all answered.
    #[track_caller]
    pub fn list(&self, args: &[&str]) -> Vec<Value> {
        serde_json::from_value(self.json(&[&["list", "--timeout", "60"], args].concat())).unwrap()
    }

    /// Starts a [`program!`] through `stayput run`, with these flags.
    pub fn run(&self, flags: &[&str], path: &str) -> Process {
        Process::start(self.command(&[&["run"], flags].concat()).args(program_line(path)))
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if self.has_daemons.get() {
            let _ = self.command(&["stop", "--local"]).output();
        }
    }
}

/// A head, whose own node is `head`, and more nodes. It derefs to the machine that they share.
pub struct Cluster {
    pub nodes: Vec<Process>,
    pub head: Process,
    pub address: String,
    machine: Machine,
    head_args: Vec<String>,
}

impl Cluster {
    /// These flags go to the head.
    pub fn start(flags: &[&str]) -> Self {
        let machine = Machine::new();
        let args = ["start", "--head", "--block", "--json", "--node-name", "head"];
        let args = [&args, flags].concat();
        let mut head = machine.spawn(&args);
        let address = head.joined()["address"].as_str().unwrap().to_owned();
        let head_args = args.into_iter().map(String::from).collect();
        Self { nodes: Vec::new(), head, address, machine, head_args }
    }

    /// For a head that is to be started again.
    pub fn start_at_a_fixed_address(flags: &[&str]) -> Self {
        let address = vacant_address();
        let (host, port) = (address.ip().to_string(), address.port().to_string());
        Self::start(&[&["--host", &host, "--port", &port], flags].concat())
    }

    pub fn kill_head(&mut self) {
        self.head.signal(Signal::KILL);
        self.head.wait();
    }

    /// The head's command line again.
    pub fn head_command(&self) -> Command {
        self.command(&Vec::from_iter(self.head_args.iter().map(String::as_str)))
    }

    pub fn spawn_head(&self) -> Process {
        Process::start(&mut self.head_command())
    }

    /// The folder of the head's store.
    pub fn store(&self) -> PathBuf {
        let port = self.address.rsplit_once(':').unwrap().1;
        self.state_dir().join(format!("head/stores/head-{port}"))
    }

    pub fn restart_head(&mut self) {
        self.head = self.spawn_head();
        self.head.joined();
    }

    /// Returns the node's name once it has joined.
    pub fn add_node(&mut self, flags: &[&str]) -> String {
        let args = ["start", "--block", "--json", "--address", &self.address];
        let mut node = self.spawn(&[&args, flags].concat());
        let name = node.joined()["node"].as_str().unwrap().to_owned();
        self.nodes.push(node);
        name
    }
}

impl std::ops::Deref for Cluster {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

/// One field of each row, as text.
pub fn column(rows: &[Value], field: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    rows.iter().map(|row| text(&row[field])).collect()
}

/// The first row whose `field` has this value.
#[track_caller]
pub fn row<'a>(rows: &'a [Value], field: &str, value: &str) -> &'a Value {
    let found = rows.iter().find(|row| row[field] == value);
    found.unwrap_or_else(|| panic!("no row has {field} {value:?}: {rows:#?}"))
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
