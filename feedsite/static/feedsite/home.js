// An event is a hint to fetch the list again, so users' text is only ever escaped by the server.
const list = () => document.getElementById("notes");
let stream, timer;

function refreshIn(seconds) {
  stream?.close();
  clearTimeout(timer);
  // A browser allows few connections to one host, so hidden tabs keep none.
  if (!document.hidden) timer = setTimeout(refresh, seconds * 1000);
}

async function refresh() {
  try {
    const answer = await fetch(location.href);
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    const fresh = page.getElementById("notes");
    const focused = document.activeElement.href;
    list().dataset.stream = fresh.dataset.stream;
    list().replaceChildren(...fresh.childNodes);
    [...list().querySelectorAll("a")].find((link) => link.href === focused)?.focus();
    listen();
  } catch {
    refreshIn(10);
  }
}

function listen() {
  stream?.close();
  if (document.hidden) return;
  stream = new EventSource(list().dataset.stream);
  // Spread out, and at most about once a second.
  stream.onmessage = () => refreshIn(0.3 + Math.random());
  stream.addEventListener("resync", stream.onmessage);
  stream.onerror = () => stream.readyState === EventSource.CLOSED && refreshIn(10);
}

document.addEventListener("visibilitychange", () => refreshIn(0));
listen();
