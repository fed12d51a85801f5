//! The app's memory budget, shared out among its queues.
//!
//! Each queue may fill an equal share, and the busy ones may also divide the first half of the
//! budget among them. A queue that is below its share may take the reply that it needs next, of any
//! size, in turn with the others, while the budget and its group's equal part of it are not full.
//! If its calls are quick, it may take a few more in the same turn. A queue that is out of room, or
//! keeps another waiting, drops the bodies of messages that cannot run soon.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use slab::Slab;

/// What a running queue takes apart from its messages, as measured.
const QUEUE_SIZE: usize = 13 * 1024;
/// So many queues are not charged for that.
const FREE_QUEUES: usize = 256;
/// How far [`Account::overdraw`] may take the total past the limit.
const OVERDRAFT: usize = 4 << 20;
/// An urgent reply is taken while the total is less than this far past the limit.
const URGENT_OVERDRAFT: usize = OVERDRAFT + (2 << 20);
/// Where the shares are small, the queues take turns, and this many replies fit at once.
const LEAST_REPLIES: usize = 64;

pub struct Budget(Rc<RefCell<Books>>);

/// One group's way to the budget.
pub struct GroupBudget {
    books: Rc<RefCell<Books>>,
    group: usize,
}

struct Books {
    limit: usize,
    used: usize,
    accounts: Slab<Balance>,
    /// How many accounts hold anything.
    active: usize,
    groups: Vec<GroupBalance>,
    /// How many accounts are in some line.
    waiting: usize,
    /// How many have ever got in line, which numbers them across groups.
    arrivals: u64,
}

#[derive(Default)]
struct GroupBalance {
    used: usize,
    /// Accounts that wait for their turn, each with the number of its arrival.
    line: VecDeque<(u64, usize)>,
}

#[derive(Default)]
struct Balance {
    group: usize,
    used: usize,
    in_line: bool,
    called: bool,
    waker: Option<Waker>,
}

/// One queue's part of the budget. It closes when its last clone and charge are dropped.
#[derive(Clone)]
pub struct Account(Rc<Holder>);

struct Holder {
    books: Rc<RefCell<Books>>,
    key: usize,
}

/// Bytes that count against the budget until this is dropped.
pub struct Charge {
    account: Account,
    bytes: usize,
    is_urgent: bool,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        let (accounts, groups) = Default::default();
        let books = Books { limit, used: 0, accounts, active: 0, groups, waiting: 0, arrivals: 0 };
        Self(Rc::new(RefCell::new(books)))
    }

    pub fn set_limit(&self, limit: usize) {
        let mut books = self.0.borrow_mut();
        books.limit = limit;
        books.call_next();
    }

    pub fn add_group(&self) -> GroupBudget {
        let groups = &mut self.0.borrow_mut().groups;
        groups.push(GroupBalance::default());
        GroupBudget { books: self.0.clone(), group: groups.len() - 1 }
    }
}

impl GroupBudget {
    pub fn open(&self) -> Account {
        let balance = Balance { group: self.group, ..Balance::default() };
        let key = self.books.borrow_mut().accounts.insert(balance);
        Account(Rc::new(Holder { books: self.books.clone(), key }))
    }
}

impl Books {
    /// Whether account `key` may replace a charge of `old` bytes by one of `new`.
    fn allows(&self, key: usize, old: usize, new: usize, is_urgent: bool) -> bool {
        let (own, total) = (self.accounts[key].used - old, self.used - old);
        if is_urgent && total < self.limit() + URGENT_OVERDRAFT {
            return true;
        }
        let group = &self.groups[self.accounts[key].group];
        let has_turn = || old > 0 || self.first_in_line().is_none_or(|first| first == key);
        let has_room = total < self.limit() && group.used - old < self.limit() / self.groups.len();
        new <= old
            || self.fits(own + new, total + new)
            || (own < self.share() && has_room && has_turn())
    }

    /// Whether an account may hold `own` of a `total` without waiting for a turn.
    fn fits(&self, own: usize, total: usize) -> bool {
        let half = self.limit() / 2;
        let in_share = total <= self.limit() && own <= self.share();
        in_share || (total <= half && own <= half / self.active.max(1))
    }

