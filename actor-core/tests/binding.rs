//! What a binding for another language does: it owns its `main`, and makes its actor types at run time.

use std::cell::Cell;
use std::rc::Rc;

use futures::future::LocalBoxFuture;
use stayput_actor_core::driver::*;

const TEST: &str = "a_program_starts_and_ends_drivers_whose_actor_types_are_made_at_run_time";

struct Counter {
    step: u64,
    total: Cell<u64>,
}

impl Instance for Counter {
    fn run(&self, _: u32, mut inputs: Inputs) -> LocalBoxFuture<'_, Returned> {
        Box::pin(async move {
            self.total.set(self.total.get() + self.step * inputs.take::<u64>("steps")?);
            publish((self.total.get(), std::env::current_exe().unwrap()))
        })
    }

    fn stop(&self) -> LocalBoxFuture<'_, Result<(), Failure>> {
        Box::pin(async { Ok(()) })
    }
}

/// A type's key is the step that it counts in.
fn counter_type(key: &str) -> Option<ActorType> {
    let step = key.parse().ok()?;
    let add = MethodSpec { name: "add", signature: "add(steps)", ..MethodSpec::CONSTRUCTOR };
    let spec = ActorSpec {
        key: key.to_owned().leak(),
        name: format!("CountBy{step}").leak(),
        constructor_id: 0,
        interfaces: &[],
        lanes: &[LaneSpec { name: "default", limit: 1, threads: 1, ordered: true }],
        methods: vec![add].leak(),
        has_stop_hook: false,
    };
    let construct = move |mut inputs: Inputs| -> LocalBoxFuture<'static, _> {
        Box::pin(async move {
            Ok(Constructed::Local(Rc::new(Counter {
                step,
                total: Cell::new(inputs.take("total")?),
            })))
        })
    };
    Some(ActorType { spec: Box::leak(Box::new(spec)), construct: Box::leak(Box::new(construct)) })
}

#[test]
fn a_program_starts_and_ends_drivers_whose_actor_types_are_made_at_run_time() {
    serve_if_worker(Box::new(counter_type), || {});
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let executable = folder.path().canonicalize().unwrap().join("interpreter");
    std::fs::hard_link(std::env::current_exe().unwrap(), &executable).unwrap();
    for step in [2, 5] {
        let arguments = [TEST, "--exact", "--nocapture"].map(str::to_owned).into();
        let driver = Driver::start(
            Launch { executable: executable.clone(), arguments, ..Launch::default() },
            Cluster::OfTest,
        )
        .unwrap();
        driver.serve_all_threads();
        let spec = counter_type(&step.to_string()).unwrap().spec;
        let spawn = spawn_as(spec, Arguments::default().with::<u64>(100), |raw| raw);
        let counter = driver.block_on(async { spawn.await }).unwrap();
        let add = || counter.call::<(u64, _)>(spec, 0, Arguments::default().with::<u64>(3));
        assert_eq!(driver.block_on(add().into_future()), Ok((100 + 3 * step, executable.clone())));
        std::thread::spawn(|| stayput_actor_core::put(1).map(drop)).join().unwrap().unwrap();

        drop(driver);
        let late = stayput_transports::block_on(add().into_future());
        assert_eq!(late, Err(stayput_actor_core::Error::Shutdown));
    }
}
