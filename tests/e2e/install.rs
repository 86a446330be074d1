//! `cargo install` gives a Berth that works from anywhere. These build the debug profile, and `packages` the release one.

mod docker {
    use std::{path::Path, time::Duration};

    use crate::{
        daemons::is_dynamic,
        support::{
            Berth,
            docker::busybox,
            process::{Running, builder, tool},
        },
    };

    const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

    fn install_and_run(source: &[&str]) {
        let mut berth = Berth::new();
        let (root, target) =
            (berth.scratch.path().join("installed"), Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap());
        let mut cargo = builder(env!("CARGO"));
        cargo
            .args(["install", "--locked", "--debug"])
            .args(source)
            .arg("--root")
            .arg(&root)
            .arg("--target-dir")
            .arg(target);
        Running::start(cargo).finish_within(Duration::from_secs(1800)).exits(0);
        berth.program = root.join("bin/berth");
        assert!(!is_dynamic(&root.join("bin/berth-runner")));
        assert_eq!(berth.run(&["run", "--image", busybox(), "sh", "-c", "echo hi; exit 3"]).exits(3).text(), "hi\n");
    }

    #[test]
    fn from_the_checkout() {
        install_and_run(&["--path", CHECKOUT]);
    }

    /// Of the files as they are now, committed or not.
    #[test]
    fn from_a_git_url() {
        let repository = concat!(env!("CARGO_TARGET_TMPDIR"), "/repository.git");
        let _ = std::fs::remove_dir_all(repository);
        tool("git", &["init", "-q", "--bare", repository]);
        let git = [
            "--git-dir",
            repository,
            "--work-tree",
            CHECKOUT,
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
        ];
        tool("git", &[&git[..], &["add", "-A"]].concat());
        tool("git", &[&git[..], &["commit", "-q", "--no-gpg-sign", "-m", "The files under test"]].concat());
        install_and_run(&["--git", &format!("file://{repository}"), "berth"]);
    }
}
