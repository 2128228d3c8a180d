use std::{ops::Deref, thread};

use coppice_client::{Client, Reason, Result, Sandbox, v1};

use crate::{PATIENCE, Server, watchdog::Watchdog};

/// A client of the shared server that sees only what this test makes. Dropping it deletes the
/// tenant's sandboxes and snapshots.
pub struct Tenant {
    pub name: String,
    pub api_key: String,
    client: Client,
    _watchdog: Watchdog,
}

/// A new tenant of the shared server.
pub async fn tenant() -> Tenant {
    let server = Server::shared();
    let watchdog = Watchdog::start(server.log_from_now());
    let name = format!("test-{:08x}", rand::random::<u32>());
    let key = server.client().await.create_key(&name, false).await.expect("creating a key");
    let client = Client::connect(&server.url(), &key.secret).await.expect("connecting");
    Tenant { name, api_key: key.secret, client, _watchdog: watchdog }
}

impl Tenant {
    /// A running sandbox of `base`.
    pub async fn sandbox(&self) -> Sandbox {
        self.sandbox_with(<_>::default()).await
    }

    pub async fn sandbox_with(&self, options: v1::SandboxOptions) -> Sandbox {
        let request = v1::CreateRequest { options: Some(options), ..<_>::default() };
        self.create_with(request).await.expect("creating a sandbox")
    }

    /// The environment that points a client program at the shared server as this tenant.
    pub fn variables(&self) -> Vec<(String, String)> {
        let mut variables = Server::shared().variables();
        for (_, key) in variables.iter_mut().filter(|(name, _)| name.ends_with("_API_KEY")) {
            key.clone_from(&self.api_key);
        }
        variables
    }
}

impl Deref for Tenant {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        // The test's own runtime, which drives its connection, is blocked here.
        let clear = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let cleared = async { tokio::time::timeout(PATIENCE, clear(&self.api_key)).await };
            runtime.expect("a runtime").block_on(cleared)
        };
        let outcome = thread::scope(|scope| scope.spawn(clear).join());
        if !thread::panicking() {
            assert!(matches!(outcome, Ok(Ok(Ok(())))), "cleaning up: {outcome:?}");
        }
    }
}

async fn clear(api_key: &str) -> Result<()> {
    let client = Client::connect(&Server::shared().url(), api_key).await?;
    for sandbox in client.list().await? {
        match client.sandbox(sandbox.id).delete().await {
            // Its retention may have run out since the listing.
            Err(error) if error.reason() == Some(Reason::SandboxNotFound) => {}
            outcome => outcome?,
        }
    }
    for snapshot in client.list_snapshots().await?.iter().filter(|snapshot| !snapshot.shared) {
        client.delete_snapshot(&snapshot.id).await?;
    }
    Ok(())
}

/// A sandbox with its [`Tenant`]. Keep it for as long as its children are in use.
pub struct TestSandbox {
    sandbox: Sandbox,
    pub tenant: Tenant,
}

/// A running sandbox of `base` on the shared server, in a new tenant.
pub async fn sandbox() -> TestSandbox {
    let tenant = tenant().await;
    TestSandbox { sandbox: tenant.sandbox().await, tenant }
}

impl Deref for TestSandbox {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}
