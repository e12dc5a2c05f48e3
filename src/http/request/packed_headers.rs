//! Names and values packed into one buffer, which is written often and seldom read.
//!
//! A pair starts with two bytes: the name's length with a flag, and the value's length. When those
//! do not fit, it starts with [`LONG`] and the same three numbers in a word.

const LONG: u8 = u8::MAX;
const SHORT_NAME: usize = 64;
const SHORT_VALUE: usize = 255;
/// Room for any short pair.
const WINDOW: usize = 2 + SHORT_NAME + SHORT_VALUE;

/// Room for the usual head.
const LEAST: usize = 1024;

/// The buffer is kept initialised past `len`, so that a write needs one bounds check.
#[derive(Default)]
pub(crate) struct Pairs {
    bytes: Box<[u8]>,
    len: usize,
}

pub(crate) struct Pair<'a> {
    pub name: &'a [u8],
    pub value: &'a [u8],
    pub flag: bool,
}

impl<'a> Pair<'a> {
    #[inline(always)]
    pub(crate) fn new(name: &'a str, value: &'a [u8], flag: bool) -> Self {
        let name = name.as_bytes();
        Self { name, value, flag }
    }
}

impl Pairs {
    /// Replaces the contents. Each name is at most 65,535 bytes, as header names and authorities are.
    #[inline(always)]
    pub(crate) fn fill<'a>(&mut self, first: [Pair<'a>; 2], rest: impl Iterator<Item = Pair<'a>>) {
        if self.bytes.len() < LEAST {
            self.resize(LEAST);
        }
        let [a, b] = first;
        let mut at = self.push(0, a);
        at = self.push(at, b);
        for pair in rest {
            at = self.push(at, pair);
        }
        self.len = at;
    }

    /// Writes `pair` from `at`, and returns where it ends.
    #[inline(always)]
    fn push(&mut self, at: usize, Pair { name, value, flag }: Pair<'_>) -> usize {
        let flagged = name.len() << 1 | usize::from(flag);
        let rest = self.bytes.get_mut(at..);
        match rest.and_then(<[u8]>::first_chunk_mut::<WINDOW>) {
            Some([first, second, room @ ..])
                if name.len() <= SHORT_NAME && value.len() <= SHORT_VALUE =>
            {
                (*first, *second) = (flagged as u8, value.len() as u8);
                copy(&mut room[..name.len()], name);
                copy(&mut room[name.len()..][..value.len()], value);
                at + 2 + name.len() + value.len()
            }
            _ => self.push_long(at, flagged, name, value),
        }
    }

    /// The long form holds any pair, so this is also where the buffer grows.
    #[inline(never)]
    fn push_long(&mut self, at: usize, flagged: usize, name: &[u8], value: &[u8]) -> usize {
        let word = (flagged as u64 | (value.len() as u64) << 17).to_le_bytes();
        let parts = [&[LONG], &word[..], name, value];
        let needed = parts.iter().fold(at + WINDOW, |sum, part| sum + part.len());
        if needed > self.bytes.len() {
            self.resize(needed.next_power_of_two());
        }
        parts.iter().fold(at, |at, part| {
            self.bytes[at..at + part.len()].copy_from_slice(part);
            at + part.len()
        })
    }

    pub(crate) fn shrink(&mut self) {
        self.resize(self.len);
    }

    fn resize(&mut self, capacity: usize) {
        let mut bytes = std::mem::take(&mut self.bytes).into_vec();
        bytes.resize(capacity, 0);
        self.bytes = bytes.into();
    }

    pub(crate) fn capacity(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// The pairs in what [`Pairs::as_bytes`] gave.
pub(crate) fn read(mut bytes: &[u8]) -> impl Iterator<Item = Pair<'_>> {
    std::iter::from_fn(move || {
        let (flagged, len, rest) = match bytes {
            [LONG, rest @ ..] => {
                let (word, rest) = rest.split_first_chunk()?;
                let word = u64::from_le_bytes(*word);
                (word as usize & 0x1_ffff, (word >> 17) as usize, rest)
            }
            [flagged, len, rest @ ..] => (usize::from(*flagged), usize::from(*len), rest),
            _ => return None,
        };
        let (name, rest) = rest.split_at_checked(flagged >> 1)?;
        let (value, rest) = rest.split_at_checked(len)?;
        bytes = rest;
        let flag = flagged & 1 == 1;
        Some(Pair { name, value, flag })
    })
}

/// `copy_from_slice` without its call, which costs more than copying the usual name or value.
#[inline(always)]
fn copy(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        // As arrays: the compiler merges slice copies of different lengths back into one call.
        if let (Some(to), Some(from)) = (to.first_chunk_mut::<N>(), from.first_chunk()) {
            *to = *from;
        }
        if let (Some(to), Some(from)) = (to.last_chunk_mut::<N>(), from.last_chunk()) {
            *to = *from;
        }
    }
    match from.len() {
        len @ ..=16 if len >= 8 => both_ends::<8>(to, from),
        len @ ..=16 if len >= 4 => both_ends::<4>(to, from),
        17..=32 => both_ends::<16>(to, from),
        33..=64 => both_ends::<32>(to, from),
        _ => to.copy_from_slice(from),
    }
}
