//! Fetching into the consumer's own buffers.

use std::sync::Arc;
use std::time::Duration;

use stayput::prelude::*;
use stayput::transport::{Region, RegionMut, Remote, Transfer, Transport, TransportSpec};
use stayput::{BoxError, Error, TensorError, put};
use stayput_conformance::Sample;

use crate::node::{block, nodes, sample};
use crate::support::{promptly, until_empty, until_stats};

over_each_transport! {
    a_fetch_into_buffers_lands_in_their_memory_and_pins_nothing,
    tied_and_strided_sources_land_in_plain_or_tied_buffers,
    buffers_that_differ_in_count_shape_or_dtype_are_refused_before_any_byte_is_written,
    buffers_come_back_untouched_from_a_timeout_before_the_object_is_finished,
}

fn address(tensor: &Tensor) -> usize {
    tensor.as_bytes().unwrap().as_ptr().addr()
}

fn grid(seed: u64) -> Tensor {
    Sample::new(DType::F32, &[4, 4], seed).tensor()
}

async fn a_fetch_into_buffers_lands_in_their_memory_and_pins_nothing(path: &str) {
    let [producer] = nodes(path).await;
    let mut buffer = sample(0);
    let place = address(&buffer);
    for seed in 1..4 {
        buffer = producer.make(seed).fetch().transport(path).into_buffers(buffer).await.unwrap();
        assert_eq!((&buffer, address(&buffer), buffer.is_unique()), (&sample(seed), place, true));
    }
    until_empty(&producer).await;
    let local = put(sample(9)).unwrap().fetch().into_buffers(buffer).await.unwrap();
    assert_eq!((&local, address(&local)), (&sample(9), place));
}

async fn tied_and_strided_sources_land_in_plain_or_tied_buffers(path: &str) {
    let [producer] = nodes(path).await;
    let (tied, alone) = (grid(1), grid(2).transpose(0, 1).unwrap());
    let wide = grid(3).slice(1, 2..3).unwrap().broadcast_to(&[4, 4]).unwrap();
    let sources = vec![tied.clone(), tied.clone(), tied.transpose(0, 1).unwrap(), alone, wide];
    let object = producer.echo_all(&sources);

    for ties in [false, true] {
        let mut buffers: Vec<_> = (10..15).map(grid).collect();
        if ties {
            buffers[1] = buffers[0].clone();
        }
        let places: Vec<_> = buffers.iter().map(address).collect();
        let filled = object.fetch().transport(path).into_buffers(buffers).await.unwrap();
        assert_eq!(filled, sources);
        assert_eq!(filled.iter().map(address).collect::<Vec<_>>(), places);
    }
}

async fn buffers_that_differ_in_count_shape_or_dtype_are_refused_before_any_byte_is_written(
    path: &str,
) {
    let [producer] = nodes(path).await;
    let object = producer.echo_all(vec![grid(1), grid(2)]);
    let shared = grid(4);
    let second = |tensor| vec![grid(3), tensor];
    let misfits = [
        (vec![grid(3)], "has 2 tensors, and there are 1 buffers"),
        (vec![grid(3), grid(4), grid(5)], "there are 3 buffers"),
        (second(grid(4).reshape(&[2, 8]).unwrap()), "buffer 1 is f32 [2, 8]"),
        (second(Tensor::zeros(DType::I32, &[4, 4]).unwrap()), "buffer 1 is i32"),
        (second(grid(4).transpose(0, 1).unwrap()), "buffer 1 is a strided view"),
        (second(shared.clone()), "buffer 1 shares its memory"),
        (vec![grid(3); 2], "buffer 1 is tied"),
    ];
    for (buffers, reason) in misfits {
        let before: Vec<_> = buffers.iter().map(|buffer| buffer.copy().unwrap()).collect();
        let failed = object.fetch().transport(path).into_buffers(buffers).await.unwrap_err();
        assert!(matches!(failed.error(), Error::Tensor(TensorError::Buffers { .. })), "{failed}");
        assert!(failed.to_string().contains(reason), "{failed}");
        assert_eq!(failed.into_buffers(), Some(before));
    }
    drop(object);
    until_empty(&producer).await;
}

async fn buffers_come_back_untouched_from_a_timeout_before_the_object_is_finished(path: &str) {
    let [producer] = nodes(path).await;
    let gate = block(&producer).await;
    let object = producer.make(1);
    let fetch = object.fetch().transport(path).timeout(Duration::from_millis(20));
    let failed = fetch.into_buffers(sample(0)).await.unwrap_err();
    assert!(matches!(failed.error(), Error::Timeout { .. }), "{failed}");
    let buffer = failed.into_buffers().unwrap();
    gate.open();
    assert_eq!(object.fetch().transport(path).await, Ok(sample(1)));
    assert_eq!(buffer, sample(0));
}

