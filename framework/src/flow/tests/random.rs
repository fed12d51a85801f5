//! Random traffic, verdicts, pauses, skips, memory pressure and hand-overs, judged by a model of the log.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use proptest::prelude::*;

use super::*;
use crate::config::Order;
use crate::flow::backlog::Pressure;
use crate::flow::dispatch::HandBack;
use crate::flow::fate::{Action, State};
use crate::flow::gaps::{Binding, Gaps};
use crate::message::{KeyFunction, OrderKey};
use crate::outcome::Purpose;

const QUEUES: usize = 2;

#[derive(Default)]
struct Model {
    end: u64,
    /// The handler and the lane of each message. One without a handler is damaged.
    log: BTreeMap<u64, (Option<usize>, LaneId)>,
    /// The messages that are owed a call.
    open: BTreeSet<u64>,
    /// Those that a broker has yet to take.
    leaving: BTreeSet<u64>,
    /// Open messages whose last call has failed, so that the breaker decides whether they leave.
    failed: BTreeSet<u64>,
    /// Those that an operator has skipped during their call.
    skipping: BTreeSet<u64>,
}

struct World {
    rig: Rig,
    rng: Rng,
    models: [Model; QUEUES],
    calls: Vec<Call>,
    is_outage: bool,
    /// How many of four messages are like the one before them.
    steadiness: u8,
}

fn place(message: &Message) -> (usize, u64) {
    (message.body()[0].into(), message.offset())
}

impl World {
    fn is_ordered(&self) -> bool {
        self.rig.plan.order != Order::None
    }

    fn send(&mut self, queue: usize) {
        let (model, rng) = (&mut self.models[queue], &mut self.rng);
        // Filters leave gaps. Without those and with one handler, the messages form runs.
        let last = model.log.last_key_value().and_then(|(_, (handler, _))| *handler);
        let goes_on = last.filter(|_| rng.u8(..4) < self.steadiness);
        let offset = model.end + if goes_on.is_some() { 0 } else { rng.u64(..2) };
        model.end = offset + 1;
        let lane = if self.rig.plan.order == Order::Key { rng.u64(..6) } else { 0 };
        let handler = goes_on.or_else(|| (rng.u8(..20) > 0).then(|| rng.usize(..3).min(BATCHED)));
        if handler.is_some() { &mut model.open } else { &mut model.leaving }.insert(offset);
        model.log.insert(offset, (handler, lane));
    }

    fn read(&mut self, queue: usize, read: Read) {
        let (backlog, model) = (&self.rig.queues[queue].1, &self.models[queue]);
        let (start, end) = match (read, backlog.wanted_again(0, u64::MAX)) {
            (Read::First, _) => (backlog.frontier(), model.end),
            (Read::Second, Some(wanted)) => (wanted.start, backlog.frontier()),
            (Read::Second, None) => return,
        };
        let offsets = start..end.min(start + self.rng.u64(1..16));
        let routed = model.log.range(offsets.clone()).map(|(offset, &(handler, lane))| {
            let defect = handler.is_none().then(|| "broken".into());
            // A faulty key function must lose nothing either.
            let is_faulty = read == Read::Second && self.rig.plan.order_key.property().is_none();
            let lane = if is_faulty { (lane + offset) % 6 } else { lane };
            (message(queue, *offset), Destination { handler, lane, defect })
        });
        self.rig.read(queue, read, offsets, routed.collect());
    }

    fn start(&mut self) {
        let Some(call) = self.rig.start() else { return };
        let places = Vec::from_iter(call.messages.iter().map(place));
        let running = Vec::from_iter(self.calls.iter().flat_map(|call| &call.messages).map(place));
        for (index, (queue, offset)) in places.iter().copied().enumerate() {
            let Model { log, open, .. } = &self.models[queue];
            assert!(open.contains(&offset), "{offset} repeats");
            assert!(!running.contains(&(queue, offset)), "{offset} runs twice");
            for earlier in open.range(..offset).filter(|other| log[other].1 == log[&offset].1) {
                let leads = places[..index].contains(&(queue, *earlier));
                assert!(leads || !self.is_ordered(), "{offset} passed {earlier}");
            }
        }
        self.calls.push(call);
        assert!(self.calls.len() <= self.rig.plan.concurrency.max);
    }

