//! Lets the simulation make an actor panic, or hang.

use std::cell::{Cell, RefCell};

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
pub(crate) struct Tripwires {
    wires: RefCell<Vec<(Level, oneshot::Sender<()>)>>,
    /// These actors read their mail, and do nothing else.
    pub wedged: Cell<Option<Level>>,
}

impl Tripwires {
    pub(super) fn lay<A: Actor<Context = Context<A>>>(&self, level: Level, ctx: &mut Context<A>) {
        let (wire, tripped) = oneshot::channel();
        self.wires.borrow_mut().push((level, wire));
        ctx.spawn(wrap_future(async {
            if tripped.await.is_ok() {
                // Unlike `panic!`, it prints nothing.
                std::panic::resume_unwind(Box::new("sabotage"));
            }
        }));
    }

    pub(super) fn is_wedged(&self, level: Level) -> bool {
        self.wedged.get() == Some(level)
    }

    /// Has the oldest actor of this level panic.
    pub fn trip(&self, level: Level) {
        let mut wires = self.wires.borrow_mut();
        wires.retain(|(_, wire)| !wire.is_closed());
        if let Some(place) = wires.iter().position(|(of, _)| *of == level) {
            let _ = wires.remove(place).1.send(());
        }
    }
}
