//! Writing a record as a broker does.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use bytes::{BufMut, BytesMut};

use super::layout::{MAGIC_V1, MAGIC_V2, checksum};
use crate::protocol::sys_flag::{BORN_HOST_V6, STORE_HOST_V6};

#[derive(Debug, Clone)]
pub(crate) struct StoredMessage<'a> {
    pub(crate) topic: &'a str,
    pub(crate) queue_id: u32,
    pub(crate) offset: u64,
    pub(crate) commit_log_offset: u64,
    pub(crate) flag: i32,
    /// Its host bits are ignored: they follow from the hosts.
    pub(crate) sys_flag: i32,
    pub(crate) born_millis: i64,
    pub(crate) born_host: SocketAddr,
    pub(crate) stored_millis: i64,
    pub(crate) store_host: SocketAddr,
    pub(crate) reconsume_times: i32,
    /// As the producer sent it, so still compressed if `sys_flag` says so.
    pub(crate) body: &'a [u8],
    /// In wire form, and at most [`MAX_LENGTH`](crate::protocol::properties::MAX_LENGTH) bytes.
    pub(crate) properties: &'a str,
}

impl Default for StoredMessage<'_> {
    fn default() -> Self {
        let host = (Ipv4Addr::LOCALHOST, 0).into();
        Self {
            topic: "",
            queue_id: 0,
            offset: 0,
            commit_log_offset: 0,
            flag: 0,
            sys_flag: 0,
            born_millis: 0,
            born_host: host,
            stored_millis: 0,
            store_host: host,
            reconsume_times: 0,
            body: &[],
            properties: "",
        }
    }
}

/// Appends one record to `out`.
pub(crate) fn encode(message: &StoredMessage<'_>, out: &mut BytesMut) {
    let short_topic = i8::try_from(message.topic.len());
    let v6_bit = |host: SocketAddr, bit| if host.is_ipv6() { bit } else { 0 };
    let sys_flag = message.sys_flag & !(BORN_HOST_V6 | STORE_HOST_V6)
        | v6_bit(message.born_host, BORN_HOST_V6)
        | v6_bit(message.store_host, STORE_HOST_V6);

    let start = out.len();
    out.put_u32(0);
    out.put_u32(if short_topic.is_ok() { MAGIC_V1 } else { MAGIC_V2 });
    out.put_u32(checksum(message.body));
    out.put_u32(message.queue_id);
    out.put_i32(message.flag);
    out.put_u64(message.offset);
    out.put_u64(message.commit_log_offset);
    out.put_i32(sys_flag);
    out.put_i64(message.born_millis);
    put_host(out, message.born_host);
    out.put_i64(message.stored_millis);
    put_host(out, message.store_host);
    out.put_i32(message.reconsume_times);
    // No prepared transaction.
    out.put_u64(0);
    out.put_u32(message.body.len() as u32);
    out.put_slice(message.body);
    match short_topic {
        Ok(length) => out.put_i8(length),
        Err(_) => out.put_u16(message.topic.len() as u16),
    }
    out.put_slice(message.topic.as_bytes());
    out.put_u16(message.properties.len() as u16);
    out.put_slice(message.properties.as_bytes());
    let size = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&size.to_be_bytes());
}

fn put_host(out: &mut BytesMut, host: SocketAddr) {
    match host.ip() {
        IpAddr::V4(ip) => out.put_slice(&ip.octets()),
        IpAddr::V6(ip) => out.put_slice(&ip.octets()),
    }
    out.put_u32(host.port().into());
}
