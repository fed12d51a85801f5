//! One stored message after decoding, with its large parts left in the frame.

use std::fmt::{Display, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::sync::OnceLock;

use bytes::Bytes;

use super::compression::Codec;

/// A body or a property text.
#[derive(Debug, Clone)]
pub(crate) enum Part {
    /// A range of the frame. Unlike a `Bytes`, it costs no atomic operation to make or drop.
    InFrame(Range<u32>),
    /// Bytes that were repaired, or taken out of a batch.
    Owned(Box<Bytes>),
}

impl Part {
    /// No frame comes near 4 GiB.
    #[inline]
    pub(crate) fn in_frame(Range { start, end }: Range<usize>) -> Self {
        Self::InFrame(start as u32..end as u32)
    }

    pub(crate) fn owned(bytes: impl Into<Bytes>) -> Self {
        Self::Owned(Box::new(bytes.into()))
    }

    #[inline]
    pub(crate) fn get<'a>(&'a self, frame: &'a [u8]) -> &'a [u8] {
        match self {
            Self::InFrame(range) => &frame[range.start as usize..range.end as usize],
            Self::Owned(bytes) => bytes,
        }
    }

    pub(crate) fn share(&self, frame: &Bytes) -> Bytes {
        match self {
            Self::InFrame(range) => frame.slice(range.start as usize..range.end as usize),
            Self::Owned(bytes) => Bytes::clone(bytes),
        }
    }
}

/// An address and a port as plain numbers, which are cheaper to make than a [`SocketAddr`].
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Host {
    /// The high and the low half. An IPv4 address is in the low one.
    pub(super) ip: [u64; 2],
    pub(super) port: u16,
    pub(super) is_v6: bool,
}

impl From<Host> for SocketAddr {
    fn from(Host { ip: [high, low], port, is_v6 }: Host) -> Self {
        match is_v6 {
            true => (Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)), port).into(),
            false => (Ipv4Addr::from_bits(low as u32), port).into(),
        }
    }
}

impl From<SocketAddr> for Host {
    fn from(address: SocketAddr) -> Self {
        let bits = match address.ip() {
            IpAddr::V4(ip) => ip.to_bits().into(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        Self {
            ip: [(bits >> 64) as u64, bits as u64],
            port: address.port(),
            is_v6: address.is_ipv6(),
        }
    }
}

/// The fields of one message. It is kept small, since it passes from one core to another.
#[derive(Debug, Clone)]
pub(crate) struct Record {
    /// As the broker stores it.
    pub(crate) body: Part,
    /// What the body's checksum should be, or 0 if there is nothing to check.
    pub(crate) checksum: u32,
    /// Set if the body is compressed.
    pub(crate) codec: Option<Codec>,
    /// False once the body has been dropped to save memory.
    pub(crate) has_body: bool,
    /// Always UTF-8.
    pub(crate) properties: Part,
    pub(crate) offset: u64,
    pub(crate) commit_log_offset: u64,
    pub(crate) born_millis: i64,
    pub(crate) stored_millis: i64,
    pub(crate) store_host: Host,
    pub(crate) flag: i32,
    pub(crate) sys_flag: i32,
    pub(crate) reconsume_times: i32,
    pub(crate) is_inner: bool,
    pub(crate) notes: OnceLock<Box<Notes>>,
}

/// What few records need, and what is found out only when somebody asks.
#[derive(Debug, Clone, Default)]
pub(crate) struct Notes {
    defect: OnceLock<Box<str>>,
    offset_id: OnceLock<Box<str>>,
}

impl Record {
    /// The first defect that has been noted.
    #[inline]
    pub(crate) fn defect(&self) -> Option<&str> {
        self.notes.get()?.defect.get().map(Box::as_ref)
    }

    /// Gives the defect that counts, which is the first.
    pub(crate) fn note_defect(&self, defect: impl Display) -> &str {
        self.notes.get_or_init(Box::default).defect.get_or_init(|| defect.to_string().into())
    }

    pub(crate) fn offset_id(&self) -> &str {
        let format = || offset_id(self.store_host.into(), self.commit_log_offset).into();
        self.notes.get_or_init(Box::default).offset_id.get_or_init(format)
    }

    /// The bytes that its notes take on the heap.
    pub(crate) fn notes_size(&self) -> usize {
        self.notes.get().map(Box::as_ref).map_or(0, |Notes { defect, offset_id }: &Notes| {
            let texts = defect.get().into_iter().chain(offset_id.get());
            size_of::<Notes>() + texts.map(|text| text.len()).sum::<usize>()
        })
    }
}

impl Default for Record {
    fn default() -> Self {
        Self {
            body: Part::InFrame(0..0),
            checksum: 0,
            codec: None,
            has_body: true,
            properties: Part::InFrame(0..0),
            offset: 0,
            commit_log_offset: 0,
            born_millis: 0,
            stored_millis: 0,
            store_host: Host::default(),
            flag: 0,
            sys_flag: 0,
            reconsume_times: 0,
            is_inner: false,
            notes: OnceLock::new(),
        }
    }
}

/// The id that a broker gives to one stored copy of a message.
pub(crate) fn offset_id(store_host: SocketAddr, commit_log_offset: u64) -> String {
    let mut id = match store_host.ip() {
        IpAddr::V4(ip) => format!("{:08X}", ip.to_bits()),
        IpAddr::V6(ip) => format!("{:032X}", ip.to_bits()),
    };
    // Writing to a `String` cannot fail.
    let _ = write!(id, "{:08X}{commit_log_offset:016X}", store_host.port());
    id
}
