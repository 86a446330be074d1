//! What admins and managers do to users, tokens and projects.

use std::{collections::BTreeMap, sync::Arc};

use berth_protocol::{
    account::{
        ADMIN, AccountKind, AccountSpec, HOME_TOKEN, NewUser, ProjectView, Role, TokenView, UserChange, UserView,
    },
    api::DEFAULT_PROJECT,
    policy::Grantee,
    time::Timestamp,
};

use crate::{
    cluster::Cluster,
    people::{AccessToken, People, Project, User},
    refusals::Refusal,
};

const MAX_ACCOUNTS: usize = 10_000;
/// Of one user, not counting those that have expired.
pub(crate) const MAX_TOKENS: usize = 100;

pub(crate) fn refuse<T>(message: impl Into<String>, hint: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal::Account { message: message.into(), hint: hint.into() })
}

pub fn no_such_account(kind: AccountKind, name: &str) -> Refusal {
    let noun = kind.noun();
    Refusal::Missing {
        message: format!("there is no {noun} named {name:?}"),
        hint: format!("`berth {noun}` lists them"),
    }
}

fn check_member_role(role: Role) -> Result<(), Refusal> {
    match role {
        Role::Admin => refuse(
            "an admin is one of the whole coordinator, and a project's highest role is manager",
            "`berth user set NAME --global-role admin` makes an admin",
        ),
        _ => Ok(()),
    }
}

impl Cluster {
    pub fn people(&self) -> &Arc<People> {
        &self.people
    }

    pub(crate) fn user(&self, name: &str) -> Result<User, Refusal> {
        self.people.user(name).cloned().ok_or_else(|| no_such_account(AccountKind::User, name))
    }

    pub(crate) fn project(&self, name: &str) -> Result<Project, Refusal> {
        let project = self.people.projects.get(name).ok_or_else(|| no_such_account(AccountKind::Project, name))?;
        Ok(Project::clone(project))
    }

    pub(crate) fn put_user(&mut self, name: &str, user: Option<User>) {
        let was_admin = self.people.is_admin(name);
        self.changes.users.insert(name.into(), user.clone());
        Arc::make_mut(&mut self.people).put_user(name, user);
        if was_admin != self.people.is_admin(name) {
            self.apply_policies();
        }
    }

    fn put_project(&mut self, name: &str, project: Option<Project>) {
        self.changes.projects.insert(name.into(), project.clone());
        let projects = &mut Arc::make_mut(&mut self.people).projects;
        projects.remove(name);
        projects.extend(project.map(|project| (name.into(), Arc::new(project))));
    }

    /// Changes nothing if they are there already, so that a start needs no room on the disk.
    pub fn found(&mut self, home_token_hash: String, now: Timestamp) {
        if self.project(DEFAULT_PROJECT).is_err() {
            self.put_project(DEFAULT_PROJECT, Some(Project { name: DEFAULT_PROJECT.into(), ..Project::default() }));
        }
        if self.people.holder(&home_token_hash).is_none() {
            let first = User { name: ADMIN.into(), global_role: Some(Role::Admin), ..User::default() };
            let mut admin = self.user(ADMIN).unwrap_or(first);
            admin.tokens.retain(|token| token.name != HOME_TOKEN);
            admin.tokens.push(AccessToken {
                name: HOME_TOKEN.into(),
                hash: home_token_hash,
                created_at: now,
                expires_at: None,
            });
            self.put_user(ADMIN, Some(admin));
        }
    }

    pub(crate) fn check_new_account(&self, kind: AccountKind, name: &str) -> Result<(), Refusal> {
        let (noun, People { users, projects, .. }) = (kind.noun(), &*self.people);
        let (exists, count) = match kind {
            AccountKind::User => (users.keys().any(|other| other.eq_ignore_ascii_case(name)), users.len()),
            AccountKind::Project => (projects.keys().any(|other| other.eq_ignore_ascii_case(name)), projects.len()),
        };
        match exists {
            true => refuse(format!("the {noun} {name} exists"), format!("`berth {noun} set` changes it")),
            false if count >= MAX_ACCOUNTS => {
                refuse(format!("there are {MAX_ACCOUNTS} {noun}s, which is the limit"), "delete some")
            }
            false => Ok(()),
        }
    }

