//! Which headers and query parameters a fallback is sent. Nothing is guessed from a name.

/// Standard headers that hold no secret. A name that ends in `*` stands for all that start with it.
#[rustfmt::skip]
const STANDARD: &[&str] = &[
    "accept*", "content-*", "range", "user-agent", "host", "cache-control", "pragma", "date", "origin",
    "prefer", "priority", "idempotency-key", "repr-digest", "digest",
    // Conditions.
    "if-match", "if-none-match", "if-modified-since", "if-unmodified-since", "if-range",
    // The connection.
    "connection", "expect", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade",
    "sec-websocket-key", "sec-websocket-version", "sec-websocket-extensions",
    // What a browser says of itself.
    "sec-fetch-*", "sec-ch-*", "dnt", "upgrade-insecure-requests",
    // Tracing.
    "traceparent", "tracestate", "baggage", "b3", "x-b3-*", "uber-trace-id", "sentry-trace",
    "x-amzn-trace-id", "x-cloud-trace-context", "x-request-id", "x-correlation-id",
    // Proxying. Other names that start with `x-forwarded-` can hold a token.
    "via", "forwarded", "max-forwards", "x-real-ip", "x-forwarded-for", "x-forwarded-host",
    "x-forwarded-port", "x-forwarded-proto",
    // gRPC's own. Other names that start with `grpc-` are a gateway's.
    "grpc-timeout", "grpc-encoding", "grpc-accept-encoding", "grpc-message-type",
    "grpc-previous-rpc-attempts", "grpc-trace-bin", "grpc-tags-bin",
];

/// The credentials that clients remove when a redirect leads to another origin.
pub(super) const KEPT_FROM_REDIRECTS: [&str; 3] =
    ["authorization", "proxy-authorization", "cookie"];
const API_KEYS: [&str; 3] = ["api-key", "x-api-key", "x-goog-api-key"];

/// A fallback's `forward` and `drop`.
#[derive(Default)]
pub(crate) struct Forwarding {
    /// Each name in lower case, and whether it is forwarded. The most specific is first.
    names: Vec<(String, bool)>,
}

/// What kind of thing has a name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Named {
    Header,
    /// A header that is marked sensitive, or something else that may hold any credential.
    Secret,
    Parameter,
}

impl Forwarding {
    /// The lists, or what is wrong with them.
    pub(crate) fn new(forward: &[String], drop: &[String]) -> Result<Self, String> {
        let lists = [(forward, true), (drop, false)].into_iter();
        let names =
            lists.flat_map(|(list, goes)| list.iter().map(move |name| (name.to_lowercase(), goes)));
        let mut names: Vec<_> = names.collect();
        // A whole name comes before a pattern, and a longer pattern before a shorter.
        names.sort_by(|(a, _), (b, _)| {
            (a.ends_with('*'), b.len(), a).cmp(&(b.ends_with('*'), a.len(), b))
        });
        names.dedup();
        let is_bad = |name: &str| {
            let stem = name.strip_suffix('*').unwrap_or(name);
            name.is_empty() || stem.contains(['*', ',', '=']) || stem.contains(": ")
        };
        if names.iter().any(|(name, _)| is_bad(name)) {
            // It is not shown, since it may be a whole line with its value.
            Err(
                "each entry of `forward` and `drop` must be one name, and only its end may be `*`"
                    .into(),
            )
        } else if let Some(pair) = names.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Err(format!("{:?} is in both `forward` and `drop`", pair[0].0))
        } else {
            Ok(Self { names })
        }
    }

    /// Whether the fallback gets what has this `name`, in lower case. `None` if no rule says.
    pub(super) fn passes(&self, name: &str, kind: Named) -> Option<bool> {
        let listed = self.names.iter().find(|(pattern, _)| covers(pattern, name));
        let is_secret = kind == Named::Secret
            || KEPT_FROM_REDIRECTS.contains(&name)
            || API_KEYS.contains(&name);
        match listed {
            _ if is_secret => Some(listed.is_some_and(|(pattern, goes)| *goes && pattern == name)),
            Some((pattern, goes)) if pattern != "*" => Some(*goes),
            _ if kind == Named::Header && is_standard(name) => Some(true),
            _ => listed.map(|(_, goes)| *goes),
        }
    }
}

pub(super) fn is_standard(header: &str) -> bool {
    STANDARD.iter().any(|pattern| covers(pattern, header))
}

fn covers(pattern: &str, name: &str) -> bool {
    (pattern.strip_suffix('*')).map_or(pattern == name, |start| name.starts_with(start))
}
