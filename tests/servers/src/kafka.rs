use std::{
    fs,
    net::{IpAddr, SocketAddr},
    process::Command,
};

use crate::{
    Daemon, LOOPBACK, PASSWORD, Security, Tls, USER,
    daemon::{dereferences_to_daemon, free_address, output},
    program,
};

const CLUSTER_ID: &str = "Y29wcGljZS10ZXN0cy0wMQ";

/// One broker that is its own controller, with few threads, and quick to forget its last life.
const SETTINGS: &str = "
process.roles=broker,controller
node.id=1
log.dirs=data
controller.listener.names=CONTROLLER
inter.broker.listener.name=BROKERS
num.partitions=3
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
group.initial.rebalance.delay.ms=0
broker.heartbeat.interval.ms=500
broker.session.timeout.ms=4000
controlled.shutdown.enable=false
num.network.threads=1
num.io.threads=2
background.threads=2
log.cleaner.dedupe.buffer.size=2097152
log.index.size.max.bytes=65536
";

/// Apache Kafka in KRaft mode. It creates topics on demand, with three partitions.
pub struct Kafka {
    address: SocketAddr,
    tls: Option<Tls>,
    daemon: Daemon,
}

dereferences_to_daemon!(Kafka);

impl Kafka {
    pub fn start() -> Self {
        Self::start_on(LOOPBACK, Security::Plain)
    }

    /// It speaks `SASL_SSL`, and takes [`USER`] by `PLAIN`, `SCRAM-SHA-256` or `SCRAM-SHA-512`.
    pub fn start_secure() -> Self {
        Self::start_on(LOOPBACK, Security::Secure)
    }

    pub fn start_on(ip: IpAddr, security: Security) -> Self {
        let daemon = Daemon::new("kafka");
        let tls = Tls::if_secure(security, daemon.directory(), ip);
        let mut kafka = Self { address: free_address(ip), tls, daemon };
        kafka.configure();
        kafka.format();
        kafka.start_again();
        kafka
    }

    pub fn start_again(&mut self) {
        self.start_in_background();
        self.daemon.wait_until(|kafka| kafka.log().contains("Kafka Server started"));
    }

    pub fn start_in_background(&mut self) {
        let say_when_ready = "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info";
        let mut command = Command::new(program("kafka"));
        self.daemon.spawn(command.args([say_when_ready, "kafka.Kafka", "settings"]));
    }

    /// For `bootstrap.servers`, such as `127.0.0.1:12345`.
    pub fn address(&self) -> String {
        self.address.to_string()
    }

    pub fn is_secure(&self) -> bool {
        self.tls.is_some()
    }

    pub fn tls(&self) -> &Tls {
        self.tls.as_ref().expect("this Kafka is not secure")
    }

    fn configure(&self) {
        let (clients, brokers, controller) =
            (self.address, free_address(LOOPBACK), free_address(LOOPBACK));
        let protocol = if self.tls.is_some() { "SASL_SSL" } else { "PLAINTEXT" };
        let mut settings = format!(
            "{SETTINGS}
            listeners=CLIENTS://{clients},BROKERS://{brokers},CONTROLLER://{controller}
            listener.security.protocol.map=CLIENTS:{protocol},BROKERS:PLAINTEXT,CONTROLLER:PLAINTEXT
            controller.quorum.voters=1@{controller}"
        );
        if let Some(tls) = &self.tls {
            let pem = [&tls.key, &tls.certificate].map(|file| fs::read(file).unwrap()).concat();
            fs::write(self.directory().join("keystore"), pem).expect("writing the key store");
            let (listener, java) = ("listener.name.clients", "org.apache.kafka.common.security");
            settings += &format!(
                r#"
                ssl.keystore.type=PEM
                ssl.keystore.location=keystore
                {listener}.sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
                {listener}.plain.sasl.jaas.config={java}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";
                {listener}.scram-sha-256.sasl.jaas.config={java}.scram.ScramLoginModule required;
                {listener}.scram-sha-512.sasl.jaas.config={java}.scram.ScramLoginModule required;"#
            );
        }
        fs::write(self.directory().join("settings"), settings).expect("writing Kafka's settings");
    }

    /// Only SCRAM's users need Kafka's own tool, which costs another start of the JVM.
    fn format(&self) {
        if self.tls.is_none() {
            let data = self.directory().join("data");
            let identity = format!("version=1\nnode.id=1\ncluster.id={CLUSTER_ID}\n");
            fs::create_dir(&data).expect("making Kafka's directory");
            return fs::write(data.join("meta.properties"), identity).expect("formatting it");
        }
        let mut command = Command::new(program("kafka"));
        command.current_dir(self.directory());
        command.args(["kafka.tools.StorageTool", "format", "-c", "settings", "-t", CLUSTER_ID]);
        for bits in [256, 512] {
            let user = format!("SCRAM-SHA-{bits}=[name={USER},password={PASSWORD}]");
            command.args(["--add-scram", &user]);
        }
        output(&mut command).expect("formatting Kafka's directory");
    }
}
