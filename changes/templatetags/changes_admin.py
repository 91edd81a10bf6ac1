from datetime import datetime

from django import template

register = template.Library()


@register.filter
def moment(at: datetime | None) -> str:
    """Unlike `date`, this also converts a time to the project's zone when `USE_TZ` is off."""
    # Django loads every tag library, also in a project that has no admin.
    from changes.admin import markup

    return markup.moment(at) if at else ""
