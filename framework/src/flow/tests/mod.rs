//! The backlog, its lanes and the scheduler together, with the test as workers, broker and clock.

mod control;
mod dispatch;
mod dropping;
mod hand_backs;
mod random;
mod runs;

use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::backlog::{Backlog, Read, Received};
use super::dispatch::{Destination, Dispatch, LaneId};
use super::memory::{Account, Budget};
use super::scheduler::{Call, EpochId, Permit, Scheduler};
use crate::config::{AppCode, Config, Declared, GroupPlan};
use crate::outcome::{Outcome, Verdict, Verdicts};
use crate::{Message, MessageQueue};

const SINGLE: usize = 0;
const BATCHED: usize = 1;
const BODY: usize = 4096;
const DONE: Verdict = Verdict::Returned(Outcome::Done);

struct Rig {
    plan: GroupPlan,
    scheduler: Scheduler,
    queues: Vec<(EpochId, Backlog)>,
    /// No call is made from this offset on.
    ceiling: u64,
    budget: Budget,
    account: Account,
    now: Instant,
}

impl Rig {
    /// A group with these settings, and two handlers. The second takes batches of three.
    fn new(settings: &str, queues: usize) -> Self {
        let text = format!(
            "client.name_servers = ['ns:9876']\n[groups.g]\nhandlers = ['one', 'many']\n{settings}"
        );
        let one = Declared { tag: Some("a".into()), ..Declared::named("one", "t") };
        let batched = Declared { takes_batch: true, batch_size: Some(3), ..one.clone() };
        let many = Declared { name: "many".into(), tag: Some("b".into()), ..batched };
        let config = Config::from_toml(text).unwrap();
        let code = AppCode { handlers: vec![one, many], ..AppCode::default() };
        let plan = config.resolve(&code, Vec::new()).unwrap().groups.remove(0);
        let (scheduler, budget) = (Scheduler::new(&plan, 1), Budget::new(1 << 16));
        let account = budget.add_group().open();
        let mut rig = Self {
            plan,
            scheduler,
            queues: Vec::new(),
            ceiling: u64::MAX,
            budget,
            account,
            now: Instant::now(),
        };
        rig.queues = (0..queues).map(|queue| rig.begin(queue, 0)).collect();
        rig
    }

    fn begin(&mut self, id: usize, start: u64) -> (EpochId, Backlog) {
        let (epoch, account) =
            (self.scheduler.begin(queue(id), Permit::Always), self.account.clone());
        (epoch, Backlog::new(&self.plan, [SINGLE, BATCHED], epoch, account, start, self.now))
    }

    fn backlog(&mut self) -> &mut Backlog {
        &mut self.queues[0].1
    }

    fn dispatch(&mut self) -> &mut Dispatch {
        &mut self.backlog().dispatch
    }

    /// Receives one message, whose body is its queue's number.
    fn receive(&mut self, queue: usize, offset: u64, destination: Destination) {
        let offsets = self.queues[queue].1.frontier()..offset + 1;
        self.read(queue, Read::First, offsets, vec![(message(queue, offset), destination)]);
    }

    fn read(
        &mut self,
        queue: usize,
        read: Read,
        offsets: Range<u64>,
        routed: Vec<(Message, Destination)>,
    ) {
        let charge = self.account.force(routed.len() * BODY);
        let (messages, destinations): (Vec<_>, Vec<_>) = routed.into_iter().unzip();
        let messages = Message::in_one_reply(messages);
        let (reply, mut destinations) =
            (Received { read, offsets, messages, charge }, destinations.into_iter());
        self.queues[queue].1.receive(reply, |_| destinations.next(), |_, _| true, self.now);
    }

    /// What the queue's actor does at each wake.
    fn step(&mut self, queue: usize) {
        let (_, backlog) = &mut self.queues[queue];
        for completion in backlog.dispatch.collect(&mut self.scheduler, self.now) {
            backlog.dispatch.complete(completion, self.now, |_, _, _, _| ());
        }
        backlog.dispatch.conclude_giving_up(|_, _, _, _| ());
        backlog.tick(self.now);
        backlog.dispatch.hand_out(&mut self.scheduler, self.ceiling, self.now);
    }

    fn start(&mut self) -> Option<Call> {
        let mut call = Call::default();
        self.scheduler.start(&mut call, self.now).then_some(call)
    }

    fn finish(&mut self, mut call: Call, verdicts: Vec<Verdict>) -> bool {
        self.scheduler.finish(
            &mut call,
            &Verdicts::Each(verdicts),
            self.now..self.now + Duration::from_millis(1),
        )
    }
}

fn queue(id: usize) -> MessageQueue {
    MessageQueue::new("t", "a", id as u32)
}

fn message(queue: usize, offset: u64) -> Message {
    Message::builder("t").body(vec![queue as u8; BODY]).offset(offset).build()
}

fn to(handler: usize, lane: LaneId) -> Destination {
    Destination { handler: Some(handler), lane, defect: None }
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
