from collections.abc import Iterable
from functools import partial

from django.contrib import admin
from django.http import HttpRequest
from django.utils.text import Truncator

from changes.admin.markup import Table
from changes.admin.verb_declaration import Done, Verb
from feedsite.directory.actions import organizations
from feedsite.directory.admin import effects, forms
from feedsite.directory.admin.base import DirectoryAdmin
from feedsite.directory.models import Binding, Claim, Delegation, Organization


@admin.register(Organization)
class OrganizationAdmin(DirectoryAdmin):
    list_display = fields = ("name", "id", "has_key", "created_at")
    search_fields = ("name",)
    search_help_text = "An id, or words from a name."

    def caption(self, organization: Organization) -> str:
        """With its id, since two may have one name."""
        return f"{Truncator(organization.name).chars(60)} ({organization.pk})"

    @admin.display(boolean=True)
    def has_key(self, organization: Organization) -> bool:
        return bool(organization.key_hash)

    def related(self, request: HttpRequest, organization: Organization) -> Iterable[Table | None]:
        for model in (Claim, Delegation, Binding):
            theirs = model.objects.filter(organization=organization)
            noun = str(model._meta.verbose_name)
            yield self.listing(request, noun, theirs, organization=organization.pk)

    @Verb("Add organization", form=forms.OrganizationForm, permissions="add_{model}")
    def create(self, request: HttpRequest, name: str) -> Done:
        """An organization can then claim domains and bind trust domains."""
        return effects.perform("Added {}.", partial(organizations.add, name), is_new=True)

    @Verb("Rename", when=lambda organization: True, form=forms.OrganizationForm)
    def rename(self, request: HttpRequest, organization: Organization, name: str) -> Done:
        """Its id stays, and no event is published."""
        action = partial(organizations.rename, organization.pk, name)
        return effects.perform("Renamed it to {.name}.", action)

    @Verb("Issue key", when=lambda organization: True)
    def issue_key(self, request: HttpRequest, organization: Organization) -> Done:
        """With it, the organization can set its own bindings' bundles, and nothing else.

        Any earlier key stops working. The next page shows the new one, once.
        """
        _, key = organizations.issue_key(organization.pk)
        return Done(f"Issued a key to {organization}.", secret=("Key", key))

    @Verb("Revoke key", when=lambda organization: organization.key_hash)
    def revoke_key(self, request: HttpRequest, organization: Organization) -> Done:
        """The key stops working at once. The bundles that it set stay."""
        action = partial(organizations.revoke_key, organization.pk)
        return effects.perform("Revoked the key of {}.", action)
