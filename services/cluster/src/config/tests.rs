use std::fs;

use tempfile::TempDir;

use super::*;

type Etcd = coppice_records_etcd::Config;

fn load(toml: &str, variables: &[(&str, &str)]) -> Result<Config> {
    let directory = TempDir::new().unwrap();
    let file = directory.path().join("coppice.toml");
    fs::write(&file, toml).unwrap();
    let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
    Config::from_sources(Some(&file), variables)
}

fn complaint(toml: &str, variables: &[(&str, &str)]) -> String {
    format!("{:#}", load(toml, variables).and_then(|it| it.check()).unwrap_err())
}

#[test]
fn the_environment_overrides_the_file_and_text_stays_text() {
    let toml = "\u{feff}[node]\r\nmax_sandboxes = 5\r\n\r\nspare_vms = 3\r\n[etcd]\r\nuser = 'a'";
    let variables = [
        ("COPPICE_NODE__MAX_SANDBOXES", "7\r"),
        ("COPPICE_NODE__SPARE_VMS", ""),
        ("COPPICE_NODE__LISTEN", "[::]:0"),
        ("COPPICE_NODE__CACHE_SIZE", "2 GiB"),
        ("COPPICE_ETCD__PASSWORD", "007"),
        ("COPPICE_ETCD__ENDPOINTS", r#"["http://a:1", "http://b:2"]"#),
        ("COPPICE_URL", "belongs to clients"),
    ];
    let config = load(toml, &variables).unwrap();
    let (node, etcd) = (config.table::<Node>().unwrap(), config.table::<Etcd>().unwrap());
    assert_eq!((node.options().max_sandboxes, node.options().spare_vms), (7, 3));
    assert_eq!((node.listen.port(), node.options().cache_size.as_u64()), (0, 2 << 30));
    assert_eq!((etcd.user.unwrap(), etcd.password.unwrap()), ("a".into(), "007".into()));
    assert_eq!(config.endpoints(), ["http://a:1", "http://b:2"]);
}

#[test]
fn a_secret_comes_from_a_file_that_only_its_user_needs() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("secret").display().to_string();
    fs::write(&path, "\u{feff} pass word\r\n").unwrap();
    let absent = "[kafka.sasl]\nmechanism = 'PLAIN'\nuser = 'a'\npassword = { file = '/absent' }\n";
    for config in [
        load(&format!("{absent}[etcd]\npassword = {{ file = '{path}' }}"), &[]),
        load(
            &format!("{absent}[etcd]\npassword = 'old'"),
            &[("COPPICE_ETCD__PASSWORD__FILE", &path)],
        ),
    ] {
        assert_eq!(config.unwrap().table::<Etcd>().unwrap().password.unwrap(), " pass word");
    }
    assert!(complaint(absent, &[]).starts_with("`kafka.sasl.password`: cannot read /absent"));
    let both = [("COPPICE_ETCD__PASSWORD", "a"), ("COPPICE_ETCD__PASSWORD__FILE", &path)];
    assert!(complaint("", &both).ends_with("not both"));
}

#[test]
fn an_unknown_key_is_named_with_its_source_whichever_table_it_is_in() {
    let refusal = |toml, variables| load(toml, variables).err().unwrap().to_string();
    for (toml, named) in [
        ("[node]\ncache = 1", "coppice.toml: unknown key `node.cache`"),
        ("[kafka.tls]\ncert = 'a'", "coppice.toml: unknown key `kafka.tls.cert`"),
        ("[s3]\nbuckit = { file = '/absent' }", "coppice.toml: unknown key `s3.buckit`"),
        ("[nodes]", "coppice.toml: unknown table `nodes`"),
    ] {
        assert!(refusal(toml, &[]).contains(named), "{}", refusal(toml, &[]));
    }
    let variable = refusal("", &[("COPPICE_GATEWAY__PORT", "1")]);
    assert!(
        variable.starts_with("COPPICE_GATEWAY__PORT: unknown key `gateway.port`"),
        "{variable}"
    );
}

#[test]
fn a_bad_value_is_named_by_its_key_or_line_and_never_shown() {
    for (toml, named) in [
        ("[etcd]\npassword = 987654", "`etcd.password` must be a string"),
        ("[etcd]\n\npassword = \"987654", "line 3"),
        ("[etcd]\nendpoints = '987654'", "`etcd.endpoints` must be a list"),
        ("[node]\nspare_vms = -987654", "`node.spare_vms` must be a whole number"),
        ("[node]\nhypervisor = 'auto'", "`node.hypervisor`"),
        ("[cluster]\nadvertise = 'a:1'", "without a port"),
        ("[gateway]\ntls_key = 'a'", "`gateway.tls_cert`"),
        ("node = 987654", "`node` must be a table"),
    ] {
        let complaint = complaint(toml, &[]);
        assert!(complaint.contains(named) && !complaint.contains("987654"), "{complaint}");
    }
}

#[test]
fn the_manual_has_every_key_and_its_example_is_understood() {
    let manual = include_str!("../../../../docs/configuration.md");
    let example = manual.split("```").nth(1).unwrap().strip_prefix("toml").unwrap();
    load(example, &[]).unwrap();
    for (table, _) in TABLES {
        let section = manual.split("\n## ").find(|it| it.starts_with(&format!("`[{table}]`")));
        let refusal = load(&format!("{table}.unknown = 1"), &[]).err().unwrap().to_string();
        for key in refusal.rsplit_once(" are ").unwrap().1.split(", ") {
            assert!(section.unwrap().contains(&format!("`{key}")), "{table}.{key}");
        }
    }
}
