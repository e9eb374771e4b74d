//! The attributes that identify a daemon in its spans and metrics.

use opentelemetry::{Key, KeyValue};
use opentelemetry_sdk::{
    Resource,
    resource::{EnvResourceDetector, ResourceDetector},
    trace::{IdGenerator, RandomIdGenerator},
};

use super::settings::read_variable;

const SERVICE_NAME: &str = "service.name";
const INSTANCE_ID: &str = "service.instance.id";

/// If `is_embedded`, the variables describe the user's program, so they do not rename the daemon.
pub(super) fn build_resource(name: &'static str, is_embedded: bool) -> Resource {
    let user_attributes = EnvResourceDetector::new().detect();
    let has_attribute = |key| user_attributes.get(&Key::from_static_str(key)).is_some();
    let version = KeyValue::new("service.version", env!("CARGO_PKG_VERSION"));
    let mut builder = Resource::builder().with_attribute(version);
    match read_variable("OTEL_SERVICE_NAME") {
        Some(user_name) if !is_embedded => builder = builder.with_service_name(user_name),
        None if !is_embedded && has_attribute(SERVICE_NAME) => {}
        _ => builder = builder.with_service_name(name),
    }
    if is_embedded || !has_attribute(INSTANCE_ID) {
        let random_id = RandomIdGenerator::default().new_trace_id().to_string();
        builder = builder.with_attribute(KeyValue::new(INSTANCE_ID, random_id));
    }
    builder.build()
}
