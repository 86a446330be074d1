//! The routes that change a running service, and those of gateways.

use std::sync::Arc;

use axum::{Json, extract::State};
use berth_core::NewVersion;
use berth_protocol::{
    api::{Problem, Rollback, RunView, Update},
    event::Topic,
    gateway::{Certificate, GatewaySpec, GatewayView},
    time::Timestamp,
};

use super::{
    access::{Admin, Caller, OwnRun},
    admission::{self, Operation},
    error::ApiError,
    input::{Body, Name},
    runs::{Answer, RunPath, view_or_stored},
    submissions::checked,
};
use crate::Server;

/// Roll out a new version of a service
///
/// Answers once the version is on disk. `service.rollout` then says how far it has got.
#[utoipa::path(post, operation_id = "update_service", path = "/api/v1/projects/{project}/runs/{run}/update", params(RunPath), request_body = Update,
    responses((status = OK, body = RunView), (status = "default", body = Problem)))]
pub async fn update(
    State(server): State<Arc<Server>>,
    OwnRun { run, member }: OwnRun,
    Body(update): Body<Update>,
) -> Answer<RunView> {
    let (Update { from_version, spec, mut secrets, restart }, id) = (update, run.id);
    let spec = checked(&server, &member, Operation::Update, spec, &mut secrets).await?;
    if spec.service.is_none() || spec.name.as_ref().is_some_and(|name| *name != run.name) {
        return Err(ApiError::bad_request(format!("a new version must be a service named {}", run.name)));
    }

    let sealed_secrets = match server.vault.secrets_of(&run) {
        Some(same) if same == secrets => run.sealed_secrets,
        _ => (!secrets.is_empty()).then(|| server.vault.seal_for_run(id, &secrets)),
    };
    let new = NewVersion { from_version, spec, sealed_secrets, restart };
    server
        .engine
        .act(member.deed(Topic::Run, &run.name, "updated").of_run(id), move |cluster| {
            cluster.update_service(id, new, Timestamp::now())
        })
        .await?;
    view_or_stored(&server, id, None).await
}

/// Return a service to the version before
#[utoipa::path(post, operation_id = "roll_back_service", path = "/api/v1/projects/{project}/runs/{run}/rollback", params(RunPath), request_body = Rollback,
    responses((status = OK, body = RunView), (status = "default", body = Problem)))]
pub async fn roll_back(
    State(server): State<Arc<Server>>,
    OwnRun { run, member }: OwnRun,
    Body(Rollback { to_version }): Body<Rollback>,
) -> Answer<RunView> {
    let id = run.id;
    if let Some(earlier) = run.specs().nth(1)
        && admission::review(&server.admission, &member, Operation::Update, earlier)
            .await?
            .is_some_and(|changed| changed != **earlier)
    {
        return Err(
            ApiError::forbidden("the admins' policy would now change that version").hint("apply its file again")
        );
    }
    server
        .engine
        .act(member.deed(Topic::Run, &run.name, "rolled-back").of_run(id), move |cluster| {
            cluster.roll_back(id, to_version, Timestamp::now())
        })
        .await?;
    view_or_stored(&server, id, None).await
}

/// List gateways
#[utoipa::path(get, operation_id = "list_gateways", path = "/api/v1/gateways", responses((status = OK, body = Vec<GatewayView>), (status = "default", body = Problem)))]
pub async fn gateways(State(server): State<Arc<Server>>, caller: Caller) -> Answer<Vec<GatewayView>> {
    let mut views = server.engine.ask(|cluster| cluster.gateway_views()).await?;
    for view in views.iter_mut().filter(|_| caller.people.global_role(&caller.user).is_none()) {
        view.services.retain(|service| service.split_once('/').is_some_and(|(project, _)| caller.sees(project)));
        // These name any project's services.
        view.certificates.clear();
        view.problems.clear();
    }
    Ok(Json(views))
}

/// Create a gateway, or change it
///
/// Answers with all of them.
#[utoipa::path(post, path = "/api/v1/gateways", request_body = GatewaySpec,
    responses((status = OK, body = Vec<GatewayView>), (status = "default", body = Problem)))]
pub async fn put_gateway(
    State(server): State<Arc<Server>>,
    Admin(admin): Admin,
    Body(mut spec): Body<GatewaySpec>,
) -> Answer<Vec<GatewayView>> {
    spec.validate().map_err(|(_, problem)| ApiError::bad_request(problem))?;
    if let Some(Certificate::Own { chain, key }) = &mut spec.certificate {
        let unusable = |cause| ApiError::bad_request(format!("`certificate` cannot be used: {cause}"));
        berth_proxy::gateway::check_certificate(chain, &key.0, &spec.domain).map_err(unusable)?;
        // A chain and its key often share one file.
        *chain = only_certificates(chain);
        *key = server.vault.seal_for_gateway(&spec.name, key);
    }
    Ok(Json(
        server
            .engine
            .act(admin.deed(Topic::Gateway, &spec.name, "applied"), |cluster| {
                cluster.put_gateway(spec).map(|()| cluster.gateway_views())
            })
            .await?,
    ))
}

fn only_certificates(pem: &str) -> String {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    pem.split(BEGIN).skip(1).filter_map(|rest| Some(format!("{BEGIN}{}{END}\n", rest.split_once(END)?.0))).collect()
}

/// Delete a gateway
///
/// Answers with those that are left.
#[utoipa::path(delete, path = "/api/v1/gateways/{name}", params(("name" = String, Path)),
    responses((status = OK, body = Vec<GatewayView>), (status = "default", body = Problem)))]
pub async fn delete_gateway(
    State(server): State<Arc<Server>>,
    Admin(admin): Admin,
    Name(name): Name,
) -> Answer<Vec<GatewayView>> {
    Ok(Json(
        server
            .engine
            .act(admin.deed(Topic::Gateway, &name, "deleted"), move |cluster| {
                cluster.delete_gateway(&name).map(|()| cluster.gateway_views())
            })
            .await?,
    ))
}
