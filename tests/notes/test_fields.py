import pytest
from django.core.validators import RegexValidator
from rest_framework.serializers import ValidationError

from notes.api.fields import Strict, Text
from notes.api.inputs import NoteInput, validate


class Sample(Strict):
    name = Text(validators=[RegexValidator("^[a-z]+$", "Letters only.")])
    colour = Text(default="grey")

    def validate_name(self, name):
        return name.upper()


def test_a_strict_serializer_honours_drfs_hooks_defaults_and_validators():
    assert validate(Sample, {"name": "a"}) == {"name": "A", "colour": "grey"}
    with pytest.raises(ValidationError, match="Letters only"):
        validate(Sample, {"name": "1"})


def test_the_fields_of_one_input_do_not_change_how_the_next_is_checked():
    assert validate(NoteInput, {"body": "a"}) == {"body": "a"}
    assert validate(NoteInput, {"body": "a", "topic": "b"}) == {"body": "a", "topic": "b"}
    with pytest.raises(ValidationError, match="required"):
        validate(NoteInput, {"topic": "b"})
    with pytest.raises(ValidationError, match="Use: body, title, topic"):
        validate(NoteInput, {"body": "a", "other": 1})
