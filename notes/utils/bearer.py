from rest_framework.request import Request


def bearer_token(request: Request) -> str:
    """Empty if the request has none."""
    scheme, _, token = str(request.META.get("HTTP_AUTHORIZATION", "")).partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
