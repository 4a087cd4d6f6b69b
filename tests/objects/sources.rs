//! Every operation on a ref, against every source of refs and every size of value.

use std::collections::HashMap;

use stayput::chaos::Process;
use stayput::prelude::*;
use stayput::{Error, Result, Yield, put};

use crate::support::promptly;

type Inner = (String, HashMap<String, Tensor>);
type Value = (u32, Inner);

/// The bytes of text, and the elements of each of eight tensors.
type Size = (usize, Option<usize>);

/// Small enough to ride in a reply, too large for that, and with small and large tensors.
const SIZES: [Size; 4] = [(3, None), (100_000, None), (3, Some(4)), (100_000, Some(100_000))];

fn value((text_bytes, len): Size, seed: u32) -> Value {
    let tensor = |k: u32| Some((format!("t{k}"), Tensor::full(&[len?], seed + k).unwrap()));
    (seed, ("x".repeat(text_bytes), (0..8).filter_map(tensor).collect()))
}

#[stayput::task]
fn made(size: Size) -> Value {
    value(size, 7)
}

#[derive(Default)]
struct Maker;

#[stayput::actor]
impl Maker {
    fn make(&self, size: Size) -> Value {
        value(size, 7)
    }

    #[stayput(retries = 1)]
    fn retried(&self, size: Size) -> Value {
        value(size, 7)
    }

    fn wrapped(&self, size: Size) -> (bool, Value) {
        (true, value(size, 7))
    }

    async fn items(&self, size: Size, mut items: Yield<Value>) -> Result<()> {
        items.send(value(size, 7)).await
    }

    fn echo(&self, value: Value) -> Value {
        value
    }

    async fn split_nested(&self, refs: Vec<ObjectRef<Value>>) -> Result<Inner> {
        refs[0].clone().split().1.await
    }
}

#[derive(Clone, Copy, Debug)]
enum Source {
    Put,
    Call,
    Task,
    RetriedCall,
    CallDuringARestart,
    StreamItem,
    Part,
    Replica,
    Copy,
}

/// A ref to `value(size, 7)`, and the actor that must live for its sake.
async fn obtain(
    source: Source,
    size: Size,
    other: &MakerHandle,
) -> (ObjectRef<Value>, MakerHandle) {
    let is_restarted = matches!(source, Source::RetriedCall | Source::CallDuringARestart);
    let maker = Maker::spawn().max_restarts(is_restarted.into()).await.unwrap();
    let object = match source {
        Source::Put => put(value(size, 7)).unwrap(),
        Source::Call => maker.make(size),
        Source::Task => made::call(size),
        Source::RetriedCall => maker.retried(size),
        Source::CallDuringARestart => {
            Process::of(&maker).crash().await.unwrap();
            maker.make(size)
        }
        Source::StreamItem => maker.items(size).next().await.unwrap().unwrap(),
        Source::Part => maker.wrapped(size).split().1,
        Source::Replica | Source::Copy => {
            let object = maker.make(size);
            match source {
                Source::Replica => object.replicate_to(other).await.unwrap(),
                _ => drop((&object).await.unwrap()),
            }
            stayput::kill(&maker).await;
            object
        }
    };
    (object, maker)
}

/// The names of the operations that went wrong. Each gets a ref that no other has touched.
async fn failures(source: Source, size: Size, other: &MakerHandle) -> Vec<String> {
    let (expected, mut failures) = (value(size, 7), Vec::new());
    let mut check = async |name: &str, work: &dyn Fn(ObjectRef<Value>) -> Checked| {
        let (object, _maker) = obtain(source, size, other).await;
        match promptly(work(object)).await {
            Ok(found) if found == expected => {}
            outcome => {
                failures.push(format!("{name} of {source:?}, {size:?}: {:?}", outcome.err()))
            }
        }
    };
    type Checked = futures::future::LocalBoxFuture<'static, Result<Value>>;
    macro_rules! check {
        ($name:literal, |$object:ident, $other:ident| $body:expr) => {
            check($name, &|$object| {
                let $other = other.clone();
                Box::pin(async move { $body })
            })
            .await
        };
    }
    check!("await", |object, _other| object.await);
    check!("passing", |object, other| other.echo(object).await);
    check!("split", |object, _other| {
        let (number, inner) = object.split();
        let (text, tensors) = inner.split();
        Ok((number.await?, (text.await?, tensors.await?)))
    });
    check!("split after wait", |object, _other| {
        stayput::wait([object.clone()], 1, None).await;
        let (number, inner) = object.split();
        Ok((number.await?, inner.await?))
    });
    check!("split elsewhere", |object, other| Ok((
        7,
        other.split_nested(vec![object.clone()]).await?
    )));
    check!("into_buffers", |object, _other| {
        let buffers = value(size, 100);
        let place = |value: &Value| value.1.1.get("t3").map(|it| it.as_bytes().unwrap().as_ptr());
        let before = place(&buffers);
        let filled = object.fetch().into_buffers(buffers).await.map_err(Error::from)?;
        Ok((filled.0 + u32::from(place(&filled) != before), filled.1))
    });
    check!("outline", |object, _other| {
        let outline = object.outline().await?;
        let names = Vec::from_iter(outline.iter().map(|(name, _)| name.to_owned()));
        let keys = names.iter().map(|name| name.trim_start_matches("1.1.").to_owned());
        Ok((7, ("x".repeat(size.0), keys.zip(outline.fetch(&names).await?).collect())))
    });
    check!("replicate", |object, other| object.replicate_to(&other).await.and(object.await));
    failures
}

#[stayput::test]
async fn every_operation_works_on_every_source_of_refs_and_size_of_value() {
    use Source::*;
    let (other, mut all) = (Maker::spawn().await.unwrap(), Vec::new());
    for source in
        [Put, Call, Task, RetriedCall, CallDuringARestart, StreamItem, Part, Replica, Copy]
    {
        for size in SIZES {
            all.extend(failures(source, size, &other).await);
        }
    }
    assert!(all.is_empty(), "{all:#?}");
}
