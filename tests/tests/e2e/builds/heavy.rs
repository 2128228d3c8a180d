//! Builds that run, each of which boots a guest or more.

use std::{fs, os::unix::fs::symlink, path::Path, process::Output};

use coppice_client::{Client, Reason, v1};
use coppice_tests::{
    Registry, SandboxExt, Server, TestImage, assert_fails, eventually, paths,
    registry::{Auth, PASSWORD, USER},
    tenant,
};
use tokio::process::Command;

use super::waiting;

const DOCKERFILE: &str = r#"
FROM template://base
ARG GREETING=unset
ENV PATH=/opt/bin:$PATH WHERE="/srv/my app"
USER root
WORKDIR $WHERE
RUN cat /proc/sys/kernel/random/uuid > first; (sleep 600 &)
COPY --chown=user tree notes/*.txt ./
COPY --chmod=755 <<EOF /opt/bin/greet
#!/bin/sh
echo $GREETING
EOF
RUN ! pgrep sleep && cat /proc/sys/kernel/random/uuid > last
USER user
CMD ["sh", "-c", "touch /tmp/up; exec sleep 9999"]
HEALTHCHECK CMD test -e /tmp/up
"#;

async fn coppice(
    variables: &[(String, String)],
    directory: &Path,
    arguments: &str,
) -> (String, String) {
    let mut command = Command::new(paths::program("coppice"));
    command.args(arguments.split(' ')).envs(variables.to_vec()).current_dir(directory);
    let Output { status, stdout, stderr } =
        command.env("DOCKER_CONFIG", directory).output().await.unwrap();
    let [stdout, stderr] =
        [stdout, stderr].map(|it| String::from_utf8(it).unwrap().trim().to_owned());
    assert_eq!(status.success(), !stdout.is_empty(), "{stderr}");
    (stdout, stderr)
}

fn write(root: &Path, files: &[(&str, &str)]) {
    for (path, text) in files {
        fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        fs::write(root.join(path), text).unwrap();
    }
}

async fn start(client: &Client, name: &str, script: &str) -> coppice_client::Build {
    let run = v1::RunStep { script: script.into(), ..<_>::default() };
    let steps = vec![v1::Step { action: Some(v1::step::Action::Run(run)), force: false }];
    let build = waiting(client, name, &[]).await.unwrap();
    build.start(v1::Recipe { steps, ..<_>::default() }).await.unwrap();
    build
}

async fn own_snapshots(client: &Client) -> usize {
    client.list_snapshots().await.unwrap().iter().filter(|it| !it.shared).count()
}

#[tokio::test]
async fn a_dockerfile_builds_and_only_steps_from_a_change_on_run_again() {
    let (tenant, context) = (tenant().await, tempfile::tempdir().unwrap());
    let root = context.path();
    let files =
        [("tree/sub/a", "1"), ("tree/sub/b.log", ""), ("notes/n.txt", ""), ("notes/n.md", "")];
    write(root, &files);
    write(root, &[("Dockerfile", DOCKERFILE), (".dockerignore", "**/*.log")]);
    symlink("sub/a", root.join("tree/link")).unwrap();
    let build = async |tag: &str| {
        let (built, log) =
            coppice(&tenant.variables(), root, &format!("build --build-arg GREETING=hi -t {tag}"))
                .await;
        assert!(built.starts_with("app:"), "{log}");
        (built, log.matches("from the cache").count())
    };

    let (first, cached) = build("app -t app:v1").await;
    assert_eq!(
        (cached, own_snapshots(&tenant).await, tenant.list().await.unwrap().len()),
        (0, 1, 0)
    );
    let one = tenant.create("app").await.unwrap();
    assert_eq!(
        one.sh("echo $(whoami) $PWD $(greet) [$GREETING] $(pgrep -c sleep)").await,
        "user /srv/my app hi [] 1"
    );
    let tree = one.sh("find . -mindepth 1 -printf '%P:%u:%y\\n' | sort | xargs").await;
    assert_eq!(tree, "first:root:f last:root:f link:user:l n.txt:user:f sub/a:user:f sub:user:d");

    let (same, cached) = build("app").await;
    assert_eq!((cached, own_snapshots(&tenant).await), (5, 1));
    assert_ne!(same, first);

    write(root, &[("tree/sub/a", "2")]);
    assert_eq!(build("app").await.1, 2);
    let two = tenant.create("app").await.unwrap();
    assert_eq!((one.sh("cat link").await, two.sh("cat link").await), ("1".into(), "2".into()));
    assert_eq!(one.sh("cat first").await, two.sh("cat first").await);
    assert_ne!(one.sh("cat last").await, two.sh("cat last").await);
    for reference in ["app:v1", &first] {
        let fork = tenant.create(reference).await.unwrap();
        assert_eq!(fork.sh("cat last").await, one.sh("cat last").await);
    }
    let (listing, _) = coppice(&tenant.variables(), root, "template ls").await;
    assert!(
        listing.lines().any(|row| row.starts_with("app\t") && row.contains("default,v1")),
        "{listing}"
    );
    tenant.delete_template("app").await.unwrap();
    assert_eq!(own_snapshots(&tenant).await, 0);
}

