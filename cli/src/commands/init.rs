//! `hookproof init`: writes a commented template of a contract or drill file.

use std::{
    fs::File,
    io::{ErrorKind, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, bail};
use clap::ValueEnum;

use crate::{audit, drill, output};

#[derive(Clone, Copy, ValueEnum)]
enum FileKind {
    /// A contract file, for `hookproof audit`
    Audit,
    /// A drill file, for `hookproof drill`
    Drill,
}

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum, ignore_case = true)]
    kind: FileKind,
    /// The file to write, or - for standard output [default: contract.toml or drill.toml]
    file: Option<PathBuf>,
    /// For a drill file: the provider's signature scheme, such as stripe or github
    #[arg(long, value_name = "NAME")]
    scheme: Option<String>,
}

pub fn write_template(args: Args) -> anyhow::Result<ExitCode> {
    let (command, default_name, template) = match (args.kind, args.scheme) {
        (FileKind::Audit, Some(_)) => bail!("--scheme applies only to init drill"),
        (FileKind::Audit, None) => ("audit", "contract.toml", audit::TEMPLATE.into()),
        (FileKind::Drill, None) => ("drill", "drill.toml", drill::TEMPLATE.into()),
        (FileKind::Drill, Some(scheme)) => {
            ("drill", "drill.toml", drill::render_template(&scheme)?)
        }
    };
    let path = args.file.unwrap_or_else(|| default_name.into());
    let name = path.display();
    if path.as_os_str() == "-" {
        output::print_line(template.trim_end())?;
        return Ok(ExitCode::SUCCESS);
    }
    match File::create_new(&path).and_then(|mut file| file.write_all(template.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{name} is there already; name another file")
        }
        result => result.with_context(|| format!("cannot write {name}"))?,
    }
    output::print_line(format_args!(
        "Wrote {name}. Edit it, then run: hookproof {command} {name}"
    ))?;
    Ok(ExitCode::SUCCESS)
}
