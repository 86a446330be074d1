//! Events. dstack filters them by ids, which are traced back to names here.

use std::collections::BTreeMap;

use axum::Json;
use berth_api_client::segment;
use berth_protocol::{
    account::ProjectView,
    api::HostView,
    event::{Entry, EventQuery, Topic},
    overview::{FoundRuns, RunSearch},
    time::Timestamp,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{check_count, projects::user_id, secrets::Named};
use crate::{
    call::{Body, Call},
    error::{Answer, Error, Result},
    ids::Uuid,
    model::machines::fleet_id,
};

/// dstack's own.
const PAGE: u32 = 100;
/// Berth's topics, by dstack's names. A job is no thing apart from its run.
const TYPES: [(&str, Topic); 9] = [
    ("run", Topic::Run),
    ("job", Topic::Run),
    ("instance", Topic::Host),
    ("fleet", Topic::Fleet),
    ("gateway", Topic::Gateway),
    ("volume", Topic::Volume),
    ("secret", Topic::Secret),
    ("user", Topic::User),
    ("project", Topic::Project),
];

#[derive(Deserialize)]
pub struct Listing {
    include_target_types: Option<Vec<String>>,
    prev_recorded_at: Option<Timestamp>,
    prev_id: Option<Uuid>,
    limit: Option<u32>,
    #[serde(default)]
    ascending: bool,
    #[serde(flatten)]
    filters: BTreeMap<String, Value>,
}

/// Some events. What it leaves out is free.
#[derive(Clone, Default)]
struct Choice {
    project: Option<String>,
    topic: Option<Topic>,
    name: Option<String>,
    /// Of a run, since its name may have been another's.
    since: Option<Timestamp>,
}

impl Choice {
    fn named(topic: Topic, name: &str) -> Self {
        Self { topic: Some(topic), name: Some(name.into()), ..Self::default() }
    }

    fn and(&self, other: &Self) -> Option<Self> {
        fn both<T: Clone + PartialEq>(one: &Option<T>, other: &Option<T>) -> Option<Option<T>> {
            (one.is_none() || other.is_none() || one == other).then(|| one.clone().or(other.clone()))
        }
        Some(Self {
            project: both(&self.project, &other.project)?,
            topic: both(&self.topic, &other.topic)?,
            name: both(&self.name, &other.name)?,
            since: self.since.max(other.since),
        })
    }
}

/// The events that one id of a filter stands for.
async fn trace(call: &Call, filter: &str, id: Uuid) -> Result<Vec<Choice>> {
    let projects =
        async || Result::Ok(call.api.get::<Vec<ProjectView>>("/projects").await?.into_iter().map(|it| it.name));
    let in_project = async |kind: &str, topic| {
        let Some(project) = projects().await?.find(|name| id.is_within(name)) else { return Result::Ok(Vec::new()) };
        let all: Vec<Named> = call.api.get(&format!("/projects/{}/{kind}s", segment(&project))).await?;
        let found = all.iter().filter(|it| Uuid::within(&project, kind, &it.name) == id);
        Ok(found.map(|it| Choice { project: Some(project.clone()), ..Choice::named(topic, &it.name) }).collect())
    };
    Ok(match filter {
        "within_projects" => {
            let found = projects().await?.filter(|name| Uuid::of_project(name) == id);
            found.map(|name| Choice { project: Some(name), ..Choice::default() }).collect()
        }
        "target_runs" | "within_runs" => {
            let found: FoundRuns =
                call.api.query("/cluster/runs", &RunSearch { id: Some(id.run()), ..RunSearch::default() }).await?;
            let choice = |run: berth_protocol::api::RunView| Choice {
                project: Some(run.project),
                since: Some(run.submitted_at),
                ..Choice::named(Topic::Run, &run.name)
            };
            found.runs.into_iter().map(choice).collect()
        }
        "target_fleets" | "within_fleets" => {
            let names = call.api.fleets().await?.into_iter().map(|it| it.name);
            let mut found: Vec<_> =
                names.filter(|name| fleet_id(name) == id).map(|name| Choice::named(Topic::Fleet, &name)).collect();
            if filter == "within_fleets" {
                let hosts = call
                    .api
                    .get::<Vec<HostView>>("/hosts")
                    .await?
                    .into_iter()
                    .filter(|host| fleet_id(&host.fleet) == id);
                found.extend(hosts.map(|host| Choice::named(Topic::Host, &host.name)));
            }
            found
        }
        "target_volumes" => in_project("volume", Topic::Volume).await?,
        "target_secrets" => in_project("secret", Topic::Secret).await?,
        other => return Err(Error::unsupported(other)),
    })
}

/// An event must pass every filter, by any of its ids.
async fn choices(call: &Call, listing: &Listing) -> Result<Vec<Choice>> {
    let mut filters = Vec::new();
    for (filter, ids) in listing.filters.iter().filter(|(_, ids)| !ids.is_null()) {
        let (ids, mut any) = (Vec::<Uuid>::deserialize(ids).map_err(|_| Error::unsupported(filter))?, Vec::new());
        check_count(&ids)?;
        for id in ids {
            any.extend(trace(call, filter, id).await?);
        }
        filters.push(any);
    }
    if let Some(names) = &listing.include_target_types {
        let wanted = TYPES.iter().filter(|(name, _)| names.iter().any(|own| own == name));
        filters.push(wanted.map(|(_, topic)| Choice { topic: Some(*topic), ..Choice::default() }).collect());
    }
    filters.iter().try_fold(vec![Choice::default()], |all, any| {
        let all: Vec<_> = all.iter().flat_map(|one| any.iter().filter_map(|other| one.and(other))).collect();
        check_count(&all).map(|()| all)
    })
}

fn show(event: &Entry) -> Value {
    let known = TYPES.iter().find(|(_, topic)| *topic == event.topic);
    let kind = known.map_or_else(|| event.topic.to_string(), |(name, _)| (*name).into());
    let id = event.run.map(|run| Uuid::new(run.0)).unwrap_or_else(|| match &event.project {
        Some(project) if event.topic != Topic::Project => Uuid::within(project, &kind, &event.name),
        _ => Uuid::named(&[&kind, &event.name]),
    });
    json!({
        "id": Uuid::of_event(event.sequence), "recorded_at": event.at,
        "message": if event.message.is_empty() { event.action.clone() } else { format!("{}: {}", event.action, event.message) },
        "actor_user": event.user, "actor_user_id": event.user.as_deref().map(user_id),
        "targets": [{
            "type": kind, "id": id, "name": event.name,
            "project_name": event.project, "project_id": event.project.as_deref().map(Uuid::of_project),
        }],
    })
}

pub async fn list(call: Call, Body(listing): Body<Listing>) -> Answer {
    let (limit, previous) = (listing.limit.unwrap_or(PAGE).clamp(1, PAGE), listing.prev_id.map(Uuid::event));
    let since = listing.prev_recorded_at.filter(|_| previous.is_none());
    if since.is_some() && !listing.ascending {
        return Err(Error::new("`prev_recorded_at` needs `prev_id` beside it, or `ascending`"));
    }
    let mut events = BTreeMap::new();
    for choice in choices(&call, &listing).await? {
        let is_of_no_project = matches!(choice.topic, Some(Topic::Host | Topic::Fleet | Topic::Gateway | Topic::User));
        let query = EventQuery {
            project: choice.project.filter(|_| !is_of_no_project),
            topic: choice.topic,
            name: choice.name,
            since: since.max(choice.since),
            after: listing.ascending.then_some(previous.unwrap_or(0)),
            before: previous.filter(|_| !listing.ascending),
            limit: Some(limit),
            ..EventQuery::default()
        };
        let found: Vec<Entry> = call.api.query("/events", &query).await?;
        events.extend(
            found.iter().map(|event| (if listing.ascending { event.sequence } else { -event.sequence }, show(event))),
        );
    }
    Ok(Json(events.into_values().take(limit as usize).collect()))
}
