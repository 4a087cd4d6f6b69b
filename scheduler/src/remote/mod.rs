//! A cluster across machines: the head's server, and the nodes and clients that connect to it.
//!
//! They talk over TCP with mutual TLS. When a connection ends, the member's beacon tells at once
//! whether its process has too.

mod absences;
mod beacon;
mod client;
mod download;
mod member;
mod node;
mod probe;
mod redial;
mod saver;
pub mod secret;
mod server;
#[cfg(test)]
mod tests;
mod wire;

pub use client::upload;
pub(crate) use download::Downloader;
pub use node::{Standing, run_node};
pub use server::HeadServer;
