//! What the processes did, in a file that outlives them. It hears also from those given up for dead.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use stayput::prelude::*;

/// One incarnation of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Life {
    pub worker: usize,
    pub incarnation: u32,
}

/// A call, numbered in the order in which its caller made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Call {
    /// `None` is the driver.
    pub caller: Option<Life>,
    pub number: u64,
    pub retries: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Entry {
    Started {
        life: Life,
        pid: u32,
        node: String,
    },
    Ran(Life, Call),
    WrongBytes(String),
    /// A call that this incarnation made after its receiver had met a later one.
    Unfenced(Life),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Journal(pub PathBuf);

impl Journal {
    pub fn write(&self, entry: &Entry) {
        let line = serde_json::to_string(entry).expect("it is plain data") + "\n";
        let file = OpenOptions::new().create(true).append(true).open(&self.0);
        // Its folder is gone once the run has ended.
        if let Ok(mut file) = file {
            file.write_all(line.as_bytes()).expect("the disk has room");
        }
    }

    /// Reads the entries and empties the file.
    pub fn take(&self) -> Result<Vec<Entry>> {
        let text = fs::read_to_string(&self.0)?;
        fs::write(&self.0, "")?;
        Ok(text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
    }
}
