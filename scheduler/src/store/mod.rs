//! The head's records on disk: a folder with a redb database, and the number of its latest save.
//!
//! redb takes a damaged last commit for an unfinished one, and falls back to the one before. The
//! number, which is written after each commit, tells the two apart. Since redb also repairs what it
//! opens, a store is first checked as a copy in memory.

#[cfg(test)]
mod tests;

use std::error::Error;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::{io, panic, thread};

use redb::backends::InMemoryBackend;
use redb::{Database, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition};
use stayput_gpu_objects::ProcessId;

use crate::error::StoreError;
use crate::records::{Changes, Records, Table};

/// Raised with every change to a table's number, or to any type that a record holds.
const FORMAT: u64 = 4;
const DATABASE: &str = "records.redb";
const LATEST: &str = "latest";
/// It has `format` and `saves`, in every format.
const ABOUT: TableDefinition<&str, u64> = TableDefinition::new("about");
const RECORDS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");
const CACHE_BYTES: usize = 16 << 20;
const CHECKER: &str = "stayput-check";

type Failure = Box<dyn Error + Send + Sync>;

pub(crate) struct Store {
    folder: PathBuf,
    /// After a failed write redb takes no other until it has been opened again.
    database: Option<Database>,
    /// Its lock keeps a second head out.
    latest: File,
    saves: u64,
}

enum Unfit {
    Damaged(Failure),
    Format(u64),
}

impl<E: Into<Failure>> From<E> for Unfit {
    fn from(cause: E) -> Self {
        Self::Damaged(cause.into())
    }
}

impl Store {
    /// Opens the store, or makes an empty one. It writes nothing unless `load` takes the records.
    pub fn open<T: Send>(
        folder: &Path,
        load: impl FnOnce(&Records) -> Result<T, StoreError> + Send,
    ) -> Result<(Self, T), StoreError> {
        let unusable = |cause: &dyn Error| {
            format!(
                "cannot use the head's store at {folder:?}: {cause}; set state_dir, or store = false"
            )
        };
        let unfit = |unfit| match unfit {
            Unfit::Damaged(cause) => format!(
                "the head's store at {folder:?} is cut short or damaged ({cause}), and was left as it \
                 is; move that folder away to start an empty cluster, which ends the jobs that it had"
            ),
            Unfit::Format(format) => format!(
                "the head's store at {folder:?} has format {format}, and this release reads 1 to {FORMAT}; \
                 start the release that wrote it, or move that folder away to start an empty cluster"
            ),
        };
        let unreadable = |name: &str, cause: io::Error| match cause.kind() {
            io::ErrorKind::NotFound => unfit(format!("it lacks the file {name}").into()),
            _ => unusable(&cause),
        };
        if !folder.exists() {
            create(folder).map_err(|cause| unusable(&*cause))?;
        }
        let latest = File::options().read(true).write(true).open(folder.join(LATEST));
        let latest = latest.map_err(|cause| unreadable(LATEST, cause))?;
        // Some shared file systems have no locks.
        if let Err(TryLockError::WouldBlock) = latest.try_lock() {
            return Err(format!(
                "another head has the store at {folder:?}; stop it, or set state_dir"
            )
            .into());
        }
        let bytes = fs::read(folder.join(DATABASE)).map_err(|cause| unreadable(DATABASE, cause))?;
        let (saves, upgrade, loaded) = contained(|| {
            let (format, saves, mut records) = check(&bytes, &latest)?;
            let upgrade = upgrade(format, &mut records);
            Ok((saves, upgrade, load(&records)?))
        })
        .map_err(unfit)?;
        let database = Some(open_database(folder).map_err(|cause| unusable(&cause))?);
        let mut store = Self { folder: folder.to_owned(), database, latest, saves };
        if let Some(changes) = upgrade {
            store.save(&changes).map_err(|cause| unusable(&*cause))?;
        }
        Ok((store, loaded))
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Returns once the changes are on disk. After an error the store has all of them or none, and
    /// they may be saved again.
    pub fn save(&mut self, changes: &Changes) -> Result<(), Failure> {
        // A shared volume may have no locks, or may have taken this one back in an outage.
        let mut latest = [0; 8];
        self.latest.read_exact_at(&mut latest, 0)?;
        if u64::from_le_bytes(latest) > self.saves {
            return Err("another head has written to it; stop one of the two".into());
        }
        let database = self.database.take().map_or_else(|| open_database(&self.folder), Ok)?;
        commit(&database, self.saves + 1, changes)?;
        (self.database, self.saves) = (Some(database), self.saves + 1);
        Ok(self.latest.write_all_at(&self.saves.to_le_bytes(), 0)?)
    }

    pub fn delete(self) -> io::Result<()> {
        let Self { folder, database, .. } = self;
        drop(database);
        delete_store(&folder)
    }
}

/// Deletes the store of a head that has ended. The folder goes whole, or not at all.
pub fn delete_store(folder: &Path) -> io::Result<()> {
    let discarded = draft(folder);
    fs::rename(folder, &discarded).and_then(|()| fs::remove_dir_all(discarded))
}

fn open_database(folder: &Path) -> Result<Database, redb::DatabaseError> {
    Database::builder().set_cache_size(CACHE_BYTES).open(folder.join(DATABASE))
}

/// Brings the records of an older format up to date, and returns what that has changed.
///
/// Those lack some tables. Their letters are in a protocol that no member of this release speaks, and
/// so are for members that cannot return.
fn upgrade(format: u64, records: &mut Records) -> Option<Changes> {
    (format < FORMAT).then(|| {
        let is_letter = |key: &Vec<u8>| key.first() == Some(&(Table::Letters as u8));
        let letters = records.keys().filter(|key| is_letter(key)).map(|key| (key.clone(), None));
        let changes = Changes(letters.collect());
        records.retain(|key, _| !is_letter(key));
        changes
    })
}

fn draft(folder: &Path) -> PathBuf {
    folder.with_file_name(format!("{}.partial", ProcessId::random()))
}

/// The folder appears whole, so one that lacks a part is damaged.
fn create(folder: &Path) -> Result<(), Failure> {
    let draft = draft(folder);
    let made = (|| {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&draft)?;
        commit(&Database::create(draft.join(DATABASE))?, 0, &Changes::default())?;
        fs::write(draft.join(LATEST), 0u64.to_le_bytes())?;
        File::open(draft.join(LATEST))?.sync_all()?;
        File::open(&draft)?.sync_all()?;
        fs::rename(&draft, folder)?;
        Ok(File::open(folder.join(".."))?.sync_all()?)
    })();
    made.inspect_err(|_| drop(fs::remove_dir_all(&draft)))
}

