use serde_json::{Value, json};

use crate::{Task, read_documents, read_profile, shorthand};

fn json_of(bytes: &[u8]) -> Value {
    read_documents("a.yml", bytes).unwrap().remove(0).json
}

fn error_of(text: &str) -> String {
    let error = read_documents("a.yml", text.as_bytes()).unwrap_err();
    format!("{error}\nhint: {}", error.hint.as_deref().unwrap_or_default())
}

#[test]
fn values_are_read_as_typed_and_shown_in_dstacks_shapes() {
    let range = |min: Value, max: Value| json!({"min": min, "max": max});
    let cases = [
        ("env: {A: 022, B: 3.10, C: no, D: }", "/env", json!({"A": "022", "B": "3.10", "C": "no", "D": {"key": "D"}})),
        ("env: [A=, B=x=y]", "/env", json!({"A": "", "B": "x=y"})),
        (
            "resources: {cpu: 'arm:0.5..2'}",
            "/resources/cpu",
            json!({"arch": "arm", "count": range(json!(0.5), json!(2))}),
        ),
        ("resources: {memory: 512MiB .. 1T}", "/resources/memory", range(json!(0.5), json!(1024.0))),
        ("resources: {gpu: '2..:RTX 3090Ti, L4:24G'}", "/resources/gpu/name", json!(["RTX3090Ti", "L4"])),
        ("resources: {gpu: 3090Ti}", "/resources/gpu/count", range(json!(1), json!(null))),
        ("resources: {gpu: {count: {max: 4}}}", "/resources/gpu/count", range(json!(null), json!(4))),
        ("max_duration: 1h30m", "/max_duration", json!(5400)),
        ("max_duration: off", "/max_duration", json!("off")),
        ("retry: true", "/retry", json!(true)),
        ("retry: {max_attempts: 3}", "/retry/max_attempts", json!(3)),
        ("stop_signal: sigterm", "/stop_signal", json!("TERM")),
        (
            "volumes: ['/a:/b:ro']",
            "/volumes/0",
            json!({"instance_path": "/a", "path": "/b", "optional": false, "read_only": true}),
        ),
        ("env: {<<: [&a {A: 1, B: 1}, {B: 2, C: 2}, *a], A: 0}", "/env", json!({"A": "0", "B": "1", "C": "2"})),
    ];
    for (line, pointer, expected) in cases {
        let json = json_of(format!("type: task\nimage: a\n{line}").as_bytes());
        assert_eq!(json.pointer(pointer), Some(&expected), "{line}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let text = "type: task\ncommands:\n  - |\n    echo é\n    echo 二\n";
    let windows = format!("\u{feff}---\r\n{}", text.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [windows.as_bytes(), &utf16] {
        assert_eq!(json_of(bytes), json_of(text.as_bytes()));
    }
}

#[test]
fn a_typo_gets_its_place_its_line_and_the_nearest_key() {
    let expected =
        "a.yml:3:3: unknown key `resources.memroy`\n  3 |   memroy: 1GB\n    |   ^\nhint: did you mean `memory`?";
    assert_eq!(error_of("image: a\nresources:\n  memroy: 1GB\n"), expected);
}

#[test]
fn a_bad_file_is_refused_at_the_place_of_its_fault() {
    let bomb: String = (1..20).map(|n| format!("k{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9))).collect();
    let cases = [
        ("".into(), "1:1: the file is empty"),
        ("- a".into(), "1:1: the file must be a map"),
        ("type: fleet".into(), "1:1: `nodes` or `ssh_config` is needed"),
        ("type: fleet\nssh_config:\n  hosts: [-oProxyCommand=x]".into(), "3:3: the host name"),
        (
            "type: fleet\nssh_config:\n  hosts: [a]\n  network: 10.0.0.0".into(),
            "4:3: `ssh_config.network` is not valid",
        ),
        ("groups: [{commands: ['${{ groups[1].nodes[0].IP_ADDRESS }}']}]".into(), "`groups` has no node for"),
        ("name: a\nrnu: b".into(), "did you mean `run`?"),
        (
            "{name: a, image: i, after: b}\n---\n{name: b, image: i, after: [x, a]}".into(),
            "would wait for ever: a after b after a",
        ),
        ("image: a\nschedule: {cron: 0 9 * * 7}".into(), "weekdays are 0 for Monday to 6"),
        ("image: a\narray: {matrix: {A: []}}".into(), "`array` must have from 1 to"),
        ("image: a\nresources: {gpu: 1.5}".into(), "or part of one, such as `0.5`"),
        ("name: a".into(), "1:1: `commands` is needed"),
        ("image: a\nimage: b".into(), "2:1: duplicate key `image`"),
        ("image: a\nresources:\n\tcpu: 1".into(), "3:1: this line is indented with a tab"),
        ("image: a\nretry_policy: {}".into(), "use `retry` in its place"),
        ("run: a\nresources: {acelerators: L4}".into(), "did you mean `accelerators`?"),
        ("commands: ['echo ${{ secrets.a }}']".into(), "1:1: `commands` would show a secret"),
        ("image: ${{ evn.A }}".into(), "1:1: `image` uses `${{ evn.A }}`"),
        ("image: a\npriority: 101".into(), "2:11: `priority` must be a whole number from 0 to 100"),
        ("image: a\nresources: {gpu: 4..1}".into(), "2:18: `resources.gpu` is not valid: the lower bound"),
        ("commands:\n  - echo a: b".into(), "2:5: `commands` takes text here"),
        ("commands:\n  - ! test -f a".into(), "this value has a YAML tag"),
        ("image: a\0".into(), "1:9: the file holds a NUL byte"),
        ("- ".repeat(100_000), "nested past the limit"),
        (format!("k: &a0 a\n{bomb}"), "expand past the limit"),
    ];
    for (text, expected) in cases {
        assert!(error_of(&text).contains(expected), "{expected} is not in {}", error_of(&text));
    }
}

fn task_of(text: &str, env: &[(&str, &str)], args: &[&str]) -> Task {
    let document = read_documents("a.yml", text.as_bytes()).unwrap().remove(0);
    let from_file = document.variables().into_iter().filter_map(|(name, value)| Some((name, value?)));
    let env = from_file.chain(env.iter().map(|(name, value)| (name.to_string(), value.to_string()))).collect();
    document.task(&env, &args.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap()
}

#[test]
fn references_are_filled_in_and_values_stay_data() {
    let text = "image: a:${{ env.TAG }}\nenv: [TAG, 'B=${{ env.TAG }} ${{ secrets.b }}']\ncommands: ['go ${{ env.TAG }} ${{ run.args }}']";
    let spec = task_of(text, &[("TAG", "1")], &["a b", "$(c)"]).spec;
    assert_eq!((spec.image.unwrap().as_str(), spec.env["B"].as_str()), ("a:1", "1 ${{ secrets.b }}"));
    assert_eq!(spec.commands, ["go ${TAG} 'a b' '$(c)'"]);
    let quoted = "commands:\n- |\n  # it's\n  echo 'a=${{ env.A }}' \"it's ${{ env.A }}\" '$${{ b }}'";
    assert_eq!(
        task_of(quoted, &[("A", "1")], &[]).spec.commands,
        ["# it's\necho 'a='\"${A}\"'' \"it's ${A}\" '${{ b }}'\n"]
    );
    assert_eq!(task_of("entrypoint: sh -c\ncommands: [a b]", &[], &[]).spec.exec, ["sh", "-c", "a b"]);
}

#[test]
fn a_key_that_is_not_carried_out_is_a_hint_or_a_refusal() {
    let cases = [
        ("image: a\nnodes: 1\nports: []\nbackends: [aws, remote]", vec![]),
        ("image: a\nsingle_branch: true\ninstances: [a]", vec![("instances", false), ("single_branch", true)]),
        ("type: fleet\nnodes: 2\nregions: [a]", vec![]),
        (
            "type: volume\nname: a\nsize: 5\nauto_cleanup_duration: 1h",
            vec![("auto_cleanup_duration", false), ("size", true)],
        ),
        ("type: dev-environment\nports: [80]\nversion: a", vec![("version", true)]),
        ("resources: {accelerators: 'K80:0.5', disk_tier: best}", vec![("resources.disk_tier", true)]),
        ("resources: {any_of: [{ports: 80}, {cpus: 2}]}", vec![("resources.any_of.ports", true)]),
        ("resources: {any_of: [{ports: 80}]}", vec![("resources.any_of.ports", false)]),
        ("file_mounts: {/a: 's3://b', /c: {name: d, source: .}}", vec![("file_mounts./c", false)]),
        ("execution: parallel\n---\nrun: a", vec![("execution", false)]),
        ("lab: {user: a, hosts: [b, {ip: c}]}", vec![]),
    ];
    for (text, expected) in cases {
        let unmet = read_documents("a.yml", text.as_bytes()).unwrap().remove(0).unmet;
        assert_eq!(
            unmet.iter().map(|unmet| (unmet.key.as_str(), unmet.is_hint)).collect::<Vec<_>>(),
            expected,
            "{text}"
        );
    }
}

#[test]
fn skypilots_choices_and_mounts_keep_their_meaning() {
    let text = "resources: {cpus: 4+, ordered: [{accelerators: {A100-80GB:8, L4}}, {accelerators: 40GB+:2, cpus: 2}]}\n\
        envs: {SIZE: 7b}\nworkdir: .\nfile_mounts: {'/m/${SIZE}': ./$SIZE-$OTHER}";
    let task = task_of(text, &[("SIZE", "13b")], &[]);
    let choices: Vec<_> = task.spec.choices().map(ToString::to_string).collect();
    assert_eq!(choices, ["cpu=4.. gpu=A100:80GB:8", "cpu=4.. gpu=L4:1", "cpu=2 gpu=40GB..:2"]);
    assert_eq!(task.files, [(".".into(), "~/sky_workdir".into()), ("./13b-$OTHER".into(), "/m/13b".into())]);
}

#[test]
fn a_profile_fills_only_what_the_file_leaves_out() {
    let profiles = b"profiles: [{name: a, max_duration: 1h}, {name: b, default: true, max_duration: 2h, retry: true, regions: [x]}]";
    let mut document = read_documents("a.yml", b"image: a\nretry: false\nregions: []").unwrap().remove(0);
    document.take_defaults(&read_profile("profiles.yml", profiles, None).unwrap().unwrap());
    assert_eq!(
        json!([document.json["max_duration"], document.json["retry"], document.unmet.len()]),
        json!([7200, false, 0])
    );
    assert_eq!(read_profile("profiles.yml", profiles, Some("a")).unwrap().unwrap().json["max_duration"], 3600);
}

#[test]
fn the_key_reference_is_up_to_date() {
    assert!(
        include_str!("../../../docs/keys.md") == crate::reference(),
        "run `berth schema --markdown > docs/keys.md`"
    );
}

#[test]
fn the_manuals_examples_are_valid() {
    let pages = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs")).unwrap();
    let mut whole_files = 0;
    for page in pages.map(|page| page.unwrap().path()).filter(|page| page.extension().is_some_and(|it| it == "md")) {
        let (name, text) = (page.display().to_string(), std::fs::read_to_string(&page).unwrap());
        for example in text.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap()) {
            crate::read_any(&name, example.as_bytes()).unwrap();
            if example.lines().any(|line| line.starts_with("type:") || line.starts_with("commands:")) {
                read_documents(&name, example.as_bytes()).unwrap();
                whole_files += 1;
            }
        }
    }
    assert!(whole_files > 0);
}

#[test]
fn shorthands_mean_the_same_in_any_order_and_any_unit() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let (count, gb, seconds) = (random.u32(..64), random.u32(1..500), random.u64(..1_000_000));
        let mut parts = vec![
            "nvidia".to_owned(),
            "A10G,l4".into(),
            format!("{gb}GB.."),
            format!("{count}..{}", count + random.u32(..4)),
        ];
        parts.retain(|_| random.bool());
        let in_order = shorthand::gpu(&parts.join(":"));
        random.shuffle(&mut parts);
        assert_eq!(shorthand::gpu(&parts.join(" : ")).ok(), in_order.clone().ok(), "{parts:?}");
        assert!(parts.is_empty() || shorthand::gpu(&in_order.clone().unwrap().to_string()) == in_order, "{parts:?}");
        let sizes =
            [format!("{gb}"), format!("{gb} GiB"), format!("{}mb", gb * 1024), format!("{}T", f64::from(gb) / 1024.0)];
        assert!(sizes.iter().all(|size| shorthand::size(size) == Ok(gb.into())), "{sizes:?}");
        let spelled = format!("{}d{}H {}m{}s", seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        assert_eq!(shorthand::duration(&spelled), Ok(seconds), "{spelled}");
    }
}

#[test]
fn no_text_makes_a_shorthand_or_a_file_panic_or_gives_a_backwards_range() {
    let pieces = [
        "..",
        ".",
        ":",
        ",",
        "/",
        "://",
        "@",
        "-",
        "+",
        " ",
        "0",
        "7",
        "99999999999",
        "GB",
        "h",
        "é",
        "arm",
        "${{",
        "}}",
        "$",
        "{",
        "[",
    ];
    let keys = [
        "image",
        "volumes: [",
        "files: [",
        "repos: [",
        "ports: [",
        "max_duration",
        "workdir",
        "resources:\n  accelerators",
        "resources:\n  cpus",
    ];
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(2), 0);
    for _ in 0..20_000 {
        let text: String = (0..random.usize(..7)).map(|_| pieces[random.usize(..pieces.len())]).collect();
        assert!(shorthand::gpu(&text).iter().all(|gpu| !gpu.count.is_backwards()), "{text}");
        assert!(shorthand::cpu(&text).iter().all(|cpu| !cpu.count.is_backwards()), "{text}");
        let key = keys[random.usize(..keys.len())];
        let line = if key.ends_with('[') { format!("image: a\n{key}'{text}']") } else { format!("{key}: '{text}'") };
        accepted += usize::from(read_documents("a.yml", line.as_bytes()).is_ok());
    }
    assert!(accepted > 1000);
}

#[test]
fn a_host_overrides_its_fleet_and_blocks_count_only_where_written() {
    let read = |text: &str| read_documents("a.yml", text.as_bytes()).unwrap().remove(0);
    let dstack =
        read("type: fleet\nssh_config: {user: a, port: 2299, hosts: [one, {hostname: two, user: b, blocks: auto}]}");
    let fleet = dstack.fleet(&Default::default()).unwrap();
    let logins: Vec<_> = fleet.hosts.iter().map(|host| (host.login.name(), host.login.user.clone().unwrap())).collect();
    assert_eq!(logins, [("one:2299".into(), "a".into()), ("two:2299".into(), "b".into())]);
    assert_eq!((fleet.spec.blocks, fleet.hosts[1].blocks), (None, Some(berth_protocol::fleet::Blocks::Auto)));

    let pool = read("lab: {password: open-sesame, hosts: [{ip: one}]}");
    assert_eq!(pool.fleet(&Default::default()).unwrap().hosts[0].sudo_password.as_ref().unwrap().0, "open-sesame");
    assert!(!pool.shown(false).to_string().contains("sesame"));
}

#[test]
fn skypilots_registry_goes_before_the_image() {
    let mut task = task_of(
        "resources: {image_id: 'docker:a:1', infra: ssh/lab}\nenvs: {SKYPILOT_DOCKER_SERVER: r.example}",
        &[],
        &[],
    );
    for _ in 0..2 {
        task.use_docker_server(&Default::default()).unwrap();
    }
    assert_eq!((task.spec.image.unwrap().as_str(), task.spec.fleets), ("r.example/a:1", vec!["lab".into()]));
}

#[test]
fn part_of_a_gpu_means_the_same_in_every_form() {
    for text in [
        "image: a\nresources: {gpu: L4:0.25}",
        "image: a\nresources: {gpu: {name: L4, count: {min: 0.25, max: 0.25}}}",
        "resources: {accelerators: L4:0.25}",
    ] {
        assert_eq!(json_of(text.as_bytes())["resources"]["gpu"]["count"], json!({"min": 0.25, "max": 0.25}));
        assert_eq!(task_of(text, &[], &[]).spec.resources.to_string(), "cpu=1.. gpu=L4:0.25");
    }
}

#[test]
fn documents_follow_those_that_they_wait_for_and_a_pipeline_is_a_chain() {
    let links = |text: &str| {
        read_documents("a.yml", text.as_bytes())
            .unwrap()
            .iter()
            .map(|it| json!([it.name(), it.json["after"]]))
            .collect::<Value>()
    };
    assert_eq!(links("{name: a, image: i, after: b}\n---\n{name: b, image: i}"), json!([["b", null], ["a", ["b"]]]));
    assert_eq!(links("name: p\n---\nrun: a\n---\n{name: b, run: b}"), json!([["p-0", null], ["b", ["p-0"]]]));
}
