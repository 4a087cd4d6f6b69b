//! Reads the values of stored checkpoints and constructors' arguments of version 1.
//!
//! They are in postcard's encoding, with two changes: a struct starts with its count of fields, and
//! a variant is its name. Fields have no names, so they match by position.

use std::marker::PhantomData;
use std::sync::Arc;

use postcard::de_flavors::Slice;
use serde::Deserialize;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, Visitor};

use super::{CodecError, DEPTH_LIMIT, format, scope};
use crate::envelope::Tables;

type Result<T> = std::result::Result<T, CodecError>;

/// It is put before such bytes when they are read. No value of today's format starts with it.
pub(crate) const MARK: u8 = format::ESCAPE;

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8], tables: Option<Arc<Tables>>) -> Result<T> {
    let mut decoder = Decoder { leaves: postcard::Deserializer::from_bytes(bytes), depth: 0 };
    let value = scope::decoding(tables, || decoder.nested(PhantomData::<T>))?;
    match decoder.leaves.finalize() {
        Ok([]) => Ok(value),
        _ => Err(disagreement().within::<T>()),
    }
}

#[cold]
fn disagreement() -> CodecError {
    CodecError::new(
        "an earlier release stored it with other fields, and without their names; read it once as \
         the type that it was",
    )
}

struct Decoder<'de> {
    leaves: postcard::Deserializer<'de, Slice<'de>>,
    depth: usize,
}

impl<'de> Decoder<'de> {
    #[inline]
    fn leaf<T: Deserialize<'de>>(&mut self) -> Result<T> {
        T::deserialize(&mut self.leaves).map_err(|_| disagreement())
    }

    #[inline]
    fn deeper<T>(&mut self, decode: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == DEPTH_LIMIT {
            return Err(CodecError::new(format!("it nests more than {DEPTH_LIMIT} deep")));
        }
        self.depth += 1;
        let result = decode(self);
        self.depth -= 1;
        result
    }

    #[inline]
    fn nested<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        self.deeper(|decoder| seed.deserialize(decoder)).map_err(CodecError::within::<S>)
    }

    /// Lets `visit` read `left` elements, and insists that it reads them all.
    fn elements<T>(
        &mut self,
        left: usize,
        exact: bool,
        visit: impl FnOnce(&mut Elements<'_, 'de>) -> Result<T>,
    ) -> Result<T> {
        let mut elements = Elements { decoder: self, left, exact };
        let value = visit(&mut elements)?;
        if elements.left == 0 { Ok(value) } else { Err(disagreement()) }
    }

    fn fields<V: Visitor<'de>>(&mut self, visitor: V) -> Result<V::Value> {
        let len = self.leaf()?;
        self.elements(len, true, |elements| visitor.visit_seq(elements))
    }
}

macro_rules! leaves {
    ($($method:ident $visit:ident)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            visitor.$visit(self.leaf()?)
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Decoder<'de> {
    type Error = CodecError;

    leaves! {
        deserialize_bool visit_bool deserialize_char visit_char
        deserialize_str visit_borrowed_str deserialize_string visit_borrowed_str
        deserialize_bytes visit_borrowed_bytes deserialize_byte_buf visit_borrowed_bytes
        deserialize_i8 visit_i8 deserialize_i16 visit_i16 deserialize_i32 visit_i32
        deserialize_i64 visit_i64 deserialize_i128 visit_i128
        deserialize_u8 visit_u8 deserialize_u16 visit_u16 deserialize_u32 visit_u32
        deserialize_u64 visit_u64 deserialize_u128 visit_u128
        deserialize_f32 visit_f32 deserialize_f64 visit_f64
    }

    serde::forward_to_deserialize_any!(identifier ignored_any);

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value> {
        Err(disagreement())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.leaf()? {
            self.deeper(|decoder| visitor.visit_some(decoder))
        } else {
            visitor.visit_none()
        }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        self.deeper(|decoder| visitor.visit_newtype_struct(decoder))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let len = self.leaf()?;
        self.elements(len, false, |elements| visitor.visit_seq(elements))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        self.elements(len, false, |elements| visitor.visit_seq(elements))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.fields(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let len = self.leaf()?;
        self.elements(len, false, |elements| visitor.visit_map(elements))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        self.fields(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_enum(self)
    }
}

struct Elements<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    left: usize,
    /// Whether asking for one element too many is an error, as it is for a struct's fields.
    exact: bool,
}

impl<'de> de::SeqAccess<'de> for Elements<'_, 'de> {
    type Error = CodecError;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.left == 0 {
            return if self.exact { Err(disagreement()) } else { Ok(None) };
        }
        self.left -= 1;
        self.decoder.nested(seed).map(Some)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }
}

impl<'de> de::MapAccess<'de> for Elements<'_, 'de> {
    type Error = CodecError;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        self.decoder.nested(seed)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }
}

impl<'de> de::EnumAccess<'de> for &mut Decoder<'de> {
    type Error = CodecError;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        let name: &str = self.leaf()?;
        Ok((seed.deserialize(IntoDeserializer::<CodecError>::into_deserializer(name))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for &mut Decoder<'de> {
    type Error = CodecError;

    fn unit_variant(self) -> Result<()> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        self.nested(seed)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        self.fields(visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, _: &[&str], visitor: V) -> Result<V::Value> {
        self.fields(visitor)
    }
}
