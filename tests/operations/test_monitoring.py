from prometheus_client.parser import text_string_to_metric_families

from tests.support.api import get, ok, refused


def test_health_is_open_and_metrics_are_not(db):
    assert ok(get("/healthz")) == {"status": "ok"}
    refused(get("/metrics"), 404, "not_found")


def test_metrics_need_the_token_and_sum_the_workers(make_node):
    node = make_node(FEEDSITE_METRICS_TOKEN="t0ken").start("--demo", "--workers", 2)
    refused(node.get("/metrics"), 401, "unauthorized")
    heads = {ok(node.get("/changes"))["items"][-1]["sequence"] for _ in range(20)}
    text = node.http.get("/metrics", headers={"Authorization": "bearer t0ken"}).text
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert values["feedsite_requests_total", "changes", "200"] == 20
    assert values["feedsite_backlog", "directory"] == 0
    assert {round(values["feedsite_head_seconds", "notes"] * 1e6)} == heads


def test_check_deploy_is_clean_with_an_https_url(make_node):
    node = make_node(database_url=None, FEEDSITE_URL="https://example.org/feeds")
    assert "no issues" in node.run("check", "--deploy", "--fail-level", "WARNING").stdout
