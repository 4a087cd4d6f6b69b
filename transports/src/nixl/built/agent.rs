//! NIXL's agent with its UCX back end: the calls that are used, with errors that say what failed.
//!
//! NIXL tells registrations apart by address and device number, and cannot update or drop a single
//! one of a peer's. UCX ignores the device number, so here it is the registration's id. Then ranges
//! may overlap or be registered again, and a stale key never stands in for a new one.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use nixl_sys::{
    AgentConfig, MemType, MemoryRegion, NixlDescriptor, NotificationMap, Params, RegDescList,
    RegistrationHandle, XferDescList, XferOp, XferRequest,
};
use stayput_gpu_objects::{ProcessId, Span};

use super::counts::COUNTS;
use super::devices::UcxDevices;
use super::plan::{Move, RegistrationId};
use super::{exit, library};
use crate::TransportError;

/// The progress thread sleeps until UCX has an event, or this long. With 0 it would spin.
const PROGRESS_TIMEOUT_US: u64 = 100_000;
/// By then the progress thread has run of its own accord.
const WAKE_LIMIT: Duration = Duration::from_secs(1);
/// NIXL splits these at commas, so no value can be a list. UCX's own variables outrank them.
const UCX_SETTINGS: [&str; 9] = [
    // The cache would keep pages pinned after their span is deregistered, and it does not see the
    // pool give them back.
    "RCACHE_ENABLE=n",
    // What this cache lacks counts as host memory. It is filled by hooks that need the CUDA runtime,
    // and that miss whatever was mapped before they loaded.
    "MEMTYPE_CACHE=n",
    // Its System V segments are open to the user's whole group. Its POSIX ones are the user's alone.
    "TLS=^sysv",
    // The list of devices has been checked already.
    "WARN_INVALID_CONFIG=n",
    // With no RDMA, each segment of GPU memory takes a synchronised copy, and has 8 KiB by default.
    // `RMA_PPLN_ENABLE` would overlap the copies, but one that ends after its reader has died uses a
    // freed endpoint, and crashes the producer. Both ends must have the same sizes.
    "TCP_TX_SEG_SIZE=512k",
    "TCP_RX_SEG_SIZE=512k",
    // Shared memory's lengths have 16 bits. With fewer segments, it takes as much room as by default.
    "MM_SEG_SIZE=63k",
    "MM_FIFO_SIZE=32",
    "MM_RX_BUFS_GROW=64",
];

pub struct Agent {
    nixl: nixl_sys::Agent,
    has_cuda: bool,
    /// From then on its thread has a context, and UCX registers host memory with the driver too.
    has_met_a_gpu: Cell<bool>,
}

/// Deregisters on drop.
pub struct Registration {
    _handle: RegistrationHandle,
}

impl Drop for Registration {
    fn drop(&mut self) {
        COUNTS.lock().deregistered += 1;
    }
}

#[derive(Debug)]
struct Descriptor {
    id: RegistrationId,
    addresses: Range<u64>,
    memory: MemType,
}

impl MemoryRegion for Descriptor {
    unsafe fn as_ptr(&self) -> *const u8 {
        self.addresses.start as *const u8
    }

    fn size(&self) -> usize {
        (self.addresses.end - self.addresses.start) as usize
    }
}

impl NixlDescriptor for Descriptor {
    fn mem_type(&self) -> MemType {
        self.memory
    }

    fn device_id(&self) -> u64 {
        self.id.0
    }
}

fn memory(is_on_gpu: bool) -> MemType {
    if is_on_gpu { MemType::Vram } else { MemType::Dram }
}

/// NIXL's errors say next to nothing, but it logs the cause.
fn failed(what: &'static str) -> impl Fn(nixl_sys::NixlError) -> String {
    move |error| format!("NIXL could not {what} ({error:?}); its log is on standard error")
}

/// A process's identity is never used again, so a restarted actor is a new agent.
fn name(process: ProcessId) -> String {
    format!("stayput-{process:?}")
}

impl Agent {
    pub fn start(process: ProcessId, devices: &UcxDevices) -> Result<Self, TransportError> {
        library::load()?;
        exit::go_first();
        let config = AgentConfig { pthr_delay_us: PROGRESS_TIMEOUT_US, ..AgentConfig::default() };
        let nixl = nixl_sys::Agent::new_configured(&name(process), &config)
            .map_err(failed("make an agent"))?;
        // This makes NIXL's plug-in manager. Left to the back end's long start, its destructor would
        // be ahead of our handler for all that time.
        nixl.get_available_plugins().map_err(failed("list its plug-ins"))?;
        exit::go_first();
        let settings = UCX_SETTINGS.map(str::to_owned).into_iter().chain(devices.settings());
        let settings = [("engine_config", Vec::from_iter(settings).join(","))];
        let list = devices.parameter().map(|list| ("device_list", list));
        let started = Params::from(settings.into_iter().chain(list))
            .and_then(|params| library::keeping_signals(|| nixl.create_backend("UCX", &params)));
        exit::go_first();
        started.map_err(failed("start its UCX back end"))?;
        let has_cuda = library::ucx_modules().iter().any(|module| module == "cuda");
        let agent = Self { nixl, has_cuda, has_met_a_gpu: Cell::new(false) };
        if devices.is_empty() {
            agent.wake(process).map_err(failed("reach its own agent"))?;
        }
        Ok(agent)
    }

