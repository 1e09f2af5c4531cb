const collator = new Intl.Collator(undefined, { numeric: true });
const numberIn = (text) => (text === "inf" ? Infinity : /^-?[\d.]+(e[+-]?\d+)?( \[|$)/.test(text) ? parseFloat(text) : NaN);

for (const header of document.querySelectorAll("th")) {
  header.querySelector("button").addEventListener("click", () => {
    const table = header.closest("table");
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of table.querySelectorAll("th")) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const rows = [...table.tBodies[0].rows].map((row) => [row, row.cells[header.cellIndex].textContent]);
    rows.sort(([, first], [, second]) => {
      const [a, b] = [numberIn(first), numberIn(second)];
      if (Number.isNaN(a) !== Number.isNaN(b)) return Number.isNaN(a) ? 1 : -1;
      return sign * (Number.isNaN(a) ? collator.compare(first, second) : (a > b) - (a < b));
    });
    for (const [row] of rows) table.tBodies[0].append(row);
  });
}

addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((part) => (part.open = true)));
