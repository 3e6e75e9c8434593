// What every page shares: building elements, copy buttons, and links into folded content.
"use strict";

// Text only ever enters a page as text nodes.
function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

// Plain text in which backticks mark code.
const inline = (text) =>
  text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));

for (const figure of document.querySelectorAll(".script")) {
  const button = figure.querySelector("button");
  const code = figure.querySelector("code");

  // A page that is served over plain HTTP has no `navigator.clipboard`.
  function copyBySelection() {
    code.closest("details").open = true;
    getSelection().selectAllChildren(code);
    return document.execCommand("copy") ? "Copied" : "Selected";
  }

  button.addEventListener("click", async () => {
    const written = navigator.clipboard?.writeText(code.textContent) ?? Promise.reject();
    button.textContent = await written.then(() => "Copied", copyBySelection);
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
  button.ariaLive = "polite";
  button.hidden = false;
}

// A click on a cell leads to what it observed. Each row's heading is the same link for keyboards.
for (const body of document.querySelectorAll(".matrix .case")) {
  body.classList.add("linked");
  body.addEventListener("click", (event) => {
    const cell = event.target.closest("td:not(.not-run)");
    if (!cell) return;
    const link = cell.parentElement.querySelector("a");
    const { anchor } = body.parentElement.rows[0].cells[cell.cellIndex].dataset;
    location.href = link.hash ? `${link.href}@${anchor}` : link.href;
  });
}

// Opens the folds around the address's target, and the script of a scenario that is the target.
function revealTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (target?.matches(".scenario, .scripts")) target.querySelector(".scripts .script:last-child details")?.setAttribute("open", "");
  for (let fold = target?.closest("details"); fold; fold = fold.parentElement.closest("details")) {
    fold.open = true;
  }
  if (target?.closest("details")) target.scrollIntoView();
}

addEventListener("hashchange", revealTarget);
revealTarget();
