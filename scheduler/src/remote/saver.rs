//! The thread that writes the head's store. A save that fails is tried again until it succeeds.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use stayput_gpu_objects::log;

use crate::hub::{Hub, Stage};
use crate::membership::{Changes, Roll};
use crate::store::Store;

const RETRY_DELAY: Duration = Duration::from_millis(200);
/// For this long requests only wait, so that a disk which is full for a moment fails none.
const PATIENCE: Duration = Duration::from_secs(2);

/// Saves until the hub is closed, and then deletes the store if the cluster has been stopped so.
pub(super) fn start(hub: &Hub, mut store: Store) -> std::io::Result<JoinHandle<()>> {
    let ((saver, saves), hub) = (mpsc::channel(), hub.clone());
    hub.save_by(saver);
    thread::Builder::new().name("stayput-store".into()).spawn(move || {
        for changes in saves {
            if !save(&hub, &mut store, &changes) {
                log!(WARN, "the head's store lacks the last changes, as after a crash");
                return;
            }
            hub.with(Roll::handle_saved);
        }
        if hub.stage().is_store_doomed()
            && let Err(cause) = store.delete()
        {
            log!(WARN, "cannot delete the head's store: {cause}; delete it before the next start");
        }
    })
}

/// False if the head has ended first.
fn save(hub: &Hub, store: &mut Store, changes: &Changes) -> bool {
    let (start, mut is_told) = (Instant::now(), false);
    while let Err(cause) = store.save(changes) {
        match hub.stage() {
            stage if stage.is_store_doomed() => return true,
            Stage::Closed { .. } => return false,
            _ if !is_told && start.elapsed() > PATIENCE => {
                let folder = store.folder();
                let reason = format!(
                    "the head cannot write its store at {folder:?} ({cause}), so nothing starts, \
                     restarts or is checkpointed; make room there"
                );
                log!(WARN, "{reason}");
                hub.with(|roll| roll.handle_store_error(reason));
                is_told = true;
            }
            _ => {}
        }
        thread::sleep(RETRY_DELAY);
    }
    if is_told {
        log!(INFO, "the head can write its store again");
    }
    true
}
