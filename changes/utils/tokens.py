from django.http import HttpRequest


def bearer_token(request: HttpRequest) -> str:
    """Empty if the request has none."""
    scheme, _, token = str(request.META.get("HTTP_AUTHORIZATION", "")).partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
