//! A request's caller, its project and its body.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::{
    extract::{FromRequest, FromRequestParts, Path, Request},
    http::{header::AUTHORIZATION, request::Parts},
};
use berth_api_client::{Api, Credential, segment};
use berth_protocol::{
    account::Role,
    api::{MAX_REQUEST_BYTES, ServerInfo},
    units::show_bytes,
};
use serde::de::DeserializeOwned;

use crate::{
    Shared,
    error::{Error, Result},
};

const BODY_LIMIT: Duration = Duration::from_secs(30);

pub struct Call {
    /// Acts as the caller.
    pub api: Api,
    pub caller: ServerInfo,
    pub shared: Arc<Shared>,
    names: HashMap<String, String>,
}

impl FromRequestParts<Arc<Shared>> for Call {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, shared: &Arc<Shared>) -> Result<Self> {
        let api = shared.api.acting_as(parts.headers.get(AUTHORIZATION).cloned().map(Credential::Header));
        let caller = api.get("/server").await?;
        let Path(names) = Path::from_request_parts(parts, &()).await.map_err(|error| Error::new(error.body_text()))?;
        Ok(Self { api, caller, shared: shared.clone(), names })
    }
}

impl Call {
    /// A part of the path.
    pub fn name(&self, part: &str) -> &str {
        self.names.get(part).map_or("", String::as_str)
    }

    pub fn project(&self) -> &str {
        self.name("project")
    }

    /// Of Berth's API, within the project.
    pub fn path(&self, rest: &str) -> String {
        format!("/projects/{}/{rest}", segment(self.project()))
    }

    pub fn user(&self) -> &str {
        &self.caller.user
    }

    pub fn is_admin(&self) -> bool {
        self.caller.global_role == Some(Role::Admin)
    }

    /// For work that comes before any call that would check it. With no project in the path, any will do.
    pub fn require(&self, least: Role) -> Result<()> {
        let (caller, project) = (&self.caller, self.project());
        let here = caller.roles.iter().filter(|(name, _)| project.is_empty() || *name == project);
        match here.map(|(_, role)| *role).chain(caller.global_role).max() {
            Some(role) if role >= least => Ok(()),
            Some(role) => Err(Error::new(format!(
                "that takes a {least}, and {} is a {role}; a manager changes that with `berth project grant`",
                caller.user
            ))),
            None => Err(Error::no_access(format!("{} has no role in the project", caller.user))),
        }
    }
}

/// Keys that are not known are passed over, as dstack's server does.
pub struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        // A plan comes back with the run that it replaces.
        const MOST: usize = 4 * MAX_REQUEST_BYTES;
        let read = tokio::time::timeout(BODY_LIMIT, axum::body::to_bytes(request.into_body(), MOST)).await;
        let bytes = read.ok().and_then(std::result::Result::ok).ok_or_else(|| {
            let (size, seconds) = (show_bytes(MOST as u64), BODY_LIMIT.as_secs());
            Error::new(format!("a request may be {size} at most, and must arrive within {seconds} s"))
        })?;
        serde_json::from_slice(if bytes.is_empty() { b"{}" } else { &bytes }).map(Self).map_err(|error| {
            // serde quotes a value of the wrong type, which could be a secret.
            let text = error.to_string();
            let cause = if text.starts_with("missing field") { text } else { format!("see column {}", error.column()) };
            Error::new(format!("the request's body is not what dstack {} sends: {cause}", crate::model::CLIENT_VERSION))
        })
    }
}
