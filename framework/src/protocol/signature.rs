//! The signature by which a broker with access control knows who asks.

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use sha1::Sha1;

use super::Frame;

/// Signs the request's fields and body, so nothing may be added afterwards.
pub(crate) fn sign(
    request: Frame,
    access_key: &str,
    secret_key: &str,
    token: Option<&str>,
) -> Frame {
    let request =
        request.with("AccessKey", access_key).with("SecurityToken", token.unwrap_or_default());
    let mut fields: Vec<_> = request.fields().filter(|(name, _)| *name != "Signature").collect();
    fields.sort_unstable();
    let mut mac = Hmac::<Sha1>::new_from_slice(secret_key.as_bytes())
        .expect("HMAC takes a key of any length");
    fields.iter().for_each(|(_, value)| mac.update(value.as_bytes()));
    mac.update(&request.body);
    let signature = BASE64_STANDARD.encode(mac.finalize().into_bytes());
    request.with("Signature", signature)
}

#[cfg(test)]
mod tests {
    use super::{Frame, sign};

    #[test]
    fn gives_the_signature_that_apaches_client_gives() {
        let signed = sign(Frame::request(38).with("consumerGroup", "g"), "ak", "sk", None);
        assert_eq!(signed.field("Signature"), Some("vwYGNb78zOXnFQeaz61q5gA8UyI="));
    }
}
