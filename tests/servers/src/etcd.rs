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

/// A single etcd member, which grants leases as short as one second.
pub struct Etcd {
    address: SocketAddr,
    peer_address: SocketAddr,
    tls: Option<Tls>,
    daemon: Daemon,
}

dereferences_to_daemon!(Etcd);

impl Etcd {
    pub fn start() -> Self {
        Self::start_on(LOOPBACK, Security::Plain, None)
    }

    /// It wants both the client certificate of [`Self::tls`] and [`USER`]'s password.
    pub fn start_secure() -> Self {
        Self::start_on(LOOPBACK, Security::Secure, None)
    }

    /// `seed` is the `data` directory of an earlier one as secure, to start from a copy of.
    pub fn start_on(ip: IpAddr, security: Security, seed: Option<PathBuf>) -> Self {
        let daemon = Daemon::new("etcd");
        daemon.copy_data(seed.as_deref(), "-a");
        let tls = Tls::if_secure(security, daemon.directory(), ip);
        let (address, peer_address) = (free_address(ip), free_address(LOOPBACK));
        let mut etcd = Self { address, peer_address, tls, daemon };
        etcd.start_again();
        if security == Security::Secure && seed.is_none() {
            for user in ["root", USER] {
                etcd.ctl(&["user", "add", &format!("{user}:{PASSWORD}")]);
                etcd.ctl(&["user", "grant-role", user, "root"]);
            }
            etcd.ctl(&["auth", "enable"]);
        }
        etcd
    }

    pub fn start_again(&mut self) {
        let mut command = Command::new(program("etcd"));
        command
            .env_clear()
            .args(["--data-dir=data", "--logger=zap", "--bcrypt-cost=4"])
            .args(["--heartbeat-interval=20", "--election-timeout=200"])
            .args(["--listen-client-urls", &self.url(), "--advertise-client-urls", &self.url()])
            .arg(format!("--listen-peer-urls=http://{}", self.peer_address));
        if let Some(tls) = &self.tls {
            command.arg("--client-cert-auth").arg("--trusted-ca-file").arg(&tls.ca);
            command.arg("--cert-file").arg(&tls.certificate).arg("--key-file").arg(&tls.key);
        }
        self.daemon.spawn(&mut command);
        self.daemon.wait_until(|etcd| etcd.log().contains("\"serving client traffic"));
    }

    /// Such as `http://127.0.0.1:12345`.
    pub fn url(&self) -> String {
        format!("{}://{}", scheme(&self.tls), self.address)
    }

    pub fn tls(&self) -> &Tls {
        self.tls.as_ref().expect("this etcd is not secure")
    }

    /// What `etcdctl` prints, which must succeed.
    pub fn ctl(&self, arguments: &[&str]) -> String {
        let mut command = Command::new(program("etcdctl"));
        command.env_clear().args(["--dial-timeout=60s", "--command-timeout=60s"]);
        command.args(["--endpoints", &self.url()]);
        if let Some(tls) = &self.tls {
            command.arg(format!("--user={USER}:{PASSWORD}")).arg("--cacert").arg(&tls.ca);
            command.arg("--cert").arg(&tls.client_certificate).arg("--key").arg(&tls.client_key);
        }
        output(command.args(arguments)).unwrap_or_else(|error| panic!("{arguments:?}: {error}"))
    }
}
