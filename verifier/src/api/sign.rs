//! The Sign call.

use hookproof_proto::{
    Signer, ValidationError,
    headers::{self, parse_url},
    signing::{Message, to_unix_seconds},
    v1,
};
use hookproof_runtime::virtual_time::get_wall_time;
use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};

pub fn sign_request(request: v1::SignRequest) -> Result<v1::SignResponse, ValidationError> {
    let signing = request.signing.as_ref();
    let signing = signing.ok_or_else(|| ValidationError::new("signing", "is required"))?;
    let signer = Signer::for_sending(signing).map_err(|error| error.nest_in("signing"))?;
    let event_id = match request.event_id.as_str() {
        "" => format!("msg_{:016x}", fastrand::u64(..)),
        _ => request.event_id,
    };
    signer.scheme.validate_event_id(&event_id)?;
    let url = (!request.url.is_empty()).then(|| parse_url("url", &request.url)).transpose()?;
    let content_type = match request.content_type.as_str() {
        "" => HeaderValue::from_static("application/json"),
        text => HeaderValue::from_str(text)
            .map_err(|_| ValidationError::new("content_type", "is not a valid header value"))?,
    };
    let offset_seconds = request.timestamp_offset.map_or(0, |offset| offset.seconds);
    let timestamp = (to_unix_seconds(get_wall_time()) as i64).saturating_add(offset_seconds);

    let mut header_map = HeaderMap::from_iter([(CONTENT_TYPE, content_type)]);
    let message =
        Message { id: &event_id, timestamp: &timestamp.to_string(), body: &request.payload };
    let changes = signer.sign_request(message, url.as_ref(), &mut header_map)?;
    let headers = headers::to_proto(&header_map).into_iter();
    Ok(v1::SignResponse {
        headers: headers.map(|header| (header.name, header.value)).collect(),
        body: changes.body.map_or(request.payload, Into::into),
        url: changes.url.or(url).map(String::from).unwrap_or_default(),
        event_id,
    })
}
