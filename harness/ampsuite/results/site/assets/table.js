// The main table. Choosing a precision needs no script; this keeps the choice from page to page.
"use strict";

// The filters of all results were on the front page once, and links to them lead on.
if (location.hash === "#matrix" || /[?&](family|cause|verdict|device|differs|unfold)=/.test(location.search)) {
  location.replace(`matrix.html${location.search}`);
}

function choosePrecision(precision) {
  for (const input of document.querySelectorAll(".precisions input")) {
    input.checked = input.value === precision;
  }
  const query = precision === "all" ? "" : `?precision=${precision}`;
  for (const link of document.querySelectorAll("nav.tabs a")) link.search = query;
}

for (const form of document.querySelectorAll(".precisions")) {
  form.addEventListener("change", (event) => choosePrecision(event.target.value));
}
const asked = new URLSearchParams(location.search).get("precision");
if (["fp16", "bf16", "fp32"].includes(asked)) choosePrecision(asked);

// On a narrow screen, the first cell that needs attention is in view, or else the newest release.
for (const box of document.querySelectorAll(".view .scroll")) {
  const cell = box.querySelector("td.unexpected");
  if (cell) box.scrollLeft = cell.offsetLeft - box.clientWidth / 2;
  else if (box.closest("#by-release")) box.scrollLeft = box.scrollWidth;
}
