//! The actor that the tests of faults put them on.

use stayput::cluster::this_node;

pub struct Tally(u64);

#[stayput::actor]
impl Tally {
    pub fn new() -> stayput::Result<Self> {
        Ok(Self(stayput::restored()?.unwrap_or(0)))
    }

    pub fn add(&mut self, amount: u64) -> u64 {
        self.0 += amount;
        self.0
    }

    pub fn save(&self) -> stayput::Result<()> {
        stayput::checkpoint(&self.0)
    }

    pub fn pid(&self) -> u32 {
        std::process::id()
    }

    /// Its node, and how many incarnations there were before.
    pub fn place(&self) -> (String, u32) {
        (this_node().unwrap(), stayput::incarnation())
    }

    pub fn ones(&self) -> stayput::Result<stayput::Tensor> {
        Ok(stayput::Tensor::full(&[100_000], 1u8)?)
    }

    /// It prints more than a node keeps for the head.
    pub fn count(&self, tensor: stayput::Tensor) -> stayput::Result<usize> {
        (0..2000).for_each(|_| println!("{:100}", "counting"));
        Ok(tensor.as_bytes()?.iter().filter(|&&byte| byte == 1).count())
    }
}
