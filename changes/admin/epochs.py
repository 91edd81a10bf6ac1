from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from changes.admin.verbs import VerbAdmin, verb
from changes.feeds import registry
from changes.models import Epoch
from changes.recovery import epochs


class ReasonForm(forms.Form):
    reason = forms.CharField(
        max_length=1000, help_text="Kept in the history. Clients never see it."
    )


class RotationForm(ReasonForm):
    feed = forms.ChoiceField(
        required=False, choices=lambda: [("", "Every feed"), *((name, name) for name in registry)]
    )

    field_order = ("feed",)


@admin.register(Epoch)
class EpochAdmin(VerbAdmin):
    list_display = ("token", "covers", "started_at", "started_by", "reason")

    @admin.display(description="feed")
    def covers(self, epoch: Epoch) -> str:
        return epoch.feed or "all"

    @verb("Rotate epoch", form=RotationForm, permission="rotate_epoch")
    def rotate(self, request: HttpRequest, feed: str, reason: str) -> HttpResponse:
        """Every cursor of the chosen feeds will get 410 cursor_expired, with instructions to
        resync. Clients that are waiting get it at once.

        The events stay, and any key of the epoch that ends is retired. It cannot be undone.
        """
        epoch = epochs.rotate(by=request.user.get_username(), reason=reason, feed=feed)
        self.message_user(request, f"Rotate epoch: done. It is now {epoch.token}.", "success")
        # The permission to rotate does not include the one to list epochs.
        return redirect("admin:index")
