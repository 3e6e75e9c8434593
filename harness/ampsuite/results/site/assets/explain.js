// The steps of `ampsuite explain`, over the same data. A test holds the two to the same answers.
"use strict";

function bareWords(text, knowledge) {
  text = text.replace(/[^\x00-\x7f]/g, "?");
  for (const [pattern, replacement] of knowledge.noise) {
    text = text.replace(new RegExp(pattern, "g"), replacement);
  }
  const words = ` ${text.replace(/[^A-Za-z0-9]+/g, " ").trim().toLowerCase()} `;
  return words.replace(new RegExp(knowledge.harmless, "g"), "");
}

function explain(words, knowledge) {
  const expanded = (pattern) => pattern.replace(/<\w+>/g, (name) => knowledge.wildcards[name]);
  const shown = (sign) => sign.patterns.some((each) => new RegExp(expanded(each)).test(words));
  const seen = knowledge.symptoms.filter(shown);
  const symptoms = seen.filter((each) => !(each.vague && seen.some((other) => other.isError)));
  const clues = knowledge.clues.filter(shown);

  function gain(kind, lead) {
    const weights = clues.filter((clue) => clue[kind].includes(lead)).map((clue) => clue.weight);
    return 1 + knowledge.clueGain * weights.reduce((sum, weight) => sum + weight, 0);
  }

  function ranked(kind) {
    const points = new Map();
    for (const [lead, score] of symptoms.flatMap((symptom) => Object.entries(symptom[kind]))) {
      points.set(lead, (points.get(lead) ?? 0) + score);
    }
    for (const [lead, score] of points) {
      points.set(lead, score * (gain(kind, lead) / gain("against", lead)));
    }
    return [...points.keys()].sort((a, b) => points.get(b) - points.get(a));
  }

  return { symptoms, clues, causes: ranked("causes"), cases: ranked("cases") };
}
