//! Cuts a condition into words, strings, numbers and signs.

use winnow::ascii::{digit0, digit1};
use winnow::combinator::{alt, delimited, opt, repeat};
use winnow::token::{one_of, take_till, take_while};
use winnow::{Parser, Result};

use super::Mistake;

pub(super) const PLACEHOLDER: &str = "nothing has filled in this placeholder; write its value, or \
                                      set the key with an environment variable";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Token<'a> {
    Word(&'a str),
    /// Without its outer quotes, and with its inner ones still doubled.
    Text(&'a str),
    Number(&'a str),
    Sign(&'a str),
}

/// Each token with the text from its start on.
pub(super) fn split(mut text: &str) -> Result<Vec<(Token<'_>, &str)>, Mistake<'_>> {
    let mut tokens = Vec::new();
    loop {
        let rest = text.trim_ascii_start();
        if rest.is_empty() {
            return Ok(tokens);
        }
        text = rest;
        match (advice(rest), token(&mut text)) {
            (None, Ok(token)) => tokens.push((token, rest)),
            (problem, _) => {
                let problem = problem.unwrap_or(if rest.starts_with('\'') {
                    "this string is never closed; write a quote inside one as ''"
                } else {
                    "this character has no meaning here; a property's name has only ASCII \
                     letters, digits, `_` and `$`"
                });
                return Err(Mistake { rest, problem });
            }
        }
    }
}

fn token<'a>(input: &mut &'a str) -> Result<Token<'a>> {
    let begins_word = |c: char| c.is_ascii_alphabetic() || c == '_' || c == '$';
    let word =
        (one_of(begins_word), take_while(0.., |c: char| begins_word(c) || c.is_ascii_digit()));
    let inside = repeat::<_, _, (), _, _>(0.., alt((take_till(1.., '\''), "''")));
    let digits = alt(((digit1, opt(('.', digit0))).void(), ('.', digit1).void()));
    let exponent = (one_of(['e', 'E']), opt(one_of(['+', '-'])), digit1);
    alt((
        word.take().map(Token::Word),
        delimited('\'', inside.take(), '\'').map(Token::Text),
        (digits, opt(exponent), opt(one_of(['l', 'L']))).take().map(Token::Number),
        alt(("<>", "<=", ">=", one_of(['=', '<', '>', '(', ')', ',', '+', '-']).take()))
            .map(Token::Sign),
    ))
    .parse_next(input)
}

/// What other languages write where SQL writes something else.
fn advice(rest: &str) -> Option<&'static str> {
    let habits: [(&[&str], _); 8] = [
        (&["${", "#{", "{{"], PLACEHOLDER),
        (&["sql:"], "remove `sql:`"),
        (&["=="], "write `=`"),
        (&["!="], "write `<>`"),
        (&["&&"], "write AND"),
        (&["||"], "write OR"),
        (&["\"", "‘", "’", "“", "”"], "put a string in straight single quotes, as in 'eu'"),
        (&["--", "/*"], "remove the comment"),
    ];
    let begins = |signs: &[&str]| signs.iter().any(|sign| rest.starts_with(sign));
    habits.into_iter().find(|(signs, _)| begins(signs)).map(|(_, advice)| advice)
}
