//! Reads an HTTP body that is one message, as in Connect and OTLP, within the limits of gRPC.

use bytes::{BufMut, Bytes};
use hookproof_proto::error::build_error_status;
use http_body::Body as _;
use tonic::{Code, Status};

use super::{MESSAGE_PREFIX_BYTES, Permit, RequestLimiter, parse_length, read_data_within};
use crate::request_body::RequestBody;

/// How a body wraps its message.
#[derive(Clone, Copy)]
pub(crate) struct BodyFormat {
    /// The message follows a prefix like gRPC's, whose flag says whether it is compressed.
    pub has_prefix: bool,
    pub is_gzip: bool,
}

impl RequestLimiter {
    /// Returns the message in `body`, uncompressed and with no prefix. `path` names its method.
    pub async fn read_single_message(
        &self,
        path: &str,
        body: RequestBody,
        format: BodyFormat,
    ) -> Result<(Bytes, Permit), Status> {
        let limiter = self.clone_for_method(path);
        let (mut message, permit) = limiter.read_body(body, format).await?;
        let mut is_compressed = format.is_gzip && !message.is_empty();
        if format.has_prefix {
            is_compressed = remove_prefix(&mut message, format.is_gzip)?;
        }
        if !is_compressed {
            let permit = limiter.resize_permit(permit, message.len()).await?;
            return Ok((message, permit));
        }
        // Without this check, the last bytes of any other content would be reported as a length.
        if !message.starts_with(&[0x1f, 0x8b]) {
            return Err(build_framing_status("the request is declared as gzip, but is not gzip"));
        }
        let (message, permit) = limiter.decompress_within_budget(message, permit).await.map_err(
            |status| match status.code() {
                Code::Internal => build_framing_status(status.message()),
                _ => status,
            },
        )?;
        Ok((message.slice(MESSAGE_PREFIX_BYTES..), permit))
    }

    async fn read_body(
        &self,
        mut body: RequestBody,
        format: BodyFormat,
    ) -> Result<(Bytes, Permit), Status> {
        let prefix_bytes = if format.has_prefix { MESSAGE_PREFIX_BYTES } else { 0 };
        let declared_length = body.size_hint().exact().map(|length| length as usize);
        let is_length_known = declared_length.is_some() && !format.is_gzip;
        let mut reserved_bytes = declared_length.unwrap_or_default();
        self.check_length(reserved_bytes.saturating_sub(prefix_bytes))?;
        let mut permit = self.acquire_initial_permit(reserved_bytes, is_length_known).await?;
        let mut buffer = Vec::with_capacity(reserved_bytes);
        while let Some(data) =
            read_data_within(&mut body, self.select_frame_timeout(&permit)).await?
        {
            let length = buffer.len() + data.len();
            self.check_length(length.saturating_sub(prefix_bytes))?;
            if length > reserved_bytes && !permit.is_large {
                permit = self.acquire_initial_permit(length, false).await?;
                reserved_bytes = length;
            }
            buffer.put(data);
        }
        Ok((buffer.into(), permit))
    }
}

/// Removes the prefix of the only message in `body`, and returns its compression flag.
fn remove_prefix(body: &mut Bytes, is_gzip_declared: bool) -> Result<bool, Status> {
    if parse_length(body).is_none_or(|length| length != body.len() - MESSAGE_PREFIX_BYTES) {
        return Err(build_framing_status(
            "the body must be one envelope: a zero byte, the message's length as 4 big-endian \
             bytes, and the message; to send bare JSON, use the content type application/json",
        ));
    }
    match body.split_to(MESSAGE_PREFIX_BYTES)[0] {
        0 => Ok(false),
        1 if is_gzip_declared => Ok(true),
        flags => Err(build_framing_status(&format!(
            "the envelope's flags are {flags}; use 0, or 1 with \"connect-content-encoding: gzip\""
        ))),
    }
}

fn build_framing_status(message: &str) -> Status {
    build_error_status(Code::InvalidArgument, "MESSAGE_MALFORMED", message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_complete_envelope_with_valid_flags_is_accepted() {
        for (body, is_gzip_declared, expected) in [
            (&b"\0\0\0\0\x02{}"[..], false, Some(false)),
            (b"\0\0\0\0\x02{}", true, Some(false)),
            (b"\x01\0\0\0\x02{}", true, Some(true)),
            (b"\x01\0\0\0\x02{}", false, None),
            (b"\x02\0\0\0\x02{}", false, None),
            (b"\0\0\0\0\x01{}", false, None),
            (b"\0\0\0\0\x03{}", false, None),
            (b"{}", false, None),
        ] {
            let mut message = Bytes::from_static(body);
            assert_eq!(remove_prefix(&mut message, is_gzip_declared).ok(), expected, "{body:?}");
            assert!(expected.is_none() || message == "{}");
        }
    }
}
