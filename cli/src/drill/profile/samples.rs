//! The drill file that `hookproof init drill --scheme` writes for each scheme.

use anyhow::bail;
use hookproof_proto::{signing::SCHEMES, text::quote_text, time};

use super::table::find_profile;

const TEMPLATE: &str = include_str!("../template.toml");
const DEFAULT_SCHEME_LINE: &str = r#"scheme = "timestamped-hmac""#;

const SHARED_SECRET: &str = r#"secrets = ["example"]"#;
const STANDARD_SECRET: &str = r#"secrets = ["whsec_ZXhhbXBsZS1zZWNyZXQtZm9yLWEtZHJpbGw="]"#;
const PRIVATE_KEY: &str = r#"# Give the test instance the output of: hookproof public-key --scheme SCHEME --secret THIS-KEY
secrets = ["whsk_ZXhhbXBsZS1wcml2YXRlLWtleS1mb3ItYS1kcmlsbCE="]"#;
const CUSTOM_SIGNING: &str = r#"custom = { signature_header = "x-signature", signature_format = "sha256={hex}", signed_content = "{body}" }
secrets = ["example"]"#;

/// Returns the commented template, with the secret and the events of the provider of `scheme`.
pub fn render_template(scheme: &str) -> anyhow::Result<String> {
    let name = scheme.trim().to_ascii_lowercase().replace('_', "-");
    if !SCHEMES.contains(&name.as_str()) {
        bail!("--scheme: {} is not one of {}", quote_text(scheme), SCHEMES.join(", "));
    }
    let mut text = TEMPLATE.replace(DEFAULT_SCHEME_LINE, &format!("scheme = {name:?}"));
    text = text.replace(SHARED_SECRET, &get_secret_lines(&name).replace("SCHEME", &name));
    if name == "none" {
        text = text
            .lines()
            .filter(|line| !line.contains("secrets"))
            .flat_map(|line| [line, "\n"])
            .collect();
    }
    if let Some(timeout) = find_profile(&name).timeout {
        let line = format!("ack_deadline = {:?}", time::format(timeout));
        text = text.replace(r#"ack_deadline = "5s""#, &line);
    }
    if let Some(events) = get_events(&name) {
        let start = text.find("[[events]]").expect("the template has events");
        let end = text.find("# body_file").expect("the template has body_file after its events");
        text.replace_range(start..end, events);
        text = text.replace("/webhooks/billing", &format!("/webhooks/{name}"));
        if events.contains("{{object_number}}") {
            text = text.replace("/state/{{object_id}}", "/state/{{object_number}}");
        }
    }
    Ok(text)
}

fn get_secret_lines(scheme: &str) -> &'static str {
    match scheme {
        "standard-webhooks" | "svix" => STANDARD_SECRET,
        "stripe" => r#"secrets = ["whsec_example"]"#,
        "discord" | "sendgrid" => PRIVATE_KEY,
        "basic" => r#"secrets = ["user:example"]"#,
        "custom" => CUSTOM_SIGNING,
        _ => SHARED_SECRET,
    }
}

/// Returns `None` for a scheme that has no provider, which keeps the template's events.
fn get_events(scheme: &str) -> Option<&'static str> {
    Some(match scheme {
        "standard-webhooks" | "svix" => include_str!("events/standard-webhooks.toml"),
        "stripe" => include_str!("events/stripe.toml"),
        "github" => include_str!("events/github.toml"),
        "shopify" => include_str!("events/shopify.toml"),
        "slack" => include_str!("events/slack.toml"),
        "paddle" => include_str!("events/paddle.toml"),
        "twilio" => include_str!("events/twilio.toml"),
        "discord" => include_str!("events/discord.toml"),
        "sendgrid" => include_str!("events/sendgrid.toml"),
        "mailgun" => include_str!("events/mailgun.toml"),
        "gitlab" => include_str!("events/gitlab.toml"),
        _ => return None,
    })
}
