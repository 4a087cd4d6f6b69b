//! Memory limits: cached copies, spilling, waiting, and a disk that fails.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use stayput::prelude::*;
use stayput::{Error, Result, TensorError};
use tempfile::TempDir;

use crate::support::{finished, promptly, skip, stats, status_bytes, until_empty, until_stats};

const MIB: usize = 1 << 20;

/// Quick to make and to check at any size, and different in every page.
fn block(len_bytes: usize, seed: u64) -> Result<Tensor, TensorError> {
    let mut tensor = Tensor::allocate(Device::CPU, DType::U8, &[len_bytes])?;
    for (number, page) in (0u64..).zip(tensor.make_mut_bytes()?.chunks_mut(4096)) {
        page.copy_from_slice(&[seed as u8; 4096]);
        page[..8].copy_from_slice(&(seed << 32 | number).to_le_bytes());
    }
    Ok(tensor)
}

#[derive(Default)]
struct Hoarder(Vec<ObjectRef<Tensor>>);

#[stayput::actor]
impl Hoarder {
    fn make(&self, len_bytes: usize, seed: u64) -> Result<Tensor, TensorError> {
        block(len_bytes, seed)
    }

    fn make_pair(&self, seed: u64) -> Result<(Tensor, (String, Tensor)), TensorError> {
        let tensor = block(MIB, seed)?;
        Ok((tensor.reshape(&[1024, 1024])?.transpose(0, 1)?, ("both".into(), tensor)))
    }

    fn is_block(&self, tensor: Tensor, seed: u64) -> Result<bool, TensorError> {
        Ok(tensor == block(tensor.len_bytes(), seed)?)
    }

    fn put(&mut self, seed: u64) -> Result<()> {
        self.0.push(stayput::put(block(MIB, seed)?)?);
        Ok(())
    }

    fn hold(&mut self, objects: Vec<ObjectRef<Tensor>>) {
        self.0 = objects;
    }

    /// Whether each object that it holds is the block of its position.
    async fn read_all(&self) -> Result<bool> {
        let mut is_right = true;
        for (seed, object) in (0..).zip(&self.0) {
            is_right &= object.await? == block(MIB, seed)?;
        }
        Ok(is_right)
    }
}

fn disk() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

async fn spilling(limit_bytes: usize, folder: &Path) -> HoarderHandle {
    let spawn = Hoarder::spawn().memory_limit_bytes(limit_bytes as u64);
    spawn.spill_to(folder).memory_wait(Duration::from_secs(30)).await.unwrap()
}

async fn blocks(producer: &HoarderHandle, count: u64, len_bytes: usize) -> Vec<ObjectRef<Tensor>> {
    let objects: Vec<_> = (0..count).map(|seed| producer.make(len_bytes, seed)).collect();
    finished(objects.last().unwrap()).await;
    objects
}

/// The way to a process's spill file, which has no name.
fn spill_file(pid: u32, folder: &Path) -> PathBuf {
    let mut open = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().map(|it| it.unwrap().path());
    let folder = folder.canonicalize().unwrap();
    open.find(|link| fs::read_link(link).is_ok_and(|file| file.starts_with(&folder))).unwrap()
}

#[stayput::test]
async fn a_producer_with_256_mib_publishes_2_gib_and_stays_under_400_mib() {
    let folder = disk();
    let (producer, consumer) =
        (spilling(256 * MIB, folder.path()).await, Hoarder::spawn().await.unwrap());
    let objects = blocks(&producer, 128, 16 * MIB).await;
    let verdicts: Vec<_> =
        (0..).zip(&objects).map(|(seed, it)| consumer.is_block(it, seed)).collect();
    for verdict in verdicts {
        assert_eq!(promptly(verdict).await, Ok(true));
    }
    let status = format!("/proc/{}/status", stats(&producer).await.pid);
    let peak_bytes = status_bytes(&status, "VmHWM:");
    assert!(peak_bytes < 400 << 20, "{peak_bytes}");
}

#[stayput::test]
async fn cold_objects_spill_come_back_on_demand_and_leave_nothing_on_disk() {
    let folder = disk();
    let producer = spilling(8 * MIB, folder.path()).await;
    let pair = producer.make_pair(99);
    let objects = blocks(&producer, 32, MIB).await;
    let before = stats(&producer).await;
    assert!(before.spilled_bytes >= 25 * MIB as u64 && before.host_used_bytes <= 8 * MIB as u64);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

    // This process keeps every value, which must not pin the producer's memory.
    for (seed, object) in (0..).zip(&objects) {
        assert!(promptly(object).await.unwrap() == block(MIB, seed).unwrap());
    }
    let (turned, named) = pair.split();
    let flat = block(MIB, 99).unwrap();
    assert!(turned.await.unwrap() == flat.reshape(&[1024, 1024]).unwrap().transpose(0, 1).unwrap());
    assert!(named.await.unwrap() == ("both".into(), flat));

    drop(objects);
    until_empty(&producer).await;
    assert_eq!(stats(&producer).await.spilled_bytes, 0);
    assert!(fs::metadata(spill_file(before.pid, folder.path())).unwrap().blocks() < 1024);
}

