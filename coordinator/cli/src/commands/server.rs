//! `berth server`

use berth_protocol::api::ServerInfo;
use serde::Serialize;

use crate::{
    client::Call,
    embedded::{self, Daemon, Home},
    failure::{Failure, Result},
    session::{self, Session},
    table::{self, cell, or_dash},
    terminal,
};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    /// Serve the API on this address [default: `address` in server.yml, or else 127.0.0.1]
    #[arg(long, value_name = "IP")]
    host: Option<std::net::IpAddr>,
    /// Serve it on this port [default: `port` in server.yml, or else the last one used]
    #[arg(short, long)]
    port: Option<u16>,
    #[arg(long, hide = true)]
    background: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Start the coordinator if needed, and describe it
    Status {
        /// Print JSON, with the token
        #[arg(long)]
        json: bool,
    },
    /// Stop this machine's coordinator and shim, and leave jobs running
    Stop,
    /// Replace the key of the secrets, while the coordinator runs
    RotateKey,
    /// Write the database, logs, uploads and outputs to one file, while the coordinator runs
    Backup {
        file: std::path::PathBuf,
        /// With the key of the secrets
        #[arg(long, aliases = ["keys", "include-keys"])]
        with_keys: bool,
    },
    /// Put a backup into the database and storage that server.yml names, while no coordinator runs
    Restore {
        file: std::path::PathBuf,
        /// Even if the database is not empty
        #[arg(long)]
        force: bool,
    },
}

#[derive(Serialize)]
struct Description {
    url: String,
    /// For other machines, with the pin of the certificate where it needs one.
    tls_url: String,
    join_url: String,
    token: String,
    version: String,
    user: String,
    /// These three are null for a coordinator elsewhere.
    home: Option<String>,
    coordinator_pid: Option<i32>,
    shim_pid: Option<i32>,
}

impl Arguments {
    pub fn serves(&self) -> bool {
        self.action.is_none()
    }
}

pub async fn run(arguments: Arguments) -> Result<()> {
    match arguments.action {
        None => embedded::serve(&Home::find()?, arguments.host, arguments.port, arguments.background).await,
        Some(Action::Backup { file, with_keys }) => super::backup::back_up(&file, with_keys).await,
        Some(Action::Restore { file, force }) => super::backup::restore(&file, force).await,
        Some(Action::RotateKey) => {
            Session::open().await?.call::<serde_json::Value>(&Call::post("/server/rotate-key".into(), &())).await?;
            terminal::say(
                "the coordinator has a new secrets.key; back it up, give it to any standby, and keep the old one only with older backups",
            );
            Ok(())
        }
        Some(Action::Status { json }) => status(json).await,
        Some(Action::Stop) if session::variable("BERTH_SERVER").is_some() => Err(Failure::usage(
            "`berth server stop` ends this machine's daemons, and BERTH_SERVER names another coordinator",
        )
        .advise("unset BERTH_SERVER")),
        Some(Action::Stop) => {
            let home = Home::find()?;
            terminal::say(match embedded::stop(&home).await? {
                0 => format!("nothing was running from {}", home.path.display()),
                _ => "stopped; jobs go on, and the next command starts Berth again".into(),
            });
            Ok(())
        }
    }
}

async fn status(json: bool) -> Result<()> {
    let mut session = Session::open().await?;
    let ServerInfo { version, user, join_url, pin, has_own_certificate, .. } =
        session.call(&Call::get("/server")).await?;
    let is_open =
        session.home.as_ref().and_then(|home| home.address("api")).filter(|address| address.ip().is_unspecified());
    let tls_url = match is_open {
        Some(address) => {
            format!("https://{}:{}", nix::unistd::gethostname().unwrap_or_default().display(), address.port())
        }
        None => session.client.address.replacen("http://", "https://", 1),
    };
    let needs_pin = !has_own_certificate && session.client.url.starts_with("http://");
    let tls_url = if needs_pin { format!("{tls_url}#{pin}") } else { tls_url };
    let pid = |daemon: Daemon| session.home.as_ref().map_or(Ok(None), |home| daemon.pid(home));
    let (coordinator_pid, shim_pid) = (pid(Daemon::Coordinator)?, pid(Daemon::Shim)?);
    let home = session.home.map(|home| home.path.display().to_string());
    let (url, token) = (session.client.url, session.client.token);
    if json {
        return terminal::print_json(&Description {
            url,
            tls_url,
            join_url,
            token,
            version,
            user,
            home,
            coordinator_pid,
            shim_pid,
        });
    }
    terminal::print(table::align([
        [cell("URL"), cell(url)],
        [cell("TLS URL"), cell(tls_url)],
        [cell("Join URL"), cell(join_url)],
        [cell("Version"), cell(version)],
        [cell("User"), cell(user)],
        [cell("Home"), or_dash(home)],
        [cell("Coordinator pid"), or_dash(coordinator_pid)],
        [cell("Shim pid"), or_dash(shim_pid)],
    ]))
}
