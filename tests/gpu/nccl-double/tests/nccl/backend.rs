//! The NCCL backend, through the traits that the runtime uses.

use half::{bf16, f16};
use stayput_gpu_objects::{DType, Element, Operation, ReduceOp, cuda, device_usage};

use crate::support::*;

const SYSTEM_ERROR: i32 = 2;
const REMOTE_ERROR: i32 = 6;

fn used_bytes() -> u64 {
    device_usage().iter().map(|usage| usage.used_bytes).sum()
}

#[test]
fn a_library_that_cannot_be_used_says_why() {
    isolated(&[], || assert_eq!(nccl().version().unwrap(), "2.99.0"));
    for (variable, value, reason) in [
        ("STAYPUT_DOUBLE_NCCL_VERSION", "22605", "is NCCL 2.26.5, and 2.27.0 or later is needed"),
        ("STAYPUT_NCCL_LIBRARY", "/missing/libnccl.so.2", "cannot open shared object file"),
        ("STAYPUT_NCCL_LIBRARY", "libcuda.so", "undefined symbol: ncclGetVersion"),
        ("NCCL_COMM_BLOCKING", "1", "NCCL_COMM_BLOCKING=1"),
    ] {
        // Naming the file keeps a real library on this machine out of the search.
        let settings = [("STAYPUT_NCCL_LIBRARY", "libnccl.so.2"), (variable, value)];
        isolated(&settings, || assert_fails(nccl().rendezvous(gpu(0)), reason));
    }
}

#[test]
fn crossing_sends_and_sends_to_self_run_as_one_group() {
    isolated(&[], || {
        each(group(3), |rank, mut comm| {
            let sends = (0..3).map(|to| send(rank, to, &[rank, to]));
            let mut all: Vec<_> = sends.chain((0..3).map(|from| receive(rank, from, 16))).collect();
            comm.run(&mut all, &patient()).unwrap();
            (0..3).for_each(|from| assert_eq!(result::<usize>(&all[3 + from]), [from, rank]));
        });
        assert_eq!((largest_group(), calls(c"ncclGroupEnd")), (6, 3));
        until(|| communicators() == 0);
    });
}

#[test]
fn launches_follow_each_other_with_no_wait_for_the_device() {
    isolated(&[], || {
        let (mut comm, launch) =
            (group(1).remove(0), |n: u8| vec![send(0, 0, &[n]), receive(0, 0, 1)]);
        let mut launches = [1, 2, 3].map(launch);
        stall(c"kernel");
        std::thread::scope(|scope| {
            scope.spawn(|| {
                until(|| stalled() == 1 && calls(c"ncclGroupEnd") == 3);
                release();
            });
            comm.run_each(&mut launches, &patient()).unwrap();
        });
        assert_eq!(launches.map(|launch| result::<u8>(&launch[1])), [[1], [2], [3]]);
    });
}

#[test]
fn many_and_large_messages_arrive_in_order() {
    isolated(&[], || {
        let large: Vec<u8> = (0..251).collect::<Vec<_>>().repeat((32 << 20) / 251);
        let small = [filled(0, &[1u8]), filled(0, &[2u8]), filled(0, &[3u8])];
        each(group(2), |rank, mut comm| {
            let operation = |index: usize| match (rank, index) {
                (0, 0) => send(0, 1, &large),
                (0, _) => Operation::Send { to: 1, source: small[index % 3].clone() },
                (_, 0) => receive(1, 0, large.len()),
                _ => receive(1, 0, 1),
            };
            let mut all: Vec<_> = (0..15_000).map(operation).collect();
            comm.run(&mut all, &patient()).unwrap();
            if rank == 1 {
                assert!(result::<u8>(&all[0]) == large);
                for index in (1..15_000).rev().step_by(100) {
                    assert_eq!(result::<u8>(&all[index]), [(index % 3) as u8 + 1]);
                }
            }
        });
    });
}

