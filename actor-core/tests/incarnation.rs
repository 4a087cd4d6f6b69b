//! When an actor that is moving gives up the calls that it has not started.

use stayput_actor_core::proto::incarnation::{Action, Incarnation};
use stayput_gpu_objects::{ObjectId, ProcessId};

#[test]
fn short_calls_between_two_looks_count_as_progress() {
    let object = |sequence| ObjectId::new(ProcessId::from_bits(1), sequence);
    let mut incarnation = Incarnation::new("it".into(), 0, object(0), object(1));
    let declines = |incarnation: &mut Incarnation| {
        incarnation.handle_progress(false);
        matches!(incarnation.poll_action(), Some(Action::Decline(_)))
    };
    for call in 2..40 {
        assert!(!declines(&mut incarnation));
        incarnation.handle_result(object(call), None);
    }
    assert_eq!((1..40).find(|_| declines(&mut incarnation)), Some(12));
}
