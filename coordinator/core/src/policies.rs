//! Keeps runs off the fleets that their project may not use, or that do not allow what they ask for.
//!
//! A policy is looked at again for each attempt, so a change holds for runs that are queued, retried or
//! scheduled. Jobs that have been placed go on.

use std::{borrow::Cow, sync::Arc};

use berth_protocol::{
    api::LOCAL_FLEET,
    policy::{Grantee, Policy, PolicyChange, Privilege},
    spec::RunSpec,
};

use crate::{
    accounts::Owner,
    cluster::Cluster,
    demand::Demand,
    refusals::Refusal,
    run::{Job, Run, State},
};

impl Cluster {
    pub(crate) fn fleet_names(&self) -> impl Iterator<Item = &str> {
        self.local.map(|_| LOCAL_FLEET).into_iter().chain(self.fleets.keys().map(String::as_str))
    }

    fn policy(&self, fleet: &str) -> Cow<'_, Policy> {
        let unset = || Cow::Owned(Policy { fleet: fleet.into(), ..Policy::default() });
        self.policies.get(fleet).map_or_else(unset, Cow::Borrowed)
    }

    pub(crate) fn is_shared_with(&self, fleet: &str, project: &str) -> bool {
        self.policies.get(fleet).is_none_or(|policy| policy.is_shared_with(project))
    }

    pub fn sees_fleet(&self, viewer: &str, fleet: &str) -> bool {
        let projects = self.policies.get(fleet).and_then(|policy| policy.projects.as_ref());
        self.people.global_role(viewer).is_some()
            || match projects {
                Some(projects) => projects.iter().any(|project| self.people.sees(viewer, project)),
                None => self.people.project_names().any(|project| self.people.sees(viewer, project)),
            }
    }

    fn withheld(&self, fleet: &str, project: &str, user: &str, spec: &RunSpec) -> Vec<Privilege> {
        let is_allowed =
            |privilege| self.policies.get(fleet).is_some_and(|policy| policy.allows(privilege, project, user));
        let is_withheld = |privilege: &Privilege| {
            privilege.is_needed_by(spec) && !is_allowed(*privilege) && !self.people.is_admin(user)
        };
        Privilege::ALL.into_iter().filter(is_withheld).collect()
    }

    /// The fleets that the run may not use.
    pub(crate) fn barred(&self, project: &str, user: &str, spec: &RunSpec) -> Arc<[String]> {
        let is_barred = |fleet: &&str| {
            !self.is_shared_with(fleet, project)
                || !self.withheld(fleet, project, user, spec).is_empty()
                || self.is_capped(fleet, Some(project))
        };
        let barred: Vec<String> = self.fleet_names().filter(is_barred).map(Into::into).collect();
        if barred.is_empty() { Arc::default() } else { barred.into() }
    }

    /// Refuses a run that only policy keeps from starting. `fits` says whether it does in the fleets that it may use.
    pub(crate) fn check_policy(
        &self,
        owner: &Owner,
        spec: &RunSpec,
        jobs: &[Job],
        barred: &[String],
        fits: bool,
    ) -> Result<(), Refusal> {
        let (Owner { project, user }, unbarred) = (owner, Demand::of_jobs(spec, jobs, Arc::default()));
        let is_wanted = |fleet: &&str| unbarred.choices[0][0].may_use(fleet);
        let (closed, open): (Vec<_>, Vec<_>) =
            self.fleet_names().filter(is_wanted).partition(|fleet| barred.iter().any(|name| name == fleet));
        if fits && !open.is_empty() {
            return Ok(());
        }
        let would_fit = |fleet: &str| {
            self.fleets.get(fleet).is_some_and(|fleet| self.market.serves(fleet))
                || self.hosts_of(fleet).any(|host| unbarred.needs().any(|need| need.fit_ever(host).is_ok()))
        };
        let shared =
            closed.iter().filter(|fleet| self.is_shared_with(fleet, project) && !self.is_capped(fleet, Some(project)));
        let nearest =
            shared.clone().find(|fleet| would_fit(fleet)).or(shared.clone().next().filter(|_| open.is_empty()));
        if let Some(fleet) = nearest {
            let withheld = self.withheld(fleet, project, user, spec);
            let list = |show: fn(&Privilege) -> String, separator| {
                withheld.iter().map(show).collect::<Vec<_>>().join(separator)
            };
            return Err(Refusal::Forbidden {
                message: format!(
                    "the fleet {fleet} does not let {user} use {}",
                    list(|it| it.describe().into(), ", or ")
                ),
                hint: format!(
                    "an admin can allow it with `berth fleet allow {fleet} {} --to project:{project}`",
                    list(ToString::to_string, " ")
                ),
            });
        }
        if open.is_empty() && !closed.is_empty() {
            let which = if spec.fleets.is_empty() { "no fleet is" } else { "none of the run's `fleets` is" };
            return Err(Refusal::Forbidden {
                message: format!("{which} shared with the project {project}"),
                hint: "an admin can change that with `berth fleet share`".into(),
            });
        }
        Ok(())
    }

    /// Others' grants are left out for one who has no role in every project.
    pub fn policies_seen_by(&self, viewer: &str) -> Vec<Policy> {
        let is_seen = |grantee: &Grantee| match grantee {
            Grantee::Everyone => true,
            Grantee::Project(project) => self.people.sees(viewer, project),
            Grantee::User(user) => user == viewer || self.people.global_role(viewer).is_some(),
        };
        let view = |fleet: &str| {
            let mut policy = self.policy(fleet).into_owned();
            policy
                .projects
                .iter_mut()
                .for_each(|projects| projects.retain(|project| self.people.sees(viewer, project)));
            policy.allow.retain(|_, grantees| {
                grantees.retain(is_seen);
                !grantees.is_empty()
            });
            policy
        };

        self.fleet_names().filter(|fleet| self.sees_fleet(viewer, fleet)).map(view).collect()
    }

    pub fn change_policy(&mut self, fleet: &str, change: PolicyChange) -> Result<Policy, Refusal> {
        if fleet != LOCAL_FLEET {
            self.fleet(fleet)?;
        }
        let mut policy = self.policy(fleet).into_owned();
        match change {
            PolicyChange::Share(projects) => {
                projects.iter().flatten().try_for_each(|project| self.project(project).map(drop))?;
                policy.projects = projects;
            }
            PolicyChange::Allow { privileges, to } => {
                to.iter().try_for_each(|grantee| self.check_grantee(grantee))?;
                privileges
                    .into_iter()
                    .for_each(|privilege| policy.allow.entry(privilege).or_default().extend(to.clone()));
            }
            PolicyChange::Deny { privileges, to } => {
                to.iter().try_for_each(|grantee| self.check_grantee(grantee))?;
                for privilege in privileges {
                    let grantees = policy.allow.entry(privilege).or_default();
                    let before = grantees.len();
                    grantees.retain(|grantee| !to.is_empty() && !to.contains(grantee));
                    let covers = |wider: &&Grantee| {
                        to.iter().any(|grantee| match (wider, grantee) {
                            (Grantee::Project(project), Grantee::User(user)) => {
                                self.people.role(user, project).is_some()
                            }
                            _ => **wider == Grantee::Everyone,
                        })
                    };
                    if let Some(wider) = grantees.iter().find(covers).filter(|_| grantees.len() == before) {
                        return crate::fleets::refuse(
                            format!("{fleet} allows {privilege} to {wider}, and a policy has no exceptions"),
                            format!("deny it to {wider}, and then allow it to some"),
                        );
                    }
                }
            }
        }
        policy.allow.retain(|_, grantees| !grantees.is_empty());
        self.put_policy(fleet, Some(policy.clone()));
        Ok(policy)
    }

    /// For a cluster that has no users to tell apart.
    pub fn allow_everything(&mut self, fleet: &str) {
        let _ = self.change_policy(
            fleet,
            PolicyChange::Allow { privileges: Privilege::ALL.into(), to: vec![Grantee::Everyone] },
        );
    }

    fn check_grantee(&self, grantee: &Grantee) -> Result<(), Refusal> {
        match grantee {
            Grantee::Everyone => Ok(()),
            Grantee::Project(name) => self.project(name).map(drop),
            Grantee::User(name) => self.user(name).map(drop),
        }
    }

    pub(crate) fn forget_grantee(&mut self, gone: &Grantee) {
        for mut policy in self.policies.values().cloned().collect::<Vec<_>>() {
            policy.allow.retain(|_, grantees| !(grantees.remove(gone) && grantees.is_empty()));
            if let (Grantee::Project(name), Some(projects)) = (gone, &mut policy.projects) {
                projects.remove(name);
            }
            if self.policies[&policy.fleet] != policy {
                self.put_policy(&policy.fleet.clone(), Some(policy));
            }
        }
    }

    pub(crate) fn put_policy(&mut self, fleet: &str, policy: Option<Policy>) {
        self.policies.remove(fleet);
        self.policies.extend(policy.clone().map(|policy| (fleet.into(), policy)));
        self.changes.policies.insert(fleet.into(), policy);
        self.apply_policies();
    }

    /// Moves each queued run whose bars have changed to the line that it now belongs in.
    pub(crate) fn apply_policies(&mut self) {
        let is_stale = |run: &&Run| {
            matches!(run.state, State::Queued { .. }) && run.barred != self.barred(&run.project, &run.user, &run.spec)
        };
        for id in self.runs.values().filter(is_stale).map(|run| run.id).collect::<Vec<_>>() {
            self.take_out(id).into_iter().for_each(|run| self.insert(run));
        }
    }
}
