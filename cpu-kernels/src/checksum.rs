//! A checksum of 64 bits that tells a block from one that differs by accident.
//!
//! It is a sum with a term for each eight bytes, so parts can be added up in any order. A term
//! multiplies the two halves of its word, each under a key that depends on the word's position.

/// Bytes are summed, and their changes are listed, in tiles of this size.
pub const TILE_BYTES: usize = 4096;
const TILE_WORDS: usize = TILE_BYTES / 8;

/// SplitMix64.
const fn key(index: u64) -> u64 {
    let x = index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

static WORD_KEYS: [u64; TILE_WORDS] = {
    let (mut keys, mut word) = ([0; TILE_WORDS], 0);
    while word < TILE_WORDS {
        keys[word] = key(word as u64);
        word += 1;
    }
    keys
};

/// One tile's share of the sum. The last is filled up with zeros.
#[inline(always)]
pub(crate) fn of_tile(index: usize, tile: &[u8; TILE_BYTES]) -> u64 {
    let tile_key = key((TILE_WORDS + index) as u64);
    let mut sum = 0u64;
    for (word, word_key) in tile.as_chunks().0.iter().zip(&WORD_KEYS) {
        let word = u64::from_le_bytes(*word);
        let keyed = word ^ word_key.wrapping_add(tile_key);
        sum = sum.wrapping_add((keyed & 0xffff_ffff) * (keyed >> 32)).wrapping_add(word);
    }
    sum
}

/// A tile that is aligned for any element.
#[repr(align(64))]
pub(crate) struct Tile(pub [u8; TILE_BYTES]);

pub(crate) fn padded(bytes: &[u8]) -> Tile {
    let mut tile = Tile([0; TILE_BYTES]);
    tile.0[..bytes.len()].copy_from_slice(bytes);
    tile
}

/// Of any bytes. Zeros at their end count only by the tiles that they fill.
pub fn of(bytes: &[u8]) -> u64 {
    let tiles = bytes.chunks(TILE_BYTES).enumerate();
    tiles.fold(0, |sum, (index, tile)| sum.wrapping_add(of_tile(index, &padded(tile).0)))
}