    /// What is left for messages. It is never less than a quarter, so that the queues can work.
    fn limit(&self) -> usize {
        let queues = self.accounts.len().saturating_sub(FREE_QUEUES) * QUEUE_SIZE;
        self.limit.saturating_sub(queues).max(self.limit / 4)
    }

    fn share(&self) -> usize {
        (self.limit() / self.accounts.len()).max(1)
    }

    /// The longest waiting account of the groups that are below their share.
    fn first_in_line(&self) -> Option<usize> {
        let share = self.limit() / self.groups.len();
        let with_room = self.groups.iter().filter(move |group| group.used < share);
        with_room.filter_map(|group| group.line.front()).min().map(|(_, key)| *key)
    }

    fn replace(&mut self, key: usize, old: usize, new: usize) {
        let balance = &mut self.accounts[key];
        self.active -= usize::from(balance.used > 0);
        balance.used = balance.used - old + new;
        self.active += usize::from(balance.used > 0);
        let group = &mut self.groups[balance.group];
        group.used = group.used - old + new;
        self.used = self.used - old + new;
        if new < old {
            self.call_next();
        }
    }

    fn leave_line(&mut self, key: usize) {
        if std::mem::take(&mut self.accounts[key].in_line) {
            let line = &mut self.groups[self.accounts[key].group].line;
            if let Some(place) = line.iter().position(|(_, waiting)| *waiting == key) {
                line.remove(place);
            }
            self.waiting -= 1;
            self.call_next();
        }
    }

    fn call_next(&mut self) {
        if self.waiting > 0
            && self.used < self.limit()
            && let Some(first) = self.first_in_line()
        {
            let balance = &mut self.accounts[first];
            balance.called = true;
            if let Some(waker) = balance.waker.take() {
                waker.wake();
            }
        }
    }
}

impl Account {
    fn books<T>(&self, with: impl FnOnce(&mut Books, usize) -> T) -> T {
        with(&mut self.0.books.borrow_mut(), self.0.key)
    }

    pub fn used(&self) -> usize {
        self.books(|books, key| books.accounts[key].used)
    }

    /// What this account may always fill.
    pub fn share(&self) -> usize {
        self.books(|books, _| books.share())
    }

    /// How large a reply should be at most. A few large ones would keep other queues waiting.
    pub fn reply_size(&self) -> usize {
        self.books(|books, _| (books.share() / 2).max(books.limit() / LEAST_REPLIES))
    }

    /// Whether all accounts together have reached the limit, apart from these `bytes`.
    pub fn is_budget_full(&self, bytes: usize) -> bool {
        self.books(|books, _| books.used >= books.limit() + bytes)
    }

    /// Whether another account waits for its turn.
    pub fn keeps_others_waiting(&self) -> bool {
        self.books(|books, key| books.waiting > usize::from(books.accounts[key].in_line))
    }

    /// Sets `bytes` aside. One that is refused below its share gets in line: see [`Self::poll_turn`].
    ///
    /// It `is_urgent` if the account cannot get back below its share without these bytes, or not soon.
    pub fn reserve(&self, bytes: usize, is_urgent: bool) -> Option<Charge> {
        let mut charge = self.force(0);
        charge.is_urgent = is_urgent;
        let granted = charge.resize(bytes);
        self.books(|books, key| {
            let share = books.share();
            let balance = &mut books.accounts[key];
            if granted || (balance.used >= share && !is_urgent) {
                books.leave_line(key);
            } else if !std::mem::replace(&mut balance.in_line, true) {
                books.groups[balance.group].line.push_back((books.arrivals, key));
                books.arrivals += 1;
                books.waiting += 1;
            } else {
                // Its group may have lost its room since it was called, so the turn passes on.
                books.call_next();
            }
        });
        granted.then_some(charge)
    }

