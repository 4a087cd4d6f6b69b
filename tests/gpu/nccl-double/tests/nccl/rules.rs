//! The double punishes what NCCL punishes.
#![allow(unsafe_code)]

use std::process::Stdio;
use std::ptr::null_mut;
use std::sync::LazyLock;

use cudarc::driver::sys::{CUresult, CUstream, cuStreamQuery};
use stayput_gpu_objects::{Operation, cuda};

use crate::support::*;

#[allow(non_camel_case_types)]
#[repr(C)]
struct ncclUniqueId {
    internal: [std::ffi::c_char; 128],
}

#[test]
fn ungrouped_crossing_sends_hang_until_the_abort() {
    isolated(&[], || {
        each(pair(), |rank, mut comm| {
            assert_fails(comm.run(&mut [send(rank, 1 - rank, &[1u8])], &impatient()), "gave up");
        });
        until(|| communicators() == 0);
    });
}

#[test]
fn crossed_launches_on_two_communicators_hang() {
    isolated(&[], || {
        let [a0, a1] = pair().try_into().ok().unwrap();
        let [b0, b1] = pair().try_into().ok().unwrap();
        let started = calls(c"kernel");
        // Each device first gets the send of one communicator, and then the other's receive.
        let parts = [(0, a0), (1, b1), (1, a1), (0, b0)];
        let (sends_run, late) = (|| calls(c"kernel") >= started + 2, LazyLock::new(impatient));
        each(parts, |index, (rank, mut comm)| {
            let mut operation = [send(rank, 1 - rank, &[1u8])];
            if index >= 2 {
                until(sends_run);
                operation = [receive(rank, 1 - rank, 1)];
            }
            // Either outcome is right, since one rank's abort may let another finish.
            let _ = comm.run(&mut operation, &|| sends_run() && late());
            assert!(late(), "it ended before any abort");
        });
        until(|| communicators() == 0);
    });
}

#[test]
fn a_mismatch_of_size_corrupts_or_hangs() {
    isolated(&[], || {
        each(pair(), |rank, mut comm| {
            let operation = |len| match rank {
                0 => [send(0, 1, &[1u8, 2, 3, 4])],
                _ => [receive(1, 0, len)],
            };
            let mut short = operation(2);
            comm.run(&mut short, &patient()).unwrap();
            assert!(rank == 0 || result::<u8>(&short[0]) == [1, 2]);
            assert_fails(comm.run(&mut operation(8), &impatient()), "gave up");
        });
    });
}

#[test]
fn ranks_that_group_their_collectives_differently_hang() {
    isolated(&[], || {
        each(group(2), |rank, mut comm| {
            let gather =
                |_| Operation::AllGather { source: filled(rank, &[1u8]), target: room(rank, 2) };
            let mut operations = Vec::from_iter((0..=rank).map(gather));
            assert_fails(comm.run(&mut operations, &impatient()), "gave up");
        });
    });
}

#[test]
fn a_call_is_in_progress_before_its_stream_is_busy_and_allows_no_other() {
    type Init = unsafe extern "C" fn(*mut usize, i32, ncclUniqueId, i32, *const [u32; 10]) -> i32;
    type State = unsafe extern "C" fn(usize, *mut i32) -> i32;
    type Gather = unsafe extern "C" fn(u64, u64, usize, i32, usize, CUstream) -> i32;
    isolated(&[], || {
        let id: [u8; 128] = nccl().rendezvous(gpu(0)).unwrap().try_into().unwrap();
        let (id, config) = (bytemuck::cast(id), [40, 0, 0xcafe_beef, 21_700, 0, 0, 0, 0, 0, 0]);
        let (stream, mut comm) = (cuda::stream(gpu(0)).unwrap().cu_stream(), 0);
        // SAFETY: the signatures are NCCL's, and nothing is launched.
        unsafe {
            let init = function::<Init>("ncclCommInitRankConfig");
            assert_eq!(init(&mut comm, 1, ncclUniqueId { internal: id }, 0, &config), 7);
            let state = || {
                let mut state = -1;
                assert_eq!(function::<State>("ncclCommGetAsyncError")(comm, &mut state), 0);
                state
            };
            until(|| state() == 0);
            assert_eq!(function::<State>("ncclCommGetAsyncError")(comm, null_mut()), 4);
            stall(c"launch");
            let gather = || function::<Gather>("ncclAllGather")(0, 0, 0, 1, comm, stream);
            assert_eq!((gather(), state()), (7, 7));
            assert_eq!(cuStreamQuery(stream), CUresult::CUDA_SUCCESS);
            assert_eq!((gather(), state()), (4, 4));
        }
    });
}

#[test]
fn a_killed_process_is_not_noticed() {
    if let Some(id) = std::env::var(ROLE).ok().and_then(|role| parse_id(&role)) {
        let mut comm = nccl().join(gpu(1), &id, 1, 2, &patient()).unwrap();
        comm.run(&mut [send(1, 0, &[7u8; 3])], &patient()).unwrap();
        comm.run(&mut [receive(1, 0, 1)], &patient()).unwrap();
    }
    isolated(&[], || {
        let id = nccl().rendezvous(gpu(0)).unwrap();
        let role: Vec<_> = id.iter().map(u8::to_string).collect();
        let mut peer = rerun(&role.join(",")).stdout(Stdio::null()).spawn().unwrap();
        let mut comm = nccl().join(gpu(0), &id, 0, 2, &patient()).unwrap();
        let mut operation = [receive(0, 1, 3)];
        comm.run(&mut operation, &patient()).unwrap();
        assert_eq!(result::<u8>(&operation[0]), [7; 3]);
        peer.kill().unwrap();
        peer.wait().unwrap();
        assert_fails(comm.run(&mut operation, &impatient()), "gave up");
    });
}

fn parse_id(role: &str) -> Option<Vec<u8>> {
    role.split(',').map(|byte| byte.parse().ok()).collect()
}
