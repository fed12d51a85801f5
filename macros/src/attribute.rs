//! Reads and checks the keys of `#[consumer(..)]`.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use rocketmq_actors_syntax as syntax;
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Error, Expr, ExprLit, Lit, Meta, Result, Token};

/// A key, and an example of it for error messages.
type Key = (&'static str, &'static str);

const KEYS: &[Key] = &[
    ("topic", r#"topic = "orders""#),
    ("tag", r#"tag = "created || paid""#),
    ("sql", r#"sql = "region = 'eu' AND total > 100""#),
    ("timeout", r#"timeout = "30s""#),
    ("retry", r#"retry(attempts = 5, backoff = "1s")"#),
    ("breaker", r#"breaker(failure_rate = 0.9, patience = "15m")"#),
    ("on_undecodable", r#"on_undecodable = "retry""#),
    ("batch", r#"batch(size = 500, wait = "200ms")"#),
];
const RETRY_KEYS: &[Key] = &[
    ("attempts", "attempts = 5"),
    ("backoff", r#"backoff = "1s""#),
    ("max_backoff", r#"max_backoff = "1m""#),
];
const BREAKER_KEYS: &[Key] = &[
    ("failure_rate", "failure_rate = 0.9"),
    ("min_calls", "min_calls = 20"),
    ("patience", r#"patience = "15m""#),
];
const BATCH_KEYS: &[Key] =
    &[("size", "size = 500"), ("bytes", r#"bytes = "4MiB""#), ("wait", r#"wait = "200ms""#)];

pub struct Attribute {
    pub topics: TokenStream,
    pub tag: Option<TokenStream>,
    pub sql: Option<String>,
    pub timeout: Option<Duration>,
    pub retry: Option<Retry>,
    pub breaker: Option<Breaker>,
    pub retries_undecodable: Option<bool>,
    pub batch: Option<Batch>,
}

pub struct Retry {
    pub attempts: Option<u32>,
    pub backoff: Option<Duration>,
    pub max_backoff: Option<Duration>,
}

#[derive(Default)]
pub struct Breaker {
    pub is_on: bool,
    pub failure_rate: Option<f64>,
    pub min_calls: Option<u64>,
    pub patience: Option<Duration>,
}

pub struct Batch {
    /// The key as written, to point at when the function takes no `Batch`.
    pub written: Meta,
    pub size: Option<usize>,
    pub bytes: Option<usize>,
    pub wait: Option<Duration>,
}

impl Attribute {
    pub fn parse(tokens: TokenStream) -> Result<Self> {
        let entries = Entries::parse(tokens, KEYS)?;
        let topics = entries.read("topic", Entry::topics)?.ok_or_else(|| {
            let fix = r#"a handler needs a topic; write `#[consumer(topic = "orders")]`"#;
            Error::new(Span::call_site(), fix)
        })?;
        Ok(Self {
            topics,
            tag: entries.read("tag", Entry::tags)?,
            sql: entries.read("sql", Entry::condition)?,
            timeout: entries.read("timeout", Entry::positive_duration)?,
            retry: entries.read("retry", Retry::parse)?,
            breaker: entries.read("breaker", Breaker::parse)?,
            retries_undecodable: entries.read("on_undecodable", Entry::retries)?,
            batch: entries.read("batch", Batch::parse)?,
        })
    }
}

impl Retry {
    fn parse(entry: &Entry) -> Result<Self> {
        let entries = entry.list(RETRY_KEYS)?;
        let attempts = entries.read("attempts", |entry| entry.number(syntax::ATTEMPTS))?;
        let backoff = entries.read("backoff", Entry::positive_duration)?;
        let max_backoff = entries.read("max_backoff", |entry| {
            let max = entry.positive_duration()?;
            if backoff.is_some_and(|backoff| backoff > max) {
                return Err(entry.error("`max_backoff` is below `backoff`; raise it or remove it"));
            }
            Ok(max)
        })?;
        Ok(Self { attempts, backoff, max_backoff })
    }
}

impl Breaker {
    fn parse(entry: &Entry) -> Result<Self> {
        match (entry.literal(), &entry.meta) {
            (Some(Lit::Bool(is_on)), _) => {
                return Ok(Self { is_on: is_on.value, ..Self::default() });
            }
            (_, Meta::List(_)) => {}
            _ => return Err(entry.expected("`false`, or keys in parentheses")),
        }
        let entries = entry.list(BREAKER_KEYS)?;
        Ok(Self {
            is_on: true,
            failure_rate: entries.read("failure_rate", |it| it.number(syntax::FAILURE_RATE))?,
            min_calls: entries.read("min_calls", |entry| entry.number(syntax::BREAKER_CALLS))?,
            patience: entries.read("patience", Entry::positive_duration)?,
        })
    }
}

impl Batch {
    fn parse(entry: &Entry) -> Result<Self> {
        let entries = entry.list(BATCH_KEYS)?;
        Ok(Self {
            written: entry.meta.clone(),
            size: entries.read("size", |entry| entry.number(syntax::BATCH_SIZE))?,
            bytes: entries.read("bytes", Entry::positive_size)?,
            wait: entries.read("wait", |entry| entry.text(syntax::parse_duration))?,
        })
    }
}

/// A comma-separated list in which every key is known and none repeats.
struct Entries(Vec<Entry>);

impl Entries {
    fn parse(tokens: TokenStream, keys: &[Key]) -> Result<Self> {
        let metas =
            Punctuated::<Meta, Token![,]>::parse_terminated.parse2(tokens).map_err(|error| {
                let example = keys[0].1;
                let fix = format!("expected keys with commas between them, such as `{example}`");
                Error::new(error.span(), fix)
            })?;
        let mut entries: Vec<Entry> = Vec::new();
        for meta in metas {
            let path = meta.path();
            let Some(&(key, example)) = keys.iter().find(|(key, _)| path.is_ident(key)) else {
                return Err(unknown_key(path, keys));
            };
            if entries.iter().any(|entry| entry.key == key) {
                let fix = match key {
                    "topic" => r#"list them, as in `topic = ["orders", "refunds"]`"#,
                    "tag" => r#"join the tags, as in `tag = "created || paid"`"#,
                    _ => "remove one",
                };
                return Err(Error::new_spanned(path, format!("`{key}` is given twice; {fix}")));
            }
            entries.push(Entry { key, example, meta });
        }
        Ok(Self(entries))
    }

    fn read<T>(&self, key: &str, read: impl FnOnce(&Entry) -> Result<T>) -> Result<Option<T>> {
        self.0.iter().find(|entry| entry.key == key).map(read).transpose()
    }
}

fn unknown_key(path: &syn::Path, keys: &[Key]) -> Error {
    let typo = path.get_ident().map(ToString::to_string).unwrap_or_default();
    let names = || keys.iter().map(|&(key, _)| key);
    let nested = [("retry", RETRY_KEYS), ("breaker", BREAKER_KEYS), ("batch", BATCH_KEYS)]
        .into_iter()
        .find_map(|(parent, keys)| Some((parent, keys.iter().find(|&&(key, _)| key == typo)?.1)));
    let fix = if let Some((parent, example)) = nested {
        format!("it belongs in `{parent}({example})`")
    } else if KEYS.iter().any(|&(key, _)| key == typo) {
        "it belongs outside these parentheses, beside `topic`".to_owned()
    } else if let Some(key) = syntax::suggest(&typo, names()) {
        format!("did you mean `{key}`?")
    } else {
        format!(
            "the keys here are `{}`, and other settings go in the configuration file",
            names().collect::<Vec<_>>().join("`, `")
        )
    };
    Error::new_spanned(path, format!("unknown key `{}`; {fix}", path.to_token_stream()))
}

/// One `key = value` or `key(..)`.
struct Entry {
    key: &'static str,
    example: &'static str,
    meta: Meta,
}

impl Entry {
    /// Literals are checked here, and all else when the app starts.
    fn topics(&self) -> Result<TokenStream> {
        let value = self.value().ok_or_else(|| self.expected("a name, a constant or a list"))?;
        let entries = match value {
            Expr::Array(list) if list.elems.is_empty() => return Err(self.expected("a name")),
            Expr::Array(list) => list.elems.iter().map(ungrouped).collect(),
            one => vec![one],
        };
        for entry in entries {
            match entry {
                Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => {
                    syntax::check_topic(&text.value())
                        .map_err(|error| Error::new_spanned(text, error))?
                }
                Expr::Lit(_) => return Err(self.expected("a name, a constant or a list")),
                _ => {}
            }
        }
        Ok(value.to_token_stream())
    }

    fn tags(&self) -> Result<TokenStream> {
        match self.value() {
            Some(constant @ Expr::Path(_)) => Ok(constant.to_token_stream()),
            _ => Ok(self.text(syntax::TagExpression::parse)?.to_string().into_token_stream()),
        }
    }

    fn condition(&self) -> Result<String> {
        Ok(self.text(syntax::Condition::parse)?.to_string())
    }

    fn retries(&self) -> Result<bool> {
        self.text(|text| match text {
            "retry" | "dead_letter" => Ok(text == "retry"),
            _ => Err(format!(r#"{text:?} is not a choice; write "retry" or "dead_letter""#)),
        })
    }

    fn positive_duration(&self) -> Result<Duration> {
        self.above_zero(self.text(syntax::parse_duration)?)
    }

    fn positive_size(&self) -> Result<usize> {
        self.above_zero(self.text(syntax::parse_size)?)
    }

    fn above_zero<T: Default + PartialEq>(&self, value: T) -> Result<T> {
        if value == T::default() { Err(self.expected("a value above zero")) } else { Ok(value) }
    }

    fn text<T, E: Display>(&self, parse: impl Fn(&str) -> std::result::Result<T, E>) -> Result<T> {
        match self.literal() {
            Some(Lit::Str(text)) => parse(&text.value()).map_err(|error| self.error(error)),
            _ => Err(self.expected("a string literal")),
        }
    }

    fn number<T: FromStr + PartialOrd + Display>(&self, range: RangeInclusive<T>) -> Result<T> {
        let digits = match self.literal() {
            Some(Lit::Int(number)) => number.base10_digits(),
            Some(Lit::Float(number)) => number.base10_digits(),
            _ => "",
        };
        if let Ok(number) = digits.parse()
            && range.contains(&number)
        {
            return Ok(number);
        }
        Err(self.expected(&format!("a number from {} to {}", range.start(), range.end())))
    }

    fn list(&self, keys: &[Key]) -> Result<Entries> {
        match &self.meta {
            Meta::List(list) => Entries::parse(list.tokens.clone(), keys),
            _ => Err(self.expected("keys in parentheses")),
        }
    }

    fn value(&self) -> Option<&Expr> {
        if let Meta::NameValue(pair) = &self.meta { Some(ungrouped(&pair.value)) } else { None }
    }

    fn literal(&self) -> Option<&Lit> {
        if let Expr::Lit(ExprLit { lit, .. }) = self.value()? { Some(lit) } else { None }
    }

    fn expected(&self, what: &str) -> Error {
        self.error(format!("`{}` takes {what}, as in `{}`", self.key, self.example))
    }

    fn error(&self, message: impl Display) -> Error {
        match &self.meta {
            Meta::NameValue(pair) => Error::new_spanned(&pair.value, message),
            meta => Error::new_spanned(meta, message),
        }
    }
}

/// A value that came through `macro_rules!` is wrapped in invisible groups.
fn ungrouped(value: &Expr) -> &Expr {
    if let Expr::Group(group) = value { ungrouped(&group.expr) } else { value }
}
