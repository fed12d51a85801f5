//! Which rows of a scan may be sent now. It has no IO.

use std::collections::{HashMap, HashSet};

/// A lane goes to a broker in as few requests as it can, and well within its claim.
pub const ROWS_A_LANE: usize = 128;

/// A row as a scan has seen it.
#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    pub id: i64,
    pub lane: i64,
    pub size: usize,
    pub is_claimed: bool,
    /// The lowest id among the held rows of its lane.
    pub first_held: Option<i64>,
}

/// How much more a relay can take.
#[derive(Debug, Clone, Copy)]
pub struct Room {
    pub rows: usize,
    /// The row that uses them up may be larger.
    pub bytes: usize,
}

/// The first rows of one lane.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Run {
    pub lane: i64,
    pub ids: Vec<i64>,
    /// Held rows may follow, which are to be released once these are sent.
    pub has_held_rows: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Choice {
    pub runs: Vec<Run>,
    /// Rows that are behind a held row, and not yet held themselves.
    pub to_hold: Vec<i64>,
}

/// `scan` is in the order of the ids, and skips no row but held ones. `busy` lanes are being sent.
pub fn choose(scan: &[Candidate], busy: &HashSet<i64>, mut room: Room) -> Choice {
    let (mut choice, mut closed, mut places) = (Choice::default(), busy.clone(), HashMap::new());
    for &Candidate { id, lane, size, is_claimed, first_held } in scan {
        if first_held.is_some_and(|held| held < id) {
            choice.to_hold.push(id);
        } else if is_claimed || room.rows == 0 || room.bytes == 0 {
            closed.insert(lane);
        } else if !closed.contains(&lane) {
            let place = *places.entry(lane).or_insert_with(|| {
                choice.runs.push(Run {
                    lane,
                    ids: Vec::new(),
                    has_held_rows: first_held.is_some(),
                });
                choice.runs.len() - 1
            });
            let ids = &mut choice.runs[place].ids;
            ids.push(id);
            room = Room { rows: room.rows - 1, bytes: room.bytes.saturating_sub(size) };
            if ids.len() == ROWS_A_LANE {
                closed.insert(lane);
            }
        }
    }
    choice
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLENTY: Room = Room { rows: 1000, bytes: 1000 };

    fn row(id: i64, lane: i64) -> Candidate {
        Candidate { id, lane, size: 1, is_claimed: false, first_held: None }
    }

    fn chosen(scan: &[Candidate], busy: &[i64], room: Room) -> Vec<Vec<i64>> {
        let busy = busy.iter().copied().collect();
        choose(scan, &busy, room).runs.into_iter().map(|run| run.ids).collect()
    }

    #[test]
    fn nothing_passes_a_row_of_its_lane_that_is_being_sent() {
        let claimed = |row| Candidate { is_claimed: true, ..row };
        let scan =
            [claimed(row(1, 7)), row(2, 8), row(3, 7), claimed(row(4, 8)), row(5, 8), row(6, 9)];
        assert_eq!(chosen(&scan, &[], PLENTY), [[2], [6]]);
        assert_eq!(chosen(&scan, &[9], PLENTY), [[2]]);
    }

    #[test]
    fn rows_behind_a_held_row_are_held_and_those_before_it_are_sent() {
        let scan = [row(1, 7), row(3, 7)].map(|row| Candidate { first_held: Some(2), ..row });
        let runs = vec![Run { lane: 7, ids: vec![1], has_held_rows: true }];
        assert_eq!(choose(&scan, &HashSet::new(), PLENTY), Choice { runs, to_hold: vec![3] });
    }

    #[test]
    fn a_choice_stays_within_its_room_but_takes_one_row_of_any_size() {
        let scan = Vec::from_iter((0..200).map(|id| row(id, 7)).chain([row(200, 8)]));
        let lengths = |room| Vec::from_iter(chosen(&scan, &[], room).iter().map(Vec::len));
        assert_eq!(lengths(PLENTY), [ROWS_A_LANE, 1]);
        assert_eq!(lengths(Room { rows: 3, ..PLENTY }), [3]);
        assert_eq!(chosen(&[Candidate { size: 5000, ..row(1, 7) }, row(2, 8)], &[], PLENTY), [[1]]);
    }
}
