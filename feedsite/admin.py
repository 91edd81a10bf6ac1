"""Django's user admin, except that the last superuser who can log in is kept."""

from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth import admin as auth
from django.contrib.auth.forms import AdminPasswordChangeForm, UserChangeForm
from django.contrib.auth.hashers import UNUSABLE_PASSWORD_PREFIX
from django.contrib.auth.models import User
from django.http import HttpRequest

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

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        *found, protected = super().get_deleted_objects(objs, request)
        return *found, [*protected, *[LOCKED_OUT] * are_the_last(objs)]
