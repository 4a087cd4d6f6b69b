//! What a holder does for a consumer, beside its system lane: describe its pieces, and cut blocks
//! from them, each as its changes since an earlier version where that is smaller.

use serde::{Deserialize, Serialize};
use stayput_actor_core::generated::register;
use stayput_actor_core::internal::Service;
use stayput_actor_core::{Error, ObjectRef};
use stayput_cpu_kernels::in_parallel;
use stayput_gpu_objects::delta::Change;
use stayput_gpu_objects::{DType, Envelope, ObjectId, Tensor, fp8};

use super::block::Block;
use super::layout::fingerprint;
use super::piece::{Description, Piece, describe};
use super::{Pieces, Result, Scales, mismatch};

const DESCRIBE: Service = Service { name: "stayput::reshard::describe", run: serve_description };
const CUT: Service = Service { name: "stayput::reshard::cut", run: serve_cuts };
register!(STAYPUT_SERVICES, Service, DESCRIBE);
register!(STAYPUT_SERVICES, Service, CUT);

/// A block of a whole tensor, in the type that it is wanted in.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Cut {
    /// A position among the holder's pieces.
    pub piece: usize,
    pub block: Block,
    pub dtype: DType,
    pub form: Form,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Form {
    Plain,
    /// Only the largest magnitude in each cell.
    Maxima(Scales),
    Fp8(Scales),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Item {
    pub cut: Cut,
    /// For [`Form::Fp8`], those of the cut's cells.
    pub scales: Vec<f32>,
    /// Those that the earlier version had instead, each with its position.
    pub old_scales: Vec<(usize, f32)>,
}

/// What a consumer asks of one holder at a time.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Order {
    /// The fingerprint of the pieces' descriptions.
    pub split: u64,
    pub items: Vec<Item>,
}

pub(super) async fn descriptions(holder: &ObjectRef<Pieces>) -> Result<Vec<Description>> {
    Ok(DESCRIBE.call(holder, &()).await?.await?)
}

/// A change for each item. `base` is the same holder's pieces of the version that the consumer has.
/// The outer error is the fetch's, and the inner one the holder's.
pub(crate) async fn cut(
    holder: &ObjectRef<Pieces>,
    order: &Order,
    base: Option<ObjectId>,
) -> Result<Result<Vec<Change>>, Error> {
    CUT.call_beside(holder, base, order).await?.await
}

fn serve_description(pieces: &Envelope, _: Option<&Envelope>, _: &[u8]) -> Result<Envelope, Error> {
    Envelope::encode(&describe(&pieces.decode()?))
}

fn serve_cuts(
    value: &Envelope,
    base: Option<&Envelope>,
    argument: &[u8],
) -> Result<Envelope, Error> {
    let (order, base) = (Service::argument(argument)?, base.map(Envelope::decode).transpose()?);
    let mut changes = Envelope::encode::<_, Error>(&fill(&value.decode()?, base.as_ref(), &order))?;
    changes.transport.clone_from(&value.transport);
    Ok(changes)
}

fn fill(pieces: &Pieces, base: Option<&Pieces>, order: &Order) -> Result<Vec<Change>> {
    let listed = Vec::from_iter(pieces);
    let find = |Item { cut, .. }: &Item| {
        listed.get(cut.piece).copied().filter(|(_, piece)| piece.block().contains(&cut.block))
    };
    let found = order.items.iter().map(find).collect::<Option<Vec<_>>>();
    let Some(found) = found.filter(|_| fingerprint(&describe(pieces)) == order.split) else {
        return mismatch(
            "the tensors are not split as when the plan was made; make a new one".into(),
        );
    };
    let cost_bytes = |(Item { cut, .. }, (_, piece)): (&Item, &(_, &Piece))| {
        let is_view = matches!(cut.form, Form::Plain) && cut.dtype == piece.tensor.dtype();
        let is_work = piece.tensor.device().is_cpu() && (base.is_some() || !is_view);
        if is_work { cut.block.len_bytes(cut.dtype) } else { 0 }
    };
    let items = order.items.iter().zip(&found);
    let changes =
        in_parallel(items.clone(), items.map(cost_bytes).sum(), |(item, (name, piece))| {
            let new = take(piece, &item.cut, &item.scales)?;
            let has_it = |old: &&Piece| old.whole == piece.whole && old.block() == piece.block();
            let old = base.and_then(|base| base.get(*name)).filter(has_it);
            let Some(old) = old.filter(|old| old.tensor.dtype() == piece.tensor.dtype()) else {
                return Ok(Change::Whole(new));
            };
            let mut scales = item.scales.clone();
            for &(at, scale) in &item.old_scales {
                scales.get_mut(at).into_iter().for_each(|it| *it = scale);
            }
            Ok(Change::between(&take(old, &item.cut, &scales)?, new)?)
        });
    changes.into_iter().collect()
}

fn take(piece: &Piece, cut: &Cut, scales: &[f32]) -> Result<Tensor> {
    let block = piece.tensor.block(&cut.block.within(&piece.block()).0)?.to_dtype(cut.dtype)?;
    Ok(match cut.form {
        Form::Plain => block,
        Form::Maxima(kind) => {
            let maxima = fp8::maxima(&block, &kind.grid(&cut.block, &piece.whole))?;
            Tensor::from_slice(&[maxima.len()], &maxima)?
        }
        Form::Fp8(kind) => fp8::quantize(&block, &kind.grid(&cut.block, &piece.whole), scales)?,
    })
}
