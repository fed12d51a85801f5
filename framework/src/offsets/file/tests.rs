use std::fs;

use futures::future::try_join_all;
use proptest::prelude::*;
use tokio::time::Instant;

use super::format::Flaw;
use super::*;

/// Never edit it: files like it are on users' disks.
const VERSION_1: &str = include_str!("fixtures/version-1.json");
const VERSION_2: &str = include_str!("fixtures/version-2.json");

fn queue(id: u32) -> MessageQueue {
    MessageQueue::new("prices", "broker-a", id)
}

async fn open(path: &Path) -> Result<FileStore, BoxError> {
    FileStore::open(path, "cache", vec!["prices".into()], None).await
}

#[test]
fn version_1_is_read_whole_and_written_as_version_2() {
    let mut contents = Contents::new("cache");
    contents.set(&queue(10), (1 << 53) + 1);
    contents.set(&queue(2), 0);
    contents.set(&MessageQueue::new("prices", "华东", 0), 7);
    contents.list("stock");
    let edited = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
    for text in [VERSION_1, VERSION_1.trim_end(), &edited] {
        assert_eq!(Contents::parse(text.as_bytes()).as_ref(), Ok(&contents));
    }

    let (mut migrated, east) =
        (Contents::parse(VERSION_1.as_bytes()).unwrap(), MessageQueue::new("prices", "华东", 0));
    let fingerprint = [0x1000_0000_6ABC_DEF1, 0x118B_CFE5_6800_0007];
    migrated.set_fingerprint(&east, fingerprint);
    assert_eq!(String::from_utf8(migrated.to_bytes()).unwrap(), VERSION_2);
    let read = Contents::parse(VERSION_2.as_bytes()).unwrap();
    assert_eq!((read.fingerprint(&east), read), (Some(fingerprint), migrated));
}

#[test]
fn a_file_that_is_cut_anywhere_is_known_for_that() {
    for length in 0..VERSION_1.trim_end().len() {
        let cut = &VERSION_1.as_bytes()[..length];
        assert_eq!(Contents::parse(cut), Err(Flaw::CutShort), "at {length}");
        assert_eq!(Contents::parse(&[cut, &[0; 9]].concat()), Err(Flaw::CutShort), "at {length}");
    }
}

#[tokio::test]
async fn a_file_that_is_not_understood_is_refused_with_the_cause_and_left_alone() {
    let utf16 = format!("\u{feff}{VERSION_1}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("offsets");
    for (bytes, cause) in [
        (br#"{"other": [], "version": 3}"#.to_vec(), "format version 3"),
        (br#"{ "version": 12, "cut sh"#.to_vec(), "format version 12"),
        (VERSION_1.replace(": 7", ": 7,").into(), "line 12"),
        (VERSION_1.replace(": 7", ": -1").into(), "line 11"),
        (VERSION_1.replace(": 7", ": 9223372036854775808").into(), "too large"),
        (VERSION_1.replace("topics", "topic").into(), "unknown field"),
        (VERSION_1.replace("cache", "other").into(), r#"belongs to the group "other""#),
        (br#"{"offsetTable":{}}"#.to_vec(), "import_offsets"),
        (utf16, "save it as UTF-8"),
    ] {
        fs::write(&path, &bytes).unwrap();
        let error = open(&path).await.err().expect(cause).to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(fs::read(&path).unwrap(), bytes);
    }
}

#[tokio::test(start_paused = true)]
async fn the_saves_of_many_queues_share_one_write() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new/folder/offsets");
    let (store, began) = (open(&path).await.unwrap(), Instant::now());
    let queues = Vec::from_iter((0..500).map(queue));
    try_join_all(queues.iter().map(|queue| store.save("cache", queue, 5))).await.unwrap();
    assert!(began.elapsed() < GATHER * 2, "each write gathers first");
    let written = Contents::parse(&fs::read(path).unwrap()).unwrap();
    assert!(queues.iter().all(|queue| written.get(queue) == Some(5)));
}

#[tokio::test]
async fn the_fallback_outlasts_a_crash_before_the_first_commit() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("offsets");
    fs::write(&path, "").unwrap();
    drop(open(&path).await.unwrap());
    assert!(open(&path).await.unwrap().has_any("cache", &[queue(0)]).await.unwrap());
}

#[cfg(unix)]
#[tokio::test]
async fn a_link_to_a_file_in_use_is_in_use_too() {
    let folder = tempfile::tempdir().unwrap();
    let [path, link] = ["offsets", "link"].map(|name| folder.path().join(name));
    let _first = open(&path).await.unwrap();
    std::os::unix::fs::symlink(&path, &link).unwrap();
    assert!(open(&link).await.err().unwrap().to_string().contains("another member"));
}

#[tokio::test]
async fn a_folder_that_is_deleted_comes_back_with_its_lock() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("offsets");
    let store = open(&path).await.unwrap();
    fs::remove_dir_all(&folder).unwrap();
    store.save("cache", &queue(0), 3).await.unwrap();
    assert!(open(&path).await.is_err());
    store.close(DEADLINE).await;
    assert_eq!(open(&path).await.unwrap().load("cache", &queue(0)).await.unwrap(), Some(3));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn damage_gives_an_error_or_contents_that_can_be_written(
        edits in prop::collection::vec((0..VERSION_1.len(), any::<u8>()), 1..4),
    ) {
        let mut bytes = VERSION_1.as_bytes().to_vec();
        edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        prop_assert!(Contents::parse_java("cache", &bytes).is_err());
        if let Ok(contents) = Contents::parse(&bytes) {
            prop_assert_eq!(Contents::parse(&contents.to_bytes()), Ok(contents));
        }
    }
}
