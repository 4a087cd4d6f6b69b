//! Runs an example as a user does.

use std::process::Output;
use std::time::Duration;

use tokio::process::Command;

/// Long enough to download a model.
const PATIENCE: Duration = Duration::from_secs(600);

async fn run(program: &str, arguments: &[&str]) -> Output {
    run_to_its_end(Command::new(program).args(arguments)).await
}

pub async fn run_to_its_end(command: &mut Command) -> Output {
    let output = command.kill_on_drop(true).output();
    tokio::time::timeout(PATIENCE, output).await.expect("it hangs").unwrap()
}

/// Its standard output and its standard error.
pub async fn succeeds(program: &str, arguments: &[&str]) -> (String, String) {
    let Output { status, stdout, stderr } = run(program, arguments).await;
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(status.success(), "{arguments:?}: {status}\n{stdout}{stderr}");
    (stdout, stderr)
}

/// Checks that it fails, and says `text`.
pub async fn fails(program: &str, arguments: &[&str], text: &str) {
    let output = run(program, arguments).await;
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && said.contains(text), "{arguments:?}: {output:?}");
}

/// Checks where an example says that it computed, when it was given `device`.
pub fn computed_on(device: &str, said: &str) {
    let expected = if cfg!(feature = "cuda") { device } else { "cpu" };
    assert!(said.contains(&format!("arithmetic: {expected}\n")), "{device}: {said}");
}

/// The values of `--device` that can work here.
pub fn devices() -> Vec<&'static str> {
    if stayput::Device::discover("cuda").is_ok_and(|gpus| !gpus.is_empty()) {
        return vec!["cpu", "cuda"];
    }
    stayput_programs::skip("its part with --device cuda needs a GPU or the driver double");
    vec!["cpu"]
}
