//! `berth gateway`, and the applying of a gateway's file.

use std::time::{Duration, Instant};

use berth_protocol::{
    api::{Revision, RevisionQuery},
    gateway::{Certificate, GatewaySpec, GatewayStatus, GatewayView},
};

use crate::{
    client::{Call, segment},
    failure::{Failure, Result},
    session::Session,
    table::{self, cell, or_dash},
    terminal,
};

const START_LIMIT: Duration = Duration::from_secs(20);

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
    /// List them, with their services and problems, which is the default
    List,
    /// Delete ones. Their services stay at the coordinator's proxy
    Delete {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
}

pub async fn run(Arguments { action, json }: Arguments) -> Result<()> {
    let mut session = Session::open().await?;
    if let Some(Action::Delete { names, yes }) = action {
        return delete(&mut session, &names, yes).await;
    }
    let gateways: Vec<GatewayView> = session.call(&Call::get("/gateways")).await?;
    if json {
        return terminal::print_json(&gateways);
    }
    let row = |gateway: &GatewayView| {
        let (status, expiry) = (gateway.status, gateway.certificates.values().min());
        let name = format!("{}{}", gateway.name, if gateway.default { " (default)" } else { "" });
        [
            cell(name),
            cell(status),
            cell(&gateway.host),
            cell(&gateway.domain),
            or_dash(expiry.copied().map(table::local_time)),
            cell(gateway.services.join(", ")),
        ]
    };
    terminal::print(table::render(
        ["NAME", "STATUS", "HOST", "DOMAIN", "FIRST EXPIRY", "SERVICES"],
        gateways.iter().map(row),
    ))?;
    for gateway in &gateways {
        gateway.problems.iter().for_each(|problem| terminal::warn(format_args!("{}: {problem}", gateway.name)));
    }
    Ok(())
}

/// Returns once its host listens.
pub async fn apply(session: &mut Session, spec: &GatewaySpec, yes: bool) -> Result<()> {
    let (name, ports) = (
        &spec.name,
        spec.certificate.as_ref().map_or(format!("port {}", spec.http_port), |_| {
            format!("ports {} and {}", spec.http_port, spec.https_port)
        }),
    );
    if let Some(Certificate::Acme { directory, .. }) = &spec.certificate {
        terminal::say(format_args!("Certificates will come from {directory}, whose terms this accepts"));
    }
    terminal::confirm(
        &format!("Serve *.{} on {ports} of {}?", spec.domain, spec.host.as_deref().unwrap_or("its host")),
        yes,
    )
    .await?;
    let (mut gateways, since): (Vec<GatewayView>, _) =
        (session.call(&Call::post("/gateways".into(), spec)).await?, Instant::now());
    let mut query = RevisionQuery { seen: None, timeout: Some(1) };
    loop {
        match gateways.iter().find(|gateway| gateway.name == *name) {
            Some(GatewayView { status: GatewayStatus::Running, host, .. }) => {
                terminal::say(format_args!(
                    "the gateway {name} listens on {ports} of {host}; point *.{} there",
                    spec.domain
                ));
                return Ok(());
            }
            Some(GatewayView { status: GatewayStatus::Failed, problems, .. }) => {
                return Err(Failure::own(format!("the gateway {name} keeps trying, but {}", problems.join("; "))));
            }
            _ if since.elapsed() > START_LIMIT => {
                return Err(Failure::own(format!("the gateway {name} is stored, and its host has not answered"))
                    .advise("`berth gateway` shows when it has"));
            }
            _ => query.seen = Some(session.call::<Revision>(&Call::query("/revision", &query)).await?.revision),
        }
        gateways = session.call(&Call::get("/gateways")).await?;
    }
}

pub async fn delete(session: &mut Session, names: &[String], yes: bool) -> Result<()> {
    terminal::confirm(&format!("Delete {}? Its host names stop working.", names.join(", ")), yes).await?;
    for name in names {
        session.call::<Vec<GatewayView>>(&Call::delete(format!("/gateways/{}", segment(name)))).await?;
        terminal::say(format_args!("deleted {name}"));
    }
    Ok(())
}
