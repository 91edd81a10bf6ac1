"""Popular model libraries, each in a project of its own. `make test-libraries` runs these."""

import json
import textwrap

import pytest

from tests.support.api import postgres_only
from tests.support.services import redis_server

pytestmark = pytest.mark.libraries

SETTINGS = """
INSTALLED_APPS += ["changes"]
CHANGES_STATE_DIR = BASE_DIR / "state"
if "sqlite" in DATABASES["default"]["ENGINE"]:
    DATABASES["default"]["OPTIONS"] = {"transaction_mode": "IMMEDIATE"}
"""
FEED = """
from rest_framework.permissions import AllowAny
from changes.feeds import Change, Feed
from shop.models import *
{imports}
feed = Feed("shop", permission_classes=[AllowAny], {feed})

@feed.track(Item, {track})
def describe(it, change):
    return Change(change, {{"id": it.pk, "value": {value}}})
"""
# Each step is followed by a look at what a reader's copy holds.
SCRIPT = """
import json
from django.core.management import call_command
from django.db import connection
from changes.testing import events
from shop.models import *

def sql(statement):
    connection.ensure_connection()
    connection.connection.execute(statement)

found = []
for step in {steps}:
    exec(step)
    copy = {{it["data"]["id"]: it for it in events("shop")}}
    found.append([it["data"]["value"] for it in copy.values() if it["event_type"] != "deleted"])
call_command("verify_feed", stdout=__import__("sys").stderr)
print(json.dumps(found))
"""
REPAIR = "call_command('verify_feed', '--repair', stdout=__import__('sys').stderr)"
REPLIES = """
class Item(models.Model):
    pass
class Reply(models.Model):
    item = models.ForeignKey(Item, models.CASCADE, related_name="replies")
    text = models.TextField()
"""


def set_up(project, models, value, *, settings="", imports="", feed="snapshot=True", track=""):
    project.configure(SETTINGS + textwrap.dedent(settings))
    project.append("shop/models.py", "from django.db import models\n" + textwrap.dedent(models))
    project.append(
        "shop/feeds.py", FEED.format(imports=imports, feed=feed, track=track, value=value)
    )
    project.run("makemigrations", "shop")
    project.run("migrate")


def follows(project, steps):
    """`steps` leads from code to the values that a copy then holds."""
    assert project.python(SCRIPT.format(steps=json.dumps(list(steps)))) == list(steps.values())


@pytest.mark.parametrize("track", ["", "related=['replies'], prefetch_related=['replies']"])
@pytest.mark.parametrize("library", ["cacheops", "cachalot"])
def test_query_caches(project, tmp_path, library, track):
    with redis_server(tmp_path) as port:
        url = f"redis://127.0.0.1:{port}/0"
        settings = f"""
            INSTALLED_APPS += [{library!r}]
            CACHEOPS_REDIS, CACHEOPS = {url!r}, {{"*.*": {{"ops": "all", "timeout": 3600}}}}
            CACHES = {{"default": {{
                "BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": {url!r}
            }}}}
            SILENCED_SYSTEM_CHECKS = ["cachalot.W001"]
        """
        value = (
            "[[reply.text for reply in it.replies.all()], it.replies.filter(text='new').count()]"
        )
        set_up(project, REPLIES, value, settings=settings, track=track)
        follows(
            project,
            {
                "Reply.objects.create(item=Item.objects.create(), text='old')": [[["old"], 0]],
                "Reply.objects.update(text='new')": [[["new"], 1]],
                "list(Item.objects.get().replies.all()); sql('DELETE FROM shop_reply')": [[[], 0]],
                "sql('DELETE FROM shop_item')": [],
            },
        )


def test_polymorphic(project):
    models = """
        from polymorphic.models import PolymorphicModel
        class Item(PolymorphicModel):
            name = models.TextField()
            def label(self): return self.name
        class Book(Item):
            author = models.TextField()
            def label(self): return f"{self.name} by {self.author}"
    """
    set_up(project, models, "it.label()", settings="INSTALLED_APPS += ['polymorphic']")
    follows(
        project,
        {
            "book = Book.objects.create(name='a', author='x')": ["a by x"],
            REPAIR: ["a by x"],
            "book.name = 'b'; book.save()": ["b by x"],
            "Book.objects.update(author='y')": ["b by y"],
            "book.delete()": [],
        },
    )


@pytest.mark.parametrize("snapshot", [False, True])
def test_money(project, snapshot):
    models = """
        from djmoney.models.fields import MoneyField
        class Item(models.Model):
            price = MoneyField(max_digits=8, decimal_places=2, default_currency="USD")
    """
    options = {"track": "fields=['price']", "feed": f"snapshot={snapshot}"}
    value = "f'{it.price.amount} {it.price.currency}'"
    set_up(project, models, value, settings="INSTALLED_APPS += ['djmoney']", **options)
    follows(
        project,
        {
            "Item.objects.create(price=5)": ["5.00 USD"],
            "Item.objects.update(price_currency='EUR')": ["5.00 EUR" if snapshot else "5.00 USD"],
            "sql('UPDATE shop_item SET price = 6')": ["6.00 EUR"],
        },
    )


