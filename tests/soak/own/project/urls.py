from django.http import JsonResponse
from django.urls import path
from shop.feeds import ledger, shop
from shop.models import Account, Meter


def accounts(request):
    return JsonResponse({it.pk: it.step for it in [*Account.objects.all(), *Meter.objects.all()]})


def records(request):
    """What the tables and this release's functions give, with no help from the engine."""
    shown, hidden = {}, []
    for source in shop.sources:
        for record in source.model.objects.all():
            if change := source.function(record, "created"):
                shown[f"{source.label} {record.pk}"] = change.data
            if since := record.hidden_since():
                hidden.append([record.text, since])
    return JsonResponse({"shown": shown, "hidden": hidden})


urlpatterns = [
    path("shop", shop.as_view()),
    path("ledger", ledger.as_view()),
    path("accounts", accounts),
    path("records", records),
]
