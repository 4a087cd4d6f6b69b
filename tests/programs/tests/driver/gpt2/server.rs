//! The example `completions_server`, on a cluster, with OpenAI's own client.

use std::collections::HashMap;
use std::process::Stdio;

use serde_json::{Value, json};
use stayput_programs::{has_models, skip};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use super::small_model::small_model;
use super::{PREFILL_DECODE, generate};
use crate::example::run_to_its_end;
use crate::support::{eventually, promptly};

const SERVER: &str = env!("CARGO_BIN_EXE_completions-server-example");
const CLIENT: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/completions_server/client.py");

struct Running {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    async fn line(&mut self) -> Option<String> {
        self.lines.next_line().await.unwrap()
    }
}

struct Server {
    url: String,
    _running: Running,
}

impl Server {
    async fn start(command: &mut Command, model: &str) -> Self {
        let mut running =
            Running::start(command.args(["--model", model, "--listen", "127.0.0.1:0"]));
        let line = running.line().await.expect("it starts");
        Self { url: line.strip_prefix("serving at ").unwrap().to_owned(), _running: running }
    }

    fn client(&self, options: &str, prompts: &[&str]) -> Option<Running> {
        let Some(openai) = std::env::var_os("STAYPUT_TEST_OPENAI") else {
            skip("it needs the folder of the Python package openai in STAYPUT_TEST_OPENAI");
            return None;
        };
        let mut python = Command::new("python3");
        python.env("PYTHONPATH", openai).env("NO_PROXY", "*").args([CLIENT, "--url", &self.url]);
        Some(Running::start(python.args(options.split_whitespace()).args(prompts)))
    }

    fn http() -> reqwest::Client {
        reqwest::Client::builder().no_proxy().build().unwrap()
    }

    async fn post(&self, body: Value) -> reqwest::Response {
        let request = Self::http().post(format!("{}/completions", self.url));
        let request = request.header("content-type", "application/json").body(body.to_string());
        promptly(request.send()).await.unwrap()
    }

    async fn status(&self) -> Value {
        let response = Self::http().get(self.url.replace("/v1", "/status")).send().await.unwrap();
        serde_json::from_str(&response.text().await.unwrap()).unwrap()
    }

    async fn until_every_page_is_free(&self) -> Value {
        let is_free = |status: Value| status["free_pages"] == status["pages"];
        eventually("every page is free", async || is_free(self.status().await)).await;
        self.status().await
    }
}

/// The client's next answers, each checked against its prompt's.
async fn check(client: &mut Running, count: usize, expected: &HashMap<&str, Value>) {
    for _ in 0..count {
        let answer: Value = serde_json::from_str(&client.line().await.expect("it failed")).unwrap();
        let expected = &expected[answer["prompt"].as_str().unwrap()];
        assert_eq!([&answer["tokens"], &answer["text"]], [&expected["tokens"], &expected["text"]]);
    }
}

#[tokio::test]
async fn openais_client_gets_gpt2s_own_tokens_streamed_and_whole() {
    if !has_models() {
        return;
    }
    let cases: Vec<Value> = serde_json::from_str(include_str!("greedy.json")).unwrap();
    let expected =
        HashMap::from_iter(cases.iter().map(|it| (it["prompt"].as_str().unwrap(), it.clone())));
    let prompts = Vec::from_iter(expected.keys().copied());
    let server = Server::start(&mut Command::new(SERVER), super::real::MODEL).await;
    let Some(mut streamed) = server.client("--clients 3", &prompts) else { return };
    let Some(mut whole) = server.client("--whole", &prompts[..1]) else { return };
    check(&mut streamed, 3, &expected).await;
    check(&mut whole, 1, &expected).await;
}

/// A head on loopback, which ends with this.
struct Head {
    home: TempDir,
    _running: Running,
}

impl Head {
    fn command(home: &TempDir) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_stayput-command"));
        command.env("HOME", home.path()).env_remove("XDG_CONFIG_HOME").env_remove("XDG_STATE_HOME");
        command.envs([
            ("STAYPUT_PORT", "0"),
            ("STAYPUT_DASHBOARD", "off"),
            ("STAYPUT_DETECTION_MS", "60000"),
        ]);
        command
    }

    async fn start() -> Self {
        let home = TempDir::new().unwrap();
        let mut running =
            Running::start(Self::command(&home).args(["start", "--head", "--block", "--json"]));
        while !running.line().await.expect("it starts").contains(r#""state":"joined""#) {}
        Self { home, _running: running }
    }

    fn run(&self, program: &str) -> Command {
        let mut command = Self::command(&self.home);
        command.args(["run", program]);
        command
    }
}

