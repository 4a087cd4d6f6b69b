//! Refs: typed holds on objects, finished or not.

use std::fmt;
use std::future::IntoFuture;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use stayput_gpu_objects::{Envelope, Hold, ObjectId};

use crate::proto::message::Ending;
use crate::proto::request::Ping;
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::{Error, Fetch, Result, host};

/// The result of a call, or a value given to [`put`].
///
/// Await it, or a reference to it, to get the value. Pass it to another call, finished or not, and
/// the value goes straight from its producer to that actor. It can also be cloned, nested in any
/// value, returned and stored. The object is freed when the last ref to it, in any process, is
/// dropped; dropping never blocks and never cancels the call.
///
/// A process fetches a value once, and keeps it for as long as it has a ref to it.
pub struct ObjectRef<T> {
    pub(crate) slot: Arc<Slot>,
    value: PhantomData<fn() -> T>,
}

/// Publishes a value from this process. Its tensors stay where they are.
///
/// It pauses for a millisecond if objects are being made faster than the runtime can record them.
pub fn put<T: Serialize + DeserializeOwned>(value: T) -> Result<ObjectRef<T>> {
    put_as(&value)
}

/// Like [`put`], for a value that is read as another type.
pub fn put_as<T>(value: &impl Serialize) -> Result<ObjectRef<T>> {
    let runtime = Runtime::current()?;
    let envelope = Envelope::encode::<_, Error>(value)?;
    Slot::check_refs_in(&envelope, &runtime)?;
    runtime.keep_pace();
    Ok(ObjectRef::new(Slot::publish(&runtime, Ok(envelope))))
}

impl<T> ObjectRef<T> {
    pub(crate) fn new(slot: Arc<Slot>) -> Self {
        Self { slot, value: PhantomData }
    }

    /// The ref of a call that was made under this deadline.
    pub(crate) fn due(slot: Arc<Slot>, deadline: Option<Instant>) -> Self {
        match deadline {
            Some(at) => Self::new(slot).deadline(at.saturating_duration_since(Instant::now())),
            None => Self::new(slot),
        }
    }

    /// The ref of a call that was not sent.
    pub(crate) fn refused(runtime: &Runtime, error: Error) -> Self {
        runtime.keep_pace();
        Self::new(Slot::publish(runtime, Err(error)))
    }

    /// The object's identity, the same in every process.
    pub fn id(&self) -> ObjectId {
        self.slot.object
    }

    /// A fetch with options: a timeout, a transport, or buffers to fill. Awaiting it is cancel
    /// safe.
    pub fn fetch(&self) -> Fetch<T> {
        Fetch::new(self.slot.clone())
    }
}

impl<T> ObjectRef<T> {
    /// Fails the call with [`Error::Cancelled`], for every holder, unless
    /// it has finished. It returns at once.
    ///
    /// A call that has not started never does. An async method is dropped at its next `.await`. Any
    /// other runs on, and can ask [`is_cancelled`].
    pub fn cancel(&self) {
        self.slot.end(Ending::Cancel { upstream: false });
    }

    /// Like [`cancel`](Self::cancel), and so are the unfinished calls that this one takes as arguments
    /// or awaits, and theirs in turn, each as soon as nobody else has a ref to it.
    pub fn cancel_upstream(&self) {
        self.slot.end(Ending::Cancel { upstream: true });
    }

    /// Cancels the call, with [`Error::Deadline`], unless it has finished
    /// within this time from now. [`with_deadline`](crate::with_deadline) also reaches the calls that
    /// it makes.
    pub fn deadline(self, within: Duration) -> Self {
        self.slot.end(Ending::Deadline(within));
        self
    }

    /// [Revokes](Self::revoke) the object after this time from now.
    pub fn lease(self, duration: Duration) -> Self {
        self.slot.end(Ending::Expiry(duration));
        self
    }

    /// Takes the object from all its holders, whose later reads get
    /// [`Error::Revoked`]. Its memory comes back once no tensor that was read
    /// from it, and no read under way, uses it.
    ///
    /// A page list, a sharded version or a unified tensor in the value ends with it, also for those
    /// who have only that. Any other ref in the value stays good.
    ///
    /// It returns when the keeper has done so; other holders hear a moment later. If the wait is
    /// dropped, the object is still revoked.
    pub async fn revoke(&self) -> Result<()> {
        let Slot { runtime, keeper, .. } = &*self.slot;
        self.slot.end(Ending::Expiry(Duration::ZERO));
        runtime.ask(keeper, Ping {}).reply().await
    }
}

/// Inside a method or a task, whether its call has been cancelled or is past its deadline.
pub fn is_cancelled() -> bool {
    host::is_cancelled()
}

macro_rules! split {
    ($($count:literal: $($part:ident)*;)*) => {$(
        impl<$($part),*> ObjectRef<($($part,)*)> {
            /// One ref for each part of the tuple. Each is fetched, and freed, on its own.
            pub fn split(self) -> ($(ObjectRef<$part>,)*) {
                self.slot.runtime.keep_pace();
                let mut parts = self.slot.parts($count);
                ($(ObjectRef::<$part>::new(parts.next().expect("one for each part")),)*)
            }
        }
    )*};
}

split! {
    2: A B;
    3: A B C;
    4: A B C D;
    5: A B C D E;
    6: A B C D E F;
    7: A B C D E F G;
    8: A B C D E F G H;
}

/// Waits for as long as the producer takes. Cancel safe.
impl<T: DeserializeOwned + 'static> IntoFuture for ObjectRef<T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'static, Result<T>>;

    fn into_future(self) -> Self::IntoFuture {
        Fetch::new(self.slot).into_future()
    }
}

impl<T: DeserializeOwned + 'static> IntoFuture for &ObjectRef<T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'static, Result<T>>;

    fn into_future(self) -> Self::IntoFuture {
        self.fetch().into_future()
    }
}

impl<T> Clone for ObjectRef<T> {
    fn clone(&self) -> Self {
        Self::new(self.slot.clone())
    }
}

/// Refs are equal when they refer to the same object.
impl<T> PartialEq for ObjectRef<T> {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl<T> Eq for ObjectRef<T> {}

impl<T> Hash for ObjectRef<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl<T> fmt::Debug for ObjectRef<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ObjectRef({} of {})", self.id(), self.slot.keeper.name)
    }
}

impl<T> Serialize for ObjectRef<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Hold::new(self.slot.clone()).serialize(serializer)
    }
}

impl<'de, T> Deserialize<'de> for ObjectRef<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::new(Hold::deserialize(deserializer)?.downcast().expect("every hold is a slot")))
    }
}
