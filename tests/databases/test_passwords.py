"""The parsing of locations, and errors that must not show a password. Nothing here reaches a server."""

import sys
import traceback
from urllib.parse import parse_qsl, quote, urlsplit

import pytest
from fixtures.postgres import PASSWORD, PASSWORD_PARTS, assert_no_password, find_free_port

import hiersql
from hiersql.campaigns.retries import hash_users
from hiersql.databases.location import parse_location
from hiersql.ingest import read_table
from hiersql.utils.urls import redact_passwords

ENCODED_PASSWORD = quote(PASSWORD, safe="")
URL_TEMPLATES = [
    *(
        f"{scheme}://app:{password}@127.0.0.1:PORT/shop#views"
        for scheme in ("postgresql", "mysql+pymysql")
        for password in (PASSWORD, ENCODED_PASSWORD, "{}#{}?{}/{}".format(*PASSWORD_PARTS))
    ),
    f"postgres://127.0.0.1:PORT/shop?user=app&password={PASSWORD}#views",
    "postgres://127.0.0.1:PORT/shop?password={}&{}={}#{}".format(*PASSWORD_PARTS),
    f"postgresql://app:{ENCODED_PASSWORD}%00@127.0.0.1:PORT/shop#views",
    f"postgresql://app:{PASSWORD}@127.0.0.1:port/shop#views",
    f"jdbc:postgresql://127.0.0.1:PORT/shop?user=app&password={PASSWORD}",
    f"sqlserver://127.0.0.1:PORT;user=app;pwd={PASSWORD}",
]


def format_error(call):
    with pytest.raises(hiersql.HiersqlError) as error_info:
        call()
    return "".join(traceback.format_exception(error_info.value))


@pytest.mark.parametrize("password", ["a@b", "a/b", "a#b", "a?b=c", "1#b", "a b", "100%", "a:b@c/d", "ü[+]&"])
@pytest.mark.parametrize("selector", ["", "shop.views", '"a@b"', "SELECT * FROM t WHERE tags @> '{a#b@c}'"])
def test_parse_location_unencoded_password_is_kept_whole(password, selector):
    location = parse_location(f"postgres://app:{password}@db:5433/shop?sslmode=require#{selector}")
    assert (location.database, location.selector) == ("postgresql://app@db:5433/shop", selector)
    url = urlsplit(location.connection_url)
    assert (url.netloc, url.path) == ("db:5433", "/shop")
    assert {("user", "app"), ("password", password), ("sslmode", "require")} <= set(parse_qsl(url.query))
    assert password not in repr(location).replace(repr(selector), "")


@pytest.mark.parametrize(
    "server", ["", "/shop", "[::1]:5432/shop", "a:1,b:2/shop", "%2Frun%2Fpostgresql/shop", "me@team@db/shop"]
)
def test_parse_location_libpq_server_forms_are_accepted(server):
    location = parse_location(f"postgresql+psycopg://{server}#views")
    assert str(location) == redact_passwords(str(location)) == f"postgresql://{server}#views"


@pytest.mark.parametrize(
    "url", ["app:pw@db/shop#a@b", "db:5432/shop#a@b", "app:pw@db#a@b", "app:pw@db/shop?application_name=a@b"]
)
def test_parse_location_late_at_sign_is_never_a_host(url):
    with pytest.raises(hiersql.InvalidArgumentError, match="malformed"):
        parse_location(f"postgresql://{url}")


@pytest.mark.parametrize("template", URL_TEMPLATES)
def test_errors_of_source_and_output_omit_password(template, warehouse):
    url = template.replace("PORT", str(find_free_port()))
    assert_no_password(format_error(lambda: read_table(url)))
    assert_no_password(format_error(lambda: warehouse.recommend("home", output=url)))
    assert_no_password(format_error(lambda: hiersql.connect(url)))


@pytest.mark.parametrize("template", [URL_TEMPLATES[0], URL_TEMPLATES[6]])
def test_cli_misplaced_url_omits_password(template, warehouse, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = template.replace("PORT", str(find_free_port()))
    for status, *arguments in [
        (2, url),
        (2, "load", warehouse.path, url),
        (2, "recommend", warehouse.path, "home", "--top-n", url),
        (1, "load", url, "--interactions", "views.csv"),
        (1, "run", url),
        (1, "evaluate", warehouse.path, "--lists", url),
    ]:
        assert_no_password("".join(cli(*arguments, status=status)))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "source",
    [
        f"app:{PASSWORD}@127.0.0.1/shop",
        f"host=127.0.0.1 password={ENCODED_PASSWORD}",
        f"SELECT * FROM read_parquet('unknown://app:{ENCODED_PASSWORD}@127.0.0.1/views')",
    ],
)
def test_error_of_mistyped_url_or_query_omits_password(source):
    assert_no_password(format_error(lambda: read_table(source)))


def test_campaign_user_digests_do_not_depend_on_password():
    first, second, other_table = (
        hash_users("spring", ["u1"], f"postgresql://app:{password}@db/shop#{table}")
        for password, table in (("a", "users"), ("b", "users"), ("a", "members"))
    )
    assert first == second != other_table


@pytest.mark.parametrize(
    ("module", "output", "extra"),
    [
        ("postgresql", "postgresql://127.0.0.1:PORT/shop#lists", "postgres"),
        ("sqlite", "a.db#lists", "sqlite"),
    ],
)
def test_missing_driver_gives_install_command(module, output, extra, warehouse, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, f"adbc_driver_{module}.dbapi", None)
    output = output.replace("PORT", str(find_free_port()))
    (line,) = cli("recommend", warehouse.path, "home", "--output", output, status=1).err.splitlines()
    assert line.endswith(f"pip install 'hiersql[{extra}]'")
