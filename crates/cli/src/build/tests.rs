use std::{fs, os::unix::fs::symlink, path::Path};

use coppice_client::{v1::step::Action, variables::expand};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use super::*;

fn plan_in(root: &Path, dockerfile: &str) -> Result<Plan> {
    let context = Context::open(root, &root.join("Dockerfile"))?;
    Plan::of(dockerfile, &context, [("GIVEN".into(), "$given".into())].into())
}

fn plan(dockerfile: &str) -> Result<Plan> {
    plan_in(tempfile::tempdir()?.path(), dockerfile)
}

fn actions(plan: Plan) -> Vec<Action> {
    plan.recipe.steps.into_iter().filter_map(|step| step.action).collect()
}

fn script(instruction: &str) -> String {
    match actions(plan(&format!("FROM x\n{instruction}")).unwrap()).pop() {
        Some(Action::Run(mut run)) => run.argv.pop().unwrap(),
        other => panic!("{other:?}"),
    }
}

fn entries(plan: Plan) -> Vec<String> {
    let mut tar = tar::Archive::new(&plan.uploads[0].tar);
    let name =
        |entry: io::Result<tar::Entry<_>>| entry.unwrap().path().unwrap().display().to_string();
    tar.entries().unwrap().map(name).collect()
}

#[test]
fn line_ends_marks_case_and_blank_lines_change_nothing() {
    let tidy = "FROM x\nENV A=b\nRUN a \\\n  && b\nRUN <<EOF\nc\nEOF\nUSER u\n";
    let untidy = "\u{feff}\r\n from x as y \r\n\r\n\tenv\tA=b\r\nRun a \\ \r\n\r\n # why\r\n  && b\r\nrun <<EOF\r\nc\r\nEOF\r\nuser u";
    assert_eq!(plan(untidy).unwrap().recipe, plan(tidy).unwrap().recipe);
}

#[test]
fn values_lose_their_quotes_and_keep_their_variables() {
    let dockerfile = r#"ARG GLOBAL=g
FROM x
ARG GLOBAL GIVEN=unused UNSET
ENV A="1 $V" B='$V\' C=a\ b\$V D="$V"x E="\n\"" F=${NO:-"d e"} G=
ENV OLD  two "$V" words"#;
    let mut found = Vec::new();
    for action in actions(plan(dockerfile).unwrap()) {
        let Action::Variables(step) = action else { panic!("{action:?}") };
        let value = |it: &str| expand(it, |name| (name == "V").then(|| "v".into())).unwrap();
        found.extend(step.values.iter().map(|(name, it)| format!("{name}={}", value(it))));
    }
    let expected =
        r#"GLOBAL=g|GIVEN=$given|A=1 v|B=$V\|C=a b$V|D=vx|E=\n"|F=d e|G=|OLD=two v words"#;
    assert_eq!(found.join("|"), expected);
}

#[test]
fn here_documents_reach_the_shell_and_shifts_are_none() {
    assert_eq!(
        script("RUN cat <<'A' >x && cat << B\n# $a\n\nA\nb\nB"),
        "cat <<'A' >x && cat << B\n# $a\n\nA\nb\nB"
    );
    assert_eq!(script("RUN <<-EOF\n\tFROM y\n\tEOF"), "FROM y\n");
    assert_eq!(script("RUN echo $((1 << 4)) '<<x' <<<y"), "echo $((1 << 4)) '<<x' <<<y");
}

#[test]
fn the_entry_point_and_health_check_become_start_and_ready_commands() {
    let dockerfile =
        "FROM x\nCMD [\"it's\"]\nENTRYPOINT [\"say\"]\nHEALTHCHECK --interval=5s CMD ok";
    let recipe = plan(dockerfile).unwrap().recipe;
    assert_eq!(recipe.start_command.unwrap(), r"'say' 'it'\''s'");
    assert_eq!(recipe.ready_command.unwrap(), "'/bin/sh' '-c' 'ok'");
}

#[test]
fn what_cannot_be_done_is_refused_by_line_and_name() {
    for (line, cause) in [
        ("FROM y", "several stages"),
        ("COPY --from=y a b", "--from is not"),
        ("RUN --mount=type=cache,target=/a b", "--mount is not"),
        ("ADD https://example.com/a b", "URL"),
        ("ONBUILD RUN a", "ONBUILD: it is not supported"),
        ("ENV A=${B%c}", "`%` form"),
        ("ENV A=\"b", "quote"),
        ("COPY $FROM_IMAGE b", "$FROM_IMAGE"),
        ("COPY missing b", "missing is not in the context"),
        ("RUN cat <<EOF", "EOF"),
        ("FORM x", "FORM: there is no such"),
    ] {
        let error = format!("{:#}", plan(&format!("FROM x\n{line}")).err().expect(line));
        assert!(error.starts_with("line 2") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_copy_takes_what_is_not_ignored_and_nothing_from_outside() {
    let context = tempfile::tempdir().unwrap();
    let root = context.path();
    fs::create_dir_all(root.join("cache/deep")).unwrap();
    for file in ["a.py", "secret", "cache/deep/keep", "cache/drop"] {
        fs::write(root.join(file), file).unwrap();
    }
    fs::write(root.join(".dockerignore"), ".*\nsecret\ncache\n!**/keep").unwrap();
    symlink("..", root.join("out")).unwrap();
    let copy = |sources: &str| plan_in(root, &format!("FROM x\nCOPY {sources} /app/"));

    assert_eq!(
        entries(copy(".").unwrap()),
        ["a.py", "cache", "cache/deep", "cache/deep/keep", "out"]
    );
    assert_eq!(entries(copy("../*.py none*").unwrap()), ["a.py"]);
    assert!(format!("{:#}", copy("secret").err().unwrap()).contains(".dockerignore"));
    assert!(format!("{:#}", copy("out").err().unwrap()).contains("out of the context"));

    let key = || copy("a.py").unwrap().uploads.remove(0).key;
    let before = key();
    fs::File::open(root.join("a.py")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(key(), before);
    fs::write(root.join("a.py"), "b.py").unwrap();
    assert_ne!(key(), before);
}

const KEYWORDS: &[&str] = &[
    "RUN ",
    "ENV ",
    "ARG ",
    "COPY ",
    "ADD ",
    "USER ",
    "WORKDIR ",
    "SHELL ",
    "CMD ",
    "HEALTHCHECK ",
    "ENTRYPOINT ",
    "FROM ",
    "# escape=",
    "EOF",
    "",
];
const PIECES: &[&str] = &[
    "a", "é", " ", "\t", "=", "\"", "'", "\\", "`", "$", "${", "}", ":-", "<<", "<<-", "EOF", "[",
    "]", "[\"a\"]", "--", "--chmod=", "*", "/", "..", "#", "\0",
];

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 2000,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_dockerfile_is_planned_or_refused_and_the_same_with_other_line_ends(
        lines in vec((select(KEYWORDS), vec(select(PIECES), 0..7)), 1..4),
    ) {
        let lines: Vec<_> = lines.iter().map(|(keyword, rest)| format!("{keyword}{}\n", rest.concat())).collect();
        let text = format!("FROM x\n{}", lines.concat());
        let recipe = |text: &str| plan(text).ok().map(|plan| plan.recipe);
        prop_assert_eq!(recipe(&text), recipe(&text.replace('\n', "\r\n")));
    }
}
