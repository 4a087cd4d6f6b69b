//! Taking an object from a holder that is stuck.

use std::time::Duration;

use stayput::Error;

use crate::cast::{Record, block};
use crate::support::{finished, promptly, stats, until_empty, until_stats};

#[stayput::test]
async fn a_stuck_holder_loses_an_object_that_is_revoked_or_whose_lease_runs_out() {
    let record = Record::new();
    let (producer, holder) = (record.worker().await, record.worker().await);
    for (is_leased, has_read) in [(false, false), (false, true), (true, false), (true, true)] {
        let object = producer.make(1);
        finished(&object).await;
        holder.hold(&object).await.unwrap();
        if has_read {
            assert_eq!(holder.read(1).await, Ok(true));
        }
        let gate = block(&holder).await;
        assert!(stats(&producer).await.pinned_bytes > 0);
        match is_leased {
            true => drop(object.clone().lease(Duration::from_millis(20))),
            false => promptly(object.revoke()).await.unwrap(),
        }
        until_stats(&producer, |s| s.host_used_bytes == 0).await;
        assert!(matches!(promptly(&object).await, Err(Error::Revoked { .. })));

        gate.open();
        let error = promptly(holder.read(1)).await.unwrap_err();
        assert!(error.to_string().contains("Revoked"), "{error}");
        drop((object, holder.let_go()));
        until_empty(&producer).await;
    }
}

#[stayput::test]
async fn a_revoked_objects_memory_comes_back_only_once_no_view_uses_it() {
    let record = Record::new();
    let (producer, holder) = (record.worker().await, record.worker().await);
    let object = producer.make(1);
    holder.keep(&object).await.unwrap();
    promptly(object.revoke()).await.unwrap();
    producer.scribble().await.unwrap();
    assert_eq!(holder.keeps_sample(1).await, Ok(true));
    holder.let_go().await.unwrap();
    until_stats(&producer, |s| s.host_used_bytes == 0).await;
}

#[stayput::test]
async fn a_revoked_result_is_not_rebuilt() {
    let record = Record::new();
    let (producer, holder) = (record.restartable().await, record.worker().await);
    let object = producer.derive(1);
    holder.hold(&object).await.unwrap();
    assert_eq!(holder.read(1).await, Ok(true));
    promptly(object.revoke()).await.unwrap();
    until_stats(&producer, |s| s.host_used_bytes == 0).await;
    assert!(promptly(holder.read(1)).await.unwrap_err().to_string().contains("Revoked"));
    assert_eq!(record.lines(), ["derive@0"]);
}
