//! What may overtake a message that waits for a ref's keeper.

use std::net::Ipv4Addr;
use std::sync::Arc;

use stayput_actor_core::proto::message::{CallHeader, Message, RefTable, WireArgument};
use stayput_actor_core::proto::outbox::Outbox;
use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_transports::link::Peer;

fn peer(bits: u64) -> Arc<Peer> {
    let address = (Ipv4Addr::LOCALHOST, 1).into();
    Arc::new(Peer { id: ProcessId::from_bits(bits), name: bits.to_string(), address })
}

/// The reply that ends `revoke` does, so its holder could otherwise read the object after that.
#[test]
fn a_revocation_overtakes_a_call_that_is_held_back() {
    let [me, holder, keeper] = [1, 2, 3].map(peer);
    let object = ObjectId::new(me.id, 0);
    let (keepers, refs) = (vec![keeper], vec![(object, Some(0))]);
    let call = Message::Call {
        sequence: 1,
        header: CallHeader::new(object, "f()", None),
        will_ask: false,
        arguments: vec![WireArgument::Inline { body: Vec::new(), refs: 1 }],
        refs: Some(
            RefTable { loan: None, keepers, refs, spare_of: vec![], unsure: vec![0] }.into(),
        ),
    };
    let mut outbox = Outbox::new(me.id);
    let mut leaves = |message| outbox.handle_message(&holder, message, |_| false).is_some();
    assert!(!leaves(call));
    assert!(!leaves(Message::Subscribe(object)));
    assert!(leaves(Message::Revoked(object)));
}
