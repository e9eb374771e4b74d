//! The gRPC codec. A 2-byte list item can decode into a struct of hundreds of bytes, so the list
//! items of a large request are counted, and limited, before it is decoded.

use std::marker::PhantomData;

use bytes::Buf;
use prost::{
    Message, Name,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use prost_reflect::MessageDescriptor;
use tonic::{
    Status,
    codec::{DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

use crate::{
    error::ValidationError,
    limits::{KIB, MAX_LIST_ITEMS},
    reflection::get_descriptor,
};

/// A request of at most this size cannot decode into more than a few MiB.
const MAX_UNCOUNTED_BYTES: usize = 16 * KIB;
/// The limit on the items of all lists in one request.
const MAX_TOTAL_ITEMS: usize = 10 * MAX_LIST_ITEMS;

pub struct Codec<T, U>(PhantomData<(T, U)>);
pub struct LimitedDecoder<U>(PhantomData<U>);

impl<T, U> Default for Codec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + 'static, U: Name + Default + 'static> tonic::codec::Codec for Codec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = LimitedDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(Default::default())
    }

    fn decoder(&mut self) -> Self::Decoder {
        LimitedDecoder(PhantomData)
    }
}

impl<U: Name + Default> Decoder for LimitedDecoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        if buffer.remaining() > MAX_UNCOUNTED_BYTES && U::NAME.ends_with("Request") {
            count_list_items(&get_descriptor::<U>(), buffer.chunk(), &mut 0)?;
        }
        U::decode(buffer).map(Some).map_err(|error| ValidationError::new(U::NAME, error).into())
    }
}

/// Adds the list items in `buffer` to `total_count`, and fails past a limit. It returns `Ok` at
/// malformed bytes, because the decoder reports those.
fn count_list_items(
    message: &MessageDescriptor,
    mut buffer: &[u8],
    total_count: &mut usize,
) -> Result<(), ValidationError> {
    let mut item_count = 0;
    while let Ok((number, wire_type)) = decode_key(&mut buffer) {
        let Some(field) =
            message.get_field(number).filter(|_| wire_type == WireType::LengthDelimited)
        else {
            if skip_field(wire_type, number, &mut buffer, DecodeContext::default()).is_err() {
                break;
            }
            continue;
        };
        let Some((value, rest)) = decode_varint(&mut buffer)
            .ok()
            .and_then(|length| buffer.split_at_checked(length as usize))
        else {
            break;
        };
        buffer = rest;
        if field.is_list() || field.is_map() {
            let added = if field.is_packed() { value.len() } else { 1 };
            item_count += added;
            *total_count += added;
            if item_count > MAX_LIST_ITEMS || *total_count > MAX_TOTAL_ITEMS {
                return Err(build_limit_error(field.name(), item_count));
            }
        }
        if let Some(nested) = field.kind().as_message().filter(|nested| !nested.is_map_entry()) {
            count_list_items(nested, value, total_count)?;
        }
    }
    Ok(())
}

fn build_limit_error(field: &str, item_count: usize) -> ValidationError {
    let flag = match field {
        _ if item_count <= MAX_LIST_ITEMS => {
            return ValidationError::over_limit(
                field,
                format!("the request's lists hold over {MAX_TOTAL_ITEMS} items in all; split it"),
            );
        }
        "deliveries" => "--max-batch",
        "shots" => "--max-shots",
        "script" => "--max-steps",
        "schedule" | "windows" => "--max-attempts",
        "headers" | "set_headers" | "labels" => "--max-headers",
        _ => "any flag",
    };
    ValidationError::over_limit(
        field,
        format!(
            "more than {MAX_LIST_ITEMS} items is over the limit, and over what {flag} can raise it to"
        ),
    )
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::v1::EnqueueBatchRequest;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_bytes_decode_into_more_deliveries_than_were_counted(
            fragments in vec(prop_oneof![4 => Just(vec![0x0a, 0]), 1 => vec(any::<u8>(), 1..4)], 0..12),
        ) {
            let (buffer, mut total_count) = (fragments.concat(), 0);
            count_list_items(&get_descriptor::<EnqueueBatchRequest>(), &buffer, &mut total_count).unwrap();
            prop_assert!(EnqueueBatchRequest::decode(&buffer[..]).unwrap_or_default().deliveries.len() <= total_count);
        }
    }
}
