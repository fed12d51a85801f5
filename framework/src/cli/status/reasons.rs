//! Why a group is not moving: each cause once, however many queues or members give it.

use serde::Serialize;

use crate::cli::output::{Page, clean, count, pattern};
use crate::{GroupStatus, MessageQueue};

const BLOCKED: &str = "blocked by offset ";
const ID: &str = " (id \"";
const MOST_BLOCKERS: usize = 7;
const FAILED: &str = " failed with \"";

/// The worst comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    OpenBreaker,
    Problem,
    Topic,
    /// A broker has not told its part of the figures.
    Uncounted,
    NoMember,
    SilentMember,
    /// A queue waits for a message that has failed.
    Failure,
    Queue,
    Unowned,
    Warning,
}

#[derive(Clone, Serialize)]
pub struct Reason {
    pub kind: Kind,
    /// As the first of the queues or members gives it.
    pub text: String,
    pub queues: Vec<MessageQueue>,
    pub members: Vec<String>,
    /// A few words for the group's line.
    #[serde(skip)]
    title: String,
    /// Texts of one kind with the same cause are one reason.
    #[serde(skip)]
    cause: String,
    /// The messages that block its queues.
    #[serde(skip)]
    blockers: Vec<String>,
}

/// Sorted by kind.
#[derive(Clone, Default, Serialize)]
pub struct Reasons(Vec<Reason>);

impl Reasons {
    /// What the members say, each with its id.
    pub fn of_members<'a>(members: impl Iterator<Item = (&'a str, &'a GroupStatus)>) -> Self {
        let (mut reasons, mut breakers) = (Self::default(), Vec::new());
        for (id, status) in members {
            breakers.extend(status.open_breakers.iter().map(|breaker| (id, breaker)));
            for (kind, texts) in
                [(Kind::Problem, &status.problems), (Kind::Warning, &status.warnings)]
            {
                for text in texts {
                    let reason = reasons.entry(kind, first_clause(text), cause(text), text);
                    reason.add_member(id);
                }
            }
            for queue in &status.queues {
                let Some(text) = &queue.reason else { continue };
                let kind = if text.contains(FAILED) { Kind::Failure } else { Kind::Queue };
                let title = if text.starts_with(BLOCKED) { "blocked" } else { first_clause(text) };
                let reason = reasons.entry(kind, title, cause(text), text);
                reason.blockers.extend(blocker(text).map(|it| format!("{}: {it}", queue.queue)));
                reason.add_queue(&queue.queue);
                reason.add_member(id);
            }
        }
        breakers.sort_by(|(_, left), (_, right)| right.open_seconds.total_cmp(&left.open_seconds));
        for (id, breaker) in breakers {
            let (title, cause) = (format!("breaker open: {}", breaker.handler), &breaker.handler);
            reasons.entry(Kind::OpenBreaker, &title, cause.clone(), &breaker.reason).add_member(id);
        }
        reasons
    }

    /// A reason that the command has found itself.
    pub fn add(&mut self, kind: Kind, title: &str, text: &str) -> &mut Reason {
        self.entry(kind, title, text.to_owned(), text)
    }

    pub fn add_silent(&mut self, member: &str, error: &str) {
        let text = format!("it does not answer: {error}");
        self.entry(Kind::SilentMember, "member silent", cause(error), &text).add_member(member);
    }

    pub fn add_unowned(&mut self, queue: &MessageQueue) {
        self.add(Kind::Unowned, "no owner", "no member has it").add_queue(queue);
    }

    /// It takes the place of the members' warnings about the topic, which would say the same.
    pub fn add_of_topic(&mut self, topic: &str, title: &str, fault: &str) {
        let subject = format!("topic {topic:?}");
        self.0.retain(|it| it.kind != Kind::Warning || !it.text.starts_with(&subject));
        self.add(Kind::Topic, title, &format!("{subject} {fault}"));
    }

    fn entry(&mut self, kind: Kind, title: &str, cause: String, text: &str) -> &mut Reason {
        let known = self.0.iter().position(|it| it.kind == kind && it.cause == cause);
        let index = known.unwrap_or_else(|| {
            let (title, text) = (title.to_owned(), text.to_owned());
            let index = self.0.partition_point(|it| it.kind <= kind);
            let (queues, members, blockers) = Default::default();
            self.0.insert(index, Reason { kind, text, queues, members, title, cause, blockers });
            index
        });
        &mut self.0[index]
    }

    /// The worst in a few words.
    pub fn title(&self) -> Option<String> {
        let blocked = self.0.iter().filter(|it| it.title == "blocked").map(|it| it.queues.len());
        Some(match self.0.first()?.title.as_str() {
            "blocked" => format!("{} blocked", count(blocked.sum::<usize>(), "queue")),
            title => title.to_owned(),
        })
    }

    /// The worst comes first.
    pub fn all(&self) -> &[Reason] {
        &self.0
    }
}

