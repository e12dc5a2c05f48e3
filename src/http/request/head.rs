//! A request's head, copied flat into a reused buffer.
//!
//! Cloning a `HeaderMap` allocates, and touches a reference count for each value. Nearly every
//! request succeeds at once and never needs the copy, so the work is left to the retry.

use std::cell::Cell;

use bytes::Bytes;
use http::request::Parts;
use http::uri::{self, Authority, PathAndQuery, Scheme};
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version};

use super::packed_headers::{self, Pair, Pairs};
use crate::http::endpoint_url::port;

/// Buffers kept on each thread, and the largest that is kept.
const SPARE_BUFFERS: u8 = 64;
const LARGEST_SPARE: usize = 16 * 1024;

thread_local! {
    static SPARES: Cell<Option<Box<Buffer>>> = const { Cell::new(None) };
}

/// A copy of a head, or of none. One pointer wide, because the future that holds it is moved.
#[derive(Default)]
pub(crate) struct Head(Option<Box<Buffer>>);

#[derive(Default)]
struct Buffer {
    /// Scheme and method, authority and path, then each header in the map's order, flagged if it
    /// is sensitive.
    pairs: Pairs,
    extensions: Extensions,
    version: Version,
    /// While it is a spare: the next one, and how many there are from here on.
    next: Option<Box<Self>>,
    depth: u8,
}

impl Head {
    #[inline(always)]
    pub(crate) fn copy<B>(request: &Request<B>) -> Self {
        let mut buffer = flatten(request.method(), request.uri(), request.headers());
        buffer.version = request.version();
        if !request.extensions().is_empty() {
            buffer.extensions = request.extensions().clone();
        }
        Self(Some(buffer))
    }

    /// Only the method and the URI, for a request that is sent once. They name its destination if it fails.
    pub(crate) fn copy_line<B>(request: &Request<B>) -> Self {
        Self(Some(flatten(
            request.method(),
            request.uri(),
            &HeaderMap::new(),
        )))
    }

    /// `None` for no head. Any head that `http`'s types can hold parses again.
    pub(crate) fn rebuild(&self) -> Option<Parts> {
        let buffer = self.0.as_ref()?;
        let flat = Bytes::copy_from_slice(buffer.pairs.as_bytes());
        let shared = |part: &[u8]| (!part.is_empty()).then(|| flat.slice_ref(part));
        let mut pairs = packed_headers::read(&flat);
        let (line, target) = (pairs.next()?, pairs.next()?);
        let scheme = shared(line.name).map(|scheme| scheme[..].try_into());
        let authority = shared(target.name).map(Authority::from_maybe_shared);
        let path = shared(target.value).map(PathAndQuery::from_maybe_shared);
        let mut uri = uri::Parts::default();
        uri.scheme = scheme.transpose().ok()?;
        uri.authority = authority.transpose().ok()?;
        uri.path_and_query = path.transpose().ok()?;

        let (mut parts, ()) = Request::new(()).into_parts();
        parts.method = Method::from_bytes(line.value).ok()?;
        parts.uri = Uri::from_parts(uri).ok()?;
        parts.version = buffer.version;
        parts.extensions = buffer.extensions.clone();
        for header in pairs {
            let name = HeaderName::from_lowercase(header.name).ok()?;
            let mut value = HeaderValue::from_maybe_shared(flat.slice_ref(header.value)).ok()?;
            value.set_sensitive(header.flag);
            parts.headers.try_append(name, value).ok()?;
        }
        Some(parts)
    }

    /// Frees the buffer's spare room, for a request that is about to wait.
    pub(crate) fn shrink(&mut self) {
        self.0.iter_mut().for_each(|buffer| buffer.pairs.shrink());
    }

    /// The authority, and the path with the query.
    pub(crate) fn target(&self) -> Option<(&[u8], &[u8])> {
        self.pairs().nth(1).map(|pair| (pair.name, pair.value))
    }

