//! The `berth` command. It talks to a coordinator through the public API only, and starts one in
//! the background when it is given none.
//!
//! A job's output, and what a command was asked to show, go to stdout. All else goes to stderr.

mod attach;
mod client;
mod commands;
mod embedded;
mod failure;
mod follow;
mod inside;
mod logins;
mod onboard;
mod service;
mod session;
mod sign_on;
mod table;
mod terminal;
mod tour;
mod upload;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::{
    commands::{
        apply, backend, check, cp, dashboard, delete, doctor, event, exec, fleet, gateway, get, import, login, logs,
        metrics, offer, project, ps, rerun, rollback, run, secret, server, simulate, stop, token, usage, user, volume,
        wait, why,
    },
    failure::{Failure, Result},
};

/// Queues and runs jobs on GPU machines, and loses no result.
#[derive(Parser)]
#[command(name = "berth", version, after_help = ENVIRONMENT)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// The project [default: BERTH_PROJECT, or that of `berth login`, or main]
    #[arg(long, global = true, value_name = "NAME")]
    project: Option<String>,
}

const ENVIRONMENT: &str = "Environment:
  BERTH_HOME     Settings and state of the embedded coordinator [default: ~/.berth]
  BERTH_SERVER   The URL of a coordinator to use in its place, with BERTH_TOKEN
  BERTH_PROJECT  The project [default: main]";

