//! What can be done to a group from outside while it runs.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::Group;
use super::process_queue::Command;
use crate::MessageQueue;
use crate::config::GroupPlan;
use crate::protocol::RETRY_PREFIX;

const OWNERSHIP_CHECK: Duration = Duration::from_millis(20);

/// Whether the group should be a member.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Wish {
    In,
    Out,
    /// Out for good.
    End,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Presence {
    pub is_in: bool,
    pub has_joined: bool,
    pub departures: u64,
}

/// What a pause applies to.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    Group,
    Topic(String),
    Queue(MessageQueue),
}

#[derive(Default)]
pub(super) struct Pauses(BTreeSet<Scope>);

impl Pauses {
    pub fn is_whole(&self) -> bool {
        self.0.contains(&Scope::Group)
    }

    /// The retry topic holds messages of every topic, so it rests when any does.
    pub fn covers(&self, queue: &MessageQueue) -> bool {
        self.0.iter().any(|scope| match scope {
            Scope::Group => true,
            Scope::Topic(topic) => {
                topic == queue.topic() || queue.topic().starts_with(RETRY_PREFIX)
            }
            Scope::Queue(paused) => paused == queue,
        })
    }
}

impl Group {
    /// Asks the group to drain and leave for good.
    pub fn end(&self) {
        self.wish.send_replace(Wish::End);
        self.leaving().cancel();
    }

    /// Ends the drain as if its time were up.
    pub fn hurry(&self) {
        self.hurried.set(true);
    }

    /// What the last drain left undone.
    pub fn take_shortfalls(&self) -> Vec<String> {
        self.shortfalls.take()
    }

    /// Drains and leaves until [`Self::resume`], and gives what that left undone.
    pub async fn drain(&self) -> Vec<String> {
        let before = *self.presence.borrow();
        self.wish_for(Wish::Out);
        self.leaving().cancel();
        let has_left = |now: &Presence| !before.is_in || now.departures > before.departures;
        let _ = self.presence.subscribe().wait_for(has_left).await;
        if *self.wish.borrow() == Wish::End {
            self.shortfalls.borrow().clone()
        } else {
            self.take_shortfalls()
        }
    }

    fn wish_for(&self, new: Wish) {
        self.wish.send_modify(|wish| *wish = if *wish == Wish::End { Wish::End } else { new });
    }

    pub fn reads(&self, topic: &str) -> bool {
        self.router.topics().iter().any(|filter| filter.name() == topic)
    }

    /// Returns once no further call can start in `scope`.
    pub async fn pause(&self, scope: Scope) {
        tracing::info!(group = self.name(), ?scope, "pausing");
        self.pauses.borrow_mut().0.insert(scope);
        self.refresh().await;
    }

    /// For the whole group, it ends every pause and joins again after a drain.
    pub async fn resume(&self, scope: &Scope) {
        tracing::info!(group = self.name(), ?scope, "resuming");
        self.pauses.borrow_mut().0.retain(|paused| *scope != Scope::Group && paused != scope);
        if *scope == Scope::Group {
            self.wish_for(Wish::In);
        }
        self.refresh().await;
    }

    pub async fn set_plan(&self, plan: GroupPlan) {
        self.pool.feed(Instant::now(), |scheduler| scheduler.tune(&plan));
        self.callbacks.tune(&plan);
        self.plan.replace(Rc::new(plan));
        self.refresh().await;
    }

    async fn refresh(&self) {
        let mail: Vec<_> =
            self.queues.borrow().values().map(|at| at.send(Command::Refresh)).collect();
        // A queue that has stopped meanwhile has nothing to learn.
        join_all(mail).await;
    }

    /// The queues that run here.
    pub fn owned(&self) -> Vec<MessageQueue> {
        self.queues.borrow().keys().cloned().collect()
    }

    /// Moves a queue, which may still be on its way here. False if it does not come in time.
    pub async fn seek(&self, queue: &MessageQueue, offset: u64) -> bool {
        let deadline = Instant::now() + self.client.plan().request_timeout;
        loop {
            let mail = self.queues.borrow().get(queue).map(|at| at.send(Command::Refresh));
            match mail {
                Some(mail) => {
                    self.resets.insert(queue, offset);
                    return mail.await.is_ok();
                }
                None if Instant::now() >= deadline => return false,
                None => sleep(OWNERSHIP_CHECK).await,
            }
        }
    }

    /// Stores every queue's progress now, and names the queues for which that failed.
    pub async fn commit(&self) -> Vec<MessageQueue> {
        let patience = self.client.plan().request_timeout * 2;
        let commits: Vec<_> = (self.queues.borrow().iter())
            .map(|(queue, address)| {
                let (done, stored) = oneshot::channel();
                address.do_send(Command::Commit(done));
                let queue = queue.clone();
                async move { (timeout(patience, stored).await != Ok(Ok(()))).then_some(queue) }
            })
            .collect();
        join_all(commits).await.into_iter().flatten().collect()
    }
}
