// A click on a cell leads to what it observed. Each row's heading is the same link for keyboards.
"use strict";

for (const body of document.querySelectorAll(".matrix .case")) {
  body.classList.add("linked");
  body.addEventListener("click", (event) => {
    const cell = event.target.closest("td:not(.not-run)");
    if (!cell) return;
    const link = cell.parentElement.querySelector("a");
    const upTo = [...cell.parentElement.cells].slice(1, cell.cellIndex + 1);
    const column = body.dataset.columns.split(" ")[upTo.reduce((sum, each) => sum + each.colSpan, -1)];
    location.href = link.hash ? `${link.href}@${column}` : link.href;
  });
}

function revealTarget() {
  const target = document.getElementById(location.hash.slice(1));
  for (let fold = target?.closest("details"); fold; fold = fold.parentElement.closest("details")) {
    fold.open = true;
  }
  if (target?.closest("details")) target.scrollIntoView();
}

addEventListener("hashchange", revealTarget);
revealTarget();

// Where the releases do not all fit, the newest are the ones to see first.
for (const table of document.querySelectorAll(".matrix")) {
  if (table.querySelectorAll(".devices th").length < 2) table.parentElement.scrollLeft = table.offsetWidth;
}
