//! `berth apply`

use std::path::Path;

use berth_config::{Document, Fleet};
use berth_protocol::{
    api::{Plan, RunView, Status, StopRequest, Update},
    gateway::GatewaySpec,
    secret::Secrets,
    spec::{RunSpec, RunType},
    units::show_count,
    volume::VolumeSpec,
};

use super::{check, dstack_flags::DstackFlags, spec_flags::SpecFlags, volume, wait};
use crate::{
    attach,
    client::Call,
    failure::{Failure, Result},
    onboard,
    session::Session,
    table::{self, cell},
    terminal::{self, Colour},
    upload::{Login, Parcel},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: check::Source,
    /// Do not ask before submitting
    #[arg(short, long)]
    yes: bool,
    /// Replace an unfinished run of this name even if nothing has changed; set a host up despite what it lacks
    #[arg(long)]
    force: bool,
    /// For a fleet: a folder with berth-shim and berth-runner, or with x86_64/ and aarch64/ that have them [default: beside berth]
    #[arg(long, value_name = "DIR")]
    binaries: Option<std::path::PathBuf>,
    #[command(flatten)]
    mode: attach::Mode,
    /// The commands' "$@", or the arguments of the image's entrypoint
    #[arg(last = true)]
    args: Vec<String>,
    #[command(flatten)]
    flags: SpecFlags,
    #[command(flatten)]
    dstack: DstackFlags,
    #[command(flatten)]
    login: Login,
}

enum Step {
    Volume(VolumeSpec),
    Fleet(Box<Fleet>),
    Gateway(GatewaySpec),
    Task(Box<RunSpec>, Secrets, Parcel),
}

/// The documents go one after another, and all are checked before the first. Where one waits for another, all are
/// submitted before any is followed, so that the chain does not depend on this command.
pub async fn run(arguments: Arguments) -> Result<u8> {
    arguments.dstack.check();
    let documents = check::read(&arguments.source.path())?;
    let names: Vec<_> = documents.iter().filter_map(|document| document.name().map(String::from)).collect();
    let is_in_the_file = |name: &str| names.iter().any(|known| known == name);
    let is_chain = documents
        .iter()
        .flat_map(|document| document.json["after"].as_array())
        .flatten()
        .filter_map(|name| name.as_str())
        .any(is_in_the_file);
    if let Some(prefix) = arguments.flags.name().filter(|_| is_chain) {
        return Err(Failure::usage(format!("-n {prefix} would give each run of the chain the same name"))
            .advise("change the names in the file"));
    }
    let steps = documents.into_iter().map(|document| prepare(document, &arguments)).collect::<Result<Vec<_>>>()?;
    let mut chain = Vec::new();
    let (mut session, mut left) = (Session::open_with_host().await?, steps.len());
    // So that no chain is submitted in part.
    let awaited = steps.iter().flat_map(|step| if let Step::Task(spec, ..) = step { &spec.after[..] } else { &[] });
    for name in awaited.filter(|name| !is_in_the_file(name)) {
        session.find(name).await?;
    }
    for step in steps {
        left -= 1;
        let code = match step {
            Step::Volume(spec) => volume::create(&mut session, &spec).await.map(|()| 0)?,
            Step::Gateway(spec) => super::gateway::apply(&mut session, &spec, arguments.yes).await.map(|()| 0)?,
            Step::Fleet(fleet) => {
                let options = onboard::Options {
                    yes: arguments.yes,
                    force: arguments.force,
                    binaries: arguments.binaries.clone(),
                };
                onboard::apply(&mut session, *fleet, options).await?
            }
            Step::Task(spec, secrets, parcel) => {
                match clear_the_way(&mut session, &spec, &secrets, parcel, &arguments).await? {
                    Way::Taken(existing) if is_chain => {
                        chain.push(*existing);
                        0
                    }
                    Way::Taken(existing) => attach::join(&mut session, &existing, &arguments.mode).await?,
                    Way::Clear { told } if is_chain => {
                        chain.push(attach::hand_in(&mut session, *spec, secrets, &told).await?);
                        0
                    }
                    Way::Clear { told } => attach::submit(&mut session, *spec, secrets, &arguments.mode, &told).await?,
                }
            }
        };
        if code != 0 {
            (left > 0).then(|| {
                terminal::say(format_args!("{} of the file did not start", show_count(left, "more document")))
            });
            return Ok(code);
        }
    }
    let mut first_failure = 0;
    for run in chain {
        match attach::join(&mut session, &run, &arguments.mode).await? {
            attach::DETACHED if !session.find(&run.id.to_string()).await?.status.is_finished() => {
                return Ok(attach::DETACHED);
            }
            code if first_failure == 0 => first_failure = code,
            _ => {}
        }
    }
    Ok(first_failure)
}

