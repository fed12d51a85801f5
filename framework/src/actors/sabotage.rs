//! Lets the simulation make an actor panic.

use std::cell::RefCell;

use actix::fut::wrap_future;
use actix::{Actor, AsyncContext, Context};
use tokio::sync::oneshot;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Level {
    Consumer,
    Rebalance,
    ProcessQueue,
}

#[derive(Default)]
pub(crate) struct Tripwires(RefCell<Vec<(Level, oneshot::Sender<()>)>>);

impl Tripwires {
    pub(super) fn lay<A: Actor<Context = Context<A>>>(&self, level: Level, ctx: &mut Context<A>) {
        let (wire, tripped) = oneshot::channel();
        self.0.borrow_mut().push((level, wire));
        ctx.spawn(wrap_future(async {
            if tripped.await.is_ok() {
                // Unlike `panic!`, it prints nothing.
                std::panic::resume_unwind(Box::new("sabotage"));
            }
        }));
    }

    /// Has the oldest actor of this level panic.
    pub fn trip(&self, level: Level) {
        let mut wires = self.0.borrow_mut();
        wires.retain(|(_, wire)| !wire.is_closed());
        if let Some(place) = wires.iter().position(|(of, _)| *of == level) {
            let _ = wires.remove(place).1.send(());
        }
    }
}
