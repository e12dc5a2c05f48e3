//! The names that one client uses: when each is looked up, and the inner clients for their addresses.

use std::any::Any;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tokio::sync::watch;
use tokio::task::AbortHandle;

use super::given::{GivenAddresses, plain};
use super::name::{Dial, Fate, Name};
use crate::report::BoxError;
use crate::sync::lock;
use crate::time::{Clock, after};

/// A name in use is looked up again when its answer is this old, and sooner while its requests fail.
const FRESH: Duration = Duration::from_secs(5);
const FRESH_IN_TROUBLE: Duration = Duration::from_millis(500);
/// A lookup that has hung for this long is dropped for a new one.
const LONGEST_LOOKUP: Duration = Duration::from_secs(10);
/// A new connection waits until a lookup has taken this long, and then uses the last answer.
const PATIENCE: Duration = Duration::from_millis(300);
/// An answer that nothing has used for this long is forgotten, since its addresses may now be another service's.
const MEMORY: Duration = Duration::from_secs(30);
/// An attempt that is dropped after this long counts as timed out. Sooner, it may only have been cancelled.
const TIMED_OUT: Duration = Duration::from_millis(500);
/// The most names, and the most inner clients. Those that were used longest ago make room.
const MOST_NAMES: usize = 1024;
const MOST_CLIENTS: usize = 1024;

type Answering = Pin<Box<dyn Future<Output = Result<Vec<SocketAddr>, BoxError>> + Send>>;
/// The user's resolver, or the library's.
pub(crate) type LookUp = Arc<dyn Fn(&str) -> Answering + Send + Sync>;

/// What sets one inner client apart. As an extension, it tells an attempt's client where to connect.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Lane {
    pub name: Arc<str>,
    pub dial: Dial,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    Usual,
    /// A request has failed, or waits for its retry.
    Trouble,
    /// A new connection needs an answer, and would look for itself in a plain client.
    Connecting,
}

pub(crate) struct Names {
    look_up: LookUp,
    given: Arc<GivenAddresses>,
    clock: Arc<dyn Clock>,
    known: Mutex<KnownNames>,
    /// Whether a route has asked for addresses, so that attempts may carry a [`Lane`].
    pub pins: AtomicBool,
}

#[derive(Default)]
struct KnownNames {
    names: HashMap<Arc<str>, Tracked>,
    /// Each with the time when it was last used.
    clients: HashMap<Lane, (Box<dyn Any + Send>, Instant)>,
}

struct Tracked {
    name: Name,
    text: Arc<str>,
    used: Instant,
    /// When it was last looked up, and that lookup if it has a task of its own.
    asked: Option<Instant>,
    lookup: Option<Lookup>,
    /// The edition of the given addresses that it has seen, and whether those hold any for it.
    given: (u64, bool),
}

/// Dropping it stops its task.
struct Lookup {
    task: AbortHandle,
    /// Its sender is dropped when the task ends.
    ended: watch::Receiver<()>,
}

/// An attempt at a name. It is noted when it is dropped.
pub(crate) struct Visit {
    names: Arc<Names>,
    name: Arc<str>,
    dial: Option<Dial>,
    pub peer: Option<SocketAddr>,
    /// `None` until it has ended.
    pub has_failed: Option<bool>,
    began: Instant,
}

impl Names {
    pub(crate) fn new(look_up: LookUp, given: Arc<GivenAddresses>, clock: Arc<dyn Clock>) -> Self {
        Self {
            look_up,
            given,
            clock,
            known: Mutex::default(),
            pins: AtomicBool::new(false),
        }
    }

    /// The addresses of a name, with their version. There are none until a lookup has answered.
    pub(crate) fn addresses(
        self: &Arc<Self>,
        name: &str,
        urgency: Urgency,
    ) -> (u64, Arc<[SocketAddr]>) {
        if !self.pins.load(Ordering::Relaxed) {
            self.pins.store(true, Ordering::Relaxed);
        }
        let read = |known: &mut Tracked| (known.name.version, known.name.addresses.clone());
        self.visit(name, true, Some(urgency), read)
            .unwrap_or_default()
    }

    /// A number that changes when the addresses of a name do, for a request that waits for it.
    pub(crate) fn news(self: &Arc<Self>, name: &str) -> Option<u64> {
        self.visit(name, false, Some(Urgency::Trouble), |known| known.name.news)
    }

