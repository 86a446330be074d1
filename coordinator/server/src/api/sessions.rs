//! The routes by which a browser is signed in to the dashboard, and out.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use axum::{Json, extract::State, http::StatusCode};
use berth_protocol::{
    api::Problem,
    event::Entry,
    event::Topic,
    join::new_secret,
    session::{Cookie, NewSession, Ticket},
    time::Timestamp,
};

use super::{access::Caller, error::ApiError, hash_token, input::Body, runs::Answer};
use crate::Server;

const TICKET_LIFE: Duration = Duration::from_secs(120);
/// Of one user. Past that the oldest is void.
const MAX_TICKETS: usize = 16;

/// Oldest first. They are too brief to be stored.
#[derive(Default)]
pub struct Tickets(Mutex<VecDeque<Issued>>);

struct Issued {
    at: Instant,
    hash: String,
    token_hash: String,
    /// Recorded if it is used.
    event: Entry,
}

impl Tickets {
    fn with<T>(&self, work: impl FnOnce(&mut VecDeque<Issued>) -> T) -> T {
        let mut tickets = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        while tickets.pop_front_if(|ticket| ticket.at.elapsed() > TICKET_LIFE).is_some() {}
        work(&mut tickets)
    }
}

/// Make a ticket, with which a browser signs in at `/sign-in?ticket=`
#[utoipa::path(post, operation_id = "make_ticket", path = "/api/v1/tickets",
    responses((status = OK, body = Ticket), (status = "default", body = Problem)))]
pub async fn ticket(State(server): State<Arc<Server>>, caller: Caller) -> Json<Ticket> {
    let ticket = new_secret();
    let event = caller
        .deed(Topic::User, &caller.user, "signed-in")
        .saying(format!("to the dashboard, with the token {}", caller.token.name));
    server.tickets.with(|tickets| {
        let mut own = (0..tickets.len()).rev().filter(|place| tickets[*place].event.user == event.user);
        own.nth(MAX_TICKETS - 1).map(|oldest| tickets.remove(oldest));
        tickets.push_back(Issued {
            at: Instant::now(),
            hash: hash_token(&ticket.0),
            token_hash: caller.token.hash,
            event,
        });
    });
    Json(Ticket { ticket })
}

/// Trade a ticket for a session of the dashboard
///
/// Needs no token.
#[utoipa::path(post, operation_id = "open_session", path = "/api/v1/sessions", security(()), request_body = Ticket,
    responses((status = OK, body = NewSession), (status = "default", body = Problem)))]
pub async fn open(State(server): State<Arc<Server>>, Body(Ticket { ticket }): Body<Ticket>) -> Answer<NewSession> {
    let hash = hash_token(&ticket.0);
    let issued = server.tickets.with(|tickets| tickets.remove(tickets.iter().position(|issued| issued.hash == hash)?));
    let Issued { token_hash, event, .. } = issued.ok_or_else(|| {
        ApiError::new(StatusCode::UNAUTHORIZED, "bad_ticket", "the link has been used, or is over two minutes old")
            .hint("`berth dashboard` makes a new one")
    })?;
    let (key, now) = (new_secret(), Timestamp::now());
    let hash = Cookie::of(&key).hash();
    let expires_at = server
        .engine
        .act(Entry { at: now, ..event }, move |cluster| cluster.open_session(&token_hash, hash, now))
        .await?;
    Ok(Json(NewSession { key, expires_at }))
}

/// End the session that makes the request
///
/// With a token, this does nothing.
#[utoipa::path(delete, operation_id = "close_session", path = "/api/v1/sessions",
    responses((status = OK, body = bool, content_type = "application/json", description = "Whether there was one"), (status = "default", body = Problem)))]
pub async fn close(State(server): State<Arc<Server>>, caller: Caller) -> Answer<bool> {
    let is_session = caller.proof != caller.token.hash;
    if is_session {
        let event = caller.deed(Topic::User, &caller.user, "signed-out");
        server.engine.act(event, move |cluster| cluster.close_session(&caller.user, &caller.proof)).await?;
    }
    Ok(Json(is_session))
}
