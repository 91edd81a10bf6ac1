"""A developer's own models, to test the engine apart from notes and bindings."""

import uuid
from functools import partial

from django.contrib.contenttypes.fields import GenericForeignKey, GenericRelation
from django.db import models
from django.db.models.functions import Lower
from taggit.managers import TaggableManager

from tests.support.environment import POSTGRES_URL


class Coupon(models.Model):
    pass


class Customer(models.Model):
    name = models.TextField(default="")


class Order(models.Model):
    customer = models.ForeignKey(Customer, models.CASCADE)
    coupon = models.ForeignKey(Coupon, models.SET_NULL, null=True)
    voucher = models.ForeignKey(
        Coupon, models.SET_DEFAULT, null=True, default=None, related_name="+"
    )
    total = models.IntegerField(default=0)
    audience = models.TextField(default="public")


class RushOrder(Order):
    class Meta:
        proxy = True


class GiftOrder(Order):
    message = models.TextField(default="")


# The models below are tracked only by the feeds that tests declare.


class Comment(models.Model):
    # This app has no migrations, so its tables are made before that of the content types.
    kind = models.ForeignKey("contenttypes.ContentType", models.CASCADE, db_constraint=False)
    about_id = models.TextField()
    about = GenericForeignKey("kind", "about_id")
    author = models.ForeignKey(Customer, models.CASCADE, null=True)
    text = models.TextField(default="")
    likes = models.IntegerField(default=0)


class Agent(models.Model):
    name = models.TextField(default="")
    logins = models.IntegerField(default=0)
    comments = GenericRelation(Comment, "about_id", "kind")
    labels = TaggableManager()


class Issue(models.Model):
    customer = models.IntegerField(default=0)
    agent = models.ForeignKey(Agent, models.SET_NULL, null=True)
    title = models.TextField(default="")
    views = models.IntegerField(default=0)
    comments = GenericRelation(Comment, "about_id", "kind")
    labels = TaggableManager()


class Tag(models.Model):
    name = models.TextField(default="")


class Product(models.Model):
    name = models.TextField(default="")


class Book(Product):
    author = models.TextField(default="")


class Invoice(models.Model):
    customer = models.ForeignKey(Customer, models.CASCADE)
    tags = models.ManyToManyField(Tag)
    memo = models.TextField(default="")


class Line(models.Model):
    invoice = models.ForeignKey(Invoice, models.CASCADE, related_name="lines")
    product = models.ForeignKey(Product, models.CASCADE)
    quantity = models.IntegerField(default=1)


class Recipe(models.Model):
    name = models.TextField(default="")
    base = models.ForeignKey("self", models.SET_NULL, null=True, related_name="variants")


class Kit(Recipe):
    number = models.IntegerField(primary_key=True)


class Step(models.Model):
    recipe = models.ForeignKey(Recipe, models.CASCADE, related_name="steps")

    class Meta:
        order_with_respect_to = "recipe"


class Team(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)


class Ticket(models.Model):
    code = models.CharField(max_length=20, unique=True)
    team = models.ForeignKey(Team, models.SET_NULL, null=True)
    status = models.TextField(default="open")
    text = models.TextField(default="")
    seat = models.TextField(default="")
    hours = models.IntegerField(default=0)
    price = models.GeneratedField(
        expression=models.F("hours") * 10, output_field=models.IntegerField(), db_persist=True
    )

    class Meta:
        constraints = [
            models.UniqueConstraint(
                Lower("seat").desc(), condition=~models.Q(seat=""), name="one_ticket_a_seat"
            )
        ]


class Escalation(models.Model):
    ticket = models.ForeignKey(Ticket, models.CASCADE, to_field="code")


class Report(models.Model):
    """A mirror's destination for invoices."""

    id = models.BigIntegerField(primary_key=True)
    memo = models.CharField(max_length=20, unique=True)
    customer_name = models.TextField()
    lines = models.JSONField(default=list)
    remark = models.TextField(default="")
    copied_at = models.DateTimeField(auto_now=True)


class Footnote(models.Model):
    """It refers to a mirror's row. As a destination, it has no field that a key fills."""

    report = models.ForeignKey(Report, models.DO_NOTHING, null=True)
    number = models.IntegerField(default=1, unique=True)


