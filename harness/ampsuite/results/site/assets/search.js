// The "paste your error" box.
"use strict";

(() => {
  const LONGEST_IN_ADDRESS = 200;
  const LONGEST_IN_BOX = 50_000; // a browser is slow to lay out more
  const LONGEST_LOG = 20_000_000;
  const CAUSES_IN_FULL = 6;
  const PAGES_UNFOLDED = 4;
  const box = document.querySelector("#search textarea");
  const results = document.getElementById("found");
  const note = (text) => element("p", { className: "note" }, ...inline(text));
  let loading;
  let edits = 0;

  // The data is larger than the page, and is fetched when it is first needed.
  function loadIndex() {
    loading ??= new Promise((onload, onerror) => {
      document.head.append(element("script", { src: "assets/search-data.js", onload, onerror }));
    }).then(() => siteIndex(SEARCH), () => {
      loading = undefined;
      results.replaceChildren(note("The search's data did not load. `ampsuite explain` gives the same causes."));
    });
    return loading;
  }

  const causeLink = (id) => element("a", { href: `causes.html#${id}` }, id);
  const pageLink = (page, anchor) =>
    element("a", { href: anchor ? `${page.address}#${anchor}` : page.address }, page.id);
  const quote = (text) => element("samp", {}, text.length > 160 ? `${text.slice(0, 160)}…` : text);

  // A case is linked only with what it really shows.
  function example(same, like) {
    if (same) return [pageLink(same.page, same.anchor), " shows this message."];
    return like ? [pageLink(like.page, like.anchor), " has it in other words: ", quote(like.text)] : [];
  }

  function causeCard(id, place, clues, shownBy) {
    const cause = SEARCH.causes.find((each) => each.id === id);
    const mentions = clues.filter((clue) => clue.causes.includes(id)).map((clue) => clue.title);
    const facts = [
      ["Clue", mentions.length ? [`The text mentions ${mentions.join(", and ")}.`] : []],
      ["Check", inline(cause.tell_apart)],
      ["Fix", inline(cause.fix)],
      ["Case", shownBy],
    ].filter(([, parts]) => parts.length);
    const rows = facts.flatMap(([name, parts]) => [element("dt", {}, name), element("dd", {}, ...parts)]);
    return element("li", { className: "cause" },
      element("h3", {}, `${place + 1}. `, causeLink(id)),
      element("p", {}, ...inline(cause.summary)),
      element("dl", { className: "facts" }, ...rows));
  }

  // `hits` are { page, anchor }. A page is listed once, by its first.
  function list(title, hits) {
    const items = hits.filter((hit, i) => hits.findIndex((each) => each.page === hit.page) === i)
      .map(({ page, anchor }) => element("li", {}, pageLink(page, anchor), " ",
        element("span", { className: "muted" }, ...inline(page.title))));
    if (!items.length) return [];
    const some = (...range) => element("ul", { className: "items" }, ...items.slice(...range));
    const more = element("summary", {}, `${items.length - PAGES_UNFOLDED} more`);
    const rest = element("details", { className: "more" }, more, some(PAGES_UNFOLDED));
    return [element("h3", {}, title), some(0, PAGES_UNFOLDED), ...(items.length > PAGES_UNFOLDED ? [rest] : [])];
  }

  function answer(text, index) {
    const words = index.wordsOf(text);
    const { symptoms, clues, ...found } = explain(words, SEARCH.knowledge);
    const known = symptoms.length > 0;
    const rank = (each) => found.cases.indexOf(each.page.id) + 1 || found.cases.length + 1;
    const said = index.said(index.cases, words).sort((a, b) => rank(a) - rank(b));
    const hits = (pages) => pages.map((page) => ({ page }));
    const mentioning = (entries) => index.mentioning(entries, words, known);
    const related = [...found.cases.flatMap((id) => SEARCH.cases.filter((each) => each.id === id)), ...mentioning(index.cases)]
      .filter((page) => !said.some((each) => each.page === page));
    const causes = known ? found.causes : mentioning(index.causes).map((each) => each.id);
    const shownBy = (id) => example(said.find((each) => each.cause === id), index.withSymptom(id, symptoms, words));
    const cards = causes.slice(0, CAUSES_IN_FULL).map((id, place) => causeCard(id, place, clues, shownBy(id)));
    const rest = causes.slice(CAUSES_IN_FULL).flatMap((id, i) => [i ? ", " : "Also: ", causeLink(id)]);
    const parts = [
      ...symptoms.map((symptom) =>
        element("p", {}, "Recognised: ", element("b", {}, symptom.title), ". ", ...inline(symptom.note))),
      ...list("Cases that show this message", said),
      ...list("Cards", hits(index.cards(words))),
      ...(cards.length ? [element("h3", {}, known ? "Causes, likeliest first" : "Causes"),
        element("ol", { className: "cards" }, ...cards), element("p", {}, ...rest)] : []),
      ...list(known ? "Related cases, with other messages" : "Cases", hits(related)),
      ...list("Findings of the sweep", [...index.said(index.findings, words), ...hits(mentioning(index.findings))]),
    ];
    const nothing = "Nothing here is a known symptom. Many faults print nothing: " +
      "`ampsuite doctor train.py` watches a run for them.";
    return parts.length ? parts : [note(nothing)];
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
    if (index && edit === edits) results.replaceChildren(...notes, ...answer(box.value, index));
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
    const signsIn = (piece) => {
      const words = index.wordsOf(piece);
      const { symptoms, clues } = explain(words, SEARCH.knowledge);
      return [...symptoms, ...clues, ...index.cards(words), ...index.said([...index.cases, ...index.findings], words)];
    };
    const kept = index && await excerpt(text, signsIn, () => edit === edits);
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
  document.getElementById("search").hidden = false;
  show();
})();
