use coppice_proto::{
    Link,
    v1::{
        admin_client::AdminClient, commands_client::CommandsClient, events_client::EventsClient,
        files_client::FilesClient, leases_client::LeasesClient, monitor_client::MonitorClient,
        ports_client::PortsClient, sandboxes_client::SandboxesClient,
        snapshots_client::SnapshotsClient, templates_client::TemplatesClient,
    },
};

/// A full page of sandboxes with their labels can pass gRPC's default of 4 MiB.
const LARGEST_LISTING: usize = 64 << 20;

/// The generated clients, which retry nothing. Their errors convert to [`crate::Error`] with `?`.
#[derive(Clone, Debug)]
pub struct Raw(pub(crate) Link);

impl Raw {
    /// For services outside `coppice.v1`, such as health and reflection.
    pub fn link(self) -> Link {
        self.0
    }

    pub fn admin(self) -> AdminClient<Link> {
        AdminClient::new(self.0)
    }

    pub fn commands(self) -> CommandsClient<Link> {
        CommandsClient::new(self.0)
    }

    pub fn events(self) -> EventsClient<Link> {
        EventsClient::new(self.0)
    }

    pub fn files(self) -> FilesClient<Link> {
        FilesClient::new(self.0)
    }

    pub fn leases(self) -> LeasesClient<Link> {
        LeasesClient::new(self.0)
    }

    pub fn monitor(self) -> MonitorClient<Link> {
        MonitorClient::new(self.0)
    }

    pub fn ports(self) -> PortsClient<Link> {
        PortsClient::new(self.0)
    }

    pub fn sandboxes(self) -> SandboxesClient<Link> {
        SandboxesClient::new(self.0).max_decoding_message_size(LARGEST_LISTING)
    }

    pub fn snapshots(self) -> SnapshotsClient<Link> {
        SnapshotsClient::new(self.0)
    }

    pub fn templates(self) -> TemplatesClient<Link> {
        TemplatesClient::new(self.0).max_decoding_message_size(LARGEST_LISTING)
    }
}
