from typing import Any

from django import forms

from changes.errors import Refusal
from feedsite.directory.models import Organization
from feedsite.directory.spiffe import bundles

# More would make the page slow, so an id is then typed.
MOST_CHOICES = 300


class ReasonForm(forms.Form):
    reason = forms.CharField(max_length=1000, help_text="Only operators see it.")


class OptionalReasonForm(forms.Form):
    reason = forms.CharField(
        max_length=1000, required=False, help_text="Optional. Only operators see it."
    )


class OrganizationForm(forms.Form):
    name = forms.CharField(max_length=200, help_text="Only operators see it.")


class ForOrganization(forms.Form):
    organization = forms.ModelChoiceField(Organization.objects.order_by("name"))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if Organization.objects.all()[MOST_CHOICES:].exists():
            field = self.fields["organization"]
            field.widget = forms.TextInput({"size": 35})
            field.help_text = "Its id, from the list of organizations."
            field.error_messages["invalid_choice"] = "No organization has this id."


class ClaimForm(ForOrganization):
    domain = forms.CharField()


class DelegationForm(ForOrganization):
    subdomain = forms.CharField(help_text="The whole name, such as payments.example.com.")


class BundleForm(forms.Form):
    file = forms.FileField(label="Bundle file", required=False)
    pasted = forms.CharField(label="Or its text", required=False, widget=forms.Textarea)

    def clean(self) -> dict[str, Any]:
        fields = self.cleaned_data
        file, pasted = fields.pop("file", None), fields.pop("pasted", "")
        # Only a checked bundle is shown again, since the text may hold a private key.
        self.data = data = self.data.copy()  # type: ignore[attr-defined]
        data["pasted"] = ""
        # The page puts the last checked bundle in the text box, and a new file takes its place.
        if bool(file) == bool(pasted) and not _is_canonical(pasted):
            raise forms.ValidationError("Give either a bundle file or its text.")
        try:
            bundle = bundles.parse(file.read(bundles.MAX_BYTES + 1) if file else pasted.encode())
        except Refusal as refusal:
            raise forms.ValidationError(refusal.message) from None
        data["pasted"] = bundle.text
        return fields | {"bundle": bundle.text}


class SetBundleForm(BundleForm):
    reset_reason = forms.CharField(
        label="Reset the sequence",
        max_length=1000,
        required=False,
        help_text="Optional. Give a reason, to accept a lower spiffe_sequence from now on.",
    )


class BindingForm(BundleForm, ForOrganization):
    trust_domain = forms.CharField()
    test = forms.BooleanField(required=False, help_text="A production node never publishes it.")

    field_order = ("organization", "trust_domain")


def _is_canonical(text: str) -> bool:
    try:
        return bundles.parse(text.encode()).text == text
    except Refusal:
        return False
