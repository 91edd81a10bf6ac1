from collections.abc import Iterable
from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest

from changes.admin.markup import Link, Table, counted, moment
from changes.admin.search_terms import Term
from changes.admin.verb_declaration import Done, Part, Verb
from changes.admin.verbs import VerbAdmin
from changes.errors import Refusal
from changes.log.status import MOST_COUNTED, count
from changes.utils.text import many
from notes import accounts, legible, removals
from notes.admin.previews import Reports
from notes.models import NOT_ERASED, PUBLISHED, Account, Note, Removal, Report

KEY = "Publishing key"


class LabelForm(forms.Form):
    label = forms.CharField(max_length=80, required=False, help_text="Shown as the author.")


class RemovalForm(forms.Form):
    notes = forms.BooleanField(label="Withdraw its notes", required=False, initial=True)
    reports = forms.BooleanField(label="Erase its reports", required=False, initial=True)
    disable = forms.BooleanField(label="Disable it first", required=False, initial=True)

    def clean(self) -> dict[str, Any]:
        if not (self.cleaned_data["notes"] or self.cleaned_data["reports"]):
            raise forms.ValidationError("Choose its notes, its reports, or both.")
        return self.cleaned_data


@admin.register(Account)
class AccountAdmin(VerbAdmin):
    list_display = ("name", "uid", "is_active", "created_at")
    search_fields = ("label",)
    search_help_text = "An account's id, or part of a label."
    most_scanned = 100_000
    fields = ("uid", "label", "is_active", "created_at", "its_removals")

    def whole_matches(self, term: Term) -> list[Q]:
        return [Q(uid__in=term.pieces)]

    def caption(self, account: Account) -> str:
        """With its id, since labels are not unique."""
        return f"{account.label} ({account.uid})" if account.label else account.uid

    @admin.display(description="label")
    def name(self, account: Account) -> str:
        return legible.visible(account.label) or "(none)"

    @admin.display(description="removals")
    def its_removals(self, account: Account) -> list[str]:
        ordered = account.removal_set.order_by("-pk")
        return [f"By {it.operator} at {moment(it.started_at)}. {_progress(it)}" for it in ordered]

    def related(self, request: HttpRequest, account: Account) -> Iterable[Table | None]:
        for noun, posts in _posts(account).items():
            yield self.listing(request, noun, posts, account=account.uid)

    def fingerprint(self, account: Account | None) -> object:
        return account and (account.key_hash, account.is_active, account.removal_set.count())

    def standing(self, account: Account | None) -> str:
        if not account:
            return ""
        state = "enabled" if account.is_active else "disabled"
        label = "a label" if account.label else "no label"
        return f"It is {state}, and has {label}. {super().standing(account)}"

    @Verb("Create account", form=LabelForm, permissions="add_account")
    def create(self, request: HttpRequest, label: str) -> Done:
        """The next page shows the account's publishing key, once."""
        account, key = accounts.register(label)
        return Done(f"Created the account {account}.", account, (KEY, key))

    @Verb("Replace key", when=lambda account: True)
    def replace_key(self, request: HttpRequest, account: Account) -> Done:
        """The present key stops working at once. The next page shows the new one, once."""
        return Done(f"Replaced the key of {account}.", secret=(KEY, accounts.replace_key(account)))

    @Verb("Disable", when=lambda account: account.is_active)
    def disable(self, request: HttpRequest, account: Account) -> Done:
        """Its writes will get 401. Its notes stay published."""
        accounts.set_active(account, False)
        return Done(f"Disabled the account {account}.")

    @Verb("Enable", when=lambda account: not account.is_active)
    def enable(self, request: HttpRequest, account: Account) -> Done:
        """Its key, if it has one, will work again."""
        accounts.set_active(account, True)
        return Done(f"Enabled the account {account}.")

    def to_erase_label(self, account: Account) -> Iterable[Part]:
        yield "This touches 1 author, who has:"
        yield from _links_to_posts(account)

    @Verb("Erase label", when=lambda account: account.label, preview=to_erase_label)
    def erase_label(self, request: HttpRequest, account: Account) -> Done:
        """The label is erased for good, and pages show the account's id in its place."""
        accounts.erase_label(account)
        return Done(f"Erased the label of {account}.")

    def to_remove(self, account: Account, notes: bool = True, **fields: bool) -> Iterable[Part]:
        """Its own posts are in no table, or an account that keeps posting could not be removed."""
        others = _others_reports(account) if notes else None
        if others and (others.total or not others.is_exact):
            authors = others.at_least(1 + len(others.authors), "author")
            yield f"If you withdraw its notes, this touches {authors}. The account itself has:"
        else:
            yield "This touches 1 author, who has:"
        yield from _links_to_posts(account)
        if others and others.total:
            yield others.table("Others' reports, to be erased with its notes")

    @Verb(
        "Remove all posts",
        when=lambda account: any(count(posts) for posts in _posts(account).values()),
        form=RemovalForm,
        permissions="change_account change_note change_report",
        preview=to_remove,
        atomic=False,
    )
    def remove_posts(
        self, request: HttpRequest, account: Account, notes: bool, reports: bool, disable: bool
    ) -> Done:
        """The text of this account's posts is erased for good, with all reports on its notes.

        That includes what it posts before you confirm.
        """
        posts = zip((notes, reports), _posts(account).values(), strict=True)
        if not any(chosen and count(found) for chosen, found in posts):
            raise Refusal("It has none of what you chose.")
        if disable := disable and account.is_active:
            accounts.set_active(account, False)
        removal = removals.order(account, request.user.get_username(), notes=notes, reports=reports)
        return Done(f"Disabled the account {account}. " * disable + _progress(removal))


def _posts(account: Account) -> dict[str, Any]:
    return {
        "published note": Note.objects.filter(PUBLISHED, account=account),
        "report": Report.objects.filter(NOT_ERASED, account=account),
    }


def _links_to_posts(account: Account) -> list[Link]:
    return [
        Link(counted(count(posts), noun), posts.model, query={"account": account.uid})
        for noun, posts in _posts(account).items()
    ]


def _others_reports(account: Account) -> Reports:
    """Those on its newest notes, as far as counts go."""
    notes = Note.objects.filter(PUBLISHED, account=account)
    newest = notes.order_by("-pk").values("pk")[:MOST_COUNTED]
    reports = Report.objects.filter(NOT_ERASED, note__in=newest).exclude(account=account)
    return Reports.of(reports, is_exact=count(notes) < MOST_COUNTED)


def _progress(removal: Removal) -> str:
    done = f"Withdrew {many(removal.withdrawn, 'note')} and erased {many(removal.erased, 'report')}"
    return (
        f"{done}."
        if removal.is_done
        else f"{done} so far. The rest follows: see the account's page."
    )
