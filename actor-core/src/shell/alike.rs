//! The calls of a loop mostly differ only in their arguments, and then have one copy of the rest.

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::thread::LocalKey;

/// The value that this thread has last shared.
pub type Last<T> = RefCell<Weak<T>>;

/// It works in a thread's destructors too.
pub fn share<T: PartialEq>(last: &'static LocalKey<Last<T>>, value: T) -> Arc<T> {
    let earlier = last.try_with(|last| last.borrow().upgrade()).ok().flatten();
    earlier.filter(|earlier| **earlier == value).unwrap_or_else(|| {
        let own = Arc::new(value);
        let _ = last.try_with(|last| last.replace(Arc::downgrade(&own)));
        own
    })
}
