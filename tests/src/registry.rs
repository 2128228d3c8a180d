//! A real `docker-registry` on loopback.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::{Child, Command},
    thread,
    time::{Duration, Instant},
};

use coppice_client::v1;
use coppice_test_servers::Scratch;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{PATIENCE, TestImage, paths};

pub const USER: &str = "trainer";
pub const PASSWORD: &str = "open-sesame";
pub const TOKEN: &str = "the-registrys-bearer-token";
pub const BASIC_LOGIN: &str = "dHJhaW5lcjpvcGVuLXNlc2FtZQ==";
const PASSWORD_HASH: &str = "$2b$04$5VR6qW0H.1fcpgGgH7dgKug55285eM./MrRFPeQhAjZGKirEBP9cm";

#[derive(Clone, Copy, PartialEq)]
pub enum Auth {
    Open,
    Basic,
    /// A bearer token from a second server, at [`Registry::token_address`].
    Token,
}

pub struct Registry {
    /// For `--allow-private`.
    pub address: String,
    pub token_address: String,
    process: Child,
    scratch: Scratch,
}

impl Registry {
    pub fn start(auth: Auth) -> Self {
        let mut scratch = Scratch::new("registry");
        let directory = scratch.path().to_owned();
        let listen = || TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, tokens) = (listen().local_addr().unwrap().to_string(), listen());
        let token_address = tokens.local_addr().unwrap().to_string();
        let mut config = json!({
            "version": "0.1",
            "http": {"addr": address},
            "storage": {"filesystem": {"rootdirectory": directory}},
        });
        match auth {
            Auth::Open => {}
            Auth::Basic => {
                fs::write(directory.join("users"), format!("{USER}:{PASSWORD_HASH}\n")).unwrap();
                config["auth"] =
                    json!({"htpasswd": {"realm": "test", "path": directory.join("users")}});
            }
            // This mode challenges for a token, and takes any.
            Auth::Token => {
                config["auth"] = json!({"silly": {"realm": format!("http://{token_address}/"), "service": "test"}});
                thread::spawn(move || tokens.incoming().flatten().for_each(issue_token));
            }
        }
        fs::write(directory.join("config.yml"), config.to_string()).unwrap();
        let log = File::create(directory.join("log")).unwrap();
        let mut command = Command::new(paths::root().join("target/test-assets/docker-registry"));
        command
            .arg("serve")
            .arg(directory.join("config.yml"))
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        let process = command.spawn().expect("docker-registry is missing: run `make test-assets`");
        scratch.set_server(Some(process.id()));

        let (registry, began) = (Self { address, token_address, process, scratch }, Instant::now());
        while TcpStream::connect(&registry.address).is_err() {
            assert!(began.elapsed() < PATIENCE, "the registry did not start: {}", registry.log());
            thread::sleep(Duration::from_millis(20));
        }
        registry
    }

    /// Pushes it as `name:latest`. The result has no credentials.
    pub fn push(&self, name: &str, image: &TestImage) -> v1::Image {
        self.push_manifest(name, image, Some("latest"));
        self.image(name)
    }

    /// Pushes a multi-platform index as `name:latest`.
    pub fn push_index(&self, name: &str, images: &[&TestImage]) -> v1::Image {
        let manifests: Vec<_> =
            images.iter().map(|image| self.push_manifest(name, image, None)).collect();
        let media_type = "application/vnd.oci.image.index.v1+json";
        let index = json!({"schemaVersion": 2, "mediaType": media_type, "manifests": manifests});
        let directory = TempDir::new_in(self.scratch.path()).unwrap();
        fs::write(directory.path().join("index"), index.to_string()).unwrap();
        self.put(&self.url(name, "manifests/latest"), media_type, &directory.path().join("index"));
        self.image(name)
    }

    pub fn image(&self, name: &str) -> v1::Image {
        v1::Image { reference: format!("{}/{name}", self.address), ..<_>::default() }
    }

    /// Where it keeps a blob, for a test to damage.
    pub fn blob_file(&self, descriptor: &Value) -> PathBuf {
        let hex = &descriptor["digest"].as_str().unwrap()["sha256:".len()..];
        self.scratch
            .path()
            .join(format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }

    /// The size of each answer so far to a download of this blob.
    pub fn downloads(&self, descriptor: &Value) -> Vec<u64> {
        let request_end = format!("/blobs/{} HTTP/1.1\" ", descriptor["digest"].as_str().unwrap());
        let size = |line: &str| line.split_once(&request_end)?.1.split(' ').nth(1)?.parse().ok();
        self.log().lines().filter(|line| line.contains("\"GET ")).filter_map(size).collect()
    }

    fn log(&self) -> String {
        fs::read_to_string(self.scratch.path().join("log")).unwrap()
    }

    fn push_manifest(&self, name: &str, image: &TestImage, tag: Option<&str>) -> Value {
        let (config, manifest) = image.finish();
        for blob in image.layers.iter().chain([&config]) {
            let digest = blob["digest"].as_str().unwrap();
            let head = ["--no-fail", "-Io", "/dev/null", "-w", "%{http_code}"];
            if curl(&head, &self.url(name, &format!("blobs/{digest}"))) == "200" {
                continue;
            }
            let location =
                curl(&["-XPOST", "-w", "%header{location}"], &self.url(name, "blobs/uploads/"));
            self.put(
                &format!("{location}&digest={digest}"),
                "application/octet-stream",
                &image.blob(blob),
            );
        }
        let url =
            self.url(name, &format!("manifests/{}", tag.or(manifest["digest"].as_str()).unwrap()));
        self.put(&url, manifest["mediaType"].as_str().unwrap(), &image.blob(&manifest));
        manifest
    }

    fn put(&self, url: &str, media_type: &str, file: &Path) {
        curl(&["-H", &format!("Content-Type: {media_type}"), "-T", file.to_str().unwrap()], url);
    }

    fn url(&self, name: &str, rest: &str) -> String {
        format!("http://{}/v2/{name}/{rest}", self.address)
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.process.kill();
        self.scratch.set_server(None);
        let _ = self.process.wait();
    }
}

fn curl(arguments: &[&str], url: &str) -> String {
    let mut curl = Command::new("curl");
    curl.args(["-fsS", "--noproxy", "*", "-u", &format!("{USER}:{PASSWORD}")])
        .args(arguments)
        .arg(url);
    let output = curl.output().expect("running curl");
    assert!(output.status.success(), "{url}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

fn issue_token(mut client: TcpStream) {
    let head: Vec<_> = BufReader::new(&client)
        .lines()
        .map_while(Result::ok)
        .take_while(|it| !it.is_empty())
        .collect();
    let known = head.iter().any(|line| line.ends_with(BASIC_LOGIN));
    let (status, body) = if known {
        ("200 OK", json!({ "token": TOKEN }).to_string())
    } else {
        ("401 Unauthorized", String::new())
    };
    let _ = write!(
        client,
        "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
}
