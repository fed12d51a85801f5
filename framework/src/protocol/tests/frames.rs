use bytes::{Bytes, BytesMut};
use proptest::prelude::*;

use super::{damaged, seeded};
use crate::protocol::{Frame, MAX_FRAME, frame_length, request};

const ENCODINGS: [fn(&Frame, &mut BytesMut); 2] = [Frame::encode, Frame::encode_json];

/// What follows the length prefix.
fn encoded(frame: &Frame, encode: fn(&Frame, &mut BytesMut)) -> Bytes {
    let mut out = BytesMut::from("an earlier frame");
    let start = out.len();
    encode(frame, &mut out);
    let rest = out.split_off(start + 4).freeze();
    assert_eq!(frame_length(out[start..].try_into().unwrap()), Ok(rest.len()));
    rest
}

fn with_json_header(header: &str) -> Bytes {
    [&(header.len() as u32).to_be_bytes(), header.as_bytes()].concat().into()
}

fn sample() -> Frame {
    Frame::request(request::PULL).with("topic", "T").with_remark("hi").with_body("body")
}

#[test]
fn a_binary_header_has_the_documented_layout() {
    let mut frame = sample().one_way();
    frame.opaque = 9;
    let expected = b"\x01\0\0\x23\0\x0B\x0C\x01\x99\0\0\0\x09\0\0\0\x02\0\0\0\x02hi\
                     \0\0\0\x0C\0\x05topic\0\0\0\x01Tbody";
    assert_eq!(encoded(&frame, Frame::encode), expected[..]);
}

#[test]
fn a_field_is_replaced_when_set_again_and_left_out_when_empty() {
    let frame = sample().with("queueId", 1).with("queueId", 2).with("topic", "");
    assert_eq!(frame.fields().collect::<Vec<_>>(), [("queueId", "2")]);
}

#[test]
fn a_bad_field_is_named_with_its_value_escaped() {
    let frame = sample().with("offset", "1\n2");
    let error = |key| frame.parse::<u64>(key).unwrap_err().to_string();
    assert_eq!(error("offset"), r#"the header field `offset` is "1\n2", not a valid u64"#);
    assert_eq!(error("maxOffset"), "the header field `maxOffset` is missing");
}

#[test]
fn a_json_header_may_have_bare_values_nulls_and_unknown_keys() {
    let header = r#"{"code":0,"flag":1,"language":"ZIG","remark":null,"new":[{}],
        "extFields":{"offset":-5,"force":true,"none":null,"text":"a\u0001b"}}"#;
    let frame = Frame::decode(with_json_header(header)).unwrap();
    assert!(frame.is_response() && !frame.is_one_way());
    assert_eq!((frame.language, frame.remark.as_deref()), ("OTHER", None));
    let fields: Vec<_> = frame.fields().collect();
    assert_eq!(fields, [("offset", "-5"), ("force", "true"), ("text", "a\u{1}b")]);
}

#[test]
fn a_json_header_without_a_code_is_not_taken_for_a_success() {
    let error = Frame::decode(with_json_header(r#"{"flag":1}"#)).unwrap_err();
    assert!(error.to_string().contains("missing field `code`"), "{error}");
}

#[test]
fn a_length_outside_the_limits_is_refused_before_anything_is_read() {
    let length = |length: usize| frame_length((length as u32).to_be_bytes());
    assert_eq!(length(MAX_FRAME - 4), Ok(MAX_FRAME - 4));
    assert!(length(MAX_FRAME - 3).is_err() && length(3).is_err());
    let error = frame_length(*b"HTTP").unwrap_err().to_string();
    assert!(error.contains("\"HTTP\"") && error.contains("remoting port"), "{error}");
}

#[test]
fn debug_output_hides_values_and_the_body() {
    let shown = format!("{:?}", sample().with("Signature", "secret").with_body("private"));
    assert!(shown.contains("Signature") && !shown.contains("secret") && !shown.contains("private"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_frame_survives_either_encoding(
        code in prop_oneof![0..400, any::<i32>()],
        opaque: i32,
        is_response: bool,
        remark in "(?s).{0,8}",
        fields in prop::collection::vec(("(?s).{0,4}", "(?s).{0,8}"), 0..5),
        body: Vec<u8>,
    ) {
        let mut frame = if is_response { Frame::response(code) } else { Frame::request(code) };
        frame.opaque = opaque;
        frame = fields.iter().fold(frame, |frame, (key, value)| frame.with(key, value));
        frame = frame.with_remark(remark).with_body(body);
        for encode in ENCODINGS {
            prop_assert_eq!(&Frame::decode(encoded(&frame, encode)).unwrap(), &frame);
        }
    }

    #[test]
    fn a_damaged_frame_is_read_or_refused_in_printable_words(
        bytes in prop_oneof![
            damaged(encoded(&sample(), Frame::encode).into()),
            damaged(encoded(&sample(), Frame::encode_json).into()),
            any::<Vec<u8>>(),
        ],
    ) {
        match Frame::decode(bytes.clone().into()) {
            Ok(frame) => prop_assert!(bytes.ends_with(&frame.body)),
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }
}
