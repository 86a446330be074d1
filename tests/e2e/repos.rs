//! `repos`, from a folder and from Git servers on loopback.

mod docker {
    use std::{fs, net::TcpStream, path::Path, process::Command};

    use serde_json::json;

    use crate::{
        files::write,
        support::{
            Berth,
            Runtime::Docker,
            free_port,
            process::{Running, tool, until},
        },
    };

    fn git(folder: &Path, arguments: &[&str]) -> String {
        let setup = [
            "-C",
            folder.to_str().unwrap(),
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "-c",
            "commit.gpgsign=false",
        ];
        tool("git", &[&setup[..], arguments].concat()).trim().into()
    }

    /// `main` has two commits and `side` a third. Gives the first.
    fn make_repo(folder: &Path) -> String {
        write(folder, &[("version", "first\n"), (".gitignore", "*.bin\n"), ("forced.bin", "")]);
        git(folder, &["init", "-q", "-b", "main"]);
        git(folder, &["add", "-f", "."]);
        git(folder, &["commit", "-qm", "first"]);
        let first = git(folder, &["rev-parse", "HEAD"]);
        for (branch, version) in [("main", "second\n"), ("side", "third\n")] {
            git(folder, &["checkout", "-qB", branch]);
            write(folder, &[("version", version)]);
            git(folder, &["commit", "-qam", version]);
        }
        git(folder, &["checkout", "-q", "main"]);
        git(folder, &["update-server-info"]);
        first
    }

    fn serve(program: &str, arguments: &[&str], port: u16) -> Running {
        let mut command = Command::new(program);
        command.args(arguments);
        let server = Running::start(command);
        until("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        server
    }

    #[test]
    fn a_folder_comes_with_its_uncommitted_changes_into_an_image_with_no_git() {
        let (berth, repos) = (Berth::new(), json!({"repos": ["repo"]}));
        make_repo(&berth.out.join("repo"));
        write(&berth.out.join("repo"), &[("version", "edited\n"), ("new", ""), ("ignored.bin", "")]);
        let listed = berth.attach(Docker, "a", "pwd; ls -A; cat version", repos).finish().exits(0).text();
        assert_eq!(
            listed.split_whitespace().collect::<Vec<_>>(),
            ["/workspace", ".gitignore", "forced.bin", "new", "version", "edited"]
        );
        berth.attach(Docker, "b", "true", json!({"repos": ["repo:/bin"]})).finish().exits(125).says("it is not empty");
        berth
            .attach(
                Docker,
                "c",
                "[ ! -e /bin/new ]",
                json!({"repos": [{"local_path": "repo", "path": "/bin", "if_exists": "skip"}]}),
            )
            .finish()
            .exits(0);
    }

    #[test]
    fn dstacks_variables_name_the_working_folder_and_the_first_repo() {
        let (berth, script) = (Berth::new(), "echo $DSTACK_WORKING_DIR ${DSTACK_REPO_DIR-none}");
        make_repo(&berth.out.join("repo"));
        let cases = [
            (json!({"repos": ["repo:../code", "repo:/other"], "working_dir": "/a/b"}), "/a/b /a/code\n"),
            (json!({"files": ["repo:data"]}), "/workspace none\n"),
        ];
        for (keys, expected) in cases {
            assert_eq!(berth.attach(Docker, "a", script, keys).finish().exits(0).text(), expected);
        }
    }

    #[test]
    fn a_url_gives_its_branch_or_commit() {
        let (berth, port) = (Berth::new(), free_port());
        let first = make_repo(&berth.out.join("repo"));
        let daemon = format!("{}/git-daemon", tool("git", &["--exec-path"]).trim());
        let _server = serve(
            &daemon,
            &[
                "--listen=127.0.0.1",
                &format!("--port={port}"),
                "--export-all",
                &format!("--base-path={}", berth.out.display()),
            ],
            port,
        );
        let url = format!("git://127.0.0.1:{port}/repo");
        let cases = [
            (json!(format!("{url}:.")), "second\n"),
            (json!({"url": url, "branch": "side"}), "third\n"),
            (json!({"url": url, "hash": &first[..9]}), "first\n"),
        ];
        for (repo, version) in cases {
            assert_eq!(
                berth.attach(Docker, "a", "cat version", json!({"repos": [repo]})).finish().exits(0).text(),
                version
            );
        }
        berth
            .attach(Docker, "a", "true", json!({"repos": [{"url": url, "branch": "none"}]}))
            .finish()
            .exits(2)
            .says("no such branch or commit");
    }

    #[test]
    fn a_private_repo_takes_a_token_that_goes_no_further() {
        let (berth, port) = (Berth::new(), free_port());
        make_repo(&berth.out.join("repo"));
        let settings = berth.out.join("httpd.conf");
        fs::write(&settings, "/:oauth2:a-token-of-mine\n").unwrap();
        let arguments = [
            "httpd",
            "-f",
            "-p",
            &format!("127.0.0.1:{port}"),
            "-h",
            berth.out.to_str().unwrap(),
            "-c",
            settings.to_str().unwrap(),
        ];
        let _server = serve("/bin/busybox", &arguments, port);
        let file = berth.task(
            Docker,
            "a",
            "cat version; ! grep -r token-of .",
            json!({"repos": [format!("http://127.0.0.1:{port}/repo/.git")]}),
        );
        berth.run(&["apply", "-y", "-f", &file]).exits(2).says("cannot fetch").says("--token");
        assert_eq!(berth.ok(&["apply", "-y", "-f", &file, "--token", "a-token-of-mine"]), "second\n");
        assert!(!berth.ok(&["get", "a", "--json"]).contains("token-of-mine"));
    }
}
