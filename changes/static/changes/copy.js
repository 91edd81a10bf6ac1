document.addEventListener("click", async ({ target }) => {
  if (!target.matches(".copy button")) return;
  const code = target.previousElementSibling;
  // Selected as well, since plain http on another host has no clipboard.
  getSelection().selectAllChildren(code);
  await navigator.clipboard.writeText(code.textContent);
  target.textContent = "Copied";
});
