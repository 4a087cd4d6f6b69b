//! The decoder. A type is given only the kind of value that it asks for, so none is misread.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use serde::de::value::{BorrowedStrDeserializer, BytesDeserializer};
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, Error, Expected, Unexpected, Visitor,
};

use super::format::*;
use super::reader::{Reader, Token, damaged};
use super::{CodecError, DEPTH_LIMIT, scope, version_1};
use crate::envelope::Tables;

type Result<T> = std::result::Result<T, CodecError>;

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8], tables: Option<Arc<Tables>>) -> Result<T> {
    let mut reader = Reader::new(if bytes.is_empty() { &[NIL] } else { bytes });
    let value = scope::decoding(tables, || next(&mut reader, PhantomData::<T>))?;
    if reader.input.is_empty() { Ok(value) } else { Err(damaged().within::<T>()) }
}

/// Like [`decode`], for bytes that may have been stored. Only few types need the code for that.
pub(crate) fn decode_stored<T: DeserializeOwned>(
    bytes: &[u8],
    tables: Option<Arc<Tables>>,
) -> Result<T> {
    match bytes.strip_prefix(&[version_1::MARK]) {
        Some(bytes) => version_1::decode(bytes, tables),
        None => decode(bytes, tables),
    }
}

#[inline(always)]
fn next<'de, S: DeserializeSeed<'de>>(reader: &mut Reader<'de>, seed: S) -> Result<S::Value> {
    let read = reader.byte().and_then(|tag| seed.deserialize(Value { reader, tag }));
    read.map_err(CodecError::within::<S>)
}

#[inline]
fn deeper<'de, T>(
    reader: &mut Reader<'de>,
    read: impl FnOnce(&mut Reader<'de>) -> Result<T>,
) -> Result<T> {
    // To a type that does not expect one, a variant with fields is two levels.
    if reader.depth > 2 * DEPTH_LIMIT {
        return Err(CodecError::new(format_args!("it nests more than {DEPTH_LIMIT} deep")));
    }
    reader.depth += 1;
    let result = read(reader);
    reader.depth -= 1;
    result
}

#[cold]
fn mismatch(token: &Token<'_>, expected: &dyn Expected) -> CodecError {
    let found = match *token {
        Token::Nil => Unexpected::Other("nothing"),
        Token::Bool(value) => Unexpected::Bool(value),
        Token::Unsigned(value) => Unexpected::Unsigned(value),
        Token::Signed(value) => Unexpected::Signed(value),
        Token::Unsigned128(_) | Token::Signed128(_) => Unexpected::Other("an integer of 128 bits"),
        Token::F32(_) => Unexpected::Other("an f32"),
        Token::F64(_) => Unexpected::Other("an f64"),
        Token::AnyFloat(value) => Unexpected::Float(value),
        Token::Text(_) => Unexpected::Other("a string"),
        Token::Binary(_) => Unexpected::Other("bytes"),
        Token::List(_) => Unexpected::Seq,
        Token::Map(_) | Token::Record(_) => Unexpected::Other("a struct, a variant or a map"),
        Token::Some => Unexpected::Option,
        Token::Entry => Unexpected::Other("a tensor or a ref"),
    };
    CodecError::invalid_type(found, expected)
}

/// One value, whose tag has been read.
struct Value<'a, 'de> {
    reader: &'a mut Reader<'de>,
    tag: u8,
}

/// Each method takes these tokens and no others.
macro_rules! only {
    ($($method:ident($($name:ty),*) { $($token:pat => $visit:ident($($value:expr)?),)* })*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $(_: $name,)* visitor: V) -> Result<V::Value> {
            match self.reader.token(self.tag)? {
                $($token => visitor.$visit($($value)?),)*
                other => Err(mismatch(&other, &visitor)),
            }
        }
    )*};
}

macro_rules! same_as {
    ($($target:ident: $($method:ident($($name:ty),*))*;)*) => {$($(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $(_: $name,)* visitor: V) -> Result<V::Value> {
            self.$target(visitor)
        }
    )*)*};
}

/// Those that fill long lists are read with no token.
macro_rules! fixed {
    ($($method:ident($kind:ty, $tag:ident, $visit:ident) else $other:ident)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            match self.tag {
                $tag => visitor.$visit(<$kind>::from_be_bytes(self.reader.take()?)),
                _ => self.$other(visitor),
            }
        }
    )*};
}

impl<'de> Value<'_, 'de> {
    #[cold]
    fn refuse<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        Err(mismatch(&self.reader.token(self.tag)?, &visitor))
    }

    #[cold]
    fn narrow<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_i64(visitor)
    }

    only! {
        widened() {
            Token::F32(value) => visit_f32(value),
            Token::AnyFloat(value) => visit_f64(value),
        }
        rounded() { Token::AnyFloat(value) => visit_f64(value), }
        wide() {
            Token::Unsigned128(value) => visit_u128(value),
            Token::Signed128(value) => visit_i128(value),
        }
    }
}

