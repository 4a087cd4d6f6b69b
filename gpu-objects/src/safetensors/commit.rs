//! Puts files that are written and synced in the place of an older model.
//!
//! Invariants:
//! 1. After each step, the folder opens as the whole old model or the whole new one.
//! 2. A shard is replaced or removed only while the index does not name it.
//!
//! The new shards may need the names of the old. So a first index names them as they were staged,
//! then each gets its proper name as a second link, and a second index names those.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use super::names;

/// Starts the names of a sharded save's files until they are in place.
pub const STAGED: &str = ".staged-";

/// A change to the names in one folder.
pub enum Step {
    Rename {
        from: String,
        to: String,
    },
    Link {
        from: String,
        to: String,
    },
    Remove(String),
    /// A power cut could otherwise keep a later step and lose an earlier one.
    Sync,
}

/// The files of a sharded save, by their staged names.
pub struct Staged {
    pub shards: Vec<String>,
    /// Names the shards as they are staged.
    pub first_index: String,
    pub last_index: String,
}

/// `listing` is the folder before staging, and `old_shards` is what its index names.
pub fn shards(staged: Staged, listing: &[String], old_shards: &BTreeSet<String>) -> Vec<Step> {
    let index = |from| [Step::Sync, Step::Rename { from, to: names::INDEX.into() }, Step::Sync];
    let is_old = |name: &&String| {
        *name == names::WEIGHTS
            || name.starts_with(STAGED)
            || (old_shards.contains(*name) && names::is_weights(name))
            || names::shard_numbers(name).is_some_and(|(k, of)| **name == names::shard(k, of))
    };
    let mut steps = Vec::from(index(staged.first_index));
    steps.extend(listing.iter().filter(is_old).cloned().map(Step::Remove));
    for (number, from) in (1..).zip(staged.shards.clone()) {
        steps.push(Step::Link { from, to: names::shard(number, staged.shards.len()) });
    }
    steps.extend(index(staged.last_index));
    steps.extend(staged.shards.into_iter().map(Step::Remove));
    steps
}

/// What goes before and after the rename of the file `name`, whose own `index` names `old_shards`.
/// Left in place, that index would go on standing for the folder.
pub fn around_file(name: &str, index: String, old_shards: BTreeSet<String>) -> [Vec<Step>; 2] {
    let remove_index = vec![Step::Sync, Step::Remove(index), Step::Sync];
    match (old_shards.len(), old_shards.contains(name)) {
        (1, true) => [remove_index, vec![Step::Sync]],
        // There is no index, or the file is one of its shards.
        (0, _) | (_, true) => [vec![], vec![Step::Sync]],
        (_, false) => {
            let is_beside = |shard: &String| names::is_weights(shard) && !shard.contains('/');
            let shards = old_shards.into_iter().filter(is_beside).map(Step::Remove);
            [vec![], remove_index.into_iter().chain(shards).collect()]
        }
    }
}

pub fn run(folder: &Path, steps: &[Step]) -> io::Result<()> {
    steps.iter().try_for_each(|step| match step {
        Step::Rename { from, to } => fs::rename(folder.join(from), folder.join(to)),
        Step::Link { from, to } => link(&folder.join(from), &folder.join(to)),
        Step::Remove(name) => allowing(ErrorKind::NotFound, fs::remove_file(folder.join(name))),
        // Some file systems cannot sync a folder.
        Step::Sync => allowing(ErrorKind::InvalidInput, File::open(folder)?.sync_all()),
    })
}

fn link(from: &Path, to: &Path) -> io::Result<()> {
    // A mounted bucket and exFAT have no hard links.
    fs::hard_link(from, to).or_else(|_| {
        let mut copy = File::create_new(to)?;
        io::copy(&mut File::open(from)?, &mut copy)?;
        copy.sync_all()
    })
}

fn allowing(kind: ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == kind { Ok(()) } else { Err(error) })
}
