//! `.dockerignore`: patterns start at the context's root, and the last one that matches decides.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use glob::{MatchOptions, Pattern};

const WHOLE_PARTS: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

#[derive(Default)]
pub struct Ignored(Vec<Rule>);

struct Rule {
    pattern: Pattern,
    excepts: bool,
}

impl Ignored {
    pub fn parse(text: &str) -> Result<Self> {
        let lines = super::instructions::plain(text)?.lines();
        let rules = lines.filter(|line| !line.starts_with('#') && !line.trim().is_empty());
        let rule = |line: &str| {
            let exception = line.trim().strip_prefix('!');
            let path = within(exception.unwrap_or(line).trim().as_ref());
            let pattern = pattern(&path.to_string_lossy()).with_context(|| line.to_owned())?;
            Ok(Rule { pattern, excepts: exception.is_some() })
        };
        rules.map(rule).collect::<Result<_>>().map(Self)
    }

    pub fn covers(&self, path: &Path) -> bool {
        let matches = |rule: &&Rule| {
            let mut parents = path.ancestors().filter(|it| !it.as_os_str().is_empty());
            parents.any(|it| rule.pattern.matches_path_with(it, WHOLE_PARTS))
        };
        self.0.iter().rfind(matches).is_some_and(|rule| !rule.excepts)
    }

    /// If not, nothing under an ignored directory needs a look.
    pub fn has_exceptions(&self) -> bool {
        self.0.iter().any(|rule| rule.excepts)
    }
}

/// From Docker's dialect, which has escapes, `[^a]`, and `**` inside a name.
fn pattern(text: &str) -> Result<Pattern> {
    let part = |part: &str| {
        let (mut letters, mut glob) = (part.chars(), String::new());
        while let Some(letter) = letters.next() {
            match letter {
                '\\' => glob += &Pattern::escape(&letters.next().unwrap_or('\\').to_string()),
                '^' if glob.ends_with('[') => glob.push('!'),
                '*' if glob.ends_with('*') && part != "**" => {}
                _ => glob.push(letter),
            }
        }
        if part.starts_with("**") && part != "**" { format!("**/{glob}") } else { glob }
    };
    Ok(Pattern::new(&text.split('/').map(part).collect::<Vec<_>>().join("/"))?)
}

/// Relative to the context's root, which `/` and `..` cannot leave.
pub fn within(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
    }
    clean
}

#[test]
fn rules_have_dockers_meaning() {
    let rules =
        "\u{feff}*.md\r\n!README.md\n# x\n\n /build/ \n**/*.pyc\nv[^1]\n**.log\n!build/keep";
    assert!(Ignored::parse("# secrets\r.env\r").is_err());
    let ignored = Ignored::parse(rules).unwrap();
    for path in ["a.md", "build", "build/x/y", "a.pyc", "s/t/a.pyc", "v2", "s/a.log"] {
        assert!(ignored.covers(path.as_ref()), "{path}");
    }
    for path in ["", "README.md", "s/a.md", "s/build", "build/keep/x", "v1", "# x"] {
        assert!(!ignored.covers(path.as_ref()), "{path}");
    }
}