    fn authority(&self) -> Option<&str> {
        let authority = std::str::from_utf8(self.pairs().nth(1)?.name).ok();
        authority.filter(|authority| !authority.is_empty())
    }

    pub(crate) fn extensions(&self) -> Option<&Extensions> {
        Some(&self.0.as_ref()?.extensions)
    }

    pub(crate) fn header(&self, name: &str) -> Option<&[u8]> {
        let mut headers = self.pairs().skip(2);
        Some(headers.find(|pair| pair.name == name.as_bytes())?.value)
    }

    fn pairs(&self) -> impl Iterator<Item = Pair<'_>> {
        let bytes = self.0.as_ref().map(|buffer| buffer.pairs.as_bytes());
        packed_headers::read(bytes.unwrap_or_default())
    }

    pub(crate) fn has_method(&self, method: &Method) -> bool {
        (self.pairs().next()).is_some_and(|line| line.value == method.as_str().as_bytes())
    }

    /// The method, or `_OTHER` for one that no standard names.
    pub(crate) fn method(&self) -> Option<&str> {
        const KNOWN: [&str; 10] = [
            "GET", "POST", "PUT", "DELETE", "HEAD", "PATCH", "OPTIONS", "QUERY", "CONNECT", "TRACE",
        ];
        let method = self.pairs().next()?.value;
        let known = KNOWN.into_iter().find(|known| known.as_bytes() == method);
        Some(known.unwrap_or("_OTHER"))
    }

    pub(crate) fn host(&self) -> Option<&str> {
        self.authority().map(host_of)
    }

    /// The host in lower case, and the port that the URI names or implies.
    pub(crate) fn origin(&self) -> Option<String> {
        let (authority, scheme) = (self.authority()?.parse().ok()?, self.pairs().next()?.name);
        let port = port(&scheme.try_into().unwrap_or(Scheme::HTTP), &authority);
        Some(format!("{}:{port}", authority.host().to_ascii_lowercase()))
    }
}

impl Drop for Head {
    #[inline]
    fn drop(&mut self) {
        if let Some(buffer) = self.0.take() {
            recycle(buffer);
        }
    }
}

fn flatten(method: &Method, uri: &Uri, headers: &HeaderMap) -> Box<Buffer> {
    let spare = SPARES.try_with(|spares| {
        let mut spare = spares.take()?;
        spares.set(spare.next.take());
        Some(spare)
    });
    let mut buffer = spare.ok().flatten().unwrap_or_default();
    let path = uri.path_and_query().map_or("", PathAndQuery::as_str);
    let authority = uri.authority().map_or("", Authority::as_str);
    let scheme = uri.scheme_str().unwrap_or("");
    let line = [(scheme, method.as_str()), (authority, path)];
    let line = line.map(|(name, value)| Pair::new(name, value.as_bytes(), false));
    let headers = headers
        .iter()
        .map(|(name, value)| Pair::new(name.as_str(), value.as_bytes(), value.is_sensitive()));
    buffer.pairs.fill(line, headers);
    buffer
}

fn recycle(mut buffer: Box<Buffer>) {
    if !buffer.extensions.is_empty() {
        buffer.extensions = Extensions::new();
    }
    // While the thread is ending there is nowhere to keep it.
    let _ = SPARES.try_with(|spares| {
        let next = spares.take();
        buffer.depth = next.as_ref().map_or(1, |next| next.depth + 1);
        if buffer.depth > SPARE_BUFFERS || buffer.pairs.capacity() > LARGEST_SPARE {
            return spares.set(next);
        }
        buffer.next = next;
        spares.set(Some(buffer));
    });
}

/// The host in `login@host:port`, where the host may be `[::1]` and the rest may be missing.
#[inline]
pub(crate) fn host_of(authority: &str) -> &str {
    let mut end = authority.len();
    let mut bracketed = false;
    for (at, byte) in authority.bytes().enumerate().rev() {
        match byte {
            b'@' => return &authority[at + 1..end],
            b']' => bracketed = true,
            b':' if !bracketed => end = at,
            _ => {}
        }
    }
    &authority[..end]
}
