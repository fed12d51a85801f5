//! What `rmqa top` knows, and where its reader is.

use std::collections::VecDeque;
use std::time::Duration;

use ratatui::crossterm::event::KeyCode;
use tokio::time::Instant;

use crate::BoxError;
use crate::cli::lag::report::Report;

/// More samples than a sparkline has columns.
const HISTORY: usize = 512;
const PAGE: isize = 10;

pub struct State {
    pub groups: Vec<Group>,
    pub interval: Duration,
    pub selected: usize,
    /// How many lines the selected group's page is scrolled by, if that is open.
    pub scroll: Option<usize>,
}

pub struct Group {
    pub name: String,
    /// The last that succeeded.
    pub report: Option<Report>,
    pub updated: Instant,
    /// Why the latest sample failed.
    pub error: Option<String>,
    /// The rate and the lag of each sample, the newest first. A failed one leaves a gap.
    pub history: VecDeque<Option<(f64, u64)>>,
}

impl State {
    pub fn new(names: impl Iterator<Item = String>, interval: Duration) -> Self {
        let (updated, history) = (Instant::now(), VecDeque::new);
        let group = |name| Group { name, report: None, updated, error: None, history: history() };
        Self { groups: names.map(group).collect(), interval, selected: 0, scroll: None }
    }

    pub fn press(&mut self, key: KeyCode) {
        let step = match key {
            KeyCode::Enter | KeyCode::Right => return self.scroll = self.scroll.or(Some(0)),
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace => return self.scroll = None,
            KeyCode::Up | KeyCode::Char('k') => -1,
            KeyCode::Down | KeyCode::Char('j') => 1,
            KeyCode::PageUp => -PAGE,
            KeyCode::PageDown | KeyCode::Char(' ') => PAGE,
            KeyCode::Home => isize::MIN,
            KeyCode::End => isize::MAX,
            _ => return,
        };
        match &mut self.scroll {
            // The view knows the page's length, and limits this.
            Some(scroll) => *scroll = scroll.saturating_add_signed(step),
            None => {
                self.selected = self.selected.saturating_add_signed(step).min(self.groups.len() - 1)
            }
        }
    }
}

impl Group {
    pub fn update(&mut self, report: Result<Report, BoxError>) {
        self.history.truncate(HISTORY);
        self.history.push_front(report.as_ref().ok().map(|it| (it.rate.unwrap_or(0.0), it.lag)));
        match report {
            Ok(report) => {
                (self.report, self.updated, self.error) = (Some(report), Instant::now(), None)
            }
            Err(error) => self.error = Some(error.to_string()),
        }
    }
}
