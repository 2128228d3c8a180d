use std::fs;

use coppice_client::{Command, Reason, v1};
use coppice_tests::{
    Registry, SandboxExt, Server, TestImage, assert_fails, eventually,
    image::{Packing, header},
    registry::{Auth, PASSWORD, USER},
};
use futures::future::{join_all, try_join_all};
use serde_json::json;

fn server_for(registry: &Registry) -> Server {
    Server::start(&[
        "--allow-private",
        &registry.address,
        "--allow-private",
        &registry.token_address,
    ])
}

fn login(image: &v1::Image, password: &str) -> v1::Image {
    v1::Image { username: USER.into(), password: password.into(), ..image.clone() }
}

fn pull(image: &v1::Image) -> v1::PullRequest {
    v1::PullRequest { image: Some(image.clone()), ..<_>::default() }
}

#[tokio::test]
async fn requests_for_images_with_one_base_convert_each_layer_once() {
    let registry = Registry::start(Auth::Open);
    let server = server_for(&registry);
    let client = server.client().await;
    let mut image = TestImage::busybox();
    image.config =
        json!({"Env": ["PATH=/bin", "TASK=a b"], "User": "1234:77", "WorkingDir": "/work"});
    let mut other_platform = TestImage::empty();
    other_platform.architecture = "arm64";
    other_platform.add_file("arm", b"");
    let first = registry.push_index("tasks", &[&other_platform, &image]);
    image.add(Packing::Zstd, |tar| {
        tar.append_data(&mut header(tar::EntryType::Regular, 0o644, 2), "note", &b"hi"[..])
    });
    let second = registry.push("tasks-more", &image);

    let creates = try_join_all((0..3).map(|_| client.create_from_image(first.clone())));
    let (sandboxes, pulled) = tokio::try_join!(creates, client.pull(pull(&second), drop)).unwrap();
    let script = "echo $(id -u) $(id -g) $PWD $TASK $PATH; ls /note 2>/dev/null; true";
    assert_eq!(sandboxes[2].sh(script).await, "1234 77 /work a b /bin");
    assert_eq!(sandboxes[0].info().await.unwrap().template, first.reference);
    for layer in &image.layers {
        assert_eq!(registry.downloads(layer).len(), 1, "{layer}");
    }

    // The second image outlives the first, whichever of them converted the base.
    for snapshot in
        client.list_snapshots().await.unwrap().iter().filter(|it| it.image == first.reference)
    {
        client.delete_snapshot(&snapshot.id).await.unwrap();
    }
    try_join_all(sandboxes.iter().map(|it| it.delete())).await.unwrap();
    let sandbox = client.create(&pulled.id).await.unwrap();
    assert_eq!(sandbox.sh("cat /note").await, "hi");
    assert!(sandbox.sh("cat /etc/hosts").await.contains("localhost"));
}

#[tokio::test]
async fn a_private_image_needs_its_login_each_time_and_runs_at_the_size_asked_for() {
    let registry = Registry::start(Auth::Basic);
    let server = server_for(&registry);
    let client = server.client().await;
    let mut only_a_binary = TestImage::empty();
    only_a_binary.add(Packing::Gzip, |tar| tar.append_path_with_name("/bin/busybox", "busybox"));
    let image = registry.push("private", &only_a_binary);

    let resources = Some(v1::Resources { cpus: 2, memory_mib: 256, disk_mib: 300 });
    let request =
        v1::CreateRequest { image: Some(login(&image, PASSWORD)), resources, ..<_>::default() };
    let sandbox = client.create_with(request.clone()).await.unwrap();
    assert_eq!(sandbox.info().await.unwrap().resources, resources);
    assert_eq!(sandbox.sh(Command::argv(["/busybox", "nproc"])).await, "2");
    let disk_of =
        async |path| sandbox.sh(Command::argv(["/busybox", "stat", "-c", "%d", path])).await;
    assert_eq!(disk_of("/tmp").await, disk_of("/").await);

    for image in [login(&image, "guess"), image] {
        let request = v1::CreateRequest { image: Some(image), ..request.clone() };
        let message = assert_fails(client.create_with(request).await, Reason::RegistryDenied);
        assert!(message.contains("credentials"), "{message}");
    }
    assert!(!server.log().contains(PASSWORD));
}

#[tokio::test]
async fn a_bad_pull_names_its_cause_and_leaves_nothing() {
    let registry = Registry::start(Auth::Token);
    let server = server_for(&registry);
    let client = server.client().await;
    let stored = || fs::read_dir(server.data_dir().join("store")).unwrap().count();
    let (snapshots, layers) = (client.list_snapshots().await.unwrap(), stored());
    let fails = async |image: &v1::Image, reason| {
        assert_fails(client.pull(pull(image), drop).await, reason)
    };

    let mut image = TestImage::empty();
    image.add_file("sound", b"sound");
    image.add_file("damaged", &[7; 100_000]);
    let pushed = login(&registry.push("broken", &image), PASSWORD);
    fails(&login(&pushed, "guess"), Reason::RegistryDenied).await;
    let missing = fails(&login(&registry.image("missing"), PASSWORD), Reason::ImageNotFound).await;
    assert!(missing.contains("/missing"), "{missing}");
    fails(&v1::Image { reference: "No Such".into(), ..<_>::default() }, Reason::InvalidArgument)
        .await;

    let (file, mut blob) =
        (registry.blob_file(&image.layers[1]), fs::read(image.blob(&image.layers[1])).unwrap());
    blob[50_000] ^= 1;
    for (served, cause) in [(&blob[..], "does not match"), (&blob[..60_000], "cut short")] {
        fs::write(&file, served).unwrap();
        let twice = [(); 2].map(|()| fails(&pushed, Reason::ImageInvalid));
        for message in join_all(twice).await {
            assert!(message.contains(cause), "{message}");
        }
    }
    assert_eq!(registry.downloads(&image.layers[0]).len(), 2, "callers share a failure");
    image.architecture = "arm64";
    let foreign =
        fails(&login(&registry.push("arm", &image), PASSWORD), Reason::ImageNotFound).await;
    assert!(foreign.contains("linux/arm64"), "{foreign}");

    assert_eq!(client.list_snapshots().await.unwrap(), snapshots);
    eventually("no layer is left", async || stored() == layers).await;
}

#[tokio::test]
async fn a_pull_reaches_no_private_address_that_the_operator_has_not_opened() {
    let (closed, open) = (Registry::start(Auth::Open), Registry::start(Auth::Token));
    let server = Server::start(&["--allow-private", &open.address]);
    let client = server.client().await;
    // The second is open itself, but sends its clients to a token server that is not.
    for (registry, refused) in [(&closed, &closed.address), (&open, &open.token_address)] {
        let pulled = client.pull(pull(&login(&registry.image("any"), PASSWORD)), drop).await;
        let message = assert_fails(pulled, Reason::RegistryDenied);
        assert!(message.contains(refused) && message.contains("--allow-private"), "{message}");
    }
}
