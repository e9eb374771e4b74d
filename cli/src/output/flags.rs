//! The `--format` flag.

use std::io;

use super::console;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct OutputFlags {
    /// Print text for people, or JSON for programs
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: Format,
}

impl OutputFlags {
    pub fn is_json(self) -> bool {
        self.format == Format::Json
    }

    /// Prints an API message as one line of JSON, or as the text that `format_text` returns.
    pub fn print_message<M: prost::Name>(
        self,
        message: &M,
        format_text: impl FnOnce(&M) -> String,
    ) -> io::Result<()> {
        match self.format {
            Format::Json => console::print_json(&hookproof_proto::to_json(message)),
            Format::Text => console::print_line(format_text(message)),
        }
    }
}
