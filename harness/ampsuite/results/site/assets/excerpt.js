// Cuts a long log down to the parts that decide the answer, without holding up the page.
"use strict";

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
