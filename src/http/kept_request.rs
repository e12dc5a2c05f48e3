//! A request, kept for its later attempts, and what is known of how its latest one was sent.

use std::mem::{replace, take};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::request::Parts;
use http::{HeaderName, HeaderValue, Request};

use super::classify_error::{Evidence, Sends};
use super::extras::{Extras, watch_upload};
use super::head::{Head, host_of};
use super::idle::Idle;
use super::libraries::Inner;
use super::request_body::KeptBody;
use super::route::HttpRoute;
use super::trace::{Guard, Trace};
use super::{deadline, grpc};
use crate::destination::Destination;
use crate::driver::{Abort, Edited, Trip};
use crate::machine::Sending;
use crate::rare::Rare;
use crate::report::{Attempt, Protocol, Role, StopReason};
use crate::time::earlier;

pub(super) struct KeptRequest<B> {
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
    pub(super) fn take(&mut self) -> Self {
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
    pub(super) fn deadline(&self) -> Option<Duration> {
        let own = self.extras.0.as_ref().and_then(|r| r.options.deadline);
        let carried = self.grpc.then(|| grpc::deadline(&self.head)).flatten();
        let deadline = own.or(self.route.settings().deadline);
        earlier(deadline, carried)
    }

    #[inline]
    pub(super) fn trip(&self) -> Option<&Trip> {
        self.extras.0.as_ref()?.trip.as_ref()
    }

    pub(super) fn trip_mut(&mut self) -> Option<&mut Trip> {
        self.extras.0.as_mut()?.trip.as_mut()
    }

    /// Whether the first attempt may go out now. If the route has endpoints, this changes where `to`.
    #[inline(always)]
    pub(super) fn admit_first(&mut self, to: &mut Destination) -> bool {
        let route = &self.route.core;
        // A body that could not be kept would be lost in a wait for a cooldown.
        let admits = |to| {
            route.admits_first(to) || (matches!(self.body, KeptBody::Nothing) && route.has_time())
        };
        let Some(extras) = &mut self.extras.0 else {
            return admits(*to);
        };
        *to = extras
            .trip
            .as_ref()
            .map_or(*to, |trip| trip.place().destination);
        let is_admitted = extras.obstacle.is_none() && admits(*to);
        if let Some(trip) = extras.trip.as_mut().filter(|_| is_admitted) {
            trip.begin(1, route.now());
        }
        is_admitted
    }

    pub(super) fn protocol(&self) -> Protocol {
        if self.grpc {
            Protocol::Grpc
        } else {
            Protocol::Http
        }
    }

    /// Whether the connection may become a tunnel, which nothing must read from or duplicate.
    pub(super) fn tunnels(&self) -> bool {
        self.head.method() == Some("CONNECT") || self.head.header("upgrade").is_some()
    }

    /// Runs the user's hook for the next attempt, and gives the host that it sends that to.
    pub(super) fn poll_edit(&mut self, previous: Attempt, cx: &mut Context<'_>) -> Poll<Edited> {
        let extras = self.extras.0.get_or_insert_default();
        if let (None, Some(hook)) = (&extras.hook, &self.route.settings().before_retry) {
            extras.hook = self.head.rebuild().map(|head| hook(head, previous));
        }
        if let Some(hook) = &mut extras.hook {
            extras.edit = Some(Box::new(ready!(hook.as_mut().poll(cx))?));
            extras.hook = None;
        }
        if let Some(edit) = extras.edit.as_ref().filter(|_| extras.trip.is_some()) {
            let unfit = extras.unfit(&self.route, &edit.uri, &edit.headers);
            extras
                .trip
                .iter_mut()
                .for_each(|trip| trip.note_unfit(&unfit));
        }
        let authority = extras.edit.as_ref().and_then(|edit| edit.uri.authority());
        if extras.trip.is_some() {
            // Its edits for that host, credentials too, would otherwise go to an endpoint.
            const MOVED: &str =
                "`before_retry` changed the host of a request whose route has endpoints";
            let stays = extras.edit.is_none()
                || authority.map(|to| host_of(to.as_str())) == self.head.host();
            return Poll::Ready(if stays { Ok(None) } else { Err(MOVED.into()) });
        }
        let authority = authority.filter(|_| self.inner != Inner::Handlers);
        let to = authority.map(|to| Destination::authority(to.as_str()));
        Poll::Ready(Ok(to.map(|to| to.keyed(extras.options.budget_key))))
    }

    /// Secures the body for an attempt, unless the hook has made that an unsafe repeat.
    pub(super) fn claim(&mut self, number: u32, role: Role) -> Result<(), Abort> {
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
    pub(super) fn call_off(&mut self) {
        self.body.drop_claimed();
        if let Some(extras) = &mut self.extras.0 {
            (extras.hook, extras.edit) = (None, None);
        }
    }

    /// The next attempt, from the hook's edit if there is one.
    pub(super) fn build(&mut self, sending: &Sending) -> Option<Request<B>> {
        if let Some(edit) = self.extras.0.as_mut().and_then(|extras| extras.edit.take()) {
            self.repeatable &= self.stays_repeatable(&edit);
            self.head = Head::copy(&Request::from_parts(*edit, ()));
        }
        let mut head = self.head.rebuild()?;
        if let Some(extras) = &self.extras.0 {
            extras.address(&self.route, &mut head.uri, &mut head.headers)?;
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
    pub(super) fn resume_with(
        &mut self,
        headers: [(HeaderName, HeaderValue); 2],
        limit: Option<Duration>,
    ) -> Option<()> {
        self.trip_mut().map(Trip::begin_resuming);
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
    pub(super) fn is_resuming(&self) -> bool {
        (self.extras.0.as_ref()).is_some_and(|extras| extras.resume.is_some())
    }

    pub(super) fn poll_stalled(&mut self, number: u32, cx: &mut Context<'_>) -> Poll<()> {
        let mut stalls = self
            .extras
            .0
            .iter_mut()
            .flat_map(|extras| &mut extras.stalls);
        (stalls.find(|(of, _)| *of == number)).map_or(Poll::Pending, |(_, idle)| idle.poll_head(cx))
    }

    /// Stops watching attempt `number` for a stall.
    pub(super) fn unwatch(&mut self, number: u32) -> Option<Idle> {
        let stalls = &mut self.extras.0.as_mut()?.stalls;
        let index = stalls.iter().position(|(of, _)| *of == number)?;
        Some(stalls.swap_remove(index).1)
    }

    #[inline]
    pub(super) fn note_pending(&mut self) {
        self.outlived_request |= self.trace.as_ref().is_none_or(|trace| trace.is_consumed());
    }

    pub(super) fn trace(&self, number: u32) -> Option<&Trace> {
        self.trace.as_deref().filter(|trace| trace.is_of(number))
    }

    /// What is known of how attempt `number` was sent.
    pub(super) fn evidence(&self, number: u32) -> Evidence {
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
