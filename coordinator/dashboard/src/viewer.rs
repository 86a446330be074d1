//! Who is looking, and what they sent: the path's names, the URL's filters, and forms.

use std::{collections::HashMap, time::Duration};

use axum::{
    extract::{FromRequest, FromRequestParts, Path, Request},
    http::{StatusCode, header::AUTHORIZATION, request::Parts},
};
use berth_api_client::{Api, Credential, Refusal, with_query};
use berth_protocol::{account::Role, api::ServerInfo, secret::Secret, session::Cookie};
use serde::de::DeserializeOwned;

use crate::{
    guard::{Jar, is_from_own_page},
    page::Failure,
};

const MAX_FORM_BYTES: usize = 16 << 10;
const FORM_LIMIT: Duration = Duration::from_secs(30);

pub struct Viewer {
    pub api: Api,
    pub info: ServerInfo,
    /// With none, the request has a token.
    cookie: Option<Cookie>,
    pub jar: Jar,
    path: String,
    names: HashMap<String, String>,
    query: Vec<(String, String)>,
}

/// A field that was left empty counts as missing.
pub fn pairs(encoded: &[u8]) -> Vec<(String, String)> {
    let all: Vec<(String, String)> = serde_urlencoded::from_bytes(encoded).unwrap_or_default();
    all.into_iter().map(|(key, value)| (key, value.trim().to_owned())).filter(|(_, value)| !value.is_empty()).collect()
}

impl FromRequestParts<Api> for Viewer {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, api: &Api) -> Result<Self, Failure> {
        let (jar, token) = (Jar::of(request), request.headers.get(AUTHORIZATION).cloned());
        // A browser may send `Basic` for a proxy in front, or for a service beside.
        let token = token
            .filter(|value| value.as_bytes().get(..7).is_some_and(|scheme| scheme.eq_ignore_ascii_case(b"bearer ")));
        let cookie = jar.read(request).filter(|_| token.is_none());
        let api = api.acting_as(token.map(Credential::Header).or(cookie.clone().map(Credential::Session)));
        let info = api.get("/server").await.map_err(|refusal| match refusal.status {
            StatusCode::UNAUTHORIZED => {
                Failure::SignedOut(request.uri.path_and_query().map(ToString::to_string).unwrap_or_default())
            }
            _ => refusal.into(),
        })?;
        let names = Path::from_request_parts(request, &()).await.map(|Path(names)| names).unwrap_or_default();
        let query = pairs(request.uri.query().unwrap_or_default().as_bytes());
        Ok(Self { api, info, cookie, jar, path: request.uri.path().into(), names, query })
    }
}

impl Viewer {
    /// A part of the path.
    pub fn name(&self, part: &str) -> &str {
        self.names.get(part).map_or("", String::as_str)
    }

    pub fn filter(&self, key: &str) -> Option<&str> {
        self.query.iter().find(|(own, _)| own == key).map(|(_, value)| value.as_str())
    }

    pub fn filters<T: DeserializeOwned>(&self) -> Result<T, Refusal> {
        serde_urlencoded::from_str(&serde_urlencoded::to_string(&self.query).unwrap_or_default()).map_err(|error| {
            Refusal::bad_request(format!("the address is not valid: {error}"), "remove what follows its `?`")
        })
    }

    /// That path with this page's filters, changed so. An empty value removes its key.
    pub fn link_to(&self, path: &str, changes: &[(&str, &str)]) -> String {
        let kept = self
            .query
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()))
            .filter(|(key, _)| changes.iter().all(|(changed, _)| changed != key));
        with_query(
            path,
            &kept.chain(changes.iter().copied().filter(|(_, value)| !value.is_empty())).collect::<Vec<_>>(),
        )
    }

    pub fn link(&self, changes: &[(&str, &str)]) -> String {
        self.link_to(&self.path, changes)
    }

    pub fn is_admin(&self) -> bool {
        self.info.global_role == Some(Role::Admin)
    }

    pub fn is_at_least(&self, role: Role, project: &str) -> bool {
        self.info.roles.get(project).is_some_and(|own| *own >= role)
    }
}

/// One that a page of the dashboard has sent.
pub struct Form(HashMap<String, String>);

impl Form {
    pub fn field(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub async fn read(request: &Parts, body: axum::body::Body) -> Result<Self, Refusal> {
        if !is_from_own_page(request) {
            return Err(Refusal::new(
                StatusCode::FORBIDDEN,
                "forged",
                "the form did not come from the dashboard, and nothing was done",
                "use the dashboard's own page; a program uses the API",
            ));
        }
        let bytes = tokio::time::timeout(FORM_LIMIT, axum::body::to_bytes(body, MAX_FORM_BYTES))
            .await
            .ok()
            .and_then(Result::ok);
        let bytes = bytes.ok_or_else(|| {
            Refusal::bad_request("the form is over 16 KiB, or took over 30 s", "go back and try again")
        })?;
        Ok(Self(pairs(&bytes).into_iter().collect()))
    }
}

/// A form that has the key of the viewer's session.
pub struct Deed(pub Viewer, pub Form);

impl FromRequest<Api> for Deed {
    type Rejection = Failure;

    async fn from_request(request: Request, api: &Api) -> Result<Self, Failure> {
        let (mut request, body) = request.into_parts();
        let form = Form::read(&request, body).await?;
        let viewer = Viewer::from_request_parts(&mut request, api).await?;
        if viewer.cookie.as_ref().is_some_and(|cookie| *cookie != Cookie::of(&Secret(form.field("key").into()))) {
            let hint = "sign in again with `berth dashboard`, and allow this site JavaScript and storage";
            return Err(Refusal::new(
                StatusCode::FORBIDDEN,
                "forged",
                "the form lacks this session's key, and nothing was done",
                hint,
            )
            .into());
        }
        Ok(Self(viewer, form))
    }
}
