//! Keeps `docs/guarantees.md` from naming a test that is gone.

use std::{fs, path::Path};

use crate::paths;

fn add_sources(directory: &Path, text: &mut String) {
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() && !path.ends_with("node_modules") {
            add_sources(&path, text);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            *text += &fs::read_to_string(path).unwrap();
        }
    }
}

#[test]
fn every_test_that_the_guarantees_name_exists() {
    let (root, mut sources) = (paths::root(), String::new());
    for directory in ["crates", "services", "tests"] {
        add_sources(&root.join(directory), &mut sources);
    }
    let page = fs::read_to_string(root.join("docs/guarantees.md")).unwrap();
    let is_test = |code: &&str| code.split('_').count() > 3;
    let named: Vec<_> = page.split('`').skip(1).step_by(2).filter(is_test).collect();
    let gone: Vec<_> = named.iter().filter(|it| !sources.contains(&format!("fn {it}("))).collect();
    assert!(named.len() > 10 && gone.is_empty(), "no test is called {gone:?}");
}
