//! Two transports over real arenas. One maps memory within a machine, and one reads it by address.
//!
//! Neither keeps its source alive. So memory that is let go of too early shows as wrong bytes.

use std::sync::Arc;

use async_trait::async_trait;
use stayput_gpu_objects::host::View;
use stayput_gpu_objects::{BoxError, Hold, Region, RegionMut};
use stayput_transports::{Instance, Mapper, Remote, Transfer, Transport, TransportSpec};

use crate::kernel::Env;

/// A place's position among the kernel's, and whether its describer owns it.
type Place = (usize, bool);

struct Memory {
    env: Env,
    maps: bool,
}

pub fn transports(env: &Env) -> Vec<(TransportSpec, Instance)> {
    let spec = |name| TransportSpec::one_sided(name, |_| Err("it has been started".into()));
    let [map, read] = [true, false].map(|maps| Arc::new(Memory { env: env.clone(), maps }));
    vec![
        (spec("map").rank(100), Instance { transport: map.clone(), mapper: Some(map) }),
        (spec("read").remote_memory(), Instance { transport: read, mapper: None }),
    ]
}

impl Memory {
    fn has_ended(&self, remote: &Remote) -> bool {
        self.env.lock().port_of(remote.process()).is_none_or(|port| port.has_ended)
    }

    #[allow(unsafe_code, reason = "a view of memory that nothing here keeps")]
    fn view(&self, place: usize, len_bytes: usize, hold: Option<Hold>) -> Result<Region, BoxError> {
        let (arena, offset_bytes) = self.env.lock().places[place].clone();
        // SAFETY: the arena stays mapped. The protocol under test keeps the bytes unchanged; where it
        // fails to, they change on this one thread and between reads, each of which borrows anew.
        Ok(Region::from_view(unsafe { View::new(arena, offset_bytes, len_bytes, hold)? }))
    }
}

#[async_trait]
impl Transport for Memory {
    fn contact(&self) -> Vec<u8> {
        vec![self.env.port().machine]
    }

    async fn probe(&self, producer: &Remote) -> Result<(), BoxError> {
        let reaches = !self.maps || producer.contact() == self.contact();
        reaches.then_some(()).ok_or("it is on another machine".into())
    }

    fn describe(&self, _: &Transfer, sources: &[Region]) -> Result<Vec<u8>, BoxError> {
        let places = &mut self.env.lock().places;
        let place = |source: &Region| -> Place {
            let (arena, offset_bytes) = source.place().expect("it is host memory");
            places.push((arena.clone(), offset_bytes));
            (places.len() - 1, source.borrowed().is_none())
        };
        Ok(postcard::to_stdvec(&Vec::from_iter(sources.iter().map(place)))?)
    }

    async fn receive(
        &self,
        transfer: &Transfer,
        description: &[u8],
        targets: &mut [RegionMut],
    ) -> Result<(), BoxError> {
        self.env.sleep(self.env.roll(6)).await;
        self.env.lock().tally.reads += 1;
        let has_ended = self.has_ended(transfer.remote());
        for ((place, _), target) in
            postcard::from_bytes::<Vec<Place>>(description)?.into_iter().zip(targets)
        {
            let source = self.view(place, target.len_bytes(), None)?;
            match (has_ended, self.maps) {
                (true, true) => return Err("the producer has ended".into()),
                // Another process is at that address by now.
                (true, false) => target.write(0, &vec![0xdd; source.len_bytes()])?,
                (false, _) => target.write(0, source.as_host().expect("it is a view"))?,
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Mapper for Memory {
    async fn map(
        &self,
        transfer: &Transfer,
        description: &[u8],
        sources: Vec<(usize, Hold)>,
    ) -> Result<Vec<Region>, BoxError> {
        // As when the arena's descriptor must be fetched first.
        if self.env.roll(3) == 0 {
            self.env.sleep(self.env.roll(12)).await;
        }
        self.env.lock().tally.views += 1;
        let view = |((place, is_owned), (len_bytes, hold)): (Place, _)| match is_owned
            && self.has_ended(transfer.remote())
        {
            true => Err("the producer has ended".into()),
            false => self.view(place, len_bytes, Some(hold)),
        };
        postcard::from_bytes::<Vec<Place>>(description)?
            .into_iter()
            .zip(sources)
            .map(view)
            .collect()
    }
}
