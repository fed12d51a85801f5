//! The two ways to compare a property's text with a number.

use std::cmp::Ordering;

use super::{Mismatch, Operand};

/// Compares whole numbers exactly, and others as 64-bit floats. `None` if one is not a number.
pub(super) fn by_value(value: &str, other: &Operand) -> Option<Ordering> {
    let (other_whole, other_double) = match *other {
        Operand::Int(number) => (Some(number.into()), number.into()),
        Operand::Long(number) => (Some(number.into()), number as f64),
        Operand::Double(number) => (None, number),
        Operand::Text(ref text) => (whole(text), double(text).ok()?),
        Operand::Property(_) | Operand::Boolean(_) => return None,
    };
    match whole(value).zip(other_whole) {
        Some((value, other)) => Some(value.cmp(&other)),
        None => double(value).ok()?.partial_cmp(&other_double),
    }
}

/// Reads `value` as the type of `other`, as Java does.
pub(super) fn as_a_broker(value: &str, other: &Operand) -> Result<Ordering, Mismatch> {
    Ok(match other {
        Operand::Int(number) => value.parse::<i32>().map_err(|_| Mismatch)?.cmp(number),
        Operand::Long(number) => value.parse::<i64>().map_err(|_| Mismatch)?.cmp(number),
        Operand::Double(number) => double(value)?.total_cmp(number),
        Operand::Text(text) => double(value)?.total_cmp(&double(text)?),
        Operand::Property(_) | Operand::Boolean(_) => return Err(Mismatch),
    })
}

impl Operand {
    pub(super) fn as_double(&self) -> Option<f64> {
        match *self {
            Self::Int(number) => Some(number.into()),
            Self::Long(number) => Some(number as f64),
            Self::Double(number) => Some(number),
            _ => None,
        }
    }
}

/// Reads `12` and `12.00`.
fn whole(text: &str) -> Option<i128> {
    let text = text.trim_matches(|c| c <= ' ');
    let (digits, fraction) = text.split_once('.').unwrap_or((text, ""));
    digits.parse().ok().filter(|_| fraction.bytes().all(|digit| digit == b'0'))
}

/// Reads a number as Java's `Double.valueOf` does, hexadecimal ones apart.
fn double(text: &str) -> Result<f64, Mismatch> {
    let text = text.trim_matches(|c| c <= ' ');
    let digits = match text.strip_prefix(['+', '-']).unwrap_or(text) {
        "NaN" => return Ok(f64::NAN.abs()),
        "Infinity" => text,
        other if other.starts_with(char::is_alphabetic) => return Err(Mismatch),
        _ => text.strip_suffix(['d', 'D', 'f', 'F']).unwrap_or(text),
    };
    digits.parse().map_err(|_| Mismatch)
}
