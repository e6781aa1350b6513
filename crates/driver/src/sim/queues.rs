//! Simulated streams and events, with vector clocks that tell ordered from unordered access.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::thread::{self, ThreadId};

use super::Effect;
use crate::{DevicePtr, EventHandle, StreamHandle};

/// For each stream id, how many of its operations come before this point.
pub type Clock = BTreeMap<u64, u64>;

const LEGACY_ID: u64 = 1;
const FIRST_HANDLE: usize = 0x100;

#[derive(Default)]
struct Queue {
    clock: Clock,
    done: u64,
    stalls: usize,
    waiting: VecDeque<(Clock, Box<dyn FnOnce() + Send>)>,
}

/// An access that the host has not yet seen complete.
struct Access {
    range: Range<DevicePtr>,
    writes: bool,
    stream: u64,
    tick: u64,
}

#[derive(Default)]
pub struct Queues {
    queues: BTreeMap<u64, Queue>,
    handles: BTreeMap<usize, u64>,
    per_thread: HashMap<ThreadId, u64>,
    events: BTreeMap<usize, Clock>,
    names_given: u64,
    /// What the host knows to be complete.
    host: Clock,
    accesses: Vec<Access>,
}

fn join(clock: &mut Clock, other: &Clock) {
    for (&stream, &tick) in other {
        let mine = clock.entry(stream).or_default();
        *mine = tick.max(*mine);
    }
}

fn overlap(a: &Range<DevicePtr>, b: &Range<DevicePtr>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Access {
    fn precedes(&self, clock: &Clock) -> bool {
        clock.get(&self.stream).is_some_and(|&tick| tick >= self.tick)
    }
}

impl Effect {
    pub(super) fn none() -> Self {
        Self { reads: Vec::new(), writes: Vec::new(), run: Box::new(|| {}) }
    }
}

impl Queues {
    fn fresh_name(&mut self) -> u64 {
        self.names_given += 1;
        LEGACY_ID + self.names_given
    }

    /// Like CUDA, gives the handle of a destroyed stream out again.
    pub fn create_stream(&mut self) -> StreamHandle {
        let mut handle = FIRST_HANDLE;
        while self.handles.contains_key(&handle) {
            handle += 1;
        }
        let id = self.fresh_name();
        self.handles.insert(handle, id);
        StreamHandle(handle)
    }

    pub fn destroy_stream(&mut self, stream: StreamHandle) -> Result<(), String> {
        self.handles.remove(&stream.0).map(drop).ok_or_else(|| format!("dead {stream:?}"))
    }

    pub fn id(&mut self, stream: StreamHandle) -> Result<u64, String> {
        match stream {
            StreamHandle(0) | StreamHandle::LEGACY => Ok(LEGACY_ID),
            StreamHandle::PER_THREAD => {
                let fresh = self.fresh_name();
                Ok(*self.per_thread.entry(thread::current().id()).or_insert(fresh))
            }
            _ => self.handles.get(&stream.0).copied().ok_or_else(|| format!("dead {stream:?}")),
        }
    }

    pub fn create_event(&mut self) -> EventHandle {
        let handle = self.fresh_name() as usize;
        self.events.insert(handle, Clock::new());
        EventHandle(handle)
    }

    pub fn destroy_event(&mut self, event: EventHandle) -> Result<(), String> {
        self.events.remove(&event.0).map(drop).ok_or_else(|| format!("dead {event:?}"))
    }

    pub fn event(&mut self, event: EventHandle) -> Result<&mut Clock, String> {
        self.events.get_mut(&event.0).ok_or_else(|| format!("dead {event:?}"))
    }

    /// Everything that the next operation on a stream comes after.
    pub fn tail(&self, id: u64) -> Clock {
        let is_default =
            |id: u64| id == LEGACY_ID || self.per_thread.values().any(|&own| own == id);
        let mut clock = Clock::new();
        for (&other, queue) in &self.queues {
            let implicit =
                (id == LEGACY_ID || other == LEGACY_ID) && is_default(id) && is_default(other);
            if other == id || implicit {
                join(&mut clock, &queue.clock);
            }
        }
        clock
    }

    pub fn everything(&self) -> Clock {
        let mut clock = Clock::new();
        self.queues.values().for_each(|queue| join(&mut clock, &queue.clock));
        clock
    }

    /// Queues an operation behind `after`, unless it would race with an earlier one.
    pub fn enqueue(&mut self, id: u64, after: &Clock, effect: Effect) -> Result<(), String> {
        let mut clock = self.tail(id);
        join(&mut clock, after);
        let tick = clock.get(&id).copied().unwrap_or(0) + 1;
        let touched = (effect.reads.into_iter().map(|range| (range, false)))
            .chain(effect.writes.into_iter().map(|range| (range, true)));
        let touched: Vec<_> =
            touched.map(|(range, writes)| Access { range, writes, stream: id, tick }).collect();
        for new in &touched {
            let races = |old: &&Access| {
                overlap(&old.range, &new.range)
                    && (old.writes || new.writes)
                    && !old.precedes(&clock)
            };
            if let Some(old) = self.accesses.iter().find(races) {
                return Err(format!(
                    "unordered use of {:#x?} on streams {} and {id}",
                    old.range, old.stream
                ));
            }
        }
        for new in touched {
            let covers =
                |old: &Access| new.range.start <= old.range.start && old.range.end <= new.range.end;
            self.accesses.retain(|old| !(new.writes && covers(old)));
            self.accesses.push(new);
        }
        let queue = self.queues.entry(id).or_default();
        queue.waiting.push_back((clock.clone(), effect.run));
        clock.insert(id, tick);
        queue.clock = clock;
        self.run_what_is_ready();
        Ok(())
    }

    fn has_run(&self, clock: &Clock) -> bool {
        clock.iter().all(|(id, &tick)| self.queues[id].done >= tick)
    }

    /// Whether `clock` has been reached. If so, the host now knows it.
    pub fn observe(&mut self, clock: &Clock) -> bool {
        let reached = self.has_run(clock);
        if reached {
            join(&mut self.host, clock);
            self.accesses.retain(|access| !access.precedes(&self.host));
        }
        reached
    }

    /// Whether work that the host has not waited for touches `range`.
    pub fn may_be_using(&self, range: &Range<DevicePtr>) -> bool {
        self.accesses.iter().any(|access| overlap(&access.range, range))
    }

    pub fn stall(&mut self, id: u64) {
        self.queues.entry(id).or_default().stalls += 1;
        self.enqueue(id, &Clock::new(), Effect::none()).expect("touches nothing");
    }

    pub fn release(&mut self, id: u64) {
        self.queues.entry(id).or_default().stalls -= 1;
        self.run_what_is_ready();
    }

    fn run_what_is_ready(&mut self) {
        loop {
            let is_ready = |queue: &Queue| {
                queue.stalls == 0
                    && queue.waiting.front().is_some_and(|(after, _)| self.has_run(after))
            };
            let Some((&id, _)) = self.queues.iter().find(|(_, queue)| is_ready(queue)) else {
                return;
            };
            let queue = self.queues.entry(id).or_default();
            if let Some((_, run)) = queue.waiting.pop_front() {
                run();
                queue.done += 1;
            }
        }
    }

    pub fn leaks(&self) -> impl Iterator<Item = String> {
        let streams = self.handles.keys().map(|handle| format!("stream {handle:#x}"));
        streams.chain(self.events.keys().map(|handle| format!("event {handle}")))
    }
}
