use coppice_client::v1;
use coppice_tests::{SandboxExt, sandbox};

#[tokio::test]
async fn a_snapshot_with_memory_starts_at_another_size_and_boots_only_once_for_it() {
    let source = sandbox().await;
    source.sh("sudo sysctl -q vm.dirty_writeback_centisecs=0; echo unsynced > note").await;
    let request = v1::CreateRequest {
        template: source.snapshot().await.unwrap().id,
        resources: Some(v1::Resources { cpus: 2, memory_mib: 256, disk_mib: 0 }),
        ..<_>::default()
    };
    let describe = async || {
        let resized = source.tenant.create_with(request.clone()).await.unwrap();
        assert_eq!(resized.sh("echo $(nproc) $(<note)").await, "2 unsynced");
        // The kernel chooses init's stack address at random in each boot.
        resized.sh("sudo grep stack /proc/1/maps").await
    };
    assert_eq!(describe().await, describe().await);
}
