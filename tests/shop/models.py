"""A developer's own models, to test the engine apart from notes and bindings."""

from django.db import models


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
