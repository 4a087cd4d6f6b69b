//! The cases that both backends of a pipeline must pass, on any device.

pub mod bounds;
pub mod ends;
pub mod headers;
pub mod queues;
pub mod stage;

/// Expands to a module with one test for each case, given a backend and a `fn() -> Option<Rig>`.
macro_rules! pipeline_suite {
    ($module:ident, $backend:ident, $rig:expr) => {
        $crate::pipelines::pipeline_suite! {
            $module, $backend, $rig;
            queues::two_queues_between_one_pair_neither_block_nor_take_from_each_other
            queues::micro_batches_that_arrive_as_2_0_1_are_received_as_0_1_2
            queues::a_receive_that_finds_nothing_says_so_at_once_or_after_its_timeout
            queues::a_receive_that_names_no_source_takes_from_any
            queues::an_unknown_rank_or_a_caller_that_is_no_stage_is_an_error
            headers::a_large_header_and_a_message_with_no_tensors_both_arrive
            headers::tensors_of_any_layout_arrive_contiguous_on_the_input_device
            headers::the_header_comes_first_and_the_tensors_when_they_are_asked_for
            headers::messages_with_no_header_reuse_the_receivers_buffers
            headers::with_no_header_changed_shapes_are_an_error_and_the_message_stays
            headers::a_receive_that_is_dropped_while_tensors_move_loses_no_message
            headers::a_message_past_a_limit_is_refused
            bounds::two_stages_both_send_up_to_the_bound_before_they_receive
            bounds::a_full_queue_holds_its_sender_up_until_a_message_is_received
            bounds::a_stage_that_blocks_its_thread_still_has_its_queue_filled
            ends::a_dead_stage_is_an_error_at_both_its_neighbours
            ends::a_restarted_stage_joins_a_new_pipeline
            ends::closing_fails_what_waits
            ends::dropping_a_pipeline_frees_what_was_never_received_and_its_stages
        }
    };
    ($module:ident, $backend:ident, $rig:expr; $($file:ident::$case:ident)*) => {
        mod $module {
            #[allow(unused_imports)]
            use super::*;

            $(
                #[stayput::test]
                async fn $case() {
                    let rig: fn() -> Option<$crate::collectives::rank::Rig> = $rig;
                    if let Some(rig) = rig() {
                        let backend = stayput::pipeline::Backend::$backend;
                        let line = $crate::pipelines::stage::Line { rig, backend };
                        $crate::support::promptly($crate::pipelines::$file::$case(line)).await;
                    }
                }
            )*
        }
    };
}

pub(crate) use pipeline_suite;
