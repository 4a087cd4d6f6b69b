//! A client and an actor of two builds. Each module declares the actor as its build would.

use stayput::{Error, named};

mod service {
    use stayput::prelude::*;

    #[derive(Debug, Serialize, Deserialize)]
    pub struct Request {
        pub max_tokens: u32,
        pub top_k: u32,
        #[serde(default)]
        pub stop: Vec<String>,
        pub mode: Mode,
    }

    #[derive(Debug, Serialize, Deserialize)]
    pub enum Mode {
        Greedy,
        Beam { width: u8 },
    }

    #[derive(Default)]
    pub struct Server;

    #[stayput::actor]
    impl Server {
        pub fn added_later(&self) {}

        pub fn show(&self, request: Request) -> String {
            format!("{request:?}")
        }

        pub fn echo(&self, requests: Vec<Request>) -> Vec<Request> {
            requests
        }

        pub fn limits(&self, max_tokens: u32, top_k: u32, all: Vec<u32>) -> String {
            format!("{max_tokens} {top_k} {all:?}")
        }

        pub fn renamed(&self, count: u32) -> u32 {
            count
        }

        pub fn retyped(&self, count: u32) -> u32 {
            count
        }

        pub fn longer(&self, _first: u32, _second: u32) {}

        #[cfg(any())]
        pub fn left_out(&self) {}
    }
}

mod client {
    use stayput::prelude::*;

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub struct Request {
        pub mode: Mode,
        pub top_k: u32,
        #[serde(default)]
        pub user: Option<String>,
        pub max_tokens: u32,
    }

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    pub enum Mode {
        Sampled,
        Beam { width: u8 },
        Greedy,
    }

    #[stayput::interface]
    pub trait Server {
        fn limits(&self, all: Vec<u32>, top_k: u32, max_tokens: u32) -> String;
        fn echo(&self, requests: Vec<Request>) -> Vec<Request>;
        fn show(&self, request: Request) -> String;
        fn renamed(&self, number: u32) -> u32;
        fn retyped(&self, count: String) -> u32;
        fn longer(&self, first: u32);
        fn removed(&self);
        fn left_out(&self);
    }
}

async fn connect() -> client::ServerHandle {
    let _server = service::Server::spawn().name("server").await.unwrap();
    named("server").await.unwrap().unwrap()
}

fn request(mode: client::Mode) -> client::Request {
    client::Request { max_tokens: 100, top_k: 5, user: Some("me".into()), mode }
}

#[stayput::test]
async fn fields_variants_methods_and_parameters_match_by_name() {
    let server = connect().await;
    assert_eq!(
        server.show(request(client::Mode::Greedy)).await.unwrap(),
        "Request { max_tokens: 100, top_k: 5, stop: [], mode: Greedy }"
    );
    // A long list has its names only once.
    for len in [1, 5000] {
        let sent = request(client::Mode::Beam { width: 3 });
        let back = server.echo(vec![sent.clone(); len]).await.unwrap();
        assert_eq!(back, vec![client::Request { user: None, ..sent }; len]);
    }
    let refs = [1, 2].map(|number| stayput::put(number).unwrap());
    assert_eq!(server.limits(&refs[..], 5, 100).await.unwrap(), "100 5 [1, 2]");
    assert_eq!(server.renamed(7).await, Ok(7));
}

#[stayput::test]
async fn any_other_difference_fails_that_call_and_is_named() {
    let server = connect().await;
    let Err(Error::Codec(error)) = server.show(request(client::Mode::Sampled)).await else {
        panic!("a variant that it lacks was read")
    };
    assert!(error.field() == "request.mode" && error.reason().contains("`Sampled`"), "{error}");
    for (error, text) in [
        (server.retyped("7").await.unwrap_err(), "a `u32` in `count` cannot"),
        (
            server.longer(1).await.unwrap_err(),
            "`longer(first,second)` where the caller has `longer(first)`",
        ),
        (server.removed().await.unwrap_err(), "Server#0 has no method `removed`"),
        (server.left_out().await.unwrap_err(), "has no method `left_out`"),
    ] {
        assert!(error.to_string().contains(text), "{error}");
    }
    assert_eq!(server.renamed(7).await, Ok(7));
}
