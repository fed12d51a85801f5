mod records;

use super::StoreRequest::{Load, SaveFingerprint, SaveGaps, SaveOffset};
use super::*;
use crate::Message;

const INTERVAL: Duration = Duration::from_millis(200);
const SAME: Finding = Finding::SameLog { newest: None, earliest: Some(1) };

fn settings(start: Instant) -> Settings {
    let (grid, idle_interval) = (Grid(start), Duration::from_secs(15));
    Settings { commit_interval: INTERVAL, grid, idle_interval, is_on_broker: true }
}

fn message(offset: u64) -> Fingerprint {
    Fingerprint::of(&Message::builder("orders").offset(offset).build())
}

/// A position, with a clock and a store that does what it is asked.
struct Scene {
    position: QueuePosition,
    now: Instant,
    stored: Option<u64>,
    fingerprint: Option<Fingerprint>,
    slots: [Vec<u8>; 2],
}

impl Scene {
    /// Has taken over at 10, and passed the first check.
    fn new() -> Self {
        let mut scene = Self::unchecked();
        scene.check(SAME, true);
        scene
    }

    fn unchecked() -> Self {
        let (now, stored, fingerprint) = (Instant::now(), Some(10), Some(message(9)));
        let position = QueuePosition::new(stored, fingerprint, 1, settings(now), now);
        Self { position, now, stored, fingerprint, slots: Default::default() }
    }

    fn held(&self) -> Held {
        Held { offset: self.stored, fingerprint: self.fingerprint }
    }

    /// The broker restarts with this offset, and with the fingerprint of this message.
    fn restart(&mut self, offset: u64, fingerprint: u64) {
        self.position.observe_connection(2, self.now);
        (self.stored, self.fingerprint) = (Some(offset), Some(message(fingerprint)));
    }

    /// Receives and finishes `offsets`, whose last message is at `last`.
    fn handle(&mut self, offsets: Range<u64>, last: Option<u64>, is_thinned: bool) {
        self.position.receive(offsets, last.map(message), is_thinned);
        self.position.set_finished(self.position.received());
    }

    /// Lets a commit fall due.
    fn wait(&mut self) {
        self.now += Duration::from_secs(5);
        assert_eq!(self.position.next_store_request(self.now), None, "a request before the check");
    }

    fn check(&mut self, finding: Finding, knows_members: bool) -> Check {
        let check = self.position.next_check(self.now).expect("a check");
        self.position.checked(Some(finding), knows_members, self.now);
        check
    }

    /// Answers the store's requests, and gives them with any foreign offset that was found.
    fn store(&mut self) -> (Vec<StoreRequest>, Option<u64>) {
        let (mut requests, mut foreign) = (Vec::new(), None);
        while let Some(request) = self.position.next_store_request(self.now) {
            foreign = foreign.or(self.answer(request));
            requests.push(request);
        }
        (requests, foreign)
    }

    fn answer(&mut self, request: StoreRequest) -> Option<u64> {
        match request {
            Load => return self.position.loaded(self.held(), true),
            SaveFingerprint(fingerprint) => self.fingerprint = Some(fingerprint),
            SaveOffset(offset) => self.stored = Some(offset),
            SaveGaps { slot, stamp } => self.slots[usize::from(slot)] = self.position.record(stamp),
        }
        self.position.saved();
        None
    }

    fn commit(&mut self) -> (Vec<StoreRequest>, Option<u64>) {
        self.wait();
        self.check(SAME, true);
        self.store()
    }
}

#[test]
fn nothing_is_pulled_after_a_take_over_until_the_stored_fingerprint_is_found() {
    let mut scene = Scene::unchecked();
    assert!(!scene.position.may_pull());
    let check = scene.check(SAME, true);
    assert_eq!((check.until, check.expected, check.earliest), (10, vec![message(9)], None));
    assert!(scene.position.may_pull());
}

#[test]
fn a_commit_follows_a_check_and_its_fingerprint_goes_first() {
    let mut scene = Scene::new();
    scene.handle(10..15, Some(14), false);
    assert_eq!(scene.commit().0, [Load, SaveFingerprint(message(14)), SaveOffset(15)]);
    assert!(scene.position.is_stored());
}

