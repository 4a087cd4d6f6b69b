//! `limit-nixl`: `handoff_*` with one bare nixl-sys read between the fill and the sum.
//!
//! Each end has a warm region of its own, registered once, and the one request is posted again
//! each round. The producer leaves its address and its agent's metadata in a file.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Read, Write};

use anyhow::{Result, ensure};
use nixl_sys::{
    Agent, AgentConfig, MemType, MemoryRegion, NixlDescriptor, RegistrationHandle, XferDescList,
    XferOp, XferRequest,
};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::handoff;
use crate::measure::Figure;
use crate::memory::{Mapping, create_region};
use crate::process::{Inherited, Role};
use crate::signals::serve;
use crate::writes::fill;

pub fn run(workload: &str) -> Result<Option<Figure>> {
    let Some(size_bytes) = handoff::size_bytes(workload) else { return Ok(None) };
    ensure!(!nixl_sys::is_stub(), "libnixl_capi.so is not on LD_LIBRARY_PATH");
    let (source, target) = (create_region(size_bytes)?, create_region(size_bytes)?);
    let contact = File::from(memfd_create("stayput-limit", MemfdFlags::CLOEXEC)?);
    let producer = (Role::NixlProducer, &[&source, &contact][..]);
    let consumer = (Role::NixlConsumer, &[&target, &contact][..]);
    handoff::between(producer, consumer, size_bytes).map(Some)
}

pub fn producer(mut files: Inherited) -> Result<()> {
    let mut tensor = Mapping::new(&files.take()?)?;
    let place = Place::of(&mut tensor);
    let (agent, _registration) = start("producer", &place)?;
    files
        .take()?
        .write_all(&[&place.address.to_ne_bytes()[..], &agent.get_local_md()?].concat())?;
    serve(files.take_ends(handoff::PROCESSES)?, |round| {
        fill(tensor.elements_mut(), round as f32);
        Ok(round)
    })
}

pub fn consumer(mut files: Inherited) -> Result<()> {
    let mut tensor = Mapping::new(&files.take()?)?;
    let place = Place::of(&mut tensor);
    let (agent, _registration) = start("consumer", &place)?;
    let (mut contact, mut request) = (files.take()?, None);
    serve(files.take_ends(handoff::PROCESSES)?, |_| {
        // The first signal says that the file is written.
        let request = match &mut request {
            Some(request) => request,
            none => none.insert(prepare(&agent, &place, &mut contact)?),
        };
        agent.post_xfer_req(request, None)?;
        while !agent.get_xfer_status(request)?.is_success() {}
        Ok(handoff::strided_sum(tensor.elements()))
    })
}

fn start(name: &str, place: &Place) -> Result<(Agent, RegistrationHandle)> {
    // By default the progress thread spins, and takes a core from the copy.
    let config = AgentConfig { pthr_delay_us: 100_000, ..AgentConfig::default() };
    let agent = Agent::new_configured(name, &config)?;
    agent.create_backend("UCX", &agent.get_plugin_params("UCX")?.1)?;
    let registration = agent.register_memory(place, None)?;
    Ok((agent, registration))
}

fn prepare(agent: &Agent, target: &Place, contact: &mut impl Read) -> Result<XferRequest> {
    let (mut address, mut metadata) = ([0; size_of::<usize>()], Vec::new());
    contact.read_exact(&mut address)?;
    contact.read_to_end(&mut metadata)?;
    let producer = agent.load_remote_md(&metadata)?;
    let list = |address| {
        let mut list = XferDescList::new(MemType::Dram)?;
        list.add_desc(address, target.size_bytes, 0);
        anyhow::Ok(list)
    };
    let (local, remote) = (list(target.address)?, list(usize::from_ne_bytes(address))?);
    Ok(agent.create_xfer_req(XferOp::Read, &local, &remote, &producer, None)?)
}

#[derive(Debug)]
struct Place {
    address: usize,
    size_bytes: usize,
}

impl Place {
    fn of(tensor: &mut Mapping) -> Self {
        let elements = tensor.elements_mut();
        Self { address: elements.as_mut_ptr() as usize, size_bytes: size_of_val(elements) }
    }
}

impl MemoryRegion for Place {
    unsafe fn as_ptr(&self) -> *const u8 {
        self.address as *const u8
    }

    fn size(&self) -> usize {
        self.size_bytes
    }
}

impl NixlDescriptor for Place {
    fn mem_type(&self) -> MemType {
        MemType::Dram
    }

    fn device_id(&self) -> u64 {
        0
    }
}
