//! An image's configuration: its layers' identities, and what commands start with.

use coppice_proto::{Reason, internal::GuestDefaults};
use serde::Deserialize;
use tonic::Result;

use crate::{Layer, MAX_LAYERS, invalid, layer::digest_of, manifest::parse};

const MAX_DEFAULTS_BYTES: usize = 256 << 10;

/// Docker writes `null` for much of what is unset.
#[derive(Deserialize)]
pub struct Config {
    architecture: Option<String>,
    os: Option<String>,
    config: Option<Process>,
    rootfs: RootFs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    user: Option<String>,
    env: Option<Vec<String>>,
    working_dir: Option<String>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let config: Self = parse("configuration", bytes)?;
        match (config.os.as_deref().unwrap_or(""), config.architecture.as_deref().unwrap_or("")) {
            ("linux" | "", "amd64" | "") => Ok(config),
            (os, architecture) => Err(Reason::ImageNotFound
                .error(format!("the image is for {os:.32}/{architecture:.32}, not linux/amd64"))),
        }
    }

    /// Gives each layer its diff id and chain id.
    pub fn identify(&self, layers: &mut [Layer]) -> Result<()> {
        let diff_ids = self.rootfs.diff_ids.as_deref().unwrap_or_default();
        if layers.len() > MAX_LAYERS {
            return Err(invalid(format!("the image has more than {MAX_LAYERS} layers")));
        }
        if diff_ids.len() != layers.len() {
            return Err(invalid("the image's manifest and configuration disagree on its layers"));
        }
        let mut below: Option<String> = None;
        for (layer, diff_id) in layers.iter_mut().zip(diff_ids) {
            crate::layer::check_digest(diff_id)?;
            layer.diff_id = diff_id.clone();
            layer.chain_id =
                below.map_or(diff_id.clone(), |below| digest_of(format!("{below} {diff_id}")));
            below = Some(layer.chain_id.clone());
        }
        Ok(())
    }

    pub fn defaults(self) -> Result<GuestDefaults> {
        let Process { user, env, working_dir } = self.config.unwrap_or_default();
        let (user, env) = (user.unwrap_or_default(), env.unwrap_or_default());
        // Unlike a Coppice template, an image starts its commands at the root.
        let directory = format!("/{}", working_dir.unwrap_or_default().trim_start_matches('/'));

        let texts = || env.iter().chain([&user, &directory]);
        if texts().map(String::len).sum::<usize>() > MAX_DEFAULTS_BYTES
            || texts().any(|it| it.contains('\0'))
        {
            return Err(invalid(format!(
                "the image's ENV, USER and WORKDIR hold NUL or are over {MAX_DEFAULTS_BYTES} bytes"
            )));
        }
        let pairs =
            env.iter().filter_map(|pair| pair.split_once('=')).filter(|(name, _)| !name.is_empty());
        let env = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        Ok(GuestDefaults { user, env, directory })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dockers_nulls_and_odd_variables_are_understood() {
        let text = br#"{"config":{"Env":["A=b=c","BARE","A2="],"User":null,"WorkingDir":"app"},"rootfs":{}}"#;
        let defaults = Config::parse(text).unwrap().defaults().unwrap();
        assert_eq!(defaults.env, [("A".into(), "b=c".into()), ("A2".into(), String::new())].into());
        assert_eq!((defaults.user.as_str(), defaults.directory.as_str()), ("", "/app"));
    }

    #[test]
    fn another_architecture_is_refused_by_name() {
        let refusal =
            Config::parse(br#"{"os":"linux","architecture":"arm64","rootfs":{}}"#).err().unwrap();
        assert!(refusal.message().contains("linux/arm64"), "{refusal}");
    }

    #[test]
    fn a_chain_id_depends_on_every_layer_below() {
        let top = |bottom: &str| {
            let diff_ids = Some(vec![digest_of(bottom), digest_of("top")]);
            let config =
                Config { architecture: None, os: None, config: None, rootfs: RootFs { diff_ids } };
            let mut layers = [Layer::default(), Layer::default()];
            config.identify(&mut layers).unwrap();
            layers[1].chain_id.clone()
        };
        assert_eq!(top("a"), digest_of(format!("{} {}", digest_of("a"), digest_of("top"))));
        assert_ne!(top("a"), top("b"));
    }
}