    fn finish(&mut self, faults: bool) {
        if self.calls.is_empty() {
            return;
        }
        let call = self.calls.swap_remove(self.rng.usize(..self.calls.len()));
        let (ordered, mut failed, mut verdicts) = (self.is_ordered(), BTreeSet::new(), Vec::new());
        self.is_outage ^= faults && self.rng.u8(..30) == 0;
        let mut is_cut = false;
        for (queue, offset) in call.messages.iter().map(place) {
            let model = &mut self.models[queue];
            model.failed.remove(&offset);
            let lane = (queue, model.log[&offset].1);
            // Whether it leaves, unless it stays open.
            let (verdict, leaves) = match self.rng.u8(..10) {
                _ if is_cut => (Verdict::Interrupted, None),
                0 if faults => (Verdict::Interrupted, None),
                1 if faults => (Verdict::Damaged("no".into()), Some(true)),
                roll if faults && (roll == 4 || self.is_outage) => {
                    model.failed.insert(offset);
                    is_cut = ordered;
                    (Verdict::Undecodable("no".into()), None)
                }
                2..4 if faults => {
                    let retry = Outcome::retry_after(Duration::from_millis(self.rng.u64(..9000)));
                    (Verdict::Returned(retry), (!ordered).then_some(true))
                }
                _ => (DONE, Some(false)),
            };
            let leaves =
                if model.skipping.remove(&offset) { Some(verdict != DONE) } else { leaves };
            match leaves.filter(|_| !ordered || !failed.contains(&lane)) {
                Some(leaves) => {
                    model.open.remove(&offset);
                    model.leaving.extend(leaves.then_some(offset));
                }
                None => drop(failed.insert(lane)),
            }
            verdicts.push(verdict);
        }
        self.rig.finish(call, verdicts);
    }

    fn hand_back(&mut self, queue: usize) {
        let (dispatch, model) = (&mut self.rig.queues[queue].1.dispatch, &mut self.models[queue]);
        let Some(HandBack { ticket, purpose, .. }) = dispatch.next_hand_back() else { return };
        let has_failed = model.failed.remove(&ticket) && model.open.remove(&ticket);
        assert!(has_failed || model.leaving.remove(&ticket), "{ticket} is handed back twice");
        match purpose {
            Purpose::Retry(delay) if self.rng.bool() => {
                model.open.insert(ticket);
                dispatch.keep(ticket, self.rig.now + delay);
            }
            _ => dispatch.handed_back(ticket),
        }
    }

    fn step(&mut self, queue: usize) {
        self.rig.step(queue);
        let Model { open, leaving, end, .. } = &self.models[queue];
        let unfinished = open.iter().chain(leaving).min().unwrap_or(end);
        assert!(self.rig.queues[queue].1.lowest() <= *unfinished, "{unfinished} is skipped");
    }

    /// Checks what an operator is told of some message, and skips or retries it if that is allowed.
    fn intervene(&mut self, queue: usize) {
        self.step(queue);
        let (model, Rig { queues, scheduler, now, .. }) = (&mut self.models[queue], &mut self.rig);
        let backlog = &mut queues[queue].1;
        let near = backlog.lowest().saturating_sub(1) + self.rng.u64(..8);
        let Some((&offset, &(handler, lane))) = model.log.range(near..).next() else { return };
        let fate =
            backlog.fate(offset, &Destination { handler, lane, defect: None }, scheduler, *now);
        let is_unfinished = model.open.contains(&offset) || model.leaving.contains(&offset);
        assert_eq!(matches!(fate.state, State::Done | State::Dead), !is_unfinished, "{fate:?}");
        // A breaker that has just opened has taken back messages that still count as running.
        let is_running =
            self.calls.iter().flat_map(|it| &it.messages).any(|it| place(it) == (queue, offset));
        assert!(!is_running || fate.state == State::Running, "{fate:?}");
        if fate.allows(&Action::Retry) && self.rng.bool() {
            backlog.dispatch.make_due(offset, *now);
        } else if fate.allows(&Action::Skip(String::new())) {
            backlog.dispatch.restore_body(&message(queue, offset));
            backlog.skip(offset, String::new(), scheduler);
            match is_running {
                true => model.skipping.insert(offset),
                false => model.open.remove(&offset) && model.leaving.insert(offset),
            };
        }
    }

