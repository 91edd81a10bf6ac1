"""For a plain WSGI server. It cannot hold requests, and needs `manage.py upkeep` beside it."""

import os

from django.core.wsgi import get_wsgi_application

from feedsite.ops.database import timeouts

timeouts.enable()
os.environ.setdefault("DJANGO_SETTINGS_MODULE", "feedsite.settings")
application = get_wsgi_application()
