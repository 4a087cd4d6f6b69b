//! A call's arguments as its method takes them, and those of a batch of calls.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use stayput_gpu_objects::{CodecError, Envelope};

use super::failure::{Failure, Probe, Returned};
use crate::proto::message::Several;
use crate::shell::calls::Source;
use crate::{Error, Result};

/// The fetched arguments of a call that is about to run.
#[derive(Default)]
pub struct Inputs {
    sources: std::vec::IntoIter<Source>,
    /// One for each source that is an object.
    fetched: std::vec::IntoIter<Arc<Envelope>>,
    batch: Option<Box<Batch>>,
}

impl Inputs {
    pub(super) fn new(sources: Vec<Source>, fetched: Vec<Arc<Envelope>>) -> Self {
        Self { sources: sources.into_iter(), fetched: fetched.into_iter(), batch: None }
    }

    pub(super) fn of_batch(calls: Vec<Self>) -> (Self, Results) {
        let results = Arc::new(Mutex::new(calls.iter().map(|_| None).collect()));
        let batch = Some(Box::new(Batch { calls, results: Results::clone(&results) }));
        (Self { batch, ..Self::default() }, results)
    }

    /// Decodes the next argument, which is for the parameter `name`, and lets go of its object.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take_with(name, Envelope::decode)
    }

    /// For any argument that is not [several](Several).
    pub fn take_with<T>(&mut self, name: &str, decode: Decode<T>) -> Result<T> {
        decode(&*self.next(name)?).map_err(|error| error.in_field(name).into())
    }

    fn next(&mut self, name: &str) -> Result<Arc<Envelope>> {
        match self.sources.next() {
            Some(Source::Value(envelope)) => Ok(envelope),
            Some(Source::Object(slot)) => {
                // It may have been revoked since.
                slot.known().transpose()?;
                Ok(self.fetched.next().expect("a call starts when it has its arguments"))
            }
            _ => Err(Error::usage(format!("the caller's build has another type for `{name}`"))),
        }
    }

    /// If the next argument is several that `count` knows, how many. They come next.
    fn several(&mut self, count: fn(Several) -> Option<usize>) -> Option<usize> {
        let Some(&Source::Several(several)) = self.sources.as_slice().first() else { return None };
        count(several).inspect(|_| drop(self.sources.next()))
    }

    /// All the other arguments, still encoded, for a method that takes any. `list` makes one of several.
    pub fn take_rest<T>(
        &mut self,
        one: fn(Arc<Envelope>) -> T,
        list: fn(Vec<T>) -> T,
    ) -> Result<Vec<T>> {
        let mut values = Vec::with_capacity(self.sources.len());
        while self.sources.len() > 0 {
            self.several(|it| matches!(it, Several::Some).then_some(1));
            values.push(
                match self.several(|it| if let Several::List(len) = it { Some(len) } else { None })
                {
                    Some(len) => list(
                        (0..len).map(|_| self.next("arguments").map(one)).collect::<Result<_>>()?,
                    ),
                    None => one(self.next("arguments")?),
                },
            );
        }
        Ok(values)
    }

    /// For a method with the option `batch`.
    pub fn into_batch(self) -> Batch {
        *self.batch.expect("its spec says that it takes batches")
    }
}

type Decode<T> = fn(&Envelope) -> Result<T, CodecError>;

/// Takes an argument of any type. [`Probe`]'s own functions hide this one, for the types whose
/// elements may each come from a ref.
pub trait Take<T> {
    /// With `decode` a function of [`Envelope`]'s.
    fn take(inputs: &mut Inputs, name: &str, decode: Decode<T>) -> Result<T> {
        inputs.take_with(name, decode)
    }
}

impl<T> Take<T> for Probe<T> {}

impl<T: DeserializeOwned> Probe<Vec<T>> {
    /// See [`Take`].
    pub fn take(inputs: &mut Inputs, name: &str, decode: Decode<Vec<T>>) -> Result<Vec<T>> {
        match inputs.several(|it| if let Several::List(len) = it { Some(len) } else { None }) {
            Some(len) => (0..len).map(|_| inputs.take(name)).collect(),
            None => inputs.take_with(name, decode),
        }
    }
}

impl<T: DeserializeOwned> Probe<Option<T>> {
    /// See [`Take`].
    pub fn take(inputs: &mut Inputs, name: &str, decode: Decode<Option<T>>) -> Result<Option<T>> {
        match inputs.several(|it| matches!(it, Several::Some).then_some(1)) {
            Some(_) => inputs.take(name).map(Some),
            None => inputs.take_with(name, decode),
        }
    }
}

/// One for each call of a batch. Those that have none share the fate of the whole.
pub(super) type Results = Arc<Mutex<Vec<Option<Returned>>>>;

/// The calls that one run of a method serves.
pub struct Batch {
    calls: Vec<Inputs>,
    results: Results,
}

impl Batch {
    /// The arguments of each call. One whose arguments do not decode fails alone, and is left out.
    pub fn take<A>(&mut self, take: impl Fn(&mut Inputs) -> Result<A>) -> Vec<A> {
        let mut results = self.results.lock();
        let calls = self.calls.drain(..).zip(results.iter_mut());
        let taken = calls.map(|(mut inputs, result)| {
            take(&mut inputs).map_err(|error| *result = Some(Err(error.into()))).ok()
        });
        taken.flatten().collect()
    }

    /// Gives each call that was taken its result.
    pub fn finish(self, values: Vec<Returned>) -> Returned {
        let mut results = self.results.lock();
        let open = Vec::from_iter(results.iter_mut().filter(|result| result.is_none()));
        if open.len() != values.len() {
            let (calls, values) = (open.len(), values.len());
            let text = format!("it returned {values} results for a batch of {calls} calls");
            return Err(Failure::Returned(text, None));
        }
        open.into_iter().zip(values).for_each(|(result, value)| *result = Some(value));
        super::failure::publish(())
    }
}
