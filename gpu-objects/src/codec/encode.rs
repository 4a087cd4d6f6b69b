//! The encoder: it has a value written, and notes its structure.

use std::ops::Range;

use serde::Serialize;
use serde::ser::{self, Serializer};

use super::format::*;
use super::scope::{self, HOLD, TENSOR};
use super::structure::{Label, MEMBER, Mark, Step, Structure};
use super::writer::Writer;
use super::{CodecError, DEPTH_LIMIT};
use crate::envelope::Tables;

type Result<T = ()> = std::result::Result<T, CodecError>;

/// The longest tuple that can be split. Arrays are tuples to serde, and long ones need no marks.
const PARTS_LIMIT: usize = 8;
/// The shortest list that is worth a run's start.
const RUN_LEAST: usize = 8;

/// The value's bytes, its tensors and holds, and its structure.
pub(crate) fn encode<T: Serialize + ?Sized>(value: &T) -> Result<(Vec<u8>, Tables, Structure)> {
    let mut encoder = Encoder::default();
    let (result, tables) = scope::encoding(|| encoder.value(value, false));
    result?;
    scope::check_met(&tables, encoder.tensors, encoder.holds).map_err(CodecError::within::<T>)?;
    Ok((encoder.writer.bytes, tables, encoder.structure))
}

#[derive(Default)]
struct Encoder {
    writer: Writer,
    depth: usize,
    /// How many levels, from the outermost on, are tuples that can be split.
    marked_depth: usize,
    /// How many of each it has met.
    tensors: usize,
    holds: usize,
    structure: Structure,
}

impl Encoder {
    #[inline(always)]
    fn value<T: Serialize + ?Sized>(&mut self, value: &T, may_run: bool) -> Result {
        value.serialize(Value { encoder: self, may_run }).map_err(CodecError::within::<T>)
    }

    #[inline]
    fn descend(&mut self) -> Result {
        self.depth += 1;
        if self.depth > DEPTH_LIMIT { Err(too_deep()) } else { Ok(()) }
    }

    #[inline]
    fn nested<T: Serialize + ?Sized>(&mut self, value: &T, may_run: bool) -> Result {
        self.descend()?;
        self.value(value, may_run)?;
        self.depth -= 1;
        Ok(())
    }

    fn variant(&mut self, name: &str) -> Result {
        self.writer.head(true, Some(1))?;
        self.writer.text(name)
    }

    /// Gives a label to the tensors from `first` on.
    #[cold]
    fn step(&mut self, label: Label, first: usize) {
        self.structure.steps.push(Step { label, tensors: first..self.tensors });
    }

    #[inline]
    fn compound(&mut self, is_map: bool, len: Option<usize>) -> Result<Compound<'_>> {
        self.descend()?;
        let start = self.writer.bytes.len();
        let starts_compact = len >= Some(LONG) && !self.writer.is_compact;
        if starts_compact {
            self.writer.start_compact();
        }
        self.writer.head(is_map, len)?;
        let may_run = !is_map && len >= Some(RUN_LEAST) && self.writer.is_compact;
        Ok(Compound { encoder: self, start, len, count: 0, starts_compact, may_run, key: 0..0 })
    }

    #[inline(always)]
    fn fields(&mut self, len: usize) -> Result<Fields<'_>> {
        let start = self.writer.bytes.len();
        let is_record = self.writer.start_record(self.depth);
        if !is_record {
            self.writer.head(true, Some(len))?;
        }
        self.descend()?;
        Ok(Fields { encoder: self, start, len, count: 0, is_record })
    }
}

#[cold]
fn too_deep() -> CodecError {
    CodecError::new(format!("it nests more than {DEPTH_LIMIT} deep; flatten it to a list"))
}

#[cold]
fn miscounted() -> CodecError {
    CodecError::new("it wrote another number of elements than it announced")
}

/// The place of one value.
struct Value<'a> {
    encoder: &'a mut Encoder,
    may_run: bool,
}

macro_rules! numbers {
    (fixed: $($fixed:ident($kind:ty, $tag:ident))*; $($method:ident($int:ty, $write:ident))*) => {
        $(
            #[inline(always)]
            fn $fixed(self, value: $kind) -> Result {
                if self.may_run {
                    return self.encoder.writer.in_run($tag, value.to_be_bytes());
                }
                self.encoder.writer.tagged($tag, value.to_be_bytes());
                Ok(())
            }
        )*
        $(
            #[inline]
            fn $method(self, value: $int) -> Result {
                self.encoder.writer.$write(value.into());
                Ok(())
            }
        )*
    };
}

