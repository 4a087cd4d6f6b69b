//! What the user could change on this machine, given what was found on it.

use stayput_gpu_objects::cuda;
use stayput_transports::trust_advice;

use super::report::Report;

const SHARED_MEMORY: &str = "/dev/shm";
/// Each communicator that uses the network keeps a pool of 34.2 MB there, and a group has two.
const NCCL_BYTES_PER_RANK: u64 = 70_000_000;

/// What would be faster between hosts, for a user who has named no network.
pub fn advice(report: &Report) -> Option<String> {
    let has_rdma = report.nixl.found().is_some_and(|nixl| !nixl.rdma_ports.is_empty());
    let libraries = report.accelerators.iter().filter_map(|found| found.usable_library());
    let faster = has_rdma.then_some("nixl over RDMA").into_iter().chain(libraries);
    let faster = Vec::from_iter(faster).join(" and ");
    (!faster.is_empty()).then(|| trust_advice(&faster))
}

/// A warning if NCCL would run out of shared memory in one group of all the GPUs.
pub fn shared_memory(report: &Report) -> Option<String> {
    let gpus = report.accelerators.iter().find(|found| found.kind == cuda::KIND)?;
    let name = gpus.usable_library()?;
    let needed_bytes = gpus.driver.found()?.devices.len() as u64 * NCCL_BYTES_PER_RANK;
    let free_bytes = dev_shm_free_bytes();
    (free_bytes < needed_bytes).then(|| {
        let [free, needed] = [free_bytes, needed_bytes].map(|bytes| bytes / 1_000_000);
        format!(
            "{SHARED_MEMORY} has {free} MB free, and {name} needs {needed} MB there for each group of \
             these GPUs; enlarge it, with Docker's --shm-size or a pod's emptyDir in memory"
        )
    })
}

pub fn dev_shm_free_bytes() -> u64 {
    rustix::fs::statvfs(SHARED_MEMORY).map_or(0, |room| room.f_bavail * room.f_frsize)
}
