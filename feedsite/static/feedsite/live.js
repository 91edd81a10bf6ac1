// Keeps an open page up to date by fetching it again, so only the server escapes users' text.
// An event is a hint to do that soon. A timer does it too, since an erased label has no event.
import { patch } from "./patch.js";

// In milliseconds: the least and the most time between two fetches, and how long one may take.
const SOONEST = 3000, LATEST = 10_000, TIMEOUT = 15_000;
// How long a change waits for a press to end, and then for its click.
const LONGEST_PRESS = 5000, CLICK = 300;

const page = document.getElementById("page");
const stale = document.getElementById("stale");
let stream, timer, etag, isFetching = false, hasNews = false;
let fetchedAt = performance.now(), retryAt = 0, pressedUntil = 0;

function schedule() {
  clearTimeout(timer);
  if (document.hidden || isFetching) return;
  const due = Math.max(fetchedAt + (hasNews ? SOONEST : LATEST), retryAt);
  // At random, so that one event does not bring every reader at once.
  timer = setTimeout(refresh, Math.max(due - performance.now(), 0) + Math.random() * 500);
}

function hint() {
  if (hasNews) return;
  hasNews = true;
  schedule();
}

async function refresh() {
  [isFetching, hasNews, fetchedAt] = [true, false, performance.now()];
  try {
    await load();
    stale.hidden = true;
    listen();
  } catch {
    stale.hidden = false;
  }
  isFetching = false;
  schedule();
}

async function load() {
  const headers = { Accept: "text/html", ...(etag && { "If-None-Match": etag }) };
  const answer = await fetch(location.href, { headers, signal: AbortSignal.timeout(TIMEOUT) });
  retryAt = performance.now() + (Number(answer.headers.get("Retry-After")) || 0) * 1000;
  const text = await answer.text();
  if (answer.status === 304) return;
  const fresh = new DOMParser().parseFromString(text, "text/html");
  const content = fresh.querySelector("main#page");
  // A withdrawn note's page is a 410, and that of a note lost in a restore is a 404.
  if (!content || ![200, 404, 410].includes(answer.status)) throw new Error(answer.statusText);
  // A link that moves between a press and its release gets no click.
  while (performance.now() < pressedUntil) await new Promise((then) => setTimeout(then, 100));
  patch(page, content);
  document.title = fresh.title;
  etag = answer.headers.get("ETag");
}

function listen() {
  const isOpen = stream && stream.readyState !== EventSource.CLOSED;
  if (isOpen || document.hidden || !page.dataset.stream) return;
  stream = new EventSource(page.dataset.stream);
  // It starts from now, so the page may have missed something by the time that it opens.
  stream.onopen = stream.onmessage = hint;
  stream.addEventListener("resync", () => {
    stream.close();
    hint();
  });
}

addEventListener("pointerdown", () => (pressedUntil = performance.now() + LONGEST_PRESS));
for (const end of ["pointerup", "pointercancel"]) {
  addEventListener(end, () => (pressedUntil = performance.now() + CLICK));
}
addEventListener("online", hint);
document.addEventListener("visibilitychange", () => {
  // A browser allows few connections to one host, so hidden tabs keep none.
  stream?.close();
  hasNews = true;
  schedule();
});
listen();
schedule();
