//! The errors of calls, fetches and spawns.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{CodecError, ObjectId, TensorError, from_plain, to_plain};
use stayput_scheduler::DeathCause;
use stayput_transports::group::GroupError;

/// How much of a user's error or panic message travels.
const TEXT_LIMIT_BYTES: usize = 16 << 10;

/// The most that an error may take, to travel as a value too.
const VALUE_LIMIT_BYTES: usize = 64 << 10;

/// A result whose error is Stayput's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call, a fetch or a spawn failed.
///
/// A call whose argument failed does not run, and fails with that argument's error. So an error
/// always names the first cause, however many calls it has flowed through.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// A method or a constructor returned `Err`. After a method's, the actor lives on.
    /// [`returned`](Self::returned) gives the error as its own type.
    #[error("{actor}.{method} failed: {cause}")]
    #[non_exhaustive]
    Method {
        /// The actor's name.
        actor: String,
        /// The method's name; `new` for the constructor.
        method: String,
        /// The error's message, followed by those of its sources.
        cause: String,
        #[doc(hidden)]
        value: Option<ErrorValue>,
    },
    /// A method or a constructor panicked, which ends its actor.
    #[error("{actor}.{method} panicked at {location}: {message}")]
    #[non_exhaustive]
    Panic {
        /// The actor's name.
        actor: String,
        /// The method's name; `new` for the constructor.
        method: String,
        /// The panic's message.
        message: String,
        /// Its file, line and column.
        location: String,
    },
    /// The process that was to run the call, or that kept the object, is gone.
    #[error("{actor} is gone{}: {cause}{}", with_object(object), quoted(stderr))]
    #[non_exhaustive]
    Died {
        /// The actor's name.
        actor: String,
        /// What ended it.
        cause: DeathCause,
        /// False if the call is known not to have run.
        may_have_run: bool,
        /// The object that went with it, of which no copy was found and which was not rebuilt.
        object: Option<ObjectId>,
        /// The last lines of its standard error.
        stderr: Vec<String>,
    },
    /// A process has been silent for longer than the detection time, and is not known to be dead: it
    /// is frozen, or the network between the two is cut. The ref can be awaited again later.
    #[error("{from} cannot reach {actor}: {cause}")]
    #[non_exhaustive]
    Unreachable {
        /// The name of the process that is silent.
        actor: String,
        /// The name of the one that waited for it.
        from: String,
        /// What is known.
        cause: String,
        /// False if nothing was sent. Otherwise a call may have run, or may yet.
        may_have_run: bool,
    },
    /// The call was [cancelled](crate::ObjectRef::cancel). It may have run.
    #[error("call {object} was cancelled")]
    #[non_exhaustive]
    Cancelled {
        /// The call's result.
        object: ObjectId,
    },
    /// The call was cancelled at its [deadline](crate::ObjectRef::deadline). It may have run.
    #[error("call {object} did not finish within its deadline of {deadline:?}")]
    #[non_exhaustive]
    Deadline {
        /// The call's result.
        object: ObjectId,
        /// The time that it was given.
        deadline: Duration,
    },
    /// The object was [revoked](crate::ObjectRef::revoke), or its lease ran out.
    #[error("object {object} was revoked, or its lease ran out")]
    #[non_exhaustive]
    Revoked {
        /// The object.
        object: ObjectId,
    },
    /// The object will never be made, because its caller died or was cut off before the call arrived.
    #[error("object {object} of {keeper} is lost: {cause}")]
    #[non_exhaustive]
    Lost {
        /// The object.
        object: ObjectId,
        /// The name of the process that was to keep it.
        keeper: String,
        /// What happened.
        cause: String,
    },
    /// This process has too many unfinished calls on one lane. The call was not sent.
    #[error(
        "{actor} has {limit} unfinished calls from this process on lane {lane}; await \
         stayput::room() before calling, or raise mailbox_limit"
    )]
    #[non_exhaustive]
    MailboxFull {
        /// The actor's name.
        actor: String,
        /// The lane's name.
        lane: String,
        /// The limit that was met.
        limit: usize,
    },
    /// An actor awaited a call to itself that could not start until the wait ended. It never ran.
    #[error(
        "{actor} awaits its own {method}, which cannot start until that wait ends; call the method \
         on self, do not await it, or give it a lane of its own"
    )]
    #[non_exhaustive]
    Deadlock {
        /// The actor's name.
        actor: String,
        /// The method that was awaited.
        method: String,
    },
    /// A fetch's own timeout passed. The object is unaffected.
    #[error("object {object} did not arrive within {timeout:?}")]
    #[non_exhaustive]
    Timeout {
        /// The object.
        object: ObjectId,
        /// The timeout that was set.
        timeout: Duration,
    },
    /// No transport could move the object's tensors.
    #[error("cannot fetch object {object} from {producer}: {cause}")]
    #[non_exhaustive]
    Transfer {
        /// The object.
        object: ObjectId,
        /// The name of the process that has it.
        producer: String,
        /// What was wrong with each transport.
        cause: String,
    },
    /// An actor, or a task, could not be placed or started.
    #[error("cannot start {actor}: {cause}")]
    #[non_exhaustive]
    Spawn {
        /// The actor's type, or the task.
        actor: String,
        /// What happened.
        cause: String,
    },
    /// The cluster cannot do what was asked, such as hold a placement group.
    #[error("{reason}")]
    #[non_exhaustive]
    Refused {
        /// What was asked, and what there is.
        reason: String,
    },
    /// A group could not form, or one of its operations failed.
    #[error(transparent)]
    Group(#[from] GroupError),
    /// A value's type cannot be sent.
    #[error(transparent)]
    Codec(#[from] CodecError),
    /// A tensor could not be allocated, read or written.
    #[error(transparent)]
    Tensor(#[from] TensorError),
    /// The runtime was used in a way that cannot work.
    #[error("{reason}")]
    #[non_exhaustive]
    Usage {
        /// What is wrong, and what to do instead.
        reason: String,
    },
    /// The program's `main`, or its test, has ended, and the runtime with it.
    #[error("the runtime has shut down")]
    Shutdown,
}

/// The error that a method returned: the name of its type, and its serde form.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ErrorValue(Box<(String, serde_bytes::ByteBuf)>);

/// It has no path and no parameters, which may differ between builds.
fn short_name<T>() -> &'static str {
    let path = std::any::type_name::<T>().split('<').next().unwrap_or_default();
    path.rsplit("::").next().unwrap_or_default()
}

impl ErrorValue {
    pub fn of<E: Serialize>(error: &E) -> Option<Self> {
        let bytes = to_plain(error).ok().filter(|bytes| bytes.len() <= VALUE_LIMIT_BYTES)?;
        Some(Self(Box::new((short_name::<E>().to_owned(), bytes.into()))))
    }

    fn read<E: DeserializeOwned>(&self) -> Option<E> {
        (self.0.0 == short_name::<E>()).then(|| from_plain(&self.0.1).ok())?
    }
}

impl std::fmt::Debug for ErrorValue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.0)
    }
}

