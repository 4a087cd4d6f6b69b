//! Tasks: functions that run on any worker, near their inputs.

use super::argument::Arguments;
use crate::proto::spec::ActorSpec;
use crate::shell::proxy_call::task;
use crate::shell::runtime::Runtime;
use crate::{Needs, ObjectRef, host};

/// Like [`run_task`], for an `async fn`.
pub fn run_async_task<T>(
    spec: &'static ActorSpec,
    mut needs: Needs,
    arguments: Arguments,
) -> ObjectRef<T> {
    needs.0.is_async = true;
    run_task(spec, needs, arguments)
}

/// The body of a task's generated `call_with`.
pub fn run_task<T>(
    spec: &'static ActorSpec,
    Needs(needs): Needs,
    arguments: Arguments,
) -> ObjectRef<T> {
    let runtime = match Runtime::current() {
        Ok(runtime) => runtime,
        Err(error) => return ObjectRef::refused(&Runtime::dormant(), error),
    };
    let deadline = host::deadline();
    let start =
        |arguments| task::start(&runtime, spec, needs, (host::lineage(), deadline), arguments);
    let started = arguments.prepare(&runtime).and_then(start);
    started
        .map_or_else(|error| ObjectRef::refused(&runtime, error), |it| ObjectRef::due(it, deadline))
}
