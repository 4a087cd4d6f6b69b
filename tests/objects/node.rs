//! The actor that plays producer, consumer and holder in most of the tests.

use std::path::PathBuf;
use std::time::Duration;

use rustix::process::Signal;
use stayput::prelude::*;
use stayput::{Result, TensorError};
use stayput_conformance::Sample;

use crate::support::{Gate, freeze, signal, stats};

/// The size of [`sample`]'s tensors.
pub const LEN_BYTES: u64 = 100_000;

pub fn sample(seed: u64) -> Tensor {
    Sample::bytes(LEN_BYTES as usize, seed).tensor()
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Attachment {
    pub label: String,
    pub contents: Vec<ObjectRef<Tensor>>,
}

#[derive(Default)]
pub struct Node {
    tensor: Option<Tensor>,
    attachment: Option<Attachment>,
}

#[stayput::actor]
impl Node {
    pub fn make(&self, seed: u64) -> Tensor {
        sample(seed)
    }

    pub fn make_all(&self, samples: Vec<Sample>) -> Vec<Tensor> {
        samples.iter().map(Sample::tensor).collect()
    }

    pub fn wait_at(&self, gate: PathBuf) {
        Gate::pass(&gate);
    }

    pub fn fail(&self) -> Result<(Tensor, Tensor), String> {
        Err("no luck".to_owned())
    }

    /// Overwrites whatever memory has been freed.
    pub fn scribble(&self) {
        drop((0..16).map(|seed| sample(!seed)).collect::<Vec<_>>());
    }

    pub fn is_sample(&self, tensor: Tensor, seed: u64) -> bool {
        tensor == sample(seed)
    }

    pub fn share_storage(&self, a: Tensor, b: Tensor) -> bool {
        a.shares_storage(&b)
    }

    pub fn echo(&self, tensor: Tensor) -> Tensor {
        tensor
    }

    pub fn echo_all(&self, tensors: Vec<Tensor>) -> Vec<Tensor> {
        tensors
    }

    pub async fn resolve(&self, object: ObjectRef<Tensor>) -> Result<Tensor> {
        object.await
    }

    pub fn keep(&mut self, tensor: Tensor) {
        self.tensor = Some(tensor);
    }

    pub fn keep_sample(&mut self, seed: u64) {
        self.tensor = Some(sample(seed));
    }

    pub fn kept(&self) -> Tensor {
        self.tensor.clone().unwrap()
    }

    pub fn keeps_sample(&self, seed: u64) -> bool {
        self.tensor == Some(sample(seed))
    }

    pub fn keeps_storage_of(&self, tensor: Tensor) -> bool {
        self.kept().shares_storage(&tensor)
    }

    /// Turns the kept tensor into another sample.
    pub fn write(&mut self, seed: u64) -> Result<(), TensorError> {
        self.tensor.as_mut().unwrap().make_mut::<u8>()?.copy_from_slice(sample(seed).as_bytes()?);
        Ok(())
    }

    pub async fn own(&mut self, timeout: Duration) -> Option<TensorError> {
        self.tensor.as_mut().unwrap().unique(timeout).await.err()
    }

    pub fn hold(&mut self, attachment: Attachment) {
        self.attachment = Some(attachment);
    }

    /// Hands the attachment on, and lets go of it without waiting for it to arrive.
    pub fn pass_on(&mut self, to: NodeHandle) -> ObjectRef<()> {
        to.hold(self.attachment.take().unwrap())
    }

    pub async fn unpack(&self) -> Result<Vec<Tensor>> {
        let contents = &self.attachment.as_ref().unwrap().contents;
        futures::future::try_join_all(contents.iter().map(IntoFuture::into_future)).await
    }

    pub fn let_go(&mut self) {
        *self = Self::default();
    }

    /// Calls `producer`, and returns the ref without waiting.
    pub fn order(&self, producer: NodeHandle, seed: u64) -> ObjectRef<Tensor> {
        producer.make(seed)
    }

    pub fn order_by_way_of(
        &self,
        producer: NodeHandle,
        other: NodeHandle,
        seed: u64,
    ) -> ObjectRef<Tensor> {
        other.echo(producer.make(seed))
    }

    /// Gives the ref to `holder`, and has that unpack it.
    pub fn order_for(
        &self,
        producer: NodeHandle,
        holder: NodeHandle,
        seed: u64,
    ) -> ObjectRef<Vec<Tensor>> {
        drop(holder.hold(Attachment::of(producer.make(seed))));
        holder.unpack()
    }

    pub fn has_attachment(&self) -> bool {
        self.attachment.is_some()
    }

    pub fn pack(&self, seed: u64) -> Result<Attachment> {
        Ok(Attachment::of(stayput::put(sample(seed))?))
    }
}

impl Attachment {
    pub fn of(object: ObjectRef<Tensor>) -> Self {
        Self { label: "fragile".to_owned(), contents: vec![object] }
    }
}

pub async fn nodes<const N: usize>(transport: &str) -> [NodeHandle; N] {
    let spawns = (0..N).map(|_| Node::spawn().transport(transport).into_future());
    futures::future::try_join_all(spawns).await.unwrap().try_into().unwrap()
}

/// Nodes that reach each other through rings, whatever the test's own link is.
pub async fn neighbours<const N: usize>(transport: &str) -> [NodeHandle; N] {
    let spawn = |_| Node::spawn().transport(transport).env("STAYPUT_LINK", "auto").into_future();
    futures::future::try_join_all((0..N).map(spawn)).await.unwrap().try_into().unwrap()
}

/// Keeps a node's later calls from starting until the gate is opened.
pub async fn block(node: &NodeHandle) -> Gate {
    let gate = Gate::new();
    drop(node.wait_at(gate.path()));
    gate.until_reached().await;
    gate
}

pub async fn received_bytes(node: &NodeHandle) -> u64 {
    stats(node).await.moved.values().map(|moved| moved.received_bytes).sum()
}

/// A process with every thread stopped.
pub struct Frozen(u32);

impl Frozen {
    pub async fn new(node: &NodeHandle) -> Self {
        let pid = stats(node).await.pid;
        freeze(pid).await;
        Self(pid)
    }

    pub fn thaw(self) {
        signal(self.0, Signal::CONT);
    }
}
