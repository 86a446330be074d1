//! Gateways, on loopback and on test hosts.

use std::fs;

use serde_json::json;

use crate::support::{
    Berth, Daemon, free_port,
    joined::Joined,
    process::{Running, until},
    service::{DOMAIN, fetch, under_load},
};

#[test]
fn it_reaches_another_host_directly_and_serves_on_without_the_coordinator() {
    let berth = Berth::with_settings("local_host: false");
    let (mut edge, mut worker) = (Joined::join(&berth, "front", "edge"), Joined::join(&berth, "gpus", "worker"));
    berth.apply_service("app", json!({"gateway": true})).exits(2).says("there is no default gateway");
    berth.apply_gateway(json!({})).exits(2).says("needs a `host`");
    berth.apply_gateway(json!({"host": "edge"})).exits(0);
    for (verb, name) in [("remove", "edge"), ("delete", "front")] {
        berth.run(&["fleet", verb, "-y", name]).exits(2).says("the gateway edge runs on edge");
    }
    let keys = |version: &str| json!({"fleets": ["gpus"], "auth": true, "model": "m", "resources": {"cpu": 0.1}, "env": {"VERSION": version}});
    let (url, token) = (berth.serve("app", keys("1")), format!("Authorization: Bearer {}", berth.token()));
    assert!(url.starts_with(&format!("http://app.{DOMAIN}:")), "{url}");
    until("the gateway knows the way", || {
        fs::read_to_string(edge.state.join("serving/duties.json")).is_ok_and(|text| text.contains("ticket"))
    });
    assert_eq!([fetch(&url, &[]).status, fetch(&url.replace("app.", "other."), &[]).status], [401, 404]);
    assert_eq!(
        fetch(&format!("{}models", url.replace("app.", "gateway.")), &["-H", &token]).json()["data"][0]["id"],
        "m"
    );

    berth.kill(Daemon::Coordinator);
    for host in [&mut edge, &mut worker] {
        host.cut();
        host.start(&["--allow-host-jobs", "--cpus=1"]);
        until("it serves again", || fetch(&url, &["-H", &token]).status == 200);
    }
    [&edge, &worker].into_iter().for_each(Joined::mend);
    ["edge", "worker"].into_iter().for_each(|name| berth.await_host(name, "ready"));
    let mut open = keys("1");
    open["auth"] = false.into();
    berth.serve("app", open.clone());
    until("it is open", || fetch(&url, &[]).status == 200);
    open["env"]["VERSION"] = "2".into();
    under_load(&url, || drop(berth.serve("app", open)));
    assert_eq!(fetch(&url, &[]).json()["version"], "2");

    berth.ok(&["gateway", "delete", "-y", "edge"]);
    assert_eq!(fetch(berth.get("app")["url"].as_str().unwrap(), &[]).status, 200);
    until("its port is shut", || fetch(&url, &[]).status == 0);
}

