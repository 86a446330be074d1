//! `berth token`

use berth_protocol::{
    account::{TokenOrder, TokenView},
    api::ServerInfo,
};

use crate::{
    client::{Call, segment},
    failure::Result,
    session::Session,
    table::{self, cell, local_time},
    terminal,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    /// Whose, for an admin [default: your own]
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List them, which is the default
    List,
    /// Make one, and print it
    Create {
        name: String,
        /// How long it lasts, or never [default: 90d]
        #[arg(long, value_name = "DURATION", value_parser = berth_config::shorthand::lifetime)]
        expires_in: Option<u64>,
    },
    /// End one at once
    #[command(alias = "delete")]
    Revoke { name: String },
}

pub fn path(user: &str, name: Option<&str>) -> String {
    format!("/users/{}/tokens{}", segment(user), name.map(|name| format!("/{}", segment(name))).unwrap_or_default())
}

pub async fn run(Arguments { action, user, json }: Arguments) -> Result<()> {
    let mut session = Session::open().await?;
    let user = if let Some(user) = user { user } else { session.call::<ServerInfo>(&Call::get("/server")).await?.user };
    let expiry = |token: &TokenView| token.expires_at.map_or("never".into(), local_time);
    let token: TokenView = match action.unwrap_or(Action::List) {
        Action::List => {
            let tokens: Vec<TokenView> = session.call(&Call::get(path(&user, None))).await?;
            let rows =
                tokens.iter().map(|token| [cell(&token.name), cell(local_time(token.created_at)), cell(expiry(token))]);
            return if json {
                terminal::print_json(&tokens)
            } else {
                terminal::print(table::render(["NAME", "CREATED", "EXPIRES"], rows))
            };
        }
        Action::Create { name, expires_in } => {
            let token = session.call(&Call::post(path(&user, None), &TokenOrder { name, expires_in })).await?;
            terminal::say(format_args!("this token is not shown again; it expires: {}", expiry(&token)));
            token
        }
        Action::Revoke { name } => {
            let token = session.call(&Call::delete(path(&user, Some(&name)))).await?;
            terminal::say(format_args!("revoked {user}'s token {name}"));
            token
        }
    };
    if json { terminal::print_json(&token) } else { token.token.map_or(Ok(()), |token| terminal::print(token.0)) }
}
