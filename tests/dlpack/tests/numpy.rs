//! Runs `check.py` on this package's library.

use std::io::Write;
use std::process::Command;

#[test]
fn tensors_pass_to_and_from_numpy() {
    let has_numpy = Command::new("python3").args(["-c", "import numpy"]).output();
    if !has_numpy.is_ok_and(|output| output.status.success()) {
        assert!(std::env::var_os("CI").is_none(), "CI must have NumPy");
        // The harness captures `eprintln!`, but not this.
        let _ = writeln!(std::io::stderr(), "skipped: python3 has no NumPy; use tests/run");
        return;
    }
    let library = std::env::current_exe().unwrap().with_file_name("libstayput_dlpack_bridge.so");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/check.py");
    let output = Command::new("python3").arg(script).arg(library).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.stdout.starts_with(b"NumPy agrees\n"));
    if !output.stdout.ends_with(b"PyTorch agrees\n") {
        let _ = writeln!(std::io::stderr(), "skipped DLPack with PyTorch: python3 lacks it");
    }
}
