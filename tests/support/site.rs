//! Two coordinators on one PostgreSQL and one SeaweedFS, a host that knows both, and a client that does.

use std::{fs, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    Berth, free_port,
    joined::Joined,
    postgres::Postgres,
    process::{Running, until},
    service::{Answer, fetch},
};

pub struct ObjectStore {
    server: Option<Running>,
    folder: TempDir,
    ports: [u16; 8],
}

impl ObjectStore {
    pub fn start() -> Self {
        let mut store =
            Self { server: None, folder: tempfile::tempdir().unwrap(), ports: [(); 8].map(|()| free_port()) };
        let identity = json!({"name": "test", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin", "Read", "Write", "List"]});
        fs::write(store.folder.path().join("s3.json"), json!({"identities": [identity]}).to_string()).unwrap();
        store.resume();
        until("the bucket is made", || store.put("berth", &[]) == 200);
        // A small object would be kept before any volume is ready.
        until("it takes objects", || store.put("berth/first", &["-d", &"x".repeat(100_000)]) == 200);
        store
    }

    /// `body` is flags of curl.
    pub fn put(&self, path: &str, body: &[&str]) -> u16 {
        self.request(path, &[&["-X", "PUT", "-H", "Content-Type: text/plain"], body].concat()).status
    }

    /// Of the objects in one of the site's folders.
    pub fn count(&self, folder: &str) -> usize {
        let list = self.request(&format!("berth?prefix=site%2F{folder}"), &[]);
        assert_eq!(list.status, 200, "{}", list.body);
        list.body.matches("<Key>").count()
    }

    fn request(&self, path: &str, flags: &[&str]) -> Answer {
        let signed =
            ["--aws-sigv4", "aws:amz:us-east-1:s3", "-u", "key:secret", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"];
        fetch(&format!("http://127.0.0.1:{}/{path}", self.ports[0]), &[&signed, flags].concat())
    }

    pub fn resume(&mut self) {
        let ports = ["s3", "master", "volume", "filer"]
            .into_iter()
            .flat_map(|part| [format!("-{part}.port"), format!("-{part}.port.grpc")]);
        let mut weed = Command::new("weed");
        weed.args([
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.peers=none",
        ])
        .args(["-master.volumeSizeLimitMB=256", "-volume.max=64", "-volume.preStopSeconds=0"])
        .args([
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            "-s3.localSocket=s3.sock",
            "-filer.localSocket=filer.sock",
        ])
        .args(ports.zip(self.ports).map(|(flag, port)| format!("{flag}={port}")))
        .current_dir(self.folder.path());
        self.server = Some(Running::start(weed));
    }

    pub fn halt(&mut self) {
        self.server = None;
    }

    /// With keys, so that no cloud's metadata is asked for any.
    pub fn settings(&self) -> Value {
        let endpoint = format!("http://127.0.0.1:{}", self.ports[0]);
        json!({"url": "s3://berth/site", "options": {"endpoint": endpoint, "allow_http": true, "access_key_id": "key", "secret_access_key": "secret"}})
    }
}

/// In the order in which they must end.
pub struct Site {
    pub client: Berth,
    pub host: Joined,
    pub coordinators: [Berth; 2],
    pub database: Postgres,
    pub objects: ObjectStore,
}

impl Site {
    pub fn start() -> Self {
        let (database, objects, mut client) = (Postgres::start(), ObjectStore::start(), Berth::new());
        let join_ports = [free_port(), free_port()];
        let join_url = join_ports.map(|port| format!("https://127.0.0.1:{port}")).join(",");
        let coordinators = join_ports.map(|port| {
            let mut settings = json!({"database": database.url(), "storage": objects.settings(), "join_port": port, "join_url": join_url});
            settings["secrets_key"] = json!(client.scratch.path().join("key"));
            Berth::with_settings(&settings.to_string())
        });
        let statuses = coordinators.each_ref().map(|coordinator| coordinator.json(&["server", "status"]));
        client.set("BERTH_SERVER", statuses.each_ref().map(|status| status["tls_url"].as_str().unwrap()).join(","));
        client.set("BERTH_TOKEN", coordinators[1].token());
        let mut host = Joined::new(&coordinators[0], "box");
        host.url = join_url;
        host.start(&["--token", client.ok(&["fleet", "token", "lab"]).trim(), "--allow-host-jobs", "--cpus=4"]);
        client.await_host("box", "ready");
        Self { client, host, coordinators, database, objects }
    }

    pub fn leader(&self) -> &Berth {
        let address = self.database.query("SELECT api FROM lease");
        self.coordinators.iter().find(|coordinator| address.ends_with(&format!(":{}", coordinator.port()))).unwrap()
    }

    pub fn epoch(&self) -> String {
        self.database.query("SELECT epoch FROM store")
    }
}
