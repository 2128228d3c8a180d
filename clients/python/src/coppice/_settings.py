"""Where the server is, and the key to show it. The rules are those of the `coppice` CLI."""

import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from coppice.errors import SettingsError

URL, API_KEY, CA_FILE = "COPPICE_URL", "COPPICE_API_KEY", "COPPICE_CA_FILE"
DATA_DIR, PROFILE = "COPPICE_DATA_DIR", "COPPICE_PROFILE"
LARGEST_FILE = 64 << 10
# Nothing is expanded. A value may be quoted, and ` #` outside quotes begins a comment.
_ASSIGNMENT = re.compile(
    r"""(?:export )?\s*([A-Za-z_][A-Za-z0-9_]*)\s*=\s*"""
    r"""(?:"([^"]*)"|'([^']*)'|(?![\s"'])(.*?))\s*(?: \#.*)?"""
)


@dataclass(frozen=True)
class Gateway:
    scheme: str
    host: str
    port: int

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


@dataclass(frozen=True)
class Settings:
    gateways: tuple[Gateway, ...]
    api_key: str = field(repr=False)
    ca_file: str | None

    def tls(self) -> ssl.SSLContext | None:
        if all(gateway.scheme == "http" for gateway in self.gateways):
            return None
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise SettingsError(f"cannot use the CA file {self.ca_file}: {error}") from None
        # This flag refuses certificates that the CLI takes.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.set_alpn_protocols(["h2"])
        return context


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def resolve(
    url: str | None,
    api_key: str | None,
    ca_file: str | os.PathLike[str] | None,
    profile: str | None,
) -> Settings:
    if profile and (url or api_key):
        raise SettingsError("give a profile, or a URL and a key, but not both")
    if not (url or api_key) and (stored := _profile(profile or _variable(PROFILE))):
        url, api_key, found_ca_file = _complete(None, None, stored)
    else:
        url, api_key, found_ca_file = url or _variable(URL), api_key or _variable(API_KEY), None
        ca_file = ca_file or _variable(CA_FILE)
        if not (url and api_key):
            url, api_key, found_ca_file = _complete(url, api_key, _local_file())
    ca_file = ca_file or found_ca_file
    if not re.fullmatch(r"[!-~]+", api_key := api_key.strip()):
        raise SettingsError("the API key holds characters that no key has")
    # Checked before the split, since a password can hold a comma, and later errors show the URL.
    if "@" in url:
        raise SettingsError("a URL must hold no user name or password; an API key logs in")
    gateways = tuple(_gateway(each.strip()) for each in url.split(",") if each.strip())
    if not gateways:
        raise SettingsError(f"{URL} names no server")
    return Settings(gateways, api_key, os.path.abspath(ca_file) if ca_file else None)


def _profile(name: str | None) -> Path | None:
    """The one that is named, or else the one in use, unless variables name a server."""
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    directory = Path(config, "coppice/profiles")
    if not name:
        in_use = directory / "in-use"
        chosen = os.path.islink(in_use) and not (_variable(URL) or _variable(API_KEY))
        return in_use if chosen else None
    path = directory / f"{name}.env"
    if not (re.fullmatch(r"[^\W_][\w.-]*", name) and os.path.exists(path)):
        raise SettingsError(f"there is no profile {name}; see `coppice profile ls`")
    return path


def _local_file() -> Path:
    return Path(os.environ.get(DATA_DIR) or "/var/lib/coppice") / "client.env"


def _complete(url: str | None, api_key: str | None, path: Path) -> tuple[str, str, Path | None]:
    """Takes what is missing from a file, whose key goes only to its own URL."""
    keyless = SettingsError(
        f"the URL is given but {API_KEY} is not; set it to a key of that server"
    )
    try:
        stored = _read(path)
    except SettingsError as error:
        raise (keyless if url else error) from None
    if url and url.rstrip("/") != stored.get(URL, "").rstrip("/"):
        raise keyless
    if api_key:
        stored[API_KEY] = api_key
    for name in (URL, API_KEY):
        if not stored.get(name):
            raise SettingsError(f"{path} does not set {name}")
    ca_file = path.parent / stored[CA_FILE] if stored.get(CA_FILE) else None
    return stored[URL], stored[API_KEY], ca_file


def _read(path: Path) -> dict[str, str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(LARGEST_FILE + 1)
    except (OSError, UnicodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        remedy = f"point {DATA_DIR} at a running coppiced's data, or set {URL} and {API_KEY}"
        raise SettingsError(f"cannot read {path}: {why}; {remedy}") from None
    if len(text) > LARGEST_FILE:
        raise SettingsError(f"{path}: larger than {LARGEST_FILE >> 10} KiB")
    variables = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line and not line.startswith("#"):
            # The line itself stays out of the message, as it may hold the key.
            if not (match := _ASSIGNMENT.fullmatch(line)):
                raise SettingsError(f"{path}: line {number} is not NAME=value")
            variables[match[1]] = match[2] or match[3] or match[4] or ""
    return variables


def _gateway(url: str) -> Gateway:
    try:
        parts = urlsplit(url)
        default_port = {"http": 80, "https": 443}[parts.scheme]
        if parts.hostname and parts.path in ("", "/"):
            host = parts.hostname.encode("idna").decode()
            return Gateway(parts.scheme, host, parts.port or default_port)
    except KeyError, ValueError:
        pass
    raise SettingsError(f"a URL must be http://HOST:PORT or https://HOST:PORT, not {url!r}")
