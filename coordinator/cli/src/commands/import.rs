//! `berth import dstack`. It changes nothing of dstack's, touches no host and rents nothing.

mod files;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use berth_protocol::{
    account::{AccountSpec, ProjectView},
    daemon::{make_private_folder, write_private_file},
    fleet::FleetView,
    policy::{Policy, PolicyChange},
};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use self::files::{Project, items, text};
use crate::{
    client::{Call, Client, segment},
    embedded::Home,
    failure::{Failure, Result},
    session::{Session, variable},
    terminal,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// What to import from
    #[arg(value_parser = ["dstack"])]
    tool: String,
    /// The user's config, whose servers are asked for their fleets [default: ~/.dstack/config.yml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// [default: config.yml in DSTACK_SERVER_DIR, or in ~/.dstack/server]
    #[arg(long, value_name = "FILE")]
    server_config: Option<PathBuf>,
    /// For the files that it writes, which can hold credentials [default: imported/ in BERTH_HOME]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

struct Import {
    session: Session,
    out: PathBuf,
    /// The fleets that were given a name so far.
    names: BTreeSet<String>,
    left: Vec<String>,
}

/// Only a file that was not asked for may be missing.
fn read(given: Option<PathBuf>, default: PathBuf) -> Result<Value> {
    let path = given.as_ref().unwrap_or(&default);
    match std::fs::read(path) {
        Ok(bytes) => Ok(berth_config::read_any(&path.display().to_string(), &bytes)?),
        Err(error) if given.is_none() && error.kind() == std::io::ErrorKind::NotFound => Ok(Value::Null),
        Err(error) => Err(Failure::usage(format!("cannot read {}: {error}", path.display()))),
    }
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let dstack = std::env::home_dir().unwrap_or_default().join(".dstack");
    let server_folder = variable("DSTACK_SERVER_DIR").map_or_else(|| dstack.join("server"), PathBuf::from);
    let user = read(arguments.config, dstack.join("config.yml"))?;
    let server = read(arguments.server_config, server_folder.join("config.yml"))?;
    let projects = files::projects(&user, &server);
    if projects.is_empty() {
        return Err(Failure::usage(format!(
            "no config of dstack's names a project; they are looked for in {}",
            dstack.display()
        ))
        .advise("give their paths with --config and --server-config"));
    }
    let out = arguments.out.map_or_else(|| Home::find().map(|home| home.path.join("imported")), Ok)?;
    let mut import = Import { session: Session::open().await?, out, names: BTreeSet::new(), left: Vec::new() };
    let known: Vec<ProjectView> = import.session.call(&Call::get("/projects")).await?;
    for project in &projects {
        if known.iter().any(|it| it.name == project.name) {
            terminal::say(format_args!("project {} is there already", project.name));
        } else {
            let spec = AccountSpec { name: project.name.clone(), gpu_quota: None };
            if let Err(problem) = spec.validate() {
                import.left.push(format!("the project {} and all of it, since its {problem}", project.name));
                continue;
            }
            import.session.call::<IgnoredAny>(&Call::post("/projects".into(), &spec)).await?;
            terminal::say(format_args!("made the project {}", project.name));
        }
        import.ask_server(project).await?;
    }
    import.backends(&server)?;
    let settings = ["encryption", "default_permissions", "plugins"].into_iter().filter(|key| !server[key].is_null());
    import.left.extend(
        settings
            .map(|key| format!("`{key}` of the server's config; Berth has its own keys, roles and admission webhook")),
    );
    import.left.push("past runs and their logs".into());
    terminal::say("\nLeft behind:");
    import.left.iter().for_each(|line| terminal::say(format_args!("- {}", line.replace(char::is_control, " "))));
    Ok(())
}

impl Import {
    /// A file that is there may have been edited, so it stays.
    fn write(&self, name: &str, contents: &str) -> Result<PathBuf> {
        let path = self.out.join(name);
        let written = if path.exists() {
            Ok(())
        } else {
            make_private_folder(&self.out).and_then(|()| write_private_file(&path, contents.as_bytes()))
        };
        written.map_err(|error| {
            Failure::usage(format!("cannot write {}: {error}", path.display())).advise("choose a folder with --out")
        })?;
        Ok(path)
    }

    fn backends(&mut self, server: &Value) -> Result<()> {
        let (kept, others) = files::backends(server);
        if !kept.is_empty() {
            let names =
                kept.iter().map(|it| it["name"].as_str().unwrap_or(text(it, "type"))).collect::<Vec<_>>().join(", ");
            let path = self.write(
                "backends.yml",
                &berth_config::yaml_of([("backends".into(), kept.into())].into_iter().collect()),
            )?;
            self.left.push(format!(
                "the backends {names}: add {} to the coordinator's server.yml, and restart it",
                path.display()
            ));
        }
        self.left.extend(others.iter().map(|kind| format!("the backend {kind}, for which Berth has no provider")));
        Ok(())
    }

    /// Fleets are in neither config, only in the server's database.
    async fn ask_server(&mut self, project: &Project) -> Result<()> {
        let name = &project.name;
        let Some((url, token)) = &project.login else {
            self.left.push(format!(
                "the fleets of {name}, since the user's config has no token for it; `dstack project add` saves one"
            ));
            return Ok(());
        };
        let ask =
            async |path: String| Client::of_dstack(url, token)?.call::<Value>(&Call::post(path, &json!({}))).await;
        let list = async |kind: &str| ask(format!("/project/{}/{kind}/list", segment(name))).await;
        let fleets = match list("fleets").await {
            Ok(fleets) => fleets,
            Err(failure) => {
                let cause = if failure.kind == crate::failure::Kind::Unreachable {
                    "does not answer"
                } else {
                    "refused; check the token"
                };
                self.left.push(format!("the fleets of {name}, since {url} {cause}. Importing again is harmless"));
                return Ok(());
            }
        };
        for fleet in items(&fleets).filter(|fleet| fleet["spec"]["autocreated"] != true) {
            self.fleet(name, fleet).await?;
        }
        let members = ask(format!("/projects/{}/get", segment(name))).await.unwrap_or_default();
        let mut rest = vec![(
            "members",
            items(&members["members"]).map(|it| text(&it["user"], "username").to_owned()).collect::<Vec<_>>(),
            "berth user create",
        )];
        for (kind, command) in
            [("secrets", "berth secret set"), ("volumes", "berth apply"), ("gateways", "berth apply")]
        {
            rest.push((
                kind,
                items(&list(kind).await.unwrap_or_default()).map(|it| text(it, "name").into()).collect(),
                command,
            ));
        }
        for (kind, names, command) in rest.into_iter().filter(|(_, names, _)| !names.is_empty()) {
            self.left.push(format!("the {kind} of {name}: {}; `{command}` makes them", names.join(", ")));
        }
        Ok(())
    }

    async fn fleet(&mut self, project: &str, fleet: &Value) -> Result<()> {
        // dstack's fleets are each of one project, and Berth's share one set of names.
        let own = text(fleet, "name");
        let policies: Vec<Policy> = self.session.call(&Call::get("/policies")).await?;
        let is_anothers = policies.iter().any(|policy| policy.fleet == own && !policy.is_shared_with(project));
        let is_taken = is_anothers || self.names.contains(own) || own == berth_protocol::api::LOCAL_FLEET;
        let name = if is_taken { format!("{project}-{own}") } else { own.into() };

        self.names.insert(name.clone());
        let file = files::fleet_file(&fleet["spec"], &name);
        let path = self.write(&format!("{project}.{}.berth.yml", own.replace('/', "_")), &file)?;
        let apply = format!("`berth apply -f {}`", path.display());
        match self.create_fleet(project, &path, &file).await {
            Ok(Some(waiting)) => {
                self.left.push(format!("{waiting} of the fleet {name}: {apply}, once dstack has no job there"))
            }
            Ok(None) => {}
            Err(failure) => self.left.push(format!("the fleet {name}, since {failure}; mend that, and {apply}")),
        }
        Ok(())
    }

    /// Gives what only applying its file does.
    async fn create_fleet(&mut self, project: &str, path: &Path, file: &str) -> Result<Option<&'static str>> {
        let document = berth_config::read_documents(&path.display().to_string(), file.as_bytes())
            .map_err(|error| Failure::usage(error.brief()))?
            .remove(0);
        if let Some(unmet) = document.unmet.iter().find(|unmet| !unmet.is_hint) {
            return Err(Failure::usage(unmet.error.brief()));
        }
        let env = document.variables().into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        let berth_config::Fleet { mut spec, hosts, .. } = document.fleet(&env).map_err(Failure::usage)?;
        let (known, name): (Vec<FleetView>, _) = (self.session.call(&Call::get("/fleets")).await?, spec.name.clone());
        let mut waiting = (!hosts.is_empty()).then_some("the hosts");
        if let Some(nodes) = spec
            .renting
            .as_mut()
            .map(|renting| &mut renting.nodes)
            .filter(|nodes| nodes.min > 0 || nodes.target > Some(0))
        {
            (nodes.min, nodes.target, waiting) = (0, None, Some("the standing machines"));
        }
        if let Some(known) = known.iter().find(|it| it.name == name) {
            terminal::say(format_args!(
                "fleet {name} is there already, and stays as it is; dstack's is in {}",
                path.display()
            ));
            return Ok(waiting.filter(|_| known.hosts == 0));
        }
        self.session.call::<IgnoredAny>(&Call::post("/fleets".into(), &spec)).await?;
        let share = PolicyChange::Share(Some([project.into()].into()));
        self.session.call::<IgnoredAny>(&Call::post(format!("/fleets/{}/policy", segment(&name)), &share)).await?;
        terminal::say(format_args!("made the fleet {name}, for the project {project}"));
        Ok(waiting)
    }
}
