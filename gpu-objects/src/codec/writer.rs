//! Writes the [format](super::format), and knows nothing of serde.

use super::CodecError;
use super::format::*;

type Result<T = ()> = std::result::Result<T, CodecError>;

#[derive(Default)]
pub(super) struct Writer {
    pub bytes: Vec<u8>,
    /// Whether it is inside the extension `COMPACT`.
    pub is_compact: bool,
    run: Run,
    shapes: Vec<Vec<&'static str>>,
    /// The fields so far of the records that are open.
    pub fields: Vec<&'static str>,
}

/// The latest run. With the tag 0 there is none.
#[derive(Default)]
struct Run {
    tag: u8,
    start: usize,
    end: usize,
}

#[inline]
fn four_bytes(len: usize) -> Result<[u8; 4]> {
    let too_long = |_| CodecError::new("one list, map or string takes 4 GiB; send it as a tensor");
    u32::try_from(len).map(u32::to_be_bytes).map_err(too_long)
}

impl Writer {
    #[inline(always)]
    pub fn tagged<const N: usize>(&mut self, tag: u8, payload: [u8; N]) {
        let mut both = [tag; 17];
        both[1..=N].copy_from_slice(&payload);
        self.bytes.extend_from_slice(&both[..=N]);
    }

    #[inline]
    pub fn unsigned(&mut self, value: u64) {
        match value {
            ..0x80 => self.bytes.push(value as u8),
            0x80..0x100 => self.tagged(U8, [value as u8]),
            0x100..0x1_0000 => self.tagged(U16, (value as u16).to_be_bytes()),
            0x1_0000..0x1_0000_0000 => self.tagged(U32, (value as u32).to_be_bytes()),
            _ => self.tagged(U64, value.to_be_bytes()),
        }
    }

    #[inline]
    pub fn signed(&mut self, value: i64) {
        match value {
            0.. => self.unsigned(value as u64),
            -32..0 => self.bytes.push(value as u8),
            -0x8000..-32 => self.tagged(I16, (value as i16).to_be_bytes()),
            -0x8000_0000..-0x8000 => self.tagged(I32, (value as i32).to_be_bytes()),
            _ => self.tagged(I64, value.to_be_bytes()),
        }
    }

    pub fn wide(&mut self, extension: u8, value: [u8; 16]) {
        self.bytes.push(FIXEXT16);
        self.tagged(extension, value);
    }

    /// The start of something whose tags, for a length in two bytes and in four, are `tag` and the next.
    #[inline]
    fn long_head(&mut self, tag: u8, len: usize) -> Result {
        match u16::try_from(len) {
            Ok(len) => self.tagged(tag, len.to_be_bytes()),
            Err(_) => self.tagged(tag + 1, four_bytes(len)?),
        }
        Ok(())
    }

    #[inline]
    pub fn text(&mut self, text: &str) -> Result {
        match text.len() {
            len @ ..32 => self.bytes.push(FIXSTR | len as u8),
            len => self.long_head(STR16, len)?,
        }
        self.bytes.extend_from_slice(text.as_bytes());
        Ok(())
    }

    pub fn binary(&mut self, bytes: &[u8]) -> Result {
        self.long_head(BIN16, bytes.len()).map(|()| self.bytes.extend_from_slice(bytes))
    }

    /// The start of a map or a list. With no length, [`set_len`](Self::set_len) must follow.
    #[inline]
    pub fn head(&mut self, is_map: bool, len: Option<usize>) -> Result {
        let (short, long) = if is_map { (FIXMAP, MAP16) } else { (FIXARRAY, ARRAY16) };
        match len {
            Some(len @ ..16) => self.bytes.push(short | len as u8),
            Some(len) => self.long_head(long, len)?,
            None => self.tagged(long + 1, [0; 4]),
        }
        Ok(())
    }

    /// Fills in the four bytes after the tag at `at`.
    #[inline]
    pub fn set_len(&mut self, at: usize, len: usize) -> Result {
        four_bytes(len).map(|len| self.bytes[at + 1..at + 5].copy_from_slice(&len))
    }

    /// Puts the few bytes from `start` on in an extension.
    #[inline]
    pub fn wrap(&mut self, start: usize, extension: u8) {
        let end = self.bytes.len();
        let [high, low] = ((end - start) as u16).to_be_bytes();
        self.bytes.extend_from_slice(&[0; 4]);
        self.bytes.copy_within(start..end, start + 4);
        self.bytes[start..start + 4].copy_from_slice(&[EXT16, high, low, extension]);
    }

    /// An element of a list, which joins the one before in a run if it can.
    #[inline(always)]
    pub fn in_run<const N: usize>(&mut self, tag: u8, payload: [u8; N]) -> Result {
        if self.run.tag != tag || self.run.end != self.bytes.len() {
            self.start_run(tag)?;
        }
        self.bytes.extend_from_slice(&payload);
        self.run.end = self.bytes.len();
        Ok(())
    }

    fn start_run(&mut self, tag: u8) -> Result {
        self.end_run()?;
        self.bytes.extend_from_slice(&[ESCAPE, tag, 0, 0, 0, 0]);
        self.run = Run { tag, start: self.bytes.len(), end: self.bytes.len() };
        Ok(())
    }

    #[inline]
    pub fn end_run(&mut self) -> Result {
        let Run { tag, start, end } = std::mem::take(&mut self.run);
        let count = match tag {
            U8 | I8 => end - start,
            F32 => (end - start) / 4,
            F64 => (end - start) / 8,
            _ => return Ok(()),
        };
        self.set_len(start - 5, count)
    }

    /// Starts a record if it can, inside at most `depth` others, which may each need a shape.
    #[inline]
    pub fn start_record(&mut self, depth: usize) -> bool {
        let can = self.is_compact && self.shapes.len() + depth < SHAPES_LIMIT;
        if can {
            self.bytes.extend_from_slice(&[ESCAPE, 0]);
        }
        can
    }

    /// Ends the record at `start`, which has the last `count` of the fields.
    #[inline]
    pub fn end_record(&mut self, start: usize, count: usize) {
        let first = self.fields.len() - count;
        let fields = &self.fields[first..];
        // Addresses are enough, since a shape may be listed twice.
        let is_it = |shape: &Vec<&str>| {
            shape.len() == count && shape.iter().zip(fields).all(|(a, b)| std::ptr::eq(*a, *b))
        };
        let number = self.shapes.iter().position(is_it).unwrap_or_else(|| {
            self.shapes.push(fields.to_vec());
            self.shapes.len() - 1
        });
        self.bytes[start + 1] = number as u8;
        self.fields.truncate(first);
    }

    pub fn start_compact(&mut self) {
        self.bytes.extend_from_slice(&[EXT32, 0, 0, 0, 0, COMPACT, 0, 0, 0, 0]);
        self.is_compact = true;
    }

    pub fn end_compact(&mut self, start: usize) -> Result {
        self.is_compact = false;
        self.set_len(start + 5, self.bytes.len() - (start + 10))?;
        self.head(false, Some(self.shapes.len()))?;
        for shape in std::mem::take(&mut self.shapes) {
            self.head(false, Some(shape.len()))?;
            shape.into_iter().try_for_each(|name| self.text(name))?;
        }
        self.set_len(start, self.bytes.len() - (start + 6))
    }
}
