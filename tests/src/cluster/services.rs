//! Runs Coppice's own programs as `docs/configuration.md` tells an operator to.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use coppice_test_servers::{PASSWORD, S3, USER, output};

use super::{Cluster, Party};
use crate::paths;

pub(super) const METRICS_PORT: u16 = 7790;

impl Cluster {
    /// Where every service finds `ca.pem`, and its role's certificate and key.
    pub fn certificates(&self) -> PathBuf {
        self.scratch.path().join("certificates")
    }

    /// Makes a CA in `directory` unless it has one, and new certificates for every role.
    pub fn issue_certificates(directory: &Path) {
        let mut command = Command::new(paths::program("coppice-cluster"));
        output(command.arg("certs").arg(directory)).expect("making certificates");
    }

    pub(super) fn configure(&self) {
        Self::issue_certificates(&self.certificates());
        let (etcd, kafka, s3) = (&self.etcd, &self.kafka, &self.s3);
        let [api, e2b, e2b_tls] = self.doors.each_ref().map(|door| door.address);
        let kafka_login = match kafka.is_secure() {
            true => format!(
                r#"tls.ca = {:?}
                sasl = {{ mechanism = "SCRAM-SHA-256", user = "{USER}", password = "{PASSWORD}" }}"#,
                kafka.tls().ca
            ),
            false => String::new(),
        };
        let settings = format!(
            r#"
            [cluster]
            certificates = {certificates:?}

            [etcd]
            endpoints = ["{etcd_url}"]
            ca = {etcd_ca:?}
            cert = {etcd_certificate:?}
            key = {etcd_key:?}
            user = "{USER}"
            password = "{PASSWORD}"

            [kafka]
            brokers = ["{broker}"]
            partitions = 3
            {kafka_login}

            [s3]
            endpoint = "{s3_url}"
            bucket = "{bucket}"
            ca = {s3_ca:?}
            access_key_id = "{USER}"
            secret_access_key = "{PASSWORD}"

            [telemetry]
            metrics_address = "0.0.0.0:{METRICS_PORT}"
            log_format = "text"

            [gateway]
            api_listen = "{api}"
            e2b_listen = "{e2b}"
            e2b_tls_listen = "{e2b_tls}"
            data_dir = "data"

            [node]
            data_dir = "data"
            assets = {assets:?}
            hypervisor = "{hypervisor}"
            disk = "{disk}"
            spare_vms = 0
            warm_guests = 0
            "#,
            certificates = self.certificates(),
            etcd_url = etcd.url(),
            etcd_ca = etcd.tls().ca,
            etcd_certificate = etcd.tls().client_certificate,
            etcd_key = etcd.tls().client_key,
            broker = kafka.address(),
            s3_url = s3.url(),
            bucket = S3::BUCKET,
            s3_ca = s3.tls().ca,
            assets = paths::assets(),
            hypervisor = paths::hypervisor(),
            disk = paths::disk_front_end(),
        );
        fs::write(self.settings_path(), settings).expect("writing the configuration");
    }

    pub(super) fn spawn(&mut self, service: Party) {
        let mut command = self.command(service.role());
        command.env("COPPICE_NODE__NAME", service.to_string());
        let machine = self.network.machine(service).clone();
        machine.inside(|| self.daemon_mut(service).spawn(&mut command));
    }

    pub(super) fn wait_for(&mut self, service: Party) {
        let ready = format!("coppice-{}: ready ", service.role());
        self.daemon_mut(service).wait_until(|daemon| daemon.log().contains(&ready));
    }

    /// Writes `client.env`, and makes the first key and `base` if they are missing.
    pub(super) fn init(&self) {
        let gateway = Party::Gateway(1);
        let mut command = self.command("cluster");
        command.current_dir(self.daemon(gateway).directory());
        command.args(["init", "--client-env"]).arg(self.client_env_path());
        let outcome = self.network.machine(gateway).inside(|| output(&mut command));
        outcome.unwrap_or_else(|error| panic!("coppice-cluster init: {error}"));
    }

    fn command(&self, name: &str) -> Command {
        let mut command = Command::new(paths::program(&format!("coppice-{name}")));
        command.env("COPPICE_CONFIG", self.settings_path()).env("NO_COLOR", "1");
        command.envs(self.overrides.clone());
        command
    }

    fn settings_path(&self) -> PathBuf {
        self.scratch.path().join("coppice.toml")
    }
}
