//! The git commands that turn an item of `repos` into files. The caller runs them, in an empty folder.

use std::ffi::OsStr;

/// A credential helper that reads the token from its environment, where no list of processes shows it.
pub const TOKEN_HELPER: &str = r#"!f() { echo username=oauth2; echo "password=$BERTH_GIT_TOKEN"; }; f"#;

/// `revision` is a branch, a tag or a commit. Submodules come too. `git` takes arguments, and fails with what git said.
pub fn check_out(url: &OsStr, revision: &str, git: impl Fn(&[&OsStr]) -> Result<(), String>) -> Result<(), String> {
    if revision.starts_with(['-', '+']) || revision.contains(':') {
        return Err("that is not a branch or a commit".into());
    }
    let run = |arguments: &[&str]| git(&arguments.iter().map(OsStr::new).collect::<Vec<_>>());
    run(&["init", "-q"])?;
    git(&["remote".as_ref(), "add".as_ref(), "--".as_ref(), "origin".as_ref(), url])?;
    if run(&["fetch", "-q", "--depth", "1", "origin", revision]).is_ok() {
        run(&["checkout", "-q", "FETCH_HEAD"])?;
    } else {
        // A short hash cannot be asked for, and some servers give no shallow history.
        run(&[
            "fetch",
            "-q",
            "--tags",
            "origin",
            "+HEAD:refs/remotes/origin/HEAD",
            "+refs/heads/*:refs/remotes/origin/*",
        ])
        .or_else(|_| run(&["fetch", "-q", "--tags", "origin"]))?;
        let checkout = |revision: &str| run(&["checkout", "-q", "--detach", &format!("{revision}^{{commit}}")]);
        checkout(&format!("origin/{revision}"))
            .or_else(|_| checkout(revision))
            .map_err(|_| "it has no such branch or commit")?;
    }
    run(&["submodule", "-q", "update", "--init", "--recursive"])
}
