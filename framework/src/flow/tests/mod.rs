//! The backlog, its lanes and the scheduler together, with the test as workers, broker and clock.

mod control;
mod dispatch;
mod random;
mod returns;

use std::time::Duration;

use tokio::time::Instant;

use super::backlog::{Backlog, Destination};
use super::lanes::LaneId;
use super::memory::{Account, Budget};
use super::scheduler::{Call, EpochId, Permit, Scheduler};
use crate::config::{Config, Declared, GroupPlan};
use crate::outcome::{Outcome, Verdict, Verdicts};
use crate::{Message, MessageQueue};

const SINGLE: usize = 0;
const BATCHED: usize = 1;
const DONE: Verdict = Verdict::Returned(Outcome::Done);

struct Rig {
    plan: GroupPlan,
    scheduler: Scheduler,
    queues: Vec<(EpochId, Backlog)>,
    account: Account,
    now: Instant,
}

impl Rig {
    /// A group with these settings, and two handlers. The second takes batches of three.
    fn new(settings: &str, queues: usize) -> Self {
        let text = format!(
            "client.name_servers = ['ns:9876']\n[groups.g]\nhandlers = ['one', 'many']\n{settings}"
        );
        let one = Declared { name: "one", topic: "t", tag: Some("a"), ..Declared::default() };
        let batched = Declared { takes_batch: true, batch_size: Some(3), ..one.clone() };
        let many = Declared { name: "many", tag: Some("b"), ..batched };
        let config = Config::from_toml(text).unwrap();
        let plan = config.resolve(&[&one, &many], &[], Vec::new()).unwrap().groups.remove(0);
        let mut scheduler = Scheduler::new(&plan);
        let begin = |id| {
            let epoch = scheduler.begin(queue(id), Permit::Always);
            (epoch, Backlog::new(&plan, epoch, 0))
        };
        let queues = (0..queues).map(begin).collect();
        let account = Budget::new(1 << 20).add_group().open();
        Self { plan, scheduler, queues, account, now: Instant::now() }
    }

    /// Receives one message, whose body is its queue's number.
    fn receive(&mut self, queue: usize, offset: u64, destination: Destination) {
        let message = Message::builder("t").body([queue as u8]).offset(offset).build();
        let (messages, charge) = ([(message, destination)].into_iter(), self.account.force(1));
        self.queues[queue].1.receive(messages, 1, charge, self.now);
    }

    /// What the queue's actor does at each wake.
    fn step(&mut self, queue: usize) {
        let (epoch, backlog) = &mut self.queues[queue];
        for completion in self.scheduler.collect(*epoch) {
            backlog.complete(completion, self.now, |_, _, _| ());
        }
        backlog.tick(self.now);
        backlog.dispatch(&mut self.scheduler, self.now);
    }

    fn start(&mut self) -> Option<Call> {
        let mut call = Call::default();
        self.scheduler.start(&mut call, self.now).then_some(call)
    }

    fn finish(&mut self, mut call: Call, verdicts: Vec<Verdict>) -> bool {
        self.scheduler.finish(
            &mut call,
            Verdicts::Each(verdicts),
            self.now..self.now + Duration::from_millis(1),
        )
    }
}

fn queue(id: usize) -> MessageQueue {
    MessageQueue::new("t", "a", id as u32)
}

fn to(handler: usize, lane: LaneId) -> Destination {
    Destination::Handler { handler, lane }
}

/// One queue that has received a message for each of `lanes`.
fn filled(settings: &str, handler: usize, lanes: impl IntoIterator<Item = LaneId>) -> Rig {
    let mut rig = Rig::new(settings, 1);
    for (offset, lane) in (0..).zip(lanes) {
        rig.receive(0, offset, to(handler, lane));
    }
    rig.step(0);
    rig
}

fn offsets(call: &Call) -> Vec<u64> {
    call.messages.iter().map(Message::offset).collect()
}

/// Finishes calls until none can start, and gives their offsets.
fn work(rig: &mut Rig) -> Vec<u64> {
    let mut handled = Vec::new();
    rig.step(0);
    while let Some(call) = rig.start() {
        handled.extend(offsets(&call));
        rig.finish(call, vec![DONE; 3]);
        rig.step(0);
    }
    handled
}
