//! Decides what a member starts with: its own file, Java's, or a fallback. Every call blocks.
//!
//! A fallback goes back to the first message, never on to `start_from`, which might skip some.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::disk::{Disk, Found};
use super::format::Contents;

/// Locks and reads the file, and writes it once to see whether that works.
pub fn recover(
    path: &Path,
    group: &str,
    topics: &[String],
    import: Option<&Path>,
) -> io::Result<(Disk, Contents)> {
    let mut disk = Disk::new(path, group)?;
    let file = disk.path.clone();
    match disk.lock() {
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(error),
        // Any other failure comes again with the write below, which reports it.
        _ => {}
    }
    let mut contents = Contents::new(group);
    match disk.read()? {
        Found::Whole(whole) => contents = whole,
        Found::Nothing => {}
        Found::CutShort => {
            topics.iter().for_each(|topic| contents.list(topic));
            tracing::warn!(
                group,
                ?file,
                "the offset file is cut short; every queue begins again at its first message"
            );
        }
    }
    if let Some(import) = import.filter(|_| contents.is_empty()) {
        contents = import_java(group, import)?;
        for topic in Vec::from_iter(topics.iter().filter(|topic| !contents.lists(topic))) {
            contents.list(topic);
            tracing::warn!(
                group,
                topic,
                file = ?import,
                "Java's offset file lacks the topic, which begins at its first message"
            );
        }
    }
    if contents.is_empty() {
        tracing::info!(group, ?file, "no offsets in the file yet, so `start_from` applies");
    }
    if let Err(error) = disk.replace(&contents.to_bytes()) {
        // A "last" that cannot be stored would move on with every restart.
        topics.iter().for_each(|topic| contents.list(topic));
        tracing::warn!(
            group,
            ?file,
            reason = error.to_string(),
            "cannot write the offset file; queues that it lacks begin at their first message, \
             and a restart repeats all that is handled until it can be written"
        );
    }
    Ok((disk, contents))
}

/// Like Java, it turns to the backup if the file itself is missing, empty or damaged.
fn import_java(group: &str, file: &Path) -> io::Result<Contents> {
    let read = |file: &Path| {
        let bytes = fs::read(file).map_err(|error| error.to_string())?;
        Contents::parse_java(group, &bytes)
            .inspect(|_| tracing::info!(group, ?file, "imported Java's offsets"))
    };
    read(file).or_else(|reason| match read(&file.with_added_extension("bak")) {
        Ok(contents) => {
            tracing::warn!(group, ?file, reason, "cannot read Java's offset file; took its backup");
            Ok(contents)
        }
        Err(backup) => Err(io::Error::other(format!(
            "it has no offsets yet, and neither {file:?} ({reason}) nor its .bak ({backup}) can be \
             imported; correct `import_offsets`, or remove it to begin at `start_from`"
        ))),
    })
}
