//! What wraps refs is revoked as a whole, even when only the value is still held.

use std::time::Duration;

use stayput::pages::{PageList, PagePool};
use stayput::prelude::*;
use stayput::reshard::{Piece, Pieces, Sharded};
use stayput::{Error, UnifiedTensor, put};

use crate::support::{Gate, finished, promptly, until_stats};

const SOON: Duration = Duration::from_millis(20);
const NEVER: Duration = Duration::from_secs(3600);

fn pool() -> PagePool {
    PagePool::new(Device::CPU, DType::F32, &[1024], 4).unwrap()
}

fn rows() -> Tensor {
    Tensor::full(&[64, 64], 1f32).unwrap()
}

struct Prefill(PagePool);

#[stayput::actor]
impl Prefill {
    fn new() -> Self {
        Self(pool())
    }

    /// It waits for the pages that it gave out before.
    async fn pages(&self) -> PageList {
        self.0.publish(&self.0.allocate_within(4, NEVER).await.unwrap()).unwrap()
    }

    async fn pair(&self, gate: std::path::PathBuf) -> (u32, PageList) {
        Gate::pass(&gate);
        (7, self.pages().await)
    }

    fn others(&self) -> (UnifiedTensor, Sharded, ObjectRef<u32>) {
        let pieces = Pieces::from([("w".into(), Piece::share_of(&rows(), 0, 0, 1).unwrap())]);
        let table = UnifiedTensor::from_tensors(&[rows()], &[Device::CPU]).unwrap();
        (table, Sharded::from_iter([put(pieces).unwrap()]), put(7).unwrap())
    }
}

#[stayput::task]
fn passed_on(list: PageList, padding_bytes: usize) -> (PageList, String) {
    (list, "x".repeat(padding_bytes))
}

#[stayput::test]
async fn pages_come_back_from_a_list_that_is_held_for_ever() {
    let (prefill, mut held) = (Prefill::spawn().await.unwrap(), Vec::new());
    // Each case gets its pages only if the one before has given them back.
    let list = async || promptly(prefill.pages()).await.unwrap();

    let object = prefill.pages();
    held.push(promptly(&object).await.unwrap());
    object.revoke().await.unwrap();

    let object = prefill.pages();
    held.push(promptly(&object).await.unwrap());
    drop(object.lease(SOON));

    held.push(list().await.lease(SOON));
    held.push(list().await);
    held.last().unwrap().revoke().await.unwrap();

    for padding_bytes in [0, 100_000] {
        held.push(list().await);
        let object = passed_on::call(held.last().unwrap(), padding_bytes);
        finished(&object).await;
        object.revoke().await.unwrap();
    }

    // The lease comes before the value, and neither the tuple nor its part outlives the fetch.
    drop(list().await);
    let gate = Gate::new();
    let (_, part) = prefill.pair(gate.path()).lease(Duration::from_secs(1)).split();
    gate.open();
    held.extend(promptly(part).await);

    drop(list().await);
    for list in &held {
        let error = promptly(pool().fetch(list, NEVER)).await.unwrap_err();
        assert!(error.to_string().contains("revoked"), "{error}");
    }
}

#[stayput::test]
async fn a_table_and_a_sharded_version_end_with_their_ref_and_a_plain_ref_does_not() {
    let prefill = Prefill::spawn().await.unwrap();
    let object = prefill.others();
    let (table, version, plain) = promptly(&object).await.unwrap();
    until_stats(&prefill, |s| s.pinned_bytes >= 2 * rows().len_bytes() as u64).await;
    object.revoke().await.unwrap();
    until_stats(&prefill, |s| s.pinned_bytes == 0).await;
    assert!(matches!(promptly(&object).await, Err(Error::Revoked { .. })));
    assert!(promptly(version.layout()).await.unwrap_err().to_string().contains("revoked"));
    assert_eq!((table.shape(), promptly(plain).await), (&[64, 64][..], Ok(7)));
}