fn prepare(mut document: Document, arguments: &Arguments) -> Result<Step> {
    if ["task", "service", "dev-environment"].contains(&document.kind()) && !document.is_skypilot() {
        arguments.dstack.profile()?.inspect(|profile| document.take_defaults(profile));
    }
    let (hints, refusals): (Vec<_>, Vec<_>) = document.unmet.iter().partition(|unmet| unmet.is_hint);
    if let Some((last, others)) = refusals.split_last() {
        others.iter().for_each(|unmet| terminal::label("error", Colour::Red, unmet.error.brief()));
        return Err(last.error.clone().into());
    }
    hints.iter().for_each(|unmet| terminal::warn(unmet.error.brief()));
    if document.kind() == "volume" {
        return document.volume().map(Step::Volume).map_err(Failure::usage);
    }
    if document.kind() == "gateway" {
        let base = arguments.source.path().parent().map(Path::to_owned).unwrap_or_default();
        let read = |name: &str| {
            std::fs::read_to_string(base.join(name)).map_err(|error| format!("cannot read {name}: {error}"))
        };
        let spec = document.gateway(&read).map_err(Failure::usage)?;
        return Ok(Step::Gateway(GatewaySpec { name: arguments.flags.name().cloned().unwrap_or(spec.name), ..spec }));
    }
    if document.kind() == "fleet" {
        let mut fleet = document.fleet(&arguments.flags.variables(document.variables())?).map_err(Failure::usage)?;
        fleet.spec.name = arguments.flags.name().cloned().unwrap_or(fleet.spec.name);
        return Ok(Step::Fleet(fleet.into()));
    }
    let mut task =
        document.task(&arguments.flags.variables(document.variables())?, &arguments.args).map_err(Failure::usage)?;
    arguments.dstack.apply(&mut task)?;
    let (secrets, file) = (arguments.flags.apply(&mut task)?, arguments.source.path());
    // Each tool has its own idea of where a relative path starts.
    let base = file.parent().filter(|_| !document.is_skypilot()).unwrap_or(Path::new(""));
    let parcel = Parcel::pack(&mut task, base, &arguments.login)?;
    Ok(Step::Task(Box::new(task.spec), secrets, parcel))
}

enum Way {
    /// By an unfinished run that is the same, or is now.
    Taken(Box<RunView>),
    /// With the warnings that the user has seen.
    Clear { told: Vec<String> },
}

impl Way {
    fn taken(session: &Session, mut run: RunView, spec: &RunSpec) -> Self {
        crate::service::complete_url(&session.client, &mut run);
        Self::Taken(Box::new(RunView { spec: Some(spec.clone().into()), ..run }))
    }
}

