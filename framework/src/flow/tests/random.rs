//! Random traffic, verdicts, suspensions and drains, judged by a model of what is still open.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use proptest::prelude::*;

use super::*;
use crate::config::Order;

const QUEUES: usize = 2;

#[derive(Default)]
struct Model {
    next: u64,
    /// The lanes of the messages that are owed a call.
    open: BTreeMap<u64, LaneId>,
    /// Messages that the broker has yet to take.
    leaving: BTreeSet<u64>,
    finished: BTreeSet<u64>,
    draining: bool,
}

struct World {
    rig: Rig,
    rng: Rng,
    models: [Model; QUEUES],
    calls: Vec<Call>,
}

fn place(message: &Message) -> (usize, u64) {
    (message.body()[0].into(), message.offset())
}

impl World {
    fn is_ordered(&self) -> bool {
        self.rig.plan.order != Order::None
    }

    fn receive(&mut self, queue: usize) {
        let (model, rng) = (&mut self.models[queue], &mut self.rng);
        // Filters leave gaps.
        let offset = model.next + rng.u64(..2);
        model.next = offset + 1;
        let lane = if self.rig.plan.order == Order::Key { rng.u64(..4) } else { 0 };
        let destination = if rng.u8(..20) == 0 {
            model.leaving.insert(offset);
            Destination::Nowhere("broken".into())
        } else {
            model.open.insert(offset, lane);
            to(rng.usize(..3).min(BATCHED), lane)
        };
        self.rig.receive(queue, offset, destination);
    }

    fn start(&mut self) {
        let Some(call) = self.rig.start() else { return };
        let places = Vec::from_iter(call.messages.iter().map(place));
        let running = Vec::from_iter(self.calls.iter().flat_map(|call| &call.messages).map(place));
        for (index, (queue, offset)) in places.iter().copied().enumerate() {
            let open = &self.models[queue].open;
            let lane = open.get(&offset).expect("a call for a message that is not open");
            assert!(!running.contains(&(queue, offset)), "{offset} runs twice");
            for (earlier, _) in open.range(..offset).filter(|(_, other)| *other == lane) {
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
        for (queue, offset) in call.messages.iter().map(place) {
            let model = &mut self.models[queue];
            let lane = (queue, model.open[&offset]);
            let (verdict, fate) = match self.rng.u8(..10) {
                0 if faults => (Verdict::Interrupted, None),
                1 if faults => (Verdict::Undecodable("no".into()), Some(&mut model.leaving)),
                2 if faults => {
                    let retry = Outcome::retry_after(Duration::from_millis(self.rng.u64(..900)));
                    (Verdict::Returned(retry), (!ordered).then_some(&mut model.leaving))
                }
                _ => (DONE, Some(&mut model.finished)),
            };
            match fate.filter(|_| !ordered || !failed.contains(&lane)) {
                Some(fate) => assert!(model.open.remove(&offset).is_some() && fate.insert(offset)),
                None => drop(failed.insert(lane)),
            }
            verdicts.push(verdict);
        }
        self.rig.finish(call, verdicts);
    }

    fn send_back(&mut self, queue: usize) {
        let (backlog, model) = (&mut self.rig.queues[queue].1, &mut self.models[queue]);
        let Some(send_back) = backlog.next_send_back() else { return };
        let offset = send_back.message.offset();
        assert!(model.leaving.remove(&offset) && model.finished.insert(offset));
        backlog.sent_back(offset);
    }

    fn step(&mut self, queue: usize) {
        self.rig.step(queue);
        let model = &self.models[queue];
        let unfinished = model.open.keys().chain(&model.leaving).min();
        let committable = self.rig.queues[queue].1.window().committable();
        assert_eq!(committable, *unfinished.unwrap_or(&model.next));
    }

    fn act(&mut self) {
        let queue = self.rng.usize(..QUEUES);
        let (epoch, backlog) = &mut self.rig.queues[queue];
        match self.rng.u8(..200) {
            0 => {
                self.models[queue].draining = true;
                backlog.drain(&mut self.rig.scheduler, self.rig.now);
            }
            1..4 => self.rig.scheduler.set_permit(*epoch, Permit::Suspended),
            4..16 => self.rig.scheduler.set_permit(*epoch, Permit::Always),
            16..30 => self.rig.now += Duration::from_millis(self.rng.u64(..700)),
            30..70 if !self.models[queue].draining => self.receive(queue),
            70..110 => self.start(),
            110..140 => self.finish(true),
            140..150 => self.send_back(queue),
            _ => self.step(queue),
        }
    }

    /// Without further faults, everything must come to an end.
    fn settle(&mut self) {
        for (epoch, _) in &self.rig.queues {
            self.rig.scheduler.set_permit(*epoch, Permit::Always);
        }
        let is_busy = |(_, backlog): &(_, Backlog)| backlog.window().len() > 0;
        for round in 0.. {
            assert!(round < 2000, "stalled");
            self.start();
            self.finish(false);
            self.rig.now += Duration::from_millis(300);
            for queue in 0..QUEUES {
                self.send_back(queue);
                self.step(queue);
            }
            if !self.rig.queues.iter().any(is_busy) {
                return;
            }
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_message_finishes_once_and_in_order_whatever_happens(
        order in prop::sample::select(&["none", "key", "queue"][..]),
        concurrency in 1..6,
        drain_seconds in 1..9,
        actions in 0..600,
        seed: u64,
    ) {
        let settings = format!(
            "order = '{order}'\nconcurrency = {concurrency}\ndrain_timeout = '{drain_seconds}s'"
        );
        let (rig, rng) = (Rig::new(&settings, QUEUES), Rng::with_seed(seed));
        let mut world = World { rig, rng, models: Default::default(), calls: Vec::new() };
        (0..actions).for_each(|_| world.act());
        world.settle();

        for ((_, backlog), model) in world.rig.queues.iter().zip(&world.models) {
            prop_assert!(backlog.is_drained(&BTreeSet::new()) && backlog.next_due().is_none());
            prop_assert!(model.draining || (model.open.is_empty() && model.leaving.is_empty()));
            let committable = backlog.window().committable();
            prop_assert!(model.finished.last() < Some(&committable), "a hand-over would repeat");
        }
        prop_assert!(world.rig.scheduler.is_unloaded());
        prop_assert_eq!(world.rig.account.used(), 0);
    }
}
