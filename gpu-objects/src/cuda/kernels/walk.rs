//! Plans a copy between two strided layouts: the fewest dimensions, and the widest units.

use crate::layout::DIMS_LIMIT;

/// The widest load of a thread.
const WIDEST_BYTES: u64 = 16;
/// The side of a tile in `copy.cu`.
const TILE: u64 = 64;
/// With a shorter side, most of a tile would be empty.
const SHORTEST_TILED: u64 = 16;

/// Strides are in bytes. They wrap around, so they may be negative.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Dim {
    len: u64,
    to_stride: u64,
    from_stride: u64,
}

/// The `Walk` of `copy.cu`: the dimensions, innermost first. An element's bytes may be one.
#[repr(C)]
pub(super) struct Walk {
    count: u64,
    dims: [Dim; DIMS_LIMIT + 1],
}

pub(super) enum Method {
    /// Both sides are one run of this many bytes.
    Whole(u64),
    Units {
        unit_bytes: u64,
        units: u64,
    },
    Tiles {
        unit_bytes: u64,
        tiles: u64,
    },
}

/// `dims` has each dimension's length and its strides in elements, the target's first, from the
/// outermost in. There are at most [`DIMS_LIMIT`], and none is empty.
pub(super) fn plan(
    addresses: [u64; 2],
    element_bytes: u64,
    dims: impl DoubleEndedIterator<Item = (u64, [u64; 2])>,
) -> (Method, Walk) {
    let mut merged = vec![Dim { len: element_bytes, to_stride: 1, from_stride: 1 }];
    for (len, strides) in dims.rev().filter(|&(len, _)| len > 1) {
        let [to_stride, from_stride] = strides.map(|stride| stride.wrapping_mul(element_bytes));
        let inner = merged.last_mut().expect("it starts with one");
        let follows = [inner.to_stride, inner.from_stride].map(|s| s.wrapping_mul(inner.len));
        if follows == [to_stride, from_stride] {
            inner.len *= len;
        } else {
            merged.push(Dim { len, to_stride, from_stride });
        }
    }
    let method = match merged[..] {
        [run] => Method::Whole(run.len),
        _ => in_units(addresses, &mut merged),
    };
    let mut walk = Walk { count: merged.len() as u64, dims: Default::default() };
    walk.dims[..merged.len()].copy_from_slice(&merged);
    (method, walk)
}

/// The first dimension is a run of bytes, and becomes one of units.
fn in_units(addresses: [u64; 2], dims: &mut Vec<Dim>) -> Method {
    let strides = dims[1..].iter().flat_map(|dim| [dim.to_stride, dim.from_stride]);
    let offsets = strides.chain(addresses).chain([dims[0].len, WIDEST_BYTES]);
    let unit_bytes = 1 << offsets.fold(0, |all, offset| all | offset).trailing_zeros();
    dims[0] = Dim { len: dims[0].len / unit_bytes, to_stride: unit_bytes, from_stride: unit_bytes };
    dims.retain(|dim| dim.len > 1);

    let is_long = |dim: &Dim| dim.len >= SHORTEST_TILED;
    let along_source = dims.iter().position(|dim| dim.from_stride == unit_bytes && is_long(dim));
    match along_source {
        Some(y @ 1..)
            if unit_bytes < WIDEST_BYTES
                && dims[0].to_stride == unit_bytes
                && is_long(&dims[0]) =>
        {
            dims.swap(1, y);
            let (square, rest) = dims.split_at(2);
            let square = square.iter().map(|dim| dim.len.div_ceil(TILE));
            let tiles = square.chain(rest.iter().map(|dim| dim.len)).product();
            Method::Tiles { unit_bytes, tiles }
        }
        _ => Method::Units { unit_bytes, units: dims.iter().map(|dim| dim.len).product() },
    }
}