#[test]
fn a_busy_queue_commits_on_the_grid_but_tells_a_restarted_broker_at_once() {
    let (mut scene, millis) = (Scene::new(), Duration::from_millis);
    scene.handle(10..15, Some(14), false);
    scene.position.set_finished(11);
    scene.commit();
    let grid_point = scene.now + INTERVAL * 3;
    scene.now = grid_point - millis(150);
    assert_eq!(scene.store().0, []);
    scene.position.set_finished(12);
    assert_eq!(scene.position.next_due(true), Some(grid_point));

    scene.restart(11, 14);
    scene.store();
    scene.check(SAME, true);
    assert_eq!(scene.store().0.last(), Some(&SaveOffset(12)));
}

#[test]
fn what_arrives_during_a_check_waits_for_the_next() {
    let mut scene = Scene::new();
    scene.handle(10..15, Some(14), false);
    scene.wait();
    scene.position.next_check(scene.now).unwrap();
    scene.handle(15..20, Some(19), false);
    scene.position.checked(Some(SAME), true, scene.now);
    assert_eq!(scene.store().0.last(), Some(&SaveOffset(15)));
    assert_eq!(scene.commit().0.last(), Some(&SaveOffset(20)));
}

#[test]
fn a_new_connection_stops_a_commit_and_has_both_ends_of_the_unverified_range_read() {
    let mut scene = Scene::new();
    scene.handle(10..15, Some(14), false);
    scene.wait();
    scene.check(SAME, true);
    assert_eq!(scene.position.next_store_request(scene.now), Some(Load));
    scene.handle(15..30, Some(19), false);
    scene.position.observe_connection(2, scene.now);
    scene.position.loaded(scene.held(), true);
    assert_eq!(scene.store().0, []);

    let check = scene.position.next_check(scene.now).unwrap();
    assert_eq!((check.expected, check.earliest), (vec![message(14), message(19)], None));
    assert_eq!(check.until, 20, "no message vouches for what was passed after 19");
}

#[test]
fn an_answer_from_before_a_new_connection_vouches_for_nothing() {
    let mut scene = Scene::unchecked();
    scene.position.next_check(scene.now).unwrap();
    scene.position.observe_connection(2, scene.now);
    scene.position.checked(Some(SAME), true, scene.now);
    assert!(!scene.position.may_pull());
}

#[test]
fn in_another_log_the_lower_offset_is_stored_before_a_fingerprint_can_vouch_for_the_old_one() {
    let mut scene = Scene::new();
    scene.handle(10..15, Some(14), false);
    scene.wait();
    scene.check(Finding::OtherLog { offset: 4, before: Some(message(3)) }, true);
    assert!(scene.position.is_rewinding() && scene.position.offset() == 4);
    assert_eq!(scene.commit().0[..2], [Load, SaveOffset(4)]);
    assert_eq!(scene.commit().0, [Load, SaveFingerprint(message(3)), SaveOffset(4)]);

    // The broker crashes again, and comes back with the offset of the lost log.
    scene.position.observe_connection(2, scene.now);
    scene.stored = Some(10);
    assert_eq!(scene.commit(), (vec![Load, SaveOffset(4)], None));
}

#[test]
fn another_log_never_moves_the_position_forward() {
    let mut scene = Scene::unchecked();
    scene.check(Finding::OtherLog { offset: 50, before: None }, true);
    assert_eq!(scene.position.received(), 10);
}

#[test]
fn only_a_stored_offset_that_cannot_be_explained_is_a_reset() {
    let is_reset = |stored, connection| {
        let mut scene = Scene::new();
        scene.handle(10..15, Some(14), false);
        scene.wait();
        scene.check(SAME, true);
        scene.position.next_store_request(scene.now);
        scene.position.loaded(scene.held(), true);
        scene.position.next_store_request(scene.now);
        scene.position.saved();
        assert_eq!(scene.position.next_store_request(scene.now), Some(SaveOffset(15)));
        scene.position.store_failed(scene.now);
        scene.handle(15..20, Some(19), false);
        scene.position.observe_connection(connection, scene.now);
        scene.stored = Some(stored);
        scene.commit().1.is_some()
    };
    assert!(!is_reset(10, 1) && !is_reset(15, 1), "the last commit, and one that got no answer");
    assert!(is_reset(3, 1) && is_reset(90, 1) && is_reset(90, 2));
    assert!(!is_reset(3, 2), "the broker restarted and forgot");
}

