//! JSON as fastjson writes it, where a key can also be a bare integer or a whole object.

use std::io;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::ser::Formatter;

use super::DecodeError;

/// No body of the protocol nests a quarter as deep.
const MAX_DEPTH: usize = 64;

/// Reads a body. A key that is an object reaches `T` as a string that holds the object's text.
pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, DecodeError> {
    serde_json::from_slice(&quote_keys(body)?).map_err(|error| refusal("a JSON body", &error))
}

/// Writes a body. Unlike `serde_json`, it gives a map of queues the object keys that Java needs.
pub(crate) fn write(body: &impl Serialize) -> Bytes {
    let mut text = Vec::new();
    body.serialize(&mut serde_json::Serializer::with_formatter(&mut text, VerbatimBytes))
        .expect("the protocol's bodies have only strings, integers and queues as keys");
    text.into()
}

/// Lets a value write text that `serde_json` would refuse, by serializing it as bytes.
struct VerbatimBytes;

impl Formatter for VerbatimBytes {
    fn write_byte_array<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &[u8],
    ) -> io::Result<()> {
        out.write_all(text)
    }
}

/// serde's errors can quote the peer's text at any length, and not always escaped.
pub(super) fn refusal(what: &str, error: &serde_json::Error) -> DecodeError {
    let mut message = format!("{what} is malformed: ");
    for character in error.to_string().chars().take(200) {
        if character.is_control() {
            message.extend(character.escape_debug());
        } else {
            message.push(character);
        }
    }
    DecodeError::new(message)
}

/// Turns every key into a string. All else is copied, for `serde_json` to judge.
fn quote_keys(mut rest: &[u8]) -> Result<Vec<u8>, DecodeError> {
    let mut standard = Vec::with_capacity(rest.len() + 16);
    let mut open = Vec::new();
    let mut at_key = false;
    while let Some(&byte) = rest.first() {
        let (length, needs_quotes) = match byte {
            b'"' => (string_length(rest), false),
            b'{' if at_key => (object_length(rest), true),
            b'-' | b'0'..=b'9' if at_key => {
                (1 + rest[1..].iter().take_while(|byte| byte.is_ascii_digit()).count(), true)
            }
            _ => (1, false),
        };
        let token;
        (token, rest) = rest.split_at(length);
        if needs_quotes {
            standard.extend_from_slice(&write(&String::from_utf8_lossy(token)));
            at_key = false;
            continue;
        }
        standard.extend_from_slice(token);
        match byte {
            b'{' | b'[' if open.len() == MAX_DEPTH => {
                return Err(DecodeError::new(format_args!(
                    "a JSON body nests more than {MAX_DEPTH} levels deep"
                )));
            }
            b'{' | b'[' => open.push(byte),
            b'}' | b']' => drop(open.pop()),
            _ => {}
        }
        if !byte.is_ascii_whitespace() {
            at_key = matches!(byte, b'{' | b',') && open.last() == Some(&b'{');
        }
    }
    Ok(standard)
}

/// The length of the string that `text` starts with, or of all `text` if it is never closed.
fn string_length(text: &[u8]) -> usize {
    let mut at = 1;
    while let Some(&byte) = text.get(at) {
        match byte {
            b'"' => return at + 1,
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
    text.len()
}

/// The length of the object that `text` starts with, or of all `text` if it is never closed.
fn object_length(text: &[u8]) -> usize {
    let (mut at, mut depth) = (1, 1_usize);
    while depth > 0 && at < text.len() {
        match text[at] {
            b'"' => at += string_length(&text[at..]) - 1,
            b'{' => depth += 1,
            b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    at
}
