"""Runs the settings and SQL of production.md, behind PgBouncer and with a role of few rights."""

import psycopg

from tests.support.docs import code_blocks
from tests.support.project import Project, manual
from tests.support.services import redis_server
from tests.support.waiting import eventually

*BLOCKS, COLLECTOR = code_blocks("engine/production.md", "python")
[GRANTS] = code_blocks("engine/production.md", "sql")
SETTINGS = """
DATABASES["default"]["USER"] = os.environ["ROLE"]
DATABASES["replica"] = DATABASES["default"] | {"NAME": "no such replica"}
class Router:
    def db_for_read(self, model, **hints):
        return "replica" if os.environ["ROLE"] == "app" else None
DATABASE_ROUTERS = [Router()]
"""
FUNCTION = """# shop/feeds.py
@orders.subscribe("log")
def log(events):
    with open("got", "a") as file:
        file.writelines(f"{event['event_type']}\\n" for event in events)
"""
ORDER = """WITH ann AS (
        INSERT INTO auth_user
        VALUES (DEFAULT, '', NULL, false, random(), '', '', '', false, true, now())
        RETURNING id
    ) INSERT INTO shop_order (customer_id, status) SELECT id, 'new' FROM ann"""
ASK = f"""{COLLECTOR}
import json
from django.test import Client
metrics = Client().get("/changes/metrics", headers={{"Authorization": "Bearer t0ken"}}).text
health = Client().get("/changes/health").json()
seen = REGISTRY.get_sample_value("feedsite_upkeep_seen_seconds")
print(json.dumps([health, 'feedsite_backlog{{feed="orders"}} 0' in metrics, seen > 0]))
"""


def test_the_page_works_as_written_through_a_failover_and_a_new_pod(server, tmp_path):
    def run(role, statements):
        with psycopg.connect(server.url, user=role, autocommit=True) as db:
            db.execute(statements)

    def got():
        return (file := tmp_path / "got").exists() and file.read_text().split()

    run("postgres", "CREATE ROLE app LOGIN; CREATE ROLE owner LOGIN")
    run("postgres", "GRANT CREATE ON SCHEMA public TO owner")
    with server.pooler("app", "owner") as url, redis_server(tmp_path) as port:
        project = Project(tmp_path, url).add([*manual(), *BLOCKS, FUNCTION])
        project.configure(SETTINGS)
        project.environment |= {"ENVIRONMENT": "production", "METRICS_TOKEN": "t0ken"}
        project.environment |= {"STATE_URL": f"redis://127.0.0.1:{port}/0", "ROLE": "owner"}
        project.run("makemigrations", "shop"), project.run("migrate"), run("owner", GRANTS)
        project.environment["ROLE"] = "app"
        with project.upkeep():
            run("app", ORDER), eventually(got)
            assert project.python(ASK) == [{"status": "ok", "problems": []}, True, True]
        assert project.log == ""

        server.copy(), server.become_standby(), server.promote()
        project.configure("SECRET_KEY = 'new'; CHANGES_STATE_DIR = BASE_DIR / 'empty'")
        run("app", ORDER)
        eventually(lambda: not project.run("subscription", "run", "--once", check=False).returncode)
        assert got() == ["order.created"] * 2
