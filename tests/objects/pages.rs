//! Page pools, in host memory.

#[path = "../support/cache.rs"]
mod cache;

use std::time::Duration;

use cache::{Cache, CacheHandle, PAGE_BYTES, stream_pages};
use stayput::Error;
use stayput::pages::{PageError, PagePool};
use stayput::prelude::*;

use crate::support::{PATIENCE, stats};

over_each_transport!(
    lists_are_fetched_while_other_pages_are_written_and_every_page_comes_back,
    pages_land_in_the_consumers_pool_with_no_other_memory,
    a_shared_prefix_lives_until_its_last_list_has_gone,
    a_published_page_is_written_only_once_it_is_unshared,
    a_death_at_either_end_gives_the_others_pages_back,
);

async fn pair(transport: &str) -> (CacheHandle, CacheHandle) {
    let cache = async || Cache::spawn(8).transport(transport).await.unwrap();
    (cache().await, cache().await)
}

async fn lists_are_fetched_while_other_pages_are_written_and_every_page_comes_back(path: &str) {
    let (producer, consumer) = pair(path).await;
    stream_pages(&producer, &consumer).await;
    assert_eq!(stats(&producer).await.copies_on_write, 0);
}

async fn pages_land_in_the_consumers_pool_with_no_other_memory(path: &str) {
    let (producer, consumer) = pair(path).await;
    let list = producer.write(0, vec![1, 2, 3]).await.unwrap();
    let before = stats(&consumer).await;
    assert_eq!(consumer.take(0, &list).await, [1, 2, 3]);
    let after = stats(&consumer).await;
    assert_eq!(after.host_committed_bytes, before.host_committed_bytes);
    assert_eq!(after.moved[path].received_bytes, 3 * PAGE_BYTES as u64);
    assert_eq!(consumer.overwrite(0, 9).await.unwrap().0, Ok(()));

    // An empty list, and a list of the pool's own.
    assert_eq!(consumer.take(1, &producer.write(1, vec![]).await.unwrap()).await, [0; 0]);
    assert_eq!(producer.take(2, &list).await, [1, 2, 3]);
}

async fn a_shared_prefix_lives_until_its_last_list_has_gone(path: &str) {
    let (producer, consumer) = pair(path).await;
    let first = producer.write(0, vec![1, 2, 3, 4]).await.unwrap();
    producer.fork(1, 0, 2).await.unwrap();
    let second = producer.write(1, vec![5]).await.unwrap();
    drop([producer.finish(0), producer.finish(1)]);
    producer.until_free(3).await;
    assert_eq!(consumer.take(0, &first).await, [1, 2, 3, 4]);
    drop(first);
    producer.until_free(5).await;

    // Every other page is overwritten.
    drop(producer.write(2, vec![9; 5]).await.unwrap());
    drop(producer.finish(2));
    assert_eq!(consumer.take(1, &second).await, [1, 2, 5]);
    drop(second);
    producer.until_free(8).await;
}

async fn a_published_page_is_written_only_once_it_is_unshared(path: &str) {
    let (producer, consumer) = pair(path).await;
    let list = producer.write(0, vec![1, 2]).await.unwrap();
    let refused = producer.overwrite(0, 9).await.unwrap().0;
    assert!(matches!(refused, Err(PageError::Shared { index: 0, .. })), "{refused:?}");
    producer.unshare(0).await.unwrap();
    assert_eq!(producer.overwrite(0, 9).await.unwrap().0, Ok(()));
    assert_eq!(producer.marks(0).await, Ok(vec![9, 9]));
    assert_eq!(consumer.take(0, &list).await, [1, 2]);
}

async fn a_death_at_either_end_gives_the_others_pages_back(path: &str) {
    let ((producer, consumer), (doomed, _)) = (pair(path).await, pair(path).await);
    // The doomed one holds the list while it waits for pages of its own.
    drop(doomed.write(0, vec![0; 8]).await.unwrap());
    let waiting = doomed.fetch(1, producer.write(0, vec![1, 2]).await.unwrap(), PATIENCE);
    producer.finish(0).await.unwrap();
    assert_eq!(producer.free_pages().await, Ok(6));
    stayput::kill(&doomed).await;
    assert!(matches!(waiting.await, Err(Error::Died { .. })));
    producer.until_free(8).await;

    let list = producer.write(1, vec![3, 4]).await.unwrap();
    stayput::kill(&producer).await;
    let failed = consumer.fetch(0, &list, PATIENCE).await.unwrap().0;
    assert!(matches!(failed, Err(PageError::Runtime(Error::Died { .. }))), "{failed:?}");
    consumer.until_free(8).await;
}

#[stayput::test]
async fn too_many_pages_or_another_layout_is_an_error_that_takes_no_page() {
    let pool = PagePool::new(Device::CPU, DType::F32, &[4], 3).unwrap();
    let mut pages = pool.allocate(2).unwrap();
    pages[1].as_mut_slice::<f32>().unwrap().fill(1.5);
    let list = pool.publish(&pages).unwrap();
    let moment = Duration::from_millis(5);
    for error in [
        pool.allocate(2).unwrap_err(),
        pool.allocate_within(2, moment).await.unwrap_err(),
        pool.allocate_within(usize::MAX, Duration::MAX).await.unwrap_err(),
        pool.fetch(&list, moment).await.unwrap_err(),
    ] {
        assert!(matches!(error, PageError::Exhausted { free: 1, pages: 3, .. }), "{error}");
    }
    let other = PagePool::new(Device::CPU, DType::F32, &[2, 2], 3).unwrap();
    assert!(matches!(other.fetch(&list, moment).await, Err(PageError::Layout { .. })));
    assert!(matches!(other.publish(&pages), Err(PageError::Layout { .. })));
    assert_eq!((pool.allocate(1).unwrap()[0].index(), other.free_pages()), (2, 3));

    for (shape, pages) in [(&[4][..], 0), (&[0], 1), (&[usize::MAX / 8], 4), (&[1], usize::MAX)] {
        assert!(PagePool::new(Device::CPU, DType::F32, shape, pages).is_err());
    }
    drop(pool);
    assert_eq!(pages[1].tensor().to_vec(), Ok(vec![1.5f32; 4]));
}