/// Shows the plan, asks, sends the files, and stops an earlier run of that name, or gives a service its new version.
async fn clear_the_way(
    session: &mut Session,
    spec: &RunSpec,
    secrets: &Secrets,
    parcel: Parcel,
    arguments: &Arguments,
) -> Result<Way> {
    let Arguments { yes, force, .. } = *arguments;
    let plan: Plan = session.call(&Call::post(session.project_path("plans"), spec)).await?;
    let changed = plan.existing.as_ref().map(|existing| (existing, changes(existing, &plan.spec)));
    let running = plan.existing.as_ref().filter(|run| spec.service.is_some() && run.status != Status::Stopping);
    let running = running.and_then(|run| Some((run.id, run.service.as_ref()?.version)));
    let question = match &changed {
        Some((existing, keys)) if keys.is_empty() && !force && existing.status != Status::Stopping => {
            terminal::say(format_args!(
                "{} is {} already, and unchanged; --force starts it afresh",
                existing.name, existing.status
            ));
            return Ok(Way::taken(session, RunView::clone(existing), spec));
        }
        Some((existing, _)) if running.is_some() => format!("Roll this out as a new version of {}?", existing.name),
        Some((existing, _)) => {
            format!("{} is {}. Stop it, and submit this in its place?", existing.name, existing.status)
        }
        None => "Submit the run?".into(),
    };
    show(&plan, running.is_some());
    if let offers @ [_, ..] = &plan.offers[..plan.offers.len().min(arguments.dstack.max_offers)] {
        terminal::say(super::offer::render(offers));
    }
    changed
        .iter()
        .filter(|(_, keys)| !keys.is_empty())
        .for_each(|(_, keys)| terminal::say(format_args!("Changed    {}", keys.join(", "))));
    terminal::confirm(&question, yes).await?;
    if spec.kind == RunType::DevEnvironment && !yes {
        crate::inside::ssh_config::offer_to_include(false).await?;
    }
    parcel.send(session).await?;
    if let Some((id, from_version)) = running {
        let update = Update { from_version, spec: spec.clone(), secrets: secrets.clone(), restart: force };
        let run = session.call(&Call::post(session.run_path(id, "/update"), &update)).await?;
        return Ok(Way::taken(session, run, spec));
    }
    if let Some(existing) = &plan.existing {
        session.call::<RunView>(&Call::post(session.run_path(existing.id, "/stop"), &StopRequest::default())).await?;
        terminal::say(format_args!("waiting for the earlier {0} to stop; `berth stop -x {0}` kills it", existing.name));
        wait::until_finished(session, existing.id).await?;
    }
    Ok(Way::Clear { told: plan.warnings })
}

/// The keys of the spec that differ. Another shell's `PATH` is no reason to stop a week-long run.
fn changes(existing: &RunView, wanted: &RunSpec) -> Vec<String> {
    let comparable = |spec: Option<&RunSpec>| {
        let mut json = serde_json::json!(spec.cloned().unwrap_or_default());
        let mut service = json["service"].take();
        for part in [service["access"].take(), service] {
            part.as_object()
                .into_iter()
                .flatten()
                .for_each(|(key, value)| json[if key == "groups" { "replicas" } else { key }] = value.clone());
        }
        // These concern only clients.
        json["ports"].take();
        json["annotations"].take();
        json["folder"] = json["caller"].take()["folder"].clone();
        json
    };
    let (before, after) = (comparable(existing.spec.as_deref()), comparable(Some(wanted)));
    after
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(key, value)| before[key] != **value)
        .map(|(key, _)| key.clone())
        .collect()
}

fn show(plan: &Plan, is_rollout: bool) {
    let spec = &plan.spec;
    let open_range = spec.resources.gpu.as_ref().filter(|gpu| gpu.count.max.is_none());
    let remark = open_range.map_or("", |_| " (an open range of GPUs takes its lower bound)");
    let start = match (&plan.existing, &plan.allocation) {
        _ if is_rollout => "any replica that must be replaced serves until a new one is ready".into(),
        (Some(_), _) => "once the run that has this name has stopped".into(),
        (None, Some(allocation)) => format!("{}, with {}", plan.message, table::show_allocation(allocation)),
        (None, None) => plan.message.clone(),
    };
    let rows = [
        (
            match spec.kind {
                RunType::Task => "Task",
                RunType::Service => "Service",
                RunType::DevEnvironment => "Dev env",
            },
            spec.name.clone().unwrap_or_else(|| "(named when submitted)".into()),
        ),
        (
            "Runs in",
            spec.first_replica()
                .map_or(spec.image.clone(), |replica| replica.image)
                .unwrap_or_else(|| "a process of the host".into()),
        ),
        ("Resources", spec.show_resources() + remark),
        ("Plan", start),
    ];
    terminal::say(table::align(rows.map(|(title, value)| [cell(title), cell(value)])));
    spec.array.iter().for_each(|array| terminal::say(format_args!("Items      {}", array.items().count())));
    plan.warnings.iter().for_each(terminal::warn);
}
