//! Pairs a transfer's sources with its targets, in as few ranges as their registrations allow.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// The most that one request moves. Between requests a read reports progress, can be cancelled, and
/// lets other jobs have the agent.
const BATCH_BYTES: u64 = 64 << 20;

/// Names a registration among all that its agent ever makes. Later ones have higher ids.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct RegistrationId(pub u64);

/// Bytes that lie in one registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    pub within: RegistrationId,
    pub address: u64,
    pub len_bytes: u64,
}

/// Two pieces of one size.
#[derive(Debug)]
pub struct Move {
    pub source: Piece,
    pub target: Piece,
}

/// Adds a piece to a list, as a part of the last one if it follows that.
pub fn append(pieces: &mut Vec<Piece>, piece: Piece) {
    match pieces.last_mut() {
        Some(last)
            if (last.within, last.address + last.len_bytes) == (piece.within, piece.address) =>
        {
            last.len_bytes += piece.len_bytes
        }
        _ => pieces.push(piece),
    }
}

/// The requests that copy the sources, laid end to end, to the targets, laid likewise.
pub fn batches(sources: &[Piece], targets: &[Piece]) -> Result<VecDeque<Vec<Move>>, &'static str> {
    let total = |pieces: &[Piece]| {
        pieces.iter().try_fold(0u64, |total, piece| {
            piece.address.checked_add(piece.len_bytes).filter(|_| piece.len_bytes > 0)?;
            total.checked_add(piece.len_bytes)
        })
    };
    if total(sources).is_none_or(|len_bytes| Some(len_bytes) != total(targets)) {
        return Err("the described sources do not fit the targets");
    }
    let [mut sources, mut targets] = [sources, targets].map(|all| VecDeque::from(all.to_vec()));
    let mut batches = VecDeque::new();
    while !sources.is_empty() {
        let (mut batch, mut room_bytes) = (Vec::new(), BATCH_BYTES);
        while let (Some(source), Some(target), 1..) = (sources.front(), targets.front(), room_bytes)
        {
            let len_bytes = source.len_bytes.min(target.len_bytes).min(room_bytes);
            let (source, target) = (take(&mut sources, len_bytes), take(&mut targets, len_bytes));
            batch.push(Move { source, target });
            room_bytes -= len_bytes;
        }
        batches.push_back(batch);
    }
    Ok(batches)
}

/// Cuts `len_bytes` off the first piece.
fn take(pieces: &mut VecDeque<Piece>, len_bytes: u64) -> Piece {
    let first = &mut pieces[0];
    let taken = Piece { len_bytes, ..*first };
    first.address += len_bytes;
    first.len_bytes -= len_bytes;
    if first.len_bytes == 0 {
        pieces.pop_front();
    }
    taken
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const UNIT_BYTES: u64 = BATCH_BYTES / 8;

    /// One unit for each step, which may skip an address and may enter the next registration.
    fn units(steps: impl Iterator<Item = (bool, bool)>) -> Vec<Piece> {
        let mut unit = Piece { within: RegistrationId(0), address: 0, len_bytes: UNIT_BYTES };
        let step = |(skips, enters): (bool, bool)| {
            unit.address += UNIT_BYTES + u64::from(skips);
            unit.within.0 += u64::from(enters);
            unit
        };
        steps.map(step).collect()
    }

    fn merged(pieces: impl IntoIterator<Item = Piece>) -> Vec<Piece> {
        let mut merged = Vec::new();
        pieces.into_iter().for_each(|piece| append(&mut merged, piece));
        merged
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_byte_moves_to_its_place_and_ranges_end_only_where_they_must(
            steps in prop::collection::vec(prop::array::uniform4(prop::bool::weighted(0.1)), 0..40),
        ) {
            let sources = merged(units(steps.iter().map(|step| (step[0], step[1]))));
            let targets = merged(units(steps.iter().map(|step| (step[2], step[3]))));
            let batches = batches(&sources, &targets).unwrap();
            prop_assert_eq!(batches.len(), steps.len().div_ceil(8));
            let moves: Vec<_> = batches.into_iter().flatten().collect();
            let starts = steps.iter().enumerate().filter(|(i, s)| i % 8 == 0 || s.contains(&true));
            prop_assert_eq!(moves.len(), starts.count());
            prop_assert!(moves.iter().all(|each| each.source.len_bytes == each.target.len_bytes));
            prop_assert_eq!(merged(moves.iter().map(|each| each.source)), sources);
            prop_assert_eq!(merged(moves.iter().map(|each| each.target)), targets);
        }
    }

    #[test]
    fn sources_that_do_not_fit_are_refused() {
        let piece = |address, len_bytes| Piece { within: RegistrationId(1), address, len_bytes };
        for sources in [&[piece(0, 7)][..], &[piece(u64::MAX, 8)], &[piece(0, 8), piece(8, 0)], &[]]
        {
            assert!(batches(sources, &[piece(64, 8)]).is_err(), "{sources:?}");
        }
    }
}
