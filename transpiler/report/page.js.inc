R"js(
// Names reach the page only through textContent and fillText. The canvas is as large as the
// window, whatever the map's size, and only what is scrolled into view is drawn.
"use strict";
const $ = (id) => document.getElementById(id);
const MOST_LISTED = 300;
const AXIS = 38, RIGHT = 92;  // The margins around the bars, in pixels.
let LEFT = 64;

const map = JSON.parse($("map").textContent);
const variables = [...map.variables, ...map.frozen_tables];
const typed = variables.every((variable) => variable.dtype);  // A log gives no types or shapes.
const profiled = "traffic_imbalance" in map;

const number = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
// Control characters and direction overrides would hide or reorder a name.
const visible = (name) => name.replace(/[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu,
    (letter) => "\\u" + letter.charCodeAt(0).toString(16).padStart(4, "0"));

function amount({bytes, elements, size}) {
  if (!typed) return number(elements ?? size);
  let unit = 0;
  for (; bytes >= 1023.95; bytes /= 1024) unit++;
  return unit ? `${bytes.toFixed(1)} ${"KMGTPE"[unit - 1]}iB` : `${bytes} B`;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
const line = (text, className = "") => element("div", {textContent: text, className});
const bold = (text) => element("b", {textContent: text});

const pservers = map.loads.map((load, index) =>
    ({...load, index, endpoint: visible(map.pservers[index]), blocks: []}));
// The golden angle keeps neighbours apart in hue.
const colourOf = (index) => `hsl(${(210 + index * 137.508) % 360} 62% ${[66, 74, 60][index % 3]}%)`;
variables.forEach((variable, index) => {
  variable.colour = colourOf(index);
  variable.label = visible(variable.name);
  variable.bytes = variable.elements = 0;
  variable.blocks.forEach((block, position) => {
    const pserver = pservers[block.pserver];
    block.label = typed ? visible(block.name) : `${variable.label}, block ${position}`;
    Object.assign(block, {variable, key: block.label.toLowerCase()});
    block.traffic_bytes ??= 0;
    pserver.blocks.push(block);
    variable.bytes += block.bytes;
    variable.elements += block.size;
  });
});

// A block's heat is its traffic over its size, on a logarithmic scale up to the hottest block's.
const blocks = variables.flatMap((variable) => variable.blocks);
const heatOf = (block) => block.traffic_bytes / Math.max(block.bytes, 1);
const hottest = blocks.reduce((most, block) => Math.max(most, heatOf(block)), 0);
const coldest = blocks.reduce((least, block) => Math.min(least, heatOf(block) || least), hottest / 10);
const shade = (warmth) => `hsl(${215 - 210 * warmth} 75% 68%)`;
const heatColour = (block) =>
    shade(heatOf(block) && Math.log(heatOf(block) / coldest) / Math.log(hottest / coldest));
const traffic = ({traffic_bytes: bytes}) => amount({bytes});

let byTraffic = false;  // Whether lengths are traffic, and not elements.
let byVariable = false;  // Whether each bar is a variable, at full width, and not a pserver.
let bars = pservers;
let mean = 0, fullest = 1;
let selected = null;  // A variable.
let hovered = null;   // A block.
let filtered = false;
let shown = pservers;
let zoom = 1;

function measure() {
  byTraffic = $("measure").value === "traffic";
  $("heat").hidden = !byTraffic;
  byVariable = $("measure").value === "variables";
  bars = byVariable ? variables : pservers;
  LEFT = byVariable ? 200 : 64;
  for (const bar of bars) {
    bar.length = 0;
    for (const block of bar.blocks) {
      block.bar = bar;
      block.start = bar.length;
      block.length = byVariable ? 100 * block.size / Math.max(bar.elements, 1)
                                : byTraffic ? block.traffic_bytes : block.size;
      bar.length += block.length;
    }
  }
  mean = bars.reduce((sum, bar) => sum + bar.length, 0) / bars.length;
  fullest = bars.reduce((most, bar) => Math.max(most, bar.length), 1);
}

function showHeader() {
  const total = (field) => map.loads.reduce((sum, load) => sum + load[field], 0);
  const job = typed ? [counted(map.trainers, "trainer"), map.mode, map.policy, map.target]
                    : ["from a log"];
  document.title = `Block map ${visible(map.fingerprint)}`;
  $("subtitle").textContent = [visible(map.fingerprint), ...job].join(" \u00b7 ");
  const idle = map.idle_pservers.length;
  const figures = [
    [number(pservers.length), idle ? `pservers, ${number(idle)} idle` : "pservers"],
    [number(variables.length), "variables"],
    [number(total("blocks")), "blocks"],
    [amount({bytes: total("bytes"), elements: total("elements")}), typed ? "served" : "elements"],
    [map.imbalance.toFixed(4),
     "fullest / mean" + (typed ? `, lower bound ${map.imbalance_lower_bound.toFixed(4)}` : "")],
  ];
  if (typed && map.replicas > 1) figures.push([number(map.replicas), "owners for each block"]);
  if (profiled) {
    figures.push([traffic({traffic_bytes: total("traffic_bytes")}), "traffic in a step"],
                 [map.traffic_imbalance.toFixed(4),
                  `busiest / mean, lower bound ${map.traffic_imbalance_lower_bound.toFixed(4)}`]);
    $("traffic").hidden = $("traffic").disabled = false;
    $("measure").value = "traffic";
    $("scale").style.background = `linear-gradient(90deg, ${[0, 0.25, 0.5, 0.75, 1].map(shade)})`;
  }
  for (const [value, label] of figures) {
    $("figures").append(element("div", {}, bold(value), line(label, "faint")));
  }
  for (const warning of map.warnings) $("warnings").append(line("Warning: " + visible(warning)));
}

const rowsText = ({first_row: first, rows}) =>
    rows > 1 ? `${number(first)}\u2013${number(first + rows - 1)}` : rows ? number(first) : "none";

const ownersText = ({pserver, replicas}) => [pserver, ...replicas].join("+");

function variableFacts(variable) {
  const facts = [];
  if (typed) facts.push(`${visible(variable.dtype)} [${variable.shape.join(", ")}]`);
  if (typed && !variable.gradient) facts.push("frozen");
  if (variable.push_rows) facts.push("pushed by rows");
  if (variable.pull_rows) facts.push("pulled by rows");
  const lines = [line([...facts, counted(variable.blocks.length, "block")].join(", "))];
  if (variable.whole_reason) lines.push(line("Left whole: " + visible(variable.whole_reason)));
  if (variable.pulled_whole_reason) {
    lines.push(line("Pulled whole: " + visible(variable.pulled_whole_reason)));
  }
  if (variable.trainer_update_reason) {
    lines.push(line("Updated by trainers: " + visible(variable.trainer_update_reason)));
  }
  return lines;
}

function showDetail() {
  $("detail").hidden = !selected;
  if (!selected) return;
  const row = (tag, ...cells) =>
      element("tr", {}, ...cells.map((textContent) => element(tag, {textContent})));
  const table = element("table", {},
      row("th", typed ? "rows" : "offset", "size", ...(profiled ? ["traffic"] : []), "pserver"));
  const strip = element("div", {className: "strip", hidden: !profiled, title: "Heat along the rows"});
  for (const block of selected.blocks) {
    table.append(row("td", typed ? rowsText(block) : number(block.offset), amount(block),
                     ...(profiled ? [traffic(block)] : []), ownersText(block)));
    const band = strip.appendChild(element("i", {}));
    Object.assign(band.style, {flex: block.size, background: heatColour(block)});
  }
  $("detail").replaceChildren(bold(selected.label), ...variableFacts(selected), strip, table);
}

function listVariables(matches) {
  const buttons = matches.slice(0, MOST_LISTED).map((variable) => {
    const swatch = element("i", {});
    swatch.style.background = variable.colour;
    variable.button = element("button", {title: variable.label, onclick: () => select(variable)},
        swatch, element("span", {className: "name", textContent: variable.label}),
        element("span", {className: "faint", textContent: amount(variable)}));
    return variable.button;
  });
  $("variables").replaceChildren(...buttons);
  $("variables").scrollTop = 0;
  $("count").textContent = counted(matches.length, "variable") +
      (matches.length > MOST_LISTED ? `, of which the largest ${MOST_LISTED} are listed` : "");
}

function search() {
  const query = $("search").value.trim().toLowerCase();
  const matches = variables.filter((variable) => {
    const whole = variable.label.toLowerCase().includes(query);
    for (const block of variable.blocks) block.matches = whole || block.key.includes(query);
    return whole || variable.blocks.some((block) => block.matches);
  });
  listVariables(matches.sort((a, b) => b.elements - a.elements));
  select(null);
}

function select(variable) {
  selected?.button?.setAttribute("aria-pressed", false);
  selected = variable === selected ? null : variable;
  selected?.button?.setAttribute("aria-pressed", true);
  showDetail();
  arrange();
}

const isLit = (block) => selected ? block.variable === selected : block.matches;

// Chooses the bars to show: with a search or a selection, those that hold a match.
function arrange() {
  filtered = selected !== null || $("search").value.trim() !== "";
  const sign = {index: 0, fullest: -1, emptiest: 1}[$("order").value];
  const holders = bars.filter((bar) => !filtered || bar.blocks.some(isLit));
  // While all fit the window, none is hidden, so that the bars stay in place.
  const crowded = bars.length * 18 > $("view").clientHeight - AXIS;
  const sizeOf = (bar) => byVariable ? bar.elements : bar.length;
  shown = [...(crowded ? holders : bars)].sort((a, b) => sign * (sizeOf(a) - sizeOf(b)));
  const lit = holders.reduce((sum, bar) => sum + bar.blocks.filter(isLit).length, 0);
  $("legend").textContent = filtered
      ? `${counted(lit, "block")} in ${number(holders.length)} of ` +
        counted(bars.length, byVariable ? "variable" : "pserver")
      : "Each block shows its (offset, size) in elements. " +
        (byVariable ? "Colours are pservers." : "Click one to follow its variable.");
  hovered = null;
  $("tip").hidden = true;
  draw();
}

function geometry() {
  const {clientWidth: width, clientHeight: height, scrollLeft, scrollTop} = $("view");
  const pitch = Math.max(18, Math.min(64, Math.floor((height - AXIS - 8) / shown.length)));
  const span = Math.max(width - LEFT - RIGHT, 1);
  return {width, height, pitch, span, scale: span * zoom / fullest,
          left: LEFT - scrollLeft, top: AXIS - scrollTop};
}

// Draws as much of a name's end as fits, since that is where names differ.
function drawName(pen, name, x, y, room) {
  let letters = [...name].slice(-Math.floor(room / 5));
  const text = () => (letters.join("") === name ? "" : "\u2026") + letters.join("");
  while (letters.length && pen.measureText(text()).width > room) letters = letters.slice(1);
  if (letters.length > 6 || text() === name) pen.fillText(text(), x, y);
}

// The range comes first, and the name or the owner goes above or beside it if there is room.
function drawLabel(pen, block, x, middle, room, height) {
  const range = `(${block.offset}, ${block.size})`;
  const title = byVariable ? `pserver ${ownersText(block)}` : block.variable.label;
  const needed = pen.measureText(range).width;
  if (needed > room) return drawName(pen, title, x, middle, room);
  if (height >= 32) {
    drawName(pen, title, x, middle - 8, room);
    return pen.fillText(range, x, middle + 8);
  }
  const both = `${title} ${range}`;
  pen.fillText(pen.measureText(both).width > room ? range : both, x, middle);
}

function drawBar(pen, bar, y, view, colours) {
  const height = view.pitch - Math.max(3, view.pitch >> 3);
  const edge = view.width - RIGHT;
  if (filtered) {
    pen.fillStyle = colours.rule;
    pen.fillRect(view.left, y, bar.length * view.scale, height);
  }
  pen.textAlign = "left";
  for (const block of bar.blocks) {
    const x = view.left + block.start * view.scale, width = block.length * view.scale;
    if (x > edge) break;
    if (x + width < LEFT || (filtered && !isLit(block))) continue;
    // A match stays visible however small it is.
    const drawn = width > 4 ? width - 1 : Math.max(width, filtered ? 3 : 1);
    const start = Math.max(LEFT, width > 4 ? x : Math.min(Math.floor(x), edge - drawn));
    const room = Math.min(Math.max(x + drawn, start + Math.min(drawn, 3)), edge) - start;
    pen.fillStyle = byTraffic ? heatColour(block)
                  : byVariable ? colourOf(block.pserver) : block.variable.colour;
    pen.fillRect(start, y, room, height);
    pen.fillStyle = "#10141b";
    if (room > 24) drawLabel(pen, block, start + 5, y + height / 2 + 1, room - 10, height);
  }
  if (hovered?.bar === bar) {
    pen.strokeRect(view.left + hovered.start * view.scale, y, hovered.length * view.scale, height);
  }
  pen.clearRect(0, y - 1, LEFT - 1, view.pitch);
  pen.clearRect(edge + 1, y - 1, RIGHT, view.pitch);
  pen.fillStyle = colours.ink;
  pen.textAlign = "right";
  drawName(pen, byVariable ? bar.label : `${bar.index}`, LEFT - 10, y + height / 2 + 1, LEFT - 16);
  const isIdle = !bar.blocks.length && !bar.replica_blocks;
  pen.fillStyle = isIdle ? colours.warn : colours.faint;
  const load = byTraffic ? traffic(bar) : amount(bar);
  pen.fillText(isIdle ? "idle" : load, view.width - 14, y + height / 2 + 1);
}

// At round numbers that are at least 100 pixels apart.
function drawTicks(pen, view) {
  const least = 100 / view.scale;
  const decade = 10 ** Math.floor(Math.log10(least));
  const round = decade * [1, 2, 5, 10].find((factor) => factor * decade >= least);
  const step = byVariable ? round : Math.max(round, 1);
  pen.textAlign = "left";
  for (let tick = Math.ceil((LEFT - view.left) / view.scale / step); ; tick++) {
    const x = Math.round(view.left + tick * step * view.scale);
    if (x > view.width - RIGHT) break;
    pen.fillRect(x, AXIS - 17, 1, 15);
    pen.fillText(number(tick * step) + (byVariable ? "%" : ""), x + 4, AXIS - 10);
  }
}

function drawAxis(pen, view, colours) {
  pen.clearRect(0, 0, view.width, AXIS - 1);
  pen.fillStyle = colours.faint;
  drawTicks(pen, view);
  pen.fillText(byVariable ? "share of the variable" : byTraffic ? "bytes in a step" : "elements", LEFT, 9);
  pen.textAlign = "right";
  pen.fillText(byVariable ? "variable" : "pserver", LEFT - 10, 9);
  pen.fillText(byTraffic ? "traffic" : typed ? "size" : "elements", view.width - 14, 9);
  const x = Math.round(view.left + mean * view.scale);
  if (byVariable || x < LEFT || x > view.width - RIGHT + 1 || !shown.length) return;
  if (x > LEFT + 140) pen.fillText("mean", x - 5, 9);
  const bottom = Math.min(view.height, view.top + shown.length * view.pitch);
  for (let y = 2; y < bottom; y += 7) pen.fillRect(x, y, 1, 4);
}

function draw() {
  const canvas = $("bars");
  // The extent decides whether there are scroll bars, and they decide the geometry.
  for (let pass = 0; pass < 2; pass++) {
    const {pitch, span} = geometry();
    $("extent").style.height = `${AXIS + shown.length * pitch}px`;
    $("extent").style.width = zoom === 1 ? "" : `${LEFT + span * zoom + RIGHT}px`;
    canvas.style.width = `${$("view").clientWidth}px`;
    canvas.style.height = `${Math.min($("view").clientHeight, AXIS + shown.length * pitch)}px`;
  }
  const view = geometry();
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const style = getComputedStyle(document.body);
  const colours = Object.fromEntries(
      ["ink", "faint", "rule", "warn"].map((name) => [name, style.getPropertyValue("--" + name)]));
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, {font: "12px system-ui, sans-serif", textBaseline: "middle",
                      strokeStyle: colours.ink, lineWidth: 2});
  const first = Math.max(0, Math.floor(-view.top / view.pitch));
  for (let row = first; row < shown.length && view.top + row * view.pitch < view.height; row++) {
    drawBar(pen, shown[row], view.top + row * view.pitch, view, colours);
  }
  drawAxis(pen, view, colours);
}

// The bar under the pointer and its block there. A match wins from up to 3 pixels away.
function pointedAt({offsetX: x, offsetY: y}) {
  const view = geometry();
  const bar = y < AXIS ? undefined : shown[Math.floor((y - view.top) / view.pitch)];
  if (!bar || x < LEFT || x > view.width - RIGHT) return {bar, block: null};
  const at = (x - view.left) / view.scale;
  const within = (slack) => (block) =>
      at >= block.start - slack && at < block.start + block.length + slack;
  const exact = bar.blocks.find(within(0));
  if (!filtered || (exact && isLit(exact))) return {bar, block: exact ?? null};
  return {bar, block: bar.blocks.filter(isLit).find(within(3 / view.scale)) ?? exact ?? null};
}

function tipLines(bar, block) {
  if (byVariable && !block) return [bold(bar.label), ...variableFacts(bar)];
  const pserver = block ? pservers[block.pserver] : bar;
  const owner = `pserver ${pserver.index} at ${pserver.endpoint}`;
  const flow = profiled ? [line(`${traffic(block ?? pserver)} of traffic in a step`)] : [];
  if (!block) {
    const memory = "memory_bytes" in pserver
        ? [line(`${amount({bytes: pserver.memory_bytes})} with state and buffers`)] : [];
    const replicas = pserver.replica_blocks
        ? [line(`and replicas of ${counted(pserver.replica_blocks, "block")}, ` +
                counted(pserver.replica_elements, "element"))] : [];
    return [bold(owner),
            line(`${counted(pserver.blocks.length, "block")}, ${counted(pserver.elements, "element")}`),
            ...replicas,
            line(`${(mean ? pserver.length / mean : 1).toFixed(4)} of the mean${byTraffic ? " traffic" : ""}`),
            ...memory, ...flow];
  }
  const rows = typed ? [line(`rows ${rowsText(block)}, ${amount(block)}, id ${block.id}`)] : [];
  const replicas = block.replicas.map((j) => line(`replica on pserver ${j} at ${pservers[j].endpoint}`));
  return [bold(block.label), line(owner), ...replicas, ...rows, ...flow,
          line(`offset ${number(block.offset)}, ${counted(block.size, "element")}`),
          ...variableFacts(block.variable)];
}

function hover(event) {
  const {bar, block} = event ? pointedAt(event) : {block: null};
  const tip = $("tip");
  tip.hidden = !bar;
  if (bar) {
    tip.replaceChildren(...tipLines(bar, block));
    tip.style.left = tip.style.top = 0;  // So that it is measured unsqueezed.
    const place = (at, size, limit) => Math.max(0, at + 14 + size > limit ? at - 14 - size : at + 14);
    tip.style.top = `${place(event.clientY, tip.offsetHeight, innerHeight)}px`;
    tip.style.left = `${place(event.clientX, tip.offsetWidth, innerWidth)}px`;
  }
  $("bars").style.cursor = block ? "pointer" : "";
  if (block === hovered) return;
  hovered = block;
  draw();
}

// Keeps the first visible match in place, or else the left edge.
function setZoom() {
  const before = geometry();
  const edge = (LEFT - before.left) / before.scale;
  const topmost = shown[Math.floor((AXIS - before.top) / before.pitch)];
  const match = filtered && topmost?.blocks.find((block) => isLit(block) && block.start >= edge);
  const anchor = match ? match.start : edge;
  const x = Math.min((anchor - edge) * before.scale, before.span * 0.8);
  zoom = 2 ** $("zoom").value;
  draw();
  $("view").scrollLeft = anchor * geometry().scale - x;
  draw();
}

$("search").oninput = search;
$("order").onchange = arrange;
$("measure").onchange = () => { measure(); arrange(); };
$("zoom").oninput = setZoom;
$("bars").onmousemove = hover;
$("bars").onmouseleave = () => hover(null);
$("bars").onclick = (event) => select(pointedAt(event).block?.variable ?? null);
$("view").onscroll = () => { hover(null); draw(); };
onkeydown = (event) => { if (event.key === "Escape") select(null); };
onresize = arrange;
matchMedia("(prefers-color-scheme: dark)").onchange = draw;
showHeader();
measure();
search();
)js"
