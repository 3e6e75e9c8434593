// The matching and ranking of `ampsuite explain` (causes/matcher.py), over the same data. A test
// holds the two to the same answers.
"use strict";

function bareWords(text, knowledge) {
  text = text.replace(/[^\x00-\x7f]/g, "?");
  for (const [pattern, replacement] of knowledge.noise) {
    text = text.replace(new RegExp(pattern, "g"), replacement);
  }
  const words = ` ${text.replace(/[^A-Za-z0-9]+/g, " ").trim().toLowerCase()} `;
  return words.replace(new RegExp(knowledge.harmless, "g"), "");
}

// The recorded bug of torch's whose message is in the text, beside a name that ties it to that bug.
function knownBug(text, knowledge) {
  const VARYING = /^(?:\d+|torch|c10|(?:cpu|cuda)?(?:half|b?float\d*)(?:tensor|type)?)$/;
  const wordsOf = (each) => each.toLowerCase().match(/[a-z0-9]+/g) ?? [];
  const spaced = (words) => ` ${words.join(" ")} `;
  const words = wordsOf(text);
  const [names, message] = [words, words.filter((word) => !VARYING.test(word))].map(spaced);
  // A message's first word is often the name of a kernel or a class, which varies.
  const isSaid = (each) => message.includes(spaced(each.split(" ").slice(1)));
  const isNamed = (group) => group.some((name) => names.includes(spaced(wordsOf(name))));
  return knowledge.bugs.find(({ messages, marks }) => messages.some(isSaid) && marks.every(isNamed))?.bug;
}

function explain(words, knowledge) {
  const expanded = (pattern) => pattern.replace(/<\w+>/g, (name) => knowledge.wildcards[name]);
  const shown = (sign) => sign.patterns.some((each) => new RegExp(expanded(each)).test(words));
  const seen = knowledge.symptoms.filter(shown);
  const symptoms = seen.filter((each) => !(each.vague && seen.some((other) => other.isError)));
  const clues = knowledge.clues.filter(shown);

  function gain(kind, name) {
    const weights = clues.filter((clue) => clue[kind].includes(name)).map((clue) => clue.weight);
    return 1 + knowledge.clueGain * weights.reduce((sum, weight) => sum + weight, 0);
  }

  function ranked(kind) {
    const points = new Map();
    for (const [name, score] of symptoms.flatMap((symptom) => Object.entries(symptom[kind]))) {
      points.set(name, (points.get(name) ?? 0) + score);
    }
    for (const [name, score] of points) {
      points.set(name, score * (gain(kind, name) / gain("against", name)));
    }
    return [...points.keys()].sort((a, b) => points.get(b) - points.get(a));
  }

  const causes = ranked("causes");
  // Nothing but symptoms such as a NaN loss, which many causes share, points to the first cause.
  const isAmbiguous = causes.length > 0 && gain("causes", causes[0]) === 1
    && symptoms.every((symptom) => symptom.ambiguous || !(causes[0] in symptom.causes));
  return { symptoms, clues, causes, cases: ranked("cases"), isAmbiguous };
}
