//! How one broker can make a copy wait: at a delay level, or on 5.x with its timer.

use std::time::Duration;

use crate::protocol::{Frame, properties, response};

/// 5.3.2. Older brokers have a timer too, but do not tell when they give a timed copy up.
const TIMER_FROM_VERSION: i32 = 477;
/// Well within a broker's default limit and its default retention.
const LONGEST_TIMER: Duration = Duration::from_secs(24 * 3600);
const SHORTEST_TIMER: Duration = Duration::from_secs(1);
/// More seconds than any broker's timer allows.
const IMPOSSIBLE_TIMER: &str = "9999999999";

#[derive(Debug, Clone)]
pub(super) struct Delays {
    /// In the broker's order, which need not be rising.
    pub levels: Vec<Duration>,
    /// The broker has named the levels itself.
    are_levels_certain: bool,
    /// `None` without a timer.
    longest_timer: Option<Duration>,
    is_version_4: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Delay {
    /// Levels count from 1.
    Level(usize),
    Timer(Duration),
}

impl Delays {
    /// From the reply to a request for the broker's settings, which may be a refusal.
    pub fn new(settings: &Frame, configured: &[Duration]) -> Self {
        let text = String::from_utf8_lossy(&settings.body);
        let listed = text.lines().find_map(|line| line.strip_prefix("messageDelayLevel="));
        let levels = listed.filter(|_| settings.code == response::SUCCESS).and_then(parse_levels);
        Self {
            are_levels_certain: levels.is_some(),
            levels: levels.unwrap_or_else(|| configured.to_vec()),
            longest_timer: (settings.version >= TIMER_FROM_VERSION).then_some(LONGEST_TIMER),
            is_version_4: settings.is_from_version_4(),
        }
    }

    /// How to wait for at least `wanted`, and what remains if the broker cannot wait so long.
    pub fn choose(&self, wanted: Duration) -> (Delay, Duration) {
        let levels = || self.levels.iter().copied().zip(1..);
        let enough = levels().filter(|(length, _)| *length >= wanted).min();
        let (length, level) = enough.or_else(|| levels().max()).unwrap_or((wanted, 1));
        match self.longest_timer {
            // A level costs the broker less.
            Some(longest) if length != wanted || !self.are_levels_certain => {
                (Delay::Timer(wanted.min(longest)), wanted.saturating_sub(longest))
            }
            _ => (Delay::Level(level), wanted.saturating_sub(length)),
        }
    }

    /// The properties that ask for `delay`.
    pub fn encode(&self, delay: Delay) -> String {
        match delay {
            // While a group holds locks, a 5.x broker drops the level and makes the copy a dead
            // letter. Only then does it look at the timer, and so it refuses the copy instead.
            Delay::Level(level) => properties::encode([
                (properties::DELAY, level.to_string().as_str()),
                (
                    properties::TIMER_DELAY_SEC,
                    if self.is_version_4 { "" } else { IMPOSSIBLE_TIMER },
                ),
            ]),
            Delay::Timer(length) => {
                let millis = length.as_nanos().div_ceil(1_000_000).to_string();
                properties::encode([(properties::TIMER_DELAY_MS, millis)])
            }
        }
    }

    /// The broker has refused a timer of this length, so it has a lower limit.
    pub fn shorten_timer(&mut self, refused: Duration) {
        let shorter = self.longest_timer.map(|longest| longest.min(refused / 2));
        self.longest_timer = shorter.filter(|shorter| *shorter >= SHORTEST_TIMER);
    }

    pub fn forget_timer(&mut self) {
        self.longest_timer = None;
    }
}

/// A broker's `messageDelayLevel`, such as `1s 5s 2m 1h 1d`.
fn parse_levels(text: &str) -> Option<Vec<Duration>> {
    let parse = |level: &str| {
        let units = [('s', 1), ('m', 60), ('h', 3600), ('d', 24 * 3600)];
        let (number, unit) =
            units.into_iter().find_map(|(sign, unit)| Some((level.strip_suffix(sign)?, unit)))?;
        Some(Duration::from_secs(u64::from(number.parse::<u32>().ok()?) * unit))
    };
    let levels: Vec<_> = text.split_whitespace().map(parse).collect::<Option<_>>()?;
    levels.iter().any(|level| !level.is_zero()).then_some(levels)
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn secs(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn delays(version: i32, levels: &str) -> Delays {
        let mut reply = Frame::response(0).with_body(format!("a=b\nmessageDelayLevel={levels}\n"));
        reply.version = version;
        Delays::new(&reply, &[secs(1), secs(5)])
    }

    #[test]
    fn a_delay_rounds_up_to_the_shortest_level_that_is_enough_in_any_order() {
        let delays = delays(407, "90s 5s 10s 1m");
        let chosen = [0, 5, 6, 11, 61].map(|seconds| delays.choose(secs(seconds)));
        assert_eq!(chosen, [2, 2, 3, 4, 1].map(|level| (Delay::Level(level), secs(0))));
        assert_eq!(delays.choose(secs(100)), (Delay::Level(1), secs(10)));
    }

    #[test]
    fn the_timer_takes_what_no_level_is_known_to_match() {
        assert_eq!(delays(513, "1s 5s").choose(secs(5)), (Delay::Level(2), secs(0)));
        assert_eq!(delays(513, "1s 5s").choose(secs(4)), (Delay::Timer(secs(4)), secs(0)));
        for unreadable in ["", "0s", "5", "5x", "-1s", "é"] {
            assert_eq!(delays(513, unreadable).choose(secs(5)).0, Delay::Timer(secs(5)));
            assert_eq!(delays(407, unreadable).choose(secs(5)).0, Delay::Level(2));
        }
    }

    #[test]
    fn a_timer_that_is_refused_gets_shorter_and_then_gives_way_to_the_levels() {
        let mut delays = delays(513, "1s 5s");
        assert_eq!(delays.choose(LONGEST_TIMER * 3), (Delay::Timer(LONGEST_TIMER), secs(172_800)));
        delays.shorten_timer(secs(8));
        assert_eq!(delays.choose(secs(9)), (Delay::Timer(secs(4)), secs(5)));
        delays.shorten_timer(secs(1));
        assert_eq!(delays.choose(secs(9)), (Delay::Level(2), secs(4)));
    }
}
