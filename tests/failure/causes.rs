//! What an error says of a death.

use stayput::cluster::LocalNode;
use stayput::{DeathCause, Error};

use crate::cast::cause;
use crate::support::promptly;

#[derive(Default)]
struct Doomed;

#[stayput::actor]
impl Doomed {
    fn panic(&self) {
        panic!("index 9 of 3");
    }

    fn abort(&self) {
        (0..100).for_each(|line| eprintln!("line {line}"));
        std::process::abort();
    }

    fn nothing(&self) {}
}

#[stayput::test]
async fn a_panic_a_signal_a_lost_node_and_a_kill_are_told_apart() {
    let actor = Doomed::spawn().await.unwrap();
    assert!(matches!(promptly(actor.panic()).await, Err(Error::Panic { .. })));
    let after = cause(promptly(actor.nothing()).await);
    assert!(matches!(&after, DeathCause::Panicked(text) if text.contains("index 9")), "{after}");

    let actor = Doomed::spawn().await.unwrap();
    assert_eq!(cause(promptly(actor.abort()).await), DeathCause::Signal(6));

    let node = LocalNode::new("far").start().unwrap();
    let actor = Doomed::spawn().on_node(&node).await.unwrap();
    let watch = stayput::watch(&actor);
    stayput::chaos::crash_node(&node).await.unwrap();
    assert_eq!(cause::<()>(Err(promptly(watch).await)), DeathCause::NodeLost(node));

    let actor = Doomed::spawn().await.unwrap();
    stayput::kill(&actor).await;
    assert_eq!(cause(promptly(actor.nothing()).await), DeathCause::Killed);
}

#[stayput::test]
async fn a_death_carries_the_last_lines_of_standard_error() {
    let actor = Doomed::spawn().await.unwrap();
    let error = promptly(actor.abort()).await.unwrap_err();
    let Error::Died { stderr, .. } = &error else { panic!("{error}") };
    assert_eq!(stderr.last().unwrap(), "line 99");
    assert!((2..100).contains(&stderr.len()) && error.to_string().ends_with("line 99"), "{error}");
}
