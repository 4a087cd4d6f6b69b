//! `call_sync` and `call_async`: echoes over one bare quinn stream.
//!
//! Each process runs one thread, so that no wake-up crosses threads. *Relayed*, each also has a
//! thread for its user's code, as a runtime must if that code is not to block its sockets.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Context, Result, ensure};
use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::PrivatePkcs8KeyDer;
use quinn::{ClientConfig, Endpoint, RecvStream, SendStream, ServerConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc::unbounded_channel;

use crate::measure::{Figure, seconds_per_round};
use crate::process::{Child, Role};

const SERVER_NAME: &str = "localhost";

/// Times rounds that write `calls` messages and then read their echoes.
pub fn run(calls: u32) -> Result<Figure> {
    let (_server, announcement) = Child::start(Role::Server, Stdio::null(), &[])?;
    let (port, certificate) =
        read_announcement(announcement).context("the server did not announce itself")?;
    let runtime = runtime()?;
    let (mut requests, mut replies) = runtime.block_on(connect(port, certificate))?;
    let seconds = seconds_per_round(|round| {
        runtime.block_on(async {
            let messages = (0..calls).map(|call| u64::from(round) << 32 | u64::from(call));
            for message in messages.clone() {
                requests.write_u64(message).await?;
            }
            for message in messages {
                let reply = replies.read_u64().await?;
                ensure!(reply == message, "expected {message}, got {reply}");
            }
            Ok(())
        })
    })?;
    Ok(Figure::micros(seconds / f64::from(calls)))
}

/// Times single round trips that pass through a second thread at each end.
pub fn relayed() -> Result<Figure> {
    let (_server, announcement) = Child::start(Role::RelayedServer, Stdio::null(), &[])?;
    let (port, certificate) =
        read_announcement(announcement).context("the server did not announce itself")?;
    let ((call, mut calls), (answer, answers)) = (unbounded_channel(), mpsc::channel());
    let network = thread::spawn(move || {
        runtime()?.block_on(async {
            let (mut requests, mut replies) = connect(port, certificate).await?;
            while let Some(message) = calls.recv().await {
                requests.write_u64(message).await?;
                answer.send(replies.read_u64().await?)?;
            }
            anyhow::Ok(())
        })
    });
    let seconds = seconds_per_round(move |round| {
        call.send(round.into())?;
        let reply = answers.recv()?;
        ensure!(reply == u64::from(round), "expected {round}, got {reply}");
        Ok(())
    });
    network.join().ok().context("the network's thread panicked")??;
    seconds.map(Figure::micros)
}

/// Like [`server`], but a second thread does the echoing.
pub fn relayed_server() -> Result<()> {
    let ((call, calls), (answer, mut answers)) = (mpsc::channel(), unbounded_channel());
    thread::spawn(move || calls.into_iter().try_for_each(|message| answer.send(message)));
    serve(async |message| {
        call.send(message)?;
        answers.recv().await.context("the echo's thread has ended")
    })
}

/// Announces its port and certificate, then echoes each message of one stream.
pub fn server() -> Result<()> {
    serve(async |message| Ok(message))
}

fn serve(mut echo: impl AsyncFnMut(u64) -> Result<u64>) -> Result<()> {
    let identity = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()])?;
    let certificate = identity.cert.der();
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let config = ServerConfig::with_single_cert(vec![certificate.clone()], key.into())?;
    runtime()?.block_on(async {
        let endpoint = Endpoint::server(config, loopback(0))?;
        announce(endpoint.local_addr()?.port(), certificate)?;
        let connection = endpoint.accept().await.context("the endpoint closed")?.await?;
        let (mut replies, mut requests) = connection.accept_bi().await?;
        // The driver checks every reply, so any end of the stream is a quiet one here.
        while let Ok(message) = requests.read_u64().await {
            replies.write_u64(echo(message).await?).await?;
        }
        Ok(())
    })
}

async fn connect(port: u16, certificate: Vec<u8>) -> Result<(SendStream, RecvStream)> {
    let mut roots = RootCertStore::empty();
    roots.add(certificate.into())?;
    let config = ClientConfig::with_root_certificates(Arc::new(roots))?;
    let endpoint = Endpoint::client(loopback(0))?;
    let connection = endpoint.connect_with(config, loopback(port), SERVER_NAME)?.await?;
    Ok(connection.open_bi().await?)
}

fn announce(port: u16, certificate: &[u8]) -> Result<()> {
    let mut output = io::stdout();
    output.write_all(&port.to_ne_bytes())?;
    output.write_all(&u16::try_from(certificate.len())?.to_ne_bytes())?;
    output.write_all(certificate)?;
    Ok(output.flush()?)
}

fn read_announcement(mut input: impl Read) -> io::Result<(u16, Vec<u8>)> {
    let (mut port, mut length) = ([0; 2], [0; 2]);
    input.read_exact(&mut port)?;
    input.read_exact(&mut length)?;
    let mut certificate = vec![0; u16::from_ne_bytes(length).into()];
    input.read_exact(&mut certificate)?;
    Ok((u16::from_ne_bytes(port), certificate))
}

fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}
