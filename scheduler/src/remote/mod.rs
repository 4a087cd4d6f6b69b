//! A cluster across machines: the head's server, and the nodes and clients that connect to it.
//!
//! They talk over TCP with mutual TLS, whose closing tells of a process's exit at once.

/// Writes a line to standard error. Unlike `eprintln!` it survives that being closed.
macro_rules! log {
    ($($line:tt)*) => {
        drop(std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("stayput: {}\n", format_args!($($line)*)).as_bytes(),
        ))
    };
}

mod client;
mod desk;
mod download;
mod member;
mod node;
pub mod secret;
mod server;
#[cfg(test)]
mod tests;
mod wire;

pub(crate) use download::Downloader;
pub use node::{Standing, run_node};
pub use server::HeadServer;
