//! The routes that plan, submit and rerun runs.

use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use berth_core::{NewRun, Run};
use berth_protocol::{
    api::{Plan, Problem, RerunRequest, RunView, Submission},
    attempt::Reason,
    id::{RunId, as_uuid},
    items::Items,
    secret::{self, Secret, Secrets},
    spec::RunSpec,
    time::Timestamp,
};
use sha2::{Digest, Sha256};

use super::{
    access::{Member, NamedRun, User},
    admission::{self, Operation},
    error::ApiError,
    input::{Body, no_such_run},
    runs::{Answer, RunPath, stored, view_or_stored},
};
use crate::Server;

const PASSWORD_NAME: &str = "berth-registry-password";

/// Also moves a registry's password out of the spec, which is shown, to the run's `secrets`.
fn completed(server: &Server, mut spec: RunSpec, secrets: &mut Secrets) -> Result<RunSpec, ApiError> {
    spec.validate().map_err(|invalid| ApiError::new(StatusCode::BAD_REQUEST, "invalid_spec", invalid.to_string()))?;
    server.images.complete(&mut spec);
    if let Some(auth) = spec.registry_auth.as_mut().filter(|auth| secret::names_in(&auth.password.0).is_empty()) {
        // The variable that it came from, as with `${{ env.PASSWORD }}`.
        let copies = spec.env.values_mut().filter(|value| **value == auth.password.0 && !value.is_empty());
        copies.for_each(|value| *value = secret::reference(PASSWORD_NAME));
        secrets.insert(
            PASSWORD_NAME.into(),
            std::mem::replace(&mut auth.password, Secret(secret::reference(PASSWORD_NAME))),
        );
    }
    Ok(spec)
}

/// The webhook sees it completed, so that it gets the image and no password.
async fn admitted(
    server: &Server,
    member: &Member<User>,
    operation: Operation,
    spec: RunSpec,
    secrets: &mut Secrets,
) -> Result<RunSpec, ApiError> {
    let spec = completed(server, spec, secrets)?;
    let spec = match admission::review(&server.admission, member, operation, &spec).await? {
        Some(changed) => completed(server, changed, secrets)?,
        None => spec,
    };
    admission::check_notify(&server.admission, member, &spec).map(|()| spec)
}

fn check_secrets(server: &Server, project: &str, spec: &RunSpec, own: &Secrets) -> Result<(), ApiError> {
    own.iter().try_for_each(|(name, value)| secret::check(name, value)).map_err(ApiError::bad_request)?;
    match spec.secret_names().find(|name| !own.contains_key(name) && server.vault.reveal(project, name).is_none()) {
        Some(name) => Err(ApiError::new(
            StatusCode::CONFLICT,
            "no_such_secret",
            format!("the run needs the secret {name}, which is not set"),
        )
        .hint(format!("a manager sets it with `berth secret set {name}`"))),
        None => Ok(()),
    }
}

/// The same key always gives the same id, so no table of keys is needed.
fn run_id(member: &Member<User>, key: &str) -> RunId {
    let hash = Sha256::digest([&member.project, &member.user, key].join("\0"));
    RunId(hash.iter().take(16).fold(0, |id, byte| id << 8 | u128::from(*byte)))
}

/// See what submitting a spec would do now
#[utoipa::path(post, operation_id = "plan_run", path = "/api/v1/projects/{project}/plans", params(("project" = String, Path)), request_body = RunSpec,
    responses((status = OK, body = Plan), (status = "default", body = Problem)))]
pub async fn plan(State(server): State<Arc<Server>>, member: Member<User>, Body(spec): Body<RunSpec>) -> Answer<Plan> {
    let spec = admitted(&server, &member, Operation::Plan, spec, &mut Secrets::new()).await?;
    let (project, user) = (member.project.clone(), member.user.clone());
    crate::renting::await_offers(&server, crate::renting::OFFERS_LIMIT).await;
    let mut plan = server.engine.ask(move |cluster| cluster.plan(&project, &user, spec, Timestamp::now())).await??;
    plan.existing.iter_mut().for_each(|run| member.redact(run));
    Ok(Json(plan))
}

/// Submit a run
///
/// The run is on disk when the answer comes. A body may be 1 MiB at most.
#[utoipa::path(post, operation_id = "submit_run", path = "/api/v1/projects/{project}/runs", params(("project" = String, Path)), request_body = Submission,
    responses((status = OK, body = RunView), (status = "default", body = Problem)))]
pub async fn submit(
    State(server): State<Arc<Server>>,
    member: Member<User>,
    Body(submission): Body<Submission>,
) -> Answer<RunView> {
    accept(&server, member, submission).await
}

/// Completes the spec, and makes sure that all it refers to is there.
pub async fn checked(
    server: &Server,
    member: &Member<User>,
    operation: Operation,
    spec: RunSpec,
    secrets: &mut Secrets,
) -> Result<Arc<RunSpec>, ApiError> {
    let (spec, project) = (Arc::new(admitted(server, member, operation, spec, secrets).await?), &member.project);
    check_secrets(server, project, &spec, secrets)?;
    for upload in spec.uploads.clone() {
        let shelf = server.blobs.of(project);
        crate::blocking(move || shelf.check(&upload)).await?;
    }
    Ok(spec)
}

