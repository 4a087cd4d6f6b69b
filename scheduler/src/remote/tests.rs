//! A real head, and members that speak to it badly.

use std::time::Duration;

use stayput_gpu_objects::ProcessId;
use stayput_transports::link::{SERVER_NAME, Secret};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::wire::{self, ALPN, Failure, Hello, Stream, VERSION, Welcome, introduce};
use super::{HeadServer, secret};
use crate::config::Config;
use crate::membership::Entrant;
use crate::{ConfigError, JobSpec, Program};

fn config(folder: &tempfile::TempDir, address: &str) -> Config {
    let flags =
        [("state_dir", folder.path().to_str().unwrap()), ("port", "0"), ("address", address)];
    let flags = flags.map(|(key, value)| (key.to_owned(), value.to_owned()));
    let home = [("HOME".into(), folder.path().into())];
    Config::from_sources(&flags, home, |_| Err(std::io::ErrorKind::NotFound.into())).unwrap()
}

async fn is_closed(mut stream: impl AsyncReadExt + Unpin) -> bool {
    tokio::time::timeout(Duration::from_secs(60), stream.read_to_end(&mut Vec::new())).await.is_ok()
}

#[tokio::test]
async fn a_silent_crowd_waits_for_places_and_a_member_gets_in_behind_it() {
    let (folder, secret) = (tempfile::tempdir().unwrap(), Secret::random());
    let head = HeadServer::bind(&config(&folder, "localhost"), &secret).await.unwrap();
    let (address, config) = (head.address(), config(&folder, &head.address().to_string()));
    tokio::spawn(head.run(std::future::pending(), false));
    let mut crowd = Vec::new();
    for _ in 0..140 {
        crowd.push(TcpStream::connect(address).await.unwrap());
    }
    assert!(is_closed(&mut crowd[0]).await);
    wire::dial(&config, &secret).await.map_err(crate::StartError::from).unwrap();
    // Its time began only when the first had gone.
    let last = crowd[139].try_read(&mut [0]).map_err(|error| error.kind());
    assert_eq!(last, Err(std::io::ErrorKind::WouldBlock));
}

#[tokio::test]
async fn garbage_costs_its_own_connection_and_nothing_else() {
    let (folder, secret) = (tempfile::tempdir().unwrap(), Secret::random());
    let head = HeadServer::bind(&config(&folder, "localhost"), &secret).await.unwrap();
    let (address, config) = (head.address(), config(&folder, &head.address().to_string()));
    tokio::spawn(head.run(std::future::pending(), false));
    let join = async |job: Option<JobSpec>| {
        let entrant = job.map_or(Entrant::Observer, Entrant::Driver);
        let (mut stream, _) =
            wire::dial(&config, &secret).await.map_err(crate::StartError::from).unwrap();
        let welcome =
            introduce(&mut stream, &Hello::Join(ProcessId::random(), entrant, None, None)).await;
        (stream, welcome.map_err(crate::StartError::from).unwrap())
    };

    let (oversized, truncated, garbage) =
        (&[0xff; 8][..], &[0, 0, 1, 0, 7][..], &[0, 0, 0, 2, 0xff, 0xff][..]);
    for bytes in [oversized, truncated, garbage] {
        let mut stranger = TcpStream::connect(address).await.unwrap();
        stranger.write_all(bytes).await.and(stranger.shutdown().await).unwrap();
        assert!(is_closed(stranger).await);
        let unintroduced =
            wire::dial(&config, &secret).await.map_err(crate::StartError::from).unwrap().0;
        for mut member in [unintroduced, join(None).await.0] {
            member.write_all(bytes).await.and(member.flush().await).unwrap();
            if bytes == truncated {
                member.shutdown().await.unwrap();
            }
            assert!(is_closed(member).await);
        }
    }

    std::fs::write(folder.path().join("binary"), "one").unwrap();
    let program = Program::of(&folder.path().join("binary")).ok();
    let (mut driver, welcome) = join(Some(JobSpec { program, ..JobSpec::default() })).await;
    assert!(matches!(welcome, Welcome::SendProgram));
    driver.write_all(b"two").await.and(driver.flush().await).unwrap();
    assert!(
        matches!(wire::read(&mut driver).await, Ok(Welcome::Refused(why)) if why.contains("hash"))
    );
    assert_eq!(folder.path().join("head/programs-v1").read_dir().unwrap().count(), 0);
    assert!(matches!(join(None).await.1, Welcome::Joined(..)));
}

#[tokio::test]
async fn another_protocol_version_is_named_and_refused_at_both_ends() {
    let (folder, secret) = (tempfile::tempdir().unwrap(), Secret::random());
    let (server, client) = secret.tls(ALPN).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = config(&folder, &listener.local_addr().unwrap().to_string());
    let later_head = async {
        let socket = listener.accept().await.unwrap().0;
        let mut stream = Stream::from(
            TlsAcceptor::from(std::sync::Arc::new(server)).accept(socket).await.unwrap(),
        );
        wire::write(&mut stream, &(VERSION + 1, "9.9.9")).await.unwrap();
        is_closed(stream).await
    };
    let (dialled, _) = tokio::join!(wire::dial(&config, &secret), later_head);
    let theirs = format!("protocol version {} (Stayput 9.9.9)", VERSION + 1);
    assert!(matches!(dialled, Err(Failure::Refused(why)) if why.contains(&theirs)));

    let head = HeadServer::bind(&config, &secret).await.unwrap();
    let socket = TcpStream::connect(head.address()).await.unwrap();
    tokio::spawn(head.run(std::future::pending(), false));
    let later_node = TlsConnector::from(std::sync::Arc::new(client))
        .connect(SERVER_NAME.try_into().unwrap(), socket);
    let mut stream = Stream::from(later_node.await.unwrap());
    wire::write(&mut stream, &(VERSION + 1, "9.9.9")).await.unwrap();
    assert_eq!(wire::read::<(u32, String)>(&mut stream).await.unwrap().0, VERSION);
    assert!(wire::read::<Welcome>(&mut stream).await.is_err());
}

#[test]
fn a_secret_is_the_same_however_its_file_was_saved() {
    use std::os::unix::fs::PermissionsExt;
    let folder = tempfile::tempdir().unwrap();
    let (made, copy) = (folder.path().join("new/secret"), folder.path().join("copy"));
    let bytes =
        |secret: Result<Secret, ConfigError>| postcard::to_stdvec(&secret.unwrap()).unwrap();
    let original = bytes(secret::load_or_create(&made));
    assert_eq!(made.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(bytes(secret::load_or_create(&made)), original);
    let text = std::fs::read_to_string(&made).unwrap();
    for saved in [text.trim().to_owned(), format!("\u{feff}{}\r\n", text.trim())] {
        std::fs::write(&copy, saved).unwrap();
        assert_eq!(bytes(secret::load(&copy)), original);
    }
    let utf16 =
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    std::fs::write(&copy, utf16).unwrap();
    assert_eq!(bytes(secret::load(&copy)), original);
    std::fs::write(&copy, [0x80; 32]).unwrap();
    assert!(secret::load(&copy).unwrap_err().contains("is not text"));
    for bad in ["short".to_owned(), "x".repeat(1 << 20)] {
        std::fs::write(&copy, bad).unwrap();
        assert!(secret::load(&copy).unwrap_err().contains("16 to 4096"));
    }
    assert!(secret::load(&folder.path().join("none")).unwrap_err().contains("secret_file"));
}
