"""The application, called in this process without a socket."""

import asyncio
import logging
from collections import Counter

import httpx
import pytest
from fixtures.published import assert_rows_equal, fetch_expected_rows, get_template, list_macro_cases
from prometheus_client.parser import text_string_to_metric_families

from hiersql.memory.loaded_recommender import LoadedRecommender
from hiersql.server.app import create_app
from hiersql.server.routes import MACRO_ROUTES
from hiersql.utils.errors import HiersqlError

TOKEN = "0123456789abcdef"
RULED = "/recommenders/ruled"


@pytest.fixture(scope="module")
def app():
    app = create_app(get_template()[1], ["ruled"])
    yield app
    app.state.follower.close()


def send_requests(app, urls, method="GET", **options):
    async def send_concurrently():
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://localhost"
        ) as client:
            return await asyncio.gather(*(client.request(method, url, **options) for url in urls))

    return asyncio.run(send_concurrently())


def send_request(app, url, **options):
    return send_requests(app, [url], **options)[0]


@pytest.mark.parametrize(
    ("macro", "keywords", "call"),
    [
        pytest.param(*case, id=case[0], marks=() if case[0] == "recommend" else pytest.mark.costly)
        for case in list_macro_cases()
    ],
)
def test_route_matches_sql_and_its_schema(app, macro, keywords, call):
    assignments = [f"{name}={value}" for name, value in keywords.get("user_attributes", {}).items()]
    response = send_request(app, f"{RULED}/{macro}", params=keywords | {"user_attributes": assignments})
    assert_rows_equal(response.json()["rows"], fetch_expected_rows(call))
    schema = next(route.row_schema for route in MACRO_ROUTES if route.macro == macro)
    assert all(schema.model_validate(row).model_dump() == row for row in response.json()["rows"])
    assert response.headers["cache-control"] == "no-store"


def test_concurrent_requests_are_batched_and_get_own_lists(app, monkeypatch):
    batch_sizes, recommend_batch = [], LoadedRecommender.recommend_batch
    monkeypatch.setattr(
        LoadedRecommender,
        "recommend_batch",
        lambda self, user_ids, *rest: (
            batch_sizes.append(len(user_ids)) or recommend_batch(self, user_ids, *rest)
        ),
    )
    users = [f"u{number}" for number in range(1, 30)] + ["u1", "nobody", "nobody else"]
    top_ns = [3 + index % 2 for index in range(len(users))]
    urls = [f"{RULED}/recommend?user={user}&top_n={top_n}" for user, top_n in zip(users, top_ns, strict=True)]
    expected = get_template()[0].recommend("ruled", users, 4)
    for user, top_n, response in zip(users, top_ns, send_requests(app, urls), strict=True):
        assert response.json()["rows"] == expected.filter(user_id=user).head(top_n).to_dicts()
    assert max(batch_sizes) > 1


@pytest.mark.parametrize(
    ("url", "status", "parameter"),
    [
        ("/recommenders/shows/recommend?user=u1", 404, "name"),
        (f"{RULED}/recommend", 422, "user"),
        (f"{RULED}/recommend?user=", 422, "user"),
        (f"{RULED}/recommend?user=%FF", 422, "user"),
        (f"{RULED}/recommend?user=u1&user=u2", 422, "user"),
        (f"{RULED}/recommend?usr=u1", 422, "usr"),
        (f"{RULED}/recommend?user={'u' * 1001}", 422, "user"),
        (f"{RULED}/recommend?user=u1&top_n=0", 422, "top_n"),
        (f"{RULED}/recommend?user=u1&top_n=1001", 422, "top_n"),
        (f"{RULED}/recommend?user=u1&top_n=ten", 422, "top_n"),
        (f"{RULED}/recommend?user=u1{'&recent=1' * 201}", 422, "recent"),
        (f"{RULED}/recommend?user=u1&user_attributes=cs", 422, "user_attributes"),
        (f"{RULED}/recommend?user=u1&user_attributes=tongue=cs", 422, "user_attributes"),
        (f"{RULED}/recommend?user=x&within=drama&within=x", 404, "within"),
        (f"{RULED}/similar_to?id=1&kind=film", 422, "kind"),
        (f"{RULED}/home_page?user=u1&row_recommender=genres&rows=21", 422, "rows"),
        *(
            pytest.param(*case, marks=pytest.mark.costly)
            for case in [
                (f"{RULED}/similar_to?id=it's&user_id=it's", 404, "id"),
                (f"{RULED}/similar_to?id=drama&within=x&user_id=u1", 404, "within"),
                (f"{RULED}/similar_to?id=drama&target=x&user_id=u1", 404, "target"),
                (f"{RULED}/similar_to?id=drama&user_attributes=tongue=cs", 422, "user_attributes"),
                (f"{RULED}/because?id=a%0Ab%0A%0Ac&user=u1", 404, "id"),
                (f"{RULED}/next_items?user=u1&id=drama&scored_by=genres", 422, "scored_by"),
                (f"{RULED}/home_page?user=u1&row_recommender=x", 404, "row_recommender"),
                (f"{RULED}/home_page?user=u1&row_recommender=genres&rows=0", 422, "rows"),
            ]
        ),
    ],
    ids=lambda value: str(value)[14:70],
)
def test_bad_request_names_parameter(app, url, status, parameter):
    response = send_request(app, url)
    assert (response.status_code, response.json()["parameter"]) == (status, parameter)
    assert parameter in response.json()["error"] or parameter == "name"


