"use strict";

const collator = new Intl.Collator("en", { numeric: true });

function sortBy(header) {
  const isFigure = header.classList.contains("figure");
  const was = header.getAttribute("aria-sort");
  const descending = was ? was === "ascending" : isFigure;
  for (const other of header.parentElement.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");

  const body = header.closest("table").tBodies[0];
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[header.cellIndex]);
    // Empty cells go last in either order.
    if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent;
    const order = isFigure
      ? a.dataset.value - b.dataset.value
      : collator.compare(a.textContent, b.textContent);
    return descending ? -order : order;
  });
  for (const row of rows) body.append(row);
}

for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => sortBy(header));
}
