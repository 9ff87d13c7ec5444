"use strict";
// Text from a model reaches the document only through textContent.

const PAGE_SIZE = 25;
const [INDEX, NAME, OPERATOR, STATUS, OWN, RELATIVE, DETAILS] = [0, 1, 2, 4, 5, 7, 9];
const collator = new Intl.Collator("en", { numeric: true });

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function magnitude(text) {
  if (text === "") return -1;
  return Number.isFinite(Number(text)) ? Number(text) : Number.MAX_VALUE;
}

class NodeTable {
  constructor(section) {
    this.section = section;
    this.rows = JSON.parse(section.querySelector("script").textContent).map((row, index) => [index, ...row]);
    this.search = section.querySelector("input");
    this.chips = [...section.querySelectorAll("[data-status]")];
    this.headings = [...section.querySelectorAll("th")];
    this.expanded = new Set();
    this.column = STATUS;
    this.descending = true;

    this.search.addEventListener("input", () => this.select());
    for (const chip of this.chips) {
      chip.addEventListener("click", () => {
        chip.setAttribute("aria-pressed", chip.getAttribute("aria-pressed") !== "true");
        this.select();
      });
    }
    this.headings.forEach((heading, column) => heading.addEventListener("click", () => {
      this.descending = column === this.column ? !this.descending : column >= STATUS;
      this.column = column;
      this.select();
    }));
    section.querySelector(".previous").addEventListener("click", () => this.show(this.page - 1));
    section.querySelector(".next").addEventListener("click", () => this.show(this.page + 1));
    this.select();
  }

  compare(a, b) {
    if (this.column >= OWN) return magnitude(a) - magnitude(b);
    if (this.column !== STATUS) return collator.compare(a, b);
    const rank = (status) => this.chips.findIndex((chip) => chip.dataset.status === status);
    return rank(b) - rank(a);
  }

  select() {
    const words = this.search.value.toLowerCase().split(/\s+/);
    const pressed = this.chips.filter((chip) => chip.getAttribute("aria-pressed") === "true");
    const statuses = pressed.map((chip) => chip.dataset.status);
    this.selected = this.rows.filter((row) => {
      const text = row.slice(NAME, OWN).join(" ").toLowerCase();
      return (!statuses.length || statuses.includes(row[STATUS])) && words.every((word) => text.includes(word));
    });
    this.selected.sort((a, b) => this.compare(a[this.column], b[this.column]) * (this.descending ? -1 : 1));
    const order = this.descending ? "descending" : "ascending";
    this.headings.forEach((heading, column) => heading.setAttribute("aria-sort", column === this.column ? order : "none"));
    this.show(0);
  }

  show(page) {
    this.page = page;
    const total = this.selected.length;
    const [start, end] = [page * PAGE_SIZE, Math.min((page + 1) * PAGE_SIZE, total)];
    this.section.querySelector("tbody").replaceChildren(...this.selected.slice(start, end).flatMap((row) => this.draw(row)));
    this.section.querySelector(".pager span").textContent = total ? `${start + 1} to ${end} of ${total}` : "No node matches";
    this.section.querySelector(".previous").disabled = page === 0;
    this.section.querySelector(".next").disabled = end === total;
  }

  draw(row) {
    const expanded = this.expanded.has(row);
    const line = element("tr", expanded ? "expanded" : "");
    line.append(...row.slice(0, DETAILS).map((text, column) => element("td", this.headings[column].className, text)));
    line.cells[NAME].replaceChildren(element("button", "name", row[NAME]));
    line.cells[STATUS].prepend(element("i", `dot ${row[STATUS]}`));
    const details = element("tr", "details");
    const cell = Object.assign(element("td", ""), { colSpan: DETAILS - 1 });
    cell.append(...(row[DETAILS].length ? row[DETAILS] : ["No difference was measured."]).map((text) => element("p", "", text)));
    details.append(element("td", ""), cell);
    details.hidden = !expanded;
    line.addEventListener("click", () => {
      details.hidden = !line.classList.toggle("expanded");
      if (details.hidden) this.expanded.delete(row);
      else this.expanded.add(row);
    });
    return [line, details];
  }

  reveal(row) {
    this.search.value = "";
    this.chips.forEach((chip) => chip.setAttribute("aria-pressed", false));
    this.expanded = new Set([row]);
    this.select();
    this.show(Math.floor(this.selected.indexOf(row) / PAGE_SIZE));
    this.section.querySelector(".expanded").scrollIntoView({ block: "center" });
  }
}

function followPointer(section, table) {
  const charts = [...section.querySelectorAll(".chart")];
  const [left, right] = [Number(charts[0].dataset.left), Number(charts[0].dataset.right)];
  const step = (right - left) / table.rows.length;

  // Many nodes can share a pixel: take the one with the most own error among those under the pointer.
  function rowAt(event) {
    const { x } = new DOMPoint(event.clientX, 0).matrixTransform(event.currentTarget.getScreenCTM().inverse());
    const index = (at) => Math.min(Math.max(Math.floor((at - left) / step), 0), table.rows.length - 1);
    const reach = step < 2 ? 3 : 0;
    const weight = (row) => (["fault", "flip"].includes(row[STATUS]) ? Infinity : magnitude(row[OWN]));
    return table.rows.slice(index(x - reach), index(x + reach) + 1).reduce((a, b) => (weight(b) > weight(a) ? b : a));
  }

  for (const chart of charts) {
    chart.addEventListener("click", (event) => table.reveal(rowAt(event)));
    chart.addEventListener("pointermove", (event) => {
      const row = rowAt(event);
      for (const cursor of section.querySelectorAll(".cursor")) {
        cursor.setAttribute("transform", `translate(${left + (row[INDEX] + 0.5) * step})`);
      }
      const figures = `own error ${row[OWN] || "not measured"} · relative L2 ${row[RELATIVE] || "not measured"}`;
      section.querySelector(".readout").textContent = `#${row[INDEX]} ${row[NAME]} (${row[OPERATOR]}) · ${row[STATUS]} · ${figures}`;
    });
  }
}

for (const article of document.querySelectorAll("article")) {
  const [nodes, errors] = [article.querySelector(".nodes"), article.querySelector(".errors")];
  const table = nodes && new NodeTable(nodes);
  if (errors) followPointer(errors, table);
  const byName = new Map(table?.rows.map((row) => [row[NAME], row]));
  for (const button of article.querySelectorAll("button.node")) {
    const row = byName.get(button.textContent);
    if (row) button.addEventListener("click", () => table.reveal(row));
    else button.replaceWith(element("code", "", button.textContent));
  }
}
