//! The cases that every collective backend must pass.

pub mod agreement;
pub mod deaths;
pub mod p2p;
pub mod rank;
pub mod results;

/// Expands to a module with one test for each case, given a `fn() -> Option<Rig>`.
macro_rules! collective_suite {
    ($module:ident, $rig:expr) => {
        $crate::collectives::collective_suite! {
            $module, $rig;
            results::every_collective_is_right_for_any_length_and_group_size
            results::every_reduction_is_right_for_every_type
            results::a_large_sum_of_two_is_right_to_its_last_element
            results::a_strided_view_gives_the_right_results
            results::all_reduce_on_floats_gives_the_same_bits_on_every_rank
            results::an_actor_in_several_groups_may_issue_them_in_any_order
            results::a_group_made_and_destroyed_100_times_leaves_nothing
            p2p::a_batch_exchanges_with_the_next_and_the_previous_rank
            p2p::large_sends_listed_first_do_not_deadlock
            p2p::a_batch_meets_a_peers_separate_receive_and_send
            p2p::a_bad_batch_is_refused_before_anything_is_sent
            p2p::two_of_three_ranks_can_begin_with_a_batch
            p2p::a_rank_sends_to_itself_in_a_batch
            p2p::a_tensor_that_is_overwritten_and_dropped_during_its_isend_arrives_as_it_was
            agreement::ranks_that_disagree_each_get_an_error_that_names_both
            agreement::ranks_that_wait_for_each_other_get_an_error_that_names_the_order
            agreement::a_rank_that_never_arrives_is_named
            agreement::one_ranks_bad_argument_reaches_the_others
            agreement::a_caller_outside_the_group_is_told_so
            deaths::a_killed_rank_fails_every_survivor_and_they_form_again
            deaths::a_rank_that_stops_after_its_part_fails_only_what_needs_it
            deaths::a_group_keeps_no_member_alive_and_a_lingering_one_stalls_nothing
            deaths::destroying_a_group_fails_what_is_pending
        }
    };
    ($module:ident, $rig:expr; $($file:ident::$case:ident)*) => {
        mod $module {
            #[allow(unused_imports)]
            use super::*;

            $(
                #[stayput::test]
                async fn $case() {
                    let rig: fn() -> Option<$crate::collectives::rank::Rig> = $rig;
                    if let Some(rig) = rig() {
                        $crate::support::promptly($crate::collectives::$file::$case(rig)).await;
                    }
                }
            )*
        }
    };
}

pub(crate) use collective_suite;
