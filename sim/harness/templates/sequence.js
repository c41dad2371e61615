"use strict";
// Draws the chain as a sequence diagram. The page lays out one row of text for each link, and this
// puts the lanes and the arrows beside those rows.
const chainLanes = [...new Set(data.chain.flatMap(link => [link.from, link.node, link.to]))].filter(Boolean);
const LANE_WIDTH_MAX = 84, FIRST_LINE_MIDDLE = 15, DOT = 5, ARROWHEAD = 7, LABEL_CHARACTER = 7;

function shape(name, attributes) {
  const element = $("sequence").appendChild(document.createElementNS($("sequence").namespaceURI, name));
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

/** An arrow that stops short of the dot at its end. */
function arrow([x1, y1], [x2, y2], kind) {
  const length = Math.hypot(x2 - x1, y2 - y1) - DOT, degrees = Math.atan2(y2 - y1, x2 - x1) * 180 / Math.PI;
  const transform = `translate(${x1} ${y1}) rotate(${degrees})`;
  shape("path", { class: "arrow " + kind, transform, d: `M0 0H${length - ARROWHEAD}` });
  shape("path", { class: "head " + kind, transform, d: `M${length} 0l${-ARROWHEAD} -3.5v7z` });
}

function drawSequence() {
  const width = Math.min(LANE_WIDTH_MAX, $("chain").clientWidth * 0.38 / chainLanes.length);
  $("sequence").replaceChildren();
  $("sequence").style.width = width * chainLanes.length + "px";
  const x = lane => (chainLanes.indexOf(lane) + 0.5) * width;
  const y = index => $("links").children[index].offsetTop + FIRST_LINE_MIDDLE;
  const point = index => [x(data.chain[index].node), y(index)];
  for (const lane of chainLanes) {
    const label = shape("text", { x: x(lane), y: 16 });
    label.textContent = lane;
    if (lane.length * LABEL_CHARACTER > width) {
      label.setAttribute("textLength", width * 0.9);
      label.setAttribute("lengthAdjust", "spacingAndGlyphs");
    }
    shape("path", { class: "lane", d: `M${x(lane)} 22V${$("chain").clientHeight}` });
  }
  data.chain.forEach((link, index) => {
    const cause = link.after === null ? null : data.chain[link.after];
    const arrival = data.chain.findIndex(other => other.sent === index);
    if (link.sent !== null) arrow(point(link.sent), point(index), "sent");
    else if (link.from) arrow([x(link.from), y(index)], point(index), "sent");
    else if (cause && cause.node !== link.node) arrow(point(link.after), point(index), "led");
    if (link.to && link.to !== link.node && arrival < 0) arrow(point(index), [x(link.to), y(index)], "sent");
  });
  data.chain.forEach((link, index) => shape("circle", { class: link.kind, cx: point(index)[0], cy: y(index), r: DOT }));
}

if (data.chain.length) {
  data.chain.forEach((link, index) => {
    const row = $("links").children[index];
    const find = () => {
      reveal(events.find(e => e.number === link.event) ?? events[0]);
      $("trace").scrollIntoView({ block: "nearest" });
    };
    row.addEventListener("click", () => getSelection().isCollapsed && find());
    row.addEventListener("keydown", press => press.key === "Enter" && find());
  });
  addEventListener("resize", drawSequence);
  drawSequence();
}
