//! Takes hosts out of their fleet, and Berth off those that were set up over SSH.

use std::time::{Duration, Instant};

use berth_config::SshHost;
use berth_protocol::{
    api::{HostStatus, HostView},
    fleet::{FleetView, Login},
    gateway::GatewayView,
    units::show_count,
    volume::VolumeView,
};
use futures_util::StreamExt;

use super::{
    AT_ONCE,
    install::examine,
    ssh::{self, Ssh, script},
    survey,
};
use crate::{
    client::{Call, segment},
    failure::{Failure, Kind, Result},
    session::Session,
    terminal::{self, Colour},
};

const DELIVERY_CHECK: Duration = Duration::from_millis(250);

/// `file` has the hosts as the user's file describes them, if there is one.
pub async fn delete(session: &mut Session, name: &str, file: &[SshHost], yes: bool, force: bool) -> Result<()> {
    let fleet = crate::commands::fleet::find(session, name).await?;
    let mut hosts: Vec<HostView> = session.call(&Call::get("/hosts")).await?;
    hosts.retain(|host| host.fleet == name && host.status != HostStatus::Terminating);
    if !force {
        refuse_busy(&hosts, fleet.volumes.first())?;
        refuse_gateways(session, &hosts).await?;
    }
    terminal::confirm(&format!("Delete the fleet {name}, with {}?", show_count(hosts.len(), "host")), yes).await?;
    // The coordinator would rent others in place of those that were taken out one by one.
    let (rented, own): (Vec<_>, _) = hosts.into_iter().partition(|host| host.rental.is_some());
    quiesce(session, &rented.iter().filter(|_| !force).collect::<Vec<_>>()).await?;
    let failed = take_out(session, own, file, |_| force).await?;
    if failed > 0 {
        let failure = Failure::own(format!("Berth is still on {}, so the fleet remains", show_count(failed, "host")));
        return Err(failure.advise("mend that and delete it again, or pass --force to forget those hosts"));
    }
    session.call::<FleetView>(&Call::delete(format!("/fleets/{}?force={force}", segment(name)))).await?;
    terminal::say(format_args!("deleted the fleet {name}"));
    if !rented.is_empty() {
        terminal::say(format_args!(
            "giving back {}; `berth fleet` lists each until it is gone",
            show_count(rented.len(), "machine")
        ));
    }
    Ok(())
}

pub async fn remove(session: &mut Session, names: &[String], yes: bool, force: bool) -> Result<()> {
    let all: Vec<HostView> = session.call(&Call::get("/hosts")).await?;
    let find = |name: &String| {
        let found = all.iter().find(|host| host.name == *name || host.id.to_string() == *name).cloned();
        found.ok_or_else(|| {
            Failure::new(Kind::NotFound, format!("there is no host named {name:?}")).advise("`berth fleet` lists them")
        })
    };
    let hosts = names.iter().map(find).collect::<Result<Vec<_>>>()?;
    if !force {
        // This command is how the jobs of a host that is gone for good are given up.
        let answering: Vec<_> = hosts.iter().filter(|host| host.status != HostStatus::Unreachable).cloned().collect();
        let volumes: Vec<VolumeView> = session.call(&Call::get(session.project_path("volumes"))).await?;
        let volume = volumes.iter().find(|volume| hosts.iter().any(|host| volume.host.as_ref() == Some(&host.name)));
        refuse_busy(&answering, volume.map(|volume| &volume.name))?;
        refuse_gateways(session, &hosts).await?;
    }
    let jobs = hosts.iter().map(|host| host.attempts.len()).sum();
    let remark = if jobs > 0 { format!(", and end {} as interrupted", show_count(jobs, "job")) } else { String::new() };
    terminal::confirm(&format!("Remove {}{remark}?", names.join(", ")), yes).await?;
    match take_out(session, hosts, &[], |host| force || host.status == HostStatus::Unreachable).await? {
        0 => Ok(()),
        failed => Err(Failure::own(format!("{} could not be removed", show_count(failed, "host")))
            .advise("mend that, or pass --force")),
    }
}

fn refuse_busy(hosts: &[HostView], volume: Option<&String>) -> Result<()> {
    if let Some((host, tenant)) = hosts.iter().find_map(|host| Some((host, host.attempts.first()?))) {
        let failure = Failure::usage(format!("{} is running on {}", tenant.run, host.name));
        return Err(failure
            .advise("wait for it, after `berth fleet drain` if others are queued, or pass --force to end its jobs"));
    }
    let refusal = |name| {
        Failure::usage(format!("the volume {name} lives there"))
            .advise("delete it first, or pass --force to leave its data on the host")
    };
    volume.map_or(Ok(()), |name| Err(refusal(name)))
}

async fn refuse_gateways(session: &mut Session, hosts: &[HostView]) -> Result<()> {
    let gateways: Vec<GatewayView> = session.call(&Call::get("/gateways")).await?;
    let refusal = |gateway: &GatewayView| {
        Failure::usage(format!("the gateway {} runs on {}", gateway.name, gateway.host))
            .advise("move or delete it first, or pass --force to leave it with no host")
    };
    let found = gateways.iter().find(|gateway| hosts.iter().any(|host| host.name == gateway.host));
    found.map_or(Ok(()), |gateway| Err(refusal(gateway)))
}

