// The filters of the results page and of the list of bugs. The choice is kept in the address.
"use strict";

function setHidden(target, hidden) {
  if (target.hidden !== hidden) target.hidden = hidden;
}

// `filter` takes the form's values, hides what does not match, and returns [shown, total].
function connectFilters(filter, noun) {
  const form = document.getElementById("filters");
  const controls = [...form.elements].filter((control) => control.name);

  function apply() {
    const state = Object.fromEntries(new FormData(form));
    const [shown, total] = filter(state);
    form.querySelector("output").textContent = `${shown} of ${total} ${noun}`;
    setHidden(document.getElementById("nothing"), shown > 0 || total === 0);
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
      const known = [...control.options].find((option) => [option.value, option.dataset.alias].includes(value));
      if (!known) control.add(new Option(value, value));
      control.value = known?.value ?? value;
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
}

// A narrowed page opens each group that has a match. Clearing the filters folds them again.
function showGroup(group, hasMatch, isNarrowed) {
  setHidden(group, !hasMatch);
  group.open = isNarrowed || "open" in group.dataset;
}

function filterBugs() {
  const groups = [...document.querySelectorAll(".group")].map((group) => [group, [...group.querySelectorAll("tbody tr")]]);
  connectFilters((state) => {
    const chosen = Object.entries(state).filter(([, value]) => value);
    const matches = (row) => chosen.every(([name, value]) => row.dataset[name].split("\n").includes(value));
    for (const [group, rows] of groups) {
      rows.forEach((row) => setHidden(row, !matches(row)));
      showGroup(group, rows.some(matches), chosen.length > 0);
    }
    const all = groups.flatMap(([, rows]) => rows);
    return [all.filter(matches).length, all.length];
  }, "rows");
}

function filterResults() {
  const UNEXPECTED = ["regressed", "fix-broken", "changed", "error", "vanished"];
  const NO_ANSWER = ["unsupported", "not-run"];

  // The page is read once, so that a filter only has to write.
  const grids = [...document.querySelectorAll(".grid")].map((box) => {
    const table = box.querySelector("table");
    const devices = [...table.rows[0].cells].slice(1).map((head) => head.dataset.device);
    const cases = [...table.querySelectorAll(".case")].map((body) => ({
      body,
      fold: body.querySelector("details"),
      rows: [...body.querySelectorAll(".result")].map((row) => ({
        row,
        // Emulated results are only ever set against other emulated ones.
        key: [box.dataset.kind, body.dataset.case, row.cells[0].textContent].join("\n"),
        cells: [...row.cells].slice(1).map(({ classList }) => ({ verdict: classList[0], step: classList.contains("step") })),
      })),
    }));
    return { box, table, devices, cases, shown: devices.map(() => true) };
  });
  const allCases = new Set(grids.flatMap((grid) => grid.cases.map(({ body }) => body.dataset.case)));
  const visibleCells = (grid, { cells }) => cells.filter((_, index) => grid.shown[index]);
  let unfolded = false;

  function showDevice(grid, device) {
    const shown = grid.devices.map((each) => !device || each === device);
    if (shown.every((each, index) => each === grid.shown[index])) return;
    grid.shown = shown;
    if (new Set(grid.devices).size === 1) return; // the whole table is shown or hidden
    for (const row of grid.table.querySelectorAll("thead tr, .case tr")) {
      shown.forEach((each, index) => setHidden(row.cells[index + 1], !each));
    }
    grid.table.style.setProperty("--columns", shown.filter(Boolean).length);
  }

  // The keys of the results whose verdict differs between shown columns, in any of the tables.
  function differing() {
    const first = new Map();
    const found = new Set();
    for (const grid of grids) {
      for (const row of grid.cases.flatMap(({ rows }) => rows)) {
        for (const { verdict, step } of visibleCells(grid, row)) {
          const answers = !NO_ANSWER.includes(verdict);
          if (answers && !first.has(row.key)) first.set(row.key, verdict);
          if (step || (answers && first.get(row.key) !== verdict)) found.add(row.key);
        }
      }
    }
    return found;
  }

  function filterGrid(grid, state, differs) {
    const verdicts = state.verdict === "unexpected" ? UNEXPECTED : [state.verdict];
    const passes = (row) => visibleCells(grid, row).some(({ verdict }) => !state.verdict || verdicts.includes(verdict))
      && (!state.cause || row.row.dataset.causes.split(" ").includes(state.cause))
      && (!differs || differs.has(row.key));
    for (const { body, rows } of grid.cases) {
      const kept = rows.map((row) => (!state.family || body.dataset.family === state.family) && passes(row));
      setHidden(body, !kept.includes(true));
      if (!body.hidden) rows.forEach(({ row }, index) => setHidden(row, !kept[index]));
    }
    let caseBelow = false;
    for (const body of [...grid.table.tBodies].reverse()) {
      const isTitle = body.classList.contains("section");
      if (isTitle) setHidden(body, !caseBelow);
      caseBelow = !isTitle && (caseBelow || !body.hidden);
    }
    const shown = grid.cases.filter(({ body }) => !body.hidden);
    const narrowed = state.family || state.cause || state.verdict || state.differs;
    // A run in which nothing ran has an empty table, whose heading says why.
    const isEmptyRun = !grid.cases.length && !narrowed && grid.shown.includes(true);
    showGroup(grid.box, shown.length > 0 || isEmptyRun, Boolean(state.device || state.verdict === "unexpected"));
    return shown.map(({ body }) => body.dataset.case);
  }

  connectFilters((state) => {
    grids.forEach((grid) => showDevice(grid, state.device));
    const differs = state.differs ? differing() : null;
    const shown = new Set(grids.flatMap((grid) => filterGrid(grid, state, differs)));
    const visible = grids.filter(({ box }) => !box.hidden);
    if (visible.length && !visible.some(({ box }) => box.open)) visible[0].box.open = true;
    if (unfolded !== Boolean(state.unfold)) {
      unfolded = !unfolded;
      for (const { fold } of grids.flatMap((grid) => grid.cases)) fold.open = unfolded;
    }
    return [shown.size, allCases.size];
  }, "cases");
}
