//! Who is calling, and whether they may. A handler names what it needs by its arguments, which are checked before it runs.

use std::{
    marker::PhantomData,
    ops::Deref,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    body::Body,
    extract::{FromRequestParts, Request, State},
    http::{StatusCode, header::AUTHORIZATION, request::Parts},
    middleware::Next,
    response::Response,
};
use berth_core::{AccessToken, People, Run};
use berth_protocol::{
    account::{ADMIN, HOME_TOKEN, Role},
    event::{Entry, Topic},
    session::Cookie,
    time::Timestamp,
};
use http_body_util::BodyExt;

use super::{
    error::ApiError,
    hash_token,
    input::{no_such_run, path_part},
};
use crate::{
    Server,
    throttle::{Excess, Seat},
};

/// Expiry is in wall-clock time, which can jump.
const RECHECK: Duration = Duration::from_secs(60);

/// Anyone with a valid token.
#[derive(Clone)]
pub struct Caller {
    pub user: String,
    pub token: AccessToken,
    /// The hash of what the request carried: that token, or a session that it opened.
    pub proof: String,
    expires_at: Timestamp,
    pub people: Arc<People>,
}

impl Caller {
    fn of(server: &Server, request: &Parts) -> Result<Self, ApiError> {
        let credentials = request.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let proof =
            token.map(|(_, token)| hash_token(token.trim())).or_else(|| request.extensions.get().map(Cookie::hash));
        let people = server.engine.people();
        let message = match proof.as_ref().map(|proof| (proof, people.holder(proof))) {
            Some((proof, Some((user, token)))) => {
                let expires_at = user.session_end(proof).or(token.expires_at).unwrap_or(Timestamp(u64::MAX));
                if expires_at > Timestamp::now() {
                    return Ok(Self {
                        user: user.name.clone(),
                        token: token.clone(),
                        proof: proof.clone(),
                        expires_at,
                        people: people.clone(),
                    });
                }
                format!("the token expired at {expires_at}")
            }
            Some(_) => "the token is not valid, or has been revoked".into(),
            None => "the request has no token".into(),
        };
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "bad_token", message).hint(
            "run `berth login`, or set BERTH_TOKEN (`Authorization: Bearer`) to a token from an admin; on the coordinator's own machine, unset it",
        ))
    }

    /// The home's token needs none, so that it is never kept out.
    pub fn seat(&self, server: &Server) -> Result<Option<Seat>, ApiError> {
        ((&*self.user, &*self.token.name) != (ADMIN, HOME_TOKEN)).then(|| seat_for(server, &self.user)).transpose()
    }

    pub fn is_admin(&self) -> bool {
        self.people.is_admin(&self.user)
    }

    pub fn sees(&self, project: &str) -> bool {
        self.people.sees(&self.user, project)
    }

    /// With none, the caller sees all that there are or have been.
    pub fn projects(&self) -> Option<Vec<String>> {
        self.people.projects_of(&self.user)
    }

    pub fn deed(&self, topic: Topic, name: &str, action: &str) -> Entry {
        Entry { user: Some(self.user.clone()), ..Entry::new(topic, name, action, Timestamp::now()) }
    }

    /// The rest of a `notify` URL is often a credential.
    pub fn redact(&self, view: &mut berth_protocol::api::RunView) {
        if view.user != self.user
            && !self.is_admin()
            && let Some(url) = view.spec.as_mut().and_then(|spec| Arc::make_mut(spec).notify.as_mut())
        {
            let uri: axum::http::Uri = url.parse().unwrap_or_default();
            *url = format!("{}://{}/…", uri.scheme_str().unwrap_or_default(), uri.host().unwrap_or_default());
        }
    }

    pub fn require_admin(&self, deed: &str) -> Result<(), ApiError> {
        let refusal = || ApiError::forbidden(format!("only an admin may {deed}, and this token is {}'s", self.user));
        if self.is_admin() { Ok(()) } else { Err(refusal().hint("ask whoever runs the coordinator")) }
    }

    /// Ends when the token or the role is gone, for what goes on long after it was let in.
    pub fn lapse(&self, server: &Server, project: &str, least: Role) -> impl Future<Output = ()> + use<> {
        let (mut people, proof, project) = (server.engine.watch_people(), self.proof.clone(), project.to_owned());
        let is_gone = move |people: &Arc<People>| {
            people.holder(&proof).is_none_or(|(user, _)| people.role(&user.name, &project) < Some(least))
        };
        let end = self.expires_at;
        async move {
            while end > Timestamp::now()
                && tokio::time::timeout(end.since(Timestamp::now()).min(RECHECK), people.wait_for(&is_gone))
                    .await
                    .is_err()
            {}
        }
    }
}

/// A request with no valid token costs next to nothing.
pub async fn take_seat(State(server): State<Arc<Server>>, request: Request, next: Next) -> Result<Response, ApiError> {
    let (parts, body) = request.into_parts();
    let seat = Caller::of(&server, &parts).map_or(Ok(None), |caller| caller.seat(&server))?;
    // The body keeps the seat for as long as it streams.
    Ok(next
        .run(Request::from_parts(parts, body))
        .await
        .map(|body| Body::new(body.map_err(move |error| (error, &seat).0))))
}

