// One number over the last minute.

import { element, svgElement } from "./dom.js";

const SECONDS = 60;
const HEIGHT = 100;

export class Chart {
  #points = [];
  #unit;
  #value = element("span", { class: "value" }, "–");
  #top = element("span", { class: "top", "aria-hidden": true });
  #area = svgElement("polygon", {});
  #line = svgElement("polyline", {});

  constructor(title, unit = "") {
    this.#unit = unit;
    const box = { viewBox: `0 0 ${SECONDS} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true };
    const caption = element("figcaption", {}, title, this.#value);
    const plot = svgElement("svg", box, this.#area, this.#line);
    this.node = element("figure", { class: "chart", "aria-label": title }, caption, this.#top, plot);
  }

  add(time, value) {
    if (!Number.isFinite(value)) return;
    this.#points = [...this.#points.filter((point) => point.time >= time - SECONDS), { time, value }];
    const top = roundUp(Math.max(1, ...this.#points.map((point) => point.value)));
    const places = this.#points.map((point) => [SECONDS + point.time - time, HEIGHT * (1 - point.value / top)]);
    this.#line.setAttribute("points", places.join(" "));
    const [[left]] = places;
    this.#area.setAttribute("points", [[left, HEIGHT], ...places, [SECONDS, HEIGHT]].join(" "));
    this.#value.textContent = Number(value.toFixed(value < 10 ? 1 : 0)) + this.#unit;
    this.#top.textContent = top + this.#unit;
  }

  clear() {
    this.#points = [];
    for (const shape of [this.#line, this.#area]) shape.removeAttribute("points");
    this.#value.textContent = "–";
  }
}

/** Rounds up to 1, 2 or 5 times a power of ten. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => step * power >= value);
}
