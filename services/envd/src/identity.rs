//! Which sandbox this guest is, as of the last handshake.

use std::{collections::BTreeMap, sync::Arc};

use coppice_proto::{guest::DEFAULT_PATH, internal::GuestDefaults};
use parking_lot::Mutex;

pub struct Identity {
    pub sandbox_id: String,
    /// What every command starts with.
    pub env: BTreeMap<String, String>,
    /// What an empty path or directory means. If this is empty too, the user's home.
    pub directory: String,
    default_user: String,
}

impl Identity {
    pub fn new(sandbox_id: &str, template: &str, defaults: GuestDefaults) -> Self {
        let mut env = defaults.env;
        env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        let own = [
            ("COPPICE_SANDBOX_ID", sandbox_id),
            ("E2B_SANDBOX", "true"),
            ("E2B_SANDBOX_ID", sandbox_id),
            ("E2B_TEMPLATE_ID", template),
        ];
        env.extend(own.map(|(name, value)| (name.into(), value.into())));
        Self {
            sandbox_id: sandbox_id.into(),
            env,
            directory: defaults.directory,
            default_user: defaults.user,
        }
    }

    /// The user that a request means.
    pub fn user<'a>(&'a self, requested: &'a str) -> &'a str {
        [requested, &self.default_user].into_iter().find(|user| !user.is_empty()).unwrap_or("root")
    }
}

pub struct CurrentIdentity(Mutex<Arc<Identity>>);

impl Default for CurrentIdentity {
    fn default() -> Self {
        Self(Mutex::new(Arc::new(Identity::new("", "", GuestDefaults::default()))))
    }
}

impl CurrentIdentity {
    pub fn get(&self) -> Arc<Identity> {
        self.0.lock().clone()
    }

    pub fn replace(&self, identity: Identity) -> Arc<Identity> {
        std::mem::replace(&mut self.0.lock(), Arc::new(identity))
    }
}
