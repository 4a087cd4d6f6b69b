//! The encoder: postcard writes the leaves, and this checks the structure around them.

use std::ops::Range;

use postcard::ser_flavors::Flavor;
use serde::Serialize;
use serde::ser::{self, Serializer};

use super::structure::{Label, MEMBER, Mark, Step, Structure};
use super::{CodecError, DEPTH_LIMIT, NEEDS_NAMES, scope};
use crate::envelope::Tables;

type Result<T = ()> = std::result::Result<T, CodecError>;

/// The longest tuple that can be split. Arrays are tuples to serde, and long ones need no marks.
const PARTS_LIMIT: usize = 8;

/// The value's bytes, its tensors and holds, and its structure.
pub(crate) fn encode<T: Serialize + ?Sized>(value: &T) -> Result<(Vec<u8>, Tables, Structure)> {
    let leaves = postcard::Serializer { output: Output(Vec::new()) };
    let mut encoder =
        Encoder { leaves, depth: 0, marked_depth: 0, tensors: 0, structure: Structure::default() };
    let (result, tables) = scope::encoding(|| encoder.nested(value));
    result.map(|()| (encoder.leaves.output.0, tables, encoder.structure))
}

struct Output(Vec<u8>);

impl Flavor for Output {
    type Output = Vec<u8>;

    #[inline]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    fn finalize(self) -> postcard::Result<Vec<u8>> {
        Ok(self.0)
    }
}

struct Encoder {
    leaves: postcard::Serializer<Output>,
    depth: usize,
    /// How many levels, from the outermost on, are tuples that can be split.
    marked_depth: usize,
    /// How many tensors it has met.
    tensors: usize,
    structure: Structure,
}

impl Encoder {
    #[inline]
    fn leaf(&mut self, value: impl Serialize) -> Result {
        value.serialize(&mut self.leaves).map_err(CodecError::of_leaf)
    }

    #[inline]
    fn nested<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        self.depth += 1;
        let result = if self.depth > DEPTH_LIMIT {
            Err(CodecError::new(format!(
                "it nests more than {DEPTH_LIMIT} deep; flatten it to a list"
            )))
        } else {
            value.serialize(&mut *self)
        };
        self.depth -= 1;
        result.map_err(CodecError::within::<T>)
    }

    /// Gives a label to the tensors from `first` on.
    #[cold]
    fn step(&mut self, label: Label, first: usize) {
        self.structure.steps.push(Step { label, tensors: first..self.tensors });
    }

    fn counted(&mut self, len: usize) -> Result<Compound<'_>> {
        self.leaf(len)?;
        Ok(Compound::new(self, len))
    }
}

macro_rules! leaves {
    ($($method:ident($leaf:ty))*) => {$(
        #[inline]
        fn $method(self, value: $leaf) -> Result {
            self.leaves.$method(value).map_err(CodecError::of_leaf)
        }
    )*};
}

impl<'a> Serializer for &'a mut Encoder {
    type Ok = ();
    type Error = CodecError;
    type SerializeSeq = Compound<'a>;
    type SerializeTuple = Compound<'a>;
    type SerializeTupleStruct = Compound<'a>;
    type SerializeTupleVariant = Compound<'a>;
    type SerializeMap = Compound<'a>;
    type SerializeStruct = Compound<'a>;
    type SerializeStructVariant = Compound<'a>;

    leaves! {
        serialize_bool(bool) serialize_char(char) serialize_str(&str) serialize_bytes(&[u8])
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64) serialize_u128(u128)
        serialize_f32(f32) serialize_f64(f64)
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn serialize_none(self) -> Result {
        self.leaf(false)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        self.leaf(true)?;
        self.nested(value)
    }

    fn serialize_unit(self) -> Result {
        Ok(())
    }

    fn serialize_unit_struct(self, _: &str) -> Result {
        Ok(())
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Result {
        self.leaf(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Result {
        if name == MEMBER {
            let first = scope::counts().1;
            self.nested(value)?;
            self.structure.members.extend(first..scope::counts().1);
            return Ok(());
        }
        self.tensors += usize::from(name == scope::TENSOR);
        self.nested(value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        variant: &str,
        value: &T,
    ) -> Result {
        self.leaf(variant)?;
        self.nested(value)
    }

    fn serialize_seq(self, len: Option<usize>) -> Result<Compound<'a>> {
        let unknown = || CodecError::new("it is a sequence of unknown length; collect it first");
        self.counted(len.ok_or_else(unknown)?)
    }

    fn serialize_tuple(self, len: usize) -> Result<Compound<'a>> {
        if self.depth == self.marked_depth + 1 && len <= PARTS_LIMIT {
            self.marked_depth += 1;
        }
        Ok(Compound::new(self, len))
    }

    fn serialize_tuple_struct(self, _: &str, len: usize) -> Result<Compound<'a>> {
        self.counted(len)
    }

    fn serialize_tuple_variant(
        self,
        _: &str,
        _: u32,
        variant: &str,
        len: usize,
    ) -> Result<Compound<'a>> {
        self.leaf(variant)?;
        self.counted(len)
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Compound<'a>> {
        let unknown = || {
            CodecError::new(format!(
                "it is a map of unknown length, as #[serde(flatten)] makes, {NEEDS_NAMES}"
            ))
        };
        self.counted(len.ok_or_else(unknown)?)
    }

