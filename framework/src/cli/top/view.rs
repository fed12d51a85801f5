//! Draws the screen, from the same text that `rmqa lag` prints.

use std::time::Duration;

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Text};
use ratatui::widgets::{RenderDirection, Sparkline};

use super::state::{Group, State};
use crate::cli::lag::text;
use crate::cli::output::Page;
use crate::cli::status::reasons::Kind;
use crate::status::rough;

/// A narrower screen cuts the text off, which reads better than a word on each line.
const NARROWEST_PAGE: u16 = 40;
/// Figures that are overdue by this much are marked as old.
const LATE: Duration = Duration::from_secs(5);
/// A sparkline is full only at this lag or more, so that a few messages look like a few.
const LOWEST_FULL_LAG: u64 = 16;
/// Sparklines take whole numbers.
const RATE_SCALE: f64 = 100.0;

pub fn draw(frame: &mut Frame<'_>, state: &mut State) {
    let page = Page::of_width(frame.area().width.max(NARROWEST_PAGE));
    let [body, footer] = Layout::vertical([Fill(1), Length(1)]).areas(frame.area());
    let keys = if state.scroll.is_some() {
        draw_group(frame, body, state, page);
        "↑↓ scroll   Esc back   q quit".to_owned()
    } else {
        draw_list(frame, body, state, page);
        let (number, count) = (state.selected + 1, state.groups.len());
        format!("↑↓ select ({number} of {count})   Enter queues, members and reasons   q quit")
    };
    frame.render_widget(keys.dim(), footer);
}

/// Two lines for each group, and below them the selected group's worst reason.
fn draw_list(frame: &mut Frame<'_>, area: Rect, state: &State, page: Page) {
    let selected = &state.groups[state.selected];
    let worst = selected.report.as_ref().and_then(|report| report.reasons.all().first());
    let note = failure(selected, page).or(worst.map(|reason| reason.render(page)));
    let [titles, list, below] =
        Layout::vertical([Length(1), Fill(1), Length(area.height / 4)]).areas(area);
    frame.render_widget(Text::from(note.unwrap_or_default()), below);

    let lines = group_lines(&state.groups, state.interval, page);
    frame.render_widget(lines[0].as_str().bold(), titles);
    let room = usize::from(list.height / 2).max(1);
    let groups = state.groups.iter().zip(&lines[1..]).enumerate();
    let mut rows = list.rows();
    for (index, (group, line)) in groups.skip(state.selected / room * room).take(room) {
        let style = if index == state.selected { style(group).reversed() } else { style(group) };
        rows.next().into_iter().for_each(|row| frame.render_widget(Line::styled(line, style), row));
        rows.next().into_iter().for_each(|row| draw_sparklines(frame, row, group));
    }
}

fn draw_group(frame: &mut Frame<'_>, area: Rect, state: &mut State, page: Page) {
    let group = &state.groups[state.selected];
    let [titles, figures, charts, rest] =
        Layout::vertical([Length(1), Length(1), Length(area.height / 8), Fill(1)]).areas(area);
    let lines = group_lines(std::slice::from_ref(group), state.interval, page);
    frame.render_widget(lines[0].as_str().bold(), titles);
    frame.render_widget(Line::styled(&lines[1], style(group)), figures);
    draw_sparklines(frame, charts, group);

    let mut body = failure(group, page).map(|it| format!("\n{it}")).unwrap_or_default();
    if let Some(report) = &group.report {
        body += &text::reasons(report, page);
        body.extend(report.warnings.iter().map(|warning| page.note("warning:", warning)));
        body += &(text::queues(report, page) + &text::members(report, page));
    }
    let last = body.lines().count().saturating_sub(rest.height.into());
    let scroll = state.scroll.insert(state.scroll.unwrap_or_default().min(last));
    frame.render_widget(Text::from_iter(body.lines().skip(*scroll)), rest);
}

fn group_lines(groups: &[Group], interval: Duration, page: Page) -> Vec<String> {
    let cells = |group: &Group| {
        let dashes = || std::array::from_fn(|_| "-".to_owned());
        let mut cells = group.report.as_ref().map_or_else(dashes, text::figures);
        let silence = group.updated.elapsed();
        if group.error.is_some() || silence > interval + LATE {
            cells[6] = format!("no figures for {}", rough(silence));
        } else if group.report.is_none() {
            cells[6] = "asking".to_owned();
        }
        cells
    };
    text::group_lines(groups.iter().map(|group| (&*group.name, cells(group))), page)
}

fn failure(group: &Group, page: Page) -> Option<String> {
    Some(page.note("error:", group.error.as_ref()?))
}

fn style(group: &Group) -> Style {
    let worst = group.report.as_ref().and_then(|report| report.reasons.all().first());
    match worst.map(|reason| reason.kind) {
        _ if group.error.is_some() => Color::Red.into(),
        Some(Kind::Queue | Kind::Unowned | Kind::Warning) => Color::Yellow.into(),
        Some(_) => Color::Red.into(),
        None => Style::new(),
    }
}

fn draw_sparklines(frame: &mut Frame<'_>, area: Rect, group: &Group) {
    let rates = group.history.iter().map(|it| it.map(|(rate, _)| (rate * RATE_SCALE) as u64));
    let lags = group.history.iter().map(|it| it.map(|(_, lag)| lag));
    let charts = [
        ("rate", Vec::from_iter(rates), RATE_SCALE as u64, Color::Green),
        ("lag", Vec::from_iter(lags), LOWEST_FULL_LAG, Color::Cyan),
    ];
    let halves: [Rect; 2] = Layout::horizontal([Fill(1); 2]).areas(area);
    for ((label, mut values, lowest_full, color), half) in charts.into_iter().zip(halves) {
        let [left, chart] = Layout::horizontal([Length(6), Fill(1)]).spacing(1).areas(half);
        values.truncate(chart.width.into());
        let full = values.iter().flatten().copied().fold(lowest_full, u64::max);
        // Whatever is above zero gets at least the lowest of a row's eight steps.
        let steps = u64::from(chart.height) * 8;
        let height = |value: u64| (value as f64 / full as f64 * steps as f64).ceil() as u64;
        let sparkline = Sparkline::default()
            .data(values.into_iter().map(|value| value.map(height)))
            .max(steps)
            .direction(RenderDirection::RightToLeft)
            .absent_value_symbol("?")
            .style(color);
        frame.render_widget(Line::from(label).dim().right_aligned(), left);
        frame.render_widget(sparkline, chart);
    }
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use ratatui::crossterm::event::KeyCode;

    use super::*;

    #[test]
    fn a_screen_of_any_size_is_drawn_and_shows_the_selected_group_if_it_can() {
        let mut state = State::new((0..30).map(|n| format!("group{n}")), Duration::ZERO);
        state.groups[29].update(Err("no\u{1b}[2J answer".into()));
        state.groups[29].history.extend([Some((f64::MAX, u64::MAX)), Some((0.0, 0))]);
        for key in [KeyCode::End, KeyCode::Enter, KeyCode::End] {
            state.press(key);
            for (width, height) in [0, 1, 7, 80]
                .into_iter()
                .flat_map(|width| [0, 1, 2, 3, 24].map(|height| (width, height)))
            {
                let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
                terminal.draw(|frame| draw(frame, &mut state)).unwrap();
                if (width, height) == (80, 24) {
                    let screen = terminal.backend().to_string();
                    assert!(
                        screen.contains("group29") && screen.contains("[2J answer"),
                        "{screen}"
                    );
                }
            }
        }
    }
}
