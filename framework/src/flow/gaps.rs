//! A queue's progress above its committed offset, and the record in which the next owner finds it.
//!
//! The format is a promise: `docs/offsets.md` describes it.

use serde::{Deserialize, Serialize};

use super::dispatch::LaneId;

const VERSION: u8 = 1;
/// The most gaps in a record, with and without order. It then takes about 20 KiB at most.
const MOST_LANES: usize = 1800;
pub const MOST_OFFSETS: usize = 10_000;

/// A message is finished if it lies below its handler's mark, and in no gap.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Gaps {
    /// One for each handler of the topic, and a last one for the messages without a handler here.
    pub marks: Vec<u64>,
    /// The first offset of each gap, in order.
    pub offsets: Vec<u64>,
    /// With order, a gap is all of one of these lanes from its offset on. Without order, or where
    /// code computes the key, this is empty and a gap is one message.
    pub lanes: Vec<LaneId>,
}

/// What a record must have been written for. In any other setting it would skip messages.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    /// A hash of all that decides a message's handler and lane.
    pub settings: u32,
    /// The stored offset.
    pub offset: u64,
}

/// Its offsets are distances: a mark's from the stored offset, and a gap's from the gap before.
#[derive(Serialize, Deserialize)]
struct Record {
    version: u8,
    binding: Binding,
    fingerprint: [u64; 2],
    marks: Vec<u64>,
    offsets: Vec<u64>,
    lanes: Vec<LaneId>,
}

impl Gaps {
    /// Nothing is finished from here on.
    pub fn top(&self) -> u64 {
        self.marks.iter().copied().max().unwrap_or_default()
    }

    /// A record has room for the gaps below this offset.
    pub fn fits_until(&self) -> u64 {
        let most = if self.lanes.is_empty() { MOST_OFFSETS } else { MOST_LANES };
        self.offsets.get(most).copied().unwrap_or(self.top())
    }

    /// The record of what is finished below `until`, in the log that has `fingerprint`.
    pub fn to_record(&self, binding: Binding, until: u64, fingerprint: [u64; 2]) -> Vec<u8> {
        let (base, mut previous) = (binding.offset, binding.offset);
        // A lane goes on lagging when the stored offset has passed its gap's first message.
        let is_open = |offset: u64| offset < until && (offset >= base || !self.lanes.is_empty());
        let open = self.offsets.iter().filter(|offset| is_open(**offset)).map(|it| base.max(*it));
        let offsets = Vec::from_iter(open.map(|it| it - std::mem::replace(&mut previous, it)));
        let record = Record {
            version: VERSION,
            binding,
            fingerprint,
            marks: self.marks.iter().map(|mark| until.min(*mark).saturating_sub(base)).collect(),
            lanes: self.lanes.iter().take(offsets.len()).copied().collect(),
            offsets,
        };
        let mut bytes = postcard::to_allocvec(&record).expect("numbers and lists always serialize");
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        bytes
    }

    /// With the fingerprint. `None` if the record is torn, of a later version or for something else.
    pub fn from_record(bytes: &[u8], binding: Binding) -> Option<(Self, [u64; 2])> {
        Self::read(bytes, |found| found == binding)
    }

    /// The top of a record that stands beside `offset`, whatever its settings.
    #[cfg(feature = "cli")]
    pub fn top_of_record(bytes: &[u8], offset: u64) -> Option<u64> {
        Self::beside(bytes, offset).map(|gaps| gaps.top())
    }

    /// The gaps of such a record.
    #[cfg(feature = "cli")]
    pub fn beside(bytes: &[u8], offset: u64) -> Option<Self> {
        Self::read(bytes, |found| found.offset == offset).map(|(gaps, _)| gaps)
    }

    fn read(bytes: &[u8], fits: impl Fn(Binding) -> bool) -> Option<(Self, [u64; 2])> {
        let (bytes, checksum) = bytes.split_last_chunk()?;
        if crc32fast::hash(bytes).to_be_bytes() != *checksum || bytes.first() != Some(&VERSION) {
            return None;
        }
        let record = postcard::from_bytes::<Record>(bytes).ok().filter(|it| fits(it.binding))?;
        let binding = record.binding;
        let after = |offset: u64, distance| offset.checked_add(distance);
        let marks = record.marks.iter().map(|it| after(binding.offset, *it));
        let mut offset = binding.offset;
        let offsets = record.offsets.iter().map(|it| after(offset, *it).inspect(|it| offset = *it));
        let (marks, offsets) = (marks.collect::<Option<_>>()?, offsets.collect::<Option<_>>()?);
        let gaps = Self { marks, offsets, lanes: record.lanes };
        (gaps.offsets.last() < Some(&gaps.top())).then_some((gaps, record.fingerprint))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BINDING: Binding = Binding { settings: 9, offset: 100 };

    fn sample() -> Gaps {
        Gaps { marks: vec![400, 130], offsets: vec![100, 120, 300], lanes: vec![7, 8, 1 << 41] }
    }

    #[test]
    fn version_1_is_written_and_read_as_documented() {
        let record = b"\x01\x09\x64\x05\x06\x02\xac\x02\x1e\x03\x00\x14\xb4\x01\x03\x07\x08\
                       \x80\x80\x80\x80\x80\x40";
        let record = [&record[..], &crc32fast::hash(record).to_be_bytes()].concat();
        assert_eq!(sample().to_record(BINDING, 400, [5, 6]), record);
        assert_eq!(Gaps::from_record(&record, BINDING), Some((sample(), [5, 6])));
    }

    #[test]
    fn a_record_that_is_damaged_or_was_written_for_something_else_is_void() {
        let record = sample().to_record(BINDING, 400, [5, 6]);
        for place in 0..record.len() {
            let mut damaged = record.clone();
            damaged[place] ^= 1;
            assert_eq!(Gaps::from_record(&damaged, BINDING), None);
            assert_eq!(Gaps::from_record(&record[..place], BINDING), None);
        }
        for other in [Binding { settings: 8, ..BINDING }, Binding { offset: 101, ..BINDING }] {
            assert_eq!(Gaps::from_record(&record, other), None);
        }
    }

    #[test]
    fn a_record_claims_nothing_beyond_its_limit_and_keeps_a_lane_that_the_offset_has_passed() {
        let binding = Binding { offset: 110, ..BINDING };
        let read = |gaps: Gaps| Gaps::from_record(&gaps.to_record(binding, 300, [0; 2]), binding);
        let ordered = Gaps { marks: vec![300, 130], offsets: vec![110, 120], lanes: vec![7, 8] };
        assert_eq!(read(sample()).unwrap().0, ordered);
        let unordered = Gaps { offsets: vec![120], lanes: Vec::new(), ..ordered };
        assert_eq!(read(Gaps { lanes: Vec::new(), ..sample() }).unwrap().0, unordered);
    }
}
