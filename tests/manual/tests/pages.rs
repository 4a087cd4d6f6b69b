//! The manual's examples, which `build.rs` has put into the files of `pages/`.

// An example shows how to get a value, and need not use it.
#![allow(dead_code, unused_variables)]

include!(concat!(env!("OUT_DIR"), "/pages.rs"));
