//! Messages that give their memory back while they wait, and what the next owner is told.

use super::*;
use crate::flow::backlog::Pressure;
use crate::flow::gaps::Gaps;

const NONE: Pressure = Pressure {
    others_wait: false,
    lacks_work: false,
    paused: false,
    keeps_slots_idle: false,
    calls_may_last: true,
};
const LACKS_WORK: Pressure = Pressure { lacks_work: true, ..NONE };

impl Rig {
    /// Lets some seconds pass, without any retry falling due.
    fn free(&mut self, pressure: Pressure) -> usize {
        let later = self.now + Duration::from_secs(5);
        self.backlog().free_memory(pressure, || usize::MAX, later);
        self.account.used()
    }

    fn fail_next(&mut self) {
        let call = self.start().unwrap();
        self.finish(call, vec![Verdict::Failed("no".into())]);
    }
}

#[test]
fn a_stuck_key_keeps_no_body_and_has_its_messages_read_again_in_order_when_it_moves() {
    let lane = |offset| offset % 2;
    let mut rig = filled("order = 'key'", SINGLE, (0..20).map(lane));
    rig.fail_next();
    assert_eq!(work(&mut rig).len(), 10);
    assert!(rig.free(LACKS_WORK) > BODY, "there is room for its first message");
    let _others = rig.account.force(rig.account.share());
    rig.now += Duration::from_millis(100);
    assert!(rig.free(LACKS_WORK) - rig.account.share() < BODY);
    rig.receive(0, 20, to(SINGLE, 0));
    assert_eq!((rig.backlog().wanted_again(0, u64::MAX), rig.backlog().lowest()), (None, 0));

    rig.now = rig.dispatch().next_due().unwrap();
    let mut calls = Vec::new();
    while work(&mut rig).is_empty() && rig.backlog().lowest() < 21 {
        let offsets = rig.backlog().wanted_again(0, u64::MAX).unwrap();
        let routed = offsets.clone().map(|it| (message(0, it), to(SINGLE, lane(it))));
        rig.read(0, Read::Second, offsets, routed.collect());
        rig.step(0);
        while let Some(call) = rig.start() {
            calls.push((call.messages[0].offset(), call.messages[0].attempt()));
            rig.finish(call, vec![DONE]);
            rig.step(0);
        }
    }
    assert_eq!(calls, Vec::from_iter((0..=10).map(|n| (2 * n, if n == 0 { 2 } else { 1 }))));
}

#[test]
fn a_lane_that_moves_gives_up_its_messages_only_when_a_handler_lacks_work() {
    let mut rig = filled("order = 'key'", SINGLE, [7; 50]);
    assert_eq!(rig.free(Pressure { others_wait: true, ..NONE }), 50 * BODY);
    rig.now += Duration::from_millis(100);
    assert!(rig.free(LACKS_WORK) < 6 * BODY);
}

#[test]
fn a_paused_queue_keeps_nothing_but_the_age_of_its_oldest_message() {
    let mut rig = filled("order = 'key'", SINGLE, 0..50);
    let (epoch, oldest) = (rig.queues[0].0, rig.backlog().oldest());
    rig.scheduler.withdraw(epoch);
    rig.ceiling = 0;
    rig.step(0);
    assert_eq!(rig.free(Pressure { paused: true, ..NONE }), 0);
    assert_eq!((rig.backlog().frontier(), rig.backlog().oldest()), (0, oldest));
}

#[test]
fn messages_are_copied_out_of_their_reply_only_when_that_frees_it() {
    let mut rig = Rig::new("order = 'queue'", 1);
    let messages = Vec::from_iter((0..8).map(|offset| message(0, offset)));
    let (charge, now) = (rig.account.force(8 * BODY), rig.now);
    let reply = Received { read: Read::First, offsets: 0..8, messages, charge };
    rig.backlog().receive(reply, |it| (it.offset() < 3).then(|| to(SINGLE, 0)), |_, _| true, now);
    rig.step(0);
    assert_eq!(rig.free(NONE), 8 * BODY);
    rig.fail_next();
    rig.step(0);
    rig.now += Duration::from_secs(2);
    assert!(rig.free(NONE) < 4 * BODY);
}

#[test]
fn a_slow_handler_is_one_mark_and_a_stuck_key_one_gap() {
    let mut rig = Rig::new("order = 'key'\n[handlers.many]\nrate_limit = '1/h'", 1);
    for offset in 0..300 {
        rig.receive(
            0,
            offset,
            if offset % 2 == 0 { to(SINGLE, offset % 10) } else { to(BATCHED, offset + 10) },
        );
    }
    rig.step(0);
    let batch = rig.start().unwrap();
    rig.finish(batch, vec![DONE; 3]);
    rig.fail_next();
    work(&mut rig);
    let expected = Gaps { marks: vec![299, 7, 299], offsets: vec![0], lanes: vec![0] };
    assert_eq!(rig.backlog().gaps(), expected);
}

#[test]
fn after_an_outage_the_keys_share_one_second_read() {
    const MESSAGES: u64 = 5000;
    let lane = |offset: u64| offset.wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(20) % 250;
    let mut rig = filled("order = 'key'\nconcurrency = 8", SINGLE, (0..MESSAGES).map(lane));
    while rig.dispatch().in_flight() > 0 {
        rig.fail_next();
        rig.step(0);
    }
    rig.free(LACKS_WORK);
    rig.now += Duration::from_secs(60);
    let (mut at, mut read) = (0, 0);
    while rig.backlog().lowest() < MESSAGES {
        rig.step(0);
        // Calls take much longer than pulls.
        if let Some(wanted) = rig.backlog().wanted_again(at, u64::MAX) {
            let offsets = wanted.start..MESSAGES.min(wanted.start + 32);
            (at, read) = (offsets.end, read + 32);
            let routed = offsets.clone().map(|it| (message(0, it), to(SINGLE, lane(it))));
            rig.read(0, Read::Second, offsets, routed.collect());
        } else if let Some(call) = rig.start() {
            rig.finish(call, vec![DONE]);
        }
    }
    assert!(read < 2 * MESSAGES, "{read} were read again");
}

#[test]
fn no_cursor_stands_for_a_message_that_was_skipped_before_its_call() {
    let mut rig = Rig::new("", 1);
    (0..20).for_each(|offset| rig.receive(0, offset, to(SINGLE, 0)));
    rig.queues[0].1.skip(17, String::new(), &mut rig.scheduler);
    rig.free(LACKS_WORK);
    assert_eq!(rig.dispatch().next_hand_back().unwrap().ticket, 17);
    rig.dispatch().handed_back(17);
    let mut handled = work(&mut rig);
    while let Some(offsets) = rig.backlog().wanted_again(0, u64::MAX) {
        let routed = offsets.clone().map(|it| (message(0, it), to(SINGLE, 0)));
        rig.read(0, Read::Second, offsets, routed.collect());
        handled.extend(work(&mut rig));
    }
    assert_eq!(handled, Vec::from_iter((0..20).filter(|offset| *offset != 17)));
}
