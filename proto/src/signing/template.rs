//! Text with `{placeholders}`, which describes signed content and signature headers.

use crate::text::quote_text;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Token {
    Literal(String),
    Id,
    Timestamp,
    Body,
    Hex,
    Base64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Template(pub Vec<Token>);

impl Template {
    /// Rejects a placeholder whose name is not in `allowed`.
    pub fn parse(text: &str, allowed: &[&str]) -> Result<Self, String> {
        let mut tokens = Vec::new();
        let mut rest = text;
        while let Some((literal, tail)) = rest.split_once('{') {
            let (name, tail) = tail
                .split_once('}')
                .ok_or_else(|| format!("{} has an unclosed {{", quote_text(text)))?;
            if !literal.is_empty() {
                tokens.push(Token::Literal(literal.into()));
            }
            tokens.push(match allowed.contains(&name).then_some(name) {
                Some("id") => Token::Id,
                Some("timestamp") => Token::Timestamp,
                Some("body") => Token::Body,
                Some("hex") => Token::Hex,
                Some("base64") => Token::Base64,
                _ => {
                    let known = allowed.join("}, {");
                    return Err(format!(
                        "{} is not a placeholder; use {{{known}}}",
                        quote_text(name)
                    ));
                }
            });
            rest = tail;
        }
        if !rest.is_empty() {
            tokens.push(Token::Literal(rest.into()));
        }
        Ok(Self(tokens))
    }

    pub fn has_token(&self, token: &Token) -> bool {
        self.0.contains(token)
    }

    pub fn has_signature(&self) -> bool {
        self.has_token(&Token::Hex) || self.has_token(&Token::Base64)
    }

    /// Whether `capture_values` can find the end of each placeholder. That requires the next
    /// character to be one that hex, base64 and timestamps cannot contain.
    pub fn is_unambiguous(&self) -> bool {
        let is_encoded =
            |character: char| character.is_ascii_alphanumeric() || "+/=".contains(character);
        self.0.windows(2).all(|pair| match pair {
            [Token::Literal(_), _] => true,
            [_, Token::Literal(next)] => !next.starts_with(is_encoded),
            _ => false,
        })
    }

    /// Returns the literal prefix, if the template has one and a placeholder after it.
    pub fn get_tag(&self) -> Option<&str> {
        match &self.0[..] {
            [Token::Literal(tag), _, ..] => Some(tag),
            _ => None,
        }
    }

    /// Returns each placeholder's value in `text`, or `None` if `text` does not match the template.
    pub fn capture_values<'t>(&self, text: &'t str) -> Option<Vec<(&Token, &'t str)>> {
        let mut captured = Vec::new();
        let mut rest = text;
        for (index, token) in self.0.iter().enumerate() {
            if let Token::Literal(literal) = token {
                rest = rest.strip_prefix(literal.as_str())?;
                continue;
            }
            let end = match self.0.get(index + 1) {
                Some(Token::Literal(next)) => rest.find(next.as_str())?,
                _ => rest.len(),
            };
            captured.push((token, &rest[..end]));
            rest = &rest[end..];
        }
        rest.is_empty().then_some(captured)
    }
}
