from django.db import models


class Order(models.Model):
    total = models.IntegerField()


class Report(models.Model):
    """The function's copy of the orders."""

    total = models.IntegerField()
