// The "paste your error" box: takes the text, and shows what ranking.js makes of it.
"use strict";

// Cuts a long log down to the parts that decide the answer, without holding up the page.
// `signsIn` lists what a piece of text shows. The excerpt keeps the first piece that shows each,
// and the start and the end. It is null if `isWanted` turns false on the way.
async function excerpt(text, signsIn, isWanted) {
  const PIECE = 4000; // characters
  const OVERLAP = 600; // a message that straddles two pieces is whole in the second
  const BUSY_MS = 30;

  // At a line's end if one is near, else at a word's: "loss INF" of "loss INFO" would be a symptom.
  function boundary(place) {
    const ahead = text.slice(place, place + 300);
    const offset = ahead.includes("\n") ? ahead.indexOf("\n") : ahead.search(/\W/);
    return Math.min(place + Math.max(offset, 0), text.length);
  }

  const seen = new Set();
  const kept = []; // [start, end]
  let busySince = performance.now();
  for (let start = 0, end = 0; end < text.length; start = boundary(end - OVERLAP)) {
    end = boundary(start + PIECE);
    const fresh = signsIn(text.slice(start, end)).filter((sign) => !seen.has(sign));
    fresh.forEach((sign) => seen.add(sign));
    if (fresh.length || start === 0 || end === text.length) {
      if (kept.length && start <= kept.at(-1)[1]) kept.at(-1)[1] = end;
      else kept.push([start, end]);
    }
    if (performance.now() - busySince > BUSY_MS) {
      await new Promise((resume) => setTimeout(resume));
      if (!isWanted()) return null;
      busySince = performance.now();
    }
  }
  return kept.map(([start, end]) => text.slice(start, end)).join("\n[…]\n");
}