def test_long_url_unknown_route_and_write_method_are_refused(app):
    assert send_request(app, f"{RULED}/recommend?user=u1{'&exclude=1' * 4000}").status_code == 414
    assert send_request(app, "/docs").status_code == 404
    assert send_request(app, f"{RULED}/recommend?user=u1", method="POST").status_code == 405


@pytest.mark.parametrize("error_class", [HiersqlError, OSError])
def test_internal_error_is_logged_and_not_returned(app, monkeypatch, caplog, error_class):
    def fail(*arguments):
        raise error_class("Cannot read /private/live.duckdb")

    monkeypatch.setattr(LoadedRecommender, "recommend_batch", fail)
    with caplog.at_level(logging.ERROR, "hiersql"):
        response = send_request(app, f"{RULED}/recommend?user=u1")
    assert response.status_code == 500
    assert "private" not in response.text
    assert "/private/live.duckdb" in caplog.text


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8000", 200),
        ("127.0.0.1", 200),
        ("[::1]:8000", 200),
        ("rebound.example", 403),
        ("127.0.0.1.example", 403),
        ("localhost:80@example", 403),
        ("", 403),
    ],
)
def test_without_token_only_loopback_host_header_passes(app, host, status):
    assert send_request(app, "/recommenders", headers={"Host": host}).status_code == status


@pytest.mark.costly
def test_with_token_every_route_but_health_needs_it():
    app = create_app(get_template()[1], None, TOKEN)
    urls = [f"{RULED}/recommend?user=u1", "/recommenders", "/metrics", "/openapi.json"]
    for header in ["", TOKEN, f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}0", f"Basic {TOKEN}", b"Bearer \xff"]:
        responses = send_requests(app, [*urls, "/health"], headers={"Authorization": header})
        assert [response.status_code for response in responses] == [401] * 4 + [200]
    responses = send_requests(app, urls, headers={"Authorization": f"Bearer {TOKEN}", "Host": "shop.example"})
    assert [response.status_code for response in responses] == [200] * 4
    assert [row["recommender"] for row in responses[1].json()["rows"]] == ["genres", "ruled", "shows"]
    assert responses[3].json()["paths"]["/recommenders/{name}/recommend"]["get"]["security"]
    app.state.follower.close()


def test_openapi_has_every_route_with_its_limits(app):
    paths = send_request(app, "/openapi.json").json()["paths"]
    for route in MACRO_ROUTES:
        parameters = paths[f"/recommenders/{{name}}/{route.macro}"]["get"]["parameters"]
        assert [parameter["name"] for parameter in parameters] == ["name", *route.query_schema.model_fields]
    schemas = {
        entry["name"]: entry["schema"]
        for entry in paths["/recommenders/{name}/recommend"]["get"]["parameters"]
    }
    assert (schemas["top_n"]["maximum"], schemas["recent"]["maxItems"]) == (1000, 200)


def test_metrics_count_requests_under_bounded_labels(app):
    def read_counts():
        families = text_string_to_metric_families(send_request(app, "/metrics").text)
        samples = [
            sample for family in families for sample in family.samples if sample.name.endswith("_count")
        ]
        return Counter({tuple(sample.labels.values()): sample.value for sample in samples})

    old_counts = read_counts()
    urls = [
        f"{RULED}/recommend?user=u1",
        f"{RULED}/recommend?user=u2",
        "/a",
        "/b",
        "/recommenders/c/recommend",
    ]
    send_requests(app, urls)
    assert read_counts() - old_counts == {
        ("ruled", "recommend", "200"): 2,
        ("", "other", "404"): 2,
        ("", "recommend", "404"): 1,
        ("", "metrics", "200"): 1,
    }


@pytest.mark.costly
def test_audience_route_matches_sql(app):
    rows = send_request(app, f"{RULED}/audience?id=drama&top_n=3").json()["rows"]
    assert_rows_equal(rows, fetch_expected_rows("audience('ruled', 'drama', n := 3)"))