pub fn seat_for(server: &Server, user: &str) -> Result<Seat, ApiError> {
    let limits = server.throttle.limits;
    server.throttle.admit(user, Instant::now()).map_err(|excess| {
        let (code, message, key) = match excess {
            Excess::Rate => (
                "rate_limited",
                format!("{user} may make {} requests a second", limits.requests_per_second),
                "max_requests_per_second",
            ),
            Excess::OpenRequests => (
                "too_many_requests",
                format!("{user} has {} requests open, which is the limit", limits.open_requests),
                "max_open_requests",
            ),
        };
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, code, message)
            .hint(format!("try again in a second; `{key}` in server.yml sets the limit"))
    })
}

impl FromRequestParts<Arc<Server>> for Caller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, ApiError> {
        Self::of(server, parts)
    }
}

pub struct Admin(pub Caller);

impl FromRequestParts<Arc<Server>> for Admin {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, ApiError> {
        let caller = Caller::of(server, parts)?;
        caller.require_admin("do that").map(|()| Self(caller))
    }
}

pub trait Least: Send + Sync {
    const ROLE: Role;
}

pub struct Viewer;
pub struct User;
pub struct Manager;

impl Least for Viewer {
    const ROLE: Role = Role::Viewer;
}

impl Least for User {
    const ROLE: Role = Role::User;
}

impl Least for Manager {
    const ROLE: Role = Role::Manager;
}

/// One who has at least that role in the project that the path names.
pub struct Member<R> {
    caller: Caller,
    pub project: String,
    role: Role,
    least: PhantomData<R>,
}

impl<R> Deref for Member<R> {
    type Target = Caller;

    fn deref(&self) -> &Caller {
        &self.caller
    }
}

impl<R> Member<R> {
    pub fn deed(&self, topic: Topic, name: &str, action: &str) -> Entry {
        self.caller.deed(topic, name, action).within(&self.project)
    }

    async fn run(&self, parts: &mut Parts, server: &Server) -> Result<Run, ApiError> {
        let name = path_part(parts, "run").await?;
        server.store.find(&self.project, &name).await?.ok_or_else(|| no_such_run(&name))
    }

    /// Lets its user pass, and others from that role up.
    pub fn require_own_or(&self, role: Role, run: &Run, deed: &str) -> Result<(), ApiError> {
        if self.people.owns(&self.user, run) || self.role >= role {
            return Ok(());
        }
        let earlier = if run.user == self.user { "an earlier " } else { "" };
        Err(ApiError::forbidden(format!("{} is {earlier}{}'s, and this token is {}'s", run.name, run.user, self.user))
            .hint(format!("only a run's user and {role}s may {deed}")))
    }
}

/// One that the caller cannot see is told from one that does not exist by nothing.
pub fn no_such_project(project: &str) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "no_such_project", format!("there is no project named {project:?} in which you have a role"))
        .hint("`berth project` lists yours, and --project or `berth project set-default` chooses one; a manager adds you with `berth project grant`")
}

impl<R: Least> FromRequestParts<Arc<Server>> for Member<R> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, ApiError> {
        let (caller, project) = (Caller::of(server, parts)?, path_part(parts, "project").await?);
        let (user, least) = (&caller.user, R::ROLE);
        match caller.people.role(user, &project) {
            Some(role) if role >= least => Ok(Self { caller, project, role, least: PhantomData }),
            Some(role) => Err(ApiError::forbidden(format!(
                "that takes a {least} of the project {project}, and {user} is a {role}"
            ))
            .hint(format!("a manager can run `berth project grant {project} {user} {least}`"))),
            None => Err(no_such_project(&project)),
        }
    }
}

/// The run that the path names, for any member of its project.
pub struct NamedRun(pub Run);

impl FromRequestParts<Arc<Server>> for NamedRun {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, ApiError> {
        Member::<Viewer>::from_request_parts(parts, server).await?.run(parts, server).await.map(Self)
    }
}

/// The run that the path names, for one who may stop or delete it.
pub struct ManagedRun {
    pub run: Run,
    pub member: Member<User>,
}

impl FromRequestParts<Arc<Server>> for ManagedRun {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, ApiError> {
        let member = Member::from_request_parts(parts, server).await?;
        let run = member.run(parts, server).await?;
        member.require_own_or(Role::Manager, &run, "stop or delete it").map(|()| Self { run, member })
    }
}

/// The run that the path names, for one who may act with its privileges and its secrets: its user, or an admin.
pub struct OwnRun {
    pub run: Run,
    pub member: Member<User>,
}

impl FromRequestParts<Arc<Server>> for OwnRun {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self, ApiError> {
        let member = Member::from_request_parts(parts, server).await?;
        let run = member.run(parts, server).await?;
        member.require_own_or(Role::Admin, &run, "enter or change it").map(|()| Self { run, member })
    }
}
