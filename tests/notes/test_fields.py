import pytest
from django.core.validators import RegexValidator
from rest_framework.serializers import ValidationError

from notes.api.fields import Strict, Text
from notes.api.inputs import validate


class Sample(Strict):
    name = Text(validators=[RegexValidator("^[a-z]+$", "Letters only.")])
    colour = Text(default="grey")

    def validate_name(self, name):
        return name.upper()


def test_a_strict_serializer_honours_drfs_hooks_defaults_and_validators():
    assert validate(Sample, {"name": "a"}) == {"name": "A", "colour": "grey"}
    with pytest.raises(ValidationError, match="Letters only"):
        validate(Sample, {"name": "1"})
