//! The API's descriptors, and the JSON mapping that they provide.

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, DynamicMessage, Kind, MessageDescriptor, SerializeOptions};

/// The encoded descriptors of the API, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Panics if `M` is not a message of this API.
pub fn get_descriptor<M: prost::Name>() -> MessageDescriptor {
    static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
        DescriptorPool::decode(DESCRIPTORS).expect("the build script wrote valid descriptors")
    });
    POOL.get_message_by_name(&M::full_name()).expect("a message of this API")
}

/// Converts a message to protobuf's JSON mapping, with the field names of the .proto files.
pub fn to_json<M: prost::Name>(message: &M) -> serde_json::Value {
    let options = SerializeOptions::new().use_proto_field_name(true);
    let mut json =
        DynamicMessage::decode(get_descriptor::<M>(), message.encode_to_vec().as_slice())
            .expect("a message decodes from its own encoding")
            .serialize_with_options(serde_json::value::Serializer, &options)
            .unwrap_or_else(|error| serde_json::json!({ "error": error.to_string() }));
    sort_map_keys(&mut json, &get_descriptor::<M>());
    json
}

/// A `DynamicMessage` stores a map field in a `HashMap`, whose order differs between runs.
fn sort_map_keys(json: &mut serde_json::Value, descriptor: &MessageDescriptor) {
    for field in descriptor.fields() {
        let (Some(value), Kind::Message(message)) = (json.get_mut(field.name()), field.kind())
        else {
            continue;
        };
        match value {
            _ if field.is_map() => value.sort_all_objects(),
            serde_json::Value::Array(items) => {
                items.iter_mut().for_each(|item| sort_map_keys(item, &message));
            }
            _ => sort_map_keys(value, &message),
        }
    }
}
