//! `berth doctor`

use std::{fs::File, process::Command};

use berth_protocol::{
    account::Role,
    api::{HostStatus, HostView, ServerInfo},
    disk::{self, Writer},
    fleet::FleetView,
    host::Docker,
    renting::BackendView,
    units::{show_bytes, show_count},
};
use serde::Serialize;

use super::{backend, fleet};
use crate::{
    client::Call,
    embedded::Home,
    failure::{Failure, Result},
    session::{self, Session},
    table::{self, cell, coloured},
    terminal::{self, Colour},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Some jobs cannot run.
    Warning,
    /// No job can run.
    Error,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    status: Verdict,
    message: String,
}

fn finding(check: &'static str, status: Verdict, message: impl ToString) -> Finding {
    Finding { check, status, message: message.to_string() }
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let mut findings = Vec::new();
    if let Err(failure) = examine(&mut findings).await {
        findings.push(finding("coordinator", Verdict::Error, failure));
    }
    if session::destination().is_ok_and(|(server, _)| server.is_none()) {
        findings.splice(..0, this_machine(&Home::find()?));
    }
    let row = |Finding { check, status, message }: &Finding| {
        let status = match status {
            Verdict::Ok => coloured("ok", Colour::Green),
            Verdict::Warning => coloured("warning", Colour::Yellow),
            Verdict::Error => coloured("error", Colour::Red),
        };
        [status, cell(check), cell(message)]
    };
    if arguments.json {
        terminal::print_json(&findings)
    } else {
        terminal::print(table::align(findings.iter().map(row)))
    }?;
    match findings.iter().filter(|finding| finding.status == Verdict::Error).count() {
        0 => Ok(()),
        errors => Err(Failure::own(format!("{} failed", show_count(errors, "check")))),
    }
}

async fn examine(findings: &mut Vec<Finding>) -> Result<()> {
    let mut session = Session::open_quietly().await?;
    let server: ServerInfo = session.call(&Call::get("/server")).await?;
    let message = format!("Berth {} at {}, which knows you as {}", server.version, session.client.url, server.user);
    findings.push(finding("coordinator", Verdict::Ok, message));
    findings.extend(session.shim_trouble.take().map(|trouble| finding("shim", Verdict::Error, trouble)));
    let hosts: Vec<HostView> = session.call(&Call::get("/hosts")).await?;
    // Only admins may see backends, while everyone sees the fleets that rent from them.
    let backends: Vec<BackendView> = session.call(&Call::get("/backends")).await.unwrap_or_default();
    let fleets: Vec<FleetView> = session.call(&Call::get("/fleets")).await?;
    findings.extend(backends.iter().flat_map(backend));
    let may_rent = !backends.is_empty() || fleets.iter().any(|fleet| fleet.renting.is_some());
    if !may_rent && hosts.iter().all(|host| host.status != HostStatus::Ready) {
        findings.push(finding(
            "hosts",
            Verdict::Error,
            if session.home.is_some() {
                "no host is ready; check the disk, `local_host` in server.yml, and shim.log beside it"
            } else if server.global_role == Some(Role::Admin) {
                "no host is ready; add one with `berth apply` of a fleet, or with `berth fleet token`"
            } else {
                "no host that your projects may use is ready; ask an admin, who shares fleets with `berth fleet share`"
            },
        ));
    }
    findings.extend(hosts.iter().flat_map(host));
    Ok(())
}

fn backend(view: &BackendView) -> Vec<Finding> {
    let problems: Vec<_> = backend::problems(view).map(|it| finding("backend", Verdict::Warning, it)).collect();
    let news =
        view.offers.map_or("is fetching its offers".into(), |count| format!("has {}", show_count(count, "offer")));
    if problems.is_empty() { vec![finding("backend", Verdict::Ok, format!("{} {news}", view.name))] } else { problems }
}

fn host(host: &HostView) -> Vec<Finding> {
    let (name, healthy) = (&host.name, host.gpus.iter().filter(|gpu| gpu.healthy).count());
    let either = |is_fine: bool| if is_fine { Verdict::Ok } else { Verdict::Warning };
    if host.status == HostStatus::Provisioning {
        return fleet::problems(host)
            .chain([format!("{name} is still being set up")])
            .map(|problem| finding("host", Verdict::Warning, problem))
            .collect();
    }
    let mut findings = vec![
        finding("host", either(host.status == HostStatus::Ready), format!("{name} is {}", host.status)),
        match &host.docker {
            Docker::Ready { version } => finding("docker", Verdict::Ok, format!("{name} has Docker {version}")),
            Docker::Lost { reason } | Docker::Absent { reason } => {
                finding("docker", Verdict::Warning, format!("{name} runs only host jobs: {reason}"))
            }
        },
        match host.gpus.len() {
            0 => finding(
                "gpus",
                either(host.problems.is_empty()),
                format!(
                    "{name} has none; if it should, check the driver, or restart its shim with BERTH_NVML_LIBRARY set"
                ),
            ),
            count => finding(
                "gpus",
                either(healthy == count),
                format!("{name} has {}, {healthy} healthy", show_count(count, "GPU")),
            ),
        },
        if host.host_limits {
            finding("limits", Verdict::Ok, format!("{name} enforces `cpu` and `memory` on host jobs"))
        } else {
            let message =
                format!("{name} gives Berth no cgroups, so `cpu` and `memory` are enforced on containers only");
            finding("limits", Verdict::Warning, message)
        },
    ];
    findings.extend(fleet::problems(host).map(|problem| finding("host", Verdict::Warning, problem)));
    findings
}

fn this_machine(home: &Home) -> Vec<Finding> {
    let program = |name: &'static str| {
        let path = home.berth.with_file_name(name);
        let (status, news) = match Command::new(&path).arg("--version").output() {
            Ok(output) if output.stdout == format!("{name} {}\n", berth_protocol::VERSION).as_bytes() => {
                (Verdict::Ok, "is of this version".into())
            }
            Ok(_) => (Verdict::Warning, "is not of this version; install all three programs together".into()),
            Err(error) => (Verdict::Error, format!("cannot be run ({error}); install all three programs together")),
        };
        finding(name, status, format!("{} {news}", path.display()))
    };
    let folder = home.path.display();
    let room = match File::open(&home.path)
        .and_then(|file| Ok((disk::space(&file)?, disk::has_room(&file, Writer::Runner))))
    {
        Ok((space, true)) => finding("disk", Verdict::Ok, format!("{} free for {folder}", show_bytes(space.free))),
        Ok((space, false)) => {
            let message = format!(
                "only {} free for {folder}, so output is being dropped; `berth delete` frees logs",
                show_bytes(space.free)
            );
            finding("disk", Verdict::Error, message)
        }
        Err(error) => finding("disk", Verdict::Error, Home::unusable(&home.path, &error)),
    };
    vec![program("berth-shim"), program("berth-runner"), room]
}
