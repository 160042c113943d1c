import re
import tomllib

import pytest
from msgspec import inspect

from jan_api.config.schema import Config
from jan_api.config.source import ConfigSource
from jan_api.errors import ConfigError
from tests.support.home import REPOSITORY

EXAMPLE = REPOSITORY / "conf" / "example.toml"
PROVIDER = '[providers.up]\nbase_url = "http://127.0.0.1:1/v1"\n'


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        path = tmp_path / "config.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return ConfigSource(path).load(**options)

    return load


def schema_keys(shape, key=""):
    shape = shape.types[0] if isinstance(shape, inspect.UnionType) else shape
    shape = shape.value_type if isinstance(shape, inspect.DictType) else shape
    if not isinstance(shape, inspect.StructType):
        return {key}
    return {found for field in shape.fields for found in schema_keys(field.type, field.name)}


def test_the_example_loads_and_shows_every_key(monkeypatch):
    text = EXAMPLE.read_text()
    for name in re.findall(r"\$\{(\w+)\}", text):
        monkeypatch.setenv(name, f"value-of-{name}")
    config = ConfigSource(EXAMPLE).load()
    assert config.providers["openrouter"].api_keys == [
        "value-of-OPENROUTER_KEY_1",
        "value-of-OPENROUTER_KEY_2",
    ]
    shown = {*re.findall(r"^(\w+) =", text, re.MULTILINE), *tomllib.loads(text)}
    assert schema_keys(inspect.type_info(Config)) <= shown


def test_the_manual_describes_every_key():
    manual = (REPOSITORY / "docs" / "configuration.md").read_text()
    assert {
        key for key in schema_keys(inspect.type_info(Config)) if not re.search(rf"`\[?{key}\]?`", manual)
    } == set()


def test_a_file_as_people_save_it_reads_like_a_clean_one(load):
    clean = load(f'[server]\nprefix = "/api"\n{PROVIDER}kind = "llama.cpp"\napi_keys = ["k1", "k2"]\n')
    messy = (
        '\ufeff[server]\r\nprefix = "api/"\r\n[providers.up]\r\nbase_url = " http://127.0.0.1:1/v1/ "\r\n'
        'kind = "Llama.cpp"\r\napi_key = "k1\\n"\r\napi_keys = ["k2", "k1"]\r\n'
    )
    assert load(messy) == clean


@pytest.mark.parametrize("effort", ["None", "off", " OFF"])
def test_thinking_is_turned_off_however_that_is_typed(load, effort):
    defaults = f'defaults = {{ reasoning_effort = "{effort}" }}'
    config = load(f'[models.m]\n{defaults}\n[aliases.a]\nmodel = "m"\n{defaults}')
    assert config.models["m"].defaults == config.aliases["a"].defaults == {"reasoning_effort": "none"}


