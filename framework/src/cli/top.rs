//! `rmqa top`. Each group is sampled at its own pace, so a slow broker holds up no key.

mod state;
mod terminal;
mod view;

use std::time::Duration;

use futures::StreamExt;
use futures::stream::{select_all, unfold};
use tokio::time::{interval, sleep};

use self::state::State;
use self::terminal::{Input, Terminal};
use super::lag::Scope;
use super::{Done, Session, Usage};

/// The screen tells how old its figures are, so it changes even while nothing arrives.
const REDRAW: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(super) struct Top {
    #[command(flatten)]
    scope: Scope,
}

impl Top {
    pub async fn run(&self, session: &Session) -> Done {
        if session.out.json || !Terminal::exists() {
            let advice = "`top` needs a terminal and prints no JSON; use `rmqa lag --watch`";
            return Err(Usage(advice.into()).into());
        }
        let (watches, pause) = (self.scope.watches(session).await?, self.scope.interval());
        let mut state = State::new(watches.iter().map(|watch| watch.group.clone()), pause);
        let mut reports = select_all(watches.into_iter().enumerate().map(|(index, watch)| {
            Box::pin(unfold((watch, Duration::ZERO), move |(mut watch, wait)| async move {
                sleep(wait).await;
                Some(((index, watch.report().await), (watch, pause)))
            }))
        }));
        let (mut terminal, mut redraws) = (Terminal::enter()?, interval(REDRAW));
        loop {
            terminal.draw(|frame| view::draw(frame, &mut state))?;
            tokio::select! {
                biased;
                input = terminal.input() => match input? {
                    Input::Quit => return Ok(()),
                    Input::Key(key) => state.press(key),
                    Input::Other => {}
                },
                Some((index, report)) = reports.next() => state.groups[index].update(report),
                _ = redraws.tick() => {}
            }
        }
    }
}