    /// Begins an attempt at `host`, which its route may have `pinned`. Gives the lane of its client,
    /// unless that is the shared one. A name is known only once a connection has asked for it, so one
    /// that goes through a proxy is never looked up here.
    pub(crate) fn begin(
        self: &Arc<Self>,
        host: &str,
        pinned: Option<Lane>,
    ) -> (Option<Lane>, Visit) {
        let read = |known: &mut Tracked| (known.text.clone(), known.name.dial());
        let (name, dial) = (pinned.map(|lane| (lane.name, Some(lane.dial))))
            .or_else(|| self.visit(host, false, Some(Urgency::Usual), read))
            .unwrap_or_else(|| (host.into(), None));
        let lane = dial.map(|dial| Lane {
            name: name.clone(),
            dial,
        });
        (
            lane,
            Visit {
                names: self.clone(),
                name,
                dial,
                peer: None,
                has_failed: None,
                began: self.clock.now(),
            },
        )
    }

    /// The client of a `lane`. It is built outside the lock, since that can take milliseconds.
    pub(crate) fn client<C: Clone + Send + 'static>(
        &self,
        lane: &Lane,
        build: impl FnOnce() -> Result<C, BoxError>,
    ) -> Result<C, BoxError> {
        let now = self.clock.now();
        if let Some((client, used)) = lock(&self.known).clients.get_mut(lane)
            && let Some(client) = client.downcast_ref::<C>()
        {
            *used = now;
            return Ok(client.clone());
        }
        let client = build()?;
        let KnownNames { names, clients } = &mut *lock(&self.known);
        if (names.get(&lane.name)).is_some_and(|known| known.name.needs(lane.dial)) {
            make_room(clients, MOST_CLIENTS, |(_, used)| *used);
            clients.insert(lane.clone(), (Box::new(client.clone()), now));
        }
        Ok(client)
    }

    /// The addresses that the client of a `lane` tries for a new connection to `name`. A redirect may
    /// have led it to another name than its own.
    pub(crate) async fn resolve(
        self: Arc<Self>,
        name: String,
        lane: Option<Lane>,
    ) -> Result<Vec<SocketAddr>, BoxError> {
        let dial = lane
            .filter(|lane| plain(&lane.name) == plain(&name))
            .map(|lane| lane.dial);
        let urgency = match dial {
            Some(Dial::Only(_)) => Urgency::Usual,
            _ => Urgency::Connecting,
        };
        let has_answer = |known: &mut Tracked| known.given.1 || !known.name.addresses.is_empty();
        if self.visit(&name, true, None, has_answer) == Some(true) {
            let running =
                |known: &mut Tracked| Some((known.asked?, known.lookup.as_ref()?.ended.clone()));
            if let Some((asked, mut ended)) =
                self.visit(&name, true, Some(urgency), running).flatten()
            {
                let left = after(asked, PATIENCE).saturating_duration_since(self.clock.now());
                let _ = tokio::time::timeout(left, ended.changed()).await;
            }
        } else {
            // With no answer to fall back on, the caller needs this lookup's own error.
            let now = self.clock.now();
            let answer = (self.look_up)(&name).await?;
            self.visit(&name, true, None, |known| {
                known.asked = Some(now);
                known.note_lookup(answer);
            });
        }
        let found = self.visit(&name, true, None, |known| known.name.to_try(dial));
        (found.filter(|found| !found.is_empty())).ok_or_else(|| match dial {
            Some(Dial::Only(_)) => "the name no longer has this address".into(),
            _ => "the name has no addresses".into(),
        })
    }

    /// Runs `act` on what is known of `name`, which is added only if it `is_wanted`. With an `urgency`,
    /// this starts a lookup if one is due.
    fn visit<T>(
        self: &Arc<Self>,
        name: &str,
        is_wanted: bool,
        urgency: Option<Urgency>,
        act: impl FnOnce(&mut Tracked) -> T,
    ) -> Option<T> {
        let lower =
            (name.bytes().any(|byte| byte.is_ascii_uppercase())).then(|| name.to_ascii_lowercase());
        let (name, now) = (lower.as_deref().unwrap_or(name), self.clock.now());
        let KnownNames { names, clients } = &mut *lock(&self.known);
        let known = match names.get_mut(name) {
            Some(known) => known,
            None if !is_wanted => return None,
            None => {
                make_room(names, MOST_NAMES, |known| known.used);
                let new = Tracked::new(name.into(), now);
                names.entry(new.text.clone()).or_insert(new)
            }
        };
        let before = (known.name.version, known.name.dial());
        known.note_use(&self.given, now);
        if urgency.is_some_and(|urgency| known.is_due(urgency, now)) {
            (known.asked, known.lookup) = (Some(now), self.start_lookup(known.text.clone()));
        }
        let result = act(known);
        let is_stale = std::mem::take(&mut known.name.has_stale_clients);
        if is_stale || (known.name.version, known.name.dial()) != before {
            // Dropping a client closes its connections, once their requests have ended.
            let is_needed =
                |dial| known.name.needs(dial) && !(is_stale && matches!(dial, Dial::First(_)));
            clients.retain(|lane, _| lane.name != known.text || is_needed(lane.dial));
        }
        Some(result)
    }

    /// Runs one lookup in a task that ends with it, so that no request waits for it.
    fn start_lookup(self: &Arc<Self>, name: Arc<str>) -> Option<Lookup> {
        let (names, look_up) = (Arc::downgrade(self), self.look_up.clone());
        let (running, ended) = watch::channel(());
        let lookup = async move {
            let _running = running;
            let answer = look_up(&name).await.ok()?;
            (names.upgrade()?).visit(&name, false, None, |known| known.note_lookup(answer))
        };
        let task = tokio::runtime::Handle::try_current()
            .ok()?
            .spawn(lookup)
            .abort_handle();
        Some(Lookup { task, ended })
    }
}

