// Turns a text into one ranked list. Each entry is a cause, the answer (a scenario with its fix and
// script) that is most like the text, or both. explain.js ranks the causes; this picks the answers.
"use strict";

function searchIndex(data) {
  const FEWEST_WORDS = 4; // that identify a message
  const OPENING_WORDS = 12;
  const MOST_KEYWORDS = 12;
  // These say nothing on a site that is all about mixed precision.
  const COMMON = new Set(("a an the of in on at to for from with without and or is are was it my i how why does do "
    + "when after using use error problem issue bug torch pytorch train training mixed precision amp").split(" "));
  const wordsOf = (text) => bareWords(text, data.knowledge);
  const withoutNumbers = (words) => words.replace(/ \d+(?= )/g, "");
  const stem = (word) => word.replace(/(?<=\w{3})(?:ing|ed|es|e|s)$/, "");
  const stemsOf = (words) => new Set(words.split(" ").filter((word) => word && !COMMON.has(word)).map(stem));

  // A finding's text has torch's message in its midst, so each clause may be where that starts.
  function openings(text) {
    return [text, ...text.split(/: | \(/).slice(1).filter((clause) => clause.length > 35)]
      .map((clause) => withoutNumbers(wordsOf(clause)).trim().split(" ").slice(0, OPENING_WORDS))
      .filter((words) => words.length >= FEWEST_WORDS)
      .map((words) => ` ${words.join(" ")} `);
  }

  // `fields` are the stems of its id, its title, what describes it, and its background.
  const indexed = (item, ...fields) => ({ ...item, fields: fields.map((text) => stemsOf(wordsOf(text))) });
  const causes = new Map(data.causes.map((cause) =>
    [cause.id, indexed(cause, cause.id, cause.summary, `${cause.fix} ${cause.tell_apart}`, "")]));
  const answers = data.answers.map((answer) =>
    indexed(answer, answer.case, answer.title, [answer.about, ...answer.messages].join(" "), answer.background));
  const messages = answers.flatMap((answer) => answer.messages.map((text) =>
    ({ answer, words: wordsOf(text), bare: withoutNumbers(wordsOf(text)), openings: openings(text) })));

  // The recorded messages that are in the text. Failing those, the ones of which the text, or what
  // follows its last exception's name, is a part, as "No inf checks" is.
  function messagesIn(words, orInPart) {
    const text = withoutNumbers(words);
    const whole = messages.filter((message) => message.openings.some((opening) => text.includes(opening)));
    if (whole.length || !orInPart) return whole;
    const part = text.replace(/^.* [a-z]*(?:error|warning|exception)(?= )/, "");
    return part.trim().split(" ").length < 3 ? [] : messages.filter((message) => message.bare.includes(part));
  }

  // A bare model number, such as "4090", only counts when it is all that was typed.
  function gpus(words) {
    const isIn = (name) => [name, name.replaceAll(" ", "")].some((each) => words.includes(` ${each} `))
      || name.endsWith(` ${words.trim()}`);
    const found = data.gpus.flatMap((gpu) => gpu.names.filter((name) => isIn(name.toLowerCase())).slice(0, 1)
      .map((name) => ({ gpu, name: gpu.title || name })));
    const real = found.filter(({ gpu }) => !gpu.emulated);
    return found.filter((each) => real.includes(each) || !real.some(({ gpu }) => gpu.capability === each.gpu.capability));
  }

  // Sorts by a list of merits, each breaking the ties of the one before. Ties keep the case's order.
  function best(items, merits) {
    const scored = items.map((item) => [item, merits(item).map(Number)]);
    const order = ([, a], [, b]) => b.map((merit, i) => merit - a[i]).find(Boolean) ?? 0;
    return scored.sort(order).map(([item]) => item);
  }

  // A rare word counts for more than a common one, and a word in a name most.
  function keywordScore(item, stems) {
    const rarity = (word) => Math.log(2 + answers.length / (1 + answers.filter((each) => each.fields[1].has(word)).length));
    const weights = stems.map((word) => [5, 4, 2, 1].find((_, field) => item.fields[field].has(word)) ?? 0);
    const isEnough = weights.filter(Boolean).length >= 0.66 * stems.length;
    return isEnough ? weights.reduce((sum, weight, i) => sum + (weight && weight * rarity(stems[i])), 0) : 0;
  }

  const oncePerCase = (list) => list.filter((each, i) => list.findIndex((other) => (other.case || other.id) === (each.case || each.id)) === i);
  const entryOf = (answer) => ({ cause: answer.bug ? undefined : causes.get(answer.cause), answer });
  const ofCause = (id) => answers.filter((answer) => answer.cause === id);

  function byKeywords(words) {
    const stems = [...stemsOf(words)];
    if (stems.length > MOST_KEYWORDS) return [];
    const plain = ({ id, case: own }) => best(ofCause(id), (each) => [!each.bug, each.case === own, each.fails])[0];
    // The fix of a case's failure is a better answer than the case's control.
    const score = (answer) => keywordScore(answer, stems) * (answer.cause ? 1 : 0.5) * (answer.bug ? 0.8 : 1);
    const scored = [
      ...answers.map((answer) => [entryOf(answer), score(answer)]),
      ...[...causes.values()].filter(({ id }) => id !== "torch-bug")
        .map((cause) => [{ cause, answer: plain(cause) }, 0.9 * keywordScore(cause, stems)]),
    ];
    const entries = best(scored.filter(([, points]) => points), ([, points]) => [points]).map(([entry]) => entry);
    const key = ({ cause, answer }) => answer?.case || answer?.id || cause.id;
    return entries.filter((entry, i) => entries.findIndex((other) => key(other) === key(entry)) === i);
  }

  // For one cause: the same message, then a mistake before a bug of torch's, then what the text's
  // clues point to or its words name, and failing all that the cause's own case.
  function entryFor(id, found, said, stems) {
    const cause = causes.get(id);
    const signs = [...found.symptoms, ...found.clues].map((sign) => sign.title);
    const situation = data.knowledge.situations[id]?.find((each) => each.signs.some((sign) => signs.includes(sign)));
    const isSilent = !found.symptoms.some((symptom) => symptom.isError);
    const [answer] = best(ofCause(id), (each) => [
      each.id === situation?.scenario,
      said.includes(each),
      !each.bug,
      each.fails && isSilent === !each.messages.length,
      found.clues.some((clue) => clue.cases.includes(each.case)),
      found.cases.includes(each.case) && each.case !== cause.case && [...each.fields[0]].every((word) => stems.has(word)),
      each.case === cause.case,
      each.fails,
    ]);
    return { cause: { ...cause, ...situation }, answer, sameMessage: said.includes(answer) };
  }

  function search(text) {
    const words = wordsOf(text);
    const matched = messagesIn(words, true);
    const said = [...new Set(matched.map(({ answer }) => answer))];
    let found = explain(words, data.knowledge);
    // A message that was cut short is ranked as the whole one would be.
    if (!found.symptoms.length && matched.length) {
      found = explain([words, ...matched.map((message) => message.words)].join("").replace(/ +/g, " "), data.knowledge);
    }
    const bugId = knownBug(text, data.knowledge)?.id;
    // A case's bug is named by its scenario and variant, and the sweep's by one of its findings.
    const isThatBug = (each) => (each.case ? `${bugId}-`.startsWith(`${each.id}-`) : each.findings.includes(bugId));
    const stems = stemsOf(words);
    const ranked = found.causes.filter((id) => id !== "torch-bug").map((id) => entryFor(id, found, said, stems));
    const others = oncePerCase(best(said, (each) => [!each.bug, Boolean(each.bug?.present)]))
      .filter((each) => !isThatBug(each) && !ranked.some(({ answer }) => answer?.case && answer.case === each.case))
      .filter((each) => each.bug || !found.causes.includes(each.cause))
      .map((each) => ({ ...entryOf(each), sameMessage: true }));
    // Many of torch's bugs raise the same message as a common mistake. One leads only if the
    // traceback names it, or if the catalogue knows no error in the text.
    const named = answers.filter(isThatBug).slice(0, 1).map(entryOf);
    const anyBug = found.causes.includes("torch-bug") && ![...named, ...ranked, ...others].some(({ answer }) => answer?.bug);
    if (anyBug) ranked.splice(found.causes.indexOf("torch-bug"), 0, { cause: causes.get("torch-bug") });
    const hasError = found.symptoms.some((symptom) => symptom.isError);
    const entries = [...named, ...(hasError ? [...ranked, ...others] : [...others, ...ranked])];
    return {
      ...found,
      isAmbiguous: found.isAmbiguous && entries[0] === ranked[0],
      entries: entries.length ? entries : byKeywords(words),
      gpus: gpus(words),
    };
  }

  // What a piece of a long log shows, as objects that are the same each time.
  function signsIn(text) {
    const words = wordsOf(text);
    const { symptoms, clues } = explain(words, data.knowledge);
    return [...symptoms, ...clues, ...gpus(words).map(({ gpu }) => gpu), ...messagesIn(words, false)];
  }

  return { search, signsIn };
}
