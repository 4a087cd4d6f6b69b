//! Asking another process, and answering one from outside the system lane.

use std::marker::PhantomData;
use std::sync::Arc;

use stayput_transports::link::Peer;
use tokio::sync::oneshot;

use super::command::{Answer, Ask, Command};
use super::runtime::Runtime;
use super::slot::Slot;
use crate::proto::request::{AnyRequest, Asker, Never, OneRef, Outlive, Request, RequestId};
use crate::{Error, Result};

impl Runtime {
    /// Sends a request at once.
    pub fn ask<R: Request>(&self, to: &Arc<Peer>, request: R) -> Asked<R> {
        self.ask_with(to, request, Vec::new())
    }

    pub fn ask_with<R: Request>(
        &self,
        to: &Arc<Peer>,
        request: R,
        refs: Vec<Arc<Slot>>,
    ) -> Asked<R> {
        self.open(to, Some(request), refs, false)
    }

    /// Like [`ask`](Self::ask), but it waits however long the peer is silent.
    pub fn ask_patiently<R: Request>(&self, to: &Arc<Peer>, request: R) -> Asked<R> {
        self.open(to, Some(request), Vec::new(), true)
    }

    /// Ends with the error that says how `peer` died. Cancel safe.
    pub fn death_of(&self, peer: &Arc<Peer>) -> impl Future<Output = Error> + Send + use<> {
        self.open::<Outlive>(peer, None, Vec::new(), true).failure()
    }

    /// Ends when `peer` is dead or cannot be reached. Cancel safe.
    pub async fn loss_of(&self, peer: &Arc<Peer>) -> Error {
        self.open::<Outlive>(peer, None, Vec::new(), false).failure().await
    }

    fn open<R: Request>(
        &self,
        to: &Arc<Peer>,
        request: Option<R>,
        refs: Vec<Arc<Slot>>,
        is_patient: bool,
    ) -> Asked<R> {
        let (id, request) = (RequestId(self.next_request()), request.map(R::into));
        let (reply, answer) = oneshot::channel();
        let leases_from = matches!(request, Some(AnyRequest::Fetch(_))).then(|| to.clone());
        let request = request.map(Box::new);
        self.submit(Command::Ask(Ask { to: to.clone(), id, request, refs, is_patient, reply }));
        let (runtime, request) = (self.clone(), PhantomData);
        Asked { runtime, id, answer, answered: false, leases_from, landed: false, request }
    }

    pub fn reply<R: Request>(&self, to: Asker<R>, reply: Result<R::Reply>, refs: Vec<Arc<Slot>>) {
        let reply = Box::new(reply.map(R::wrap));
        self.submit(Command::Reply { to: to.peer, id: to.id, reply, refs });
    }

    pub fn reply_with_ref<R: Request<Reply = OneRef>>(&self, to: Asker<R>, one: Result<Arc<Slot>>) {
        let refs = one.iter().cloned().collect();
        self.reply(to, one.map(|_| OneRef), refs);
    }
}

/// An open request. Dropping it withdraws the request, and ends its lease if it is a fetch.
pub struct Asked<R> {
    runtime: Runtime,
    pub id: RequestId,
    answer: oneshot::Receiver<Result<Answer>>,
    answered: bool,
    leases_from: Option<Arc<Peer>>,
    /// Whether the fetch's transfers succeeded, for the producer's statistics.
    pub landed: bool,
    request: PhantomData<fn() -> R>,
}

/// All of these are cancel safe.
impl<R: Request> Asked<R> {
    pub async fn reply_and_refs(&mut self) -> Result<(R::Reply, Vec<Arc<Slot>>)> {
        let answer = (&mut self.answer).await;
        self.answered = true;
        let (reply, refs) = answer.unwrap_or(Err(Error::Shutdown))?;
        Ok((R::unwrap(reply).expect("an `Asker` takes no other reply"), refs))
    }

    pub async fn reply(&mut self) -> Result<R::Reply> {
        Ok(self.reply_and_refs().await?.0)
    }
}

impl<R: Request<Reply = OneRef>> Asked<R> {
    pub async fn one_ref(mut self) -> Result<Arc<Slot>> {
        Ok(self.reply_and_refs().await?.1.remove(0))
    }
}

impl<R: Request<Reply = Never>> Asked<R> {
    pub async fn failure(mut self) -> Error {
        let Err(error) = self.reply().await;
        error
    }
}

impl<R> Drop for Asked<R> {
    fn drop(&mut self) {
        if !self.answered || self.leases_from.is_some() {
            let (id, leases_from, landed) = (self.id, self.leases_from.take(), self.landed);
            self.runtime.submit(Command::Withdraw { id, leases_from, landed });
        }
    }
}