#[test]
fn collectives_give_each_rank_its_part() {
    isolated(&[], || {
        each(group(3), |rank, mut comm| {
            let (dtype, op, own) = (DType::I32, ReduceOp::Sum, rank as i32);
            let source = || filled(rank, &[own, 10 * own, 100 * own]);
            let mut all = vec![
                Operation::AllGather { source: filled(rank, &[own]), target: room(rank, 12) },
                Operation::ReduceScatter { dtype, op, source: source(), target: room(rank, 4) },
            ];
            all.extend((0..3).map(|root| {
                let target = (root == rank).then(|| room(rank, 12));
                Operation::Reduce { root, dtype, op, source: source(), target }
            }));
            comm.run(&mut all, &patient()).unwrap();
            assert_eq!(result::<i32>(&all[0]), [0, 1, 2]);
            assert_eq!(result::<i32>(&all[1]), [[3, 30, 300][rank]]);
            assert_eq!(result::<i32>(&all[2 + rank]), [3, 30, 300]);
        });
    });
}

#[test]
fn a_read_only_mapping_can_be_broadcast() {
    isolated(&[], || {
        let owned = filled(0, &[5u8; 9]);
        let (arena, offset) = cuda::place(&owned).unwrap();
        let file = arena.file().unwrap().try_clone_to_owned().unwrap();
        let mapped = cuda::CudaArena::import(gpu(0), arena.info(), file).unwrap();
        let view = cuda::view(gpu(0), mapped.into(), offset..offset + 9, None).unwrap();
        each(group(2), |rank, mut comm| {
            let mut operation = [match rank {
                0 => Operation::Broadcast { source: view.clone() },
                _ => Operation::BroadcastFrom { root: 0, target: room(1, 9) },
            }];
            comm.run(&mut operation, &patient()).unwrap();
            assert!(rank == 0 || result::<u8>(&operation[0]) == [5; 9]);
        });
    });
}

#[test]
fn every_type_reduces_in_every_way() {
    fn check<T: Element + bytemuck::Pod + PartialEq + std::fmt::Debug>(of: fn(i8) -> T, low: i8) {
        use ReduceOp::*;
        let expected = [(Sum, low + 6), (Product, low * 6), (Min, low), (Max, 6), (Mean, 2)];
        let is_float = T::DTYPE.to_string().contains('f');
        each(group(2), |rank, mut comm| {
            for (op, value) in expected.into_iter().take(4 + usize::from(is_float)) {
                let (source, target) =
                    (filled(rank, &[of([low, 6][rank])]), room(rank, size_of::<T>()));
                let mut operation = [Operation::AllReduce { dtype: T::DTYPE, op, source, target }];
                comm.run(&mut operation, &patient()).unwrap();
                assert_eq!(result::<T>(&operation[0]), [of(value)], "{op} of {}", T::DTYPE);
            }
        });
    }
    isolated(&[], || {
        check(|x| x as u8, 2);
        check(|x| x as u32, 2);
        check(|x| x as u64, 2);
        check(i8::from, -2);
        check(i32::from, -2);
        check(i64::from, -2);
        check(f16::from, -2);
        check(bf16::from, -2);
        check(f32::from, -2);
        check(f64::from, -2);
    });
}

#[test]
fn what_would_overrun_memory_never_reaches_the_library() {
    isolated(&[], || {
        let (source, op) = (|| filled(0, &[0u8; 6]), ReduceOp::Sum);
        let reduce =
            |dtype| Operation::AllReduce { dtype, op, source: source(), target: room(0, 6) };
        let rootless =
            Operation::Reduce { root: 0, dtype: DType::U8, op, source: source(), target: None };
        for (mut operations, reason) in [
            (vec![send(0, 0, &[0u8; 6]), receive(0, 0, 5)], "do not match"),
            (vec![send(0, 1, &[0u8])], "no rank 1 among 1"),
            (vec![send(1, 0, &[0u8])], "not memory of cuda:0"),
            (vec![Operation::AllGather { source: source(), target: room(0, 5) }], "wrong size"),
            (vec![reduce(DType::F32)], "of f32"),
            (vec![reduce(DType::I16)], "cannot reduce i16"),
            (vec![rootless], "needs a target"),
        ] {
            assert_fails(group(1)[0].run(&mut operations, &patient()), reason);
        }
        assert_eq!(calls(c"ncclGroupStart"), 0);
    });
}