def test_scopes(project):
    models = """
        from django_scopes import ScopedManager, scopes_disabled
        class Item(models.Model):
            site = models.IntegerField(default=1)
            objects = ScopedManager(site="site")
        class Reply(models.Model):
            item = models.ForeignKey(Item, models.CASCADE, related_name="replies")
            text = models.TextField()
            objects = ScopedManager(site="item__site")
    """
    options = {
        "feed": "snapshot=True, around=scopes_disabled",
        "track": "prefetch_related=['replies']",
    }
    set_up(project, models, "[reply.text for reply in it.replies.all()]", **options)
    follows(
        project,
        {
            "(item := Item()).save(); Reply(item=item, text='a').save()": [["a"]],
            "with scopes_disabled(): Reply.objects.update(text='b')": [["b"]],
            REPAIR: [["b"]],
        },
    )


def test_parler(project):
    models = """
        from parler.models import TranslatableModel, TranslatedFields
        class Item(TranslatableModel):
            translations = TranslatedFields(name=models.TextField())
    """
    settings = "INSTALLED_APPS += ['parler']; LANGUAGE_CODE = 'en'"
    set_up(project, models, "it.safe_translation_getter('name')", settings=settings)
    follows(
        project,
        {
            "item = Item.objects.create(name='a')": ["a"],
            "item.name = 'b'; item.save()": ["b"],
            "item.translations.update(name='c')": ["c"],
        },
    )


def test_modeltranslation(project):
    project.append(
        "shop/translation.py",
        "from modeltranslation.translator import translator\nfrom shop.models import Item\n"
        "translator.register(Item, fields=['name'])",
    )
    settings = """
        INSTALLED_APPS.insert(0, "modeltranslation")
        LANGUAGE_CODE, LANGUAGES = "en", [("en", "English"), ("de", "German")]
    """
    models = "class Item(models.Model): name = models.TextField()"
    set_up(project, models, "[it.name, it.name_de]", settings=settings, track="fields=['name']")
    follows(
        project,
        {
            "Item.objects.create(name='a')": [["a", None]],
            "sql(\"UPDATE shop_item SET name_en = 'b'\")": [["b", None]],
            "Item.objects.update(name_de='c')": [["b", "c"]],
        },
    )


def test_safedelete_and_model_utils(project):
    models = """
        from model_utils import FieldTracker
        from safedelete.models import SafeDeleteModel
        class Item(models.Model):
            name = models.TextField()
            views = models.IntegerField(default=0)
            tracker = FieldTracker()
        class Reply(SafeDeleteModel):
            item = models.ForeignKey(Item, models.CASCADE, related_name="replies")
            text = models.TextField()
    """
    value = "[it.views, *(reply.text for reply in it.replies.all())]"
    set_up(project, models, value, track="related=['replies'], fields=['name', 'replies__text']")
    follows(
        project,
        {
            "reply = Reply.objects.create(item=Item.objects.create(), text='a')": [[0, "a"]],
            "Item.objects.update(views=1)": [[1, "a"]],
            "Reply.objects.update(deleted='2020-01-01T00:00Z')": [[1]],
        },
    )


@postgres_only
@pytest.mark.parametrize("is_shared", [False, True])
def test_tenants(project, is_shared):
    for package in ("org", "org/migrations"):
        (project.folder / package).mkdir()
        project.append(f"{package}/__init__.py", "")
    project.append(
        "org/models.py",
        "from django_tenants.models import *\n"
        "class Org(TenantMixin): pass\nclass Domain(DomainMixin): pass",
    )
    settings = f"""
        TENANT_APPS = ["django.contrib.sessions"] if {is_shared} else ["shop"]
        SHARED_APPS = ["django_tenants", "org"]
        SHARED_APPS += [it for it in INSTALLED_APPS if it not in TENANT_APPS]
        INSTALLED_APPS = SHARED_APPS + TENANT_APPS
        TENANT_MODEL, TENANT_DOMAIN_MODEL = "org.Org", "org.Domain"
        DATABASES["default"]["ENGINE"] = "django_tenants.postgresql_backend"
        DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
        SILENCED_SYSTEM_CHECKS = ["changes.E006"] * ("makemigrations" in __import__("sys").argv)
    """
    models = "from org.models import Org\nclass Item(models.Model): name = models.TextField()"
    project.configure(SETTINGS + textwrap.dedent(settings))
    project.append("shop/models.py", f"from django.db import models\n{models}")
    project.append(
        "shop/feeds.py", FEED.format(imports="", feed="snapshot=True", track="", value="it.name")
    )
    project.run("makemigrations", "org", "shop")
    if not is_shared:
        for command in (["check"], ["migrate", "--skip-checks"]):
            done = project.run(*command, check=False)
            assert (done.returncode, "each tenant's schema" in done.stderr) == (1, True)
        return
    project.run("migrate")
    follows(
        project,
        {
            "Item.objects.create(name='a')": ["a"],
            "for name in 'xy': Org(schema_name=name).save(verbosity=0)": ["a"],
            "connection.set_schema('x'); Item.objects.update(name='b')": ["b"],
        },
    )
