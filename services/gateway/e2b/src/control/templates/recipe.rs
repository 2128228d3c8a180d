//! From E2B's description of a build to a recipe.

use coppice_proto::v1::{
    CopyStep, Image, Recipe, RunStep, Step, UserStep, VariablesStep, recipe::Source, step::Action,
};
use serde::Deserialize;

use crate::{
    control::request::{Api, Others},
    error::{HttpError, Result},
};

/// Every E2B template has this account, with sudo.
const DEFAULT_USER: &str = "user";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewRecipe {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Login>,
    force: Option<bool>,
    steps: Option<Vec<NewStep>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Login {
    Registry {
        username: String,
        password: String,
    },
    Gcp {
        #[serde(rename = "serviceAccountJson")]
        key: String,
    },
    Aws {},
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewStep {
    #[serde(rename = "type")]
    kind: String,
    args: Option<Vec<String>>,
    files_hash: Option<String>,
    force: Option<bool>,
}

impl NewRecipe {
    pub fn native(self, api: &Api) -> Result<Recipe> {
        self.others.refuse("")?;
        let steps = self.steps.unwrap_or_default().into_iter().map(NewStep::native);
        let steps = steps.collect::<Result<Vec<_>>>()?;
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let source = match (given(self.from_image), given(self.from_template)) {
            (Some(_), Some(_)) => {
                return Err(HttpError::invalid("give `fromImage` or `fromTemplate`, not both"));
            }
            (Some(reference), None) => {
                Some(Source::Image(image(reference, self.from_image_registry)?))
            }
            (None, Some(template)) => Some(Source::Template(api.template(&template)?)),
            (None, None) => None,
        };
        let needs_user = matches!(source, Some(Source::Image(_))) && !is_dockerfile(&steps);
        Ok(Recipe {
            source,
            user: needs_user.then(|| user(DEFAULT_USER)),
            directory: String::new(),
            steps,
            start_command: self.start_cmd,
            ready_command: self.ready_cmd,
            force: self.force == Some(true),
        })
    }
}

/// By how SDKs begin one. It gets the default user only when it names it, so that its own
/// `useradd -u 1000` works.
fn is_dockerfile(steps: &[Step]) -> bool {
    let opening = [Action::User(user("root")), Action::Directory("/".into())];
    steps.iter().take(2).filter_map(|step| step.action.as_ref()).eq(&opening)
}

fn image(reference: String, login: Option<Login>) -> Result<Image> {
    let (username, password) = match login {
        None => Default::default(),
        Some(Login::Registry { username, password }) => (username, password),
        Some(Login::Gcp { key }) => ("_json_key".into(), key),
        Some(Login::Aws {}) => {
            return Err(HttpError::invalid(
                "Coppice does not support `aws` registry credentials; give the user name `AWS` \
                 and the password that `aws ecr get-login-password` prints",
            ));
        }
    };
    Ok(Image { reference, username, password })
}

fn user(name: &str) -> UserStep {
    UserStep { user: word(name), create: true, sudo: name == DEFAULT_USER }
}

/// E2B expands variables, and a backslash is a character like any other.
fn word(text: &str) -> String {
    text.replace('\\', r"\\")
}

impl NewStep {
    fn native(self) -> Result<Step> {
        let arguments = self.args.unwrap_or_default();
        let at = |index: usize| arguments.get(index).map_or("", String::as_str);
        let action = match self.kind.to_ascii_uppercase().as_str() {
            "RUN" => {
                Action::Run(RunStep { argv: Vec::new(), script: at(0).into(), user: word(at(1)) })
            }
            "COPY" | "ADD" => Action::Copy(CopyStep {
                upload_key: self.files_hash.unwrap_or_default(),
                sources: vec![at(0).into()],
                destination: word(at(1)),
                owner: word(at(2)),
                mode: mode(at(3))?,
            }),
            "ENV" | "ARG" if arguments.len() % 2 == 1 => {
                return Err(HttpError::invalid("a variable in an ENV step has no value"));
            }
            kind @ ("ENV" | "ARG") => Action::Variables(VariablesStep {
                values: arguments.chunks(2).map(|pair| (pair[0].clone(), word(&pair[1]))).collect(),
                build_only: kind == "ARG",
            }),
            "WORKDIR" => Action::Directory(word(at(0))),
            "USER" => Action::User(user(at(0))),
            other => return Err(HttpError::unsupported(&format!("{other:.64}"))),
        };
        Ok(Step { action: Some(action), force: self.force == Some(true) })
    }
}

fn mode(octal: &str) -> Result<Option<u32>> {
    let parsed = (!octal.is_empty()).then(|| u32::from_str_radix(octal, 8)).transpose();
    parsed.map_err(|_| HttpError::invalid(format!("`{octal:.64}` is no octal mode")))
}
