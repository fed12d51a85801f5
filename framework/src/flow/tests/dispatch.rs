use super::*;

#[test]
fn a_waiting_retry_holds_up_only_its_lane() {
    let mut rig = filled("order = 'key'", SINGLE, [7, 8, 7, 8]);
    let call = rig.start().unwrap();
    rig.finish(call, vec![Verdict::Failed("no".into())]);
    assert_eq!(work(&mut rig), [1, 3]);
    assert_eq!(rig.backlog().lowest(), 0);
    rig.now = rig.dispatch().next_due().unwrap();
    assert_eq!(work(&mut rig), [0, 2]);
}

#[test]
fn a_lane_waits_until_the_broker_has_its_dead_letter() {
    let mut rig = filled("order = 'queue'", SINGLE, [0, 0]);
    let call = rig.start().unwrap();
    rig.finish(call, vec![Verdict::Returned(Outcome::dead_letter("no"))]);
    assert!(work(&mut rig).is_empty());
    rig.dispatch().handed_back(0);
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
    assert!(rig.scheduler.end(rig.queues[0].0, rig.now));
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
    rig.scheduler.finish(&mut call, &failed, rig.now..rig.now + Duration::from_secs(1));
    (1..2000).for_each(|offset| rig.receive(0, offset, to(SINGLE, 7)));
    rig.step(0);
    rig.now = rig.dispatch().next_due().unwrap();
    rig.step(0);

    (0..40).for_each(|offset| rig.receive(1, offset, to(SINGLE, offset)));
    rig.step(1);
    assert_eq!(std::iter::from_fn(|| rig.start()).count(), 41);
}

#[test]
fn a_key_whose_call_hangs_holds_up_no_other() {
    let mut rig = filled("order = 'key'", SINGLE, (0..200).map(|n| n % 2 * n));
    let _hung = rig.start().unwrap();
    assert_eq!(work(&mut rig).len(), 100);
}

#[test]
fn the_lowest_offset_goes_first_so_that_few_keys_lag() {
    let mut rig = filled("order = 'key'\nconcurrency = 4", SINGLE, (0..3000).map(|n| n / 3));
    while let Some(call) = rig.start() {
        rig.finish(call, vec![DONE]);
        rig.step(0);
        assert!(rig.backlog().gaps().lanes.len() <= 16);
    }
    assert_eq!(rig.backlog().lowest(), 3000);
}

#[test]
fn a_queue_does_not_wait_behind_the_backlog_of_another() {
    let mut rig = Rig::new("concurrency = 2", 2);
    (0..100).for_each(|offset| rig.receive(0, offset, to(SINGLE, 0)));
    rig.receive(1, 500, to(SINGLE, 0));
    (0..2).for_each(|queue| rig.step(queue));
    assert_eq!(work(&mut rig).iter().position(|offset| *offset == 500), Some(4));
}

#[test]
fn below_a_ceiling_the_gaps_close_and_a_batch_does_not_wait_to_fill() {
    let mut rig = filled("order = 'key'", BATCHED, [7, 7, 7, 7, 8, 8, 8, 7]);
    let calls = [rig.start().unwrap(), rig.start().unwrap()];
    calls.into_iter().for_each(|call| _ = rig.finish(call, vec![DONE; 3]));
    rig.ceiling = 7;
    assert_eq!(work(&mut rig), [3]);
    assert!(!rig.backlog().has_gaps());
}

#[test]
fn keys_that_keep_failing_leave_most_slots_to_the_others_and_then_take_turns_at_all() {
    let mut rig = filled("order = 'key'\nconcurrency = 9", SINGLE, 0..400);
    let mut rounds = Vec::new();
    for _ in 0..140 {
        let calls = Vec::from_iter(std::iter::from_fn(|| rig.start()));
        rounds.push(Vec::from_iter(calls.iter().flat_map(offsets)));
        for call in calls {
            let retry = Verdict::Returned(Outcome::retry_after(Duration::ZERO));
            let verdict = if offsets(&call)[0] < 100 { retry } else { DONE };
            rig.finish(call, vec![verdict]);
        }
        rig.step(0);
    }
    // Twice 100 calls fail and 300 succeed, which would take 63 rounds with no further retry.
    assert_eq!(rounds[..90].iter().flatten().filter(|offset| **offset >= 100).count(), 300);
    assert!(rounds.iter().all(|round| round.len() == 8));
    assert_eq!(std::collections::BTreeSet::from_iter(rounds[120..].iter().flatten()).len(), 100);
}