#[derive(Subcommand)]
enum Command {
    /// Run one command, in a container or on the host
    Run(Box<run::Arguments>),
    /// Show the plan for a file, and run it
    Apply(Box<apply::Arguments>),
    /// Read a file with no server, and print it normalized
    Check(check::Arguments),
    /// List runs
    Ps(ps::Arguments),
    /// Show one run, with its attempts and history
    Get(get::Arguments),
    /// Print a run's output
    Logs(logs::Arguments),
    /// Wait for runs to finish, and exit with the first code that is not 0
    Wait(wait::Arguments),
    /// Stop runs, with their stop signal and grace period
    Stop(stop::Arguments),
    /// Submit a run again; of an array, the items that did not succeed
    Rerun(rerun::Arguments),
    /// Return a service to the version before
    Rollback(rollback::Arguments),
    /// Delete finished runs and their logs
    Delete(delete::Arguments),
    /// Explain why a run waits, or how it ended
    Why(why::Arguments),
    /// Show a run's use of CPU, memory and GPUs over time
    Metrics(metrics::Arguments),
    /// Open the dashboard in a browser, signed in
    Dashboard(dashboard::Arguments),
    /// Run a command, or a shell, inside a running job
    Exec(exec::Arguments),
    /// Forward a job's ports, and make `ssh RUN` work
    Attach(commands::attach::Arguments),
    #[command(hide = true)]
    SshProxy(commands::attach::ProxyArguments),
    /// Copy files into a running job and out of it, or fetch what a run left in $BERTH_OUTPUT_DIR
    Cp(cp::Arguments),
    /// List, set and delete secrets
    Secret(secret::Arguments),
    /// List, create and delete named volumes
    Volume(volume::Arguments),
    /// Print the JSON Schema of files, for editors
    Schema {
        /// Print the key reference in its place
        #[arg(long)]
        markdown: bool,
    },
    /// List hosts and their GPUs, let hosts join, drain or remove them, and set policy
    Fleet(fleet::Arguments),
    /// List what can be rented, cheapest first
    Offer(Box<offer::Arguments>),
    /// List the clouds and clusters that are rented from, with what is wrong with each
    Backend(backend::Arguments),
    /// List and delete gateways
    Gateway(gateway::Arguments),
    /// Use a coordinator elsewhere from now on, by single sign-on or a token
    Login(login::Arguments),
    /// Forget that coordinator and its token
    Logout,
    /// List, create, change and delete users
    User(user::Arguments),
    /// List and create projects, and give users roles in them
    Project(project::Arguments),
    /// List, make and revoke tokens
    Token(token::Arguments),
    /// Show who did what, and each change of state
    #[command(alias = "events")]
    Event(event::Arguments),
    /// Show GPU-hours by project and user
    Usage(usage::Arguments),
    /// Bring projects and fleets over from dstack
    Import(import::Arguments),
    /// Try the scheduler on a trace, with no server
    Simulate(simulate::Arguments),
    /// Run the coordinator in the foreground, describe it, or stop it
    Server(server::Arguments),
    /// Check that jobs can run, and say what to mend
    Doctor(doctor::Arguments),
    /// Print a shell's completion script
    Completion { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    if let Some(answered) = onboard::act_as_askpass() {
        return answered;
    }
    let Arguments { command, project } = Arguments::parse();
    project.map(|project| session::PROJECT_FLAG.set(project));
    let mut builder = match &command {
        Command::Server(arguments) if arguments.serves() => berth_server::runtime(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let finished = builder.enable_all().build().map_err(Failure::from).and_then(|runtime| {
        let finished = runtime.block_on(dispatch(command));
        // A prompt that was left unanswered still has a thread reading the terminal.
        runtime.shutdown_background();
        finished
    });
    ExitCode::from(finished.unwrap_or_else(|failure| failure.report()))
}

/// Gives the exit code.
async fn dispatch(command: Command) -> Result<u8> {
    let done = match command {
        Command::Run(arguments) => return run::run(*arguments).await,
        Command::Apply(arguments) => return apply::run(*arguments).await,
        Command::Wait(arguments) => return wait::run(arguments).await,
        Command::Rerun(arguments) => return rerun::run(arguments).await,
        Command::Rollback(arguments) => return rollback::run(arguments).await,
        Command::Exec(arguments) => return exec::run(arguments).await,
        Command::Attach(arguments) => return commands::attach::run(arguments).await,
        Command::SshProxy(arguments) => commands::attach::proxy(arguments).await,
        Command::Login(arguments) => login::run(arguments).await,
        Command::Logout => login::log_out().await,
        Command::User(arguments) => user::run(arguments).await,
        Command::Project(arguments) => project::run(arguments).await,
        Command::Token(arguments) => token::run(arguments).await,
        Command::Event(arguments) => event::run(arguments).await,
        Command::Usage(arguments) => usage::run(arguments).await,
        Command::Import(arguments) => import::run(arguments).await,
        Command::Simulate(arguments) => simulate::run(arguments),
        Command::Check(arguments) => check::run(&arguments),
        Command::Ps(arguments) => ps::run(arguments).await,
        Command::Get(arguments) => get::run(arguments).await,
        Command::Logs(arguments) => logs::run(arguments).await,
        Command::Stop(arguments) => stop::run(arguments).await,
        Command::Delete(arguments) => delete::run(arguments).await,
        Command::Why(arguments) => why::run(arguments).await,
        Command::Metrics(arguments) => metrics::run(arguments).await,
        Command::Dashboard(arguments) => dashboard::run(arguments).await,
        Command::Cp(arguments) => cp::run(arguments).await,
        Command::Secret(arguments) => secret::run(arguments).await,
        Command::Volume(arguments) => volume::run(arguments).await,
        Command::Schema { markdown: true } => terminal::write_out(berth_config::reference().as_bytes()),
        Command::Schema { markdown: false } => terminal::print_json(&berth_config::schema()),
        Command::Gateway(arguments) => gateway::run(arguments).await,
        Command::Offer(arguments) => offer::run(*arguments).await,
        Command::Backend(arguments) => backend::run(arguments).await,
        Command::Fleet(arguments) => fleet::run(arguments).await,
        Command::Server(arguments) => server::run(arguments).await,
        Command::Doctor(arguments) => doctor::run(arguments).await,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "berth", &mut script);
            terminal::write_out(&script)
        }
    };
    done.map(|()| 0)
}
