//! A user's tokens.

use axum::response::Redirect;
use berth_api_client::{Refusal, segment};
use berth_protocol::{
    account::{ADMIN, HOME_TOKEN, TokenOrder, TokenView, UserView},
    time::Timestamp,
};
use maud::html;

use crate::{
    page::{Page, Shown},
    viewer::{Deed, Viewer},
    widgets::{Tone, ago, confirm, empty, hidden, moment, plain_choice, table},
};

fn api_path(user: &str) -> String {
    format!("/users/{}/tokens", segment(user))
}

fn page_of(user: &str) -> String {
    format!("/tokens?user={}", segment(user))
}

pub async fn show(viewer: Viewer) -> Shown {
    let user = viewer.filter("user").unwrap_or(&viewer.info.user);
    let tokens: Vec<TokenView> = viewer.api.get(&api_path(user)).await?;
    let mut others: Vec<UserView> = if viewer.is_admin() { viewer.api.get("/users").await? } else { Vec::new() };
    others.retain(|other| other.name != viewer.info.user);
    let row = |token: &TokenView| {
        let is_in_use = user == viewer.info.user && token.name == viewer.info.token_name;
        let question = format!(
            "Revoke {}? All that uses it is refused from then on, {}browsers too.",
            token.name,
            if is_in_use { "this and other " } else { "" }
        );
        let cells = [
            html! { b { (token.name) } @if is_in_use { " " span.tag { "this session" } } },
            ago(token.created_at),
            html! { @if let Some(end) = token.expires_at { (moment(end)) @if end <= Timestamp::now() { " " (Tone::Neutral.badge("expired")) } } @else { "never" } },
            if (user, &*token.name) == (ADMIN, HOME_TOKEN) {
                html! { span.faint { "in the coordinator's home" } }
            } else {
                confirm(
                    "Revoke",
                    "/tokens/revoke",
                    &question,
                    html! { (hidden("user", user)) (hidden("name", &token.name)) button.danger { "Revoke it" } },
                )
            },
        ];
        (token.name.clone(), cells)
    };
    let body = html! {
        h1 { "Tokens of " (user) }
        @if !others.is_empty() { (viewer.filter_form(viewer.choice_filter("User", "user", &viewer.info.user, others.iter().map(|other| plain_choice(&other.name))))) }
        @if tokens.is_empty() { (empty("No token. `berth token create NAME` makes one, and so does the form below.")) }
        @else { (table(["Token", "Made", "Expires", ""], tokens.iter().map(row))) }
        section #new {
            h2 { "New token" }
            form.filters method="post" action="/tokens" data-keep {
                (hidden("user", user))
                label { "Name" input name="name" required maxlength="63" placeholder="ci"; }
                label { "Lasts" input name="lasts" placeholder="90d" maxlength="20"; }
                button.primary { "Make it" }
            }
        }
    };
    viewer.page("/tokens", "Tokens", body)
}

pub async fn create(Deed(viewer, form): Deed) -> Shown {
    let expires_in =
        Some(form.field("lasts")).filter(|span| !span.is_empty()).map(berth_config::shorthand::lifetime).transpose();
    let expires_in = expires_in.map_err(|problem| {
        Refusal::bad_request(
            format!("the token's life is not valid: {problem}"),
            "write it like `12h`, `30d` or `never`",
        )
    })?;
    let made: TokenView = viewer
        .api
        .post(&api_path(form.field("user")), &TokenOrder { name: form.field("name").into(), expires_in })
        .await?;
    let body = html! {
        h1 { "The token " (made.name) " of " (made.user) }
        p { "Copy it now. It is not shown again." }
        pre #token tabindex="0" { (made.token.unwrap_or_default().0) }
        p { a.button href=(page_of(&made.user)) { "Back to the tokens" } }
    };
    viewer.page("/tokens", "New token", body).map(|page| Page { is_live: false, ..page })
}

pub async fn revoke(Deed(viewer, form): Deed) -> Shown<Redirect> {
    let gone: TokenView =
        viewer.api.delete(&format!("{}/{}", api_path(form.field("user")), segment(form.field("name")))).await?;
    Ok(Redirect::to(&page_of(&gone.user)))
}
