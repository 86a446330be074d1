//! `berth user`

use berth_protocol::account::{NewUser, Role, UserChange, UserView};

use super::account_flags::{OrOff, or_off, quota, show_quota, show_roles};
use crate::{
    client::{Call, segment},
    failure::Result,
    session::{self, Session},
    table::{self, cell, or_dash},
    terminal,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List those with whom you share a project, which is the default
    List,
    /// Create one and print their token. With --role or --project, they are a member of that project
    #[command(alias = "add")]
    Create {
        name: String,
        /// In the project: viewer, user or manager [default: user]. admin is always of the whole coordinator
        #[arg(long)]
        role: Option<Role>,
        /// A role in every project
        #[arg(long, value_name = "ROLE")]
        global_role: Option<Role>,
        /// They sign on with this address, and get no token
        #[arg(long, value_name = "ADDRESS")]
        email: Option<String>,
        /// How long the token lasts, or never [default: 90d]
        #[arg(long, value_name = "DURATION", value_parser = berth_config::shorthand::lifetime, conflicts_with = "email")]
        expires_in: Option<u64>,
        /// How many GPUs their runs may hold at once, unless they are preemptible
        #[arg(long, value_name = "GPUS", value_parser = quota, default_value = "off")]
        gpu_quota: OrOff<f64>,
    },
    /// Change one. Runs that have started go on
    #[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
    Set {
        name: String,
        /// A number of GPUs, or off
        #[arg(long, value_name = "GPUS", value_parser = quota, group = "change")]
        gpu_quota: Option<OrOff<f64>>,
        /// Their role in every project, or off
        #[arg(long, value_name = "ROLE", value_parser = or_off::<Role>, group = "change")]
        global_role: Option<OrOff<Role>>,
        /// The address with which they sign on, or off
        #[arg(long, value_name = "ADDRESS", value_parser = or_off::<String>, group = "change")]
        email: Option<OrOff<String>>,
    },
    /// Delete one, with their tokens and roles. Their runs go on
    Delete {
        name: String,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
}

pub async fn run(Arguments { action, json }: Arguments) -> Result<()> {
    let (mut session, path) = (Session::open().await?, |name: &str| format!("/users/{}", segment(name)));
    let user: UserView = match action.unwrap_or(Action::List) {
        Action::List => return list(&session.call::<Vec<_>>(&Call::get("/users")).await?, json),
        Action::Create { name, role, global_role, email, expires_in, gpu_quota } => {
            if role == Some(Role::Admin) && session::PROJECT_FLAG.get().is_some() {
                return Err(crate::failure::Failure::usage(
                    "an admin is one of the whole coordinator, and a project's highest role is manager",
                )
                .advise("pass --role manager, or --global-role admin"));
            }
            let global_role = global_role.max(role.filter(|role| *role == Role::Admin));
            let role = role.or(session::PROJECT_FLAG.get().map(|_| Role::User)).filter(|role| *role != Role::Admin);
            let projects = role.map(|role| (session.project.clone(), role)).into_iter().collect();
            let new = NewUser { name, gpu_quota: gpu_quota.0, global_role, projects, email, expires_in };
            let user = session.call(&Call::post("/users".into(), &new)).await?;
            describe(&user);
            user
        }
        Action::Set { name, gpu_quota, global_role, email } => {
            let change = UserChange {
                gpu_quota: gpu_quota.map(|it| it.0),
                global_role: global_role.map(|it| it.0),
                email: email.map(|it| it.0),
            };
            let user = session.call(&Call::put(path(&name), &change)).await?;
            describe(&user);
            user
        }
        Action::Delete { name, yes } => {
            terminal::confirm(&format!("Delete the user {name} and their tokens?"), yes).await?;
            let user = session.call(&Call::delete(path(&name))).await?;
            terminal::say(format_args!("deleted {name}; any runs of theirs go on until a manager stops them"));
            user
        }
    };
    if json { terminal::print_json(&user) } else { user.token.map_or(Ok(()), |token| terminal::print(token.0)) }
}

fn describe(user: &UserView) {
    let roles = user.global_role.iter().map(|role| format!("{role} in every project"));
    let roles: Vec<_> =
        roles.chain(user.projects.iter().map(|(project, role)| format!("{role} in {project}"))).collect();
    let shown = if roles.is_empty() { "in no project".into() } else { roles.join(", ") };
    terminal::say(format_args!("{} is {shown}, and has {}", user.name, show_quota(user.gpu_quota)));
    roles
        .is_empty()
        .then(|| terminal::hint(format_args!("`berth project grant PROJECT {}` lets them work", user.name)));
    user.token.as_ref().inspect(|_| terminal::say("this token is for their `berth login`, and is not shown again"));
}

fn list(users: &[UserView], json: bool) -> Result<()> {
    if json {
        return terminal::print_json(&users);
    }
    let row = |user: &UserView| {
        [
            cell(&user.name),
            or_dash(user.email.as_ref()),
            or_dash(user.global_role),
            cell(user.gpus_held),
            or_dash(user.gpu_quota),
            show_roles(&user.projects),
        ]
    };
    terminal::print(table::render(
        ["NAME", "EMAIL", "GLOBAL ROLE", "GPUS HELD", "GPU QUOTA", "PROJECTS"],
        users.iter().map(row),
    ))
}
