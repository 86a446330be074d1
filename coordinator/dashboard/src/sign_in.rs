//! Signs a browser in, by a ticket from `berth dashboard` or by a token, and out.

use std::collections::HashMap;

use axum::{
    extract::{FromRequestParts, Request, State},
    http::{HeaderValue, StatusCode, header::SET_COOKIE, request::Parts},
    response::{IntoResponse, Redirect, Response},
};
use berth_api_client::{Api, Credential, Refusal};
use berth_protocol::{
    secret::Secret,
    session::{Cookie, NewSession, Ticket},
    time::Timestamp,
};
use maud::html;

use crate::{
    guard::{Jar, header, own_path},
    page::{Page, Shown},
    viewer::{Deed, Form, Viewer, pairs},
    widgets::{hidden, prose},
};

pub fn form(next: &str, problem: Option<&str>) -> Page {
    let body = html! {
        h1 { "Sign in to Berth" }
        @if let Some(problem) = problem { p.notice.bad role="alert" { (prose(problem)) } }
        p { "Run " code { "berth dashboard" } " in a terminal. It opens this page signed in." }
        form.stack method="post" action="/sign-in" {
            (hidden("next", own_path(next)))
            label { "Or paste a token" input type="password" name="token" required autocomplete="off"; }
            button.primary { "Sign in" }
        }
    };
    Page::bare("Sign in", StatusCode::OK, body)
}

async fn redeem(api: &Api, request: &Parts, ticket: Result<Ticket, Refusal>, next: &str) -> Shown<Response> {
    let NewSession { key, expires_at } = match async { api.post("/sessions", &ticket?).await }.await {
        Ok(session) => session,
        Err(Refusal { status: StatusCode::UNAUTHORIZED, problem }) => {
            return Ok(form(next, Some(&problem.message)).into_response());
        }
        Err(refusal) => return Err(refusal.into()),
    };
    let cookie = Jar::of(request).set(&Cookie::of(&key).0.0, expires_at.since(Timestamp::now()).as_secs());
    let body =
        html! { h1 { "Signed in" } a #signed-in data-key=(key.0) href=(own_path(next)) { "Go to the dashboard" } };
    Ok(([(SET_COOKIE, cookie)], Page::bare("Signed in", StatusCode::OK, body)).into_response())
}

pub async fn show(State(api): State<Api>, mut request: Parts) -> Shown<Response> {
    let mut query: HashMap<_, _> = pairs(request.uri.query().unwrap_or_default().as_bytes()).into_iter().collect();
    let next = query.remove("next").unwrap_or_default();
    let Some(ticket) = query.remove("ticket") else { return Ok(form(&next, None).into_response()) };
    // Any other page could sign the browser in as that page's author, and a chat's preview would use the ticket up.
    if header(&request, "sec-fetch-site") == Some("none") {
        return redeem(&api, &request, Ok(Ticket { ticket: Secret(ticket) }), &next).await;
    }
    let current = Viewer::from_request_parts(&mut request, &api).await.ok().map(|viewer| viewer.info.user);
    let body = html! {
        h1 { "Sign in to Berth" }
        p { "Go on only if you have just run " code { "berth dashboard" } " yourself." }
        @if let Some(user) = current { p { "This browser is signed in as " b { (user) } " now." } }
        form method="post" action="/sign-in" { (hidden("ticket", &ticket)) (hidden("next", &next)) button.primary { "Sign in" } }
    };
    Ok(Page::bare("Sign in", StatusCode::OK, body).into_response())
}

pub async fn submit(State(api): State<Api>, request: Request) -> Shown<Response> {
    let (request, body) = request.into_parts();
    let form = Form::read(&request, body).await?;
    let ticket = match form.field("ticket") {
        "" => {
            let token = HeaderValue::try_from(format!("Bearer {}", form.field("token"))).ok();
            api.acting_as(token.map(Credential::Header)).post("/tickets", &()).await
        }
        ticket => Ok(Ticket { ticket: Secret(ticket.into()) }),
    };
    redeem(&api, &request, ticket, form.field("next")).await
}

pub async fn leave(Deed(viewer, _): Deed) -> Shown<Response> {
    viewer.api.delete::<bool>("/sessions").await?;
    Ok(([(SET_COOKIE, viewer.jar.set("", 0))], Redirect::to("/")).into_response())
}
