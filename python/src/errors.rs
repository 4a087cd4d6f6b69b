//! The runtime's errors as Python's exceptions, and back.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use stayput::versions::VersionError;
use stayput::{DeathCause, Error};
use stayput_actor_core::driver::{ErrorValue, Failure};

use crate::hooks::Hook;

static TO_EXCEPTION: Hook = Hook::named("to_exception");

/// An exception as it travels in an error: pickled, if it can be and is small.
#[derive(Serialize, Deserialize)]
struct PythonException(ByteBuf);

pub fn raised(text: String, pickled: Vec<u8>) -> Failure {
    Failure::Returned(text, ErrorValue::of(&PythonException(pickled.into())))
}

/// `kind` picks the class. `detail` is the failed call's name, or the dead process's.
fn exception(kind: &str, message: String, detail: &str, pickled: Option<&[u8]>) -> PyErr {
    Python::attach(|py| {
        let arguments = (kind, message, detail, pickled.map(|bytes| PyBytes::new(py, bytes)));
        TO_EXCEPTION
            .get(py)
            .and_then(|hook| hook.call1(arguments))
            .map_or_else(|it| it, PyErr::from_value)
    })
}

pub trait Raise {
    fn raise(self) -> PyErr;
}

impl Raise for Error {
    fn raise(self) -> PyErr {
        let (kind, detail) = match &self {
            Error::Method { actor, method, cause, .. } => {
                let pickled = self.returned::<PythonException>();
                let pickled = pickled.as_ref().map(|it| &it.0[..]);
                return exception("raised", cause.clone(), &format!("{actor}.{method}"), pickled);
            }
            Error::Died { actor, cause: DeathCause::OutOfMemory, .. } => {
                ("out of memory", &**actor)
            }
            Error::Died { actor, .. } | Error::Panic { actor, .. } => ("died", &**actor),
            Error::Unreachable { actor, .. } => ("unreachable", &**actor),
            Error::Cancelled { .. } | Error::Deadline { .. } => ("cancelled", ""),
            Error::Revoked { .. } | Error::Lost { .. } | Error::Transfer { .. } => ("lost", ""),
            Error::MailboxFull { .. } => ("full", ""),
            Error::Spawn { actor, .. } => ("unplaced", &**actor),
            Error::Usage { .. } | Error::Refused { .. } | Error::Codec(_) => ("usage", ""),
            _ => ("other", ""),
        };
        exception(kind, self.to_string(), detail, None)
    }
}

impl Raise for VersionError {
    fn raise(self) -> PyErr {
        match self {
            VersionError::Runtime(error) => error.raise(),
            other => exception("version", other.to_string(), "", None),
        }
    }
}

macro_rules! raise_as {
    ($($error:ty => $wider:ty;)*) => {$(
        impl Raise for $error {
            fn raise(self) -> PyErr {
                <$wider>::from(self).raise()
            }
        }
    )*};
}

raise_as! {
    stayput::TensorError => Error;
    stayput::CodecError => Error;
    stayput::collective::GroupError => Error;
    stayput::reshard::ReshardError => VersionError;
}

/// `?` for the runtime's results.
pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Raise> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(Raise::raise)
    }
}