/// Leaves the hosts drained, with no job, and with nothing that the coordinator does not have too.
async fn quiesce(session: &mut Session, hosts: &[&HostView]) -> Result<()> {
    let order = |host: &HostView, verb| Call::post(format!("/hosts/{}/{verb}", host.id), &());
    let mut drained = Vec::new();
    for host in hosts {
        drained.push(session.call::<HostView>(&order(host, "drain")).await?);
    }
    // A job may have been placed while the question was waiting.
    if let Err(refusal) = refuse_busy(&drained, None) {
        for host in hosts.iter().filter(|host| !host.draining) {
            session.call::<HostView>(&order(host, "resume")).await?;
        }
        return Err(refusal);
    }
    let since = Instant::now();
    for mut host in drained {
        let mut is_told = false;
        while host.undelivered > 0 {
            if host.status == HostStatus::Unreachable {
                return Err(Failure::usage(format!(
                    "{} does not answer, and has logs or outputs that it has not sent",
                    host.name
                ))
                .advise("wait for it, or pass --force to lose them"));
            }
            if since.elapsed() > DELIVERY_CHECK && !std::mem::replace(&mut is_told, true) {
                terminal::say(format_args!(
                    "waiting for {} to send the logs and outputs of its last jobs; --force would lose them",
                    host.name
                ));
            }
            tokio::time::sleep(DELIVERY_CHECK).await;
            host = session.call(&order(&host, "drain")).await?;
        }
    }
    Ok(())
}

/// Gives how many hosts stay in their fleet, drained, because Berth could not be taken off them. No forced one does.
async fn take_out(
    session: &mut Session,
    hosts: Vec<HostView>,
    file: &[SshHost],
    is_forced: impl Fn(&HostView) -> bool,
) -> Result<usize> {
    let removal = |host: &HostView| Call::delete(format!("/hosts/{}?force={}", host.id, is_forced(host)));
    let (forced, gentle): (Vec<_>, Vec<_>) = hosts.iter().partition(|host| is_forced(host));
    quiesce(session, &gentle).await?;
    for host in forced {
        session.call::<HostView>(&removal(host)).await?;
    }
    let ssh = Ssh::new(false)?;
    let clean = async |host: &HostView| match &host.login {
        Some(login) => uninstall(&ssh, host, login, file).await,
        None if host.rental.is_some() => Ok("`berth fleet` lists it for as long as it is being given back".into()),
        None if host.status == HostStatus::Unreachable => Ok("its shim ends its jobs when it next dials".into()),
        None => Ok("its shim ends, and stays installed".into()),
    };
    let results: Vec<_> = futures_util::stream::iter(hosts.iter().map(&clean)).buffered(AT_ONCE).collect().await;
    let mut staying = 0;
    for (host, result) in hosts.iter().zip(&results) {
        match result {
            Ok(remark) => {
                if !is_forced(host) {
                    session.call::<HostView>(&removal(host)).await?;
                }
                terminal::say(format_args!("removed {}; {remark}", host.name));
            }
            Err(cause) if is_forced(host) => terminal::warn(format_args!(
                "removed {}, but Berth and its jobs may still be there: {cause}",
                host.name
            )),
            Err(cause) => {
                terminal::label("error", Colour::Red, format_args!("{}: {cause}", host.name));
                staying += 1;
            }
        }
    }
    Ok(staying)
}

async fn uninstall(ssh: &Ssh, host: &HostView, login: &Login, file: &[SshHost]) -> ssh::Result<String> {
    let listed = file.iter().find(|listed| listed.login.name() == login.name());
    // The key that was used to set it up may have been on someone else's machine.
    let mut login = listed.map_or(login, |listed| &listed.login).clone();
    login.identity_file.take_if(|file| !crate::upload::local(file, "".as_ref()).exists());
    let (stages, id) = (ssh.stages(&login).await?, host.id.to_string());
    let (last, jumps) = stages.split_last().ok_or("it has no login")?;
    let (facts, password) = examine(ssh, &last.login, listed, "").await?;
    let mut remark = "it has nothing of this fleet's".into();
    if facts.get("marker").starts_with(&id) {
        survey::sudo(&facts).map_or(Ok(()), Err)?;

        let erase = script(include_str!("scripts/erase.sh"), &[("sudo", facts.get("sudo"))]);
        let variables = [("sudo", facts.get("sudo")), ("password", &password), ("id", &id), ("erase", &erase)];
        let said = ssh.run(&last.login, &script(r#"as_root sh -c "$erase" && authorize "$id" """#, &variables)).await?;
        remark = Some(said.get("left")).filter(|left| !left.is_empty()).unwrap_or("Berth is uninstalled").into();
    }
    for jump in jumps {
        ssh.run(&jump.login, &script(r#"authorize "$id" """#, &[("id", &id)])).await?;
    }
    Ok(remark)
}