    /// Has the progress thread take one message. UCX 1.23 crashes if its check for dead peers falls in
    /// the step that takes a dead peer's greeting from shared memory. The first check is due at the
    /// first step, so that step must not be left for a peer to cause.
    fn wake(&self, process: ProcessId) -> Result<(), nixl_sys::NixlError> {
        self.nixl.send_notification(&name(process), &[0], None)?;
        let (mut heard, start) = (NotificationMap::new()?, Instant::now());
        while heard.is_empty()? && start.elapsed() < WAKE_LIMIT {
            thread::sleep(Duration::from_micros(200));
            self.nixl.get_notifications(&mut heard, None)?;
        }
        Ok(())
    }

    /// What a peer needs to connect.
    pub fn contact(&self) -> Result<Vec<u8>, TransportError> {
        Ok(RegDescList::new(MemType::Dram)
            .and_then(|nothing| self.nixl.get_local_partial_md(&nothing, None))
            .map_err(failed("describe its agent"))?)
    }

    /// Refuses memory that UCX would take for the host's, or would refuse with errors in the log.
    pub fn check(&self, span: &Span) -> Result<(), TransportError> {
        if span.is_on_gpu() && !self.has_cuda {
            return Err("UCX has not loaded its CUDA module, so it cannot move GPU memory".into());
        }
        if span.is_on_gpu() {
            self.has_met_a_gpu.set(true);
        } else if span.is_view() && self.has_met_a_gpu.get() {
            return Err("the driver does not register read-only memory for UCX".into());
        }
        Ok(())
    }

    /// Registers a span, which must stay pinned meanwhile, and returns the key to it.
    pub fn register(
        &self,
        id: RegistrationId,
        span: &Span,
    ) -> Result<(Registration, Vec<u8>), TransportError> {
        let descriptor =
            Descriptor { id, addresses: span.addresses(), memory: memory(span.is_on_gpu()) };
        let handle =
            self.nixl.register_memory(&descriptor, None).map_err(failed("register memory"))?;
        COUNTS.lock().registered += 1;
        let registration = Registration { _handle: handle };
        let key = RegDescList::new(descriptor.memory).and_then(|mut list| {
            list.add_storage_desc(&descriptor)?;
            self.nixl.get_local_partial_md(&list, None)
        });
        Ok((registration, key.map_err(failed("describe its memory"))?))
    }

    /// Whether UCX has failed the connection, which ends all that was under way on it. nixl-sys does
    /// not tell that error from others, so this tries to send an empty message.
    pub fn has_failed(&self, producer: ProcessId) -> bool {
        !self.is_connected(producer)
            || self.nixl.send_notification(&name(producer), &[], None).is_err()
    }

    /// Some versions of NIXL drop a failed connection by themselves.
    pub fn is_connected(&self, producer: ProcessId) -> bool {
        self.nixl.check_remote_metadata(&name(producer), None)
    }

    pub fn connect(&self, contact: &[u8]) -> Result<(), TransportError> {
        self.nixl.load_remote_md(contact).map_err(failed("connect to the producer"))?;
        COUNTS.lock().connected += 1;
        Ok(())
    }

    pub fn load_key(&self, key: &[u8]) -> Result<(), TransportError> {
        self.nixl.load_remote_md(key).map_err(failed("load a key of the producer's"))?;
        COUNTS.lock().keys_loaded += 1;
        Ok(())
    }

    /// Drops the connection and its keys. No read may be under way on it, unless it has failed.
    pub fn disconnect(&self, producer: ProcessId) {
        if self.nixl.invalidate_remote_md(&name(producer)).is_ok() {
            COUNTS.lock().disconnected += 1;
        }
    }

    /// Makes a request. NIXL checks that each range lies in the registration that it names.
    pub fn request(
        &self,
        producer: ProcessId,
        moves: &[Move],
        (is_from_gpu, is_to_gpu): (bool, bool),
    ) -> Result<XferRequest, TransportError> {
        let make = || {
            let mut sources = XferDescList::new(memory(is_from_gpu))?;
            let mut targets = XferDescList::new(memory(is_to_gpu))?;
            for Move { source, target } in moves {
                for (list, piece) in [(&mut sources, source), (&mut targets, target)] {
                    list.add_desc(piece.address as usize, piece.len_bytes as usize, piece.within.0);
                }
            }
            self.nixl.create_xfer_req(XferOp::Read, &targets, &sources, &name(producer), None)
        };
        let request = make().map_err(failed("make a read"))?;
        let mut counts = COUNTS.lock();
        counts.requests += 1;
        counts.ranges += moves.len() as u64;
        Ok(request)
    }

    /// Starts a request, and may block for the whole copy. Even after an error the library may be
    /// writing to the targets.
    pub fn post(&self, request: &XferRequest) -> Result<(), TransportError> {
        Ok(self.nixl.post_xfer_req(request, None).map(drop).map_err(failed("start the read"))?)
    }

    pub fn is_done(&self, request: &XferRequest) -> Result<bool, TransportError> {
        let status = self.nixl.get_xfer_status(request).map_err(failed("finish the read"))?;
        Ok(status.is_success())
    }
}
