// Filters the matrix, and keeps the choice in the page's address.
"use strict";

(() => {
  const UNEXPECTED = ["regressed", "fix-broken", "changed", "error", "vanished"];
  const NO_ANSWER = ["unsupported", "not-run"];
  const form = document.getElementById("filters");
  const controls = [...form.elements].filter((control) => control.name);

  // The page is read once, so that a filter only has to write.
  const grids = [...document.querySelectorAll(".grid")].map((box) => {
    const table = box.querySelector("table");
    const heads = [...table.querySelectorAll(".releases th + th")];
    const groups = [...table.querySelectorAll(".case")].map((body) => ({
      body,
      fold: body.querySelector("details"),
      rows: [...body.querySelectorAll(".result")].map((row) => ({
        row,
        causes: ` ${row.dataset.causes} `,
        verdicts: [...row.cells].slice(1).map((cell) => cell.classList[0]),
        steps: [...row.cells].slice(1).map((cell) => cell.classList.contains("step")),
      })),
    }));
    return { box, table, heads, groups, shownColumns: heads.map(() => true) };
  });

  function setHidden(element, hidden) {
    if (element.hidden !== hidden) element.hidden = hidden;
  }

  function showColumns(grid, device) {
    const wanted = (head) => !device || (head.dataset.device ?? device) === device;
    const shown = grid.heads.map(wanted);
    if (shown.every((each, index) => each === grid.shownColumns[index])) return;
    grid.shownColumns = shown;
    for (const row of grid.table.querySelectorAll(".releases, .case tr")) {
      shown.forEach((each, index) => setHidden(row.cells[index + 1], !each));
    }
    for (const head of grid.table.querySelectorAll(".devices th")) setHidden(head, !wanted(head));
    const count = shown.filter(Boolean).length;
    for (const title of grid.table.querySelectorAll(".section th")) title.colSpan = count + 1;
    grid.table.style.setProperty("--columns", count);
  }

  function passes({ causes, verdicts, steps }, columns, state) {
    const shown = verdicts.filter((_, index) => columns[index]);
    const wanted = state.verdict === "unexpected" ? UNEXPECTED : [state.verdict];
    return shown.length > 0
      && (!state.cause || causes.includes(` ${state.cause} `))
      && (!state.verdict || shown.some((verdict) => wanted.includes(verdict)))
      && (!state.differs || steps.some((step, index) => step && columns[index])
        || new Set(shown.filter((v) => !NO_ANSWER.includes(v))).size > 1);
  }

  function filterGrid(grid, state) {
    showColumns(grid, state.device);
    for (const { body, rows } of grid.groups) {
      const eligible = (!state.family || body.dataset.family === state.family)
        && (!state.device || (body.dataset.device ?? state.device) === state.device);
      const kept = rows.map((row) => eligible && passes(row, grid.shownColumns, state));
      setHidden(body, !kept.includes(true));
      if (!body.hidden) rows.forEach(({ row }, index) => setHidden(row, !kept[index]));
    }
    let caseBelow = false;
    for (const body of [...grid.table.tBodies].reverse()) {
      const isTitle = body.classList.contains("section");
      if (isTitle) setHidden(body, !caseBelow);
      caseBelow = !isTitle && (caseBelow || !body.hidden);
    }
    const shown = grid.groups.filter(({ body }) => !body.hidden);
    const narrowed = state.family || state.cause || state.verdict || state.differs;
    const emptyButReal = !grid.groups.length && !narrowed && grid.shownColumns.includes(true);
    setHidden(grid.box, !shown.length && !emptyButReal);
    return shown.map(({ body }) => body.dataset.case);
  }

  const allCases = new Set(grids.flatMap((grid) => grid.groups.map(({ body }) => body.dataset.case)));
  let unfolded = false;

  function apply() {
    const state = Object.fromEntries(new FormData(form));
    const shown = new Set(grids.flatMap((grid) => filterGrid(grid, state)));
    if (unfolded !== Boolean(state.unfold)) {
      unfolded = !unfolded;
      for (const { fold } of grids.flatMap((grid) => grid.groups)) fold.open = unfolded;
    }
    form.querySelector("output").textContent = `${shown.size} of ${allCases.size} cases`;
    setHidden(document.getElementById("nothing"), shown.size > 0 || allCases.size === 0);
    return state;
  }

  function load(parameters) {
    for (const control of controls) {
      const value = parameters.get(control.name) ?? "";
      if (control.type === "checkbox") {
        control.checked = value === control.value;
        continue;
      }
      // A link may name something that this report lacks. It then shows nothing, not everything.
      if (![...control.options].some((option) => option.value === value)) {
        control.add(new Option(value, value));
      }
      control.value = value;
    }
  }

  function applyAndRemember() {
    const state = apply();
    const address = new URL(location);
    for (const { name } of controls) {
      if (state[name]) address.searchParams.set(name, state[name]);
      else address.searchParams.delete(name);
    }
    history.replaceState(null, "", address);
  }

  form.addEventListener("change", applyAndRemember);
  form.addEventListener("reset", (event) => {
    event.preventDefault();
    load(new URLSearchParams());
    applyAndRemember();
  });
  load(new URLSearchParams(location.search));
  apply();
  form.hidden = false;
})();
