"""Django's user admin, except that it keeps the last superuser who can log in, and History."""

from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth import admin as auth
from django.contrib.auth.forms import AdminPasswordChangeForm, UserChangeForm
from django.contrib.auth.hashers import UNUSABLE_PASSWORD_PREFIX
from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import HttpRequest

from feedsite.ops.operator_history import PLACEHOLDER

STATUSES = {"is_active": True, "is_staff": True, "is_superuser": True}
LOCKED_OUT = "No superuser would be left who can log in. Make another one first."


def are_the_last(users: Any) -> bool:
    able = User.objects.filter(**STATUSES).exclude(password__startswith=UNUSABLE_PASSWORD_PREFIX)
    return able.exists() and not able.exclude(pk__in=[user.pk for user in users]).exists()


class UserForm(UserChangeForm):  # type: ignore[type-arg]
    def clean(self) -> dict[str, Any]:
        if not all(map(self.cleaned_data.get, STATUSES)) and are_the_last([self.instance]):
            raise forms.ValidationError(LOCKED_OUT)
        return super().clean() or {}


class PasswordForm(AdminPasswordChangeForm):  # type: ignore[type-arg]
    def clean(self) -> dict[str, Any]:
        fields = super().clean() or {}
        if not fields["set_usable_password"] and are_the_last([self.user]):
            self.add_error("usable_password", LOCKED_OUT)
        return fields


admin.site.unregister(User)


@admin.register(User)
class UserAdmin(auth.UserAdmin):  # type: ignore[type-arg]
    form = UserForm
    change_password_form = PasswordForm

    def get_queryset(self, request: HttpRequest) -> QuerySet[User]:
        return super().get_queryset(request).exclude(PLACEHOLDER)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        """Django's own would list their History entries, which stay."""
        listed: list[str | list[str]] = []
        for user in objs:
            grants = [f"Membership of the group {it}" for it in user.groups.all()]
            grants += [f"Permission: {it}" for it in user.user_permissions.all()]
            listed += [f"User: {user}", grants]
        counts = {self.opts.verbose_name_plural: len(objs)}
        return listed, counts, set(), [LOCKED_OUT] * are_the_last(objs)