fn commit(database: &Database, saves: u64, changes: &Changes) -> Result<(), redb::Error> {
    let transaction = database.begin_write()?;
    {
        let mut about = transaction.open_table(ABOUT)?;
        about.insert("format", FORMAT)?;
        about.insert("saves", saves)?;
        let mut records = transaction.open_table(RECORDS)?;
        for (key, value) in &changes.0 {
            match value {
                Some(value) => records.insert(&key[..], &value[..])?,
                None => records.remove(&key[..])?,
            };
        }
    }
    Ok(transaction.commit()?)
}

/// A database's format, its number of saves, and its records.
fn check(bytes: &[u8], latest: &File) -> Result<(u64, u64, Records), Unfit> {
    if bytes.is_empty() {
        return Err("its database is empty".into());
    }
    let copy = InMemoryBackend::new();
    copy.set_len(bytes.len() as u64)?;
    copy.write(0, bytes)?;
    let mut database = Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(copy)?;
    database.check_integrity()?;
    let transaction = database.begin_read()?;
    let about = transaction.open_table(ABOUT)?;
    let number = |name| Ok::<_, Unfit>(about.get(name)?.ok_or("it has no version")?.value());
    let (format, saves, mut expected) = (number("format")?, number("saves")?, [0; 8]);
    if !(1..=FORMAT).contains(&format) {
        return Err(Unfit::Format(format));
    }
    latest.read_exact_at(&mut expected, 0)?;
    if let expected = u64::from_le_bytes(expected)
        && expected > saves
    {
        return Err(format!("it has {saves} of its {expected} saves").into());
    }
    let mut records = Records::new();
    for record in transaction.open_table(RECORDS)?.iter()? {
        let (key, value) = record?;
        records.insert(key.value().to_vec(), value.value().to_vec());
    }
    Ok((format, saves, records))
}

/// redb panics at some kinds of damage. On this thread that is an error, and is not printed.
fn contained<T: Send>(read: impl FnOnce() -> Result<T, Unfit> + Send) -> Result<T, Unfit> {
    static HUSH: Once = Once::new();
    HUSH.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if thread::current().name() != Some(CHECKER) {
                report(panic);
            }
        }));
    });
    thread::scope(|scope| {
        let checker = thread::Builder::new().name(CHECKER.into()).spawn_scoped(scope, read)?;
        checker.join().unwrap_or_else(|_| Err("its pages do not add up".into()))
    })
}
