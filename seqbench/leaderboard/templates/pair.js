// Two chosen entries fill the table of figures, and stand out in the section's plots.
const OUTCOMES = { a: "ahead", b: "behind", t: "tied", u: "undecided" };

function apart(kind, first, second) {
  if (first === null || second === null) return "-";
  if (kind === "size") return second ? `×${(first / second).toFixed(2)}` : "-";
  const digits = Math.abs(first - second).toFixed(3);
  return Number(digits) ? `${first > second ? "+" : "−"}${digits}` : digits;
}

function showPair(section) {
  const selects = [...section.querySelectorAll(".choice select")];
  const table = section.querySelector(".pair");
  const { lines, outcomes } = JSON.parse(table.dataset.pairs);
  const [one, other] = selects.map((select) => select.selectedIndex);
  const [first, second] = [lines[one], lines[other]];
  table.tBodies[0].replaceChildren();
  first.forEach(([label, kind, value, text], place) => {
    const [, , otherValue, otherText] = second[place];
    const row = Object.assign(table.tBodies[0].insertRow(), { className: kind });
    row.append(Object.assign(document.createElement("th"), { scope: "row", textContent: label }));
    const outcome = one === other ? undefined : OUTCOMES[outcomes[one]?.[other]?.[place]];
    const verdict = [outcome, apart(kind, value, otherValue)].filter(Boolean).join("\n");
    for (const textContent of [text, otherText, verdict]) {
      Object.assign(row.insertCell(), { className: "number", textContent });
    }
  });
  for (const select of selects) {
    table.querySelector(`thead .${select.className}`).textContent = select.value;
    for (const mark of section.querySelectorAll("svg [data-entry]")) {
      // In SVG, what comes last is drawn on top.
      if (mark.classList.toggle(select.className, mark.dataset.entry === select.value)) mark.parentNode.append(mark);
    }
  }
}

for (const choice of document.querySelectorAll(".choice")) {
  choice.addEventListener("change", () => showPair(choice.closest("section")));
  showPair(choice.closest("section"));
}
