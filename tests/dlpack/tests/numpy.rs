//! Runs `check.py` on this package's library.

use std::io::Write;
use std::process::Command;

fn python() -> Command {
    let Some(own) = std::env::var_os("STAYPUT_TEST_PYTHON") else { return Command::new("python3") };
    let mut python = Command::new(own);
    python.env_remove("PYTHONPATH");
    python
}

fn skip(library: &str) {
    assert!(std::env::var_os("CI").is_none(), "CI must have {library}");
    // The harness captures `eprintln!`, but not this.
    let _ = writeln!(
        std::io::stderr(),
        "skipped DLPack with {library}: name a Python that has it in STAYPUT_TEST_PYTHON"
    );
}

#[test]
fn tensors_pass_to_and_from_numpy_and_pytorch() {
    let has_numpy = python().args(["-c", "import numpy"]).output();
    if !has_numpy.is_ok_and(|output| output.status.success()) {
        return skip("NumPy");
    }
    let library = std::env::current_exe().unwrap().with_file_name("libstayput_dlpack_bridge.so");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/check.py");
    let output = python().arg(script).arg(library).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.stdout.starts_with(b"NumPy agrees\n"));
    if !output.stdout.ends_with(b"PyTorch agrees\n") {
        skip("PyTorch");
    }
}
