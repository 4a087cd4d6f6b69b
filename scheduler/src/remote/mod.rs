//! A cluster across machines: the head's server, and the nodes and clients that connect to it.
//!
//! They talk over TCP with mutual TLS. When a connection ends, the member's witness tells at once
//! whether its process has too.

/// Writes a line to standard error. Unlike `eprintln!` it survives that being closed.
macro_rules! log {
    ($($line:tt)*) => {
        drop(std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("stayput: {}\n", format_args!($($line)*)).as_bytes(),
        ))
    };
}

mod absences;
mod client;
mod desk;
mod download;
mod member;
mod node;
mod redial;
mod saver;
pub mod secret;
mod server;
#[cfg(test)]
mod tests;
mod wire;
mod witness;

pub(crate) use download::Downloader;
pub use node::{Standing, run_node};
pub use server::HeadServer;