#[test]
fn a_lower_offset_after_a_restart_is_a_reset_if_it_never_stood_beside_the_stored_fingerprint() {
    let is_reset = |offset, fingerprint| {
        let mut scene = Scene::new();
        scene.handle(10..15, Some(14), false);
        scene.commit();
        scene.restart(offset, fingerprint);
        scene.commit().1.is_some()
    };
    assert!(is_reset(3, 14));
    assert!(!is_reset(3, 2) && !is_reset(10, 9), "earlier commits");
    assert!(!is_reset(10, 14), "the middle of the last commit");
}

#[test]
fn an_offset_that_another_has_stored_is_checked_by_the_fingerprint_beside_it() {
    let mut scene = Scene::new();
    scene.handle(10..15, Some(14), false);
    scene.restart(23, 30);
    assert_eq!(scene.commit().1, Some(23));
    scene.position.reset(23, scene.now);
    assert_eq!(scene.check(SAME, true).expected, [message(30)]);
}

#[test]
fn a_reset_to_the_beginning_replaces_the_fingerprint_that_it_did_not_check() {
    let mut scene = Scene::unchecked();
    scene.position.reset(0, scene.now);
    scene.commit();
    scene.handle(0..5, Some(4), false);
    assert_eq!(scene.commit().0, [Load, SaveFingerprint(message(4)), SaveOffset(5)]);
}

#[test]
fn a_reset_is_remembered_until_it_is_stored() {
    let mut scene = Scene::new();
    scene.position.reset(2, scene.now);
    assert_eq!(scene.position.unstored_reset(), Some(2));
    assert_eq!(scene.commit().0, [Load, SaveOffset(2)]);
    assert_eq!(scene.position.unstored_reset(), None);
}

#[test]
fn a_thinned_range_is_committed_only_once_every_member_is_known() {
    let mut scene = Scene::new();
    scene.handle(10..12, Some(11), false);
    scene.handle(12..40, Some(39), true);
    scene.wait();
    assert!(scene.check(SAME, false).asks_members);
    assert_eq!(scene.store().0.last(), Some(&SaveOffset(12)));
    assert_eq!(scene.commit().0.last(), Some(&SaveOffset(40)));
}

#[test]
fn a_thinned_range_that_a_new_member_may_want_holds_the_offset_until_it_is_read_again() {
    let mut scene = Scene::new();
    scene.handle(10..40, Some(39), true);
    assert_eq!(scene.position.take_thinned(), Some(10..40));
    assert!(scene.position.offset() == 10 && !scene.position.is_stored());
    scene.position.set_unread(None);
    assert_eq!(scene.commit().0.last(), Some(&SaveOffset(40)));
}

#[test]
fn an_ordered_queue_checks_before_it_handles_only_after_a_pause() {
    let mut scene = Scene::new();
    let caution = Caution { arrived: scene.position.checks_begun(), log: true, members: false };
    assert!(scene.position.admits(caution, scene.now + FRESH / 2));
    scene.now += FRESH;
    assert!(!scene.position.admits(caution, scene.now));
    scene.check(SAME, true);
    assert!(scene.position.admits(caution, scene.now + FRESH * 9));
}

#[test]
fn a_crash_takes_the_queue_back_to_a_message_whose_copy_may_be_lost() {
    let after_crash = |quiet_commits: u64| {
        let mut scene = Scene::new();
        scene.position.note_copy(message(12));
        for end in 20..=20 + quiet_commits {
            scene.handle(scene.position.received()..end, Some(end - 1), false);
            scene.commit();
        }
        scene.restart(10, 9);
        scene.commit();
        let offset = scene.position.offset();
        scene.position.end_rewind();
        scene.position.next_check(scene.now);
        scene.position.checked(Some(SAME), true, scene.now);
        scene.handle(offset..40, Some(39), false);
        assert_eq!(scene.commit().0.last(), Some(&SaveOffset(40)), "it went back again");
        offset
    };
    assert_eq!([after_crash(0), after_crash(13)], [12, 33]);
}
