//! The bytes of a value: MessagePack, with six extension types.
//!
//! A struct is a map from its fields' names. A variant is its name, or a map from that to its
//! contents. `None` and `()` are nil, and `Some` is its contents. A whole value that is nil has no
//! bytes, so that the commonest result allocates nothing.
//!
//! Names and tags would make a long list far slower than its data. So a list or a map of [`LONG`]
//! entries or more goes in the extension [`COMPACT`], where two more forms may stand for values.
//! Both start with [`ESCAPE`], the one byte that MessagePack does not use:
//!
//! - A *record* is a struct: the number of its *shape*, in a byte, and then its fields' values.
//! - A *run* is several elements of a list: a tag of [`U8`], [`I8`], [`F32`] or [`F64`], their count
//!   in four bytes, and then each without that tag.

pub const FIXMAP: u8 = 0x80;
pub const FIXARRAY: u8 = 0x90;
pub const FIXSTR: u8 = 0xa0;
pub const NIL: u8 = 0xc0;
pub const ESCAPE: u8 = 0xc1;
pub const FALSE: u8 = 0xc2;
pub const TRUE: u8 = 0xc3;
pub const BIN8: u8 = 0xc4;
pub const BIN16: u8 = 0xc5;
pub const BIN32: u8 = 0xc6;
pub const EXT16: u8 = 0xc8;
pub const EXT32: u8 = 0xc9;
pub const F32: u8 = 0xca;
pub const F64: u8 = 0xcb;
pub const U8: u8 = 0xcc;
pub const U16: u8 = 0xcd;
pub const U32: u8 = 0xce;
pub const U64: u8 = 0xcf;
pub const I8: u8 = 0xd0;
pub const I16: u8 = 0xd1;
pub const I32: u8 = 0xd2;
pub const I64: u8 = 0xd3;
pub const FIXEXT16: u8 = 0xd8;
pub const STR8: u8 = 0xd9;
pub const STR16: u8 = 0xda;
pub const STR32: u8 = 0xdb;
pub const ARRAY16: u8 = 0xdc;
pub const ARRAY32: u8 = 0xdd;
pub const MAP16: u8 = 0xde;
pub const MAP32: u8 = 0xdf;

/// An ext 16 around the index of a tensor or a hold. It is the one field of that one's struct.
pub const ENTRY: u8 = 1;
/// An ext 16 around the contents of a `Some`, if those are nil or another such.
pub const SOME: u8 = 2;
/// A fixext 16 for an integer that 64 bits cannot hold.
pub const SIGNED_128: u8 = 3;
pub const UNSIGNED_128: u8 = 4;
/// An ext 32 around the length of a list's or a map's bytes, those bytes, and then a list of shapes.
/// Each shape is a list of fields' names.
pub const COMPACT: u8 = 5;
/// An ext 16 around an f64 that may also be read as an f32, from a language with one type for both.
pub const ANY_FLOAT: u8 = 6;
/// The name of the newtype that is written so.
pub const ANY_FLOAT_NAME: &str = "\0Float";

pub const LONG: usize = 64;
/// The number of a shape is below every tag of a run.
pub const SHAPES_LIMIT: usize = 0xc0;
