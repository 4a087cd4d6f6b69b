//! The macro that makes a test of each case.

/// Expands to a module with one test for each case, with the named transport forced.
///
/// A transport for devices passes a third argument, a `fn() -> Option<Devices>` that each test
/// calls first. On `None` the test says that it is skipped, and passes.
///
/// ```
/// use stayput_conformance::{Devices, transport_suite};
///
/// fn one_gpu() -> Option<Devices> {
///     stayput::Device::discover("cuda").ok().map(|_| Devices::new("cuda", 0.25))
/// }
///
/// transport_suite!(between_gpus, "stream", one_gpu);
/// # fn main() {}
/// ```
#[macro_export]
macro_rules! transport_suite {
    ($module:ident, $transport:expr $(,)?) => {
        $crate::transport_suite!($module, $transport, || Some($crate::Devices::host()));
    };
    ($module:ident, $transport:expr, $devices:expr $(,)?) => {
        $crate::__cases! {
            $module, $transport, $devices;
            every_size_arrives_exactly
            every_dtype_arrives_exactly
            one_read_of_15_000_ranges_arrives
            a_read_fills_the_consumers_own_buffers
            an_arena_added_after_the_peers_have_met_is_read
            nothing_is_left_in_either_store
            the_statistics_name_the_transport
            concurrent_transfers_over_one_pair_each_arrive_where_they_should
            one_object_goes_to_several_consumers_at_once
            crossing_transfers_both_complete
            a_ring_of_three_completes
            the_pair_stays_in_step_after_dropped_fetches
            freeing_and_reusing_memory_does_not_disturb_a_read
            a_producer_that_dies_before_a_read_gives_an_error
            a_producer_that_dies_during_a_read_gives_the_bytes_or_an_error
            a_consumer_that_dies_during_a_read_leaves_nothing_pinned
            a_crash_at_any_step_gives_the_bytes_or_an_error_and_leaks_nothing
            a_failure_at_any_step_of_a_transfer_is_an_error_and_the_next_one_works
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __cases {
    ($module:ident, $transport:expr, $devices:expr; $($case:ident)*) => {
        mod $module {
            #[allow(unused_imports)]
            use super::*;

            $(
                #[::stayput::test]
                async fn $case() {
                    let devices: fn() -> Option<$crate::Devices> = $devices;
                    $crate::__private::run($transport, devices(), $crate::__private::$case).await;
                }
            )*
        }
    };
}