    /// Drains every queue, and has a new backlog take each over from its record.
    fn hand_over(&mut self) {
        self.rig.ceiling = 0;
        self.rig.queues.iter().for_each(|(epoch, _)| self.rig.scheduler.withdraw(*epoch));
        while !self.calls.is_empty() {
            self.finish(true);
        }
        for queue in 0..QUEUES {
            self.step(queue);
            while self.rig.queues[queue].1.dispatch.unsent() > 0 {
                self.hand_back(queue);
            }
            let (epoch, old) = &self.rig.queues[queue];
            let (gaps, binding) = (old.gaps(), Binding { settings: 0, offset: old.lowest() });
            let record = old.has_gaps().then(|| gaps.to_record(binding, gaps.top(), [0; 2]));
            self.rig.scheduler.end(*epoch, self.rig.now);
            self.rig.queues[queue] = self.rig.begin(queue, binding.offset);
            // A deploy can change a computed key in any way.
            if self.rig.plan.order_key.property().is_none() {
                self.models[queue].log.values_mut().for_each(|it| it.1 = self.rng.u64(..6));
            }
            if let Some(record) = record {
                self.rig.queues[queue].1.inherit(&Gaps::from_record(&record, binding).unwrap().0);
            }
        }
        self.rig.ceiling = u64::MAX;
    }

    fn act(&mut self) {
        let queue = self.rng.usize(..QUEUES);
        let (epoch, backlog) = &mut self.rig.queues[queue];
        match self.rng.u8(..) {
            0..3 => self.hand_over(),
            3..6 => self.rig.scheduler.set_permit(*epoch, Permit::Suspended),
            6..20 => self.rig.scheduler.set_permit(*epoch, Permit::Always),
            20..35 => self.rig.now += Duration::from_millis(self.rng.u64(..1500)),
            35..50 => {
                let [others_wait, lacks_work, keeps_slots_idle, paused, calls_may_last] =
                    [2, 2, 5, 5, 2].map(|odds| self.rng.u8(..odds) == 0);
                let pressure =
                    Pressure { others_wait, lacks_work, keeps_slots_idle, paused, calls_may_last };
                let limit = self.rng.usize(..1 << 16);
                backlog.free_memory(pressure, || limit, self.rig.now);
            }
            50..100 => self.send(queue),
            100..115 => self.read(queue, Read::First),
            115..130 => self.read(queue, Read::Second),
            130..170 => self.start(),
            170..200 => self.finish(true),
            200..210 => self.hand_back(queue),
            210..216 => self.intervene(queue),
            _ => self.step(queue),
        }
    }

    /// Without further faults, everything must come to an end.
    fn settle(&mut self) {
        for (epoch, _) in &self.rig.queues {
            self.rig.scheduler.set_permit(*epoch, Permit::Always);
        }
        for round in 0.. {
            assert!(round < 3000, "stalled");
            self.start();
            self.finish(false);
            self.rig.now += Duration::from_millis(300);
            for queue in 0..QUEUES {
                [Read::Second, Read::First].into_iter().for_each(|read| self.read(queue, read));
                self.hand_back(queue);
                self.step(queue);
            }
            if self
                .rig
                .queues
                .iter()
                .zip(&self.models)
                .all(|((_, it), model)| it.lowest() == model.end)
            {
                return;
            }
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_message_finishes_once_and_in_order_whatever_happens(
        order in prop::sample::select(&["none", "key", "key", "computed", "queue"][..]),
        concurrency in 1..6,
        steadiness in 0..4_u8,
        actions in 0..1200,
        seed: u64,
    ) {
        let named = order.replace("computed", "key");
        let settings = format!("order = '{named}'\nconcurrency = {concurrency}");
        let (mut rig, rng) = (Rig::new(&settings, QUEUES), Rng::with_seed(seed));
        if order == "computed" {
            rig.plan.order_key = OrderKey::Computed(KeyFunction(std::sync::Arc::new(|_| None)));
            for queue in 0..QUEUES {
                rig.scheduler.end(rig.queues[queue].0, rig.now);
                rig.queues[queue] = rig.begin(queue, 0);
            }
        }
        let mut world = World { rig, rng, models: Default::default(), calls: Vec::new(), is_outage: false, steadiness };
        (0..actions).for_each(|_| world.act());
        world.settle();

        prop_assert!(world.models.iter().all(|it| it.open.is_empty() && it.leaving.is_empty()));
        prop_assert!(world.rig.scheduler.is_unloaded());
        prop_assert_eq!(world.rig.account.used(), 0);
    }
}
