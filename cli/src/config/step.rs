//! Parses a script step from one command-line argument, such as `429:retry-after=2s`.

use hookproof_proto::{text::quote_text, time, v1};

pub const STEP_HELP: &str = "\
The response to each attempt of an event; the last step repeats [default: 200]

A step is one or more of these, joined by colons, as in 429:retry-after=2s:times=3
  503                       a status
  reset, close, hang, garbage, truncate, drip, flood, stall
                            a fault
  forward                   pass the request to --forward-url first
  delay=1s                  wait before responding
  retry-after=2s            send Retry-After in seconds
  retry-after-date=2s       send Retry-After as a date
  barrier=NAME              hold the request until `inbox release`
  times=3                   use this step for that many attempts";

pub fn parse_step(text: &str) -> Result<v1::Step, String> {
    let mut step = v1::Step::default();
    for part in text.split(':') {
        let (key, value) = part.split_once('=').unwrap_or((part, ""));
        let key = key.trim().to_ascii_lowercase().replace('_', "-");
        let parse_duration = || time::parse(value).map(|duration| Some(time::to_proto(duration)));
        match (key.as_str(), value) {
            ("forward", "") => step.forward = true,
            ("delay", _) => step.delay = parse_duration()?,
            ("retry-after", _) => step.retry_after = parse_duration()?,
            ("retry-after-date", _) => {
                step.retry_after = parse_duration()?;
                step.retry_after_as_date = true;
            }
            ("barrier", name) if !name.is_empty() => step.barrier = name.into(),
            ("times", _) => match value.parse() {
                Ok(times @ 1..) => step.times = times,
                _ => return Err(format!("{} is not a positive integer", quote_text(value))),
            },
            (keyword, "") if let Ok(status @ 1..) = keyword.parse() => step.status = status,
            (keyword, "") if let Some(fault) = v1::Fault::from_keyword(keyword) => {
                step.set_fault(fault)
            }
            _ => {
                return Err(format!(
                    "{} is not a status, fault or setting; --help lists them",
                    quote_text(part)
                ));
            }
        }
    }
    Ok(step)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_combine_in_any_order_and_letter_case() {
        let step = parse_step("Times=3:429:retry_after_date=1.5s:DRIP").unwrap();
        assert_eq!((step.status, step.times, step.fault()), (429, 3, v1::Fault::Drip));
        assert_eq!(time::from_proto_or_zero(step.retry_after).as_millis(), 1500);
        assert!(step.retry_after_as_date);
    }

    #[test]
    fn invalid_part_is_rejected() {
        for text in ["", "0", "teapot", "200:delay", "200:times=0", "barrier=", "503=2"] {
            assert!(parse_step(text).is_err(), "{text:?}");
        }
    }
}
