//! What the guest says of itself.

use coppice_client::{Command, v1};
use coppice_tests::{SandboxExt, sandbox};

#[tokio::test]
async fn the_guest_reports_its_metrics_log_and_environment() {
    let sandbox = sandbox().await;
    sandbox.sh(Command::argv(["echo", "secret"]).id("logged")).await;
    let (mut monitor, id) = (sandbox.client().raw().monitor(), || sandbox.id().to_owned());

    let metrics = monitor.get_metrics(v1::GetMetricsRequest { sandbox_id: id() }).await.unwrap();
    let now = *metrics.get_ref().metrics.last().unwrap();
    assert!(now.cpus == 1 && (0.0..=100.0).contains(&now.cpu_used_percent), "{now:?}");
    assert!((400 << 20..=512 << 20).contains(&now.memory_total_bytes), "{now:?}");
    assert!((1..now.memory_total_bytes).contains(&now.memory_used_bytes), "{now:?}");
    assert!((100 << 20..now.disk_total_bytes).contains(&now.disk_used_bytes), "{now:?}");

    let logs = monitor.get_logs(v1::GetLogsRequest { sandbox_id: id() }).await.unwrap();
    let logs = format!("{:?}", logs.get_ref().entries);
    assert!(logs.contains("logged ended with code 0") && !logs.contains("secret"), "{logs}");

    let env =
        monitor.get_environment(v1::GetEnvironmentRequest { sandbox_id: id() }).await.unwrap();
    assert_eq!(env.get_ref().env["COPPICE_SANDBOX_ID"], id());
}
