use std::collections::BTreeSet;

use super::*;

#[test]
fn a_waiting_retry_holds_up_only_its_lane() {
    let mut rig = filled("order = 'key'", SINGLE, [7, 8, 7, 8]);
    let call = rig.start().unwrap();
    rig.finish(call, vec![Verdict::Failed("no".into())]);
    assert_eq!(work(&mut rig), [1, 3]);
    assert_eq!(rig.queues[0].1.window().committable(), 0);
    rig.now = rig.queues[0].1.next_due().unwrap();
    assert_eq!(work(&mut rig), [0, 2]);
}

#[test]
fn a_lane_waits_until_the_broker_has_its_dead_letter() {
    let mut rig = filled("order = 'queue'", SINGLE, [0, 0]);
    let call = rig.start().unwrap();
    rig.finish(call, vec![Verdict::Undecodable("no".into())]);
    assert!(work(&mut rig).is_empty());
    rig.queues[0].1.sent_back(0);
    assert_eq!(work(&mut rig), [1]);
}

#[test]
fn a_lane_is_in_one_batch_at_a_time_and_repeats_what_follows_a_failure() {
    let mut rig = filled("order = 'key'", BATCHED, [7; 4]);
    let call = rig.start().unwrap();
    rig.now += Duration::from_secs(1);
    assert!(rig.start().is_none());
    rig.finish(call, vec![DONE, Verdict::Returned(Outcome::retry_after(Duration::ZERO)), DONE]);
    assert_eq!(work(&mut rig), [1, 2, 3]);
}

#[test]
fn fast_keys_do_not_run_far_ahead_of_a_key_whose_pace_is_unknown() {
    let mut rig = filled("order = 'key'", SINGLE, (0..200).map(|n| n % 2 * n));
    let _slow = rig.start().unwrap();
    assert_eq!(work(&mut rig).len(), 12, "half of the drain timeout, at a second a call");
    rig.now += Duration::from_secs(3);
    assert_eq!(work(&mut rig).len(), 88, "a stuck key blocks only itself");
}

#[test]
fn a_hung_key_stops_holding_back_the_others_at_the_drain_timeout() {
    let mut rig = filled("order = 'key'", SINGLE, [7; 20].into_iter().chain([8]));
    let _hung = rig.start().unwrap();
    rig.now += rig.plan.drain_timeout;
    assert!(work(&mut rig).is_empty());
    rig.now += Duration::from_secs(1);
    assert_eq!(work(&mut rig), [20]);
}

#[test]
fn an_unreadable_message_does_not_lengthen_the_drain_of_an_ordered_queue() {
    let mut rig = filled("order = 'queue'", SINGLE, [0; 50]);
    rig.receive(0, 50, Destination::Nowhere("broken".into()));
    rig.step(0);
    let call = rig.start().unwrap();
    rig.queues[0].1.drain(&mut rig.scheduler, rig.now);
    rig.finish(call, vec![DONE]);
    assert!(work(&mut rig).is_empty());
    assert!(rig.queues[0].1.is_drained(&BTreeSet::new()));
}

#[test]
fn a_drain_keeps_what_lies_below_the_highest_started_offset() {
    let mut rig = filled("order = 'key'\nconcurrency = 2", SINGLE, [7, 7, 8, 7, 9]);
    let calls = [rig.start().unwrap(), rig.start().unwrap()];
    rig.queues[0].1.drain(&mut rig.scheduler, rig.now);
    for call in calls {
        rig.finish(call, vec![DONE]);
    }
    assert_eq!(work(&mut rig), [1]);
    assert!(rig.queues[0].1.is_drained(&BTreeSet::new()));
    assert_eq!(rig.queues[0].1.window().committable(), 3);
}

#[test]
fn nothing_starts_under_a_stale_permit() {
    let mut rig = filled("order = 'queue'", SINGLE, [0, 0]);
    let epoch = rig.queues[0].0;
    rig.scheduler.set_permit(epoch, Permit::Until(rig.now));
    assert!(rig.start().is_none());
    rig.scheduler.set_permit(epoch, Permit::Always);
    assert_eq!(work(&mut rig), [0, 1]);
}

#[test]
fn an_ended_epoch_is_quiet_only_when_its_cancelled_calls_are_over() {
    let mut rig = filled("", SINGLE, [0, 0]);
    let call = rig.start().unwrap();
    assert!(rig.scheduler.end(rig.queues[0].0));
    assert!(rig.scheduler.is_cancelled(&call) && !rig.scheduler.is_quiet(&queue(0)));
    assert!(rig.start().is_none());
    assert!(rig.finish(call, vec![Verdict::Interrupted]) && rig.scheduler.is_quiet(&queue(0)));
}

#[test]
fn a_busy_handler_leaves_a_slot_for_an_idle_one() {
    let mut rig = filled("concurrency = 4", SINGLE, [0; 10]);
    assert_eq!(std::iter::from_fn(|| rig.start()).count(), 3);
    (10..13).for_each(|offset| rig.receive(0, offset, to(BATCHED, 0)));
    rig.step(0);
    assert_eq!(offsets(&rig.start().unwrap()), [10, 11, 12]);
    assert!(rig.start().is_none());
}

#[test]
fn a_key_that_works_off_a_long_lane_does_not_throttle_other_queues() {
    let mut rig = Rig::new("order = 'key'", 2);
    rig.receive(0, 0, to(SINGLE, 7));
    rig.step(0);
    let mut call = rig.start().unwrap();
    let failed = Verdicts::Each(vec![Verdict::Failed("no".into())]);
    rig.scheduler.finish(&mut call, failed, rig.now..rig.now + Duration::from_secs(1));
    (1..2000).for_each(|offset| rig.receive(0, offset, to(SINGLE, 7)));
    rig.step(0);
    rig.now = rig.queues[0].1.next_due().unwrap();
    rig.step(0);

    (0..40).for_each(|offset| rig.receive(1, offset, to(SINGLE, offset)));
    rig.step(1);
    assert_eq!(std::iter::from_fn(|| rig.start()).count(), 41);
}

#[test]
fn messages_are_copied_out_of_their_reply_only_when_that_frees_it() {
    const REPLY: usize = 1 << 19;
    let mut rig = Rig::new("order = 'queue'", 1);
    let message = |offset| (Message::builder("t").offset(offset).build(), to(SINGLE, 0));
    rig.queues[0].1.receive((0..3).map(message), 8, rig.account.force(REPLY), rig.now);
    let used_after_compacting = |rig: &mut Rig| {
        rig.step(0);
        rig.queues[0].1.compact(&rig.account, Duration::ZERO, rig.now);
        rig.account.used()
    };
    assert_eq!(used_after_compacting(&mut rig), REPLY);
    let call = rig.start().unwrap();
    rig.finish(call, vec![Verdict::Failed("no".into())]);
    assert!(used_after_compacting(&mut rig) < REPLY);
}
