//! Finds a request's route, in time that depends on its host and path and not on the routes.

use std::borrow::Cow;

use foldhash::HashMap;
use http::header::HOST;
use http::uri::Authority;
use http::{HeaderMap, Method, Uri};

use super::matcher::Match;
use super::paths::Paths;
use super::pattern;
use super::specificity::Specificity;
use crate::http::host_of;
use crate::policy::BuildError;

#[derive(Default)]
pub(crate) struct Index {
    exact: HashMap<Box<str>, Paths>,
    /// By what follows `*.`.
    wildcard: HashMap<Box<str>, Paths>,
    any: Paths,
    /// For each route, in order.
    specificities: Vec<Specificity>,
}

impl Index {
    /// Adds route number `route`. `place` names a route that it ties with.
    pub(crate) fn insert(
        &mut self,
        requests: &Match,
        route: usize,
        place: &dyn Fn(usize) -> String,
    ) -> Result<(), BuildError> {
        let paths = match requests.host.as_deref() {
            None | Some("*") => &mut self.any,
            Some(pattern) => {
                let (hosts, host) = match pattern.strip_prefix("*.") {
                    Some(parent) => (&mut self.wildcard, parent),
                    None => (&mut self.exact, pattern),
                };
                check_host(host).map_err(|rule| BuildError::new("host", pattern, rule))?;
                hosts.entry(normal(host).into()).or_default()
            }
        };
        let path = requests.path.as_deref();
        let segments = path.map(|path| pattern::parse(path).map_err(|rule| (path, rule)));
        let segments = segments.transpose();
        let segments = segments.map_err(|(path, rule)| BuildError::new("path", path, rule))?;
        let methods = requests.methods.as_deref();
        if let Some(none @ []) = methods {
            let rule = "no request would match; for any method, leave it out";
            return Err(BuildError::new("methods", none, rule));
        }
        let specificity = Specificity::new(requests, segments.as_deref());
        self.specificities.push(specificity);
        paths.insert(segments, methods, route).map_err(|other| {
            let problem = format!(
                "ties with {}, which has the same host, path and method; narrow or merge them",
                place(other)
            );
            BuildError::new("path", path.unwrap_or("any"), problem)
        })
    }

    /// The request's route. Under a nested router a pattern may be written for the URI's path or
    /// for the `whole_path`, and the more specific match wins.
    pub(crate) fn find(
        &self,
        method: &Method,
        uri: &Uri,
        headers: &HeaderMap,
        whole_path: Option<&str>,
    ) -> Option<usize> {
        let by_own = self.find_path(uri.path(), method, uri, headers);
        let Some(whole_path) = whole_path.filter(|whole| *whole != uri.path()) else {
            return by_own;
        };
        let by_whole = self.find_path(whole_path, method, uri, headers);
        let depth = |path: &str| path.matches('/').count();
        let removed = depth(whole_path).saturating_sub(depth(uri.path()));
        let rank = |route: Option<usize>, skip| Some(self.specificities.get(route?)?.past(skip));
        if rank(by_own, 0) > rank(by_whole, removed) {
            by_own
        } else {
            by_whole
        }
    }

    fn find_path(
        &self,
        path: &str,
        method: &Method,
        uri: &Uri,
        headers: &HeaderMap,
    ) -> Option<usize> {
        let find = |paths: &Paths| paths.find(path, method);
        let by_host = || {
            let host = normal(host_of(match uri.authority() {
                Some(authority) => authority.as_str(),
                // Where a server sees it, unless the request came over HTTP/2.
                None => headers.get(HOST)?.to_str().ok()?,
            }));
            // No name is longer, and each dot in a longer text would cost a lookup.
            let bytes = (0..).zip(host.bytes()).skip(host.len().saturating_sub(254));
            let mut dots = bytes.filter(|(_, byte)| *byte == b'.');
            let wildcard = || dots.find_map(|(dot, _)| find(self.wildcard.get(&host[dot + 1..])?));
            self.exact.get(&*host).and_then(find).or_else(wildcard)
        };
        let has_hosts = !self.exact.is_empty() || !self.wildcard.is_empty();
        (has_hosts.then(by_host).flatten()).or_else(|| find(&self.any))
    }
}

fn check_host(host: &str) -> Result<(), &'static str> {
    match host.parse::<Authority>() {
        _ if host.contains('*') => Err("a wildcard stands first and alone, as in *.example.com"),
        Ok(authority) if authority.host() == host => Ok(()),
        _ => Err("must be an ASCII host name or an address, without scheme, port or path"),
    }
}

/// In lower case, and without the dot that may end a full name.
fn normal(host: &str) -> Cow<'_, str> {
    let host = host.strip_suffix('.').unwrap_or(host);
    if host.bytes().any(|byte| byte.is_ascii_uppercase()) {
        host.to_ascii_lowercase().into()
    } else {
        host.into()
    }
}
