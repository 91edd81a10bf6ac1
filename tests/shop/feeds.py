from datetime import timedelta

from rest_framework.permissions import AllowAny

from changes.feeds import Change, Feed
from tests.shop.models import Order

orders = Feed(
    "orders", retention=timedelta(days=30), scopes=["customer"], permission_classes=[AllowAny]
)


@orders.track(Order, select_related=["customer"])
def describe(order, change):
    if order.total < 0:
        raise ValueError("A total cannot be negative.")
    return Change(
        f"order.{change}",
        data={"id": order.pk, "total": order.total, "customer": order.customer.name},
        scopes={"customer": [order.customer_id]},
        audience=order.audience,
    )