    /// Sets `bytes` aside for a reply that is not needed yet, which is not worth a turn of its own.
    ///
    /// If each queue took its turn for those, the budget would always be full.
    pub fn reserve_ahead(&self, bytes: usize) -> Option<Charge> {
        self.books(|books, key| books.fits(books.accounts[key].used + bytes, books.used + bytes))
            .then(|| self.force(bytes))
    }

    /// Sets `bytes` aside for a further reply, in the turn that [`Self::reserve`] has just granted.
    ///
    /// Where shares are small, few queues then move far, and not all of them a little. That saves
    /// most of the commits, which cost more than the pulls.
    pub fn reserve_in_turn(&self, bytes: usize) -> Option<Charge> {
        let fits = self.books(|books, key| {
            books.accounts[key].used + bytes
                <= books.limit() / LEAST_REPLIES.max(books.groups.len())
        });
        fits.then(|| self.overdraw(bytes))?
    }

    /// Charges `bytes` without asking, for a copy that frees more than it takes.
    pub fn force(&self, bytes: usize) -> Charge {
        self.books(|books, key| books.replace(key, 0, bytes));
        Charge { account: self.clone(), bytes, is_urgent: false }
    }

    /// Charges `bytes` out of turn, unless the total is well past the limit.
    pub fn overdraw(&self, bytes: usize) -> Option<Charge> {
        self.books(|books, _| books.used + bytes <= books.limit() + OVERDRAFT)
            .then(|| self.force(bytes))
    }

    /// Gives up the place in line. Whoever no longer wants its turn must, or it blocks the rest.
    pub fn leave_line(&self) {
        self.books(Books::leave_line);
    }

