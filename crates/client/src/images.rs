//! OCI images.

use std::{env, fs, io, path::PathBuf};

use docker_credential::{CredentialRetrievalError as Lookup, DockerCredential};

use crate::{Client, Error, Result, Sandbox, retry::Repeat, v1};

const DOCKER_HUB: &str = "https://index.docker.io/v1/";

/// An image, with the login that Docker's config file or its credential helpers have for the
/// registry. It may run a helper, and so block.
pub fn image(reference: &str) -> Result<v1::Image> {
    let home = || Some(env::home_dir()?.join(".docker"));
    let directory = env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(home);
    let mut image = v1::Image { reference: reference.into(), ..<_>::default() };
    let Some(path) = directory.map(|it| it.join("config.json")) else { return Ok(image) };
    let login = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(image),
        config => config.and_then(|config| login(&config, registry(reference))),
    };
    let unusable = |error| io::Error::other(format!("cannot use {}: {error}", path.display()));
    (image.username, image.password) = login.map_err(unusable)?;
    Ok(image)
}

fn login(config: &[u8], registry: &str) -> io::Result<(String, String)> {
    let config = config.strip_prefix("\u{feff}".as_bytes()).unwrap_or(config).trim_ascii();
    if config.is_empty() {
        return Ok(<_>::default());
    }
    match docker_credential::get_credential_from_reader(config, registry) {
        Ok(DockerCredential::UsernamePassword(username, password)) => Ok((username, password)),
        Ok(DockerCredential::IdentityToken(_)) => Err(io::Error::other(
            "identity tokens are not supported; log in with a user name and password",
        )),
        // A helper fails when it has nothing for this registry.
        Err(Lookup::NoCredentialConfigured | Lookup::HelperFailure { .. }) => Ok(<_>::default()),
        Err(error) => Err(io::Error::other(error)),
    }
}

/// As Docker keys it.
fn registry(reference: &str) -> &str {
    let reference = reference.split_once("://").map_or(reference, |(_, rest)| rest);
    match reference.split_once('/') {
        Some(("docker.io" | "index.docker.io", _)) => DOCKER_HUB,
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => host,
        _ => DOCKER_HUB,
    }
}

impl Client {
    /// A sandbox of the default size. The image's first use converts and boots it.
    pub async fn create_from_image(&self, image: v1::Image) -> Result<Sandbox> {
        self.create_with(v1::CreateRequest { image: Some(image), ..<_>::default() }).await
    }

    /// Converts an image ahead of its first use.
    pub async fn pull(
        &self,
        request: v1::PullRequest,
        mut progress: impl FnMut(v1::PullProgress),
    ) -> Result<v1::Snapshot> {
        let mut backoff = self.backoff(Repeat::Safe);
        loop {
            match self.pull_once(request.clone(), &mut progress).await {
                Err(error) => backoff.after(error).await?,
                pulled => return pulled,
            }
        }
    }

    async fn pull_once(
        &self,
        request: v1::PullRequest,
        mut progress: impl FnMut(v1::PullProgress),
    ) -> Result<v1::Snapshot> {
        let mut events = self.raw().snapshots().pull(request).await?.into_inner();
        while let Some(v1::PullEvent { event }) = events.message().await? {
            match event {
                Some(v1::pull_event::Event::Snapshot(snapshot)) => return Ok(snapshot),
                Some(v1::pull_event::Event::Progress(report)) => progress(report),
                None => {}
            }
        }
        Err(Error::Interrupted("the pull ended with no result".into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_only_to_its_own_registry_however_the_file_was_saved() {
        let config = "\u{feff}\r\n{\"auths\": {\r\n\"https://index.docker.io/v1/\": {\"auth\": \"aHViOmE=\"},\r\n\
                      \"localhost:5000\": {\"auth\": \"b3duOmI6Yw==\"}}}\r\n";
        let login = |reference| login(config.as_bytes(), registry(reference)).unwrap();
        for reference in ["python:3.12", "owner/name", "docker.io/library/python"] {
            assert_eq!(login(reference), ("hub".into(), "a".into()), "{reference}");
        }
        assert_eq!(login("http://localhost:5000/a/b"), ("own".into(), "b:c".into()));
        assert_eq!(login("localhost:5001/a"), <_>::default());
    }
}