#[tokio::test]
async fn under_50_clients_a_second_build_replaces_the_decoder_and_no_request_fails() {
    let (folder, head) = (small_model(), Head::start().await);
    let (model, second) = (folder.path().to_str().unwrap(), head.home.path().join("second-build"));
    let mut copy = Command::new("sh");
    copy.args(["-c", r#"cp "$0" "$1" && echo >>"$1""#, SERVER]).arg(&second);
    assert!(run_to_its_end(&mut copy).await.status.success());
    let prompts = super::small::prompts(25);
    let prompts = Vec::from_iter(prompts.iter().map(|it| &**it));
    let (alone, _) = generate(PREFILL_DECODE, model, &prompts, "--tokens 8").await;
    let expected = HashMap::from_iter(prompts.iter().copied().zip(alone));

    let server = Server::start(head.run(SERVER).args(["--prefillers", "2"]), model).await;
    let Some(mut client) = server.client("--clients 50 --requests 1000000 --tokens 8", &prompts)
    else {
        return;
    };
    check(&mut client, 50, &expected).await;
    let before = server.status().await;
    let mut replace = head.run(second.to_str().unwrap());
    let mut replace =
        replace.args(["--model", model, "--replace-decoder"]).kill_on_drop(true).spawn().unwrap();
    while replace.try_wait().unwrap().is_none() {
        check(&mut client, 1, &expected).await;
    }
    assert!(replace.wait().await.unwrap().success());
    let at_once = server.status().await;
    assert_ne!(at_once["pid"], before["pid"]);
    assert!(at_once["tokens"].as_u64() > before["tokens"].as_u64(), "{before} became {at_once}");
    check(&mut client, 150, &expected).await;

    // All 50 hang up.
    assert!(client.child.try_wait().unwrap().is_none());
    drop(client);
    let after = server.until_every_page_is_free().await;
    let [tokens, batches] = ["tokens", "batches"].map(|count| after[count].as_u64().unwrap());
    assert!(tokens > batches, "no two requests have shared a step: {after}");
}

#[tokio::test]
async fn a_client_that_hangs_up_frees_its_pages_and_its_request_is_not_finished() {
    if !has_models() {
        return;
    }
    let server = Server::start(&mut Command::new(SERVER), super::real::MODEL).await;
    let mut body = json!({"prompt": "1, 2, 3,", "max_tokens": 1000, "temperature": 0});
    for is_streamed in [true, false] {
        body["stream"] = is_streamed.into();
        let made = server.status().await["tokens"].as_u64();
        let request = async { server.post(body.clone()).await.text().await };
        tokio::select! {
            answer = request => panic!("{answer:?}"),
            () = eventually("it runs", async || server.status().await["tokens"].as_u64() > made) => {}
        }
        let after = server.until_every_page_is_free().await;
        assert!(after["tokens"].as_u64() < Some(1000), "{after}");
    }
}

#[tokio::test]
async fn a_bad_request_gets_its_status_and_its_cause_and_a_late_one_is_shed() {
    let folder = small_model();
    let model = folder.path().to_str().unwrap();
    let server = Server::start(&mut Command::new(SERVER), model).await;
    for (body, status, text) in [
        (json!({"prompt": ""}), 400, "empty_prompt"),
        (json!({"prompt": [1, 50], "stream": true}), 400, "no token 50"),
        (json!({"prompt": vec![1; 40]}), 400, "context_length_exceeded"),
        (json!({"prompt": "1", "max_tokens": u64::MAX}), 400, "the limit is 40"),
        (json!({"prompt": "1", "stop": ["\n"]}), 400, "is not supported"),
        (json!({"prompt": "1", "temperature": -1}), 400, "from 0 to 2"),
        (json!({"prompt": ["1", "2"]}), 422, "one string"),
        (
            json!({"prompt": "1", "model": "any", "n": 1, "stop": null, "seed": -1}),
            200,
            r#""total_tokens":17"#,
        ),
    ] {
        let response = server.post(body.clone()).await;
        let (given, answer) = (response.status(), response.text().await.unwrap());
        assert!(given == status && answer.contains(text), "{body}: {given} {answer}");
    }
    server.until_every_page_is_free().await;

    let server = Server::start(Command::new(SERVER).args(["--timeout-ms", "0"]), model).await;
    assert_eq!(server.post(json!({"prompt": "1"})).await.status(), 504);
    assert_eq!(server.status().await["tokens"], 0);
}
