//! `berth event`

use berth_protocol::{
    api::MAX_PAGE,
    event::{Entry, EventQuery, Topic},
    time::Timestamp,
};

use crate::{
    client::Call,
    failure::Result,
    session::{self, Session},
    table::{self, cell, local_time, or_dash},
    terminal,
};

/// Shorter than a client's patience.
const WAIT_SECONDS: u64 = 15;

#[derive(clap::Args)]
pub struct Arguments {
    /// As in dstack, where it is `event list`
    #[arg(hide = true, value_parser = ["list"])]
    _list: Option<String>,
    /// Only this run's
    #[arg(long, value_name = "NAME", alias = "target-run", conflicts_with = "host")]
    run: Option<String>,
    /// Only this host's
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// Only what this user did
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// All from this time, or this long ago, such as 10m
    #[arg(long, value_name = "TIME", value_parser = super::logs::time)]
    since: Option<Timestamp>,
    /// The newest so many, up to 1000
    #[arg(short = 'n', long, value_name = "N", default_value_t = 100, conflicts_with = "since", value_parser = clap::value_parser!(u32).range(1..=1000))]
    tail: u32,
    /// Go on as they happen
    #[arg(short, long, short_alias = 'f', alias = "follow")]
    watch: bool,
    /// Print JSON: a list, or with --watch one on each line
    #[arg(long)]
    json: bool,
}

pub async fn run(Arguments { run, host, user, since, tail, watch, json, .. }: Arguments) -> Result<()> {
    let mut session = Session::open().await?;
    let topic = run.as_ref().map(|_| Topic::Run).or(host.as_ref().map(|_| Topic::Host));
    // A run's name means something only within a project.
    let project = run.as_ref().map(|_| session.project.clone()).or(session::PROJECT_FLAG.get().cloned());
    let (after, limit) = since.map_or((None, Some(tail)), |_| (Some(0), None));
    let mut query = EventQuery { project, user, topic, name: run.or(host), since, after, before: None, limit, wait: 0 };
    let mut events = Vec::new();
    loop {
        let page: Vec<Entry> = session.call(&Call::query("/events", &query)).await?;
        let has_more = query.after.is_some() && page.len() == MAX_PAGE as usize;
        (query.after, query.limit) = (page.last().map(|last| last.sequence).or(query.after).or(Some(0)), None);
        events.extend(page);
        match (has_more, watch) {
            (true, _) => {}
            (false, false) if json => return terminal::print_json(&events),
            (false, false) => {
                return terminal::print(table::render(
                    ["TIME", "USER", "PROJECT", "WHAT", "ACTION", "DETAIL"],
                    events.iter().map(row),
                ));
            }
            (false, true) => {
                let line = |event: Entry| {
                    if json { serde_json::json!(event).to_string() } else { table::align([row(&event)]) }
                };
                events.drain(..).try_for_each(|event| terminal::print(line(event)))?;
                session.attach();
                query.wait = WAIT_SECONDS;
            }
        }
    }
}

fn row(event: &Entry) -> [table::Cell; 6] {
    let what = cell(format_args!("{} {}", event.topic, event.name));
    [
        cell(local_time(event.at)),
        or_dash(event.user.as_ref()),
        or_dash(event.project.as_ref()),
        what,
        cell(&event.action),
        cell(&event.message),
    ]
}
