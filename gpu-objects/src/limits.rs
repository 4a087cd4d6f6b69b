//! Errors that come of a limit on this process, which the system's words do not name.

use std::io;

use rustix::io::Errno;

/// For an error in starting a thread or a process, or in opening something.
pub fn name_limit(cause: io::Error) -> io::Error {
    let limit = match Errno::from_io_error(&cause) {
        Some(Errno::AGAIN) => {
            "no thread or process can be started; raise `ulimit -u`, or the container's limit on pids"
        }
        Some(Errno::MFILE) => "raise `ulimit -n`, hard limit too",
        _ => return cause,
    };
    io::Error::new(cause.kind(), format!("{cause}: {limit}"))
}
