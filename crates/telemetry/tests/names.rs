//! The dashboard and the manual name only metrics that the code emits.

use std::{collections::BTreeSet, fs};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn first_word(text: &str) -> &str {
    text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').next().unwrap()
}

/// Without `coppice_`. A histogram also has its three series.
fn emitted() -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let sources =
        ["crates", "services"].map(|top| glob::glob(&format!("{ROOT}/{top}/**/src/**/*.rs")));
    for path in sources.into_iter().flat_map(Result::unwrap) {
        let code = fs::read_to_string(path.unwrap()).unwrap().replace(char::is_whitespace, "");
        for (kind, endings) in [
            ("counter", &[""][..]),
            ("gauge", &[""]),
            ("histogram", &["", "_bucket", "_count", "_sum"]),
        ] {
            for name in code.split(&format!("{kind}!(\"coppice_")).skip(1).map(first_word) {
                names.extend(endings.iter().map(|ending| format!("{name}{ending}")));
            }
        }
    }
    names
}

fn read(path: &str) -> String {
    fs::read_to_string(format!("{ROOT}/{path}")).unwrap()
}

#[test]
fn the_dashboard_names_only_metrics_that_exist() {
    let dashboard = read("deploy/grafana/coppice.json");
    serde_json::from_str::<serde_json::Value>(&dashboard).unwrap();
    let named: BTreeSet<_> =
        dashboard.split("coppice_").skip(1).map(|it| first_word(it).into()).collect();
    assert!(named.len() > 20);
    assert_eq!(Vec::from_iter(named.difference(&emitted())), Vec::<&String>::new());
}

#[test]
fn the_manual_lists_only_metrics_that_exist() {
    let manual = read("docs/observability.md");
    let table = manual.split("| `coppice_` |").nth(1).unwrap().split("\n\n").next().unwrap();
    let cells = table.lines().filter_map(|row| row.strip_prefix("| ")?.split(" | ").next());
    let quoted = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    let named: BTreeSet<_> = quoted.map(|it| first_word(it).into()).collect();
    assert!(named.len() > 20);
    assert_eq!(Vec::from_iter(named.difference(&emitted())), Vec::<&String>::new());
}
