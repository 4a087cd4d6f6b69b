//! A cluster inside a driver: the head and its nodes' agents, on one thread.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use stayput_gpu_objects::{ProcessId, host};
use stayput_transports::Network;
use stayput_transports::link::Secret;
use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;

use crate::agent::Detection;
use crate::config::{Config, loopback};
use crate::embedded::{Embedded, Inside};
use crate::hub::Hub;
use crate::membership::{Down, Entrant, Roll, Up};
use crate::output::Printer;
use crate::placement::{Capacity, NodeId};
use crate::session::{Joined, Session, runtime, sorter};
use crate::visits::{self, Keys};
use crate::{Context, Control, JobSpec, ToHead, net_devices};

struct Parts {
    config: Config,
    hub: Hub,
    thread: Handle,
    secret: Secret,
    network: Network,
    printer: Printer,
    executable: PathBuf,
    nodes: TaskTracker,
    detection: Detection,
}

/// Adds nodes to a driver's own cluster.
#[derive(Clone)]
pub struct LocalCluster(Weak<Parts>);

fn machine(name: String, cpus: Option<f64>, memory_bytes: Option<u64>) -> Capacity {
    let cores = || std::thread::available_parallelism().map_or(1.0, |cores| cores.get() as f64);
    let memory_bytes = memory_bytes.or_else(host::available_bytes).unwrap_or(0);
    let resources = [("cpu", cpus.unwrap_or_else(cores)), ("memory", memory_bytes as f64)];
    let resources = resources.map(|(name, amount)| (name.to_owned(), amount)).into();
    Capacity { name, resources, ..Capacity::default() }
}

/// What a node with these settings has, apart from accelerators that must be looked for.
pub(crate) fn capacity(config: &Config, default_name: impl FnOnce() -> String) -> Capacity {
    let name = config.node_name.clone().unwrap_or_else(default_name);
    let mut capacity = machine(name, config.cpus, config.memory_bytes);
    capacity.resources.extend(config.resources.clone());
    capacity.labels = config.labels.clone();
    capacity
        .devices
        .extend(config.accelerators.iter().map(|(kind, ids)| (kind.clone(), Ok(ids.clone()))));
    capacity
}

impl Session {
    /// Starts a cluster of one node inside this process, which becomes its driver. With
    /// `capturable_output`, a test harness can capture what workers print.
    pub fn local(
        config: &Config,
        (job, executable): (JobSpec, &Path),
        capturable_output: bool,
    ) -> io::Result<(Self, Joined, LocalCluster)> {
        net_devices::check(&config.net_devices)?;
        let (runtime, id, host) = (runtime()?, ProcessId::random(), loopback());
        let (printer, printing) = Printer::start(capturable_output)?;
        let parts = Arc::new(Parts {
            config: config.clone(),
            hub: Hub::new(Roll::new(config.detection), runtime.handle().clone()),
            thread: runtime.handle().clone(),
            secret: Secret::random(),
            network: config.network(host, host),
            printer,
            executable: executable.to_owned(),
            nodes: TaskTracker::new(),
            detection: Arc::new(AtomicU64::new(config.detection.as_millis() as u64)),
        });
        let (node, name) = parts.add_node(capacity(config, || "local".into()), config.clone());
        let context = Context {
            node: Some(name),
            namespace: job.namespace.clone(),
            leaves_records: false,
            detection: config.detection,
        };
        let (control, mut theirs) = Control::pair();
        let (mut sort, mut finished) = sorter(theirs.sender(), parts.printer.clone());
        let (mut driver, _) = Inside::join(&parts.hub, id, Entrant::Driver(job), node);

        let (secret, network) = (parts.secret.clone(), parts.network.clone());
        let keys =
            Keys { secret: secret.clone(), network: network.clone(), context: context.clone() };
        runtime.spawn(visits::host(config, parts.hub.clone(), node, keys));
        let cluster = LocalCluster(Arc::downgrade(&parts));
        let run = move |mut ended: tokio::sync::oneshot::Receiver<u8>| async move {
            let (mut is_ending, mut is_stopping) = (false, false);
            loop {
                tokio::select! {
                    biased;
                    Some(message) = theirs.receive() => driver.say(Up::Client(message)),
                    news = driver.next() => if let Down::Client(news) = news {
                        sort(news);
                    },
                    _ = &mut ended, if !is_ending => {
                        is_ending = true;
                        driver.say(Up::Client(ToHead::Finish));
                    }
                    _ = &mut finished, if is_ending && !is_stopping => {
                        is_stopping = true;
                        parts.hub.with(Roll::handle_stop);
                        parts.nodes.close();
                    }
                    () = parts.nodes.wait() => break,
                }
            }
            parts.hub.with(|roll| roll.handle_exit(id, crate::DeathCause::Stopped));
        };
        let session = Self::start(runtime, printing, run)?;
        Ok((session, Joined { id, secret, network, context, control }, cluster))
    }
}

impl Parts {
    fn add_node(&self, capacity: Capacity, config: Config) -> (NodeId, String) {
        let id = self.hub.with(Roll::next_node);
        let mut node = Embedded {
            id,
            capacity,
            config,
            hub: self.hub.clone(),
            secret: self.secret.clone(),
            network: self.network.clone(),
            printer: self.printer.clone(),
            executable: self.executable.clone(),
            detection: self.detection.clone(),
        };
        let (member, name) = (node.join(None), node.capacity.name.clone());
        self.nodes.spawn_on(node.run(member), &self.thread);
        (id, name)
    }
}

impl LocalCluster {
    /// Adds a node whose workers share no memory with those of any other, as if it were another
    /// machine. It returns the node's name, unless the cluster has ended.
    pub fn add_node(&self, capacity: Capacity) -> Option<String> {
        let parts = self.0.upgrade()?;
        let mut config = parts.config.clone();
        config.process.memory_domain = Some(ProcessId::random().to_string());
        Some(parts.add_node(capacity, config).1)
    }

    /// Sets the detection time, for the head and for workers that start from now on.
    pub fn set_detection(&self, detection: Duration) {
        let Some(parts) = self.0.upgrade() else { return };
        let millis = u64::try_from(detection.as_millis()).unwrap_or(u64::MAX).max(1);
        parts.detection.store(millis, Ordering::Relaxed);
        parts.hub.with(|roll| roll.set_detection(Duration::from_millis(millis)));
    }

    /// What this machine has, for a node called `name`.
    pub fn machine(name: &str) -> Capacity {
        machine(name.to_owned(), None, None)
    }
}
