//! The `[hooks]` table.

use crate::{config::file::Table, process::shell::UserCommand};

/// The default of `hooks.points`.
pub const BEFORE_COMMIT: &str = "before-commit";

#[derive(Default)]
pub struct Hooks {
    pub setup: Option<UserCommand>,
    pub drain: Option<UserCommand>,
    pub fail_next: Option<UserCommand>,
    pub hold: Option<UserCommand>,
    pub held: Option<UserCommand>,
    pub release: Option<UserCommand>,
    pub restart: Option<UserCommand>,
    /// The points in the handler at which `hold` can set a breakpoint.
    pub points: Vec<String>,
}

impl Hooks {
    pub fn from_table(table: &mut Table<'_>) -> Self {
        Self {
            setup: table.get_command("setup"),
            drain: table.get_command("drain"),
            fail_next: table.get_command("fail_next"),
            hold: table.get_command("hold"),
            held: table.get_command("held"),
            release: table.get_command("release"),
            restart: table.get_command("restart"),
            points: match table.get_value::<Vec<String>>("points") {
                Some(points) if !points.is_empty() => points,
                _ => vec![BEFORE_COMMIT.into()],
            },
        }
    }

    /// Whether `command` is a hook that operates on the paused handler.
    pub fn is_breakpoint_hook(&self, command: &UserCommand) -> bool {
        let breakpoint_hooks = [&self.hold, &self.held, &self.release, &self.restart];
        breakpoint_hooks.into_iter().flatten().any(|hook| hook.key == command.key)
    }
}
