//! `special-characters`: text that SQL, a database column or a form decoder treats specially must
//! not cause the loss of its event.

use crate::drill::{
    check::{Check, Procedure, Stage},
    context::CheckContext,
    error::CheckResult,
    variant::{BodyFormat, ExtraField},
};

pub const CHECK: Check<'static> = Check {
    name: "special-characters",
    stage: Stage::Concurrent,
    advice: "",
    procedure: Procedure::BuiltIn(|context| Box::pin(run_check(context))),
};

struct Sample {
    name: &'static str,
    json_text: &'static str,
    form_text: &'static str,
    advice: &'static str,
}

const SAMPLES: [Sample; 3] = [
    Sample {
        name: "quotes and delimiters",
        json_text: r#"O'Neil said \"100%s\" + $1 ? a=b&c; C:\\new\n"#,
        form_text: "O%27Neil+said+%22100%25s%22+%2B+%241+%3F+a%3Db%26c%3B+C%3A%5Cnew%0A",
        advice: "pass the payload to SQL and to commands as a parameter, and decode it only once",
    },
    Sample {
        name: "an emoji",
        json_text: "😀",
        form_text: "%F0%9F%98%80",
        advice: "store text as UTF-8 of up to four bytes a character; in MySQL that is utf8mb4",
    },
    Sample {
        name: "an escaped NUL",
        json_text: r"a\u0000b",
        form_text: "a%00b",
        advice: "store the body as bytes, or remove U+0000 after verifying; PostgreSQL's text \
            and jsonb reject it",
    },
];

async fn run_check(context: &CheckContext<'_>) -> CheckResult {
    let field = ExtraField::require_support(context).await?;
    for sample in &SAMPLES {
        let text = match field.format {
            BodyFormat::Json => sample.json_text,
            BodyFormat::Form => sample.form_text,
        };
        let result =
            field.send_text(&format!("with {} in an extra field", sample.name), text).await;
        result.map_err(|error| error.with_default_advice(sample.advice))?;
    }
    Ok("accepted quotes, delimiters, an emoji and an escaped NUL".into())
}
