//! Reads the [format](super::format) as tokens. The bytes may be anything.

use std::ops::Range;

use super::CodecError;
use super::format::*;

type Result<T> = std::result::Result<T, CodecError>;

/// A whole value, or the start of one whose contents follow.
pub(super) enum Token<'de> {
    Nil,
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    Unsigned128(u128),
    Signed128(i128),
    F32(f32),
    F64(f64),
    AnyFloat(f64),
    Text(&'de str),
    Binary(&'de [u8]),
    List(usize),
    Map(usize),
    /// The positions of its fields among the reader's names.
    Record(Range<usize>),
    Some,
    Entry,
}

pub(super) struct Reader<'de> {
    pub input: &'de [u8],
    /// How many values the next one lies in.
    pub depth: usize,
    /// Inside the extension `COMPACT`: its depth, and the input that follows it.
    compact: Option<(usize, &'de [u8])>,
    shapes: Vec<Range<usize>>,
    pub names: Vec<&'de str>,
}

#[cold]
pub(super) fn damaged() -> CodecError {
    CodecError::new("its bytes are cut short or damaged")
}

impl<'de> Reader<'de> {
    pub fn new(input: &'de [u8]) -> Self {
        Self { input, depth: 0, compact: None, shapes: Vec::new(), names: Vec::new() }
    }

    #[inline]
    pub fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (taken, rest) = self.input.split_first_chunk().ok_or_else(damaged)?;
        self.input = rest;
        Ok(*taken)
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8> {
        self.take().map(|[byte]| byte)
    }

    #[inline]
    fn slice(&mut self, len: usize) -> Result<&'de [u8]> {
        self.input.split_off(..len).ok_or_else(damaged)
    }

    #[inline]
    pub fn text(&mut self, len: usize) -> Result<&'de str> {
        str::from_utf8(self.slice(len)?).map_err(|_| damaged())
    }

    /// The length that follows a tag.
    #[inline]
    pub fn len(&mut self, tag: u8) -> Result<usize> {
        Ok(match tag {
            BIN8 | STR8 => self.byte()?.into(),
            BIN16 | STR16 | ARRAY16 | MAP16 | EXT16 => u16::from_be_bytes(self.take()?).into(),
            _ => u32::from_be_bytes(self.take()?) as usize,
        })
    }

    /// The integer that follows a tag, if that is an unsigned one's.
    #[inline]
    pub fn unsigned(&mut self, tag: u8) -> Result<Option<u64>> {
        Ok(Some(match tag {
            ..FIXMAP => tag.into(),
            U8 => self.byte()?.into(),
            U16 => u16::from_be_bytes(self.take()?).into(),
            U32 => u32::from_be_bytes(self.take()?).into(),
            U64 => u64::from_be_bytes(self.take()?),
            _ => return Ok(None),
        }))
    }

    /// Likewise for a signed one.
    #[inline]
    pub fn signed(&mut self, tag: u8) -> Result<Option<i64>> {
        Ok(Some(match tag {
            0xe0.. => (tag as i8).into(),
            I8 => i8::from_be_bytes(self.take()?).into(),
            I16 => i16::from_be_bytes(self.take()?).into(),
            I32 => i32::from_be_bytes(self.take()?).into(),
            I64 => i64::from_be_bytes(self.take()?),
            _ => return Ok(None),
        }))
    }

    /// What follows an `ESCAPE`.
    #[inline]
    pub fn shape(&mut self) -> Result<Range<usize>> {
        let number = usize::from(self.byte()?);
        self.shapes.get(number).cloned().ok_or_else(damaged)
    }

    pub fn next(&mut self) -> Result<Token<'de>> {
        self.byte().and_then(|tag| self.token(tag))
    }

    /// What a tag starts.
    pub fn token(&mut self, tag: u8) -> Result<Token<'de>> {
        if let Some(value) = self.unsigned(tag)? {
            return Ok(Token::Unsigned(value));
        }
        Ok(match tag {
            FIXMAP..FIXARRAY => Token::Map((tag - FIXMAP).into()),
            FIXARRAY..FIXSTR => Token::List((tag - FIXARRAY).into()),
            FIXSTR..NIL => Token::Text(self.text((tag - FIXSTR).into())?),
            NIL => Token::Nil,
            ESCAPE => Token::Record(self.shape()?),
            FALSE | TRUE => Token::Bool(tag == TRUE),
            F32 => Token::F32(f32::from_be_bytes(self.take()?)),
            F64 => Token::F64(f64::from_be_bytes(self.take()?)),
            BIN8 | BIN16 | BIN32 => Token::Binary(self.len(tag).and_then(|len| self.slice(len))?),
            STR8 | STR16 | STR32 => Token::Text(self.len(tag).and_then(|len| self.text(len))?),
            ARRAY16 | ARRAY32 => Token::List(self.len(tag)?),
            MAP16 | MAP32 => Token::Map(self.len(tag)?),
            FIXEXT16 => match (self.byte()?, self.take()?) {
                (SIGNED_128, bytes) => Token::Signed128(i128::from_be_bytes(bytes)),
                (UNSIGNED_128, bytes) => Token::Unsigned128(u128::from_be_bytes(bytes)),
                _ => return Err(damaged()),
            },
            EXT16 | EXT32 => match (self.len(tag)?, self.byte()?) {
                (_, SOME) => Token::Some,
                (_, ENTRY) => Token::Entry,
                (9, ANY_FLOAT) if self.byte()? == F64 => {
                    Token::AnyFloat(f64::from_be_bytes(self.take()?))
                }
                (len, COMPACT) if self.compact.is_none() => self.start_compact(len)?,
                _ => return Err(damaged()),
            },
            _ => Token::Signed(self.signed(tag)?.ok_or_else(damaged)?),
        })
    }

    fn start_compact(&mut self, len: usize) -> Result<Token<'de>> {
        let whole = self.slice(len)?;
        self.compact = Some((self.depth, std::mem::replace(&mut self.input, whole)));
        let contents = self.len(EXT32).and_then(|len| self.slice(len))?;
        let Token::List(shapes) = self.next()? else { return Err(damaged()) };
        for _ in 0..shapes {
            let Token::List(fields) = self.next()? else { return Err(damaged()) };
            self.shapes.push(self.names.len()..self.names.len() + fields);
            for _ in 0..fields {
                let Token::Text(name) = self.next()? else { return Err(damaged()) };
                self.names.push(name);
            }
        }
        self.input = contents;
        match self.next()? {
            token @ (Token::List(_) | Token::Map(_)) => Ok(token),
            _ => Err(damaged()),
        }
    }

    /// A list or a map at this depth has been read whole.
    #[inline]
    pub fn end_compound(&mut self) -> Result<()> {
        let Some((_, rest)) = self.compact.take_if(|it| it.0 == self.depth) else { return Ok(()) };
        self.shapes.clear();
        self.names.clear();
        std::mem::replace(&mut self.input, rest).is_empty().then_some(()).ok_or_else(damaged)
    }
}