    fn serialize_struct(self, _: &str, len: usize) -> Result<Compound<'a>> {
        self.counted(len)
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        variant: &str,
        len: usize,
    ) -> Result<Compound<'a>> {
        self.leaf(variant)?;
        self.counted(len)
    }
}

struct Compound<'a> {
    encoder: &'a mut Encoder,
    /// Elements announced and not yet written. It wraps if too many are.
    left: usize,
    len: usize,
    /// Where a map's last key lies in the output.
    key: Range<usize>,
}

impl<'a> Compound<'a> {
    fn new(encoder: &'a mut Encoder, len: usize) -> Self {
        Self { encoder, left: len, len, key: 0..0 }
    }

    #[inline]
    fn next<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        self.left = self.left.wrapping_sub(1);
        self.encoder.nested(value)
    }

    #[inline]
    fn element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        let (first, steps) = (self.encoder.tensors, self.encoder.structure.steps.len());
        self.next(value)?;
        if self.encoder.structure.steps.len() > steps {
            self.encoder
                .step(Label::Position(self.len.wrapping_sub(self.left.wrapping_add(1))), first);
        }
        Ok(())
    }

    #[inline]
    fn field<T: Serialize + ?Sized>(&mut self, name: &str, value: &T) -> Result {
        let first = self.encoder.tensors;
        self.next(value)?;
        if self.encoder.tensors > first {
            let key = postcard::to_stdvec(name).map_err(CodecError::of_leaf)?;
            self.encoder.step(Label::Key(key), first);
        }
        Ok(())
    }

    fn finish(self) -> Result {
        self.encoder.marked_depth = self.encoder.marked_depth.min(self.encoder.depth - 1);
        match self.left {
            0 => Ok(()),
            _ => Err(CodecError::new("it wrote another number of elements than it announced")),
        }
    }
}

macro_rules! compounds {
    ($($compound:ident { $($body:tt)* })*) => {$(
        impl ser::$compound for Compound<'_> {
            type Ok = ();
            type Error = CodecError;

            $($body)*

            fn end(self) -> Result {
                self.finish()
            }
        }
    )*};
}

macro_rules! positional {
    ($method:ident) => {
        #[inline]
        fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
            self.element(value)
        }
    };
}

macro_rules! named {
    () => {
        fn serialize_field<T: Serialize + ?Sized>(&mut self, name: &str, value: &T) -> Result {
            self.field(name, value)
        }

        fn skip_field(&mut self, field: &str) -> Result {
            Err(CodecError::new(format!(
                "its field `{field}` is left out by #[serde(skip_serializing_if)], and the wire \
                 format has no field names; remove that attribute"
            )))
        }
    };
}

compounds! {
    SerializeSeq { positional!(serialize_element); }
    SerializeTupleStruct { positional!(serialize_field); }
    SerializeTupleVariant { positional!(serialize_field); }
    SerializeStruct { named!(); }
    SerializeStructVariant { named!(); }
    SerializeMap {
        fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result {
            let start = self.encoder.leaves.output.0.len();
            self.element(key)?;
            self.key = start..self.encoder.leaves.output.0.len();
            Ok(())
        }

        fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
            let first = self.encoder.tensors;
            self.encoder.nested(value)?;
            if self.encoder.tensors > first {
                let key = self.encoder.leaves.output.0[self.key.clone()].to_vec();
                self.encoder.step(Label::Key(key), first);
            }
            Ok(())
        }
    }
    SerializeTuple {
        fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
            self.element(value)?;
            let depth = self.encoder.depth;
            if depth == self.encoder.marked_depth {
                let (tensors, holds) = scope::counts();
                let bytes = self.encoder.leaves.output.0.len();
                self.encoder.structure.marks.push(Mark { depth, bytes, tensors, holds });
            }
            Ok(())
        }
    }
}
