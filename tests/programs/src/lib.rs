//! What the tests of the programs share.

use std::io::Write;

/// Says that the running test checks nothing, and why. It shows although the test passes.
pub fn skip(reason: &str) {
    let thread = std::thread::current();
    let line = format!("skipped {}: {reason}\n", thread.name().unwrap_or("a test"));
    // The harness captures `eprintln!`, but not this.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Whether the test may download GPT-2. If not, it is skipped.
pub fn has_models() -> bool {
    let may = std::env::var("STAYPUT_TEST_MODELS").as_deref() == Ok("1");
    if !may {
        skip("it downloads 548 MB; set STAYPUT_TEST_MODELS=1 to run it");
    }
    may
}

/// Whether NIXL works here. If not, its part of a test is skipped, or fails in CI.
pub fn has_nixl() -> bool {
    let Err(reason) = stayput_transports::nixl_status() else { return true };
    assert!(std::env::var_os("CI").is_none(), "CI must have NIXL: {reason}");
    skip(&reason);
    false
}
