"use strict";

for (const figure of document.querySelectorAll(".script")) {
  const button = figure.querySelector("button");
  const code = figure.querySelector("code");

  // A page that is served over plain HTTP has no `navigator.clipboard`.
  function copyBySelection() {
    figure.querySelector("details").open = true;
    getSelection().selectAllChildren(code);
    return document.execCommand("copy") ? "Copied" : "Selected";
  }

  button.addEventListener("click", async () => {
    const written = navigator.clipboard?.writeText(code.textContent) ?? Promise.reject();
    button.textContent = await written.then(() => "Copied", copyBySelection);
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
  button.ariaLive = "polite";
  button.hidden = false;
}
