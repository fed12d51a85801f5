//! The JSON header encoding. A 5.x broker answers every pull in it, so reading borrows its text.

use std::borrow::Cow;
use std::fmt;

use bytes::{BufMut, BytesMut};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::fields::Fields;
use super::{Frame, OTHER_LANGUAGE, language_name, language_number};
use crate::protocol::{DecodeError, json};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Outgoing<'a> {
    code: i32,
    ext_fields: &'a Fields,
    flag: i32,
    language: &'a str,
    opaque: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    remark: Option<&'a str>,
    version: i32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Incoming<'a> {
    code: i32,
    ext_fields: Option<Fields>,
    #[serde(default)]
    flag: i32,
    #[serde(borrow)]
    language: Option<Scalar<'a>>,
    #[serde(default)]
    opaque: i32,
    remark: Option<String>,
    #[serde(default)]
    version: i32,
}

pub(super) fn write(frame: &Frame, out: &mut BytesMut) {
    let header = Outgoing {
        code: frame.code,
        ext_fields: &frame.fields,
        flag: frame.flag,
        language: frame.language,
        opaque: frame.opaque,
        remark: frame.remark.as_deref(),
        version: frame.version,
    };
    serde_json::to_writer(out.writer(), &header).expect("strings and numbers serialize to memory");
}

pub(super) fn read(header: &[u8]) -> Result<Frame, DecodeError> {
    // The lossy way alone is several times slower on good text.
    let header = str::from_utf8(header).map_or_else(|_| String::from_utf8_lossy(header), Cow::from);
    let header: Incoming<'_> =
        serde_json::from_str(&header).map_err(|error| json::refusal("a frame's header", &error))?;
    let language = header.language.map_or(OTHER_LANGUAGE, |Scalar(name)| language_number(&name));
    Ok(Frame {
        opaque: header.opaque,
        remark: header.remark.filter(|remark| !remark.is_empty()),
        language: language_name(language),
        version: header.version,
        flag: header.flag,
        fields: header.ext_fields.unwrap_or_default(),
        ..Frame::request(header.code)
    })
}

impl Serialize for Fields {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Fields {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of header fields")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Scalar(key), Scalar(value))) = map.next_entry()? {
            self.push_str(&key, &value);
        }
        Ok(self)
    }
}

/// A string, or what Java reads as one: some clients write numbers and booleans bare.
struct Scalar<'a>(Cow<'a, str>);

impl<'de: 'a, 'a> Deserialize<'de> for Scalar<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ScalarVisitor).map(Self)
    }
}

struct ScalarVisitor;

impl<'de> Visitor<'de> for ScalarVisitor {
    type Value = Cow<'de, str>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string, an integer or a boolean")
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self::Value, E> {
        Ok(text.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Self::Value, E> {
        Ok(text.to_owned().into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Self::Value, E> {
        Ok(number.to_string().into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Self::Value, E> {
        Ok(number.to_string().into())
    }

    fn visit_bool<E>(self, truth: bool) -> Result<Self::Value, E> {
        Ok(truth.to_string().into())
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok("".into())
    }
}
