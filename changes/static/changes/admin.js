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

// On a narrow screen, admin.css shows each row as a card, with its cells under their headings.
addEventListener("DOMContentLoaded", () => {
  for (const table of document.querySelectorAll("#result_list, .listing table")) {
    const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent.trim());
    for (const cell of table.querySelectorAll(":scope > tbody > tr > *")) {
      cell.dataset.label = headings[cell.cellIndex];
      cell.classList.toggle("blank", cell.textContent.trim() === "-");
    }
    table.classList.add("cards");
  }
});

// `data-offers` maps a selector to the choices with which that field or option can be used.
addEventListener("pageshow", () => {
  for (const select of document.querySelectorAll("[data-offers]")) {
    select.onchange = () => {
      for (const [selector, choices] of Object.entries(JSON.parse(select.dataset.offers))) {
        const offer = select.form.querySelector(selector);
        if (!offer) continue;
        offer.disabled = !choices.includes(select.value);
        if (offer.disabled && offer.selected) offer.parentElement.selectedIndex = 0;
      }
    };
    select.onchange();
  }
});