    fn check_email_is_free(&self, name: &str, email: Option<&String>) -> Result<(), Refusal> {
        match email.and_then(|email| self.user_with_email(email)).filter(|other| other.name != name) {
            Some(other) => refuse(format!("{} has that email address", other.name), "each user needs their own"),
            None => Ok(()),
        }
    }

    pub(crate) fn user_with_email(&self, email: &str) -> Option<&Arc<User>> {
        self.people.users.values().find(|user| user.email.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(email)))
    }

    pub fn create_user(
        &mut self,
        new: NewUser,
        token: Option<AccessToken>,
        now: Timestamp,
    ) -> Result<UserView, Refusal> {
        let NewUser { name, gpu_quota, global_role, projects, email, .. } = new;
        self.check_new_account(AccountKind::User, &name)?;
        self.check_email_is_free(&name, email.as_ref())?;
        if let Some(run) = self.runs().find(|run| run.user == name) {
            return refuse(
                format!("an earlier {name}'s run {}, in the project {}, has not finished", run.name, run.project),
                "stop it first, or choose another name",
            );
        }
        projects.iter().try_for_each(|(project, role)| self.project(project).and(check_member_role(*role)))?;
        let tokens = token.into_iter().collect();
        self.put_user(
            &name,
            Some(User { name: name.clone(), created_at: now, global_role, email, tokens, ..User::default() }),
        );
        self.set_quota(AccountKind::User, AccountSpec { name: name.clone(), gpu_quota });
        projects.into_iter().try_for_each(|(project, role)| self.set_member(&project, &name, Some(role)).map(drop))?;
        self.view_user(&name)
    }

    pub fn change_user(&mut self, name: &str, change: UserChange) -> Result<UserView, Refusal> {
        let mut user = self.user(name)?;
        user.global_role = change.global_role.unwrap_or(user.global_role);
        if name == ADMIN && user.global_role != Some(Role::Admin) {
            return refuse("the user `admin` is always an admin", "whoever has the coordinator's home has its token");
        }
        if let Some(email) = change.email {
            self.check_email_is_free(name, email.as_ref())?;
            (user.email, user.subject) = (email, None);
        }
        self.put_user(name, Some(user));
        if let Some(gpu_quota) = change.gpu_quota {
            self.set_quota(AccountKind::User, AccountSpec { name: name.into(), gpu_quota });
        }
        self.view_user(name)
    }

    /// Their runs stay. Nothing that they were granted passes to a later user of that name.
    pub fn delete_user(&mut self, name: &str) -> Result<UserView, Refusal> {
        let view = self.view_user(name)?;
        if name == ADMIN {
            return refuse("the user `admin` cannot be deleted", "`berth token revoke` ends its other tokens");
        }
        view.projects.keys().try_for_each(|project| self.set_member(project, name, None).map(drop))?;
        self.put_user(name, None);
        self.set_quota(AccountKind::User, AccountSpec { name: name.into(), gpu_quota: None });
        self.forget_grantee(&Grantee::User(name.into()));
        Ok(view)
    }

    /// Drops the user's tokens that have expired.
    pub fn give_token(&mut self, user: &str, token: AccessToken) -> Result<TokenView, Refusal> {
        let (mut user, view) = (self.user(user)?, token.view(user));
        user.tokens.retain(|old| !old.has_expired(token.created_at));
        if user.tokens.iter().any(|old| old.name == token.name) {
            return refuse(
                format!("{} has a token named {}", user.name, token.name),
                "revoke it, or choose another name",
            );
        }
        if user.tokens.len() >= MAX_TOKENS {
            return refuse(format!("{} has {MAX_TOKENS} tokens, which is the limit", user.name), "revoke some");
        }
        user.tokens.push(token);
        self.put_user(&view.user, Some(user));
        Ok(view)
    }

    pub fn revoke_token(&mut self, user: &str, name: &str) -> Result<TokenView, Refusal> {
        let mut user = self.user(user)?;
        if (&*user.name, name) == (ADMIN, HOME_TOKEN) {
            return refuse(
                "that is the token in the coordinator's home",
                "to replace it, stop the coordinator and delete the file `token` there",
            );
        }
        let place = user.tokens.iter().position(|token| token.name == name).ok_or_else(|| Refusal::Missing {
            message: format!("{} has no token named {name:?}", user.name),
            hint: "`berth token` lists them".into(),
        })?;
        let view = user.tokens.remove(place).view(&user.name);
        self.put_user(&view.user, Some(user));
        Ok(view)
    }

    pub fn create_project(&mut self, spec: AccountSpec) -> Result<ProjectView, Refusal> {
        self.check_new_account(AccountKind::Project, &spec.name)?;
        self.put_project(&spec.name, Some(Project { name: spec.name.clone(), members: BTreeMap::new() }));
        self.change_project(spec)
    }

    pub fn change_project(&mut self, spec: AccountSpec) -> Result<ProjectView, Refusal> {
        let project = self.project(&spec.name)?;
        self.set_quota(AccountKind::Project, spec);
        Ok(self.view_project(&project))
    }

    /// With no role, they are taken out.
    pub fn set_member(&mut self, project: &str, user: &str, role: Option<Role>) -> Result<ProjectView, Refusal> {
        let mut project = self.project(project)?;
        self.user(user).and(role.map_or(Ok(()), check_member_role))?;
        project.members.remove(user);
        project.members.extend(role.map(|role| (user.into(), role)));
        let view = self.view_project(&project);
        self.put_project(&view.name, Some(project));
        Ok(view)
    }

    pub fn check_project_is_idle(&self, name: &str) -> Result<(), Refusal> {
        self.project(name)?;
        let run = self.runs().find(|run| run.project == name);
        match (run, self.volumes(name).first()) {
            _ if name == DEFAULT_PROJECT => {
                refuse("the project `main` cannot be deleted", "it can be left with no member")
            }
            (Some(run), _) => refuse(
                format!("{} has not finished", run.name),
                format!("`berth ps --project {name}` lists what must be stopped"),
            ),
            (_, Some(volume)) => {
                refuse(format!("the project has the volume {}", volume.name), "delete its volumes first")
            }
            (None, None) => Ok(()),
        }
    }

    /// The store drops its finished runs and its secrets with it.
    pub fn delete_project(&mut self, name: &str) -> Result<ProjectView, Refusal> {
        self.check_project_is_idle(name)?;
        let view = self.change_project(AccountSpec { name: name.into(), gpu_quota: None })?;
        self.put_project(name, None);
        self.drop_purse(berth_protocol::event::Topic::Project, name);
        self.forget_grantee(&Grantee::Project(name.into()));
        Ok(view)
    }

    fn view_project(&self, project: &Project) -> ProjectView {
        self.view_project_at(project, Timestamp(0))
    }

    fn view_project_at(&self, Project { name, members }: &Project, now: Timestamp) -> ProjectView {
        let (gpu_quota, gpus_held) = self.accounts.quota_and_holding(AccountKind::Project, name);
        ProjectView {
            name: name.clone(),
            gpu_quota,
            gpus_held,
            spending: self.spending_of_project(name, now),
            members: members.clone(),
        }
    }

    pub fn projects_seen_by(&self, viewer: &str, now: Timestamp) -> Vec<ProjectView> {
        let seen = self.people.projects.values().filter(|project| self.people.sees(viewer, &project.name));
        seen.map(|project| self.view_project_at(project, now)).collect()
    }

    fn view_user(&self, name: &str) -> Result<UserView, Refusal> {
        let role = |project: &Arc<Project>| Some((project.name.clone(), *project.members.get(name)?));
        Ok(self.view_user_in(&self.user(name)?, self.people.projects.values().filter_map(role).collect()))
    }

    fn view_user_in(&self, User { name, global_role, email, .. }: &User, projects: BTreeMap<String, Role>) -> UserView {
        let (gpu_quota, gpus_held) = self.accounts.quota_and_holding(AccountKind::User, name);
        UserView {
            name: name.clone(),
            email: email.clone(),
            global_role: *global_role,
            projects,
            gpu_quota,
            gpus_held,
            token: None,
        }
    }

    /// Themselves, and those with whom they share a project.
    pub fn users_seen_by(&self, viewer: &str) -> Vec<UserView> {
        let mut roles = BTreeMap::<_, BTreeMap<_, _>>::new();
        for project in self.people.projects.values().filter(|project| self.people.sees(viewer, &project.name)) {
            for (user, role) in &project.members {
                roles.entry(user).or_default().insert(project.name.clone(), *role);
            }
        }
        let sees_all = self.people.global_role(viewer).is_some();
        let view = |user: &Arc<User>| {
            let projects = roles.remove(&user.name).or((sees_all || user.name == viewer).then(BTreeMap::new))?;
            Some(self.view_user_in(user, projects))
        };
        self.people.users.values().filter_map(view).collect()
    }
}
