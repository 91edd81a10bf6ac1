"""Every variable read here is described in docs/site/settings.md."""

import hashlib
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from platformdirs import user_data_dir

from feedsite import config
from feedsite.config import one_of, read

DATA_DIR = read("FEEDSITE_DATA_DIR", config.private_folder, user_data_dir("feedsite"))
SECRET_KEY = read("SECRET_KEY", str) or config.generated_secret(DATA_DIR)
DATABASES = {"default": read("DATABASE_URL", lambda url: config.database(url, DATA_DIR))}

# Without it, `serve` fills in the address that it listens on.
CONFIGURED_URL = read("FEEDSITE_URL", config.base_url)
FEEDSITE_URL = CONFIGURED_URL or "http://127.0.0.1:8000"
TRUSTED_PROXIES = read("FEEDSITE_TRUSTED_PROXIES", config.networks)

NOTES_OPEN_REGISTRATION = read("FEEDSITE_REGISTRATION", one_of("open", "closed"), "open") == "open"
DIRECTORY_RETENTION = read("FEEDSITE_RETENTION_DAYS", config.days, "90")
DIRECTORY_RESOLVERS = read("FEEDSITE_DNS_RESOLVER", config.resolvers)
CHANGES_STATE_DIR = DATA_DIR / "witness"
CHANGES_WEBHOOK_NETWORKS = read("FEEDSITE_WEBHOOK_NETWORKS", config.networks)
CHANGES_SERVE_TEST_EVENTS = (
    read("FEEDSITE_ENVIRONMENT", one_of("production", "test"), "production") == "test"
)

RATELIMIT_ENABLE = read("FEEDSITE_RATE_LIMITS", one_of("on", "off"), "on") == "on"
REDIS_URL = read("REDIS_URL", config.redis_url)
RATE_LIMITS = {
    "reads": read("FEEDSITE_LIMIT_READS", config.rate, "600/m"),
    "notes": read("FEEDSITE_LIMIT_NOTES", config.rate, "60/m"),
    "reports": read("FEEDSITE_LIMIT_REPORTS", config.rate, "120/m"),
    "registrations": read("FEEDSITE_LIMIT_REGISTRATIONS", config.rate, "60/h"),
    "directory reads": read("FEEDSITE_LIMIT_DIRECTORY", config.rate, "60/m"),
    "resolves": read("FEEDSITE_LIMIT_RESOLVES", config.rate, "600/m"),
    "bundles": read("FEEDSITE_LIMIT_BUNDLES", config.rate, "60/m"),
    "logins": read("FEEDSITE_LIMIT_LOGINS", config.rate, "10/m"),
}
RATELIMIT_USE_CACHE = "limits"
RATELIMIT_CACHE_PREFIX = "feedsite:"
# The default. Looking up a setting that is missing is slow, and each request would do it.
RATELIMIT_HASH_ALGORITHM = hashlib.sha256
# A store that fails gives no answer, and not a refusal, so that the next store can be asked.
RATELIMIT_FAIL_OPEN = True
CACHES = config.caches(DATA_DIR, REDIS_URL)
WAITERS_PER_ADDRESS = read("FEEDSITE_WAITERS_PER_ADDRESS", config.count, "50")
WAITERS_PER_PROCESS = read("FEEDSITE_WAITERS_PER_PROCESS", config.count, "5000")

METRICS_TOKEN = read("FEEDSITE_METRICS_TOKEN", str)
METRICS_DIR = DATA_DIR / "metrics"
# prometheus_client reads this when it is imported.
os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(METRICS_DIR)

DEBUG = False
USE_I18N = False
TIME_ZONE = "UTC"
FORMAT_MODULE_PATH = "feedsite.formats"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
ROOT_URLCONF = "feedsite.urls"
WSGI_APPLICATION = "feedsite.wsgi.application"
INSTALLED_APPS = [
    "feedsite",
    "changes",
    "changes.webhooks",
    "notes",
    "feedsite.directory",
    "feedsite.apps.AdminConfig",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "drf_spectacular_sidecar",
]
# With any other in this list, readers of a feed share no reads: see feedsite.ops.server.routes.
MIDDLEWARE = [
    "feedsite.web.middleware.common",
    "django.middleware.security.SecurityMiddleware",
    "feedsite.web.browser.StaticFiles",
    "feedsite.web.restore_gate.RestoreGate",
    "feedsite.web.browser.Sessions",
    "feedsite.web.browser.AppendSlash",
    "django.middleware.csrf.CsrfViewMiddleware",
    "feedsite.web.browser.Logins",
    "feedsite.web.browser.Messages",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "feedsite.web.middleware.OtherOrigins",
]
REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": (),
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "changes.views.renderers.IgnoreAccept",
    "DEFAULT_PARSER_CLASSES": (
        "feedsite.web.parsers.JSONParser",
        "feedsite.web.parsers.PlainTextParser",
        "feedsite.web.parsers.MarkdownParser",
    ),
    "DEFAULT_RENDERER_CLASSES": ("changes.views.renderers.JSONRenderer",),
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
    "DEFAULT_THROTTLE_CLASSES": ("feedsite.web.throttling.Throttle",),
    "EXCEPTION_HANDLER": "feedsite.web.errors.handle",
    "UNAUTHENTICATED_USER": None,
}

_package = Path(__file__).parent
# The wheel carries the checkout's templates/ inside this package.
_templates = _package / "templates"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_templates if _templates.is_dir() else _package.parent / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

_url = urlsplit(FEEDSITE_URL)
FORCE_SCRIPT_NAME = _url.path or None
STATIC_URL = f"{_url.path}/static/"
WHITENOISE_USE_FINDERS = True
DATA_UPLOAD_MAX_MEMORY_SIZE = 4 * 1024 * 1024

# No link is ever made from the Host header, so any value is harmless.
ALLOWED_HOSTS = ["*"]
CSRF_TRUSTED_ORIGINS = [f"{_url.scheme}://{_url.netloc}"] if CONFIGURED_URL else []
CSRF_FAILURE_VIEW = "feedsite.web.errors.forged"
SESSION_COOKIE_PATH = CSRF_COOKIE_PATH = f"{_url.path}/admin/"
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = _url.scheme == "https"
SECURE_SSL_HOST = _url.netloc
# The API also answers over http, for health checks and scrapers that reach a host directly.
SECURE_REDIRECT_EXEMPT = [f"^(?!{re.escape(f'{_url.path}/'[1:])}(admin|static/))"]
# No client can send this key: our first middleware sets it.
SECURE_PROXY_SSL_HEADER = ("feedsite.scheme", "https")
SECURE_HSTS_SECONDS = 365 * 24 * 3600 if _url.scheme == "https" else 0
# HSTS for subdomains and browsers' preload lists would bind hosts that are not this node.
SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("MinimumLength", "CommonPassword", "NumericPassword")
]

_level = read("FEEDSITE_LOG_LEVEL", one_of("info", "warning", "error"), "info").upper()
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "line": {
            "class": "feedsite.web.log_format.Formatter",
            "format": "%(asctime)s %(levelname)s %(message)s",
        }
    },
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        "feedsite": {"level": _level},
        "changes": {"level": _level},
        "django": {"handlers": [], "level": "WARNING"},
        # Our first middleware logs each request and each failure, with the request's id.
        "django.request": {"level": "CRITICAL"},
    },
}

config.refuse_misspellings()