    /// Ready when this account is first in line and there is room.
    pub fn poll_turn(&self, context: &Context<'_>) -> Poll<()> {
        self.books(|books, key| {
            let balance = &mut books.accounts[key];
            if std::mem::take(&mut balance.called) {
                return Poll::Ready(());
            }
            balance.waker = Some(context.waker().clone());
            Poll::Pending
        })
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let mut books = self.books.borrow_mut();
        books.leave_line(self.key);
        books.accounts.remove(self.key);
        books.call_next();
    }
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Changes the charge to `bytes` if the budget allows it.
    #[must_use]
    pub fn resize(&mut self, bytes: usize) -> bool {
        self.account.books(|books, key| {
            let allowed = books.allows(key, self.bytes, bytes, self.is_urgent);
            if allowed {
                books.replace(key, std::mem::replace(&mut self.bytes, bytes), bytes);
            }
            allowed
        })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.books(|books, key| books.replace(key, self.bytes, 0));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn accounts(limit: usize, count: usize) -> Vec<Account> {
        let budget = Budget::new(limit).add_group();
        (0..count).map(|_| budget.open()).collect()
    }

    fn is_called(account: &Account) -> bool {
        account.poll_turn(&Context::from_waker(Waker::noop())).is_ready()
    }

    #[test]
    fn a_lone_busy_queue_borrows_half_and_leaves_the_others_their_share() {
        let queues = accounts(1000, 100);
        let held: Vec<_> = std::iter::from_fn(|| queues[0].reserve(10, false)).collect();
        assert_eq!(held.len(), 50);
        assert!(queues[1].reserve(10, false).is_some());
    }

    #[test]
    fn queues_below_their_share_take_turns_at_larger_replies() {
        let queues = accounts(100, 3);
        let _stuck = queues[2].force(1);
        let first = queues[0].reserve(150, false).expect("a budget with room takes any one reply");
        assert!(queues[1].reserve(150, false).is_none() && queues[2].reserve(150, false).is_none());
        drop(first);
        assert!(queues[0].reserve(150, false).is_none(), "it has had its turn");
        assert!(is_called(&queues[1]) && !is_called(&queues[2]));
        queues[1].leave_line();
        assert!(is_called(&queues[2]) && queues[2].reserve(150, false).is_some());
    }

    #[test]
    fn replies_ahead_of_need_stay_within_the_share_and_keep_nobody_waiting() {
        let queues = accounts(1000, 4);
        let held = queues.iter().flat_map(|queue| std::iter::from_fn(|| queue.reserve_ahead(60)));
        let held = Vec::from_iter(held);
        assert!(!held.is_empty() && queues[1..].iter().all(|queue| queue.used() <= queue.share()));
        assert!(queues.iter().all(|it| !it.keeps_others_waiting() && !it.is_budget_full(0)));
    }

    #[test]
    fn a_turn_may_take_several_replies_but_leaves_room_for_many_other_turns() {
        let queues = accounts(6400, 200);
        let _first = queues[0].reserve(20, false).unwrap();
        let further = Vec::from_iter(std::iter::from_fn(|| queues[0].reserve_in_turn(20)));
        assert_eq!((further.len(), queues[0].used()), (4, 6400 / LEAST_REPLIES));
    }

    #[test]
    fn a_long_turn_ends_at_the_overdraft_however_large_the_budget_is() {
        let queues = accounts(1 << 30, 200);
        let _full = queues[1].force(1 << 30);
        let further = Vec::from_iter(std::iter::from_fn(|| queues[0].reserve_in_turn(1 << 20)));
        assert_eq!(further.len() << 20, OVERDRAFT);
    }

    #[test]
    fn an_urgent_reply_gets_through_a_full_budget_but_not_without_end() {
        let queues = accounts(100, 2);
        let _stuck = queues.iter().map(|queue| queue.force(60)).collect::<Vec<_>>();
        assert!(queues[0].reserve(10, false).is_none());
        let large = queues[0].reserve(URGENT_OVERDRAFT, true).unwrap();
        assert!(queues[1].reserve(10, true).is_none() && queues[0].keeps_others_waiting());
        drop(large);
        assert!(queues[1].reserve(10, true).is_some());
    }

    #[test]
    fn the_turns_go_round_all_groups() {
        let budget = Budget::new(100);
        let (busy, other) = (budget.add_group().open(), budget.add_group().open());
        let first = busy.reserve(150, false).unwrap();
        assert!(other.reserve(10, false).is_none());
        drop(first);
        assert!(busy.reserve(150, false).is_none(), "it has had its turn");
        let small = other.reserve(10, false).unwrap();
        assert!(is_called(&busy) && busy.reserve(150, false).is_some());
        drop(small);
    }

    #[test]
    fn one_account_is_called_and_passes_its_turn_on_if_its_group_has_filled_up() {
        let budget = Budget::new(300);
        let groups = [(); 3].map(|()| budget.add_group());
        let [busy, first, second] = groups.each_ref().map(GroupBudget::open);
        let held = busy.reserve(400, false).unwrap();
        assert!(first.reserve(200, false).is_none() && second.reserve(200, false).is_none());
        drop(held);
        assert!(is_called(&first) && !is_called(&second));
        let _neighbour = groups[1].open().force(100);
        assert!(first.reserve(200, false).is_none());
        assert!(is_called(&second) && second.reserve(200, false).is_some());
    }

    #[test]
    fn a_stuck_group_leaves_room_for_the_others() {
        let budget = Budget::new(1000);
        let (stuck, healthy) = (budget.add_group(), budget.add_group().open());
        let queues: Vec<_> = (0..100).map(|_| stuck.open()).collect();
        let held: Vec<_> = queues.iter().filter_map(|queue| queue.reserve(100, false)).collect();
        assert_eq!(held.len(), 5);
        assert!(healthy.reserve(100, false).is_some());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_total_stays_below_the_limit_plus_one_reply(
            steps in prop::collection::vec((0..8_usize, 0..400_usize, 0..3_u8), 0..200),
        ) {
            let queues = accounts(1000, 8);
            let mut held: Vec<Charge> = Vec::new();
            for (pick, bytes, action) in steps {
                match (action, held.len()) {
                    (0, _) | (_, 0) => held.extend(queues[pick].reserve(bytes, false)),
                    (1, count) => drop(held[pick % count].resize(bytes)),
                    (_, count) => drop(held.swap_remove(pick % count)),
                }
                let total: usize = queues.iter().map(Account::used).sum();
                prop_assert_eq!(total, held.iter().map(|charge| charge.bytes).sum::<usize>());
                prop_assert!(total < 1000 + 400);
            }
        }
    }
}
