//! A detached actor serves job after job, and keeps next to nothing of each.

#![allow(unsafe_code)]

use stayput::named;
use stayput::prelude::*;

use crate::harness::{Cluster, Process, hear, program_line, until};
use crate::support::until_stats;

/// The C library's `struct mallinfo2`.
#[repr(C)]
struct Heap([usize; 10]);

unsafe extern "C" {
    safe fn mallinfo2() -> Heap;
}

struct Service;

#[stayput::actor]
impl Service {
    fn new() -> Self {
        Self
    }

    fn echo(&self, tensor: Tensor) -> Tensor {
        tensor.copy().unwrap()
    }

    /// What is allocated in arenas, and in mappings of its own.
    fn heap_bytes(&self) -> usize {
        let Heap([_, _, _, _, mapped, _, _, in_arenas, ..]) = mallinfo2();
        mapped + in_arenas
    }
}

async fn use_once(service: &ServiceHandle) {
    service.echo(Tensor::full(&[100_000], 1u8).unwrap()).await.unwrap();
}

program! {
    async fn client() {
        use_once(&named("service").await.unwrap().unwrap()).await;
    }
}

program! {
    async fn owner() {
        // Blocks in a thread's cache would count as allocated.
        let spawn = Service::spawn().env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
        let service = spawn.name("service").detached().await.unwrap();
        // These fill its records of the latest calls and transfers.
        for _ in 0..1100 {
            use_once(&service).await;
        }
        futures::future::try_join_all((0..4096).map(|_| service.heap_bytes().into_future())).await.unwrap();
        println!("ready");
        loop {
            let turn = hear().await;
            if turn.is_empty() {
                break;
            }
            until_stats(&service, |s| s.holders.is_empty()).await;
            println!("{turn} {}", service.heap_bytes().await.unwrap());
        }
    }
}

#[test]
fn a_detached_actor_does_not_grow_with_the_jobs_that_call_it() {
    let cluster = Cluster::start(&[]);
    let mut owner = cluster.run(&[], "growth::owner");
    owner.line_with("ready");
    let mut keys = (0..).map(|turn| format!("turn {turn}:"));
    let mut heap_bytes = || {
        let key = keys.next().unwrap();
        owner.send(&key);
        owner.value_of(&key).parse::<usize>().unwrap()
    };
    let serve = |jobs| {
        for _ in 0..jobs / 2 {
            let clients = [(); 2].map(|()| cluster.run(&[], "growth::client"));
            clients.into_iter().for_each(|mut client| drop(client.succeeds()));
        }
    };
    // The first use of QUIC takes 53 KB for good. It may come at any time, in dialling a job that has
    // just ended.
    let mut over_quic = cluster.command(&["run"]);
    over_quic.env("STAYPUT_LINK", "quic").args(program_line("growth::client"));
    Process::start(&mut over_quic).succeeds();
    serve(20);
    let before = heap_bytes();
    serve(80);
    // That leaves room for its table of the latest deaths, which is not full yet. The last jobs'
    // connections keep their memory while they drain.
    until(&format!("it is near {before} bytes"), || {
        (heap_bytes() < before + 80 * 300).then_some(())
    });
    owner.succeeds();
}
