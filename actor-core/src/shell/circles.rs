//! Finding calls that wait for each other across actors, and saying so.
//!
//! A method that has awaited for a whole period asks, from process to process, what each object waits
//! for. A circle may still break, as by a timeout, so nothing is failed.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use stayput_gpu_objects::{ObjectId, log};
use stayput_transports::link::Peer;
use tokio::sync::oneshot;

use super::command::{Command, Timer};
use super::runtime::Runtime;
use crate::proto::inspection::Waiting;
use crate::proto::request::Explain;

const LONGEST_PERIOD: Duration = Duration::from_secs(10);
/// How many objects are looked up for one actor in one period.
const LOOKUPS: usize = 64;

fn period(runtime: &Runtime) -> oneshot::Receiver<()> {
    let (waker, over) = oneshot::channel();
    runtime.submit(Command::After(runtime.detection().min(LONGEST_PERIOD), Timer::Wake(waker)));
    over
}

/// Watches one actor until `awaiting`, which gives its calls that await something, gives none.
pub async fn watch(runtime: Runtime, awaiting: impl Fn() -> FxHashSet<ObjectId>) {
    // Each with whether it has been told of.
    let mut earlier = FxHashMap::<ObjectId, bool>::default();
    loop {
        let _ = period(&runtime).await;
        let calls = awaiting();
        if calls.is_empty() {
            return;
        }
        earlier.retain(|call, _| calls.contains(call));
        let mut lookups = LOOKUPS;
        for (&call, is_told) in earlier.iter_mut().filter(|(_, is_told)| !**is_told) {
            let found = tokio::select! {
                found = circle(&runtime, call, &mut lookups) => found,
                _ = period(&runtime) => break,
            };
            let Some(circle) = found else { continue };
            *is_told = true;
            // Each of the methods in it finds it, and one tells.
            if circle.iter().filter(|link| link.is_running).all(|link| call <= link.object) {
                let names = Vec::from_iter(circle.iter().map(|link| format!("({})", link.made_by)));
                let names = names.join(", which waits for ");
                log!(
                    WARN,
                    "a circle of waits: {names}, which waits for the first; give one of the methods a \
                     lane, or pass its ref on without awaiting it; `stayput why {call}` shows more"
                );
            }
        }
        calls.into_iter().for_each(|call| _ = earlier.entry(call).or_default());
    }
}

struct Link {
    object: ObjectId,
    made_by: String,
    is_running: bool,
    /// What it waits for that has not been followed, each with its keeper.
    rest: Vec<(ObjectId, Arc<Peer>)>,
}

/// A way from one of this process's calls back to it.
async fn circle(runtime: &Runtime, call: ObjectId, lookups: &mut usize) -> Option<Vec<Link>> {
    let (mut path, mut seen) = (Vec::<Link>::new(), FxHashSet::default());
    let (mut object, mut keeper) = (call, runtime.me.clone());
    loop {
        if seen.insert(object) {
            *lookups = lookups.checked_sub(1)?;
            let mut asked = runtime.ask_patiently(&keeper, Explain { object });
            if let Ok(Some(explained)) = asked.reply().await {
                let (made_by, Waiting { objects, keepers, running_for, .. }) = *explained;
                let keepers = FxHashMap::from_iter(keepers);
                let kept = |id| (id, keepers.get(&id).unwrap_or(&keeper).clone());
                let rest = objects.into_iter().map(kept).collect();
                path.push(Link { object, made_by, is_running: running_for.is_some(), rest });
            }
        } else if object == call {
            return Some(path);
        }
        (object, keeper) = loop {
            match path.last_mut()?.rest.pop() {
                Some(next) => break next,
                None => drop(path.pop()),
            }
        };
    }
}
