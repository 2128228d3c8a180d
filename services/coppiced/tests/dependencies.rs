use std::process::Command;

#[test]
fn coppiced_links_no_client_of_etcd_kafka_or_s3() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args("tree --frozen --package coppiced --edges normal --prefix none".split(' '));
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    let crates: Vec<_> = tree.lines().filter_map(|line| line.split(' ').next()).collect();
    assert!(crates.contains(&"redb"), "{tree}");
    for client in ["etcd", "kafka", "aws-"] {
        assert_eq!(crates.iter().find(|name| name.contains(client)), None);
    }
}