impl<'a> Serializer for Value<'a> {
    type Ok = ();
    type Error = CodecError;
    type SerializeSeq = Compound<'a>;
    type SerializeTuple = Compound<'a>;
    type SerializeTupleStruct = Compound<'a>;
    type SerializeTupleVariant = Compound<'a>;
    type SerializeMap = Compound<'a>;
    type SerializeStruct = Fields<'a>;
    type SerializeStructVariant = Fields<'a>;

    numbers! {
        fixed: serialize_u8(u8, U8) serialize_i8(i8, I8) serialize_f32(f32, F32) serialize_f64(f64, F64);
        serialize_u16(u16, unsigned) serialize_u32(u32, unsigned) serialize_u64(u64, unsigned)
        serialize_i16(i16, signed) serialize_i32(i32, signed) serialize_i64(i64, signed)
    }

    fn serialize_u128(self, value: u128) -> Result {
        match value.try_into() {
            Ok(value) => self.encoder.writer.unsigned(value),
            Err(_) => self.encoder.writer.wide(UNSIGNED_128, value.to_be_bytes()),
        }
        Ok(())
    }

    fn serialize_i128(self, value: i128) -> Result {
        match value.try_into() {
            Ok(value) => self.encoder.writer.signed(value),
            Err(_) => self.encoder.writer.wide(SIGNED_128, value.to_be_bytes()),
        }
        Ok(())
    }

    #[inline]
    fn serialize_bool(self, value: bool) -> Result {
        self.encoder.writer.bytes.push(FALSE | u8::from(value));
        Ok(())
    }

    fn serialize_char(self, value: char) -> Result {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Result {
        self.encoder.writer.text(value)
    }

    fn serialize_bytes(self, value: &[u8]) -> Result {
        self.encoder.writer.binary(value)
    }

    #[inline]
    fn serialize_none(self) -> Result {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        let start = self.encoder.writer.bytes.len();
        self.encoder.nested(value, false)?;
        if let [NIL] | [EXT16, _, _, SOME, ..] = self.encoder.writer.bytes[start..] {
            self.encoder.writer.wrap(start, SOME);
        }
        Ok(())
    }

    #[inline]
    fn serialize_unit(self) -> Result {
        if self.encoder.depth > 0 {
            self.encoder.writer.bytes.push(NIL);
        }
        Ok(())
    }

    fn serialize_unit_struct(self, _: &str) -> Result {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Result {
        self.serialize_str(variant)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Result {
        let Self { encoder, may_run } = self;
        let (start, holds) = (encoder.writer.bytes.len(), encoder.holds);
        if name == TENSOR || name == HOLD {
            *if name == TENSOR { &mut encoder.tensors } else { &mut encoder.holds } += 1;
            return encoder.value(value, false).map(|()| encoder.writer.wrap(start, ENTRY));
        }
        if name == ANY_FLOAT_NAME {
            return encoder.value(value, false).map(|()| encoder.writer.wrap(start, ANY_FLOAT));
        }
        encoder.nested(value, may_run)?;
        if name == MEMBER {
            encoder.structure.members.extend(holds..encoder.holds);
        }
        Ok(())
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        variant: &str,
        value: &T,
    ) -> Result {
        self.encoder.variant(variant)?;
        self.encoder.nested(value, false)
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Result<Compound<'a>> {
        self.encoder.compound(false, len)
    }

    #[inline]
    fn serialize_tuple(self, len: usize) -> Result<Compound<'a>> {
        if self.encoder.depth == self.encoder.marked_depth && len <= PARTS_LIMIT {
            self.encoder.marked_depth += 1;
        }
        self.encoder.compound(false, Some(len))
    }

    #[inline]
    fn serialize_tuple_struct(self, _: &str, len: usize) -> Result<Compound<'a>> {
        self.encoder.compound(false, Some(len))
    }

    fn serialize_tuple_variant(
        self,
        _: &str,
        _: u32,
        variant: &str,
        len: usize,
    ) -> Result<Compound<'a>> {
        self.encoder.variant(variant)?;
        self.encoder.compound(false, Some(len))
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Compound<'a>> {
        self.encoder.compound(true, len)
    }