#[test]
fn it_shows_the_admins_certificate_and_wakes_a_service() {
    let berth = Berth::new();
    let [ours, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed([format!("*.{DOMAIN}")]).unwrap());
    for (name, pem) in [
        ("chain.pem", ours.cert.pem()),
        ("key.pem", ours.signing_key.serialize_pem()),
        ("other.pem", other.signing_key.serialize_pem()),
    ] {
        fs::write(berth.out.join(name), pem).unwrap();
    }
    let (plain, taken) = (free_port(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let apply = |key: &str, port: u16| {
        berth.apply_gateway(
            json!({"http_port": port, "certificate": {"type": "file", "chain": "chain.pem", "key": key}}),
        )
    };
    let own = json!({"type": "file", "chain": "chain.pem", "key": "key.pem"});
    berth.apply_gateway(json!({"domain": "other.test", "certificate": own})).exits(2).says("no name under other.test");
    apply("other.pem", plain).exits(2).says("the key does not fit");
    apply("key.pem", taken.local_addr().unwrap().port()).exits(125).says("cannot listen on port");
    apply("key.pem", plain).exits(0);
    let url =
        berth.serve("app", json!({"gateway": "edge", "replicas": "0..1", "scaling": {"metric": "rps", "target": 5}}));
    let chain = berth.out.join("chain.pem").display().to_string();
    until("it has the route", || {
        fetch(&format!("http://app.{DOMAIN}:{plain}/"), &[]).head.contains(&format!("location: {url}"))
    });
    for (flags, via) in [(&["--http2"][..], "2 berth"), (&["--http1.1", "--tls-max", "1.2"], "1.1 berth")] {
        let headers = fetch(&url, &[flags, &["--cacert", &chain]].concat()).json()["headers"].take();
        assert_eq!([&headers["via"], &headers["x-forwarded-proto"]], [via, "https"]);
    }
    berth.run(&["gateway", "delete", "-y", "edge"]).exits(2).says("edge is the `gateway` of app");
    berth.script("! grep -rlF $(sed -n 2p key.pem) $BERTH_HOME/coordinator").finish().exits(0);
}

mod pebble {
    use super::*;

    #[test]
    fn a_certificate_is_issued_and_renewed() {
        let berth = Berth::new();
        let ([api, management, dns, dns_management, plain], path) =
            ([(); 5].map(|()| free_port()), |name: &str| berth.out.join(name).display().to_string());
        let own = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let settings = json!({"pebble": {
            "listenAddress": format!("127.0.0.1:{api}"), "managementListenAddress": format!("127.0.0.1:{management}"),
            "certificate": path("ca.pem"), "privateKey": path("ca.key"), "httpPort": plain, "tlsPort": free_port(), "certificateValidityPeriod": 12,
        }});
        for (name, text) in [
            ("ca.pem", own.cert.pem()),
            ("ca.key", own.signing_key.serialize_pem()),
            ("pebble.json", settings.to_string()),
        ] {
            fs::write(path(name), text).unwrap();
        }
        let start = |script: String| -> Running { berth.script(&format!("exec {script}")) };
        let _dns = start(format!(
            "pebble-challtestsrv -dns01 127.0.0.1:{dns} -management 127.0.0.1:{dns_management} -defaultIPv6 '' -http01 '' -https01 '' -tlsalpn01 ''"
        ));
        let _pebble = start(format!(
            "env PEBBLE_VA_NOSLEEP=1 PEBBLE_WFE_NONCEREJECT=0 pebble -config pebble.json -dnsserver 127.0.0.1:{dns}"
        ));
        let ask = |port, page| fetch(&format!("https://localhost:{port}/{page}"), &["--cacert", &path("ca.pem")]);
        until("pebble is up", || ask(api, "dir").status == 200 && ask(management, "roots/0").status == 200);
        fs::write(path("root.pem"), ask(management, "roots/0").body).unwrap();

        let certificate = json!({"type": "acme", "directory": format!("https://localhost:{api}/dir"), "ca": "ca.pem"});
        berth.apply_gateway(json!({"http_port": plain, "certificate": certificate})).exits(0);
        let url = berth.serve("app", json!({}));
        let mut expiries = std::collections::BTreeSet::new();
        until("it has been renewed", || {
            let gateway = berth.json(&["gateway"])[0].take();
            assert_eq!(gateway["problems"], json!([]));
            expiries.extend(gateway["certificates"].get(format!("app.{DOMAIN}")).map(ToString::to_string));
            expiries.len() == 2
        });
        assert_eq!(fetch(&url, &["--cacert", &path("root.pem")]).status, 200);
    }
}

mod hosts {
    use super::*;
    use crate::support::{Runtime::Docker, lab::Lab};

    #[test]
    fn an_installed_shim_serves_port_80_and_goes_by_the_link_where_it_must() {
        let lab = Lab::new();
        let ([edge, worker], berth) = (lab.hosts(), &lab.berth);
        lab.apply(json!([edge.ip, worker.ip]), json!({})).exits(0);
        let name = |ip: &str| {
            berth.json(&["fleet"]).as_array().unwrap().iter().find(|host| host["internal_ip"] == ip).unwrap()["name"]
                .as_str()
                .unwrap()
                .to_owned()
        };
        berth.ok(&["fleet", "drain", &name(&edge.ip)]);
        edge.run(&format!("ip route add prohibit {}", worker.ip));
        berth.apply_gateway(json!({"host": name(&edge.ip), "listen": edge.ip, "http_port": 80})).exits(0);
        let script = "echo served >/dev/shm/index.html; exec httpd -f -p 80 -h /dev/shm";
        berth.submit(Docker, "app", script, lab.task(Docker, json!({"type": "service", "port": 80, "auth": false})));
        berth.ok(&["wait", "--ready", "app"]);
        let get = || {
            berth
                .script(&format!("curl -qs --noproxy '*' -m 20 -H 'Host: app.{DOMAIN}' http://{}/", edge.ip))
                .finish()
                .text()
        };
        until("it is served by the link", || get() == "served\n");
        until("the gateway knows the direct way", || {
            edge.run("cat /var/lib/berth-shim/serving/duties.json").contains("ticket")
        });
        edge.run(&format!("ip route del prohibit {}", worker.ip));
        berth.kill(Daemon::Coordinator);
        assert_eq!(get(), "served\n");
    }
}