/// Writes to the first half of its target, then fails.
struct Halfway;

stayput::register_transport!(
    TransportSpec::one_sided("halfway", |_| Ok(Arc::new(Halfway))).rank(-1)
);

#[stayput::transport::async_trait]
impl Transport for Halfway {
    async fn probe(&self, _: &Remote) -> Result<(), BoxError> {
        Ok(())
    }

    fn describe(&self, _: &Transfer, _: &[Region]) -> Result<Vec<u8>, BoxError> {
        Ok(Vec::new())
    }

    async fn receive(&self, _: &Transfer, _: &[u8], to: &mut [RegionMut]) -> Result<(), BoxError> {
        let half = vec![0xff; to[0].len_bytes() / 2];
        to[0].write(0, &half)?;
        Err("the cable was pulled".into())
    }
}

#[stayput::test]
async fn buffers_come_back_invalid_from_a_fetch_that_fails_halfway_and_can_be_filled_again() {
    let [producer] = nodes("auto").await;
    let object = producer.make(1);
    let spoil = async |buffer: Tensor| {
        let fetch = object.fetch().transport("halfway").into_buffers(buffer);
        let failed = promptly(fetch).await.unwrap_err();
        assert!(failed.to_string().contains("the cable was pulled"), "{failed}");
        failed.into_buffers().unwrap()
    };
    let mut buffer = spoil(sample(0)).await;
    assert!(!buffer.is_valid());
    assert_eq!(buffer.as_bytes(), Err(TensorError::Invalid));
    assert_eq!(producer.echo(&buffer).await, Err(TensorError::Invalid.into()));
    buffer.copy_from(&sample(2)).unwrap();
    assert_eq!(buffer, sample(2));
    assert_eq!(object.fetch().into_buffers(spoil(buffer).await).await.unwrap(), sample(1));
    drop(object);
    until_empty(&producer).await;
}

#[stayput::test]
async fn nothing_writes_to_buffers_after_a_stream_has_timed_out() {
    const LARGE_BYTES: usize = 32 << 20;
    let [producer] = nodes("stream").await;
    let object = producer.make_all(vec![Sample::bytes(LARGE_BYTES, 1)]);
    let blank = Sample::bytes(LARGE_BYTES, 2).tensor();
    let mut timeout = Duration::ZERO;
    let filled = loop {
        let fetch = object.fetch().transport("stream").timeout(timeout);
        let failed = match promptly(fetch.into_buffers(vec![blank.copy().unwrap()])).await {
            Ok(filled) => break filled,
            Err(failed) => failed,
        };
        assert!(matches!(failed.error(), Error::Timeout { .. }), "{failed}");
        let mut buffer = failed.into_buffers().unwrap().remove(0);
        assert!(buffer.is_unique() && (!buffer.is_valid() || buffer == blank));
        buffer.copy_from(&blank).unwrap();
        until_stats(&producer, |s| s.fetches == 0).await;
        assert_eq!(buffer, blank);
        timeout = timeout * 2 + Duration::from_millis(1);
    };
    assert_eq!(filled, [Sample::bytes(LARGE_BYTES, 1).tensor()]);
}

#[stayput::test]
async fn buffers_are_matched_by_name_and_other_names_are_refused() {
    type Layers = std::collections::HashMap<String, Tensor>;
    let layers = |seed: u64| Layers::from_iter((0..16).map(|k| (format!("w{k}"), grid(seed + k))));
    let places =
        |layers: &Layers| Vec::from_iter((0..16).map(|k| address(&layers[&format!("w{k}")])));
    let (object, buffers) = (put(layers(0)).unwrap(), layers(100));
    let before = places(&buffers);
    let filled = object.fetch().into_buffers(buffers).await.unwrap();
    assert_eq!((places(&filled), filled), (before, layers(0)));

    let mut renamed = layers(100);
    let moved = renamed.remove("w3").unwrap();
    renamed.insert("bias".to_owned(), moved);
    let failed = object.fetch().into_buffers(renamed).await.unwrap_err();
    let text = failed.to_string();
    assert!(text.contains(r#"tensor "w3""#) && text.contains(r#"buffer "bias""#), "{text}");
    assert_eq!(failed.into_buffers().unwrap()["bias"], grid(103));
}