impl Error {
    /// The error that a method or a task returned, if that is an `E`. It is found also
    /// if other methods have passed it up as a `stayput::Error`.
    ///
    /// `E` is a serde type with no tensor, ref or handle in it, and the value takes at most 64 KiB.
    /// Between builds, types match by their own name.
    pub fn returned<E: DeserializeOwned>(&self) -> Option<E> {
        let Self::Method { value: Some(value), .. } = self else { return None };
        value.read().or_else(|| value.read::<Self>()?.returned())
    }

    pub(crate) fn usage(reason: impl Into<String>) -> Self {
        Self::Usage { reason: reason.into() }
    }

    #[doc(hidden)]
    pub fn cancelled(object: ObjectId) -> Self {
        Self::Cancelled { object }
    }

    /// The end of an actor, as its own process reports it.
    #[doc(hidden)]
    pub fn ended(actor: &str, cause: DeathCause, may_have_run: bool) -> Self {
        Self::Died {
            actor: actor.to_owned(),
            cause,
            may_have_run,
            object: None,
            stderr: Vec::new(),
        }
    }

    /// This as the cause of death of a process that it has made useless.
    pub(crate) fn as_cause(&self, process: &str) -> DeathCause {
        match self {
            Self::Died { actor, cause, .. } if actor == process => cause.clone(),
            Self::Panic { actor, .. } if actor.ends_with(process) => {
                DeathCause::Panicked(self.to_string())
            }
            _ => DeathCause::Crashed(self.to_string()),
        }
    }

    /// For a call that an earlier attempt may have run.
    pub(crate) fn after_a_run(mut self) -> Self {
        if let Self::Died { may_have_run, .. } | Self::Unreachable { may_have_run, .. } = &mut self
        {
            *may_have_run = true;
        }
        self
    }

    /// Names the object that a death has cost, unless the error names one already.
    pub(crate) fn about(mut self, lost: ObjectId) -> Self {
        if let Self::Died { object, may_have_run: true, .. } = &mut self {
            object.get_or_insert(lost);
        }
        self
    }
}

fn with_object(object: &Option<ObjectId>) -> String {
    object.map(|object| format!(", and object {object} with it")).unwrap_or_default()
}

fn quoted(stderr: &[String]) -> String {
    let heading = if stderr.is_empty() { "" } else { "; its standard error ended with" };
    stderr.iter().fold(heading.to_owned(), |text, line| text + "\n    " + line)
}

/// Cuts a user's text to a size that any message can carry.
pub(crate) fn bounded<T: From<String> + Into<String>>(text: T) -> T {
    let mut text: String = text.into();
    if text.len() > TEXT_LIMIT_BYTES {
        let end = (0..=TEXT_LIMIT_BYTES).rfind(|&end| text.is_char_boundary(end));
        text.truncate(end.unwrap_or(0));
        text.push('…');
    }
    text.into()
}
