from django.urls import path

from feedsite.directory.api import views
from feedsite.directory.feeds import feed

urlpatterns = [
    path("v1/changes", feed.as_view()),
    path("v1/resolve", views.Resolve.as_view()),
    path("v1/bundles/<str:name>", views.Bundle.as_view()),
    path("v1/bindings/<slug:id>/bundle", views.SetBundle.as_view()),
    path(".well-known/jwks.json", views.KeySet.as_view()),
]