def test_paths_start_at_the_file_or_at_home(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/somewhere")
    config = load('[server]\ndata_dir = "data"\n[engines.mlx]\nmodels = ["~/m", "org/repo"]\n')
    assert config.server.data_dir == tmp_path / "data"
    assert config.engines.mlx.models == ["/home/somewhere/m", "org/repo"]


def test_a_variable_is_needed_only_by_commands_that_use_it(load, monkeypatch):
    monkeypatch.setenv("PORT", "4000")
    monkeypatch.setenv("EMPTY", "")
    text = f'[server]\nport = "${{PORT}}"\n{PROVIDER}api_key = "${{EMPTY}}"\n'
    assert load(text, needs=("server",)).server.port == 4000
    with pytest.raises(ConfigError, match=r"providers\.up\.api_key: the variable EMPTY is unset or empty"):
        load(text)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[server]\nprot = 1", "server.prot: unknown key; did you mean `port`?"),
        ("[provider.x]", "provider: unknown key; did you mean `providers`?"),
        ("[server]\nport = 70000", "server.port: expected a whole number <= 65535"),
        ('[server]\napi_key = ""', "server.api_key: a key is one word"),
        ("[providers.up]", "providers.up.base_url: missing"),
        ('[providers.up]\nbase_url = "localhost:8080"', "providers.up.base_url: write an http or https URL"),
        (PROVIDER + 'kind = "llamacpp"', "did you mean `llama.cpp`?"),
        (PROVIDER + 'models = "one"', "providers.up.models: expected a list"),
        (PROVIDER + 'headers = { X = "a\\nb" }', "providers.up.headers.X: a header is one line"),
        ('[aliases]\na = { model = "a" }', "aliases.a: `a` leads back to itself"),
        ('[aliases]\na = { modle = "m" }', "aliases.a.modle: unknown key; did you mean `model`?"),
        ('[aliases]\na = { model = "m", defaults = { top_p = "x" } }', "aliases.a.defaults.top_p: expected"),
        ('[aliases]\nqwen3.5 = "m"', "in quotes"),
        ('[aliases]\na = "b"\nb = "a"', "aliases.a: `a` leads back to itself"),
        ('[aliases]\n"a-*" = "a-big-*"', 'aliases."a-*": `a-*` leads back to itself'),
        ('[aliases]\n"a*" = "b-*"\n"b*" = "a-*"', 'aliases."b*": `b*` leads back to itself'),
        ('[aliases]\na = "group/g"\n[groups.g]\nmembers = ["a"]', "groups.g.members: `group/g` leads back"),
        ('[aliases]\na = "group/codr"\n[groups.coder]\nmembers = ["m"]', "did you mean `group/coder`?"),
        ("[groups.g]\nmembers = []", "groups.g.members: expected a list"),
        ("[models.qwen2.5]\ncontext_window = 1", "put a name that holds a dot in quotes"),
        ("[models.m]\ndefaults = { stream = true }", "models.m.defaults.stream: each request sets this"),
        (
            '[models.m]\ndefaults = { max_tokens = "many" }',
            "models.m.defaults.max_tokens: expected a whole number",
        ),
        ('[groups.g]\nmembers = ["m"]\n[models."group/g"]', "give each member a table"),
        ('[aliases]\nfast = "up/m"\n[models.fast]', "models.fast: `fast` is an alias"),
        ("[tools.servers.s]", "tools.servers.s: give either `command` or `url`"),
        ("[aliases]\na = 5", "aliases.a: expected a string in quotes, or a table"),
        (
            "[models.m]\nprice = { input = 3e-6, output = 15e-6 }",
            "models.m.price: this looks like the price of one",
        ),
        ("[server", "is not valid TOML"),
        ("[server]\r\nport =\u00a01", "(at line 2, column 7); that is a no-break space"),
        ("[server]\napi_key = \u201ck\u201d", "that is a left double quotation mark"),
        ("[server]".encode("utf-16"), "is not UTF-8 text"),
    ],
)
def test_a_problem_names_the_file_the_key_and_the_fix(load, tmp_path, text, problem):
    with pytest.raises(ConfigError) as raised:
        load(text)
    assert any(
        line.startswith(f"{tmp_path}/config.toml: ") and problem in line for line in raised.value.problems
    )


@pytest.mark.parametrize(
    "aliases",
    [
        '"*" = "qwen"',
        '"gpt-*" = "qwen3"\n"qwen*" = "gpt-oss"',
        '"*" = "up/odd*"',
        '"a*" = "a-*"\n"*" = "qwen"',
    ],
)
def test_globs_may_match_their_targets_if_a_model_can_end_the_circle(load, aliases):
    assert load(f"{PROVIDER}[aliases]\n{aliases}").aliases


def test_a_table_may_share_its_name_with_an_alias_of_that_model(load):
    assert load('[aliases]\nm = "up/m"\n[models.m]\ncontext_window = 9').models["m"].context_window == 9


def test_all_problems_are_reported_at_once_and_no_key_is_quoted(load):
    with pytest.raises(ConfigError) as raised:
        load(f'[server]\napi_key = "top secret"\n{PROVIDER}api_key = "also secret"\n')
    assert len(raised.value.problems) == 2
    assert "secret" not in str(raised.value).replace(str(raised.value).split(":")[0], "")


def test_only_a_config_that_was_named_has_to_exist(tmp_path, monkeypatch):
    monkeypatch.delenv("JAN_API_CONFIG", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert ConfigSource.find().load().server.port == 1337
    monkeypatch.setenv("JAN_API_CONFIG", str(tmp_path / "absent.toml"))
    with pytest.raises(ConfigError, match="no such file"):
        ConfigSource.find().load()
