use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    process::Command,
};

use crate::{
    Daemon, LOOPBACK, PASSWORD, Security, Tls, USER,
    daemon::{dereferences_to_daemon, free_address, output},
    program,
    tls::scheme,
};

/// MinIO with one empty bucket. It wants path-style requests, signed by [`USER`] and [`PASSWORD`].
pub struct S3 {
    address: SocketAddr,
    tls: Option<Tls>,
    daemon: Daemon,
}

dereferences_to_daemon!(S3);

impl S3 {
    pub const BUCKET: &str = "coppice";
    pub const REGION: &str = "us-east-1";

    pub fn start() -> Self {
        Self::start_on(LOOPBACK, Security::Plain, None)
    }

    pub fn start_secure() -> Self {
        Self::start_on(LOOPBACK, Security::Secure, None)
    }

    /// `seed` is the `data` directory of an earlier one, to start from a copy of.
    pub fn start_on(ip: IpAddr, security: Security, seed: Option<PathBuf>) -> Self {
        let daemon = Daemon::new("minio");
        // MinIO replaces files and never changes one, so the copy can share them.
        daemon.copy_data(seed.as_deref(), "-al");
        let tls = Tls::if_secure(security, daemon.directory(), ip);
        let mut s3 = Self { address: free_address(ip), tls, daemon };
        s3.start_again();
        if seed.is_none() {
            output(s3.curl(Self::BUCKET).arg("-XPUT")).expect("making the bucket");
        }
        s3
    }

    pub fn start_again(&mut self) {
        let mut command = Command::new(program("minio"));
        command
            .env_clear()
            .env("HOME", self.directory())
            .envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", PASSWORD)])
            .envs(["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"].map(|it| (it, "off")))
            // Without it, MinIO reserves gigabytes of buffers.
            .env("MINIO_CI_CD", "on")
            .args(["server", "--certs-dir=.", "--address", &self.address.to_string(), "data"]);
        self.daemon.spawn(&mut command);
        self.daemon.wait_until(|minio| minio.log().contains("API: http"));
        let mut list_buckets = self.curl("");
        self.daemon.wait_until(|_| output(&mut list_buckets).is_ok());
    }

    /// Such as `http://127.0.0.1:12345`.
    pub fn url(&self) -> String {
        format!("{}://{}", scheme(&self.tls), self.address)
    }

    pub fn tls(&self) -> &Tls {
        self.tls.as_ref().expect("this S3 server is not secure")
    }

    /// The keys of the first thousand objects in the bucket.
    pub fn keys(&self) -> Vec<String> {
        let listing = output(&mut self.curl(Self::BUCKET)).expect("listing the bucket");
        let key = |rest: &str| Some(rest.split_once("</Key>")?.0.to_owned());
        listing.split("<Key>").filter_map(key).collect()
    }

    /// A signed request, to add arguments to.
    pub fn curl(&self, path: &str) -> Command {
        let mut curl = Command::new("curl");
        curl.args(["-fsS", "--noproxy", "*", "--max-time", "60"])
            .args(["--aws-sigv4", &format!("aws:amz:{}:s3", Self::REGION)])
            .args(["-u", &format!("{USER}:{PASSWORD}")])
            .args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
            .arg(format!("{}/{path}", self.url()));
        if let Some(tls) = &self.tls {
            curl.arg("--cacert").arg(&tls.ca);
        }
        curl
    }
}
