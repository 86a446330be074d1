//! What every page has around it, and the page of a refusal.

use axum::{
    Json,
    http::{
        StatusCode,
        header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE},
    },
    response::{IntoResponse, Response},
};
use berth_api_client::Refusal;
use berth_protocol::{
    api::{Revision, RevisionQuery},
    join::new_secret,
};
use maud::{DOCTYPE, Markup, html};

use crate::{assets, guard, sign_in, viewer::Viewer, widgets::prose};

pub const SECTIONS: [(&str, &str); 10] = [
    ("/", "Overview"),
    ("/runs", "Runs"),
    ("/fleets", "Fleets"),
    ("/services", "Services"),
    ("/volumes", "Volumes"),
    ("/offers", "Offers"),
    ("/usage", "Usage"),
    ("/events", "Events"),
    ("/members", "Members"),
    ("/tokens", "Tokens"),
];
/// Samples and ages change when no run or host does.
const REFRESH_SECONDS: u64 = 5;
const ICON: &str = "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 9 9'%3E%3Cpath fill='%232563c9' d='M0 0h4v4H0zM0 5h4v4H0zM5 5h4v4H5z'/%3E%3C/svg%3E";

pub struct Page {
    pub title: String,
    /// Its path in [`SECTIONS`]. With none, the page has no menu.
    pub section: Option<&'static str>,
    pub user: Option<String>,
    pub status: StatusCode,
    /// It is fetched again when something changes.
    pub is_live: bool,
    pub body: Markup,
}

pub enum Failure {
    Refused(Refusal),
    /// With the address that was wanted.
    SignedOut(String),
}

pub type Shown<T = Page> = Result<T, Failure>;

impl Page {
    pub fn bare(title: &str, status: StatusCode, body: Markup) -> Self {
        Self { title: title.into(), section: None, user: None, status, is_live: false, body }
    }

    fn menu(&self, section: &str) -> Markup {
        html! {
            header.menu {
                a.brand href="/" { "Berth" }
                nav aria-label="Sections" {
                    @for (path, label) in SECTIONS {
                        a href=(path) aria-current=[(path == section).then_some("page")] { (label) }
                    }
                }
                .account {
                    button #theme type="button" { "Theme" }
                    @if let Some(user) = &self.user {
                        form method="post" action="/sign-out" { button { "Sign out " b { (user) } } }
                    }
                }
            }
        }
    }
}

impl Viewer {
    pub fn page(&self, section: &'static str, title: &str, body: Markup) -> Shown {
        Ok(Page {
            section: Some(section),
            user: Some(self.info.user.clone()),
            is_live: true,
            ..Page::bare(title, StatusCode::OK, body)
        })
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        let nonce = new_secret().0;
        let document = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) " · Berth" }
                    link rel="icon" href=(ICON);
                    link rel="stylesheet" href=(assets::url("style.css")) nonce=(nonce);
                    // It sets the theme before anything is drawn.
                    script src=(assets::url("page.js")) nonce=(nonce) {}
                    @for script in ["terminal.js", "log.js"] { script defer src=(assets::url(script)) nonce=(nonce) {} }
                }
                body.bare[self.section.is_none()] {
                    @if let Some(section) = self.section {
                        a.skip href="#main" { "Skip to the content" }
                        (self.menu(section))
                    }
                    p #outage role="status" hidden {}
                    main #main data-live[self.is_live] { (self.body) }
                }
            }
        };
        let headers = [
            (CONTENT_TYPE, "text/html; charset=utf-8".into()),
            (CONTENT_SECURITY_POLICY, guard::content_policy(&nonce)),
        ];
        (self.status, headers, document.into_string()).into_response()
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Refusal { status, problem } = match self {
            Self::SignedOut(wanted) => return sign_in::form(&wanted, None).into_response(),
            Self::Refused(refusal) => refusal,
        };
        let title = match status {
            StatusCode::NOT_FOUND => "Not found",
            _ if status.is_client_error() => "Refused",
            _ => "The coordinator has trouble",
        };
        let body = html! {
            h1 { (title) }
            .notice.bad role="alert" {
                p { b { (prose(&problem.message)) } }
                @if let Some(hint) = &problem.hint { p { (prose(hint)) } }
            }
        };
        Page { section: Some(""), ..Page::bare(title, status, body) }.into_response()
    }
}

pub async fn missing() -> Failure {
    Refusal::new(
        StatusCode::NOT_FOUND,
        "no_such_route",
        "there is no such page",
        "choose one from the menu; the API is under /api/v1",
    )
    .into()
}

pub async fn await_change(viewer: Viewer) -> Shown<Json<Revision>> {
    let query = RevisionQuery { timeout: Some(REFRESH_SECONDS), ..viewer.filters()? };
    Ok(Json(viewer.api.query("/revision", &query).await?))
}
