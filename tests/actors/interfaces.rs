//! Traits as the interfaces of actors.

use std::collections::BTreeSet;
use std::path::PathBuf;

use futures::TryStreamExt;
use stayput::{Gang, Pool, Yield, named, this, try_join_all};

use crate::cast::pass_async;
use crate::support::{Gate, promptly};

#[stayput::interface(lane(side, limit = 2))]
trait Model {
    fn answer(&mut self, prompt: &str) -> Result<String, String>;

    #[stayput(lane = side)]
    async fn wait(&self, gate: PathBuf) {
        pass_async(gate).await;
    }

    async fn count(&self, to: u32, mut out: Yield<u32>) -> stayput::Result<()> {
        for number in 0..to {
            out.send(number).await?;
        }
        Ok(())
    }

    fn itself(&self) -> stayput::Result<ModelHandle> {
        this()
    }
}

#[stayput::interface]
trait Counted {
    fn calls(&self) -> u32;
}

#[derive(Default)]
struct Loud(u32);

#[stayput::actor(lane(own), implements(Counted, Model))]
impl Loud {
    #[stayput(lane = own)]
    fn thread(&self) -> bool {
        std::thread::current().name() != Some("main")
    }
}

impl Model for Loud {
    fn answer(&mut self, prompt: &str) -> Result<String, String> {
        self.0 += 1;
        Ok(prompt.to_uppercase())
    }
}

impl Counted for Loud {
    fn calls(&self) -> u32 {
        self.0
    }
}

#[derive(Default)]
struct Quiet;

#[stayput::actor(implements(Model))]
impl Quiet {}

impl Model for Quiet {
    fn answer(&mut self, prompt: &str) -> Result<String, String> {
        Ok(prompt.to_lowercase())
    }
}

#[stayput::test]
async fn one_actor_serves_its_own_methods_and_those_of_each_trait_on_their_lanes() {
    let (loud, gate) = (Loud::spawn().name("it").await.unwrap(), Gate::new());
    let model: ModelHandle = named("it").await.unwrap().unwrap();
    assert_eq!(model.answer("Hi").await.unwrap(), "HI");
    let waiting = model.wait(gate.path());
    gate.until_reached().await;
    assert_eq!(promptly(CountedHandle::from(loud.clone()).calls()).await, Ok(1));
    assert_eq!(promptly(loud.thread()).await, Ok(true));
    assert_eq!(promptly(model.itself()).await, Ok(loud.into()));
    gate.open();
    assert_eq!(waiting.await, Ok(()));

    let _quiet = Quiet::spawn().name("quiet").await.unwrap();
    let error = named::<CountedHandle>("quiet").await.unwrap_err();
    assert!(error.to_string().contains("is a `Quiet`, and the caller asks for a `Counted`"));
}

#[stayput::test]
async fn a_pool_and_a_gang_mix_types_and_a_pool_streams() {
    let pool: Pool<ModelHandle> = Pool::new(1, || Loud::spawn().upcast()).await.unwrap();
    pool.add(Quiet::spawn().upcast()).await.unwrap();
    let answers = (0..64).map(|key| pool.call_by_key(key, |model| model.answer("Hi")));
    let answers = BTreeSet::from_iter(try_join_all(answers).await.unwrap());
    assert_eq!(answers, ["HI", "hi"].map(String::from).into());

    for stream in [pool.stream(|it| it.count(3)), pool.stream_by_key("a", |it| it.count(3))] {
        let items: Vec<_> = stream.try_collect().await.unwrap();
        assert_eq!(try_join_all(items).await, Ok(vec![0, 1, 2]));
    }
    pool.resize(0).await.unwrap();
    let error = pool.stream(|it| it.count(3)).next().await.unwrap().unwrap_err();
    assert!(error.to_string().contains("no live actor"), "{error}");

    let member = |rank| if rank == 0 { Loud::spawn().upcast() } else { Quiet::spawn().upcast() };
    let gang: Gang<ModelHandle> = Gang::spawn(2, member).await.unwrap();
    assert_eq!(gang.all(|model| model.answer("Hi")).await.unwrap(), ["HI", "hi"]);
}

#[derive(Default)]
struct Twice;

#[stayput::actor(implements(Counted))]
impl Twice {
    fn calls(&self) -> u32 {
        0
    }
}

impl Counted for Twice {
    fn calls(&self) -> u32 {
        1
    }
}

#[stayput::test]
async fn an_actor_with_two_methods_of_one_name_does_not_start() {
    let error = Twice::spawn().await.unwrap_err();
    assert!(error.to_string().contains("two methods `calls`"), "{error}");
}
