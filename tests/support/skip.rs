//! Saying that a test lacks what it needs.

use std::io::Write;
use std::sync::LazyLock;

use stayput_scheduler::config::Config;
use stayput_transports::NixlStatus;

/// Says that the running test checks nothing, or less, and why. It shows although the test passes. In
/// CI it is a failure.
pub fn skip(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "CI must run this test: {reason}");
    skip_on_this_machine(reason);
}

/// Likewise for what no package or setting can give a machine, so that CI may lack it too.
pub fn skip_on_this_machine(reason: &str) {
    let thread = std::thread::current();
    let line = format!("skipped {}: {reason}\n", thread.name().unwrap_or("a test"));
    // The harness captures `eprintln!`, but not this.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// What NIXL would run on with this process's settings, in a test that may have no cluster.
pub fn nixl_status() -> Result<NixlStatus, String> {
    let config = Config::load(&[])?;
    config.process.libraries.set_for_process();
    Ok(stayput_transports::nixl_status(&config.net_devices)?)
}

/// Whether NIXL works here. If not, its part of a test is skipped, or fails in CI.
pub fn has_nixl() -> bool {
    static LACK: LazyLock<Option<String>> = LazyLock::new(|| nixl_status().err());
    let Some(reason) = &*LACK else { return true };
    skip(reason);
    false
}
