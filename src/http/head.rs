//! A request's head, copied flat into a reused buffer.
//!
//! Cloning a `HeaderMap` allocates, and touches a reference count for each value. Nearly every
//! request succeeds at once and never needs the copy, so the work is left to the retry.

use std::cell::RefCell;

use bytes::Bytes;
use http::request::Parts;
use http::uri::{self, Authority, PathAndQuery};
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version};

/// Buffers kept on each thread, and the largest that is kept.
const SPARE_BUFFERS: usize = 64;
const LARGEST_SPARE: usize = 16 * 1024;

thread_local! {
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// A run of pairs: scheme and method, authority and path, then each header in the map's order.
/// Each pair starts with a word: the name's length in 16 bits, a flag, and the value's length.
#[derive(Default)]
pub struct Head {
    flat: Vec<u8>,
    extensions: Extensions,
    version: Version,
}

struct Pair<'a> {
    name: &'a [u8],
    value: &'a [u8],
    sensitive: bool,
}

impl Head {
    #[inline(always)]
    pub fn copy<B>(request: &Request<B>) -> Self {
        Self {
            flat: flatten(request.method(), request.uri(), request.headers()),
            extensions: request.extensions().clone(),
            version: request.version(),
        }
    }

    /// `None` only for a head that `http` would not parse, which its own types cannot hold.
    pub fn rebuild(&self) -> Option<Parts> {
        let flat = Bytes::copy_from_slice(&self.flat);
        let shared = |part: &[u8]| (!part.is_empty()).then(|| flat.slice_ref(part));
        let mut pairs = pairs(&flat);
        let (line, target) = (pairs.next()?, pairs.next()?);
        let mut uri = uri::Parts::default();
        uri.scheme = (shared(line.name).map(|s| s[..].try_into()).transpose()).ok()?;
        uri.authority = (shared(target.name)
            .map(Authority::from_maybe_shared)
            .transpose())
        .ok()?;
        uri.path_and_query = (shared(target.value).map(PathAndQuery::from_maybe_shared))
            .transpose()
            .ok()?;

        let (mut parts, ()) = Request::new(()).into_parts();
        parts.method = Method::from_bytes(line.value).ok()?;
        parts.uri = Uri::from_parts(uri).ok()?;
        parts.version = self.version;
        parts.extensions = self.extensions.clone();
        for header in pairs {
            let name = HeaderName::from_lowercase(header.name).ok()?;
            let mut value = HeaderValue::from_maybe_shared(flat.slice_ref(header.value)).ok()?;
            value.set_sensitive(header.sensitive);
            parts.headers.try_append(name, value).ok()?;
        }
        Some(parts)
    }

    /// Gives the reused buffer back, for a request that is about to wait.
    pub fn shrink(&mut self) {
        if self.flat.capacity() > self.flat.len() {
            let exact = self.flat.clone();
            recycle(std::mem::replace(&mut self.flat, exact));
        }
    }

    pub fn method(&self) -> Option<&str> {
        std::str::from_utf8(pairs(&self.flat).next()?.value).ok()
    }

    /// The host in the URI, without credentials or port.
    pub fn host(&self) -> Option<&str> {
        let authority = std::str::from_utf8(pairs(&self.flat).nth(1)?.name).ok()?;
        authority.rsplit('@').next().map(without_port)
    }

    pub fn header(&self, name: &str) -> Option<&[u8]> {
        let mut headers = pairs(&self.flat).skip(2);
        Some(headers.find(|pair| pair.name == name.as_bytes())?.value)
    }
}

impl Drop for Head {
    #[inline]
    fn drop(&mut self) {
        recycle(std::mem::take(&mut self.flat));
    }
}

fn flatten(method: &Method, uri: &Uri, headers: &HeaderMap) -> Vec<u8> {
    let spare = SPARES.try_with(|spares| spares.try_borrow_mut().ok()?.pop());
    let mut flat = (spare.ok().flatten()).unwrap_or_else(|| Vec::with_capacity(512));
    let mut push = |name: &str, value: &[u8], sensitive: bool| {
        let word = name.len() as u64 | u64::from(sensitive) << 16 | (value.len() as u64) << 17;
        flat.extend_from_slice(&word.to_le_bytes());
        flat.extend_from_slice(name.as_bytes());
        flat.extend_from_slice(value);
    };
    push(uri.scheme_str().unwrap_or(""), method.as_str().as_bytes(), false);
    let path = uri.path_and_query().map_or("", PathAndQuery::as_str);
    push(uri.authority().map_or("", Authority::as_str), path.as_bytes(), false);
    for (name, value) in headers {
        push(name.as_str(), value.as_bytes(), value.is_sensitive());
    }
    flat
}

#[inline]
fn recycle(mut buffer: Vec<u8>) {
    if (1..=LARGEST_SPARE).contains(&buffer.capacity()) {
        buffer.clear();
        // While the thread is ending there is nowhere to keep it.
        let _ = SPARES.try_with(|spares| match spares.try_borrow_mut() {
            Ok(mut spares) if spares.len() < SPARE_BUFFERS => spares.push(buffer),
            _ => {}
        });
    }
}

fn pairs(mut flat: &[u8]) -> impl Iterator<Item = Pair<'_>> {
    std::iter::from_fn(move || {
        let (word, rest) = flat.split_first_chunk()?;
        let word = u64::from_le_bytes(*word);
        let (name, rest) = rest.split_at_checked(usize::from(word as u16))?;
        let (value, rest) = rest.split_at_checked((word >> 17) as usize)?;
        flat = rest;
        let sensitive = word >> 16 & 1 == 1;
        Some(Pair {
            name,
            value,
            sensitive,
        })
    })
}

/// The host of `host:port`, where the port may be missing and the host may be `[::1]`.
pub fn without_port(address: &str) -> &str {
    match address.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => host,
        _ => address,
    }
}
