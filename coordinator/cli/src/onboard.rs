//! Sets hosts up over SSH from the user's machine, and takes Berth off them again.
//!
//! The user's own OpenSSH does the talking, so their configuration, agent and known hosts all hold,
//! and their keys stay where they are. Every step can be repeated.

mod install;
mod prompts;
mod ssh;
mod survey;
mod teardown;

use std::path::PathBuf;

use berth_config::Fleet;
use berth_protocol::{
    api::{HostView, ServerInfo},
    fleet::{FleetView, Login},
    units::show_count,
};
use futures_util::StreamExt;

use self::{install::Installer, ssh::Ssh};
pub use self::{
    prompts::act_as_askpass,
    teardown::{delete, remove},
};
use crate::{
    client::{Call, segment},
    failure::{Failure, Result},
    session::Session,
    table::{self, cell},
    terminal::{self, Colour},
};
use berth_server::Programs;

const AT_ONCE: usize = 32;
/// Some hosts failed, and the others are set up.
const PARTLY_DONE: u8 = 1;

pub struct Options {
    pub yes: bool,
    pub force: bool,
    pub binaries: Option<PathBuf>,
}

/// What to do about a `join_url` that no other machine can dial.
pub fn unreachable_join(url: &str) -> Option<&'static str> {
    let is_loopback = ["https://127.", "https://[::1]", "https://localhost"].iter().any(|start| url.starts_with(start));
    is_loopback.then_some("only this machine can reach that URL; for others, set `join_address: 0.0.0.0` in server.yml and restart the coordinator")
}

pub async fn apply(session: &mut Session, mut fleet: Fleet, options: Options) -> Result<u8> {
    let (server, name): (ServerInfo, _) = (session.call(&Call::get("/server")).await?, fleet.spec.name.clone());
    if let Some(remedy) = unreachable_join(&server.join_url).filter(|_| fleet.uses_tls) {
        terminal::warn(format_args!("with `link: tls` the hosts dial {}, and {remedy}", server.join_url));
    }
    let binaries = if fleet.hosts.is_empty() {
        Vec::new()
    } else {
        Programs::find(options.binaries.as_deref()).map_err(|cause| {
            Failure::usage(cause).advise("unpack a release for the hosts, and pass its `bin` folder to --binaries")
        })?
    };
    fleet.hosts.iter_mut().try_for_each(|host| anchor(&mut host.login))?;
    let known: Vec<HostView> = session.call(&Call::get("/hosts")).await?;
    let is_new = session.call::<Vec<FleetView>>(&Call::get("/fleets")).await?.iter().all(|known| known.name != name);
    show_plan(&fleet, &known);
    let rents = crate::commands::offer::show_for_fleet(session, &fleet.spec).await?;
    terminal::confirm(&format!("{} the fleet {name}?", if is_new { "Create" } else { "Update" }), options.yes).await?;
    session.call::<FleetView>(&Call::post("/fleets".into(), &fleet.spec)).await?;

    let ssh = Ssh::new(options.yes)?;
    let installer = Installer {
        client: &session.client,
        ssh: &ssh,
        server: &server,
        fleet: &fleet,
        known: &known,
        binaries: &binaries,
        force: options.force,
        contents: Default::default(),
    };
    let each = fleet.hosts.iter().map(|host| async { (host.login.name(), installer.install(host).await) });
    let interrupted = || fleet.hosts.iter().map(|host| (host.login.name(), Err(vec!["interrupted".into()]))).collect();
    let results: Vec<_> = tokio::select! {
        results = futures_util::stream::iter(each).buffered(AT_ONCE).collect() => results,
        _ = tokio::signal::ctrl_c() => interrupted(),
    };

    let mut failed = 0;
    for (host, problems) in results.iter().filter_map(|(host, result)| Some((host, result.as_ref().err()?))) {
        problems.iter().for_each(|problem| terminal::label("error", Colour::Red, format_args!("{host}: {problem}")));
        failed += 1;
    }
    // An empty fleet would keep runs waiting that should be refused.
    let is_empty = |hosts: Vec<HostView>| hosts.iter().all(|host| host.fleet != name);
    if is_new && failed > 0 && is_empty(session.call(&Call::get("/hosts")).await?) {
        session.call::<FleetView>(&Call::delete(format!("/fleets/{}", segment(&name)))).await?;
    }
    match (results.len(), failed) {
        (0, _) if rents => terminal::say(format_args!(
            "the fleet {name} is ready, and rents as it needs to; `berth fleet` shows its machines"
        )),
        (0, _) => {
            terminal::say(format_args!("the fleet {name} is ready; `berth fleet token {name}` lets hosts join it"))
        }
        (all, 0) => terminal::say(format_args!("the fleet {name} is ready, with {}", show_count(all, "host"))),
        (all, _) => terminal::say(format_args!(
            "{failed} of {} failed; mend that and apply again, which disturbs no job",
            show_count(all, "host")
        )),
    }
    Ok(if failed == 0 { 0 } else { PARTLY_DONE })
}

/// A key's path must still hold when the fleet is deleted from another folder.
fn anchor(login: &mut Login) -> Result<()> {
    if let Some(file) = &mut login.identity_file {
        let path = std::path::absolute(crate::upload::local(file, "".as_ref()))?;
        std::fs::metadata(&path).map_err(|error| {
            Failure::usage(format!("cannot read {}: {error}", path.display())).advise("check `identity_file`")
        })?;
        *file = path.to_string_lossy().into_owned();
    }
    login.proxy_jump.as_deref_mut().map_or(Ok(()), anchor)
}

fn find<'a>(known: &'a [HostView], fleet: &str, login: &Login) -> Option<&'a HostView> {
    known.iter().find(|host| host.fleet == fleet && host.login.as_ref().is_some_and(|own| own.name() == login.name()))
}

fn show_plan(fleet: &Fleet, known: &[HostView]) {
    let name = &fleet.spec.name;
    let listed = fleet.hosts.iter().map(|host| {
        let plan = find(known, name, &host.login).map_or("add".into(), |host| format!("update; it is {}", host.status));
        [cell(host.login.name()), cell(plan)]
    });
    let is_listed = |login: &Login| fleet.hosts.iter().any(|host| host.login.name() == login.name());
    let dropped =
        known.iter().filter(|host| host.fleet == *name && host.login.as_ref().is_some_and(|login| !is_listed(login)));
    let dropped = dropped.map(|host| {
        [cell(&host.name), cell("keep, though the file does not list it; `berth fleet remove` takes it out")]
    });
    terminal::say(table::align([[cell("Fleet"), cell(name)]].into_iter().chain(listed).chain(dropped)));
}
