//! Submits a run and stays with it: its output, Ctrl-C, and its exit code.

use berth_protocol::{
    api::{LogQuery, RunView, Status, StopRequest, Submission},
    id::RunId,
    secret::Secrets,
    spec::{RunSpec, RunType},
};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{
    client::Call,
    failure::{Failure, Kind, Result},
    inside::{
        Where,
        presence::{self, Presence},
    },
    service,
    session::Session,
    terminal::{self, Colour},
    tour::Tour,
};

/// As for a program that SIGINT ended: the job's own code is not known.
pub const DETACHED: u8 = 130;

#[derive(clap::Args)]
pub struct Mode {
    /// Return once the run is queued, in place of following it
    #[arg(short, long)]
    pub detach: bool,
    /// With -d, print the run as JSON
    #[arg(long, requires = "detach")]
    json: bool,
}

/// A run that did not succeed never gives 0, even if its job exited cleanly when told to stop.
pub fn exit_code(run: &RunView) -> u8 {
    match run.exit_code.and_then(|code| u8::try_from(code).ok()) {
        _ if run.status == Status::Succeeded => 0,
        Some(code @ 1..) => code,
        _ => 1,
    }
}

pub fn report_ending(run: &RunView) {
    terminal::label(&format!("{} {}", run.name, run.status), Colour::of(run.status), &run.message);
    terminal::quote(&run.last_lines);
}

/// `told` are the warnings that the user has seen.
pub async fn submit(
    session: &mut Session,
    spec: RunSpec,
    secrets: Secrets,
    mode: &Mode,
    told: &[String],
) -> Result<u8> {
    // Taken over first, so that no Ctrl-C leaves behind a run that the user has not heard of.
    let interrupts = (!mode.detach).then(|| signal(SignalKind::interrupt())).transpose()?;
    let run = hand_in(session, spec, secrets, told).await?;
    match interrupts {
        Some(interrupts) if !is_scheduled(&run) => follow(session, &run, interrupts).await,
        _ => leave(&run, mode),
    }
}

/// Gives the run with its spec.
pub async fn hand_in(session: &mut Session, spec: RunSpec, secrets: Secrets, told: &[String]) -> Result<RunView> {
    let submission = Submission { key: Some(RunId::random().to_string()), spec, secrets };
    let mut run: RunView = session.call(&Call::post(session.project_path("runs"), &submission)).await?;
    service::complete_url(&session.client, &mut run);
    service::announce(session, &run);
    run.warnings.iter().filter(|warning| !told.contains(warning)).for_each(terminal::warn);
    Ok(RunView { spec: Some(submission.spec.into()), ..run })
}

/// It has no end to stay for.
fn is_scheduled(run: &RunView) -> bool {
    run.spec.as_ref().is_some_and(|spec| !spec.schedule.is_empty())
}

/// For a run that exists already.
pub async fn join(session: &mut Session, run: &RunView, mode: &Mode) -> Result<u8> {
    service::announce(session, run);
    if mode.detach || is_scheduled(run) {
        leave(run, mode)
    } else {
        follow(session, run, signal(SignalKind::interrupt())?).await
    }
}

fn leave(run: &RunView, mode: &Mode) -> Result<u8> {
    let (command, does) = if is_scheduled(run) { ("ps -a --of", "lists its turns") } else { ("logs -f", "follows it") };
    terminal::say(format_args!("{0}: {1}; `berth {command} {0}` {does}", run.name, run.message));
    if presence::is_wanted(run) {
        terminal::say(format_args!("`berth attach {}` forwards its ports and sets up SSH", run.name));
    }
    if mode.json {
        terminal::print_json(&RunView { spec: None, ..run.clone() })?;
    }
    Ok(0)
}

async fn follow(session: &mut Session, run: &RunView, mut interrupts: Signal) -> Result<u8> {
    session.attach();
    // The run is submitted, so nothing that goes wrong with this may end the command.
    let presence = presence::is_wanted(run)
        .then(|| Presence::begin(session, run, Where::default(), &[]).map_err(terminal::warn).ok())
        .flatten();
    let mut follower = Tour::new(run, LogQuery { follow: true, ..LogQuery::default() });
    let narration = (run.kind == RunType::Service)
        .then(|| service::narrate(session.client.clone(), Call::get(session.run_path(run.id, ""))));
    let mut narration = std::pin::pin!(futures_util::future::OptionFuture::from(narration));
    let goes_on = || {
        terminal::say(format_args!(
            "{0} goes on; `berth logs -f {0}` follows it, and `berth stop {0}` ends it",
            run.name
        ))
    };
    loop {
        tokio::select! {
            copied = follower.copy_all(session) => {
                let is_cut_off = matches!(&copied, Err(failure) if matches!(failure.kind, Kind::Unreachable | Kind::ClosedPipe));
                if is_cut_off && !follower.has_ended() {
                    goes_on();
                }
                break copied.map_err(|failure| failure.of_deleted(&run.name))?;
            }
            Some(never) = &mut narration => match never {},
            _ = interrupts.recv() => {}
        }
        let choice = tokio::select! {
            choice = choose(&run.name) => choice,
            _ = interrupts.recv() => {
                terminal::say("");
                Choice::Detach
            }
        };
        match choice {
            Choice::Continue => {}
            Choice::Detach => {
                goes_on();
                return Ok(DETACHED);
            }
            Choice::Stop { abort } => {
                terminal::say(format_args!("asking the coordinator to stop {}", run.name));
                let stop = Call::post(session.run_path(run.id, "/stop"), &StopRequest { abort, items: None });
                tokio::select! {
                    stopped = session.call::<RunView>(&stop) => drop(stopped?),
                    _ = interrupts.recv() => return Err(Failure::own("interrupted before the coordinator took the stop, so the job goes on")),
                }
            }
        }
    }
    presence.inspect(|presence| presence.alias.remove(run.id));
    let run = follower.run.ok_or_else(|| Failure::own("the coordinator did not say how the run ended"))?;
    if run.status != Status::Succeeded {
        report_ending(&run);
    }
    Ok(exit_code(&run))
}

enum Choice {
    Stop { abort: bool },
    Detach,
    Continue,
}

/// With nobody to ask, the choice that loses nothing.
async fn choose(name: &str) -> Choice {
    while terminal::can_ask() {
        let question = format!("\nStop {name}, or detach and leave it running? [s]top, [k]ill, [d]etach, [c]ontinue: ");
        match terminal::ask(&question).await.as_deref() {
            Some("s" | "stop" | "y" | "yes") => return Choice::Stop { abort: false },
            Some("k" | "kill") => return Choice::Stop { abort: true },
            Some("c" | "continue") => return Choice::Continue,
            Some("d" | "detach" | "n" | "no") | None => break,
            Some(_) => {}
        }
    }
    Choice::Detach
}
