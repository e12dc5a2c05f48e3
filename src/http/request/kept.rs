//! A request, kept for its later attempts, and what is known of how its latest one was sent.

use std::mem::{replace, take};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::request::Parts;
use http::{Extensions, HeaderName, HeaderValue, Request};

use super::head::{Head, host_of};
use super::options::{Extras, watch_upload};
use super::proof::{Guard, Trace};
use crate::dns::Urgency;
use crate::driver::Abort;
use crate::http::classify::error::{Evidence, Sends};
use crate::http::client_types::{FinalUrl, WasRedirected};
use crate::http::deadline;
use crate::http::grpc;
use crate::http::libraries::Inner;
use crate::http::response::idle::Idle;
use crate::http::route::HttpRoute;
use crate::http::upload::kept::KeptBody;
use crate::http::upload::replay::Recording;
use crate::machine::{Facts, Sending};
use crate::rare::Rare;
use crate::report::{Attempt, BoxError, Protocol, Role, StopReason};
use crate::time::earlier;

/// A body that is longer than this may not fit the connection's buffers.
pub(crate) const BUFFERED: usize = 256 * 1024;

pub(crate) struct KeptRequest<B> {
    pub route: Arc<HttpRoute>,
    pub head: Head,
    pub body: KeptBody<B>,
    pub extras: Rare<Extras>,
    pub inner: Inner,
    pub generated_key: bool,
    pub repeatable: bool,
    pub grpc: bool,
    /// How many attempts the server may still be working on, the running ones included.
    pub unsettled: u8,
    /// Whether the last failure may have been the fault of its connection.
    pub failed_on_connection: bool,
    pub possibly_applied: bool,
    /// The trace of the latest attempt, if it has one.
    pub trace: Option<Arc<Trace>>,
    /// Whether that attempt went on after the inner service may have consumed its request.
    pub outlived_request: bool,
}

impl<B> KeptRequest<B> {
    /// Moves what is kept out of a request that has ended.
    pub(crate) fn take(&mut self) -> Self {
        Self {
            route: self.route.clone(),
            head: take(&mut self.head),
            body: replace(&mut self.body, KeptBody::Nothing),
            extras: Rare(self.extras.0.take()),
            trace: self.trace.take(),
            ..*self
        }
    }