impl<'de> Deserializer<'de> for Value<'_, 'de> {
    type Error = CodecError;

    fixed! {
        deserialize_u8(u8, U8, visit_u8) else narrow
        deserialize_i8(i8, I8, visit_i8) else narrow
        deserialize_f32(f32, F32, visit_f32) else rounded
        deserialize_f64(f64, F64, visit_f64) else widened
    }

    only! {
        deserialize_unit() { Token::Nil => visit_unit(), }
    }

    same_as! {
        deserialize_i64: deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
            deserialize_i16() deserialize_i32() deserialize_i128();
        deserialize_str: deserialize_char() deserialize_string();
        deserialize_unit: deserialize_unit_struct(&str);
        deserialize_seq: deserialize_tuple(usize) deserialize_tuple_struct(&str, usize);
        deserialize_map: deserialize_struct(&str, &[&str]);
        deserialize_any: deserialize_bytes() deserialize_byte_buf() deserialize_ignored_any();
    }

    #[inline]
    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.tag {
            FALSE | TRUE => visitor.visit_bool(self.tag == TRUE),
            _ => self.refuse(visitor),
        }
    }

    /// Any integer. The visitor checks its range.
    #[inline]
    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if let Some(value) = self.reader.unsigned(self.tag)? {
            visitor.visit_u64(value)
        } else if let Some(value) = self.reader.signed(self.tag)? {
            visitor.visit_i64(value)
        } else {
            self.wide(visitor)
        }
    }

    #[inline]
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let len = match self.tag {
            FIXSTR..NIL => (self.tag - FIXSTR).into(),
            STR8 | STR16 | STR32 => self.reader.len(self.tag)?,
            _ => return self.refuse(visitor),
        };
        visitor.visit_borrowed_str(self.reader.text(len)?)
    }

    /// The keys of a flattened map come this way too.
    #[inline]
    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.tag {
            FIXSTR..NIL => self.deserialize_str(visitor),
            _ => self.deserialize_any(visitor),
        }
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let tag = match (self.tag, self.reader.input) {
            (NIL, _) => return visitor.visit_none(),
            (EXT16, [_, _, SOME, ..]) => self.reader.take::<4>()?[3],
            (tag, _) => tag,
        };
        deeper(self.reader, |reader| visitor.visit_some(Value { reader, tag }))
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value> {
        let Self { reader, tag } = self;
        if name != scope::TENSOR && name != scope::HOLD {
            return deeper(reader, |reader| visitor.visit_newtype_struct(Value { reader, tag }));
        }
        match reader.token(tag)? {
            Token::Entry => entry(reader, visitor),
            other => Err(mismatch(&other, &visitor)),
        }
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let len = match self.tag {
            FIXARRAY..FIXSTR => (self.tag - FIXARRAY).into(),
            ARRAY16 => self.reader.len(ARRAY16)?,
            tag => match self.reader.token(tag)? {
                Token::List(len) => len,
                other => return Err(mismatch(&other, &visitor)),
            },
        };
        list(self.reader, len, visitor)
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let token = match self.tag {
            ESCAPE => Token::Record(self.reader.shape()?),
            tag => self.reader.token(tag)?,
        };
        map(self.reader, token, visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        let (token, has_contents) = match self.reader.token(self.tag)? {
            Token::Map(1) => (self.reader.next()?, true),
            token => (token, false),
        };
        let Token::Text(name) = token else { return Err(mismatch(&token, &visitor)) };
        visitor.visit_enum(Variant { reader: self.reader, name, has_contents })
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let reader = self.reader;
        match reader.token(self.tag)? {
            Token::Nil => visitor.visit_unit(),
            Token::Bool(value) => visitor.visit_bool(value),
            Token::Unsigned(value) => visitor.visit_u64(value),
            Token::Signed(value) => visitor.visit_i64(value),
            Token::Unsigned128(value) => visitor.visit_u128(value),
            Token::Signed128(value) => visitor.visit_i128(value),
            Token::F32(value) => visitor.visit_f32(value),
            Token::F64(value) | Token::AnyFloat(value) => visitor.visit_f64(value),
            Token::Text(text) => visitor.visit_borrowed_str(text),
            Token::Binary(bytes) => visitor.visit_borrowed_bytes(bytes),
            Token::List(len) => list(reader, len, visitor),
            token @ (Token::Map(_) | Token::Record(_)) => map(reader, token, visitor),
            Token::Some => {
                let tag = reader.byte()?;
                deeper(reader, |reader| visitor.visit_some(Value { reader, tag }))
            }
            Token::Entry => entry(reader, visitor),
        }
    }
}

fn entry<'de, V: Visitor<'de>>(reader: &mut Reader<'de>, visitor: V) -> Result<V::Value> {
    let Token::Unsigned(index) = reader.next()? else { return Err(damaged()) };
    visitor.visit_newtype_struct(BytesDeserializer::new(&scope::disguise(index)))
}

