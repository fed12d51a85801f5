use proptest::prelude::*;

use super::{damaged, seeded};
use crate::protocol::compression::{Codec, compress, decompress};
use crate::protocol::{batch, properties};

const CODECS: [Codec; 3] = [Codec::Zlib, Codec::Lz4, Codec::Zstd];

#[test]
fn the_system_flag_names_the_codec_only_beside_the_compressed_bit() {
    for codec in CODECS {
        assert_eq!(Codec::of(codec.sys_flag()), Ok(Some(codec)));
    }
    assert_eq!(Codec::of(0x1), Ok(Some(Codec::Zlib)));
    assert_eq!(Codec::of(0x200), Ok(None));
    assert!(Codec::of(0x401).is_err());
}

#[test]
fn a_body_may_inflate_to_the_limit_and_no_further() {
    for codec in CODECS {
        let stored = compress(codec, &[7; 1000]);
        assert_eq!(decompress(codec, &stored, 1000).unwrap().len(), 1000);
        let error = decompress(codec, &stored, 999).unwrap_err().to_string();
        assert!(error.contains("raise `max_body_size`"), "{codec:?}: {error}");
    }
}

#[test]
fn a_stream_that_is_cut_anywhere_is_refused() {
    for codec in CODECS {
        let stored = compress(codec, "0123456789".repeat(50).as_bytes());
        for length in 0..stored.len() {
            assert!(decompress(codec, &stored[..length], 1000).is_err(), "{codec:?} at {length}");
        }
    }
}

#[test]
fn frames_that_follow_each_other_make_one_body() {
    for codec in [Codec::Lz4, Codec::Zstd] {
        let stored = [compress(codec, b"one "), compress(codec, b"two")].concat();
        assert_eq!(decompress(codec, &stored, 100).unwrap(), b"one two");
    }
}

#[test]
fn properties_are_found_by_their_whole_name() {
    let text = "TAGSX\u{1}no\u{2}junk\u{2}E\u{1}\u{2}\u{1}v\u{2}A\u{1}TAGS\u{2}TAGS\u{1}yes";
    let find = |name| properties::find(text.as_bytes(), name);
    assert_eq!(find("TAGS"), Some("yes"));
    assert_eq!([find("TAG"), find("junk"), find("E"), find("")], [None; 4]);
    let all: Vec<_> = properties::decode(text).collect();
    assert_eq!(all, [("TAGSX", "no"), ("A", "TAGS"), ("TAGS", "yes")]);
}

fn damaged_stream() -> impl Strategy<Value = (Codec, Vec<u8>)> {
    prop::sample::select(&CODECS[..])
        .prop_flat_map(|codec| (Just(codec), damaged(compress(codec, &b"abcdefgh".repeat(20)))))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_body_survives_each_codec(codec in prop::sample::select(&CODECS[..]), body: Vec<u8>) {
        prop_assert_eq!(decompress(codec, &compress(codec, &body), usize::MAX).unwrap(), body);
    }

    #[test]
    fn a_damaged_stream_never_passes_the_limit((codec, stored) in damaged_stream()) {
        prop_assert!(decompress(codec, &stored, 200).unwrap_or_default().len() <= 200);
    }

    #[test]
    fn properties_survive_encoding(
        pairs in prop::collection::btree_map("[^\x01\x02]{1,4}", "[^\x01\x02]{1,8}", 0..5),
    ) {
        let text = properties::encode(&pairs);
        prop_assert_eq!(properties::decode(&text).count(), pairs.len());
        for (name, value) in &pairs {
            prop_assert_eq!(properties::find(text.as_bytes(), name), Some(value.as_str()));
        }
    }

    #[test]
    fn a_batch_survives_encoding(entries in prop::collection::vec(any::<(i32, Vec<u8>, String)>(), 1..4)) {
        let entries: Vec<_> = entries
            .into_iter()
            .map(|(flag, body, properties)| batch::Entry { flag, body: body.into(), properties })
            .collect();
        prop_assert_eq!(batch::decode(&batch::encode(&entries)).unwrap(), entries);
    }
}
