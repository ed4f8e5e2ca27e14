import json
from importlib.metadata import version

import pytest

from langchain_hivemem import settings
from tests.support.processes import hivemem


@pytest.fixture
def config_file(home):
    (home / ".hivemem").mkdir()
    return home / ".hivemem" / "config.toml"


def test_the_environment_overrides_the_file_and_the_file_overrides_the_default(monkeypatch):
    assert settings.get("embedding.provider") == "local"
    hivemem("config", "set", "embedding.provider", "none")
    assert settings.get("embedding.provider") == "none"
    monkeypatch.setenv("HIVEMEM_EMBEDDING_PROVIDER", "openai")
    assert "overrides it" in hivemem("config", "set", "embedding.provider", "gemini").stdout
    shown = json.loads(hivemem("config", "show", "--json").stdout)
    source = "$HIVEMEM_EMBEDDING_PROVIDER"
    assert {"key": "embedding.provider", "value": "openai", "source": source} in shown


def test_secrets_are_never_printed_and_only_the_owner_can_read_the_file(config_file):
    printed = [
        hivemem("config", "set", "openai.api_key", "sk-hunter2"),
        hivemem("config", "set", "project", "hunter2", "--secret"),
        hivemem("config", "set", "location", "postgresql://me:hunter2@127.0.0.1/db"),
        hivemem("config", "show"),
        hivemem("config", "show", "--json"),
    ]
    assert [done.returncode for done in printed] == [0] * 5
    assert "hunter2" not in "".join(done.stdout + done.stderr for done in printed)
    assert (settings.get("openai.api_key"), settings.get("project")) == ("sk-hunter2", "hunter2")
    assert config_file.stat().st_mode & 0o777 == 0o600


def test_saving_keeps_comments_and_an_empty_value_unsets(config_file):
    config_file.write_text('# ours\n"embedding.model" = "old"\n[embedding]\nprovider = "none"\n')
    hivemem("config", "set", "embedding.model", "new")
    hivemem("config", "set", "project", "shop")
    hivemem("config", "set", "embedding.provider", "")
    keys = ("embedding.model", "project", "embedding.provider")
    assert [settings.get(key) for key in keys] == ["new", "shop", "local"]
    assert "# ours" in config_file.read_text()


def test_a_relative_location_is_saved_as_an_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hivemem("config", "set", "location", "memory")
    assert settings.get("location") == str(tmp_path / "memory")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows_is_read(config_file, encoding):
    config_file.write_bytes('# Für alle\r\nproject = "Müller"\r\n'.encode(encoding))
    assert settings.get("project") == "Müller"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("project = shop", "is not valid TOML"),
        ("project = 7", "put its value in quotes"),
        ('[embedding]\nprovider = "locale"', "use one of local, openai, gemini, none"),
    ],
)
def test_an_invalid_file_is_reported_with_its_path(config_file, content, message):
    config_file.write_text(content)
    error = hivemem("config", "show").stderr
    assert str(config_file) in error
    assert message in error


def test_an_invalid_line_is_not_quoted_because_it_may_hold_a_key(config_file):
    config_file.write_text(f"encryption_key {'A' * 43}=\n")
    error = hivemem("config", "show").stderr
    assert "at line 1" in error
    assert "AAAA" not in error


@pytest.mark.parametrize(
    "args", [("colour", "red"), ("tokenizer", "fast"), ("project",), ("chroma", "junk")]
)
def test_an_invalid_setting_is_a_usage_error_and_nothing_is_saved(config_file, args):
    assert hivemem("config", "set", *args).returncode == 2
    assert not config_file.exists()


def test_the_version_option_prints_the_package_version():
    assert hivemem("--version").stdout == f"hivemem {version('langchain-hivemem')}\n"
