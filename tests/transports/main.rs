//! The built-in transports and two that a user might write, and the choice among them.

#[path = "../collectives/mod.rs"]
mod collectives;
mod faulty;
mod forcing;
mod groups;
mod memory_file;
mod nixl;
#[path = "../pipelines/mod.rs"]
mod pipelines;
mod selection;
mod socket;
#[path = "../support/mod.rs"]
mod support;

use stayput_conformance::transport_suite;

collectives::collective_suite!(host_backend, || Some(groups::HOST));
collectives::collective_suite!(host_backend_over_stream, groups::over_stream);

pipelines::pipeline_suite!(pipeline_over_calls, Calls, || Some(groups::HOST));
pipelines::pipeline_suite!(pipeline_over_a_group, Group, || Some(groups::HOST));
pipelines::pipeline_suite!(pipeline_over_calls_by_stream, Calls, groups::over_stream);
pipelines::pipeline_suite!(pipeline_over_a_group_by_stream, Group, groups::over_stream);

transport_suite!(shm, "shm");
transport_suite!(stream, "stream");
transport_suite!(users_one_sided, memory_file::NAME);
transport_suite!(users_two_sided, socket::NAME);
