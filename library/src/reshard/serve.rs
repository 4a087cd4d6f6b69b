//! What a holder's system lane does for a consumer: describe its pieces, and cut blocks from them.

use serde::{Deserialize, Serialize};
use stayput_actor_core::generated::register;
use stayput_actor_core::internal::Service;
use stayput_actor_core::{Error, ObjectRef};
use stayput_gpu_objects::{DType, Envelope, Tensor};

use super::block::Block;
use super::{Pieces, Result, mismatch};

const DESCRIBE: Service = Service { name: "stayput::reshard::describe", run: serve_description };
const CUT: Service = Service { name: "stayput::reshard::cut", run: serve_cuts };
register!(STAYPUT_SERVICES, Service, DESCRIBE);
register!(STAYPUT_SERVICES, Service, CUT);

#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    pub name: String,
    pub dtype: DType,
    pub whole: Vec<usize>,
    pub block: Block,
}

/// A block of a whole tensor, in the type that it is wanted in.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Cut {
    pub name: String,
    pub whole: Vec<usize>,
    pub block: Block,
    pub dtype: DType,
}

pub(super) async fn describe(holder: &ObjectRef<Pieces>) -> Result<Vec<Description>> {
    Ok(DESCRIBE.call(holder, &()).await?.await?)
}

pub(super) async fn cut(holder: &ObjectRef<Pieces>, cuts: &[Cut]) -> Result<Vec<Tensor>> {
    let blocks: ObjectRef<Result<Vec<Tensor>>> = CUT.call(holder, cuts).await?;
    blocks.await?
}

fn serve_description(pieces: &Envelope, _: &[u8]) -> Result<Envelope, Error> {
    let described = pieces.decode::<Pieces>()?.into_iter().map(|(name, piece)| Description {
        name,
        dtype: piece.tensor.dtype(),
        block: piece.block(),
        whole: piece.whole,
    });
    Envelope::encode(&described.collect::<Vec<_>>())
}

fn serve_cuts(value: &Envelope, argument: &[u8]) -> Result<Envelope, Error> {
    let cuts: Vec<Cut> = Service::argument(argument)?;
    let pieces: Pieces = value.decode()?;
    let take = |Cut { name, whole, block, dtype }| {
        let piece = pieces.get(&name).filter(|it| it.whole == whole && it.block().contains(&block));
        let Some(piece) = piece else {
            return mismatch(format!(
                "{name:?} is not split as when the plan was made; make a new one"
            ));
        };
        let mut dims = block.offsets_in(&piece.block()).into_iter().zip(block.shape()).enumerate();
        let slice = |tensor: Tensor, (dim, (start, len))| tensor.slice(dim, start..start + len);
        Ok(dims.try_fold(piece.tensor.clone(), slice)?.to_dtype(dtype)?)
    };
    let mut blocks =
        Envelope::encode::<_, Error>(&cuts.into_iter().map(take).collect::<Result<Vec<_>>>())?;
    blocks.transport.clone_from(&value.transport);
    Ok(blocks)
}