#[stayput::test]
async fn what_an_actor_has_put_and_holds_itself_spills_too() {
    let folder = disk();
    let actor = spilling(6 * MIB, folder.path()).await;
    for seed in 0..20 {
        promptly(actor.put(seed)).await.unwrap();
    }
    assert_eq!(promptly(actor.read_all()).await, Ok(true));
}

#[stayput::test]
async fn cached_copies_go_first_and_are_fetched_again() {
    let folder = disk();
    let consumer = Hoarder::spawn().memory_limit_bytes(6 * MIB as u64).transport("stream");
    let (producer, consumer) =
        (Hoarder::spawn().await.unwrap(), consumer.spill_to(&folder).await.unwrap());
    let _own = blocks(&consumer, 2, MIB).await;
    consumer.hold(blocks(&producer, 12, MIB).await).await.unwrap();
    for _ in 0..2 {
        assert_eq!(promptly(consumer.read_all()).await, Ok(true));
    }
    let stats = stats(&consumer).await;
    assert!(stats.spilled_bytes == 0 && stats.moved["stream"].received_bytes > 12 * MIB as u64);
}

#[stayput::test]
async fn with_spilling_off_the_producer_waits_and_then_lists_the_holders() {
    let spawn = |wait| Hoarder::spawn().memory_limit_bytes(4 * MIB as u64).memory_wait(wait);
    let producer = spawn(Duration::from_secs(60)).await.unwrap();
    let mut objects = blocks(&producer, 4, MIB).await;
    let late = producer.make(MIB, 9);
    let early = late.fetch().timeout(Duration::from_millis(100)).await;
    assert!(matches!(early, Err(Error::Timeout { .. })), "{early:?}");
    objects.pop();
    assert!(promptly(late).await.unwrap() == block(MIB, 9).unwrap());

    let (producer, holder) =
        (spawn(Duration::from_millis(50)).await.unwrap(), Hoarder::spawn().await.unwrap());
    holder.hold(blocks(&producer, 4, MIB).await).await.unwrap();
    until_stats(&producer, |s| s.holders.len() == 1).await;
    let error = promptly(producer.make(MIB, 9)).await.unwrap_err().to_string();
    assert!(error.contains(&format!("{} holds {}", stats(&holder).await.name, 4 * MIB)), "{error}");
}

#[stayput::test]
async fn a_damaged_spill_file_is_an_error_and_never_other_bytes() {
    for is_cut_short in [false, true] {
        let folder = disk();
        let producer = spilling(4 * MIB, folder.path()).await;
        let mut objects = blocks(&producer, 8, MIB).await;
        // Nothing more is to be written.
        objects.truncate(2);
        until_stats(&producer, |s| s.objects == 2).await;
        let path = spill_file(stats(&producer).await.pid, folder.path());
        let mut file = OpenOptions::new().write(true).open(path).unwrap();
        match is_cut_short {
            true => file.set_len(MIB as u64 / 2).unwrap(),
            false => file.write_all(b"x").unwrap(),
        }
        let error = promptly(&objects[0]).await.unwrap_err().to_string();
        assert!(error.contains("the spill file in") && error.contains("damaged"), "{error}");
        assert!(
            promptly(&objects[1]).await.map_or(is_cut_short, |it| it == block(MIB, 1).unwrap())
        );
    }
}

const SMALL_DISK: &str = "STAYPUT_TEST_SMALL_DISK";

/// It runs itself again, in a mount namespace with a file system of 3 MiB.
#[stayput::test]
async fn a_full_disk_fails_an_allocation_and_no_fetch() {
    let Some(folder) = std::env::var_os(SMALL_DISK) else {
        let folder = disk();
        let mount = format!("mount -t tmpfs -o size=3m small \"${SMALL_DISK}\" && exec \"$@\"");
        let inside = || {
            let mut command = tokio::process::Command::new("unshare");
            command.args(["--map-root-user", "--mount", "sh", "-c", &mount, "sh"]);
            command.env(SMALL_DISK, folder.path()).kill_on_drop(true);
            command
        };
        if !inside().arg("true").output().await.is_ok_and(|output| output.status.success()) {
            return skip("it takes a mount namespace");
        }
        let test =
            inside().arg(std::env::current_exe().unwrap()).arg("budgets::a_full_disk").output();
        let output = promptly(test).await.unwrap();
        return assert!(
            String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"),
            "{output:?}"
        );
    };
    let producer = spilling(4 * MIB, Path::new(&folder)).await;
    let mut objects = blocks(&producer, 7, MIB).await;
    let error = promptly(producer.make(MIB, 7)).await.unwrap_err().to_string();
    assert!(error.contains("No space left") && error.contains("driver holds"), "{error}");
    // Nothing is freed meanwhile, and all are asked for at once.
    let consumer = Hoarder::spawn().await.unwrap();
    let reads = (0..3).flat_map(|_| (0..).zip(&objects));
    for verdict in Vec::from_iter(reads.map(|(seed, it)| consumer.is_block(it, seed))) {
        assert_eq!(promptly(verdict).await, Ok(true));
    }
    until_stats(&producer, |s| s.host_used_bytes <= 4 * MIB as u64).await;
    while let Some(object) = objects.pop() {
        assert!(promptly(object).await.unwrap() == block(MIB, objects.len() as u64).unwrap());
    }
}
