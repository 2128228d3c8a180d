import os

import pytest

import coppice

LOCAL = "COPPICE_URL=http://local:1\nCOPPICE_API_KEY=secret\n"


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    def resolve(file=LOCAL, arguments=(), **variables):
        (tmp_path / "client.env").write_bytes(file.encode())
        environment = {f"COPPICE_{name.upper()}": value for name, value in variables.items()}
        environment |= {"COPPICE_DATA_DIR": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path)}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            client = coppice.AsyncClient(*arguments)
        settings = client._rpc.settings
        assert settings.api_key not in repr(client) + repr(client._rpc)
        return " ".join([*map(str, settings.gateways), settings.api_key, settings.ca_file or "-"])

    return resolve


def test_arguments_beat_variables_and_the_local_file_fills_the_gaps(resolve):
    far = {"url": "http://far:2, https://[::1]", "api_key": "k1", "ca_file": "/ca"}
    assert resolve("broken", **far) == "http://far:2 https://[::1]:443 k1 /ca"
    assert resolve("broken", ("http://near:3", "k2"), **far) == "http://near:3 k2 /ca"
    assert resolve(api_key="k1") == "http://local:1 k1 -"
    assert resolve(url="http://local:1/") == "http://local:1 secret -"


def test_the_local_key_never_goes_to_another_url(resolve):
    for other in ("http://far:1", "http://local:12", "http://local:1,http://far:1"):
        with pytest.raises(coppice.SettingsError, match="COPPICE_API_KEY"):
            resolve(url=other)


def test_a_profile_is_taken_whole(resolve, tmp_path):
    profiles = tmp_path / "coppice/profiles"
    profiles.mkdir(parents=True)
    (profiles / "lab.env").write_text(
        "COPPICE_URL=https://a\nCOPPICE_API_KEY=k3\nCOPPICE_CA_FILE=c"
    )
    lab = f"https://a:443 k3 {profiles}/c"
    assert resolve(profile="lab", url="http://far:2", ca_file="/ca") == lab
    (profiles / "in-use").symlink_to("lab.env")
    assert resolve() == lab
    assert resolve(api_key="k1") == "http://local:1 k1 -"
    with pytest.raises(coppice.SettingsError, match="no profile"):
        resolve(profile="../../client")


def test_the_file_reads_the_same_however_it_was_saved(resolve):
    for file in (
        "\ufeffCOPPICE_URL=http://local:1\r\n\r\nCOPPICE_API_KEY=secret",
        "# mine\n  COPPICE_URL = \"http://local:1\" \nexport COPPICE_API_KEY='secret'\n\n",
        "COPPICE_URL=http://local:1  # checked\rCOPPICE_API_KEY='secret' # it's new\r",
        "COPPICE_URL=http://old:1\nCOPPICE_API_KEY=secret\nCOPPICE_URL=http://local:1\n",
    ):
        assert resolve(file) == "http://local:1 secret -"


def test_what_is_malformed_is_named_and_no_secret_is_shown(resolve):
    for line in ("secret", 'KEY="secret', "A;B=secret", "=secret", "A='a'secret"):
        with pytest.raises(coppice.SettingsError, match=r"env: line 3 is not NAME=value \("):
            resolve(LOCAL + line)
    logins = (f"http://me:secret{rest}@far" for rest in ("", ",x", "/x"))
    for url in ("far:1", "ftp://far", "http://far:x", "http://", ",", *logins):
        with pytest.raises(coppice.SettingsError) as raised:
            resolve(url=url, api_key="k1")
        assert "secret" not in str(raised.value)