async fn accept(
    server: &Server,
    member: Member<User>,
    Submission { key, spec, mut secrets }: Submission,
) -> Answer<RunView> {
    let spec = checked(server, &member, Operation::Submit, spec, &mut secrets).await?;
    let mut after = Vec::new();
    for name in &spec.after {
        let missing =
            || no_such_run(name).hint("`after` names runs that were submitted before it; `berth ps -a` lists them");
        let run = server.store.find(&member.project, name).await?.ok_or_else(missing)?;
        if run.parent.is_none() && server.store.spec(&run).await?.is_some_and(|spec| !spec.schedule.is_empty()) {
            return Err(ApiError::bad_request(format!("`after` names {name}, which is a schedule and never succeeds"))
                .hint("put both steps in its commands"));
        }
        if run.view().kind == berth_protocol::spec::RunType::Service {
            return Err(ApiError::bad_request(format!("`after` names {name}, which is a service and never succeeds"))
                .hint(format!("submit this after `berth wait --ready {name}`")));
        }
        after.push((run.id, run.name.clone(), run.status()));
    }
    let id = RunId(as_uuid(key.map_or_else(RunId::random, |key| run_id(&member, &key)).0));
    let sealed_secrets = (!secrets.is_empty()).then(|| server.vault.seal_for_run(id, &secrets));
    let view = server
        .engine
        .submit(NewRun { id, user: member.user.clone(), project: member.project, spec, sealed_secrets, after })
        .await?;
    view_or_stored(server, id, view).await
}

/// Submit a run again, as a new run
///
/// Of an array, only the items that did not succeed, or those that are named.
#[utoipa::path(post, path = "/api/v1/projects/{project}/runs/{run}/rerun", params(RunPath), request_body = RerunRequest,
    responses((status = OK, body = RunView), (status = "default", body = Problem)))]
pub async fn rerun(
    State(server): State<Arc<Server>>,
    member: Member<User>,
    NamedRun(run): NamedRun,
    Body(request): Body<RerunRequest>,
) -> Answer<RunView> {
    let root = stored(&server, run.root()).await?;
    let spec = server.store.spec(&root).await?.ok_or_else(|| no_such_run(&root.name))?;
    if root.sealed_secrets.is_some() || spec.notify.is_some() {
        member.require_own_or(
            berth_protocol::account::Role::Admin,
            &root,
            "rerun one that has `notify`, or secrets of its own",
        )?;
    }
    if run.parent.is_some() && run.has_own_spec() {
        return Err(ApiError::bad_request(format!("{} is a replica, and its service starts those", run.name))
            .hint(format!("`berth stop '{}'` gets it replaced", run.name)));
    }
    let mut spec = Arc::unwrap_or_clone(spec);
    let named = request
        .items
        .or(run.parent.filter(|_| spec.array.is_some()).map(|parent| [parent.index].into_iter().collect()));
    let mut replaces_it = root.status().is_finished();
    match (&mut spec.array, named) {
        (Some(array), named) => {
            let unsuccessful = unsuccessful(&server, &root, array.items()).await?;
            let none = || {
                ApiError::bad_request(format!("no item of {} has failed or been stopped", root.name))
                    .hint("name some with --items")
            };
            let items = named.or((unsuccessful.count() > 0).then(|| unsuccessful.clone())).ok_or_else(none)?;
            // Or its success would pass for that of the whole array.
            replaces_it &= unsuccessful.without(&items).count() == 0;
            array.only = Some(items);
        }
        (None, Some(_)) => {
            return Err(ApiError::bad_request(format!("{} is not an array, so it has no items", root.name)));
        }
        (None, None) if run.id == root.id && !replaces_it && !spec.schedule.is_empty() => {
            return Err(ApiError::bad_request(format!("the schedule {} is still going", root.name))
                .hint(format!("name one of its turns, such as '{}[1]'", root.name)));
        }
        (None, None) => {}
    }
    // One turn of a schedule is run again once, and now.
    spec.schedule.retain(|_| run.parent.is_none());
    let view = root.view();
    spec.after.retain(|_| view.attempts == 0 || view.reason == Some(Reason::DependencyFailed));
    spec.name = request.name.or(Some(if replaces_it { view.name } else { format!("{:.57}-rerun", view.name) }));
    accept(
        &server,
        member,
        Submission { key: request.key, spec, secrets: server.vault.secrets_of(&root).unwrap_or_default() },
    )
    .await
}

async fn unsuccessful(server: &Server, array: &Run, all: Items) -> Result<Items, ApiError> {
    Ok(match array.status().is_finished() {
        true => all.without(&server.store.finished_items(array, true).await?),
        false => server.store.finished_items(array, false).await?,
    })
}