impl Reason {
    fn add_queue(&mut self, queue: &MessageQueue) {
        if !self.queues.contains(queue) {
            self.queues.push(queue.clone());
        }
    }

    fn add_member(&mut self, id: &str) {
        if self.members.iter().all(|known| known != id) {
            self.members.push(id.to_owned());
        }
    }

    /// What it is about on one line, and then its text.
    pub fn render(&self, page: Page) -> String {
        let members = count(self.members.len(), "member");
        let subject = match (&self.queues[..], &self.members[..]) {
            _ if self.kind == Kind::OpenBreaker => {
                format!("handler {:?}, in {members}", self.cause)
            }
            ([], []) => return page.table([""], [[self.text.clone()]]),
            ([], [id]) => id.clone(),
            ([], _) => members,
            ([queue], _) => queue.to_string(),
            ([first, ..], _) => format!("{}, such as {first}", count(self.queues.len(), "queue")),
        };
        format!("{}\n{}", clean(subject), page.note(" ", &self.text))
    }

    /// Names the blocking messages that the text leaves out, so that each can be found.
    pub fn render_further_blockers(&self, page: Page) -> String {
        let further = self.blockers.iter().skip(1);
        let mut lines = Vec::from_iter(further.clone().take(MOST_BLOCKERS).cloned());
        let rest = further.len() - lines.len();
        lines.extend((rest > 0).then(|| format!("{rest} more; --json has them all")));
        lines.iter().map(|line| page.note(" ", format_args!("and {line}"))).collect()
    }
}

fn first_clause(text: &str) -> &str {
    let ends =
        [": ", "; ", ", ", " (", " since ", " until "].into_iter().filter_map(|end| text.find(end));
    let clause = &text[..ends.min().unwrap_or(text.len())];
    clause.trim_end()
}

/// The offset, the keys and the id of the message that a member's text is about.
fn blocker(text: &str) -> Option<String> {
    let (message, state) = split_unquoted(text.split_once(BLOCKED)?.1, ':');
    let names = state.find(ID).map_or("", |at| split_unquoted(&state[at..], ';').0);
    Some(format!("offset {message}{names}"))
}

/// What is left of a member's text without the message that it is about, numbers and times.
fn cause(text: &str) -> String {
    let Some((before, blockade)) = text.split_once(BLOCKED) else { return mask_unquoted(text) };
    let (_, state) = split_unquoted(blockade, ':');
    let state = state.split_once(ID).map_or(state, |(state, _)| state);
    // The same error is one cause, whether its message is waiting or being tried just now.
    let state = match state.split_once(FAILED) {
        Some((_, error)) => pattern(split_unquoted(&format!("\"{error}"), ';').0),
        None => mask_unquoted(split_unquoted(state, ';').0),
    };
    mask_unquoted(before) + &state
}

/// Quotes hold the names of topics, brokers and handlers, which may differ in just a digit.
fn mask_unquoted(text: &str) -> String {
    let parts = text.split('"').enumerate();
    parts.map(|(index, part)| if index % 2 == 0 { pattern(part) } else { part.into() }).collect()
}

/// The text before and after the first `mark` that is outside quotes.
fn split_unquoted(text: &str, mark: char) -> (&str, &str) {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let halves = text.split_once(|c| {
        is_quoted ^= c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        c == mark && !is_quoted
    });
    halves.unwrap_or((text, ""))
}

#[cfg(test)]
mod tests {
    use super::cause;

    #[test]
    fn a_cause_leaves_out_the_message_and_its_timing_but_not_the_error_or_a_name() {
        let blocked = |message: &str, state: &str| {
            cause(&format!("blocked by offset {message}: {state} (id \"{}\")", message.len()))
        };
        let down = blocked("7", r#"attempt 3 failed with "down; order 1"; next try in 8s"#);
        let message = r#"19, key "a: \"b\" failed with \"""#;
        let state = r#"attempt 12 failed with "down; order 2"; it is inside "bill""#;
        assert_eq!(blocked(message, state), down);
        assert_ne!(blocked("7", r#"attempt 3 failed with "down; no disk"; next try in 8s"#), down);

        let inside = r#"it is inside "bill1", and the queue has stood for"#;
        assert_eq!(
            blocked("1", &format!("{inside} 59s")),
            blocked("22", &format!("{inside} 1m 2s"))
        );
        assert_ne!(cause(r#"broker "b1" is unreachable"#), cause(r#"broker "b2" is unreachable"#));
    }
}