    #[inline(always)]
    fn serialize_struct(self, _: &str, len: usize) -> Result<Fields<'a>> {
        self.encoder.fields(len)
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        variant: &str,
        len: usize,
    ) -> Result<Fields<'a>> {
        self.encoder.variant(variant)?;
        self.encoder.fields(len)
    }
}

/// A list or a map.
struct Compound<'a> {
    encoder: &'a mut Encoder,
    start: usize,
    len: Option<usize>,
    count: usize,
    starts_compact: bool,
    may_run: bool,
    /// Where a map's last key lies in the output.
    key: Range<usize>,
}

impl Compound<'_> {
    #[inline(always)]
    fn element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        let (first, steps) = (self.encoder.tensors, self.encoder.structure.steps.len());
        self.encoder.value(value, self.may_run)?;
        if self.encoder.structure.steps.len() > steps {
            self.encoder.step(Label::Position(self.count), first);
        }
        self.count += 1;
        Ok(())
    }

    #[inline]
    fn finish(self) -> Result {
        let Encoder { writer, depth, marked_depth, .. } = self.encoder;
        *depth -= 1;
        *marked_depth = (*marked_depth).min(*depth);
        match self.len {
            None => writer.set_len(self.start, self.count)?,
            Some(len) if len != self.count => return Err(miscounted()),
            Some(_) if self.may_run => writer.end_run()?,
            Some(_) => {}
        }
        if self.starts_compact { writer.end_compact(self.start) } else { Ok(()) }
    }
}

/// A struct.
struct Fields<'a> {
    encoder: &'a mut Encoder,
    start: usize,
    len: usize,
    count: usize,
    is_record: bool,
}

impl Fields<'_> {
    #[inline(always)]
    fn field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Result {
        match self.is_record {
            true => self.encoder.writer.fields.push(name),
            false => self.encoder.writer.text(name)?,
        }
        let first = self.encoder.tensors;
        self.encoder.value(value, false).map_err(|error| error.in_field(name))?;
        if self.encoder.tensors > first && name != TENSOR {
            self.encoder.step(Label::of_field(name)?, first);
        }
        self.count += 1;
        Ok(())
    }

    #[inline]
    fn finish(self) -> Result {
        self.encoder.depth -= 1;
        if self.is_record {
            self.encoder.writer.end_record(self.start, self.count);
        }
        if self.count == self.len { Ok(()) } else { Err(miscounted()) }
    }
}

macro_rules! compounds {
    ($($compound:ident for $type:ident { $($body:tt)* })*) => {$(
        impl ser::$compound for $type<'_> {
            type Ok = ();
            type Error = CodecError;

            $($body)*

            #[inline]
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
        #[inline(always)]
        fn serialize_field<T: Serialize + ?Sized>(
            &mut self,
            name: &'static str,
            value: &T,
        ) -> Result {
            self.field(name, value)
        }
    };
}

compounds! {
    SerializeSeq for Compound { positional!(serialize_element); }
    SerializeTupleStruct for Compound { positional!(serialize_field); }
    SerializeTupleVariant for Compound { positional!(serialize_field); }
    SerializeStruct for Fields { named!(); }
    SerializeStructVariant for Fields { named!(); }
    SerializeMap for Compound {
        fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result {
            let start = self.encoder.writer.bytes.len();
            self.element(key)?;
            self.key = start..self.encoder.writer.bytes.len();
            Ok(())
        }

        fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
            let first = self.encoder.tensors;
            self.encoder.value(value, false)?;
            if self.encoder.tensors > first {
                let key = self.encoder.writer.bytes[self.key.clone()].to_vec();
                self.encoder.step(Label::Key(key), first);
            }
            Ok(())
        }
    }
    SerializeTuple for Compound {
        #[inline]
        fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
            self.element(value)?;
            let &mut Encoder { depth, marked_depth, tensors, holds, ref writer, .. } = self.encoder;
            if depth == marked_depth {
                let bytes = writer.bytes.len();
                self.encoder.structure.marks.push(Mark { depth, bytes, tensors, holds });
            }
            Ok(())
        }
    }
}