(() => {
  const LONGEST_IN_ADDRESS = 200;
  const LONGEST_IN_BOX = 50_000; // a browser is slow to lay out more
  const LONGEST_LOG = 20_000_000;
  const IN_FULL = 5; // entries; the rest are folded
  const section = document.getElementById("search");
  const box = section.querySelector("textarea");
  const results = document.getElementById("found");
  const note = (text) => element("p", { className: "note" }, ...inline(text));
  const link = (href, text) => element("a", { href }, ...inline(text));
  let loading;
  let edits = 0;

  // The data is larger than the page, and is fetched when it is first needed.
  function loadIndex() {
    loading ??= new Promise((onload, onerror) => {
      document.head.append(element("script", { src: "assets/search-data.js", onload, onerror }));
    }).then(() => searchIndex(SEARCH), () => {
      loading = undefined;
      results.replaceChildren(note("The search's data did not load. `ampsuite explain` gives the same causes."));
    });
    return loading;
  }

  function item(heading, below, facts) {
    const rows = facts.filter(([, parts]) => parts?.length)
      .flatMap(([name, parts]) => [element("dt", {}, name), element("dd", {}, ...parts)]);
    return element("li", { className: "cause" },
      element("h3", {}, ...heading), element("small", {}, ...below), element("dl", { className: "facts" }, ...rows));
  }

  function entryItem({ cause, answer, sameMessage }, number, clues) {
    const title = cause?.summary ?? answer.title;
    const address = answer?.address ?? (cause.id === "torch-bug" ? "bugs.html" : `causes.html#${cause.id}`);
    const mentions = clues.filter((clue) => clue.causes.includes(cause?.id)).map((clue) => clue.title);
    const example = answer && [answer.title, answer.part].filter(Boolean).join(": ");
    const bug = answer?.bug && [element("span", { className: `badge ${answer.bug.present ? "present" : "unsupported"}` }, answer.bug.label), " Affects ", ...inline(answer.bug.releases)];
    const made = item([number, link(address, title)], bug ?? [cause?.id ?? answer.case], [
      [cause || !bug ? "Fix" : "Workaround", (cause?.fix ?? answer.fix) && inline(cause?.fix ?? answer.fix)],
      ["Check", cause && inline(cause.tell_apart)],
      ["Clue", mentions.length && [`The text mentions ${mentions.join(", and ")}.`]],
      [cause ? "Example" : "Script", answer && [
        ...(cause ? [...inline(example), ". "] : []),
        sameMessage ? "It raises this same message. " : "",
        ...(cause && answer.fix ? ["There the fix is: ", ...inline(answer.fix), " "] : []),
        Object.assign(link(answer.script, "Get the script"), { className: "to-script" }),
      ]],
    ]);
    made.dataset.id = cause?.id ?? (answer.case || answer.id);
    return made;
  }

  function gpuItem({ gpu, name }) {
    const evidence = gpu.emulated ? "; worked out from that, as no such GPU ran" : "";
    const made = item([link(gpu.address, name)], [`Compute capability ${gpu.capability}${evidence}`],
      [["Precision", inline(gpu.precision)], ["Releases", [gpu.kernels]]]);
    made.dataset.id = name;
    return made;
  }

  function answer({ symptoms, clues, entries, gpus, isAmbiguous }) {
    if (!entries.length && !gpus.length) {
      return [note("Nothing here is a known symptom. Many faults print nothing: `ampsuite doctor train.py` watches a run for them.")];
    }
    // Causes that the text cannot tell apart get no ranks.
    const items = entries.map((entry, i) => entryItem(entry, isAmbiguous ? "" : `${i + 1}. `, clues));
    const gpuItems = gpus.slice(0, 3).map(gpuItem);
    const first = items.slice(0, IN_FULL);
    const more = element("summary", {}, `${items.length - IN_FULL} more${isAmbiguous ? "" : ", less likely"}`);
    const titles = symptoms.flatMap((symptom, i) => [i ? "; " : "Recognised: ", element("b", {}, ...inline(symptom.title))]);
    return [
      ...(symptoms.length ? [element("p", { className: "recognised" }, ...titles, ".")] : []),
      ...(isAmbiguous ? [note(SEARCH.knowledge.cannotTell)] : []),
      element("ol", {}, ...(symptoms.length ? [...first, ...gpuItems] : [...gpuItems, ...first])),
      ...(items.length > IN_FULL ? [element("details", { className: "more" }, more, element("ol", {}, ...items.slice(IN_FULL)))] : []),
      ...symptoms.filter((symptom) => symptom.note).map((symptom) => element("p", { className: "muted" }, ...inline(symptom.note))),
    ];
  }

  // The history keeps any text for Back and a reload. Only a short one goes into the address.
  function remember() {
    const address = new URL(location);
    address.searchParams.delete("q");
    if (box.value && box.value.length <= LONGEST_IN_ADDRESS) address.searchParams.set("q", box.value);
    history.replaceState({ search: box.value }, "", address);
  }

  async function show(...notes) {
    const edit = ++edits;
    if (!box.value.trim()) return results.replaceChildren();
    const index = await loadIndex();
    if (!index || edit !== edits) return;
    results.replaceChildren(...answer(index.search(box.value)), ...notes);
    // The box lies below the main table, so the answer would often be out of view.
    if (results.getBoundingClientRect().top > innerHeight / 3) section.scrollIntoView();
  }

  async function takeLog(text) {
    const edit = ++edits;
    const size = `${text.length.toLocaleString("en")} characters`;
    box.value = "";
    remember();
    if (text.length > LONGEST_LOG) {
      return results.replaceChildren(note(`This box takes 20 MB, and that is ${size}. \`ampsuite explain\` reads any size.`));
    }
    results.replaceChildren(note(`Reading ${size}…`));
    const index = await loadIndex();
    const kept = index && await excerpt(text, index.signsIn, () => edit === edits);
    if (!kept) return;
    box.value = kept;
    remember();
    await show(note(`All ${size} were read. The box keeps the parts that matter.`));
  }

  box.addEventListener("focus", loadIndex);
  box.addEventListener("beforeinput", (event) => {
    if (!(event.data?.length > LONGEST_IN_BOX)) return;
    event.preventDefault();
    takeLog(box.value.slice(0, box.selectionStart) + event.data + box.value.slice(box.selectionEnd));
  });
  box.addEventListener("input", () => {
    if (box.value.length > 4 * LONGEST_IN_BOX) return takeLog(box.value);
    remember();
    show();
  });
  addEventListener("hashchange", remember);
  box.value = history.state?.search ?? new URLSearchParams(location.search).get("q") ?? "";
  const focusIfAskedFor = () => location.hash === "#search" && !box.value && box.focus();
  addEventListener("hashchange", focusIfAskedFor);
  addEventListener("load", focusIfAskedFor);
  show();
})();
