//! Checkpoints, grading, leases, quotas, nodes and events.

use coppice_tests::{Server, tenant};
use serde_json::{Value, json};

use super::{Cli, assert_says};

#[tokio::test]
async fn checkpoints_make_a_tree_to_roll_back_in_and_grade_from() {
    let tenant = tenant().await;
    let cli = Cli::of(&tenant);
    let id = &cli.ok(&["start", "-l", "run=7"]).await;
    let sh = async |id: &str, script: &str| cli.ok(&["exec", id, "-c", script]).await;
    sh(id, "echo clean | tee answer tool").await;
    let clean = &cli.ok(&["checkpoint", id, "-l", "step=0"]).await;
    sh(id, "echo first > answer").await;
    let first = &cli.ok(&["checkpoint", id]).await;
    cli.ok(&["rollback", id, clean]).await;
    sh(id, "echo second | tee answer tool").await;
    let second = &cli.ok(&["checkpoint", id]).await;
    sh(id, "rm answer").await;
    cli.ok(&["rollback", id]).await;

    let graft = ["fork", "--snapshot", clean, "--graft-from", id, "--graft", "/home/user/answer"];
    let grader = &cli.ok(&[&graft[..], &["--priority", "high", "-l", "run=7"]].concat()).await;
    assert_eq!(sh(grader, "cat answer tool").await, "second\nclean");
    assert_eq!(cli.json(&["promote", first, "--name", "best"]).await["node_local"], false);
    assert_eq!(cli.ok(&["snapshot", "ls", "-q", "-l", "step=0"]).await, *clean);
    let drawn =
        [&*format!("├─ {first}  best"), &format!("└─ {second}"), id, "checkpoint step=0", "iB"];
    assert_says(&cli.ok(&["tree", clean]).await, &drawn);
    let tree = cli.json(&["tree", clean]).await;
    assert_eq!([&tree[2]["depth"], &tree[2]["sandboxes"]], [&json!(1), &json!([id])]);
    assert!(tree[2]["total_bytes"].as_u64() > tree[0]["total_bytes"].as_u64());

    assert_says(&cli.fails(1, &["rm", "-l", "run=6", "-l", "run=7"]).await, &["once"]);
    assert_eq!(cli.ok(&["rm", "-l", "run=7"]).await, "deleted 2");
    let (_events, mut lines) = cli.follow(&["events", "--json", "--since", "1h", id]);
    let mut kinds = Vec::new();
    while !kinds.contains(&json!("EVENT_KIND_ENDED")) {
        let event: Value =
            serde_json::from_str(&lines.next_line().await.unwrap().unwrap()).unwrap();
        kinds.push(event["kind"].clone());
    }
    assert_eq!(kinds.iter().filter(|kind| *kind == "EVENT_KIND_ROLLED_BACK").count(), 2);
}

#[tokio::test]
async fn a_quota_holds_a_batch_back_and_a_released_lease_takes_its_sandboxes_along() {
    let tenant = tenant().await;
    let (cli, admin) = (Cli::of(&tenant), Cli { variables: Server::shared().variables() });
    let lease = tenant.named_lease("run").await.unwrap();
    assert_says(
        &cli.fails(1, &["quota", "set", &tenant.name, "--cpus", "9"]).await,
        &["FORBIDDEN"],
    );
    admin.ok(&["quota", "set", &tenant.name, "--sandboxes", "2"]).await;
    admin.ok(&["quota", "set", &tenant.name, "--cpus", "9"]).await;
    assert_says(&admin.ok(&["quota", "ls"]).await, &[&format!("{}\t2\t9\t-", tenant.name)]);

    let start =
        ["start", "-n", "3", "--priority", "high", "--max-wait", "2s", "--lease", lease.id()];
    let start = [&start[..], &["--idle-pause", "1h", "--idempotency-key", "once"]].concat();
    assert_says(&cli.fails(1, &start).await, &["NO_CAPACITY", "2 of 3 sandboxes started"]);
    admin.ok(&["quota", "rm", &tenant.name]).await;
    let started = cli.ok(&start).await;
    assert_eq!(cli.json(&["ls", "--lease", lease.id()]).await.as_array().unwrap().len(), 3);
    let record = cli.json(&["inspect", started.lines().next().unwrap()]).await;
    assert_eq!(record["lifecycle"]["idle_pause"], "3600s");
    assert_says(&cli.ok(&["node", "ls"]).await, &[record["node_id"].as_str().unwrap(), "ready"]);

    assert_says(&cli.ok(&["lease", "ls"]).await, &[&format!("{}\trun\theld", lease.id())]);
    assert_eq!(cli.json(&["lease", "release", "run"]).await, json!({"id": "run", "error": null}));
    assert_eq!(cli.ok(&["ls"]).await, "");
}

mod heavy {
    use super::*;

    #[tokio::test]
    async fn a_drained_node_puts_its_sandboxes_to_sleep_and_a_disk_fork_has_no_processes() {
        let server = Server::start(&[]);
        let cli = Cli { variables: server.variables() };
        let (node, id) = (&cli.ok(&["node", "ls", "-q"]).await, &cli.ok(&["start"]).await);
        cli.ok(&["exec", id, "-c", "echo kept > note; sleep 600 &"]).await;
        assert_eq!(cli.json(&["node", "drain", node]).await, json!({"moved": 0, "asleep": 1}));
        assert_says(&cli.ok(&["ls", "--node", node]).await, &[id, "asleep"]);
        assert_says(&cli.fails(1, &["doctor", "--json"]).await, &[r#""ok":false"#, "drain --undo"]);

        cli.ok(&["node", "drain", "--undo", node]).await;
        let look =
            async |id: &str| cli.ok(&["exec", id, "-c", "cat note; pgrep -c sleep; :"]).await;
        assert_eq!(look(id).await, "kept\n1");
        assert_eq!(look(&cli.ok(&["fork", "--disk-only", id]).await).await, "kept\n0");
    }
}
