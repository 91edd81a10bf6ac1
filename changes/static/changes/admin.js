document.addEventListener("click", async ({ target }) => {
  if (!target.matches(".copy button")) return;
  const code = target.previousElementSibling;
  getSelection().selectAllChildren(code);
  // Plain http on another host has only the older way.
  const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
  target.textContent = copied || document.execCommand("copy") ? "Copied" : "Selected: copy it by hand";
});

// The server acts once whatever happens here. This keeps the first answer, which may hold a key.
document.addEventListener("submit", (event) => {
  if (!event.target.matches(".verb")) return;
  if (event.target.dataset.sent) event.preventDefault();
  event.target.dataset.sent = "yes";
  setTimeout(() => delete event.target.dataset.sent, 10000);
});

addEventListener("pageshow", () => {
  const form = document.querySelector(".verb");
  if (!form) return;
  delete form.dataset.sent;
  history.replaceState(null, "", form.getAttribute("action"));
});
