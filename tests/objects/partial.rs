//! Reading some of an object's tensors, or a slice of one.

use std::collections::BTreeMap;

use stayput::prelude::*;
use stayput::{Error, TensorError, local_store_stats};

use crate::node::sample;
use crate::support::{finished, received_here, until_empty};

over_each_transport! {
    only_the_bytes_that_are_asked_for_move,
}

#[derive(Serialize, Deserialize)]
struct Model {
    step: u64,
    layers: BTreeMap<String, Tensor>,
    cache: Vec<(Tensor, Option<Tensor>)>,
    other: ObjectRef<u32>,
}

fn cube() -> Tensor {
    Tensor::from_fn(&[6, 50, 40], |i| i as f32).unwrap()
}

fn model() -> Model {
    Model {
        step: 3,
        layers: [("wte.weight".into(), cube()), ("bias".into(), sample(1))].into(),
        cache: vec![(sample(2), None), (sample(3), Some(sample(4)))],
        other: stayput::put(7).unwrap(),
    }
}

#[derive(Default)]
struct Maker;

#[stayput::actor]
impl Maker {
    fn model(&self) -> Model {
        model()
    }

    fn fail(&self) -> Result<Tensor, String> {
        Err("no luck".into())
    }
}

#[stayput::task]
fn compute() -> Model {
    model()
}

async fn only_the_bytes_that_are_asked_for_move(path: &str) {
    let maker = Maker::spawn().await.unwrap();
    let outline = stayput::via(&maker, path).model().outline().await.unwrap();
    let names: Vec<_> = outline.iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["cache.0.0", "cache.1.0", "cache.1.1", "layers.bias", "layers.wte.weight"]);
    let info = outline.get("layers.wte.weight").unwrap();
    assert_eq!((info.dtype(), info.shape()), (DType::F32, &[6, 50, 40][..]));
    assert_eq!(received_here().await, 0);

    assert_eq!(outline.fetch(["cache.1.1", "layers.bias"]).await, Ok(vec![sample(4), sample(1)]));
    let mut expected_bytes = 200_000;
    for (dim, range) in [(0, 2..3), (1, 10..25), (2, 39..40), (1, 7..7)] {
        let slice = outline.fetch_slice("layers.wte.weight", dim, range.clone()).await.unwrap();
        assert_eq!(slice, cube().slice(dim, range).unwrap());
        expected_bytes += slice.len_bytes() as u64;
    }
    assert_eq!(local_store_stats().await.unwrap().moved[path].received_bytes, expected_bytes);
    drop(outline);
    until_empty(&maker).await;
}

#[stayput::test]
async fn a_tasks_result_is_read_where_it_lies() {
    let outline = compute::call().outline().await.unwrap();
    assert_eq!(outline.fetch(["cache.0.0"]).await, Ok(vec![sample(2)]));
    assert_eq!(received_here().await, 100_000);
}

#[stayput::test]
async fn a_part_is_read_from_a_replica_once_the_producer_is_gone() {
    let (maker, keeper) = (Maker::spawn().await.unwrap(), Maker::spawn().await.unwrap());
    let object = maker.model();
    finished(&object).await;
    object.replicate_to(&keeper).await.unwrap();
    stayput::kill(&maker).await;
    assert_eq!(object.outline().await.unwrap().fetch(["layers.bias"]).await, Ok(vec![sample(1)]));
}

#[stayput::test]
async fn a_wrong_name_or_range_or_a_failed_call_is_an_error() {
    let outline = stayput::put((cube(), 1)).unwrap().outline().await.unwrap();
    let error = outline.fetch(["weight"]).await.unwrap_err().to_string();
    assert!(error.contains(r#"no tensor "weight""#) && error.contains(r#"["0"]"#), "{error}");
    for (dim, range) in [(3, 0..1), (0, 0..7)] {
        let slice = outline.fetch_slice("0", dim, range).await;
        assert!(matches!(slice, Err(Error::Tensor(TensorError::Shape { .. }))), "{slice:?}");
    }
    let failed = Maker::spawn().await.unwrap().fail().outline().await;
    assert!(matches!(failed, Err(Error::Method { .. })), "{failed:?}");

    let twice = [("a.b", "c"), ("a", "b.c")]
        .map(|(outer, inner)| (outer.to_owned(), BTreeMap::from([(inner.to_owned(), cube())])));
    let error = stayput::put(BTreeMap::from(twice)).unwrap().outline().await.unwrap_err();
    assert!(error.to_string().contains("two tensors are named"), "{error}");
}
