//! A node's link, in the clusters that `benches/namespaces` makes: its counters, and bare TCP over it.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::{Context, Result};
use stayput::prelude::*;

/// What has been counted, with headers.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Bytes {
    pub received: u64,
    pub sent: u64,
}

#[derive(Default)]
pub struct Wire {
    listener: Option<TcpListener>,
    stream: Option<TcpStream>,
    buffer: Vec<u8>,
}

#[stayput::actor]
impl Wire {
    pub fn bytes(&self) -> Result<Bytes> {
        let table = std::fs::read_to_string("/proc/net/dev")?;
        let counts = table.lines().find_map(|line| line.trim().strip_prefix("wire:"));
        let count =
            |at| counts.and_then(|it| it.split_whitespace().nth(at)).context("it has no link");
        Ok(Bytes { received: count(0)?.parse()?, sent: count(8)?.parse()? })
    }

    /// Gives the port.
    pub fn listen(&mut self, len_bytes: usize) -> Result<u16> {
        self.buffer = vec![1; len_bytes];
        Ok(self.listener.insert(TcpListener::bind("0.0.0.0:0")?).local_addr()?.port())
    }

    pub fn connect(&mut self, host: String, port: u16, len_bytes: usize) -> Result<()> {
        (self.stream, self.buffer) = (Some(TcpStream::connect((host, port))?), vec![2; len_bytes]);
        Ok(())
    }

    pub fn send(&mut self) -> Result<()> {
        if let Some(listener) = self.listener.take() {
            self.stream = Some(listener.accept()?.0);
        }
        Ok(self.stream.as_ref().context("it has no peer")?.write_all(&self.buffer)?)
    }

    /// Gives the last byte.
    pub fn receive(&mut self) -> Result<Option<u8>> {
        self.stream.as_ref().context("it has no peer")?.read_exact(&mut self.buffer)?;
        Ok(self.buffer.last().copied())
    }
}
