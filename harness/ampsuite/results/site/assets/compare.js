// Shows the answer that the build holds for two sides. No rule of `ampsuite compare` is here.
"use strict";

(() => {
  const form = document.querySelector(".picker");
  const SIDES = ["old", "new"];
  const defaults = SIDES.map((side) => form.elements[side].value);
  const quoted = (word) => (/^[\w.+@-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  const command = (names) => `ampsuite compare ${names.map(quoted).join(" ")}`;

  function verdictCell(verdict, side) {
    const words = COMPARE.states[verdict] ?? "no result";
    const cell = element("td", {}, element("span", { className: `badge ${verdict ?? "not-run"}`, title: verdict ?? "" }, words));
    cell.dataset.side = side;
    return cell;
  }

  function row(number, titles) {
    const [id, before, after, title, address, marks, detail] = COMPARE.rows[number];
    if (!id) return element("tr", {}, element("td", { colSpan: 3 }, element("samp", {}, detail)));
    const tags = marks.flatMap((mark) => [" ", element("span", { className: "tag" }, mark)]);
    const name = element(address ? "a" : "span", address ? { href: address } : {}, ...inline(title));
    const verdicts = before || after ? [before, after].map((each, i) => verdictCell(each, titles[i])) : [];
    return element("tr", {},
      element("th", { scope: "row", colSpan: verdicts.length ? 1 : 3 }, name, ...tags, element("small", {}, [title !== id && id, detail].filter(Boolean).join(": "))),
      ...verdicts);
  }

  function section([heading, parts], open, titles) {
    if (!parts.length) return element("p", { className: "fold" }, element("b", {}, heading));
    const tables = parts.map(([environment, rows]) => element("table", { className: "data sides" },
      element("thead", {}, element("tr", {},
        ...[environment, ...titles].map((title) => element("th", { scope: "col" }, title)))),
      element("tbody", {}, ...rows.map((number) => row(number, titles)))));
    return element("details", { className: "fold", open },
      element("summary", {}, element("b", {}, heading)), ...tables);
  }

  function present(view, [before, after]) {
    const named = (line) => line.replace("{old}", before.version).replace("{new}", after.version);
    const [first, ...notes] = view.answer.map(named);
    const run = (side) => [element("a", { href: side.address }, side.title), ` (last run ${side.date})`];
    const answer = element("section", { className: `verdict ${view.verdict}` },
      element("h2", {}, first),
      ...notes.map((note) => element("p", {}, ...inline(note))),
      element("p", { className: "muted" }, "From ", ...run(before), " to ", ...run(after), "."),
      element("code", { className: "command" }, command([before.name, after.name])));
    const isShort = (parts) => parts.flatMap(([, rows]) => rows).length <= 12;
    const groups = view.groups.flatMap(([title, sections], place) => [
      element("h2", {}, title),
      ...sections.map((each) => section(each, place === 0 || isShort(each[1]), [before.title, after.title])),
    ]);
    if (view.stale.length) {
      groups.push(element("h2", {}, "Stale: accepted, and not found"),
        element("ul", {}, ...view.stale.map((line) => element("li", {}, line))));
    }
    return [answer, groups];
  }

  function lookUp(names) {
    const table = names.some((name) => name.includes("@")) ? COMPARE.environments : COMPARE.releases;
    const places = names.map((name) => table.sides.findIndex((side) => side.name === name));
    if (places.includes(-1)) {
      const name = names[places.indexOf(-1)].replace("@", " on ");
      return [element("p", { className: "note" }, `These records hold no run of torch ${name}.`), []];
    }
    const view = COMPARE.views[table.views[places[0]][places[1]]];
    if (view) return present(view, places.map((place) => table.sides[place]));
    const why = "An emulated GPU runs only a few cases, so choose one on both sides or on neither. CUDA's " +
      `rules are set beside real hardware only within one release. \`${command(names)}\` compares any two.`;
    return [element("p", { className: "note" }, ...inline(why)), []];
  }

  // Hardware that one side names holds for the other, unless that names its own.
  function completed(names) {
    const on = names.join("\n").match(/@.*/)?.[0] ?? "";
    return names.map((name) => (name.includes("@") ? name : name + on));
  }

  // The command's spellings: "2.4" or "v2.4" for 2.4.1, and hardware in any case.
  function spelledOut(name) {
    const [release, ...hardware] = name.trim().split("@");
    // An address reads the "+" of "2.9.1+cpu" as a space.
    const version = release.replace(/^v(?=\d)/, "").replace(/^(\d\S*) /, "$1+");
    const full = [Object.hasOwn(COMPARE.aliases, version) ? COMPARE.aliases[version] : version, ...hardware].join("@");
    const sides = [...COMPARE.releases.sides, ...COMPARE.environments.sides];
    return sides.find((side) => side.name.toLowerCase() === full.toLowerCase())?.name ?? full;
  }

  function show() {
    const asked = new URLSearchParams(location.search);
    const names = completed(SIDES.map((side, i) => asked.get(side) || defaults[i])).map(spelledOut);
    SIDES.forEach((side, i) => {
      const [release, ...hardware] = names[i].split("@");
      form.elements[side].value = release;
      form.elements[`${side}-on`].value = hardware.join("@");
    });
    const [answer, changes] = lookUp(names);
    document.getElementById("answer").replaceChildren(answer);
    document.getElementById("changes").replaceChildren(...changes);
    document.title = `${names.join(" → ")} · ampsuite`;
  }

  function choose(order, withHardware) {
    const chosen = order.map((side) =>
      [form.elements[side].value, withHardware && form.elements[`${side}-on`].value].filter(Boolean).join("@"));
    const [before, after] = completed(chosen).map((name) => encodeURIComponent(name).replaceAll("%40", "@"));
    history.pushState(null, "", `?old=${before}&new=${after}`);
    show();
  }

  // "All hardware" is chosen for both sides at once.
  form.addEventListener("change", (event) => choose(SIDES, event.target.value !== ""));
  document.getElementById("swap").addEventListener("click", () => choose(["new", "old"], true));
  addEventListener("popstate", show);
  addEventListener("pageshow", show); // after the browser has put back a form's old values
})();