impl Tracked {
    fn new(text: Arc<str>, used: Instant) -> Self {
        Self {
            name: Name::default(),
            text,
            used,
            asked: None,
            lookup: None,
            given: (0, false),
        }
    }

    fn note_use(&mut self, given: &GivenAddresses, now: Instant) {
        if self.given.0 != given.edition() {
            let (edition, list) = (given.edition(), given.get(&self.text));
            self.given = (edition, list.is_some());
            list.into_iter()
                .for_each(|list| self.name.note_answer(list, true));
        }
        if !self.given.1 && after(self.used, MEMORY) <= now {
            self.name.forget_answer();
        }
        self.used = now;
    }

    fn is_due(&self, urgency: Urgency, now: Instant) -> bool {
        let has_passed = |gap| self.asked.is_none_or(|asked| after(asked, gap) <= now);
        let is_running = || (self.lookup.as_ref()).is_some_and(|lookup| !lookup.task.is_finished());
        let fresh = match urgency {
            Urgency::Usual => FRESH,
            Urgency::Trouble => FRESH_IN_TROUBLE,
            Urgency::Connecting => Duration::ZERO,
        };
        !self.given.1 && has_passed(fresh) && (!is_running() || has_passed(LONGEST_LOOKUP))
    }

    /// An empty answer is more often a fault of DNS than the truth, so the last good one stays.
    fn note_lookup(&mut self, answer: Vec<SocketAddr>) {
        if !self.given.1 && !answer.is_empty() {
            self.name.note_answer(answer, false);
        }
    }
}

impl Drop for Lookup {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        // The health of an address that a route has chosen is the route's to keep.
        if self.has_failed == Some(false) && matches!(self.dial, Some(Dial::Only(_))) {
            return;
        }
        let now = self.names.clock.now();
        let result = match self.has_failed {
            Some(false) => Fate::Answered,
            None if now < after(self.began, TIMED_OUT) => Fate::Dropped,
            _ => Fate::Failed,
        };
        let note =
            |known: &mut Tracked| known.name.note_result((self.dial, self.peer), result, now);
        let urgency = (result != Fate::Answered).then_some(Urgency::Trouble);
        self.names.visit(&self.name, false, urgency, note);
    }
}

/// If `map` has the `most` entries, drops the quarter that was `used` longest ago.
fn make_room<K, V>(map: &mut HashMap<K, V>, most: usize, used: fn(&V) -> Instant) {
    if map.len() >= most {
        let mut times: Vec<_> = map.values().map(used).collect();
        let oldest_kept = *times.select_nth_unstable(most / 4).1;
        map.retain(|_, value| used(value) > oldest_kept);
    }
}
