//! Chromium, driven over the pipes of its DevTools protocol.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::geteuid;
use serde_json::{Value, json};

use crate::harness::until;
use crate::support::skip;

/// A headless Chromium that reaches only loopback, or else the test is said to be skipped.
pub fn chromium(home: &Path) -> Option<Command> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let named = |folder: PathBuf| ["chromium", "chromium-browser"].map(|name| folder.join(name));
    let on_path = std::env::split_paths(&path).flat_map(named).find(|file| file.is_file());
    let Some(chromium) = std::env::var_os("CHROMIUM").map(PathBuf::from).or(on_path) else {
        skip("it needs chromium on PATH, or in CHROMIUM");
        return None;
    };
    let mut command = Command::new("sh");
    // The protocol's pipes are descriptors 3 and 4.
    command.args(["-c", r#"exec "$0" "$@" 3<&0 4>&1"#]).arg(chromium);
    command.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]);
    command.args(["--disable-background-networking", "--disable-component-update"]);
    command.args(["--disable-sync", "--no-proxy-server", "--disable-dev-shm-usage"]);
    command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    command.args(geteuid().is_root().then_some("--no-sandbox")).env("HOME", home);
    command.arg(format!("--user-data-dir={}", home.join("browser").display()));
    Some(command)
}

/// One tab.
pub struct Browser {
    child: Child,
    answers: BufReader<ChildStdout>,
    session: Value,
    asked: u64,
}

impl Browser {
    pub fn start(mut chromium: Command) -> Self {
        chromium.arg("--remote-debugging-pipe").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = chromium.stderr(Stdio::null()).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap());
        let mut browser = Self { child, answers, session: Value::Null, asked: 0 };
        let tab = browser.ask("Target.createTarget", json!({ "url": "about:blank" }));
        let attach = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session = browser.ask("Target.attachToTarget", attach)["sessionId"].take();
        browser
    }

    pub fn ask(&mut self, method: &str, params: Value) -> Value {
        self.asked += 1;
        let mut question = json!({ "id": self.asked, "method": method, "params": params });
        if !self.session.is_null() {
            question["sessionId"] = self.session.clone();
        }
        write!(self.child.stdin.as_mut().unwrap(), "{question}\0").unwrap();
        let messages = (&mut self.answers).split(0).map(Result::unwrap);
        let mut messages = messages.map(|it| serde_json::from_slice::<Value>(&it).unwrap());
        messages.find(|message| message["id"] == self.asked).expect("it has ended")["result"].take()
    }

    /// The value of an expression, or null if it throws. `at(selector)` is an element in it.
    pub fn value(&mut self, expression: &str) -> Value {
        let expression = format!("(at => ({expression}))(it => document.querySelector(it))");
        let asked = json!({ "expression": expression, "returnByValue": true });
        self.ask("Runtime.evaluate", asked)["result"]["value"].take()
    }

    #[track_caller]
    pub fn until(&mut self, condition: &str) {
        until(condition, || (self.value(condition) == true).then_some(()));
    }

    #[track_caller]
    pub fn until_text(&mut self, selector: &str, text: &str) {
        self.until(&format!("at({selector:?}).innerText.includes({text:?})"));
    }

    pub fn press(&mut self, key: &str, code: u32) {
        for kind in ["keyDown", "keyUp"] {
            let event = json!({ "type": kind, "key": key, "windowsVirtualKeyCode": code });
            self.ask("Input.dispatchKeyEvent", event);
        }
    }

    pub fn resize(&mut self, width: u32) {
        let size =
            json!({ "width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false });
        self.ask("Emulation.setDeviceMetricsOverride", size);
    }
}

/// It ends when its pipe closes.
impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
