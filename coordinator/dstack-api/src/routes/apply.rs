//! Plans a run, and submits it or rolls it out.

use axum::Json;
use berth_api_client::run_path;
use berth_protocol::{
    account::Role,
    api::{Plan, RunView, Status, Submission, Update},
    secret::Secrets,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{offers, runs, uploads};
use crate::{
    call::{Body, Call},
    error::{Answer, Error, Result},
    ids::Uuid,
    model::{
        machines::Machine,
        spec_in::{self, Wish},
        spec_out,
    },
};

/// dstack's own default.
const OFFERS: usize = 50;

#[derive(Deserialize)]
pub struct PlanRequest {
    run_spec: Value,
    max_offers: Option<usize>,
    #[serde(default)]
    for_offers_only: bool,
    #[serde(default)]
    reverse_offers: bool,
}

#[derive(Deserialize)]
pub struct ApplyRequest {
    plan: Planned,
    #[serde(default)]
    force: bool,
}

#[derive(Deserialize)]
struct Planned {
    run_spec: Value,
    current_resource: Option<Seen>,
}

/// The run that had the name when the plan was made.
#[derive(Deserialize)]
struct Seen {
    id: Uuid,
    deployment_num: u32,
}

/// What applying does about the unfinished run that has the name.
#[derive(PartialEq, Eq)]
enum Way {
    Leave,
    RollOut {
        from_version: u32,
    },
    /// The client stops it first.
    Replace,
}

/// dstack changes these of a run that goes on, so a script that does must not lose its run.
const IN_PLACE: [&str; 2] = ["priority", "inactivity_duration"];

fn way(existing: &RunView, wish: &Wish) -> Result<Way> {
    let kept = existing.spec.as_deref().and_then(spec_out::kept);
    let is_the_same = kept.as_ref() == Some(&wish.kept);
    let the_rest = |mut run_spec: Value| {
        run_spec["configuration"]
            .as_object_mut()
            .into_iter()
            .for_each(|keys| keys.retain(|key, _| !IN_PLACE.contains(&key.as_str())));
        run_spec
    };
    Ok(match existing.service.as_ref().filter(|_| wish.spec.service.is_some()) {
        _ if existing.status == Status::Stopping => Way::Replace,
        // Only the coordinator can tell whether a password is new, and later replicas need it.
        Some(service) if !is_the_same || spec_in::password(&wish.spec).is_some() => {
            Way::RollOut { from_version: service.version }
        }
        _ if is_the_same => Way::Leave,
        _ if kept.map(the_rest) == Some(the_rest(wish.kept.clone())) => {
            return Err(Error::new(format!(
                "Berth cannot change `priority` or `inactivity_duration` of {0}, which goes on as it is\nhint: to start it afresh, `dstack stop {0}` and apply again",
                existing.name
            )));
        }
        _ => Way::Replace,
    })
}

pub async fn plan(call: Call, Body(request): Body<PlanRequest>) -> Answer {
    call.require(Role::Viewer)?;
    let wish = spec_in::read(&request.run_spec)?;
    let (spec, existing, rentals) = match request.for_offers_only {
        true => (wish.spec.clone(), None, None),
        false => {
            let Plan { spec, existing, offers, .. } = call.api.post(&call.path("plans"), &wish.spec).await?;
            (spec, existing, Some(offers))
        }
    };
    let (job, most) = (spec.first_replica().unwrap_or(spec), request.max_offers.unwrap_or(OFFERS));
    // A plan has only what would really be rented.
    let limit = if rentals.is_some() { Some(0) } else { Some(most).filter(|_| !request.reverse_offers) };
    let (mut machines, mut total) = offers::matching(&call, &job, limit).await?;
    if let Some(rentals) = rentals {
        machines.splice(..0, rentals.iter().map(Machine::from));
        total = machines.len();
    }
    let max_price = machines.iter().map(|machine| machine.price).reduce(f64::max);
    if request.reverse_offers {
        machines.reverse();
    }
    let (way, mut effective) = (existing.as_ref().map(|run| way(run, &wish)).transpose()?, wish.kept);
    // The client applies an update only if it sees a difference.
    if matches!(way, Some(Way::RollOut { .. })) && spec_in::password(&wish.spec).is_some() {
        effective["configuration"]["registry_auth"]["password"] = "(as given)".into();
    }
    let is_update = way.is_some_and(|way| way != Way::Replace);
    let current = if let Some(run) = existing { Some(runs::show(&call, run).await?) } else { None };
    Ok(Json(json!({
        "project_name": call.project(), "user": call.user(), "run_spec": request.run_spec, "effective_run_spec": effective,
        "current_resource": current, "action": if is_update { "update" } else { "create" },
        "job_plans": [{
            "job_spec": spec_out::job_spec(&job, job.name.as_deref().unwrap_or("run"), 0, 0), "total_offers": total,
            "offers": machines.iter().take(most).map(Machine::offer).collect::<Value>(), "max_price": max_price,
        }],
    })))
}

pub async fn apply(call: Call, Body(ApplyRequest { plan, force }): Body<ApplyRequest>) -> Answer {
    call.require(Role::User)?;
    let wish = spec_in::read(&plan.run_spec)?;
    // Also refuses what cannot run, before a repo is fetched for it.
    let Plan { existing, .. } = call.api.post(&call.path("plans"), &wish.spec).await?;
    let rollout = match existing.map(|run| way(&run, &wish).map(|way| (way, run))).transpose()? {
        // The client repeats a request whose answer was lost.
        Some((Way::Leave, run)) => return runs::show(&call, run).await.map(Json),
        Some((Way::RollOut { from_version }, run)) => {
            let is_as_seen =
                |seen: &Seen| seen.id.run() == run.id && seen.deployment_num.checked_add(1) == Some(from_version);
            if !force && !plan.current_resource.as_ref().is_some_and(is_as_seen) {
                return Err(Error::new(format!("{} has changed since the plan was made; apply it again", run.name)));
            }
            Some((run.id, from_version))
        }
        Some((Way::Replace, _)) | None => None,
    };
    let (uploads, secrets) = (uploads::send(&call, &wish).await?, Secrets::new());
    let spec = berth_protocol::spec::RunSpec { uploads, ..wish.spec };
    let run: RunView = match rollout {
        Some((id, from_version)) => {
            let update = Update { from_version, spec, secrets, restart: false };
            call.api.post(&(run_path(call.project(), id) + "/update"), &update).await?
        }
        None => call.api.post(&call.path("runs"), &Submission { key: None, spec, secrets }).await?,
    };
    runs::show(&call, runs::find(&call, run.id).await?).await.map(Json)
}
