//! What tells one log of a queue from another: the message that stands at some offset.

use crate::Message;
use crate::protocol::properties::UNIQ_KEY;

/// The top three bits of each stored number. `docs/offsets.md` describes the format.
const VERSION: u64 = 1;
const VERSION_SHIFT: u32 = 60;
const DIGEST_BITS: u32 = 28;
const HOST_BITS: u32 = 16;
const MILLIS_BITS: u32 = VERSION_SHIFT - HOST_BITS;

/// How far the clocks of a master and its successor may differ, in milliseconds.
const CLOCK_DIFFERENCE: u64 = 10 * 60 * 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fingerprint {
    pub offset: u64,
    /// A hash of the store time and the id. It is 0 for a message that has expired.
    digest: u64,
    /// Its store time, or an earlier one. If the message is lost, the queue goes back to this time.
    stored_millis: u64,
    /// A hash of the address of the broker whose clock gave that time.
    host: u64,
}

impl Fingerprint {
    /// It leaves out the commit-log offset, which compaction and tiered storage rewrite.
    pub fn of(message: &Message) -> Self {
        let stored_millis = message.stored_at().duration_since(std::time::UNIX_EPOCH);
        let stored_millis = stored_millis.unwrap_or_default().as_millis() as u64;
        let mut digest = crc32fast::Hasher::new();
        digest.update(&stored_millis.to_be_bytes());
        digest.update(message.property(UNIQ_KEY).unwrap_or_default().as_bytes());
        let address = message.store_host();
        let ip = match address.ip() {
            std::net::IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            std::net::IpAddr::V6(ip) => ip,
        };
        let host = crc32fast::hash(&ip.octets()) ^ u32::from(address.port());
        Self {
            offset: message.offset(),
            digest: low_bits(digest.finalize().into(), DIGEST_BITS).max(1),
            stored_millis: low_bits(stored_millis, MILLIS_BITS),
            host: low_bits(host.into(), HOST_BITS),
        }
    }

    /// An expired message never comes back, so any message in its place belongs to another log.
    pub fn expired(offset: u64) -> Self {
        Self { offset, digest: 0, stored_millis: 0, host: 0 }
    }

    /// Whether it is that of a message, and not of an expired one.
    pub fn is_stored(&self) -> bool {
        self.digest != 0
    }

    /// It is never later than the message's store time.
    pub fn stored_millis(&self) -> u64 {
        self.stored_millis
    }

    /// Whether a log that has this message also has everything below `offset`.
    pub fn covers(&self, offset: u64) -> bool {
        self.offset.saturating_add(1) >= offset
    }

    /// Whether `found` is another message in this one's place.
    pub fn is_replaced_by(&self, found: &Self) -> bool {
        found.offset == self.offset && found.is_stored() && found.digest != self.digest
    }

    /// Whether `other` was surely stored before this message, and so was in the log that had it.
    pub fn follows(&self, other: &Self) -> bool {
        let doubt = if other.host == self.host { 0 } else { CLOCK_DIFFERENCE };
        other.stored_millis + doubt < self.stored_millis
    }

    /// The same message with the time of `other`, if that is earlier.
    pub fn no_later_than(self, other: &Self) -> Self {
        let timed = if other.stored_millis < self.stored_millis { other } else { &self };
        Self { stored_millis: timed.stored_millis, host: timed.host, ..self }
    }

    /// Each number is valid beside an older value of the other, so they may be written apart.
    /// Both rise with the queue, because a broker logs a warning for a stored value that falls.
    pub fn to_numbers(self) -> [u64; 2] {
        let place = u64::from(self.offset as u32) << DIGEST_BITS | self.digest;
        [place, self.stored_millis << HOST_BITS | self.host]
            .map(|number| VERSION << VERSION_SHIFT | number)
    }

    /// Only the low 32 bits of the offset are stored. The rest comes from the `committed` offset.
    pub fn from_numbers(numbers: [u64; 2], committed: u64) -> Option<Self> {
        let [place, time] = numbers.map(|number| {
            (number >> VERSION_SHIFT == VERSION).then_some(low_bits(number, VERSION_SHIFT))
        });
        let (place, time) = (place?, time.unwrap_or_default());
        let distance = ((place >> DIGEST_BITS) as u32).wrapping_sub(committed as u32).cast_signed();
        Some(Self {
            offset: committed.checked_add_signed(distance.into())?,
            digest: low_bits(place, DIGEST_BITS),
            stored_millis: time >> HOST_BITS,
            host: low_bits(time, HOST_BITS),
        })
    }
}

fn low_bits(number: u64, bits: u32) -> u64 {
    number & ((1 << bits) - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: Fingerprint =
        Fingerprint { offset: 41, digest: 0xABC_DEF1, stored_millis: 1_700_000_000_000, host: 7 };

    #[test]
    fn version_1_is_written_and_read_as_documented() {
        let numbers = [0x1000_0002_9ABC_DEF1, 0x118B_CFE5_6800_0007];
        assert_eq!(SAMPLE.to_numbers(), numbers);
        assert_eq!(Fingerprint::from_numbers(numbers, 42), Some(SAMPLE));
    }

    #[test]
    fn an_offset_of_over_32_bits_is_completed_from_the_committed_one() {
        let far = Fingerprint { offset: (5 << 32) - 1, ..SAMPLE };
        for committed in [(5 << 32) - 900, (5 << 32) + 900] {
            assert_eq!(Fingerprint::from_numbers(far.to_numbers(), committed), Some(far));
        }
    }

    #[test]
    fn a_missing_or_later_format_is_no_fingerprint_and_a_missing_time_vouches_for_nothing() {
        let [place, time] = SAMPLE.to_numbers();
        assert_eq!(Fingerprint::from_numbers([0, time], 42), None);
        assert_eq!(Fingerprint::from_numbers([place + (1 << 60), time], 42), None);
        let timeless = Fingerprint::from_numbers([place, 0], 42).unwrap();
        assert!(!timeless.follows(&Fingerprint { stored_millis: 1, ..SAMPLE }));
    }

    #[test]
    fn another_brokers_clock_is_trusted_only_roughly() {
        let before = |millis, host| {
            let stored_millis = SAMPLE.stored_millis - millis;
            SAMPLE.follows(&Fingerprint { stored_millis, host, ..SAMPLE })
        };
        assert_eq!([before(0, 7), before(1, 7)], [false, true]);
        assert_eq!([before(CLOCK_DIFFERENCE, 8), before(CLOCK_DIFFERENCE + 1, 8)], [false, true]);
    }
}
