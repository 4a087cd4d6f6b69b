//! The `stayput` command: it starts and stops clusters, runs programs on them, and looks inside.
//!
//! Its interface is its command line and its JSON, which `docs/reference/commands.md` describes.

mod actors;
mod cli;
mod commands;
mod dashboard;
mod machine;
mod program;
mod settings;
mod start;
mod survey;
mod text;

pub use cli::main;
pub use machine::last_head;
