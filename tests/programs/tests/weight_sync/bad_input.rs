//! Bad input gets one clear line and a non-zero exit.

use std::fs;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use crate::example::{Example, small_model};

async fn assert_file_refused(bytes: &[u8], reason: &str) {
    let example = Example::new();
    fs::write(example.path("bad.safetensors"), bytes).unwrap();
    example.fails("--model bad.safetensors", &["bad.safetensors", reason]).await;
}

fn with_header(header: &str, data_bytes: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data_bytes]].concat()
}

#[tokio::test]
async fn a_missing_model_is_refused() {
    for path in ["missing.safetensors", "./models/missing"] {
        Example::new().fails(&format!("--model {path}"), &[path, "no such file"]).await;
    }
}

#[tokio::test]
async fn an_empty_or_cut_short_model_is_refused() {
    let model = small_model();
    for len in [0, 5, 40, model.len() - 1] {
        assert_file_refused(&model[..len], "cut short").await;
    }
}

#[tokio::test]
async fn a_malformed_model_is_refused() {
    let wrong_size = r#"{"a\nb":{"dtype":"F32","shape":[3],"data_offsets":[0,4]}}"#;
    let unknown_type = r#"{"a":{"dtype":"F33","shape":[1],"data_offsets":[0,4]}}"#;
    for header in ["{\"a\":\n", wrong_size, unknown_type] {
        assert_file_refused(&with_header(header, 4), "malformed").await;
    }
    assert_file_refused(b"<html>\nNot found\n</html>\n", "not a safetensors file").await;
}

#[tokio::test]
async fn a_folder_with_no_model_in_it_is_refused() {
    let example = Example::new();
    fs::create_dir(example.path("empty")).unwrap();
    example.fails("--model empty", &["empty", "no .safetensors file"]).await;
}

#[tokio::test]
async fn an_id_that_the_hub_does_not_know_is_refused() {
    let hub = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut example = Example::new();
    example.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()));
    example.env("HF_HOME", example.path("hub").to_str().unwrap());
    example.env("HF_TOKEN", "");
    example.env("NO_PROXY", "127.0.0.1");
    tokio::spawn(async move {
        loop {
            let mut request = BufReader::new(hub.accept().await.unwrap().0).lines();
            while request.next_line().await.unwrap().is_some_and(|line| !line.is_empty()) {}
            let reply = b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";
            request.get_mut().write_all(reply).await.unwrap();
        }
    });
    example.fails("--model nobody/nothing", &["nobody/nothing", "404"]).await;
}

#[tokio::test]
async fn an_unknown_transport_is_refused_with_the_known_ones() {
    let arguments = "--model model.safetensors --transport pigeon";
    Example::new().fails(arguments, &["pigeon", "shm", "stream"]).await;
}

#[tokio::test]
async fn a_folder_that_cannot_be_saved_to_is_refused() {
    let arguments = "--model model.safetensors --save model.safetensors/out";
    Example::new().fails(arguments, &["cannot save to", "model.safetensors/out"]).await;
}
