//! The record of the gaps, from one owner to the next.

use super::*;

const SETTINGS_HASH: u32 = 7;

fn gaps(lowest: u64, top: u64) -> Gaps {
    Gaps { marks: vec![top], offsets: vec![lowest], lanes: vec![3] }
}

impl Scene {
    /// Has stored that all from 10 to 50 is finished, apart from a lane that is stuck at 12.
    fn with_gap() -> Self {
        let mut scene = Self::new();
        scene.position.inherit(Some(Default::default()), SETTINGS_HASH);
        scene.get_to(12, 50);
        scene.commit();
        scene
    }

    fn get_to(&mut self, lowest: u64, top: u64) {
        self.position.receive(self.position.received()..top, Some(message(top - 1)), false);
        self.position.set_finished(lowest);
        self.position.set_gaps(gaps(lowest, top));
    }

    fn next_owner(&self) -> QueuePosition {
        let mut position =
            QueuePosition::new(self.stored, self.fingerprint, 1, settings(self.now), self.now);
        position.inherit(Some(self.slots.clone()), SETTINGS_HASH);
        position
    }
}

#[test]
fn the_next_owner_checks_the_log_up_to_the_records_top_and_stores_nothing_anew() {
    let mut scene = Scene::with_gap();
    scene.position = scene.next_owner();
    assert_eq!((scene.position.gaps(), scene.position.offset()), (Some(&gaps(12, 50)), 12));
    let check = scene.check(SAME, true);
    assert_eq!((check.until, check.expected.last()), (50, Some(&message(49))));
    assert!(scene.position.is_stored());
}

#[test]
fn a_crash_at_any_point_of_a_commit_leaves_a_record_that_counts() {
    let mut scene = Scene::with_gap();
    for (lowest, top) in [(20, 60), (20, 70), (30, 80)] {
        scene.get_to(lowest, top);
        scene.wait();
        scene.check(SAME, true);
        while let Some(request) = scene.position.next_store_request(scene.now) {
            if let SaveGaps { slot, .. } = request {
                scene.slots[usize::from(slot)] = b"torn".to_vec();
            }
            assert!(scene.next_owner().gaps().is_some(), "during {request:?}");
            scene.answer(request);
        }
        assert_eq!(scene.next_owner().gaps(), Some(&gaps(lowest, top)));
        assert_eq!(scene.slots.iter().filter(|slot| slot.is_empty()).count(), 1);
    }
}

#[test]
fn a_record_is_void_beside_any_other_offset_and_is_then_cleared() {
    for offset in [11, 13] {
        let mut scene = Scene::with_gap();
        scene.stored = Some(offset);
        scene.position = scene.next_owner();
        assert_eq!((scene.position.gaps(), scene.position.received()), (None, offset));
        scene.check(SAME, true);
        scene.commit();
        assert!(scene.slots.iter().all(Vec::is_empty));
    }
}

#[test]
fn a_reset_to_the_stored_offset_a_lost_log_and_the_gaps_end_each_clear_the_record() {
    let changes: [fn(&mut Scene); 3] = [
        |scene| scene.position.reset(12, scene.now),
        |scene| {
            scene.position.doubt();
            scene.check(Finding::OtherLog { offset: 40, before: Some(message(39)) }, true);
            scene.position.set_gaps(gaps(12, 50));
        },
        |scene| scene.position.set_finished(50),
    ];
    for change in changes {
        let mut scene = Scene::with_gap();
        change(&mut scene);
        scene.commit();
        assert!(scene.slots.iter().all(Vec::is_empty));
    }
}

#[test]
fn a_record_claims_nothing_that_was_thinned_while_a_member_is_unknown() {
    let mut scene = Scene::with_gap();
    scene.position.receive(50..90, Some(message(89)), true);
    scene.position.set_gaps(gaps(12, 90));
    scene.wait();
    scene.check(SAME, false);
    scene.store();
    assert_eq!(scene.next_owner().gaps(), Some(&gaps(12, 50)));
    assert!(!scene.position.is_stored());
}

#[test]
fn a_store_that_refuses_records_still_gets_the_offset() {
    let mut scene = Scene::with_gap();
    scene.get_to(20, 60);
    for _ in 0..3 {
        scene.wait();
        scene.check(SAME, true);
        while let Some(request) = scene.position.next_store_request(scene.now) {
            match request {
                SaveGaps { .. } => scene.position.store_failed(scene.now),
                _ => drop(scene.answer(request)),
            }
        }
    }
    assert_eq!((scene.stored, scene.position.unrecorded()), (Some(20), 40));
    assert!(scene.position.is_stored() && !scene.position.can_record(&gaps(20, 60)));
}