#[inline]
fn list<'de, V: Visitor<'de>>(reader: &mut Reader<'de>, len: usize, to: V) -> Result<V::Value> {
    let value = deeper(reader, |reader| {
        let mut elements = Elements { reader, left: len, run_tag: 0, run_left: 0 };
        let value = to.visit_seq(&mut elements)?;
        match elements {
            Elements { left: 0, run_left: 0, .. } => Ok(value),
            Elements { left, .. } => Err(unread(len, left)),
        }
    })?;
    reader.end_compound().map(|()| value)
}

#[inline]
fn map<'de, V: Visitor<'de>>(reader: &mut Reader<'de>, head: Token<'_>, to: V) -> Result<V::Value> {
    let (left, is_record) = match head {
        Token::Map(len) => (0..len, false),
        Token::Record(names) => (names, true),
        other => return Err(mismatch(&other, &to)),
    };
    let len = left.len();
    let value = deeper(reader, |reader| {
        let mut entries = Entries { reader, left, is_record, key: &[] };
        let value = to.visit_map(&mut entries)?;
        if entries.left.is_empty() { Ok(value) } else { Err(unread(len, entries.left.len())) }
    })?;
    reader.end_compound().map(|()| value)
}

#[cold]
fn unread(len: usize, left: usize) -> CodecError {
    CodecError::invalid_length(len, &&*format!("{} elements", len - left))
}

struct Elements<'a, 'de> {
    reader: &'a mut Reader<'de>,
    left: usize,
    run_tag: u8,
    run_left: usize,
}

impl Elements<'_, '_> {
    #[inline(always)]
    fn tag(&mut self) -> Result<u8> {
        if self.run_left == 0 {
            let [ESCAPE, U8 | I8 | F32 | F64, ..] = self.reader.input else {
                return self.reader.byte();
            };
            self.run_tag = self.reader.take::<2>()?[1];
            self.run_left = self.reader.len(EXT32)?;
        }
        self.run_left = self.run_left.wrapping_sub(1);
        Ok(self.run_tag)
    }
}

impl<'de> de::SeqAccess<'de> for Elements<'_, 'de> {
    type Error = CodecError;

    #[inline(always)]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.left == 0 {
            return Ok(None);
        }
        self.left -= 1;
        let value = Value { tag: self.tag()?, reader: self.reader };
        seed.deserialize(value).map(Some).map_err(CodecError::within::<S>)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left.min(self.reader.input.len()))
    }
}

struct Entries<'a, 'de> {
    reader: &'a mut Reader<'de>,
    /// In a record, the positions of its names.
    left: Range<usize>,
    is_record: bool,
    /// In a map, the input from the last key on.
    key: &'de [u8],
}

impl Entries<'_, '_> {
    #[cold]
    fn in_last(&self, error: CodecError) -> CodecError {
        let name = self.reader.names.get(self.left.start.wrapping_sub(1));
        match (name.filter(|_| self.is_record), Reader::new(self.key).next()) {
            (Some(&name), _) | (None, Ok(Token::Text(name))) => error.in_field(name),
            _ => error,
        }
    }
}

impl<'de> de::MapAccess<'de> for Entries<'_, 'de> {
    type Error = CodecError;

    #[inline(always)]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(position) = self.left.next() else { return Ok(None) };
        if self.is_record {
            let name = self.reader.names.get(position).ok_or_else(damaged)?;
            return seed.deserialize(BorrowedStrDeserializer::new(name)).map(Some);
        }
        self.key = self.reader.input;
        next(self.reader, seed).map(Some)
    }

    #[inline(always)]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        next(self.reader, seed).map_err(|error| self.in_last(error))
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left.len().min(self.reader.input.len()))
    }
}

struct Variant<'a, 'de> {
    reader: &'a mut Reader<'de>,
    name: &'de str,
    has_contents: bool,
}

impl<'de> Variant<'_, 'de> {
    fn contents<T>(self, read: impl FnOnce(Value<'_, 'de>) -> Result<T>) -> Result<T> {
        let Self { reader, name, has_contents } = self;
        let read = match has_contents {
            true => deeper(reader, |reader| read(Value { tag: reader.byte()?, reader })),
            false => Err(CodecError::invalid_type(Unexpected::UnitVariant, &"one with fields")),
        };
        read.map_err(|error| error.in_field(name))
    }
}

impl<'de> de::EnumAccess<'de> for Variant<'_, 'de> {
    type Error = CodecError;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        Ok((seed.deserialize(BorrowedStrDeserializer::<CodecError>::new(self.name))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_, 'de> {
    type Error = CodecError;

    fn unit_variant(self) -> Result<()> {
        if self.has_contents { self.newtype_variant() } else { Ok(()) }
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        self.contents(|value| seed.deserialize(value).map_err(CodecError::within::<S>))
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        self.contents(|value| value.deserialize_seq(visitor))
    }

    fn struct_variant<V: Visitor<'de>>(self, _: &[&str], visitor: V) -> Result<V::Value> {
        self.contents(|value| value.deserialize_map(visitor))
    }
}
