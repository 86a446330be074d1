//! `berth dashboard`

use berth_protocol::session::Ticket;

use crate::{
    client::{Call, segment},
    failure::Result,
    session::Session,
    terminal,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Open this run's page
    run: Option<String>,
    /// Only print the link, which signs in one browser within two minutes
    #[arg(long)]
    no_browser: bool,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let mut session = Session::open().await?;
    let mut next = String::new();
    if let Some(name) = &arguments.run {
        let run = session.find(name).await?;
        next = format!("&next=/runs/{}/{}", segment(&run.project), run.id);
    }
    let Ticket { ticket } = session.call(&Call::post("/tickets".into(), &())).await?;
    let link = format!("{}/sign-in?ticket={}{next}", session.client.url.trim_end_matches('/'), segment(&ticket.0));
    terminal::print(&link)?;
    if session.client.address.contains('#') {
        terminal::warn(
            "a browser will not know the coordinator's certificate; an admin can set one that it does with `tls` in server.yml",
        );
    }
    if !arguments.no_browser && !terminal::open_browser(&link) {
        terminal::hint("no browser could be started; open the link yourself within two minutes");
    }
    Ok(())
}
