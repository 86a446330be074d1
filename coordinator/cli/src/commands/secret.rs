//! `berth secret`

use std::io::{self, IsTerminal, Read};

use berth_protocol::{
    api::{SecretValue, SecretView},
    secret::{self, MAX_SECRET_BYTES, MIN_MASKED_BYTES, Secret},
};

use crate::{
    client::{Call, segment},
    failure::{Failure, Result},
    session::Session,
    table::{self, cell},
    terminal,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print the list as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the names, which is the default. Nothing shows a value
    List,
    /// Set one, for use as ${{ secrets.NAME }}
    Set {
        name: String,
        /// Best left out, and given on stdin: other users can see a command's arguments
        #[arg(allow_hyphen_values = true)]
        value: Option<String>,
    },
    /// Delete one. Jobs that are running keep it
    Delete {
        name: String,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
}

pub async fn run(Arguments { action, json }: Arguments) -> Result<()> {
    let mut session = Session::open().await?;
    let (all, path) = (session.project_path("secrets"), |all: &str, name: &str| format!("{all}/{}", segment(name)));
    match action.unwrap_or(Action::List) {
        Action::List => {
            let secrets: Vec<SecretView> = session.call(&Call::get(all)).await?;
            let rows = secrets.iter().map(|secret| [cell(&secret.name), cell(table::ago(secret.updated_at))]);
            return if json {
                terminal::print_json(&secrets)
            } else {
                terminal::print(table::render(["NAME", "SET"], rows))
            };
        }
        Action::Set { name, value } => {
            let value = Secret(value.map_or_else(read_value, Ok)?);
            secret::check(&name, &value).map_err(Failure::usage)?;
            if value.0.len() < MIN_MASKED_BYTES {
                terminal::warn(format_args!(
                    "a value shorter than {MIN_MASKED_BYTES} bytes is not masked in jobs' output"
                ));
            }
            session.call::<SecretView>(&Call::put(path(&all, &name), &SecretValue { value })).await?;
            terminal::say(format_args!(
                "set {name}; give it to a job with `env: [\"{name}={}\"]`",
                secret::reference(&name)
            ));
        }
        Action::Delete { name, yes } => {
            terminal::confirm(&format!("Delete the secret {name}?"), yes).await?;
            session.call::<SecretView>(&Call::delete(path(&all, &name))).await?;
            terminal::say(format_args!("deleted {name}"));
        }
    }
    Ok(())
}

/// Without the one newline that `echo` or Enter adds. A value of several lines, such as a key, is kept whole.
fn read_value() -> Result<String> {
    let (stdin, mut value) = (io::stdin(), String::new());
    let read = if stdin.is_terminal() {
        terminal::ask_hidden("Type the value, which is not shown, and press Enter: ").map(|line| {
            value = line;
            value.len()
        })
    } else {
        stdin.take(MAX_SECRET_BYTES as u64 + 3).read_to_string(&mut value)
    };
    match read {
        Ok(0) => Err(Failure::usage("stdin has no value").advise("pipe it in, or give it after the name")),
        Ok(_) if value.trim_end().contains('\n') => Ok(value),
        Ok(_) => Ok(value.trim_end_matches(['\r', '\n']).into()),
        Err(error) => {
            Err(Failure::usage(format!("cannot read the value: {error}")).advise("encode a binary value as base64"))
        }
    }
}
