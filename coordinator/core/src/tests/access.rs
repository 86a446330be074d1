//! Fleet policy, and what a project learns of the others.

use berth_protocol::{
    account::{NewUser, Role},
    policy::{Grantee, PolicyChange, Privilege},
};

use super::*;
use crate::{AccessToken, Identity};

/// One host in `fleet`, which allows nothing, and the users `ann` of `vision` and `bob` of `speech`.
fn shared() -> Bench {
    let mut bench = Bench::with(&[(8, 1)]);
    bench.change("fleet", PolicyChange::Deny { privileges: Privilege::ALL.into(), to: Vec::new() });
    for (project, user) in [("vision", "ann"), ("speech", "bob")] {
        bench.cluster.create_project(AccountSpec { name: project.into(), gpu_quota: None }).unwrap();
        let new = NewUser { name: user.into(), projects: [(project.into(), Role::User)].into(), ..NewUser::default() };
        bench.cluster.create_user(new, None, bench.now).unwrap();
    }
    bench
}

impl Bench {
    fn change(&mut self, fleet: &str, change: PolicyChange) {
        self.cluster.change_policy(fleet, change).unwrap();
        self.cluster.schedule(self.now);
    }

    fn offer(&mut self, id: u128, owner: &str, mut spec: Value) -> Result<RunId, String> {
        spec["owner"] = owner.into();
        self.cluster.submit(new_run(id, spec), self.now).map_err(|refusal| format!("{refusal:?}"))?;
        self.cluster.schedule(self.now);
        Ok(RunId(id << 32))
    }
}

#[test]
fn each_privilege_is_refused_by_name_until_it_is_allowed_to_that_project() {
    let specs = [
        json!({"privileged": true}),
        json!({"docker": true}),
        json!({"volumes": [{"instance_path": "/a", "path": "/a"}]}),
        json!({"network": "host"}),
        json!({"runtime": "host"}),
    ];
    for (privilege, spec) in Privilege::ALL.into_iter().zip(specs) {
        let mut bench = shared();
        let refusal = bench.offer(1, "vision/ann", spec.clone()).unwrap_err();
        assert!(refusal.contains(&format!("`berth fleet allow fleet {privilege} --to project:vision`")), "{refusal}");
        bench.offer(2, "vision/admin", spec.clone()).unwrap();
        bench.change(
            "fleet",
            PolicyChange::Allow { privileges: vec![privilege], to: vec![Grantee::Project("vision".into())] },
        );
        bench.offer(3, "vision/ann", spec.clone()).unwrap();
        bench.offer(4, "speech/bob", spec).unwrap_err();
    }
}

#[test]
fn a_queued_run_follows_the_policy_and_stays_off_a_fleet_that_comes_later() {
    let (mut bench, privileges) = (shared(), vec![Privilege::Privileged]);
    let allow = PolicyChange::Allow { privileges: privileges.clone(), to: vec![Grantee::User("ann".into())] };
    bench.change("fleet", allow.clone());
    bench.offer(1, "speech/bob", gpus(1, 1)).unwrap();
    let waiting = bench.offer(2, "vision/ann", sized(1, json!({"privileged": true}))).unwrap();
    bench.change("fleet", PolicyChange::Deny { privileges, to: Vec::new() });
    bench.cluster.keep_fleet(Fleet::named("later", Default::default()));
    bench.cluster.insert_host(HostRecord::new(HostId(1), "host-1".into(), "later"), Contact::Lost);
    bench.report(1, inventory(1, 8, 1), vec![]);
    assert_eq!(bench.cluster.runs[&waiting].message(), "waiting for a fleet whose policy allows it");
    let local = bench.cluster.admit_local("own");
    bench.report(local.0, inventory(2, 8, 1), vec![]);
    assert_eq!(bench.cluster.runs[&waiting].status(), Status::Queued);
    bench.change("later", allow);
    assert_eq!(bench.cluster.runs[&waiting].status(), Status::Starting);
}

#[test]
fn a_project_sees_neither_anothers_runs_nor_a_fleet_that_is_not_shared_with_it() {
    let mut bench = shared();
    bench.offer(1, "speech/bob", sized(1, json!({"name": "secret-plan"}))).unwrap();
    let waiting = bench.offer(2, "vision/ann", gpus(1, 1)).unwrap();
    let seen = |bench: &Bench, user| {
        json!([bench.cluster.hosts_seen_by(user, bench.now), bench.cluster.explain(waiting, bench.now)]).to_string()
    };
    assert!(seen(&bench, "bob").contains("secret-plan") && !seen(&bench, "ann").contains("secret-plan"));
    bench.change("fleet", PolicyChange::Share(Some(["speech".into()].into())));
    assert!(!seen(&bench, "ann").contains("host-0"));
    assert!(
        bench.offer(3, "vision/admin", json!({})).unwrap_err().contains("no fleet is shared with the project vision")
    );
}

#[test]
fn neither_a_grant_nor_a_run_passes_to_a_later_user_of_the_same_name() {
    let mut bench = shared();
    bench.change(
        "fleet",
        PolicyChange::Allow { privileges: vec![Privilege::HostJobs], to: vec![Grantee::User("ann".into())] },
    );
    let old = bench.offer(2, "vision/ann", json!({})).unwrap();
    bench.cluster.delete_user("ann").unwrap();
    bench.now.0 += 1;
    assert!(bench.cluster.create_user(NewUser { name: "ann".into(), ..NewUser::default() }, None, bench.now).is_err());
    let old = bench.cluster.runs.remove(&old).unwrap();
    bench.cluster.create_user(NewUser { name: "ann".into(), ..NewUser::default() }, None, bench.now).unwrap();
    assert_eq!(bench.cluster.people().role("ann", "vision"), None);
    assert!(!bench.cluster.people().owns("ann", &old));
    bench.offer(1, "vision/ann", json!({"runtime": "host"})).unwrap_err();
}

#[test]
fn a_sign_on_goes_by_subject_then_by_address_and_never_by_name() {
    let mut bench = shared();
    bench
        .cluster
        .create_user(
            NewUser { name: "cy".into(), email: Some("c@lab.example".into()), ..NewUser::default() },
            None,
            bench.now,
        )
        .unwrap();
    let mut count = 0;
    let mut sign_on = |subject: &str, email: &str, may_join| {
        count += 1;
        let token = AccessToken {
            name: format!("login-{count}"),
            hash: count.to_string(),
            created_at: bench.now,
            expires_at: None,
        };
        let identity = Identity { subject: ("issuer".into(), subject.into()), email: Some(email.into()), may_join };
        bench.cluster.sign_on(identity, token).ok().map(|token| token.user)
    };
    assert_eq!(sign_on("1", "C@lab.example", false).unwrap(), "cy");
    assert!((0..150).all(|_| sign_on("1", "moved@lab.example", false).unwrap() == "cy"));
    assert_eq!([sign_on("2", "c@lab.example", true), sign_on("3", "d@lab.example", false)], [None, None]);
    assert_eq!(sign_on("4", "ann@lab.example", true).unwrap(), "ann-2");
}
