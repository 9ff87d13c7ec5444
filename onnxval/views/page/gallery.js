// The gallery of changed samples. Only one page of it is in the document at a time.

const CARDS_PER_PAGE = 24;

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function drawSample(sample, withNumbers) {
  const [width, height] = sample.size;
  const svg = shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": sample.name });
  const outline = (box, kind) => box && svg.append(shape("rect", { class: `box ${kind}`, x: box[0], y: box[1], width: box[2], height: box[3] }));
  if (sample.picture) svg.append(shape("image", { width, height, preserveAspectRatio: "none", href: `data:image/jpeg;base64,${sample.picture}` }));
  for (const box of sample.unchanged) outline(box, "unchanged");
  for (const change of sample.changes) {
    outline(change.reference, `changed ${change.kind === "dropped" ? "lost" : "reference"}`);
    outline(change.candidate, "changed candidate");
  }
  const unit = Math.max(width, height) / 520;
  sample.changes.forEach((change, index) => {
    const box = change.reference ?? change.candidate;
    if (!withNumbers || !box) return;
    const [x, y] = [box[0], box[1]].map((edge) => Math.max(edge - 6 * unit, 12 * unit));
    const pin = shape("g", { class: "pin", transform: `translate(${x} ${y}) scale(${unit})` });
    pin.append(shape("circle", { r: 10 }), Object.assign(shape("text", { y: 4 }), { textContent: index + 1 }));
    svg.append(pin);
  });
  return svg;
}

function describeChange(change, index) {
  const heading = element("h3", "");
  heading.append(element("span", "number", index + 1), ` ${change.kind.replace("dropped", "lost")} `, element("span", "muted", change.what));
  const body = element("div", "");
  body.append(heading, element("p", "", change.text));
  if (change.decision) {
    const decision = element("p", "muted description", `Decided by ${change.decision} `);
    decision.append(element("span", "tag", change.close ? "a close call" : "the values are far apart"));
    body.append(decision);
  }
  const entry = element("div", "change");
  entry.append(body);
  return entry;
}

class Gallery {
  constructor(section) {
    this.find = (selector) => section.querySelector(selector);
    this.samples = JSON.parse(this.find("script").textContent);
    this.chips = [...section.querySelectorAll("[data-kind]")];
    this.dialog = this.find("dialog");

    this.find("input").addEventListener("input", () => this.select());
    for (const chip of this.chips) {
      chip.addEventListener("click", () => {
        chip.setAttribute("aria-pressed", chip.getAttribute("aria-pressed") !== "true");
        this.select();
      });
    }
    this.find(".previous").addEventListener("click", () => this.show(this.page - 1));
    this.find(".next").addEventListener("click", () => this.show(this.page + 1));
    this.find(".worse").addEventListener("click", () => this.open(this.opened - 1));
    this.find(".milder").addEventListener("click", () => this.open(this.opened + 1));
    this.find(".close").addEventListener("click", () => this.dialog.close());
    document.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (step && this.dialog.open) this.open(this.opened + step);
    });
    this.select();
  }

  select() {
    const words = this.find("input").value.toLowerCase().split(/\s+/);
    const kinds = this.chips.filter((chip) => chip.getAttribute("aria-pressed") === "true").map((chip) => chip.dataset.kind);
    this.selected = this.samples.filter((sample) => {
      const text = [sample.name, sample.cause, ...sample.changes.map((change) => change.what)].join(" ").toLowerCase();
      return (!kinds.length || kinds.some((kind) => sample.kinds.includes(kind))) && words.every((word) => text.includes(word));
    });
    this.show(0);
  }

  show(page) {
    this.page = page;
    const total = this.selected.length;
    const [start, end] = [page * CARDS_PER_PAGE, Math.min((page + 1) * CARDS_PER_PAGE, total)];
    this.find(".cards").replaceChildren(...this.selected.slice(start, end).map((sample, index) => {
      const card = Object.assign(element("button", "card"), { type: "button", title: sample.summary });
      if (sample.size) card.append(drawSample(sample, false));
      card.append(element("code", "", sample.name), element("span", sample.kinds.includes("dropped") ? "alarm" : "muted", sample.summary));
      card.addEventListener("click", () => this.open(start + index));
      return card;
    }));
    this.find(".pager span").textContent = total ? `${start + 1} to ${end} of ${total}` : "No sample matches";
    this.find(".previous").disabled = page === 0;
    this.find(".next").disabled = end === total;
  }

  open(index) {
    const sample = this.selected[index];
    if (!sample) return;
    this.opened = index;
    this.find("dialog h2").replaceChildren(sample.name, element("span", "muted", `${index + 1} of ${this.selected.length}`));
    this.find("figure").hidden = !sample.size;
    this.find("figure div").replaceChildren(...(sample.size ? [drawSample(sample, true)] : []));
    const remarks = [sample.summary, sample.cause && `Why: ${sample.cause}`];
    if (sample.size && !sample.picture) remarks.push("To keep this page small, only the worst samples have their picture.");
    this.find(".changes").replaceChildren(...remarks.filter(Boolean).map((text) => element("p", "", text)), ...sample.changes.map(describeChange));
    this.find(".worse").disabled = index === 0;
    this.find(".milder").disabled = index === this.selected.length - 1;
    if (!this.dialog.open) this.dialog.showModal();
  }
}

for (const section of document.querySelectorAll(".gallery")) new Gallery(section);
