// Finds what the site itself shows: recorded messages, cards, and the words of its pages.
"use strict";

function siteIndex(data) {
  const FEWEST_WORDS = 4; // that identify a message
  const OPENING_WORDS = 12;
  const MOST_KEYWORDS = 8;
  const wordsOf = (text) => bareWords(text, data.knowledge);
  const withoutNumbers = (words) => words.replace(/ \d+(?= )/g, "");

  // A finding's text has torch's message in its midst, so each clause may be where that starts.
  function openings(text) {
    return [text, ...text.split(/: | \(/).slice(1).filter((clause) => clause.length > 35)]
      .map((clause) => withoutNumbers(wordsOf(clause)).trim().split(" ").slice(0, OPENING_WORDS))
      .filter((words) => words.length >= FEWEST_WORDS)
      .map((words) => ` ${words.join(" ")} `);
  }

  function prepared(page) {
    const messages = (page.messages ?? []).map(([text, cause, anchor]) => ({
      page, text, cause, anchor, words: wordsOf(text), openings: openings(text),
    }));
    const name = wordsOf(`${page.id} ${page.title}`);
    const words = name + wordsOf(page.text ?? "") + messages.map((each) => each.words).join("");
    return { page, messages, name, words };
  }

  const [cases, findings] = [data.cases, data.findings].map((pages) => pages.map(prepared));
  const causes = data.causes.map((c) => prepared({ id: c.id, title: c.summary, text: `${c.fix} ${c.tell_apart}` }));

  // The messages that are in the text, or that the text is a part of.
  function said(entries, words) {
    const text = withoutNumbers(words);
    const isPart = (each) => text.length > 20 && text.length < 2000 && withoutNumbers(each.words).includes(text);
    return entries.flatMap((entry) => entry.messages)
      .filter((each) => each.openings.some((opening) => text.includes(opening)) || isPart(each));
  }

  // Pages that hold the words as written, or all of a few; those named so come first.
  function mentioning(entries, words, onlyAsWritten) {
    const wanted = words.split(" ").filter(Boolean);
    const few = !onlyAsWritten && wanted.length <= MOST_KEYWORDS;
    const holds = (text) => text.includes(words) || (few && wanted.every((word) => text.includes(` ${word}`)));
    const found = wanted.length ? entries.filter((entry) => holds(entry.words)) : [];
    return found.sort((a, b) => holds(b.name) - holds(a.name)).map((entry) => entry.page);
  }

  // By the words of its name that hold a digit: "v100" of "Tesla V100".
  function cards(words) {
    const models = (card) => wordsOf(card.id).match(/ [a-z]*\d+[a-z]*(?= )/g) ?? [];
    return data.cards.filter((card) => models(card).slice(0, 1).some((model) => words.includes(`${model} `)));
  }

  // Of a cause's messages that show one of these symptoms, the one that is most like the text.
  function withSymptom(cause, symptoms, words) {
    const knowledge = { ...data.knowledge, symptoms, clues: [] };
    const likeness = (each) => {
      const own = each.words.trim().split(" ");
      return own.filter((word) => words.includes(` ${word} `)).length / own.length;
    };
    return cases.flatMap((entry) => entry.messages)
      .filter((each) => each.cause === cause && explain(each.words, knowledge).symptoms.length)
      .sort((a, b) => likeness(b) - likeness(a))[0];
  }

  return { wordsOf, cases, findings, causes, said, mentioning, cards, withSymptom };
}