#[test]
fn a_join_that_fails_or_gives_up_leaves_no_communicator() {
    isolated(&[], || {
        let id = || nccl().rendezvous(gpu(0)).unwrap();
        assert_fails(nccl().join(gpu(0), &id(), 0, 2, &impatient()), "gave up");
        assert_fails(nccl().join(gpu(0), &id(), 2, 2, &patient()), "rank 2 of 2");
        assert_fails(nccl().join(gpu(0), b"short", 0, 1, &patient()), "not made by NCCL");
        let id = id();
        each(0..2, |rank, _| {
            let reason = "invalid usage; NCCL's last warning: duplicate GPU";
            assert_fails(nccl().join(gpu(0), &id, rank, 2, &patient()), reason);
        });
        until(|| communicators() == 0);
    });
}

#[test]
fn an_error_aborts_the_communicator_and_closes_the_threads_group() {
    isolated(&[], || {
        let operations = || [send(0, 0, &[1u8]), receive(0, 0, 1)];
        for (name, code, reason) in [
            (c"ncclRecv", SYSTEM_ERROR, "ncclRecv failed: unhandled system error"),
            (c"ncclGroupEnd", 99, "ncclGroupEnd failed: unknown result code"),
            (c"kernel", REMOTE_ERROR, "remote process exited"),
        ] {
            let mut comm = group(1).remove(0);
            fail(name, code, 0, 1);
            assert_fails(comm.run(&mut operations(), &patient()), reason);
            until(|| communicators() == 0);
            assert_fails(comm.run(&mut operations(), &patient()), "has been aborted");
            let mut again = operations();
            group(1)[0].run(&mut again, &patient()).unwrap();
            assert_eq!(result::<u8>(&again[1]), [1]);
        }
    });
}

#[test]
fn an_idle_stream_is_not_taken_for_the_end() {
    isolated(&[], || {
        stall(c"launch");
        let mut operations = [send(0, 0, &[1u8]), receive(0, 0, 1)];
        assert_fails(group(1)[0].run(&mut operations, &impatient()), "gave up");
    });
}

#[test]
fn memory_outlives_an_abort_that_blocks() {
    isolated(&[], || {
        stall(c"kernel");
        stall(c"abort");
        let mut operations = [send(0, 0, &[1u8; 100]), receive(0, 0, 100)];
        assert_fails(group(1)[0].run(&mut operations, &|| stalled() == 1), "gave up");
        assert!(result::<u8>(&operations[1]).is_empty(), "the target was left with the caller");
        // Memory is given back in the order of its drops.
        drop((operations, room(0, 1000)));
        until(|| used_bytes() < 1000);
        assert_eq!(used_bytes(), 200);
        release();
        until(|| used_bytes() == 0 && communicators() == 0);
    });
}

#[test]
fn memory_is_kept_for_good_after_an_abort_that_fails() {
    isolated(&[], || {
        stall(c"kernel");
        fail(c"ncclCommAbort", SYSTEM_ERROR, 0, 1);
        let mut operations = [send(0, 0, &[1u8; 100]), receive(0, 0, 100)];
        assert_fails(group(1)[0].run(&mut operations, &|| stalled() == 1), "gave up");
        drop((operations, room(0, 1000)));
        until(|| used_bytes() < 1000);
        assert_eq!(used_bytes(), 200);
    });
}

#[test]
fn a_drop_does_not_wait_for_an_abort_that_blocks() {
    isolated(&[], || {
        stall(c"abort");
        drop(group(1));
        assert_eq!(communicators(), 1);
        release();
        until(|| communicators() == 0);
    });
}
