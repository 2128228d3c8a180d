use std::io;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: that needs root, with CAP_SYS_ADMIN and CAP_NET_ADMIN")]
    Privilege { action: &'static str },
    #[error("cannot open /dev/net/tun ({0}): load the tun module, or pass the device in")]
    TunDevice(io::Error),
    #[error("the kernel refused the redirect rules ({0}): load nf_tables and nft_tproxy")]
    Tproxy(io::Error),
    #[error("cannot read /etc/resolv.conf ({0}): name a server with --dns-server")]
    ResolvConf(io::Error),
    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: io::Error },
}

impl Error {
    /// For `map_err`. `action` completes "cannot ...".
    pub(crate) fn trying(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| match cause.kind() {
            io::ErrorKind::PermissionDenied => Self::Privilege { action },
            _ => Self::System { action, cause },
        }
    }
}
