"""The least that granian can do: hold each GET, and send it one event at the next POST."""

import asyncio

EVENT = b'data: {"sequence":1,"filler":"%s"}\n\n' % (b"x" * 600)
held = []


async def application(scope, receive, send):
    start = {"type": "http.response.start", "status": 200, "headers": []}
    if scope["type"] != "http":
        return
    if scope["method"] == "POST":
        while held:
            held.pop().set_result(None)
    elif scope["path"] == "/held":
        await send(start)
        return await send({"type": "http.response.body", "body": b"%d" % len(held)})
    elif scope["path"] != "/poll":
        if is_stream := scope["path"] == "/stream":
            await send(start | {"headers": [(b"content-type", b"text/event-stream")]})
        held.append(woken := asyncio.get_running_loop().create_future())
        await woken
        if is_stream:
            await send({"type": "http.response.body", "body": EVENT, "more_body": True})
            await receive(), await receive()
            return
    await send(start)
    await send({"type": "http.response.body", "body": EVENT})
