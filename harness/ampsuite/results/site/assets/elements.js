// Text only ever enters a page as text nodes.
"use strict";

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

// Plain text in which backticks mark code.
const inline = (text) =>
  text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
