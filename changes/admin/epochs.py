from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from changes.admin.verbs import VerbAdmin, verb
from changes.models import Epoch
from changes.recovery import epochs


class ReasonForm(forms.Form):
    reason = forms.CharField(
        max_length=1000, help_text="Kept in the history. Clients never see it."
    )


@admin.register(Epoch)
class EpochAdmin(VerbAdmin):
    list_display = ("token", "started_at", "started_by", "reason")

    @verb("Rotate epoch", form=ReasonForm, permission="rotate_epoch")
    def rotate(self, request: HttpRequest, reason: str) -> HttpResponse:
        """Every cursor of every feed will get 410 cursor_expired, with instructions to resync.
        Clients that are waiting get it at once.

        The events stay, and any key that belongs to this epoch is retired. It cannot be undone.
        """
        epoch = epochs.rotate(by=request.user.get_username(), reason=reason)
        self.message_user(request, f"Rotate epoch: done. It is now {epoch.token}.", "success")
        # The permission to rotate does not include the one to list epochs.
        return redirect("admin:index")