#[tokio::test]
async fn a_build_that_fails_or_is_cut_off_names_its_cause_and_leaves_nothing() {
    let mut server = Server::start(&[]);
    let client = server.client().await;
    let stored = || fs::read_dir(server.data_dir().join("store")).unwrap().count();
    let before = stored();
    client.upload_tar("key", 3, &b"abc"[..]).await.unwrap();

    let failing =
        start(&client, "app", "yes $(seq 100) | head -c 2M; echo no such luck >&2; exit 3").await;
    let mut bytes = 0;
    let failure =
        assert_fails(failing.follow(|it| bytes += it.text.len() + 1).await, Reason::BuildFailed);
    assert!(failure.starts_with("step 1 (RUN yes") && failure.contains("code 3"), "{failure}");
    assert!(failure.contains("\nno such luck") && bytes < 1_100_000, "{bytes}: {failure}");

    let cut_off = start(&client, "app", "echo running; sleep 9999").await;
    let (seen, mut running) = tokio::sync::watch::channel(false);
    tokio::select! {
        ended = cut_off.follow(|it| seen.send_modify(|seen| *seen |= it.text == "running")) => panic!("{ended:?}"),
        _ = running.wait_for(|seen| *seen) => {}
    }
    assert_eq!(client.list().await.unwrap(), []);
    let early = client.create(&format!("app:{}", cut_off.id())).await;
    assert!(assert_fails(early, Reason::SnapshotNotFound).contains("does not exist"));
    let store = server.data_dir().join("store");
    server.kill();
    server.start_again();

    let client = server.client().await;
    let failure =
        assert_fails(client.build("app", cut_off.id()).follow(drop).await, Reason::BuildFailed);
    assert!(failure.contains("restarted"), "{failure}");
    assert_fails(client.create("app").await, Reason::SnapshotNotFound);
    assert_eq!(own_snapshots(&client).await, 0);
    client.clear_build_cache().await.unwrap();
    eventually("its layers are gone", async || fs::read_dir(&store).unwrap().count() == before)
        .await;
}

#[tokio::test]
async fn a_private_image_with_no_shell_takes_copies_and_its_password_is_kept_nowhere() {
    let registry = Registry::start(Auth::Basic);
    let server = Server::start(&["--allow-private", &registry.address]);
    let mut image = TestImage::empty();
    image.add_file("etc/motd", b"bare");
    image.config = serde_json::json!({"Env": ["HERE=/opt"]});
    let image = registry.push("bare", &image).reference;
    let context = tempfile::tempdir().unwrap();
    let dockerfile = format!(
        "FROM {image}\nCOPY --chmod=755 busybox $HERE/\nRUN [\"/opt/busybox\", \"cp\", \"/etc/motd\", \"seen\"]"
    );
    write(context.path(), &[("Dockerfile", &dockerfile)]);
    fs::copy("/bin/busybox", context.path().join("busybox")).unwrap();

    let (_, refusal) = coppice(&server.variables(), context.path(), "build -t bare").await;
    assert!(refusal.contains("REGISTRY_DENIED"), "{refusal}");
    let login =
        serde_json::json!({"auths": {&registry.address: {"username": USER, "password": PASSWORD}}});
    write(context.path(), &[("config.json", &login.to_string())]);
    let (built, log) = coppice(&server.variables(), context.path(), "build -t bare").await;
    let sandbox = server.client().await.create(&built).await.expect(&log);
    assert_eq!(sandbox.read_file("/seen").await.unwrap(), &b"bare"[..]);

    let records = fs::read(server.data_dir().join("records.redb")).unwrap();
    for text in [log, server.log(), String::from_utf8_lossy(&records).into()] {
        assert!(!text.contains(PASSWORD));
    }
}

#[tokio::test]
async fn a_build_from_a_snapshot_has_its_unsynced_files_and_needs_its_start_command_to_work() {
    let source = coppice_tests::sandbox().await;
    source.sh("echo kept > note; (sleep 600 &)").await;
    let local = v1::CreateSnapshotRequest { node_local: true, ..<_>::default() };
    let snapshot = source.snapshot_with(local).await.unwrap();
    let build = async |start: &str| {
        let build = waiting(&source.tenant, "app", &[]).await.unwrap();
        let recipe = v1::Recipe {
            source: Some(v1::recipe::Source::Template(snapshot.id.clone())),
            start_command: Some(start.into()),
            ready_command: Some("test -e up".into()),
            ..<_>::default()
        };
        build.start(recipe).await.unwrap();
        build.follow(drop).await
    };
    let good = build("touch up").await.unwrap();
    assert!(
        assert_fails(build("echo broken; false").await, Reason::TemplateNotReady)
            .contains("broken")
    );
    assert_eq!(source.tenant.get_snapshot("app").await.unwrap().id, good.snapshot_id);
    let sandbox = source.tenant.create("app").await.unwrap();
    assert_eq!(sandbox.sh("! pgrep sleep && cat note").await, "kept");
}

#[tokio::test]
async fn a_shared_template_shows_only_tagged_builds_and_obeys_only_administrators() {
    let (owner, other, server) = (tenant().await, tenant().await, Server::shared());
    let key = server.client().await.create_key(&owner.name, true).await.unwrap();
    let (admin, name) = (Client::connect(&server.url(), &key.secret).await.unwrap(), &owner.name);
    start(&owner, name, "echo secret > note").await.follow(drop).await.unwrap();
    let old = owner.get_snapshot(name).await.unwrap();
    start(&owner, name, ":").await.follow(drop).await.unwrap();
    let (plain, privileged) =
        (waiting(&owner, name, &["a"]).await, waiting(&admin, name, &["b"]).await);
    let privileged = owner.build(name, privileged.unwrap().id());
    assert_fails(privileged.start(<_>::default()).await, Reason::Forbidden);

    let share = v1::ShareRequest { name: name.clone(), shared: true };
    admin.raw().templates().share(share).await.unwrap();
    assert_ne!(other.get_snapshot(name).await.unwrap().id, old.id);
    assert_fails(other.get_snapshot(&old.id).await, Reason::SnapshotNotFound);
    assert_fails(plain.unwrap().start(<_>::default()).await, Reason::Forbidden);
    assert_fails(privileged.cancel().await, Reason::Forbidden);
    admin.delete_template(name).await.unwrap();
}
