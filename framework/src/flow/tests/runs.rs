//! Messages that travel as one run, and how many are fetched ahead.

use std::task::Waker;

use super::*;
use crate::flow::scheduler::WakeAt;

const FAILED: Verdict = Verdict::Returned(Outcome::Retry);

impl Rig {
    fn receive_reply(&mut self, offsets: Range<u64>, handler: usize) {
        let routed = offsets.clone().map(|offset| (message(0, offset), to(handler, 0)));
        self.read(0, Read::First, offsets, routed.collect());
    }

    fn run_lengths(&mut self) -> Vec<u32> {
        self.dispatch().window().runs().map(|(_, _, length)| length).collect()
    }

    fn wanted_ahead(&self) -> Option<usize> {
        self.queues[0].1.wanted_ahead(&self.plan)
    }

    /// Makes so many calls, each of which takes this long.
    fn call(&mut self, calls: usize, took: Duration) {
        for _ in 0..calls {
            self.step(0);
            let mut call = self.start().unwrap();
            self.scheduler.finish(&mut call, &Verdicts::All(DONE), self.now..self.now + took);
        }
        self.step(0);
    }
}

#[test]
fn a_reply_stays_one_run_while_its_calls_succeed_in_order() {
    let mut rig = Rig::new("", 1);
    rig.receive_reply(0..8, SINGLE);
    rig.call(3, Duration::ZERO);
    assert_eq!((rig.run_lengths(), rig.backlog().lowest()), (vec![5], 3));
    assert_eq!(work(&mut rig), [3, 4, 5, 6, 7]);
    assert_eq!((rig.backlog().lowest(), rig.dispatch().in_flight()), (8, 0));
}

#[test]
fn one_message_of_a_run_can_fail_or_linger_and_holds_the_offset() {
    let mut rig = Rig::new("", 1);
    rig.receive_reply(0..6, SINGLE);
    rig.step(0);
    let mut calls = Vec::from_iter(std::iter::from_fn(|| rig.start()));
    let (_lingering, failing) = (calls.remove(4), calls.remove(2));
    rig.finish(failing, vec![FAILED]);
    calls.into_iter().for_each(|call| _ = rig.finish(call, vec![DONE]));
    rig.step(0);
    assert_eq!((rig.backlog().lowest(), rig.backlog().gaps().offsets), (2, vec![2, 4]));
    assert_eq!(rig.dispatch().next_hand_back().map(|it| it.message.offset()), Some(2));
    rig.dispatch().handed_back(2);
    assert_eq!(rig.backlog().lowest(), 4);
}

#[test]
fn a_handler_wants_what_it_has_lately_finished_and_never_less_than_a_few_replies() {
    let mut rig = Rig::new("concurrency = 1", 1);
    rig.receive_reply(0..100, SINGLE);
    rig.step(0);
    assert_eq!(rig.wanted_ahead(), None, "the other handler has nothing");
    rig.receive_reply(100..1000, BATCHED);
    rig.receive_reply(1000..2000, SINGLE);
    rig.step(0);
    assert_eq!(rig.wanted_ahead(), Some(0));

    rig.call(500, Duration::from_millis(1));
    assert!(rig.wanted_ahead().is_some_and(|wanted| wanted > 100));
    rig.now += Duration::from_secs(1);
    rig.step(0);
    let waiting = rig.dispatch().classes[BATCHED].waiting();
    assert_eq!(rig.wanted_ahead(), Some(256 - waiting));
}

#[test]
fn in_queue_order_the_next_batch_is_fetched_whole_while_a_call_runs() {
    let mut rig =
        Rig::new("order = 'queue'\n[handlers.many]\nbatch.size = 2000\nbatch.bytes = '1GiB'", 1);
    rig.receive_reply(0..2300, BATCHED);
    rig.step(0);
    assert_eq!(rig.start().map(|call| call.messages.len()), Some(2000));
    assert_eq!(rig.wanted_ahead(), Some(1700));
}

#[test]
fn the_line_has_a_limit_however_quick_the_calls_are() {
    let mut rig = Rig::new("", 0);
    rig.scheduler = Scheduler::new(&rig.plan, 8);
    rig.queues = vec![rig.begin(0, 0)];
    rig.receive_reply(0..200, SINGLE);
    rig.call(200, Duration::ZERO);
    (0..100).for_each(|reply| rig.receive_reply(200 + reply * 256..456 + reply * 256, SINGLE));
    rig.step(0);
    assert_eq!(rig.dispatch().in_flight(), 16 * 1024);
}

#[test]
fn a_slow_handler_gets_no_long_line_because_another_is_quick() {
    let mut rig = Rig::new("concurrency = 4", 1);
    rig.receive_reply(0..500, SINGLE);
    rig.call(100, Duration::from_micros(10));
    rig.receive_reply(500..1000, BATCHED);
    rig.step(0);
    let in_line = [SINGLE, BATCHED].map(|handler| rig.scheduler.in_line(rig.queues[0].0, handler));
    assert_eq!(in_line, [400, 2 * 4 * 3]);
}

#[test]
fn slow_successes_wake_their_queue_only_when_the_line_is_down_to_one_round() {
    let mut rig = Rig::new("concurrency = 4", 1);
    rig.receive_reply(0..100, SINGLE);
    rig.step(0);
    rig.scheduler.watch(rig.queues[0].0, Waker::noop(), WakeAt::SuccessesAndShortLine(1));
    let wakes = [(); 4].map(|()| {
        let call = rig.start().unwrap();
        rig.finish(call, vec![DONE]);
        rig.scheduler.wakers.len()
    });
    assert_eq!(wakes, [0, 0, 0, 1]);
}
