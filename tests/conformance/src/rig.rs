//! What a case is given: the transport under test, and ways to start, watch and freeze its ends.

use std::fs;
use std::future::Future;
use std::io::Write;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use stayput::collective::Group;
use stayput::{ObjectRef, StoreStats};
use tokio::sync::Mutex;

use crate::actors::{End, EndHandle, Latch, Object, Verdict};
use crate::{Devices, Sample};

/// How long a case may take before it counts as hung.
const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(2);

pub struct Rig {
    pub(crate) transport: &'static str,
    devices: Devices,
    /// If the transport needs groups: the ends so far, and one for each two of them.
    grouped: Mutex<(Vec<EndHandle>, Vec<Group>)>,
}

/// Runs one case, unless there are no devices for it.
pub async fn run<F: Future<Output = ()>>(
    transport: &'static str,
    devices: Option<Devices>,
    case: impl FnOnce(Rig) -> F,
) {
    let Some(devices) = devices else {
        // The harness would hide `eprintln!` for a test that passes.
        let why = format!("this machine lacks the devices that {transport} needs");
        return drop(writeln!(std::io::stderr(), "skipped: {why}"));
    };
    let ended =
        tokio::time::timeout(PATIENCE, case(Rig { transport, devices, grouped: Mutex::default() }))
            .await;
    ended.expect("the case hangs, or waits for something that is never freed");
}

impl Rig {
    pub(crate) async fn end(&self) -> EndHandle {
        let Devices { kind, amount, in_groups } = &self.devices;
        let end = End::spawn().transport(self.transport).accelerator(kind, *amount).await.unwrap();
        if *in_groups {
            let (ends, groups) = &mut *self.grouped.lock().await;
            for other in ends.iter() {
                // An end that has been killed is in no group.
                groups.extend(Group::of([other, &end]).await);
            }
            ends.push(end.clone());
        }
        end
    }

    pub(crate) async fn pair(&self) -> (EndHandle, EndHandle) {
        tokio::join!(self.end(), self.end())
    }
}

/// Moves fresh samples from `producer` to `consumer`, and insists on their bytes.
pub(crate) async fn hand_over(producer: &EndHandle, consumer: &EndHandle, samples: &[Sample]) {
    assert_eq!(consumer.take(producer.make(samples), samples).await, Ok(Verdict::Exact));
}

pub(crate) async fn stats(end: &EndHandle) -> StoreStats {
    stayput::store_stats(end).await.unwrap()
}

pub(crate) async fn until(end: &EndHandle, condition: impl Fn(&StoreStats) -> bool) {
    while !condition(&stats(end).await) {
        tokio::time::sleep(POLL).await;
    }
}

pub(crate) async fn until_empty(end: &EndHandle) {
    until(end, |s| (s.objects, s.views, s.fetches, s.pinned_bytes) == (0, 0, 0, 0)).await;
}

/// Waits until it has no tensor's memory, on the host or on a device.
pub(crate) async fn until_all_is_freed(end: &EndHandle) {
    until(end, |s| s.host_used_bytes == 0 && s.devices.iter().all(|it| it.used_bytes == 0)).await;
}

/// A read that the producer has leased and described, with its consumer frozen.
pub(crate) struct FrozenRead {
    pub object: Object,
    pub verdict: ObjectRef<Verdict>,
    consumer: Pid,
}

impl FrozenRead {
    pub async fn start(producer: &EndHandle, consumer: &EndHandle, samples: &[Sample]) -> Self {
        // Once the two have met, the answer to a fetch also describes its transfer.
        hand_over(producer, consumer, &[Sample::bytes(64, 0)]).await;
        until(producer, |s| s.fetches == 0).await;
        let pid = Pid::from_raw(stats(consumer).await.pid as i32).unwrap();
        let latch = Latch::spawn().await.unwrap();
        let object = producer.make(latch.hold(samples));
        let verdict = consumer.read(&object, samples);
        until(producer, |s| s.fetches == 1).await;
        kill_process(pid, Signal::STOP).unwrap();
        while !is_frozen(pid) {
            tokio::time::sleep(POLL).await;
        }
        latch.open().await.unwrap();
        stayput::wait([object.clone()], 1, None).await;
        Self { object, verdict, consumer: pid }
    }

    pub fn thaw(&self) {
        kill_process(self.consumer, Signal::CONT).unwrap();
    }
}

fn is_frozen(pid: Pid) -> bool {
    let threads = fs::read_dir(format!("/proc/{}/task", pid.as_raw_nonzero())).unwrap();
    threads.flatten().all(|thread| {
        fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T "))
    })
}