class Stamp(models.Model):
    """A mirror's destination for specimens."""

    specimen = models.OneToOneField(
        "Specimen", models.DO_NOTHING, primary_key=True, related_name="+"
    )
    datetime = models.DateTimeField(auto_now_add=True)
    text = models.TextField(db_index=True, blank=True)


class Copy(models.Model):
    """A destination for the records of `tests.support.sources`."""

    id = models.TextField(primary_key=True)
    at = models.IntegerField(null=True)
    epoch = models.IntegerField(null=True)
    n = models.IntegerField(null=True)
    one = models.IntegerField(null=True)
    state = models.TextField(null=True)  # noqa: DJ001
    text = models.TextField(null=True)  # noqa: DJ001


class Seat(models.Model):
    pk = models.CompositePrimaryKey("row", "number")
    row = models.CharField(max_length=5)
    number = models.IntegerField()
    state = models.TextField(default="")


class Rate(models.Model):
    percent = models.DecimalField(max_digits=5, decimal_places=2, primary_key=True)


class Reading(models.Model):
    at = models.DateTimeField(primary_key=True)
    state = models.TextField(default="")


class Page(models.Model):
    url = models.TextField(primary_key=True)
    site = models.TextField(default="")

    class Meta:
        # Also the name of a PostgreSQL type.
        db_table = "path"


class Span(models.Model):
    length = models.DurationField(primary_key=True)
    state = models.TextField(default="")


class BaseCart(models.Model):
    status = models.TextField(default="cart")

    class Meta:
        abstract = True


class BaseItem(models.Model):
    status = models.TextField(default="cart")
    count = models.PositiveIntegerField(default=0)

    class Meta:
        abstract = True


class Cart(BaseCart):
    pass


class Item(BaseItem):
    cart = models.ForeignKey(Cart, models.CASCADE, related_name="items")


# The same two, never tracked.


class TwinCart(BaseCart):
    pass


class TwinItem(BaseItem):
    cart = models.ForeignKey(TwinCart, models.CASCADE, related_name="items")


class Upload(models.Model):
    status = models.TextField(default="new")
    content = models.BinaryField()


class Oddity(models.Model):
    id = models.BigAutoField(primary_key=True, db_column="é" * 40)
    quoted = models.TextField(db_column='"Quoted"', default="")

    class Meta:
        db_table = "Shop Oddity"


class Shouted(models.TextField):
    def from_db_value(self, value, *args):
        return value and value.upper()


FIELD_TYPES = {
    "big": models.BigIntegerField,
    "binary": models.BinaryField,
    "boolean": models.BooleanField,
    "char": partial(models.CharField, max_length=50),
    "date": models.DateField,
    "datetime": models.DateTimeField,
    "decimal": partial(models.DecimalField, max_digits=15, decimal_places=4),
    "duration": models.DurationField,
    "email": models.EmailField,
    "file": models.FileField,
    "path": models.FilePathField,
    "float": models.FloatField,
    "integer": models.IntegerField,
    "address": models.GenericIPAddressField,
    "json": models.JSONField,
    "positive": models.PositiveIntegerField,
    "positive_big": models.PositiveBigIntegerField,
    "positive_small": models.PositiveSmallIntegerField,
    "slug": models.SlugField,
    "small": models.SmallIntegerField,
    "text": partial(models.TextField, db_column="It's odd"),
    "time": models.TimeField,
    "url": models.URLField,
    "uuid": models.UUIDField,
    "shouted": Shouted,
    "team": partial(models.ForeignKey, Team, models.CASCADE),
    # Past what one call of a JSON function takes.
    **{f"wide{n}": partial(models.IntegerField, default=n) for n in range(45)},
}
if POSTGRES_URL:
    from django.contrib.postgres import fields, search

    FIELD_TYPES |= {
        "array": partial(fields.ArrayField, fields.ArrayField(models.TextField(null=True))),
        "jsons": partial(fields.ArrayField, models.JSONField()),
        "span": fields.DateTimeRangeField,
        "numbers": fields.DecimalRangeField,
        "words": search.SearchVectorField,
    }

Specimen = type(
    "Specimen",
    (models.Model,),
    {
        "__module__": __name__,
        "doubled": models.GeneratedField(
            expression=models.F("wide1") * 2, output_field=models.BigIntegerField(), db_persist=True
        ),
        **{name: field(null=True) for name, field in FIELD_TYPES.items()},
    },
)
