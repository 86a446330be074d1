//! The OpenAPI document.

use serde_json::{Map, Value, json};
use utoipa::OpenApi;

use super::{
    cluster, events, files, fleets, metrics, output, overview, policies, projects, renting, runs, secrets, services,
    sessions, submissions, tokens, users, visits, volumes,
};

#[derive(OpenApi)]
#[openapi(
    info(title = "Berth", description = "Queues and runs jobs on GPU hosts. Every error has a `Problem` as its body."),
    paths(
        cluster::health,
        cluster::server,
        cluster::hosts,
        cluster::revision,
        overview::hosts, overview::census, overview::history, overview::queue, overview::services, overview::runs,
        sessions::ticket, sessions::open, sessions::close,
        fleets::list, fleets::put, fleets::delete, fleets::token, fleets::enrol, fleets::drain, fleets::resume, fleets::remove,
        fleets::clear, fleets::stop_unknown,
        metrics::of_run,
        metrics::prometheus,
        policies::list, policies::change,
        users::list, users::create, users::change, users::delete,
        tokens::list, tokens::create, tokens::revoke, tokens::sign_on_page, tokens::sign_on,
        projects::list, projects::create, projects::change, projects::delete,
        projects::set_member, projects::remove_member, projects::usage,
        events::list,
        renting::offers, renting::backends, renting::sweep, renting::cap,
        secrets::rotate_key,
        submissions::plan, submissions::submit, submissions::rerun,
        runs::list,
        runs::get,
        runs::delete,
        runs::stop,
        runs::wait,
        runs::why,
        output::logs,
        output::feed,
        visits::link,
        files::missing,
        files::store,
        files::outputs,
        services::update, services::roll_back, services::gateways, services::put_gateway, services::delete_gateway,
        secrets::list,
        secrets::set,
        secrets::delete,
        volumes::list,
        volumes::create,
        volumes::delete,
    ),
    security(("token" = []))
)]
struct Document;

/// Generators make a module of each tag, so they must not follow the layout of this code.
fn tag_of(path: &str) -> &'static str {
    let path = path.strip_prefix("/api/v1").unwrap_or(path);
    let within_project = path.strip_prefix("/projects/{project}").filter(|rest| !rest.is_empty());
    match within_project.unwrap_or(path).split('/').nth(1).unwrap_or_default() {
        "runs" | "plans" => "runs",
        "blobs" => "uploads",
        "secrets" => "secrets",
        "volumes" => "volumes",
        "fleets" | "hosts" | "policies" => "fleets",
        "gateways" => "gateways",
        "backends" | "offers" | "max-cost" => "renting",
        "projects" | "members" | "usage" => "projects",
        "users" | "login" | "tickets" | "sessions" => "users",
        "cluster" | "events" | "revision" => "cluster",
        _ => "server",
    }
}

fn mark_bytes(holder: &mut Value) {
    if let Some(bytes) = holder.pointer_mut("/content/application~1octet-stream") {
        bytes["schema"] = json!({"type": "string", "format": "binary"});
    }
}

/// Generators trip over an object with no name inside a variant, so `Storage`'s `nfs` becomes `StorageNfs`.
fn name_variants(schemas: &mut Map<String, Value>) {
    let mut named = Map::new();
    for (name, schema) in schemas.iter_mut() {
        let variants = schema.get_mut("oneOf").and_then(Value::as_array_mut).into_iter().flatten();
        let fields = variants.filter_map(|variant| variant.get_mut("properties")?.as_object_mut()).flatten();
        for (key, field) in fields.filter(|(_, field)| field.get("properties").is_some()) {
            let own = format!("{name}{}{}", key[..1].to_uppercase(), &key[1..]);
            let reference = json!({"$ref": format!("#/components/schemas/{own}")});
            named.insert(own, std::mem::replace(field, reference));
        }
    }
    schemas.append(&mut named);
}

/// With what OpenAPI demands and utoipa leaves out.
pub fn document() -> Value {
    let mut document = json!(Document::openapi());
    document["components"]["securitySchemes"] = json!({"token": {"type": "http", "scheme": "bearer"}});
    document["components"]["schemas"].as_object_mut().into_iter().for_each(name_variants);
    for (path, methods) in document["paths"].as_object_mut().into_iter().flatten() {
        for operation in methods.as_object_mut().into_iter().flat_map(|methods| methods.values_mut()) {
            operation["tags"] = json!([tag_of(path)]);
            operation.get_mut("requestBody").into_iter().for_each(mark_bytes);
            for (status, response) in operation["responses"].as_object_mut().into_iter().flatten() {
                response["description"] = if status == "default" { "An error" } else { "Success" }.into();
                mark_bytes(response);
            }
        }
    }
    document
}
