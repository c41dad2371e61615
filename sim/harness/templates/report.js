"use strict";
const $ = id => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const events = data.events.map(([number, at, lane, kind, text, site], index) =>
  ({ index, number, at, lane, kind, text, site }));
const colour = name => getComputedStyle(document.documentElement).getPropertyValue("--" + name);
const millis = at => data.counts_calls ? "call " + Math.round(at) : (at / 1000).toFixed(3) + " ms";
const line = e => [
  (e.number === null ? "" : "#" + e.number).padStart(7), millis(e.at).padStart(13),
  data.lanes[e.lane].padEnd(9), e.kind.padEnd(6), e.text.replaceAll("\n", " "), e.site ? `(${e.site})` : "",
].join(" ");

/** The first index in `list` whose item is not `before` the target. */
function bisect(list, before) {
  let [low, high] = [0, list.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (before(list[middle])) low = middle + 1; else high = middle;
  }
  return low;
}

function checkbox(parent, text, changed) {
  const label = parent.appendChild(document.createElement("label"));
  const box = Object.assign(document.createElement("input"), { type: "checkbox", checked: true, value: text });
  box.addEventListener("change", changed);
  label.append(box, " " + text);
  return box;
}

// The trace holds only the rows in view, so its length does not matter.
const ROW = 20;
let shown = events, chosen = null;
const kinds = [...new Set(events.map(e => e.kind))].map(kind => checkbox($("kinds"), kind, filterTrace));