    /// The request's deadline: its own or its policy's, and at most its `grpc-timeout`.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        let own = self.extras.0.as_ref().and_then(|r| r.options.deadline);
        let carried = self.grpc.then(|| grpc::deadline(&self.head)).flatten();
        let deadline = own.or(self.route.settings().deadline);
        earlier(deadline, carried)
    }

    pub(crate) fn facts(&self) -> Facts {
        let (extras, is_long) = (self.extras.0.as_deref(), |stream: &Recording| {
            stream.len().is_none_or(|len| len > BUFFERED as u64)
        });
        Facts {
            deadline: self.deadline(),
            until: self.route.core.until,
            protocol: self.protocol(),
            repeatable: self.repeatable,
            hedgeable: self.repeatable && !self.tunnels() && self.body.may_overlap(),
            cannot_resend: (extras.filter(|extras| extras.has_bad_url))
                .map_or(self.body.why_lost(), |_| Some(StopReason::Unsendable)),
            is_keyed: extras.is_some_and(|extras| extras.is_keyed),
            may_move: self.route.layer.names.is_some(),
            // A gRPC call never states its length, and is seldom long.
            uploads: !self.grpc && self.body.recording().is_some_and(is_long),
        }
    }

    pub(crate) fn protocol(&self) -> Protocol {
        if self.grpc {
            Protocol::Grpc
        } else {
            Protocol::Http
        }
    }

    /// Whether the connection may become a tunnel, which nothing must read from or duplicate.
    pub(crate) fn tunnels(&self) -> bool {
        self.head.method() == Some("CONNECT") || self.head.header("upgrade").is_some()
    }

    /// As [`Exchange::follow`](crate::driver::Exchange::follow).
    pub(crate) fn follow(&mut self, has_tried: &dyn Fn(usize) -> bool) -> Option<u64> {
        if let Some(extras) = self
            .extras
            .0
            .as_mut()
            .filter(|extras| extras.origin.is_some())
            && let Some(replicas @ (version, _)) = self.route.newer_replicas(Urgency::Trouble)
        {
            let head = self.head.rebuild()?;
            self.route = self.route.with_replicas(replicas, has_tried)?;
            extras.find_unfit(&self.route, &head.uri, &head.headers);
            return Some(version);
        }
        let news = self.route.layer.names.as_ref()?.news(self.head.host()?)?;
        let seen = self.extras.0.get_or_insert_default().news.replace(news)?;
        (seen != news).then_some(news)
    }

    /// Runs the user's hook for the next attempt.
    pub(crate) fn poll_edit(
        &mut self,
        previous: Attempt,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), BoxError>> {
        const MOVED: &str =
            "`before_retry` changed the host of a request whose route has endpoints";
        let Some(hook) = &self.route.settings().before_retry else {
            return Poll::Ready(Ok(()));
        };
        let extras = self.extras.0.get_or_insert_default();
        if extras.hook.is_none() {
            extras.hook = self.head.rebuild().map(|head| hook(head, previous));
        }
        if let Some(hook) = &mut extras.hook {
            let edit = ready!(hook.as_mut().poll(cx))?;
            if extras.origin.is_some() {
                // Its edits for that host, credentials too, would otherwise go to an endpoint.
                let host = edit.uri.authority().map(|to| host_of(to.as_str()));
                (host == self.head.host()).then_some(()).ok_or(MOVED)?;
                extras.find_unfit(&self.route, &edit.uri, &edit.headers);
            }
            (extras.hook, extras.edit) = (None, Some(Box::new(edit)));
        }
        Poll::Ready(Ok(()))
    }

    /// Secures the body for an attempt, unless the hook has made that an unsafe repeat.
    pub(crate) fn claim(&mut self, number: u32, role: Role) -> Result<(), Abort> {
        if let Some(reason) = self.extras.0.as_ref().and_then(|extras| extras.obstacle) {
            return Err((reason, None));
        }
        if let Some(edit) = self.extras.0.as_ref().and_then(|e| e.edit.as_deref()) {
            let is_repeat = self.possibly_applied && self.head.has_method(&edit.method);
            if (is_repeat || role == Role::Hedge) && !self.stays_repeatable(edit) {
                return Err((StopReason::Unsafe, None));
            }
        }
        self.body.claim(number, role)
    }

    fn stays_repeatable(&self, edit: &Parts) -> bool {
        let own = self.extras.0.as_ref().and_then(|e| e.options.idempotent);
        let (method, headers, key) = (&edit.method, &edit.headers, self.generated_key);
        own.unwrap_or_else(|| self.route.is_repeatable(method, headers, self.grpc, key))
    }

    /// Drops what was prepared for the next attempt.
    pub(crate) fn call_off(&mut self) {
        self.body.drop_claimed();
        if let Some(extras) = &mut self.extras.0 {
            (extras.hook, extras.edit) = (None, None);
        }
    }

    /// The next attempt, from the hook's edit if there is one.
    pub(crate) fn build(&mut self, sending: &Sending) -> Option<Request<B>> {
        if let Some(edit) = self.extras.0.as_mut().and_then(|extras| extras.edit.take()) {
            self.repeatable &= self.stays_repeatable(&edit);
            self.head = Head::copy(&Request::from_parts(*edit, ()));
        }
        let mut head = self.head.rebuild()?;
        if let Some(extras) = &mut self.extras.0 {
            extras.endpoint = sending.attempt.endpoint_index();
            let lane = extras.address(&self.route, (&mut head.uri, &mut head.headers))?;
            lane.map(|lane| head.extensions.insert(lane));
        }
        if self.grpc {
            grpc::stamp(&mut head.headers, sending);
        }
        if self.inner == Inner::Handlers {
            let carried = deadline::carried(&head.headers, self.grpc);
            deadline::attach(
                &self.route.core,
                sending.elapsed,
                carried,
                &mut head.extensions,
            );
        }
        let number = sending.attempt.number;
        self.unsettled = self.unsettled.saturating_add(u8::from(number > 1));
        self.outlived_request = false;
        if let (true, Some(recording)) = (sending.is_final, self.body.recording()) {
            recording.leave_to(number);
        }
        let (route, inner) = (&self.route, self.inner);
        self.trace = route.start_trace(inner, number, &mut head.extensions);
        let is_watchable = || route.is_watchable(inner);
        let guard = Guard::new(self.repeatable, is_watchable, &mut self.trace);
        if let Some(extras) = &mut self.extras.0
            && let Some(Some(limit)) = extras.resume
        {
            extras.stalls.push((number, Idle::new(limit, &route.core)));
        }
        let watch = |body| watch_upload(&mut self.extras, route, inner, number, body);
        Some(Request::from_parts(
            head,
            self.body.take_claimed(guard, watch)?,
        ))
    }

    /// Makes the later attempts resumes with these `headers`, whose heads may take up to `limit`.
    pub(crate) fn resume_with(
        &mut self,
        headers: [(HeaderName, HeaderValue); 2],
        limit: Option<Duration>,
    ) -> Option<()> {
        let mut head = self.head.rebuild()?;
        for (name, value) in headers {
            head.headers.try_insert(name, value).ok()?;
        }
        self.head = Head::copy(&Request::from_parts(head, ()));
        let extras = self.extras.0.get_or_insert_default();
        (extras.resume, extras.stalls) = (Some(limit), Vec::new());
        Some(())
    }

    #[inline]
    pub(crate) fn is_resuming(&self) -> bool {
        (self.extras.0.as_ref()).is_some_and(|extras| extras.resume.is_some())
    }

    pub(crate) fn poll_stalled(&mut self, number: u32, cx: &mut Context<'_>) -> Poll<()> {
        let mut stalls = self
            .extras
            .0
            .iter_mut()
            .flat_map(|extras| &mut extras.stalls);
        (stalls.find(|(of, _)| *of == number)).map_or(Poll::Pending, |(_, idle)| idle.poll_head(cx))
    }

    /// Stops watching attempt `number` for a stall.
    pub(crate) fn unwatch(&mut self, number: u32) -> Option<Idle> {
        let stalls = &mut self.extras.0.as_mut()?.stalls;
        let index = stalls.iter().position(|(of, _)| *of == number)?;
        Some(stalls.swap_remove(index).1)
    }

    #[inline]
    pub(crate) fn note_pending(&mut self) {
        self.outlived_request |= self.trace.as_ref().is_none_or(|trace| trace.is_consumed());
    }

    pub(crate) fn trace(&self, number: u32) -> Option<&Trace> {
        self.trace.as_deref().filter(|trace| trace.is_of(number))
    }

    /// Whether a layer in the inner service may have followed a redirect to a response with these `extensions`.
    pub(crate) fn stack_may_have_redirected(&self, number: u32, extensions: &Extensions) -> bool {
        // tower-http's `FollowRedirect` marks each response. Only the name of its mark can be seen.
        let may_follow = self.inner.is_stack()
            && !self.route.sends_once(self.inner)
            && format!("{extensions:?}").contains("follow_redirect::");
        may_follow && !self.trace(number).is_some_and(Trace::was_copied_once)
    }

    /// The same for any client, if attempt `number` is the latest.
    pub(crate) fn may_have_redirected(&self, number: u32, extensions: &Extensions) -> bool {
        let sent_to = || {
            let mut head = self.head.rebuild()?;
            if let Some(extras) = &self.extras.0 {
                extras.address(&self.route, (&mut head.uri, &mut head.headers))?;
            }
            Some(head.uri)
        };
        let has_moved = |FinalUrl(url): &FinalUrl| {
            self.route.settings().sends_once != Some(true) && url.parse().ok() != sent_to()
        };
        extensions.get::<WasRedirected>().is_some()
            || extensions.get().is_some_and(has_moved)
            || self.stack_may_have_redirected(number, extensions)
    }

    /// What is known of how attempt `number` was sent.
    pub(crate) fn evidence(&self, number: u32) -> Evidence {
        let (trace, outlived_request) = (self.trace(number), self.outlived_request);
        let undeclared = self.route.settings().sends_once.is_none();
        let none_seen = self.trace.is_none() || trace.is_some_and(Trace::shows_no_send);
        let polled = trace.is_some_and(Trace::was_body_polled)
            || (self.body.recording()).is_some_and(|recording| recording.was_polled(number));
        Evidence {
            sends: match self.inner {
                _ if self.route.sends_once(self.inner) => Sends::One,
                inner if inner.is_stack() && undeclared && none_seen => {
                    Sends::NoneSeen { outlived_request }
                }
                _ => Sends::Unknown,
            },
            body_polled: polled && self.route.is_watchable(self.inner),
            grpc: self.grpc,
        }
    }
}
