//! `berth ps`

use std::{io::IsTerminal, time::Duration};

use berth_protocol::api::{ListQuery, MAX_PAGE, Revision, RevisionQuery, RunPage, RunView};

use crate::{
    client::Call,
    failure::{Failure, Result},
    session::Session,
    table::{self, cell, coloured, or_dash},
    terminal::{self, Colour},
};

/// The least time between two listings, however busy the queue.
const REDRAW_PAUSE: Duration = Duration::from_millis(200);
/// Ages on a terminal go stale even when nothing changes.
const REDRAW_SECONDS: u64 = 5;

#[derive(clap::Args)]
pub struct Arguments {
    /// Finished runs too
    #[arg(short, long)]
    all: bool,
    /// Only the newest N runs, finished or not
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    last: Option<u32>,
    /// The items of this array or schedule, or the replicas of this service
    #[arg(long, value_name = "RUN")]
    of: Option<String>,
    /// List again at each change
    #[arg(short, long)]
    watch: bool,
    /// Print JSON; with -w, one list on each line
    #[arg(long)]
    json: bool,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let mut session = Session::open().await?;
    if arguments.watch {
        return watch(&mut session, &arguments).await;
    }
    let runs = list(&mut session, &arguments).await?;
    if arguments.json {
        return terminal::print_json(&runs);
    }
    terminal::print(render(&runs))?;
    if runs.is_empty() && !arguments.all && std::io::stdout().is_terminal() {
        terminal::hint("`berth ps -a` lists finished runs too");
    }
    Ok(())
}

async fn list(session: &mut Session, arguments: &Arguments) -> Result<Vec<RunView>> {
    let limit = arguments.last.map(|last| last.min(MAX_PAGE));
    let of = if let Some(run) = &arguments.of { Some(session.find(run).await?.id) } else { None };
    let mut query = ListQuery { all: arguments.all || limit.is_some(), limit, of, ..ListQuery::default() };
    let (mut runs, wanted) = (Vec::new(), arguments.last.map_or(usize::MAX, |last| last as usize));
    loop {
        let page: RunPage = session.call(&Call::query(&session.project_path("runs"), &query)).await?;
        runs.extend(page.runs.into_iter().take(wanted - runs.len()));
        query.before = page.next;
        if page.next.is_none() || runs.len() == wanted {
            runs.iter_mut().for_each(|run| crate::service::complete_url(&session.client, run));
            return Ok(runs);
        }
    }
}

async fn watch(session: &mut Session, arguments: &Arguments) -> Result<()> {
    session.attach();
    let (mut query, mut shown) = (RevisionQuery { seen: None, timeout: Some(REDRAW_SECONDS) }, None);
    loop {
        query.seen = Some(session.call::<Revision>(&Call::query("/revision", &query)).await?.revision);
        let runs = list(session, arguments).await?;
        let has_changed = shown.as_ref() != Some(&runs);
        match (arguments.json, std::io::stdout().is_terminal()) {
            (true, _) if has_changed => terminal::print(serde_json::to_string(&runs).map_err(Failure::own)?)?,
            (false, true) => terminal::print(format_args!("\x1b[H\x1b[2J{}", render(&runs)))?,
            (false, false) if has_changed => terminal::print(format_args!("{}\n", render(&runs)))?,
            _ => {}
        }
        shown = Some(runs);
        tokio::time::sleep(REDRAW_PAUSE).await;
    }
}

fn render(runs: &[RunView]) -> String {
    let row = |run: &RunView| {
        let status = coloured(run.status, Colour::of(run.status));
        let age = cell(table::ago(run.submitted_at));
        [
            cell(&run.name),
            status,
            or_dash(run.exit_code),
            cell(run.priority),
            cell(if run.jobs.len() > 1 {
                format!("{} nodes, {}", run.jobs.len(), run.resources)
            } else {
                run.resources.to_string()
            }),
            age,
            cell(&run.message),
        ]
    };
    table::render(["NAME", "STATUS", "EXIT", "PRIORITY", "RESOURCES", "SUBMITTED", "MESSAGE"], runs.iter().map(row))
}
