use std::fs;

use coppice_client::{Reason, v1};
use coppice_tests::{SandboxExt, TestImage, assert_fails, image::header, paths, tenant};
use serde_json::json;
use tar::EntryType;

/// As Docker wrote it before version 25, with a link for a layer that the image has twice.
fn docker_save(image: &TestImage) -> Vec<u8> {
    let (config, _) = image.finish();
    let mut tar = tar::Builder::new(Vec::new());
    tar.append_path_with_name(image.blob(&config), "config.json").unwrap();
    for (index, layer) in image.layers.iter().enumerate() {
        let name = format!("{index}/layer.tar");
        match image.layers[..index].iter().position(|earlier| earlier == layer) {
            Some(first) => tar.append_link(
                &mut header(EntryType::Symlink, 0o777, 0),
                name,
                format!("../{first}/layer.tar"),
            ),
            None => tar.append_path_with_name(image.blob(layer), name),
        }
        .unwrap();
    }
    let layers: Vec<_> =
        (0..image.layers.len()).map(|index| format!("{index}/layer.tar")).collect();
    let manifest =
        json!([{"Config": "config.json", "RepoTags": null, "Layers": layers}]).to_string();
    let mut entry = header(EntryType::Regular, 0o644, manifest.len() as u64);
    tar.append_data(&mut entry, "manifest.json", manifest.as_bytes()).unwrap();
    tar.into_inner().unwrap()
}

#[tokio::test]
async fn a_saved_image_and_its_layout_are_the_same_template() {
    let tenant = tenant().await;
    let mut image = TestImage::busybox();
    image.config = json!({"Env": ["FROM=archive"]});
    for text in ["one", "two", "one"] {
        image.add_file("note", text.as_bytes());
    }
    let saved = docker_save(&image);
    let options = v1::ImportOptions { name: "saved".into(), image_archive: true, ..<_>::default() };
    for cut in [saved.len() / 2, 0] {
        assert_fails(tenant.import(options.clone(), &saved[..cut]).await, Reason::ImageInvalid);
    }
    let converted = tenant.import(options, &saved[..]).await.unwrap();

    let mut cli = std::process::Command::new(paths::program("coppice"));
    let imported = cli
        .envs(tenant.variables())
        .arg("import")
        .arg(image.path())
        .arg("layout")
        .output()
        .unwrap();
    assert!(imported.status.success(), "{}", String::from_utf8_lossy(&imported.stderr));
    assert!(converted.added_disk_bytes > fs::metadata("/bin/busybox").unwrap().len() / 2);
    assert_eq!(tenant.get_snapshot("layout").await.unwrap().added_disk_bytes, 0);
    assert_eq!(
        tenant.create("layout").await.unwrap().sh("echo $FROM $(cat /note)").await,
        "archive one"
    );
}
