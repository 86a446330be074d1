//! Who has which role in each project.

use axum::response::Redirect;
use berth_api_client::{Refusal, segment};
use berth_protocol::account::{Membership, ProjectView, Role, UserView};
use maud::{Markup, html};

use crate::{
    page::Shown,
    viewer::{Deed, Viewer},
    widgets::{confirm, empty, hidden, or_dash, table, text},
};

fn of_project(viewer: &Viewer, project: &ProjectView, users: &[UserView]) -> Markup {
    let may_change = viewer.is_at_least(Role::Manager, &project.name);
    let row = |(name, role): (&String, &Role)| {
        let email =
            users.binary_search_by_key(&name, |user| &user.name).ok().and_then(|place| users[place].email.as_ref());
        let form = html! { (hidden("project", &project.name)) (hidden("user", name)) button.danger name="role" value="none" { "Remove them" } };
        let question = format!("Take {name} out of {}? Their runs go on.", project.name);
        (
            name.clone(),
            [
                html! { b { (name) } },
                text(role),
                or_dash(email),
                html! { @if may_change { (confirm("Remove", "/members", &question, form)) } },
            ],
        )
    };
    html! {
        section data-key=(project.name) {
            h2 { span.faint { "Project " } (project.name) }
            @if project.members.is_empty() { (empty(&format!("It has no member. `berth user create NAME` makes a user, and `berth project grant {} NAME user` adds them.", project.name))) }
            @else { (table(["User", "Role", "Email", ""], project.members.iter().map(row))) }
            @if may_change {
                form.filters method="post" action="/members" data-keep data-key="grant" {
                    (hidden("project", &project.name))
                    label { "User" input name="user" required maxlength="63"; }
                    label { "Role" select name="role" { option { "viewer" } option selected { "user" } option { "manager" } } }
                    button { "Grant" }
                }
            }
        }
    }
}

pub async fn show(viewer: Viewer) -> Shown {
    let projects: Vec<ProjectView> = viewer.api.get("/projects").await?;
    let users: Vec<UserView> = viewer.api.get("/users").await?;
    let apart: Vec<_> = users.iter().filter(|user| user.global_role.is_some() || user.projects.is_empty()).collect();
    let row = |user: &&UserView| {
        (user.name.clone(), [html! { b { (user.name) } }, or_dash(user.global_role), or_dash(user.email.as_ref())])
    };
    let body = html! {
        h1 { "Members" }
        @for project in &projects { (of_project(&viewer, project, &users)) }
        @if !apart.is_empty() { section #everywhere { h2 { "In every project, or in none" } (table(["User", "Role everywhere", "Email"], apart.iter().map(row))) } }
    };
    viewer.page("/members", "Members", body)
}

pub async fn change(Deed(viewer, form): Deed) -> Shown<Redirect> {
    let path = format!("/projects/{}/members/{}", segment(form.field("project")), segment(form.field("user")));
    let _: ProjectView = match form.field("role") {
        "none" => viewer.api.delete(&path).await?,
        role => {
            viewer
                .api
                .put(
                    &path,
                    &Membership {
                        role: role
                            .parse()
                            .map_err(|roles: &str| Refusal::bad_request("there is no such role", roles))?,
                    },
                )
                .await?
        }
    };
    Ok(Redirect::to("/members"))
}
