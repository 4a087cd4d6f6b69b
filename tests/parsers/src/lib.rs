//! The bodies of the fuzz targets. They are here so that every test run compiles and tries them.

mod config;
mod envelope;
mod head;
mod link;

use std::path::Path;

/// A parser, with what uses its result.
pub struct Target {
    /// Its file in `fuzz/fuzz_targets`.
    pub name: &'static str,
    /// Whether the bytes were taken. It must not panic.
    pub run: fn(&[u8]) -> bool,
    /// Inputs that are taken, to start from.
    pub samples: fn() -> Vec<Vec<u8>>,
}

/// Frames on the link between two processes, and the messages in them.
pub const LINK: Target = Target { name: "link", run: link::run, samples: link::samples };
/// Frames between the head and its members, and what the head then does and stores.
pub const HEAD: Target = Target { name: "head", run: head::run, samples: head::samples };
/// An object's manifest, and the value in its envelope.
pub const ENVELOPE: Target =
    Target { name: "envelope", run: envelope::run, samples: envelope::samples };
/// Settings as a file, as variables and as flags, and a launcher's variables.
pub const CONFIG: Target = Target { name: "config", run: config::run, samples: config::samples };

impl Target {
    /// Adds its samples to its corpus, under the fuzz crate's `folder`.
    pub fn write_samples(&self, folder: &str) -> std::io::Result<()> {
        let corpus = Path::new(folder).join("corpus").join(self.name);
        std::fs::create_dir_all(&corpus)?;
        let mut samples = (self.samples)().into_iter().enumerate();
        samples.try_for_each(|(n, bytes)| std::fs::write(corpus.join(format!("sample-{n}")), bytes))
    }
}