function filterTrace() {
  const words = $("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const wanted = new Set(kinds.filter(box => box.checked).map(box => box.value));
  const matches = e => words.every(word => (e.search ??= line(e).toLowerCase()).includes(word));
  shown = events.filter(e => wanted.has(e.kind) && matches(e));
  const more = data.unrecorded ? `; ${data.unrecorded} later ones were not recorded` : "";
  $("count").textContent = `${shown.length} of ${events.length} events${more}`;
  $("rows").style.height = shown.length * ROW + "px";
  drawTrace();
}

function drawTrace() {
  const first = Math.max(0, Math.floor($("trace").scrollTop / ROW) - 5);
  $("rows").replaceChildren(...shown.slice(first, first + 35).map((e, offset) => {
    const row = document.createElement("div");
    row.className = e.kind + (e === chosen ? " chosen" : "");
    row.style.top = (first + offset) * ROW + "px";
    row.textContent = line(e);
    return row;
  }));
}

function reveal(event) {
  chosen = event;
  $("trace").scrollTop = (bisect(shown, e => e.index < event.index) - 10) * ROW;
  drawTrace();
}

// The timeline and the chart share one horizontal scale.
const GUTTER = 130, LANE = 40, AXIS = 22;
const lanes = [...new Set(events.map(e => e.lane))].sort((a, b) => a - b);
const byOrder = () => $("spacing").value === "order";
const place = e => byOrder() ? e.index : e.at;
const placeOfTime = at => byOrder() ? bisect(events, e => e.at < at) : at;
let view, dragFrom = null;
const plotWidth = () => $("timeline").clientWidth - GUTTER - 16;
const toX = position => GUTTER + (position - view[0]) / (view[1] - view[0]) * plotWidth();
const fromX = x => view[0] + (x - GUTTER) / plotWidth() * (view[1] - view[0]);

function context(canvas, height) {
  canvas.style.height = height + "px";
  [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  return pen;
}

/** Each kind's colour, and its mark's top, height and width within a lane. */
const MARKS = {
  disk: ["disk", 24, 10, 1], remote: ["disk", 14, 16, 1], sync: ["sync", 21, 16, 2], op: ["op", 6, 12, 2], node: ["node", 3, 34, 1],
  fault: ["fault", 2, 36, 3], violation: ["violation", 0, 40, 4],
};
const markOf = e => e.kind === "disk" && e.text.startsWith("sync") ? "sync" : e.kind;

function drawTimeline() {
  const height = lanes.length * LANE + AXIS, pen = context($("timeline"), height), width = plotWidth();
  lanes.forEach((lane, row) => {
    pen.fillStyle = colour("ink");
    pen.fillText(data.lanes[lane], 8, row * LANE + 24, GUTTER - 16);
    pen.fillStyle = colour("line");
    pen.fillRect(0, (row + 1) * LANE, GUTTER + width + 16, 1);
  });
  const visible = events.slice(bisect(events, e => place(e) < view[0]), bisect(events, e => place(e) <= view[1]));
  const scale = width / (view[1] - view[0]), order = byOrder();
  for (const [mark, [name, top, tall, wide]] of Object.entries(MARKS)) {
    pen.fillStyle = colour(name);
    const last = [];
    for (const e of visible) {
      if (markOf(e) !== mark) continue;
      const x = Math.round(GUTTER + ((order ? e.index : e.at) - view[0]) * scale);
      if (last[e.lane] !== x) pen.fillRect(last[e.lane] = x, lanes.indexOf(e.lane) * LANE + top, wide, tall);
    }
  }
  const supposed = data.supposed && toX(placeOfTime(data.supposed[0]));
  if (supposed >= GUTTER) {
    const top = lanes.indexOf(data.supposed[1]) * LANE, label = "if power fails here";
    pen.fillStyle = colour("violation");
    for (let y = 0; y < LANE; y += 7) pen.fillRect(supposed, top + y, 3, 4);
    pen.textAlign = supposed > GUTTER + width - 120 ? "right" : "left";
    pen.fillText(label, supposed + (pen.textAlign === "left" ? 7 : -4), top + 13);
  }
  pen.fillStyle = colour("muted");
  const ticks = width < 500 ? 2 : 5;
  for (let tick = 0; tick <= ticks; tick++) {
    const position = view[0] + (view[1] - view[0]) * tick / ticks;
    pen.textAlign = tick === 0 ? "left" : tick === ticks ? "right" : "center";
    pen.fillText(millis(order ? events[Math.round(position)]?.at ?? 0 : position), toX(position), height - 6);
  }
}

const series = data.series.map(([name, samples], index) => {
  const box = checkbox($("series-legend"), name, drawSeries);
  const stroke = `hsl(${(215 + index * 137.5) % 360} 62% 50%)`;
  box.style.accentColor = stroke;
  return { box, stroke, samples: samples.map(([at, value]) => [at, BigInt(value)]) };
});

function drawSeries() {
  if (!series.length) return;
  const height = 170, pen = context($("series"), height), on = series.filter(s => s.box.checked);
  const values = on.flatMap(s => s.samples.map(sample => sample[1]));
  if (!values.length) return;
  const low = values.reduce((a, b) => a < b ? a : b), high = values.reduce((a, b) => a > b ? a : b);
  const toY = value => height - 14 - Number(value - low) / (Number(high - low) || 1) * (height - 40);
  pen.fillStyle = colour("muted");
  for (const value of [low, high]) pen.fillText(String(value), 8, toY(value) + 4, GUTTER - 16);
  pen.rect(GUTTER, 0, plotWidth(), height);
  pen.clip();
  pen.lineWidth = 2;
  on.forEach(({ stroke, samples }, index) => {
    // A small offset keeps equal series apart.
    const y = value => toY(value) - index % 6 * 2.5;
    pen.strokeStyle = stroke;
    pen.beginPath();
    samples.forEach(([at, value], i) => {
      pen.lineTo(toX(placeOfTime(at)), y(value));
      pen.lineTo(toX(i + 1 < samples.length ? placeOfTime(samples[i + 1][0]) : view[1]), y(value));
    });
    pen.stroke();
  });
}

const holders = [...new Set(data.holders.flatMap(([, spans]) => spans.map(span => span[1])))].filter(Boolean).sort();

function drawHolders() {
  if (!data.holders.length) return;
  const BAR = 20, pen = context($("holders"), data.holders.length * BAR + 4), right = GUTTER + plotWidth();
  data.holders.forEach(([subject, spans], row) => {
    pen.fillStyle = colour("ink");
    pen.fillText(subject, 8, row * BAR + 16, GUTTER - 16);
    spans.forEach(([at, holder], i) => {
      const from = Math.max(GUTTER, toX(placeOfTime(at)));
      const to = i + 1 < spans.length ? Math.min(right, toX(placeOfTime(spans[i + 1][0]))) : right;
      if (holder === null || to < from) return;
      pen.fillStyle = `hsl(${(215 + holders.indexOf(holder) * 137.5) % 360} 55% 36%)`;
      pen.fillRect(from, row * BAR + 3, Math.max(1, to - from - 1), BAR - 2);
      pen.fillStyle = "white";
      if (pen.measureText(holder).width + 8 < to - from) pen.fillText(holder, from + 4, row * BAR + 16);
    });
  });
}

function draw() {
  drawTimeline();
  drawHolders();
  drawSeries();
}

function showAll() {
  view = [0, Math.max(1, events.length ? place(events.at(-1)) : 0)];
  draw();
}

/** The event in the pointer's lane that is nearest to it. */
function nearest(pointer) {
  const lane = lanes[Math.floor(pointer.offsetY / LANE)], position = fromX(pointer.offsetX);
  const marked = events.filter(e => e.lane === lane && e.kind in MARKS);
  const next = bisect(marked, e => place(e) < position), distance = e => Math.abs(place(e) - position);
  return marked.slice(Math.max(0, next - 1), next + 1).sort((a, b) => distance(a) - distance(b))[0];
}

$("timeline").addEventListener("pointerdown", pointer => { dragFrom = pointer.offsetX; });
$("timeline").addEventListener("pointermove", pointer => {
  const event = nearest(pointer);
  $("hover").textContent = event ? line(event).trim() : "\u00a0";
});
$("timeline").addEventListener("pointerup", pointer => {
  if (dragFrom !== null && Math.abs(pointer.offsetX - dragFrom) > 5) {
    view = [fromX(dragFrom), fromX(pointer.offsetX)].sort((a, b) => a - b);
    draw();
  } else if (nearest(pointer)) {
    reveal(nearest(pointer));
    $("trace").scrollIntoView({ block: "nearest" });
  }
  dragFrom = null;
});
$("spacing").addEventListener("change", showAll);
$("reset").addEventListener("click", showAll);
$("filter").addEventListener("input", () => { $("trace").scrollTop = 0; filterTrace(); });
$("trace").addEventListener("scroll", drawTrace);
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);

showAll();
filterTrace();
if (events.length) reveal(events.findLast(e => e.kind === "violation") ?? events.at(-1));
